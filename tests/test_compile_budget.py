"""No kernel grows without bound, and a tensor that grows needs only a few kernels."""

import functools
import itertools

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from bench.compiling import kernel_count
from stridewise.formula.reductions import REDUCTIONS
from stridewise.models.explanation import planned_calls
from stridewise.planning.code_size import code_size

from .helpers import doubles, randn

pytestmark = pytest.mark.no_kernels


def planned_launches(function, inputs):
    """Those of the forward, and those of the backward."""
    calls = planned_calls(sw.fuse(function), inputs, {})
    plans = [[getattr(call, way) for call in calls] for way in ("forward", "backward")]
    return [[launch for plan in filter(None, way) for launch in plan.launches] for way in plans]


def repeated(step, count):
    return lambda x, *others: functools.reduce(lambda y, _: step(y, *others), range(count), x)


def recurrence(inputs):
    return torch.stack(list(itertools.accumulate(inputs.unbind(), lambda h, x: 0.9 * h + x.tanh())))


def convolution(x, weight):
    return sum(x[tap : len(x) - len(weight) + tap + 1] * row for tap, row in enumerate(weight)).tanh()


def norms_of_heads(x, weight):
    return torch.cat([F.layer_norm(head, weight.shape, weight) for head in x.chunk(16, -1)], -1)


# A function, its operands' shapes, and the most launches that its forward may take.
LARGE = {
    "pieces": (lambda *xs: torch.cat(xs[:16], 1) + sum(xs[16:]), [(2, 4)] * 16 + [(2, 64)] * 12, 2),
    "a recurrence": (recurrence, [(64, 8)], 3),
    "convolutions": (repeated(convolution, 4), [(40, 8), (7, 8)], 3),
    "pairs of pairs": (repeated(lambda x: x[::2] * x[1::2].cos(), 12), [(4096,)], 4),
    "norms in a row": (repeated(lambda x, w: F.layer_norm(x, w.shape, w).tanh(), 12), [(4, 8), (8,)], 6),
    "norms side by side": (norms_of_heads, [(4, 128), (8,)], 8),
    "sines": (repeated(torch.sin, 60), [(8,)], 6),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_function_is_cut_into_a_few_kernels_of_moderate_size(name):
    function, shapes, most = LARGE[name]
    forward, backward = planned_launches(function, inputs := doubles(*shapes))
    assert 1 < len(forward) <= most
    for launch in forward + backward:
        assert len(launch.space.ports) <= 150 and code_size(launch.formula.steps) <= 12_288
        assert sum(step.op in REDUCTIONS for step in launch.formula.steps) <= 24
    with sw.backend("eager"):
        fused, plain = sw.fuse(function)(*inputs), function(*inputs)
        seed = torch.randn_like(plain)
        assert_close(*((y, *torch.autograd.grad(y, inputs, seed)) for y in (fused, plain)))


@pytest.mark.thorough(sample=3)
@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize(("first", "chunk"), [(1, 1), (5, 1), (8, 8), (64, 16), (6, 4)])
def test_a_growing_cache_needs_only_a_few_kernels(dim, first, chunk):
    def append(cache, new):
        return torch.cat([cache, new * 2], dim)

    def part(length):
        return torch.empty([length if axis == dim else 16 for axis in range(3)], device="meta")

    lengths = range(first, first + 40 * chunk, chunk)
    forwards = [launch for n in lengths for launch in planned_launches(append, [part(n), part(chunk)])[0]]
    assert kernel_count(forwards) <= 4


@pytest.mark.parametrize("sizes", [(16, 48), (48, 16), (32, 48), (8,) * 12, (8, 16, 8, 24)])
def test_a_cat_of_nearly_equal_parts_is_one_launch(sizes):
    inputs = doubles(*((4, size) for size in sizes))
    (call,) = planned_calls(sw.fuse(lambda *parts: torch.cat(parts, 1).exp()), inputs, {})
    assert len(call.forward.launches) == len(call.backward.launches) == 1


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_regions_of_an_unrolled_loop_share_their_kernels(variants):
    y = torch.compile(recurrence, backend="stridewise")(randn(96, 64, grad=True))
    y.backward(y.detach())
    assert 0 < len(variants) <= 7
