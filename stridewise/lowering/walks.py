"""Following a call's indices back through views, to the element that each one reads.

An axis is a dimension of the call's shape, as opposed to one of a tensor's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..formula.shapes import Shape, dense_strides
from ..formula.windows import Move, Walk, Window
from ..sizes import gcd
from ..tensors.graph import Joined, Reduced, Strided

_MAX_ROW_PIECES = 4  # of a row that the call's outputs do not span
# Each ratio of a `cat`'s parts is another kernel, so a part that keeps growing must soon be left to PyTorch.
_MAX_PIECES_OF_A_PART = 3


class Unfit(Exception):
    """No window follows this walk."""


class Uneven(Unfit):
    """The parts of a `cat` are too unequal to cut into equal pieces."""


class Factor(Exception):
    """A window would follow this walk if an axis became two, with `inner` indices along the inner one."""

    def __init__(self, axis: int, inner: int, unrolled: bool = False) -> None:
        self.axis, self.inner = axis, inner
        self.unrolled = unrolled  # the outer one leaves the call's shape, and each of its indices becomes a piece


class NoRow(Exception):
    """A walk has come to the first reduction, so the call must now choose its reduced axes."""

    def __init__(self, walk: Walk, length: int) -> None:
        self.walk, self.length = walk, length


class Pieces(NamedTuple):
    """A call's shape, and walks that together cover a tensor."""

    shape: Shape
    outputs: tuple[tuple[Walk, ...], ...]  # for each
    row: tuple[Walk, ...] = ()  # one row of its reductions

    @classmethod
    def of(cls, shapes: Sequence[Shape], reduced: Reduced | None) -> "Pieces":
        """With `reduced`, smaller outputs have one element for each row. Without, larger ones take several pieces."""
        if reduced is None:
            return cls(shape := min(shapes), tuple(_stacked(own, shape) for own in shapes))
        shape, axes = reduced.shape, range(len(reduced.shape))
        kept = [axis for axis in axes if axis not in reduced.dims]
        outputs = tuple((_dense(shape, axes if own == shape else kept),) for own in shapes)
        return cls(shape, outputs, (_dense(shape, reduced.dims),))

    @property
    def reduced(self) -> list[int]:
        return [axis for axis, stride in enumerate(self.row[0].strides) if stride] if self.row else []

    @property
    def row_length(self) -> int:
        return len(self.row) * math.prod(self.shape[axis] for axis in self.reduced)

    def with_row(self, walk: Walk, length: int) -> "Pieces | None":
        """Reduce the axes along which a statistic is repeated, or else a new one. None if those are not its row."""
        repeated = [axis for axis, size in enumerate(self.shape) if size > 1 and not walk.strides[axis]]
        if not repeated:
            outputs = tuple(tuple(Walk(offset, (*strides, 0)) for offset, strides in own) for own in self.outputs)
            return Pieces((*self.shape, length), outputs, (_dense((*self.shape, length), [len(self.shape)]),))
        part = math.prod(self.shape[axis] for axis in repeated)
        if length % part or length // part > _MAX_ROW_PIECES:
            return None
        strides = _dense(self.shape, repeated).strides
        return self._replace(row=tuple(Walk(nth * part, strides) for nth in range(length // part)))

    def factored(self, factor: Factor) -> "Pieces":
        axis, inner = factor.axis, factor.inner
        outer = self.shape[axis] // inner

        def spliced(items: Shape, outer_item: int, inner_item: int) -> Shape:
            return (*items[:axis], *[outer_item][factor.unrolled :], inner_item, *items[axis + 1 :])

        def divided(walks: tuple[Walk, ...]) -> tuple[Walk, ...]:
            if not walks:
                return ()
            stride = walks[0].strides[axis]
            steps = [nth * stride * inner for nth in range(outer if factor.unrolled and stride else 1)]
            strides = spliced(walks[0].strides, stride * inner, stride if inner > 1 else 0)
            return tuple(sorted(Walk(walk.offset + step, strides) for walk in walks for step in steps))

        return Pieces(spliced(self.shape, outer, inner), tuple(map(divided, self.outputs)), divided(self.row))


def _stacked(own_shape: Shape, shape: Shape) -> tuple[Walk, ...]:
    """Through a tensor that is some blocks of this shape, joined along one dimension."""
    whole = _dense(own_shape, range(len(shape)))
    if own_shape == shape:
        return (whole,)
    (axis,) = (axis for axis, size in enumerate(shape) if size != own_shape[axis])
    strides = tuple(stride if size > 1 else 0 for size, stride in zip(shape, whole.strides, strict=True))
    block = shape[axis] * whole.strides[axis]
    return tuple(Walk(nth * block, strides) for nth in range(own_shape[axis] // shape[axis]))


def _dense(shape: Shape, axes: Sequence[int]) -> Walk:
    """Through a row-major tensor that has only these axes."""
    sizes = tuple([size if axis in axes else 1 for axis, size in enumerate(shape)])
    return Walk(
        0, tuple([0 if size == 1 else stride for size, stride in zip(sizes, dense_strides(sizes), strict=True)])
    )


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
        stride = window.moves[axis].stride
        piece = gcd(min(-((first - cat.sizes[part]) // stride), shape[axis] - 1), shape[axis])
        raise Uneven if max(cat.sizes) > _MAX_PIECES_OF_A_PART * piece * stride else Factor(axis, piece, unrolled=True)
    strides = (cat.sizes[part] * inner, inner, 1)
    return part, Walk(outer * strides[0] + first * inner + rest, window.strides(strides))


def through_reduction(walk: Walk, length: int, pieces: Pieces) -> list[Walk]:
    """A walk through its argument for each piece of the row."""
    if not pieces.row:
        raise NoRow(walk, length)
    if length != pieces.row_length or any(walk.strides[axis] for axis in pieces.reduced):
        raise Unfit
    return [
        Walk(walk.offset * length + offset, tuple(a * length + b for a, b in zip(walk.strides, strides, strict=True)))
        for offset, strides in pieces.row
    ]


def _widest(window: Window, dim: int) -> int:
    """The axis that moves furthest along a dimension."""
    return max((move.stride, axis) for axis, move in enumerate(window.moves) if move.dim == dim)[1]
