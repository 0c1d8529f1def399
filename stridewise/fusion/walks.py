"""Following a call's indices back through views, to the element that each one reads.

An axis is a dimension of the call's shape, as opposed to one of a tensor's.
"""

import math
from typing import NamedTuple

from ..formula.shapes import Shape, dense_strides
from ..formula.windows import Move, Window
from .tensor_graph import Joined, Strided


class Walk(NamedTuple):
    """At index `i` of the call, a tensor is read at `offset + dot(i, strides)` in its row-major order."""

    offset: int
    strides: Shape


class Unfit(Exception):
    """No window follows this walk."""


class Factor(Exception):
    """A window would follow this walk if an axis became two, with `inner` indices along the inner one."""

    def __init__(self, axis: int, inner: int, unrolled: bool = False) -> None:
        self.axis, self.inner = axis, inner
        self.unrolled = unrolled  # the outer one leaves the call's shape, and each of its indices becomes a piece


class Pieces(NamedTuple):
    """A call's shape, and the walks through its outputs that together cover them."""

    shape: Shape
    walks: tuple[Walk, ...]

    @classmethod
    def of(cls, shape: Shape) -> "Pieces":
        strides = tuple(0 if size == 1 else stride for size, stride in zip(shape, dense_strides(shape), strict=True))
        return cls(shape, (Walk(0, strides),))

    def count_after(self, factor: Factor) -> int:
        return len(self.walks) * (self.shape[factor.axis] // factor.inner if factor.unrolled else 1)

    def factored(self, factor: Factor) -> "Pieces":
        axis, inner, strides = factor.axis, factor.inner, self.walks[0].strides
        outer, stride = self.shape[axis] // inner, strides[axis]
        offsets = [walk.offset for walk in self.walks]
        new_sizes, new_strides = [outer, inner], [stride * inner, stride if inner > 1 else 0]
        if factor.unrolled:
            offsets = sorted(offset + index * stride * inner for offset in offsets for index in range(outer))
            del new_sizes[0], new_strides[0]
        strides = (*strides[:axis], *new_strides, *strides[axis + 1 :])
        shape = (*self.shape[:axis], *new_sizes, *self.shape[axis + 1 :])
        return Pieces(shape, tuple(Walk(offset, strides) for offset in offsets))


def window_of(walk: Walk, own_shape: Shape, shape: Shape) -> Window:
    """A walk as a window of a tensor, for a call of this shape."""
    units = dense_strides(own_shape)
    start = tuple([walk.offset // unit % size for size, unit in zip(own_shape, units, strict=True)])
    last, moves = list(start), [Move()] * len(shape)
    for axis, stride in enumerate(walk.strides):
        if stride:
            dim = next(dim for dim, unit in enumerate(units) if unit <= stride)
            if stride % units[dim]:
                raise Unfit
            moves[axis] = Move(dim, stride // units[dim])
            last[dim] += (shape[axis] - 1) * moves[axis].stride
    window = Window(start, tuple(moves))
    for dim, size in enumerate(own_shape):
        if last[dim] >= size:  # it runs on into the next dimension
            axis = _widest(window, dim)
            inner, rest = divmod(size, moves[axis].stride)
            raise Unfit if rest or shape[axis] % inner or shape[axis] == inner else Factor(axis, inner)
    return window


def through_view(walk: Walk, view: Strided, shape: Shape) -> Walk:
    window = window_of(walk, view.shape, shape)
    return Walk(view.offset + window.offset(view.strides), window.strides(view.strides))


def through_cat(walk: Walk, cat: Joined, shape: Shape) -> tuple[int, Walk]:
    """The part in which a walk stays, and the walk through that."""
    whole = cat.by_torch.meta.shape
    inner = math.prod(whole[cat.dim + 1 :])
    window = window_of(walk, (math.prod(whole[: cat.dim]), whole[cat.dim], inner), shape)
    part, (outer, first, rest) = 0, window.start
    while first >= cat.sizes[part]:
        part, first = part + 1, first - cat.sizes[part]
    length = sum((size - 1) * stride for size, (dim, stride) in zip(shape, window.moves, strict=True) if dim == 1)
    if first + length >= cat.sizes[part]:
        axis = _widest(window, 1)
        inside = min(-((first - cat.sizes[part]) // window.moves[axis].stride), shape[axis] - 1)
        raise Factor(axis, math.gcd(inside, shape[axis]), unrolled=True)
    strides = (cat.sizes[part] * inner, inner, 1)
    return part, Walk(outer * strides[0] + first * inner + rest, window.strides(strides))


def _widest(window: Window, dim: int) -> int:
    """The axis that moves furthest along a dimension."""
    return max((move.stride, axis) for axis, move in enumerate(window.moves) if move.dim == dim)[1]
