"""A launch's iteration space: its dimensions in memory order, merged where every tensor allows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from ..formula.graph import Step
from .code_size import code_size

VECTOR_BYTES = 16
LARGEST_TILE = 1 << 15  # elements
SMALL_SPACE_ELEMENTS = 1 << 18  # which are less than a tile for each multiprocessor
_UNROLLED_CODE_SIZE = 4096  # of all copies of a formula, which take about a second to compile


class Port(NamedTuple):
    """One window of one tensor, as a kernel reads or writes it."""

    tensor: int  # among a plan's operands, then its outputs, then its scratch tensors
    dtype: torch.dtype
    is_output: bool
    alignment: int = VECTOR_BYTES  # of the tensor's address, in bytes
    start: int = 0  # of the window, in elements
    is_statistic: bool = False  # an output with one element for each row of a reduction
    is_index: bool = False  # an input without memory, whose values are its own offsets

    @property
    def aligned_elements(self) -> int:
        return self.alignment // self.dtype.itemsize


class Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # by port: 0 where an input is broadcast or an output is summed


Axis = tuple[Dim, ...]  # dimensions walked by one index, from the innermost


def length(axis: Sequence[Dim]) -> int:
    return math.prod(dim.size for dim in axis)


def elements(axis: Sequence[Dim], port: int) -> int:
    """How many distinct elements of a port these dimensions reach."""
    return math.prod(dim.size for dim in axis if dim.strides[port])


def is_constant(axis: Axis, port: int) -> bool:
    return bool(axis) and not any(dim.strides[port] for dim in axis)


def is_linear(axis: Axis, port: int) -> bool:
    """Whether a port's offset is the axis's index times one stride."""
    return all(outer.strides[port] == inner.strides[port] * inner.size for inner, outer in itertools.pairwise(axis))


def merged(dims: Sequence[Dim]) -> Axis:
    result: list[Dim] = []
    for dim in dims:
        if result and all(is_linear((result[-1], dim), port) for port in range(len(dim.strides))):
            result[-1] = Dim(result[-1].size * dim.size, result[-1].strides)
        elif dim.size > 1:
            result.append(dim)
    return tuple(result)


@dataclass(frozen=True)
class Space:
    ports: tuple[Port, ...]  # inputs first
    dims: Axis
    steps: tuple[Step, ...] = ()  # of the formula
    reduced: Axis = ()  # those of `dims` that make up a row of its reductions
    largest_tile: int = LARGEST_TILE  # less where the device's shared memory requires it

    @cached_property
    def thread_elements(self) -> int:
        """The most that a thread should take, since Triton compiles a copy of the formula for each."""
        return 1 << (max(1, _UNROLLED_CODE_SIZE // max(1, code_size(self.steps))).bit_length() - 1)

    @property
    def is_compute_bound(self) -> bool:
        """Whether arithmetic takes so much longer than any access that wide ones are not worth more code."""
        return self.thread_elements < 8

    def is_small(self) -> bool:
        """Whether the launch costs more than any layout."""
        return length(self.dims) <= SMALL_SPACE_ELEMENTS

    @cached_property
    def large(self) -> list[int]:
        """The ports that make up most of the traffic."""
        counts = [0 if own.is_index else elements(self.dims, port) for port, own in enumerate(self.ports)]
        most = max(counts)
        return [p for p, n in enumerate(counts) if n == most or (2 * n >= most and not self.ports[p].is_statistic)]

    @cached_property
    def loaded(self) -> list[int]:
        return [port for port, own in enumerate(self.ports) if not (own.is_output or own.is_index)]

    @cached_property
    def summed(self) -> list[int]:
        """The outputs that lack a dimension, and so are summed over it."""
        outputs = (index for index, port in enumerate(self.ports) if port.is_output and not port.is_statistic)
        return [port for port in outputs if not all(dim.strides[port] for dim in self.dims)]

    @cached_property
    def itemsize(self) -> int:
        """Of the narrowest large tensor."""
        return min(self.ports[port].dtype.itemsize for port in self.large)

    @cached_property
    def vector(self) -> int:
        """Neighbouring elements that one thread takes: a vector of the narrowest large tensor."""
        sizes = [self.ports[port].dtype.itemsize for port in self.large]
        return min(VECTOR_BYTES // min(sizes), 2 * VECTOR_BYTES // max(sizes))

    def bytes(self, port: int) -> int:
        return 0 if self.ports[port].is_index else elements(self.dims, port) * self.ports[port].dtype.itemsize
