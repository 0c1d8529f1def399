"""A long formula takes a thread's elements in a loop. That must change no bit, in any tiling."""

import pytest
import torch
from torch.nn import functional as F

import stridewise as sw
from stridewise import cache
from stridewise.kernels import rolling, source
from stridewise.runtime.operands import tensors_in

from .helpers import NAN, assert_same_bits, bits, check_against_float64, positive, randn, tensor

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


@pytest.fixture
def set_budget(monkeypatch):
    def forget():
        source.formula_function.cache_clear()
        cache.clear()

    yield lambda budget: (monkeypatch.setattr(rolling, "_UNROLLED_CODE_SIZE", budget), forget())
    forget()


@pytest.mark.parametrize("name", CASES)
def test_the_loop_changes_no_bit(set_budget, name):
    function, shapes = CASES[name]
    inputs, found = [positive(*shape, dtype=torch.bfloat16, grad=True) for shape in shapes], []
    for budget in (1 << 30, 64):
        set_budget(budget)
        torch.manual_seed(0)
        results = tensors_in(sw.fuse(function)(*inputs))
        gradients = torch.autograd.grad(results[0], inputs, torch.rand_like(results[0]))
        found.append([y.float() for y in (*results, *gradients)])
    for rolled, unrolled in zip(*found, strict=True):
        assert_same_bits(rolled, unrolled)


def test_a_value_that_passes_through_the_loop_keeps_its_bits(set_budget):
    set_budget(1)
    x = tensor([-0.0, NAN, 1e-45, -NAN]).repeat(1024)
    x.view(torch.int32)[1] |= 1
    assert torch.equal(bits(sw.fuse(lambda x, keep: torch.where(keep, x, x.exp()))(x, x != 7)), bits(x))


def test_a_sum_of_many_sines_keeps_its_wide_accesses(launches):
    def series(x, w):
        return sum(torch.sin(x * 2**-n) for n in range(36)) * w

    check_against_float64(sw.fuse(series), series, [positive(8, 64, grad=True), randn(64, grad=True)], roundings=36)
    assert rolling.affordable_copies(launches[0].formula.steps) == 1 and launches[0].access_bytes == 16
