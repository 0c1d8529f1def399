"""A long formula gives each thread fewer elements. Every tiling must work with such small tiles."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from stridewise.planning import space
from stridewise.planning.tiling import WARP
from stridewise.runtime.operands import tensors_in

from .helpers import check_against_float64, positive, randn

CASES = {
    "flat, with a partial vector": (lambda x, y: (x.sin() * y, x > y), [(4099,), (4099,)]),
    "summed across": (lambda x, y: (x * y).tanh(), [(300, 128), (128,)]),
    "folded": (lambda x, y: (x * y).tanh(), [(301, 111), (111,)]),
    "summed along": (lambda x, y: x / y, [(4, 8195), (4, 1)]),
    "transposed": (lambda x, y: x * y.T, [(256, 136), (136, 256)]),
    "held": (lambda x, y: F.layer_norm(x, (256,), y).exp(), [(12, 256), (256,)]),
    "peeled": (lambda x, y: (x * y).softmax(-1), [(170, 197), (170, 197)]),
    "walked": (lambda x, y: (x * y).log_softmax(-1), [(2, 33001), (1,)]),
    "with a draw": (lambda x, y: F.dropout(x) + y, [(64, 64), (64, 64)]),
}


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize("code_size", [1, 128])
@pytest.mark.parametrize("name", CASES)
def test_small_tiles_give_the_same_results(monkeypatch, launches, name, code_size):
    function, shapes = CASES[name]
    inputs, found = [positive(*shape, dtype=torch.bfloat16, grad=True) for shape in shapes], []
    monkeypatch.setattr(space, "_UNROLLED_CODE_SIZE", code_size)
    for backend in ("triton", "eager"):
        with sw.backend(backend):
            torch.manual_seed(0)
            results = tensors_in(sw.fuse(function)(*inputs))
            found.append([*results, *torch.autograd.grad(results[0], inputs, torch.rand_like(results[0]))])
    assert launches
    assert_close(*found)


def test_a_sum_of_many_sines_is_compiled_once_for_each_thread(launches):
    def series(x, w):
        return sum(torch.sin(x * 2**-n) for n in range(36)) * w

    check_against_float64(sw.fuse(series), series, [positive(8, 64, grad=True), randn(64, grad=True)], roundings=36)
    for tiling in (launch.tiling for launch in launches[:2]):
        assert tiling.y_tile * tiling.x_tile == tiling.warps * WARP
