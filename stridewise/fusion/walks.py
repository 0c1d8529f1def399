"""Following a call's indices back through views, to the element that each one reads."""

import math
from typing import NamedTuple

from ..formula.shapes import Shape, dense_strides
from ..formula.windows import Move, Window
from .tensor_graph import Joined, Strided


class Walk(NamedTuple):
    """At index `i` of the call, a step is read at `offset + i . steps` in its row-major order."""

    offset: int
    steps: Shape


class Unfit(Exception):
    """No window follows this walk."""


class Split(Exception):
    """A window would follow this walk if an axis of the call were split, with `inner` indices in its inner part."""

    def __init__(self, axis: int, inner: int, unrolled: bool = False) -> None:
        self.axis, self.inner = axis, inner
        self.unrolled = unrolled  # the outer part leaves the call's shape, and each of its indices gets its own steps


class Pieces(NamedTuple):
    """A call's shape, and the walks through its outputs that together cover them."""

    shape: Shape
    walks: tuple[Walk, ...]

    @classmethod
    def of(cls, shape: Shape) -> "Pieces":
        steps = tuple(0 if size == 1 else step for size, step in zip(shape, dense_strides(shape), strict=True))
        return cls(shape, (Walk(0, steps),))

    def split(self, split: Split) -> "Pieces":
        axis, inner, steps = split.axis, split.inner, self.walks[0].steps
        outer, step = self.shape[axis] // inner, steps[axis]
        offsets = [walk.offset for walk in self.walks]
        sizes, new = (outer, inner), (step * inner, step if inner > 1 else 0)
        if split.unrolled:
            offsets = sorted(offset + index * step * inner for offset in offsets for index in range(outer))
        first = int(split.unrolled)
        shape = (*self.shape[:axis], *sizes[first:], *self.shape[axis + 1 :])
        return Pieces(shape, tuple(Walk(o, (*steps[:axis], *new[first:], *steps[axis + 1 :])) for o in offsets))


def window_of(walk: Walk, own_shape: Shape, shape: Shape) -> Window:
    """A walk as a window of a tensor, for a call of this shape."""
    strides = dense_strides(own_shape)
    start = tuple(walk.offset // stride % size for size, stride in zip(own_shape, strides, strict=True))
    last, moves = list(start), []
    for size, step in zip(shape, walk.steps, strict=True):
        if step:
            dim = next(dim for dim, stride in enumerate(strides) if stride <= step)
            if step % strides[dim]:
                raise Unfit
            moves.append(Move(dim, step // strides[dim]))
            last[dim] += (size - 1) * moves[-1].step
        else:
            moves.append(Move())
    window = Window(start, tuple(moves))
    for dim, size in enumerate(own_shape):
        if last[dim] >= size:  # it runs on into the next dimension
            axis = _widest(window, dim)
            inner, rest = divmod(size, moves[axis].step)
            raise Unfit if rest or shape[axis] % inner or shape[axis] == inner else Split(axis, inner)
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
    length = sum((size - 1) * step for size, (dim, step) in zip(shape, window.moves, strict=True) if dim == 1)
    if first + length >= cat.sizes[part]:
        axis = _widest(window, 1)
        inside = min(-((first - cat.sizes[part]) // window.moves[axis].step), shape[axis] - 1)
        raise Split(axis, math.gcd(inside, shape[axis]), unrolled=True)
    strides = (cat.sizes[part] * inner, inner, 1)
    return part, Walk(outer * strides[0] + first * inner + rest, window.strides(strides))


def _widest(window: Window, dim: int) -> int:
    """The axis of the call that moves furthest along a dimension."""
    return max((move.step, axis) for axis, move in enumerate(window.moves) if move.dim == dim)[1]
