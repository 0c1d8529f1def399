"""A formula mapped over a shape: the unit that is run, planned and differentiated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dtypes import number_dtype
from .graph import INDEX, Formula, Graph, Number
from .shapes import Shape, statistics_shape
from .windows import Walk, Window

Operand = Tensor | Number
CPU = torch.device("cpu")


class Lookup(NamedTuple):
    """One dimension of a tensor is reached through an index. Its windows then count that index's elements instead."""

    operand: int  # the call's input that is the index: see runtime/indices.py
    dim: int
    op: str = "sum"  # how an output combines what arrives at one place: this, "amax" or "amin"


class Spec(NamedTuple):
    """A tensor without its data, or a number."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    # The parts that the formula sees as separate values. They never overlap. With none, the whole tensor is broadcast.
    windows: tuple[Window, ...] = ()
    is_number: bool = False
    lookup: Lookup | None = None

    @classmethod
    def of(cls, operand: Operand, windows: tuple[Window, ...] = ()) -> "Spec":
        if isinstance(operand, Tensor):
            return cls(tuple(operand.shape), operand.stride(), operand.dtype, windows)
        return cls((), (), number_dtype(operand), is_number=True)

    @property
    def window_numbers(self) -> range:
        return range(len(self.windows) or 1)

    def window(self, nth: int, shape: Shape) -> Window:
        return self.windows[nth] if self.windows else Window.broadcasting(self.shape, shape)

    def is_covered(self, shape: Shape) -> bool:
        """Whether a call of this shape reaches every element."""
        reached = sum(math.prod(window.sizes(shape)) for window in self.windows)
        return not self.windows or (not self.lookup and 0 not in shape and reached == math.prod(self.shape))


class Varying(NamedTuple):
    """The (tensor, window) pairs that move along a call's rows. The others hold statistics."""

    inputs: frozenset[tuple[int, int]] = frozenset()
    outputs: frozenset[tuple[int, int]] = frozenset()


@dataclass(frozen=True, eq=False)
class Call:
    """An output is summed over the dimensions of `shape` along which it is broadcast, and is 0 outside its windows.

    One that is broadcast along all reduced dimensions takes a statistic, which is not summed over those.
    """

    formula: Formula
    shape: Shape
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    device: torch.device
    reduced: tuple[int, ...] = ()  # the dimensions of a row, counted from the end
    indices: tuple[Walk, ...] = ()  # the value of each "index" step, at each index of `shape`
    saved: tuple[int, ...] = ()  # the outputs that the backward reads instead of computing them again
    hidden: int = 0  # how many of the last outputs are there only for that
    # If some outputs are equal and share memory: for each, the first of those. Each gets a gradient of its own.
    originals: tuple[int, ...] = ()
    branches: tuple[int, ...] = ()  # the outputs that may each get a backward of their own; none in a derivative
    visible: frozenset[int] = frozenset()  # those of them that the caller may hook or drop
    reread: frozenset[int] = frozenset()  # those of them that PyTorch's backward would read; see autograd/apart.py
    spare_seeds: frozenset[int] = frozenset()  # those of them whose incoming gradients nobody else will hold
    passes_on: bool = False  # its backward will probably be differentiated too; see autograd/passing_on.py

    def prepared(self) -> "Call":
        """Itself, with what every run asks of it worked out. A replay then copies that for new sizes."""
        _ = (
            self.fingerprint,
            self.detached,
            self.has_unlike_branches,
            self.with_handles,
            self.has_lookups,
            self.stored.fingerprint,
        )
        return self

    @cached_property
    def fingerprint(self) -> int:
        """The same for calls that differ only in their sizes, and seldom for others."""
        specs = [(len(spec.shape), spec.dtype, len(spec.windows)) for spec in self.inputs + self.outputs]
        return hash((self.formula, len(self.shape), self.reduced, self.saved, self.device, *specs))

    @property
    def stored(self) -> "Call":
        """The call that writes each of the outputs that share memory once."""
        return self._with_distinct_outputs if self.originals else self

    @cached_property
    def _with_distinct_outputs(self) -> "Call":
        distinct = sorted(set(self.originals))
        formula = self.formula._replace(results=tuple(self.formula.results[index] for index in distinct))
        outputs = tuple(self.outputs[index] for index in distinct)
        return replace(self, formula=formula, outputs=outputs, saved=(), originals=())

    @cached_property
    def detached(self) -> frozenset[int]:
        """The floating inputs to which no output passes a gradient."""
        floating = frozenset(index for index, spec in enumerate(self.inputs) if spec.dtype.is_floating_point)
        return floating.difference(*self.formula.histories())

    @cached_property
    def has_unlike_branches(self) -> bool:
        """Whether they pass their gradients to different inputs."""
        histories = self.formula.histories()
        return len({histories[output] for output in self.branches}) > 1

    @cached_property
    def has_lookups(self) -> bool:
        return any(spec.lookup for spec in self.inputs + self.outputs)

    @cached_property
    def apart(self) -> frozenset[int]:
        """The outputs that need a node of their own, or a backward from the others would call their hooks with None."""
        return self.visible if len(self.branches) > 1 or self.hidden else frozenset()

    @cached_property
    def with_handles(self) -> frozenset[int]:
        """The reread outputs, but for those that the backward reads as the caller's own tensors."""
        return self.reread - (set(self.saved) - self.apart)

    @property
    def statistics_shape(self) -> Shape:
        return statistics_shape(self.shape, self.reduced)

    @cached_property
    def varying(self) -> Varying:
        def moving(specs: Sequence[Spec]) -> frozenset[tuple[int, int]]:
            return frozenset(
                (index, nth)
                for index, spec in enumerate(specs)
                for nth in spec.window_numbers
                if any(spec.window(nth, self.shape).moves[dim].stride for dim in self.reduced)
            )

        indices = {(INDEX, nth) for nth, walk in enumerate(self.indices) if any(walk.strides[d] for d in self.reduced)}
        return Varying(moving(self.inputs) | indices, moving(self.outputs)) if self.reduced else Varying()


def loading_first(call: Call, overwritten: Sequence[int]) -> Call:
    """With a barrier before the stores of these outputs, which go over inputs.

    The thread that stores an element need not be one that loads it. A lone elementwise value waits for its load anyway.
    """
    formula = call.formula
    if not overwritten or (not call.reduced and sum(map(len, formula.results)) == 1):
        return call
    graph = Graph()
    values = graph.copy(formula, lambda *_: None)
    results = [[values[step] for step in steps] for steps in formula.results]
    first = results[overwritten[0]]
    first[0] = first[0].apply("after_loads")  # a kernel computes all of a tile's results before it stores any
    return replace(call, formula=graph.finish(results))


def resized(shape: Shape, dim: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[dim] = size
    return tuple(sizes)


def common_device(operands: Sequence[Any]) -> torch.device:
    """The device of a call on anything that has a device and a shape. A 0-dim CPU tensor goes with any device."""
    device = None
    for operand in operands:
        if hasattr(operand, "device") and (operand.device.type != "cpu" or len(operand.shape)):
            if device is not None and operand.device != device:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{device} and {operand.device}!"
                )
            device = operand.device
    return CPU if device is None else device
