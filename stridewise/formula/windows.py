"""A window says which element of a tensor a call reads or writes at each index of the call's shape.

Windows count indices, not memory, so they hold for any strides: a gradient has its input's windows.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from ..sizes import opaque
from .shapes import Shape, dense_strides

_SOLVER_STEPS = 10_000


class Move(NamedTuple):
    """What one index along a dimension of the call does in the tensor."""

    dim: int = 0
    stride: int = 0  # 0 where the tensor is broadcast


class Walk(NamedTuple):
    """At index `i` of the call, a tensor is read at `offset + dot(i, strides)` in its row-major order."""

    offset: int
    strides: Shape


class Window(NamedTuple):
    start: Shape  # an index of the tensor
    moves: tuple[Move, ...]  # for each dimension of the call

    @classmethod
    def broadcasting(cls, own_shape: Shape, shape: Shape) -> "Window":
        """A whole tensor, aligned to the right of the call's shape."""
        moves = tuple(Move(dim, 1) if size != 1 else Move() for dim, size in enumerate(own_shape))
        return cls((0,) * len(own_shape), (Move(),) * (len(shape) - len(own_shape)) + moves)

    def sizes(self, shape: Shape) -> Shape:
        """The call's shape, with ones where the tensor is broadcast."""
        return tuple(size if move.stride else 1 for size, move in zip(shape, self.moves, strict=True))

    def offset(self, strides: Shape) -> int:
        return sum(index * stride for index, stride in zip(self.start, strides, strict=True))

    def strides(self, strides: Shape) -> Shape:
        return tuple(stride and stride * strides[dim] for dim, stride in self.moves)


def overlap(a: Window, b: Window, own_shape: Shape, shape: Shape) -> bool:
    """Whether two windows of one tensor may share an element."""
    for first, second in ((a, b), (b, a)):
        ends = list(first.start)
        for size, (dim, stride) in zip(shape, first.moves, strict=True):
            if stride:
                ends[dim] += (size - 1) * stride
        if any(end < start for end, start in zip(ends, second.start, strict=True)):  # one comes after the other
            return False
    strides = dense_strides(own_shape)
    return opaque(share_bytes, *((1 + w.offset(strides), w.sizes(shape), w.strides(strides), 1) for w in (a, b)))


def share_bytes(*regions: tuple[int, Sequence[int], Sequence[int], int]) -> bool:
    """Whether two regions may intersect. Each is an address, a shape, strides in elements, and an element's size."""
    arrays = []
    for address, shape, strides, size in regions:  # these arrays are never read
        layout = {"shape": tuple(shape), "strides": tuple(stride * size for stride in strides), "typestr": f"|V{size}"}
        arrays.append(np.asarray(SimpleNamespace(__array_interface__={"data": (address, True), "version": 3} | layout)))
    try:
        return bool(np.shares_memory(arrays[0], arrays[1], _SOLVER_STEPS))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
