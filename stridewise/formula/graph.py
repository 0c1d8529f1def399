"""A formula is a hashable list of steps. A `Graph` builds one, sharing repeated steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .dtypes import HALVES, compute_dtype

Number = bool | int | float
Key = tuple[int, int]  # an operand or output, and one of its windows
INDEX = -1  # in place of an operand, in the detail of an "index" step
PREDICATES = ("lt", "le", "gt", "ge", "eq", "ne")


class Step(NamedTuple):
    op: str  # "input", "constant", "cast", "index" or a primitive. tensors/graph.py and planning/packing.py add more
    args: tuple[int, ...]  # earlier steps
    dtype: torch.dtype
    detail: Any = None  # (operand, window) of an input or index; the repr of a constant, which keeps -0.0 apart

    @property
    def number(self) -> Number:
        return float(self.detail) if self.dtype.is_floating_point else int(self.detail)

    @property
    def passes_gradients(self) -> bool:
        return self.dtype.is_floating_point and self.op != "detach"


class Formula(NamedTuple):
    steps: tuple[Step, ...]
    results: tuple[tuple[int, ...], ...]  # for each output tensor, the step of each of its windows

    @property
    def inputs(self) -> list[tuple[int, int]]:
        """The (operand, window) pairs that it reads."""
        return [step.detail for step in self.steps if step.op == "input"]

    def histories(self) -> list[frozenset[int]]:
        """For each output tensor, the operands to which it passes a gradient."""
        found: list[frozenset[int]] = []
        for step in self.steps:
            own = frozenset(step.detail[:1] if step.op == "input" else ())
            found.append(own.union(*(found[arg] for arg in step.args)) if step.passes_gradients else frozenset())
        return [frozenset().union(*(found[index] for index in indices)) for indices in self.results]


def _operator(op: str, is_swapped: bool = False) -> Callable[[Value, Value | Number], Value]:
    return (lambda a, b: a.graph.apply(op, b, a)) if is_swapped else (lambda a, b: a.graph.apply(op, a, b))


@dataclass(eq=False, slots=True)
class Value:
    """A step under construction. Its operators expect operands of one dtype, or numbers."""

    graph: Graph
    index: int

    @property
    def step(self) -> Step:
        return self.graph.steps[self.index]

    @property
    def dtype(self) -> torch.dtype:
        return self.graph.steps[self.index].dtype

    def apply(self, op: str, *others: Value | Number) -> Value:
        return self.graph.apply(op, self, *others)

    def to(self, dtype: torch.dtype) -> Value:
        step = self.graph.steps[self.index]
        if dtype == step.dtype:
            return self
        if step.op == "constant" and dtype in (torch.float32, torch.float64) and step.dtype != torch.float32:
            return self.graph.constant(step.number, dtype)
        if step.op == "cast" and dtype in HALVES and step.dtype == torch.float32:
            source = Value(self.graph, step.args[0])
            if source.dtype == dtype:
                return source
        return self.graph.add(Step("cast", (self.index,), dtype))

    def widen(self) -> Value:
        return self.to(compute_dtype(self.dtype))

    def where(self, chosen: Value | Number, otherwise: Value | Number) -> Value:
        return self.apply("where", chosen, otherwise)

    def equals(self, other: Value | Number) -> Value:
        return self.apply("eq", other)

    def is_nan(self) -> Value:
        return self.apply("ne", self)

    def __neg__(self) -> Value:
        return self.apply("neg")

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", is_swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", is_swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", is_swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", is_swapped=True)
    __and__, __or__ = _operator("and"), _operator("or")


# Takes a step's index and the copies of the steps before it. Returns what takes its place, or None to keep it.
Replacement = Callable[[int, Sequence[Value]], Value | None]


class Graph:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._indices: dict[Step, int] = {}

    def add(self, step: Step) -> Value:
        index = self._indices.setdefault(step, count := len(self.steps))
        if index == count:
            self.steps.append(step)
        return Value(self, index)

    def input(self, operand: int, dtype: torch.dtype, window: int = 0) -> Value:
        return self.add(Step("input", (), dtype, (operand, window)))

    def constant(self, number: Number, dtype: torch.dtype) -> Value:
        return self.add(Step("constant", (), dtype, repr(float(number) if dtype.is_floating_point else int(number))))

    def apply(self, op: str, *args: Value | Number) -> Value:
        for arg in args[1:] if op in ("where", "gate", "backward_gate", "checked_class") else args:
            if type(arg) is Value:
                dtype = self.steps[arg.index].dtype
                break
        indices = tuple([(arg if isinstance(arg, Value) else self.constant(arg, dtype)).index for arg in args])
        return self.add(Step(op, indices, torch.bool if op in PREDICATES else dtype))

    def restated(self, step: Step, args: Sequence[Value]) -> Value:
        """A step of another formula, on these arguments."""
        if step.op == "cast":
            return args[0].to(step.dtype)
        return self.add(Step(step.op, tuple([arg.index for arg in args]), step.dtype, step.detail))

    def copy(self, formula: Formula, replacement: Replacement) -> list[Value]:
        """Add a formula's steps. Returns the value of each."""
        values: list[Value] = []
        for index, step in enumerate(formula.steps):
            values.append(replacement(index, values) or self.restated(step, [values[arg] for arg in step.args]))
        return values

    def rewritten(self, formula: Formula, replacement: Replacement) -> Formula:
        values = self.copy(formula, replacement)
        return self.finish([[values[step] for step in steps] for steps in formula.results])

    def finish(self, results: Sequence[Sequence[Value]]) -> Formula:
        """The formula of these results, without the steps that they do not need."""
        return _pruned(self.steps, [[value.index for value in values] for values in results])


def _pruned(steps: Sequence[Step], results: Sequence[Sequence[int]]) -> Formula:
    live = {index for indices in results for index in indices}
    for index in range(max(live, default=-1), -1, -1):
        if index in live:
            live.update(steps[index].args)
    renumbered = {old: new for new, old in enumerate(sorted(live))}
    kept = tuple(steps[old] for old in renumbered)
    if len(kept) < len(steps):
        kept = tuple(Step(op, tuple([renumbered[arg] for arg in args]), *rest) for op, args, *rest in kept)
    return Formula(kept, tuple(tuple(renumbered[index] for index in indices) for indices in results))


def subset(formula: Formula, results: Sequence[int]) -> Formula:
    """The formula of some of its results."""
    return _pruned(formula.steps, [formula.results[index] for index in results])


def compact(formula: Formula) -> tuple[Formula, tuple[int, ...]]:
    """Number the operands that a formula reads from zero. Also returns their old numbers."""
    used = tuple(sorted({operand for operand, _ in formula.inputs}))
    steps = tuple(
        step._replace(detail=(used.index(step.detail[0]), step.detail[1])) if step.op == "input" else step
        for step in formula.steps
    )
    return Formula(steps, formula.results), used
