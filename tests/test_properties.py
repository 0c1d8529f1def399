"""Random ranks, strides, offsets, dtypes and special values, with a fixed seed."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE, FLOATS, INF, INTERPRETED, NAN, assert_equal, check_against_float64

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 7, 8, 16]), max_size=5).filter(lambda shape: math.prod(shape) < 3000)
large_shapes = st.lists(st.sampled_from([2, 3, 8, 12, 17, 40, 64, 67]), min_size=3, max_size=4).filter(
    lambda shape: 33000 < math.prod(shape) < 70000
)


@st.composite
def views(draw, shape, dtypes, values=None, broadcast=True):
    """A permuted, stepped, padded and offset view that broadcasts to `shape`."""
    if broadcast:
        shape = [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, min(2, len(shape)))) :]]
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(draw(st.permutations(range(len(shape))))):
        strides[dim], step = step, step * shape[dim] + draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 1, 4, 8]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    data = torch.rand(offset + step, generator=generator) + 0.5
    if values:
        data = torch.tensor(values)[torch.randint(len(values), data.shape, generator=generator)]
    dtype = draw(st.sampled_from(dtypes))
    data = data if dtype.is_floating_point else data.nan_to_num(3, 100, -100).int()
    return data.to(DEVICE, dtype).as_strided(shape, strides, offset)


@seeded
@given(st.data(), shapes, st.sampled_from(["add", "mul", "div", "maximum", "fmin"]))
def test_values_and_dtypes(data, shape, name):
    dtypes = [*FLOATS, torch.bool, torch.uint8, torch.int16, torch.int64]
    a, b = (data.draw(views(shape, dtypes, [0.0, -0.0, 1, -2, 0.5, 7, INF, -INF, NAN])) for _ in range(2))
    assert_equal(getattr(sw, name)(a, b), getattr(torch, name)(a.cpu(), b.cpu()))


@settings(seeded, max_examples=500)
@given(st.data(), shapes)
def test_strides(data, shape):
    a, b = (data.draw(views(shape, [torch.float32])) for _ in range(2))
    with sw.backend("eager"):
        assert sw.mul(a, b).stride() == (a * b).stride()
        assert sw.tanh(a).stride() == a.tanh().stride()


@pytest.mark.parametrize("sizes", ["small"] if INTERPRETED else ["small", "large"])  # which takes minutes there
@settings(seeded, max_examples=12)
@given(st.data(), st.sampled_from(FLOATS))
def test_gradients_summed_over_any_dimensions(sizes, data, dtype):
    shape = data.draw(shapes if sizes == "small" else large_shapes)

    def function(a, b, c):
        return a * b + c * a

    inputs = [data.draw(views(shape, [dtype], broadcast=place > 0)).requires_grad_() for place in range(3)]
    check_against_float64(sw.fuse(function), function, inputs, roundings=32)


@seeded
@given(st.data(), shapes)
def test_in_place_touches_only_its_view(data, shape):
    target, other = data.draw(views(shape, [torch.float32], broadcast=False)), data.draw(views(shape, [torch.float32]))
    wanted = target._base.clone()
    wanted.as_strided(target.shape, target.stride(), target.storage_offset()).sub_(other)
    assert_equal(sw.sub_(target, other)._base, wanted)


@settings(seeded, max_examples=20)
@given(st.data(), shapes.filter(len))
def test_softmax_on_any_dimension(data, shape):
    x, dim = data.draw(views(shape, [torch.float32], broadcast=False)), data.draw(st.integers(0, len(shape) - 1))
    assert_close(sw.softmax(x, dim), x.softmax(dim))
