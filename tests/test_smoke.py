"""Each kind of kernel once, and the benchmark's timers: the first thing to run on a new machine."""

import pytest
import torch

from bench.rows import Row

from .helpers import DEVICE

KINDS = {
    "LayerScale (mul)": {"map", "sum_across"},
    "learned scalar (mul)": {"sum_along", "finish"},
    "width 1001 (mul)": {"folded_broadcast"},
    "DyT": {"repeat"},
    "transposed (mul)": {"transpose"},
    "RMSNorm": {"held", "held_summed"},
    "cross-entropy, 50257 classes": {"walked", "run"},
}


@pytest.mark.parametrize("case", KINDS)
def test_forward_and_backward(launches, full_size, case):
    row = Row(case, "bf16", 1 << 26 if full_size else 1 << 18, DEVICE, peers=False)
    row.prepare()
    assert not row.errors
    assert KINDS[case] <= {launch.tiling.kind for launch in launches}


@pytest.mark.gpu
def test_the_timers_time_a_row():
    row = Row("LayerScale (mul)", "bf16", 1 << 20, DEVICE, peers=False)
    with torch.cuda.stream(torch.cuda.Stream()):
        row.prepare()
        records = row.measure()
    assert [record.get("error") for record in records] == [None] * 6
    assert all(min(record["kernel_us"] + record["call_us"]) > 0 for record in records)
