"""The kernels as compiled. This needs processes of its own, since the interpreter cannot compile."""

import re

import pytest

from bench import results
from bench.cases import CASES
from bench.counted import Count
from bench.workers import run_jobs

from .helpers import run_python

pytestmark = pytest.mark.no_kernels


@pytest.mark.thorough
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_kernels_compile_for(target):
    assert "compiled" in run_python("-m", "tests.compile_offline", target, TRITON_INTERPRET="0")


@pytest.mark.thorough
def test_fp32_sigmoid_uses_no_approximate_instruction():
    """So its error, which test_activations.py measures, is the same on any GPU as in a simulator."""
    code = """
import torch, stridewise as sw
from bench.counted import compiled_for_h100
from stridewise.models.explanation import planned_calls
(call,) = planned_calls(sw.sigmoid, [torch.empty(4096)], {})
print(compiled_for_h100(call.forward.launches[0]).asm["ptx"])
"""
    ptx = run_python("-c", code, TRITON_INTERPRET="0")
    assert "div.rn.f32" in ptx and not re.search(r"\.(approx|full)\b", ptx)


@pytest.mark.thorough
def test_the_ptx_dump_has_no_source_positions_and_shows_that_a_summed_backward_prefetches(tmp_path):
    assert "wrote 10 kernels" in run_python("-m", "bench.ptx", str(tmp_path), "--filter", "LayerScale")
    backward = (tmp_path / "LayerScale-mul-bf16-256MB-backward-0.ptx").read_text()
    assert "cp.async" in backward and not re.search(r"\.loc\b|\.py|\.debug|\$L__tmp", backward)
    assert "not an empty folder" in run_python("-m", "bench.ptx", str(tmp_path), fails=True)


@pytest.mark.thorough
def test_long_softmax_rows_do_not_spill():
    code = """
import torch, stridewise as sw
from bench.counted import resources
from stridewise.models.explanation import planned_calls
for shape, dim in [((9, 32768), 1), ((9, 32001), 1), ((1024, 4096), 0)]:
    (call,) = planned_calls(sw.softmax, [torch.empty(shape), dim], {})
    print([resources(plan.launches[0])["spilled_bytes"] for plan in (call.forward, call.backward)])
"""
    assert run_python("-c", code, TRITON_INTERPRET="0").count("[0, 0]") == 3


@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_large_tensors_get_16_byte_accesses_and_nothing_spills(dtype):
    records = run_jobs([Count(name, dtype, 1 << 28) for name in CASES], {"TRITON_INTERPRET": "0"}, processes=2)
    assert len(results.of_kind({"records": records}, "counted")) == sum(
        1 + (case.trained != 0) for case in CASES.values()
    )
    for record in records:
        assert all(kernel["spilled_bytes"] == 0 for kernel in record["kernels"]), record
        assert record["kernels"][0]["accesses"].get("16", 0) >= record["kernels"][0]["vectors"], record


@pytest.mark.thorough
def test_a_second_process_finds_every_kernel_in_tritons_cache(tmp_path):
    code = """
import torch, stridewise as sw
from bench.counted import compiled_for_h100
from stridewise.models.explanation import planned_calls
series = sw.fuse(lambda x, w: sum(torch.sin(x * n) for n in range(4)) * w)
for function in {}:
    (call,) = planned_calls(function, [torch.empty(64, 256), torch.empty(256)], {{}})
    for launch in (*call.forward.launches, *call.backward.launches):
        compiled_for_h100(launch)
"""
    functions, found = "[series, sw.fuse(lambda x, w: (x * w).softmax(-1))]", []
    for seed, order in enumerate((functions, f"{functions}[::-1]")):
        environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        run_python("-c", code.format(order), **environment)
        found.append({path: path.stat().st_mtime_ns for path in tmp_path.glob("*/*.cubin")})
    assert len(found[0]) >= 4 and found[1] == found[0]
