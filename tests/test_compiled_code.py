"""The kernels as compiled. This needs processes of its own, since the interpreter cannot compile."""

import pytest

from bench import results
from bench.cases import CASES
from bench.counted import Count
from bench.workers import run_jobs

from .helpers import run_python

pytestmark = pytest.mark.no_kernels


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_for(target):
    assert "compiled" in run_python("-m", "tests.compile_offline", target, TRITON_INTERPRET="0")


def test_long_softmax_rows_do_not_spill():
    code = """
import torch, stridewise as sw
from bench.counted import resources
from stridewise.explanation import planned_calls
for shape, dim in [((9, 32768), 1), ((9, 32001), 1), ((1024, 4096), 0)]:
    (call,) = planned_calls(sw.softmax, [torch.empty(shape), dim], {})
    print([resources(plan.launches[0])["spilled_bytes"] for plan in call.forward + call.backward])
"""
    assert run_python("-c", code, TRITON_INTERPRET="0").count("[0, 0]") == 3


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_large_tensors_get_16_byte_accesses_and_nothing_spills(dtype):
    records = run_jobs([Count(name, dtype, 1 << 28) for name in CASES], {"TRITON_INTERPRET": "0"}, processes=2)
    assert len(results.of_kind({"records": records}, "counted")) == 2 * len(CASES)
    for record in records:
        assert all(kernel["spilled_bytes"] == 0 for kernel in record["kernels"]), record
        assert record["kernels"][0]["accesses"].get("16", 0) >= record["kernels"][0]["vectors"], record
