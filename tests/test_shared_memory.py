"""A kernel that needs more shared memory than its device has is planned again, with smaller tiles."""

import json

import pytest
from torch.nn import functional
from torch.testing import assert_close
from triton import OutOfResources

import stridewise as sw
from stridewise.kernels import compiler

from .helpers import doubles, randn, run_python, value_and_gradients


def group_norm(x, weight, bias):
    return functional.silu(functional.group_norm(x.permute(0, 3, 1, 2), 2, weight, bias))


@pytest.mark.thorough
@pytest.mark.no_kernels
@pytest.mark.parametrize(("target", "limit"), [("sm_75", 64 << 10), ("sm_86", 99 << 10), ("gfx942", 64 << 10)])
def test_large_tiles_fit(target, limit):
    output = run_python("-m", "tests.fit_offline", target, str(limit), TRITON_INTERPRET="0")
    sizes = json.loads(output.splitlines()[0])
    assert 0 < max(sizes["planned"]) <= limit
    assert sizes["refused"] or target == "gfx942"  # for which Triton 3.6 makes them fit at once


def refuse_tiles_over(elements, monkeypatch):
    starter, refused = compiler.starter, []

    def limited(launch, device):
        if launch.tiling.kind != "finish" and (area := launch.tiling.y_tile * launch.tiling.x_tile) > elements:
            refused.append(launch)
            raise OutOfResources(area, elements, "shared memory")
        return starter(launch, device)

    monkeypatch.setattr(compiler, "starter", limited)
    return refused


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (group_norm, [(2, 32, 32, 40), (40,), (40,)]),
        (lambda x, weight: functional.rms_norm(x, (4096,), weight, 1e-6), [(12, 4096), (4096,)]),
        (lambda x: x.softmax(0), [(600, 64)]),
        (lambda x, y: x * y.T, [(192, 256), (256, 192)]),
    ],
    ids=["group_norm", "rms_norm", "softmax", "transposed"],
)
def test_smaller_tiles_give_the_same_results(launches, monkeypatch, function, shapes):
    refused = refuse_tiles_over(512, monkeypatch)
    inputs = doubles(*shapes)
    assert_close(value_and_gradients(sw.fuse(function), inputs), value_and_gradients(function, inputs))
    assert refused and launches


def test_a_kernel_that_never_fits_raises_before_it_writes(launches, monkeypatch):
    refuse_tiles_over(0, monkeypatch)
    x = randn(5000)
    before = x.clone()
    with pytest.raises(OutOfResources, match="shared memory"):
        sw.mul_(x, 2)
    assert x.equal(before) and not launches
