"""The call that computes a call's gradients or tangents. `chain_rule.py` supplies its steps.

A derivative draws its operands from a pool: the call's inputs, its outputs, and the seeds (incoming gradients or
tangents). Its own outputs follow those.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ..cache import Section
from ..formula.call import Call, Spec
from ..formula.dtypes import compute_dtype
from ..formula.graph import Graph, Key, Value, compact
from ..formula.shapes import strides_like
from ..sizes import replayed
from .chain_rule import pull_back, push_forward, restate

T = TypeVar("T")
Flags = tuple[bool, ...]


class Derivative(NamedTuple):
    call: Call | None  # None where there is nothing to compute
    operands: tuple[int, ...]  # pool indices
    results: tuple[int | None, ...]  # likewise


class Saving(NamedTuple):
    saved: tuple[int, ...]  # the inputs and outputs that the backward reads, as pool indices
    constant: tuple[int, ...]  # outputs that no gradient flows through


_derived: Section[Any] = Section(2)


def once_for_each_call(derive: Callable[..., T]) -> Callable[..., T]:
    """Remember what a function makes of a call and some flags. The same call at new sizes gets a replay."""

    def remembered(call: Call, *flags: Any) -> T:
        if (found := _derived.find(key := (derive, call, flags))) is None:
            found = _derived.put(key, replayed((derive, call.fingerprint, flags), derive, call, *flags))
        return found  # type: ignore[no-any-return]

    return remembered


@once_for_each_call
def saving(call: Call, wanted: Flags) -> Saving:
    seeded = tuple(output.dtype.is_floating_point for output in call.outputs)
    forward = _Derivation(call, call.inputs)
    reached = {result for result, _ in push_forward(call.formula, forward.values, forward.seeds(wanted))}
    return Saving(
        tuple(index for index in gradients(call, wanted, seeded).operands if index < forward.first_seed),
        tuple(index for index, is_float in enumerate(seeded) if not is_float or index not in reached),
    )


@once_for_each_call
def tangents(call: Call, seeded: Flags) -> Derivative:
    """The tangents of the floating outputs, given those of the seeded inputs."""
    derivation = _Derivation(call, call.inputs)
    found = push_forward(call.formula, derivation.values, derivation.seeds(seeded))
    floating = {index: spec for index, spec in enumerate(call.outputs) if spec.dtype.is_floating_point}
    indices = {output: index for index, output in enumerate(floating, len(derivation.pool))}
    outputs = [(spec, _by_window(derivation.graph, found, index, spec)) for index, spec in floating.items()]
    return derivation.finish(outputs, tuple(map(indices.get, range(len(call.outputs)))))


@once_for_each_call
def gradients(call: Call, wanted: Flags, seeded: Flags, *with_handles: int) -> Derivative:
    """The gradients of the wanted inputs, given those of the seeded outputs. Handles (apart.py) follow the seeds."""
    derivation = _Derivation(call, [*call.outputs, *(call.outputs[output] for output in with_handles)])
    handles = {key: y for key, y in derivation.saved.items() if key[0] in call.reread} | {
        (output, nth): derivation.graph.input(index, call.outputs[output].dtype, nth)
        for index, output in enumerate(with_handles, derivation.first_seed + len(seeded))
        for nth in call.outputs[output].window_numbers
    }
    found = pull_back(call.formula, derivation.values, derivation.seeds(seeded), call.varying, handles)
    results: list[int | None] = [None] * len(call.inputs)
    outputs: list[tuple[Spec, list[Value]]] = []
    written: dict[Any, int] = {}  # equal gradients are written once
    for index in sorted({index for index, _ in found if wanted[index]}):
        spec = call.inputs[index]
        by_window = _by_window(derivation.graph, found, index, spec)
        results[index] = derivation.unchanged_seed(by_window, spec)
        if results[index] is None:
            if (key := (spec, *(value.index for value in by_window))) not in written:
                written[key] = len(derivation.pool) + len(outputs)
                outputs.append((spec, by_window))
            results[index] = written[key]
    return derivation.finish(outputs, tuple(results))


def _by_window(graph: Graph, found: Mapping[Key, Value], index: int, spec: Spec) -> list[Value]:
    """A value for each window of a tensor, with zeros where none was found."""
    return [found.get((index, nth)) or graph.constant(0, compute_dtype(spec.dtype)) for nth in spec.window_numbers]


class _Derivation:
    """A derivative under construction, over a graph that starts with the call's own formula."""

    def __init__(self, call: Call, seeds: Sequence[Spec]) -> None:
        self.call, self.graph, self.pool = call, Graph(), [*call.inputs, *call.outputs, *seeds]
        self.first_seed = len(call.inputs) + len(call.outputs)
        self.saved = self._read(len(call.inputs), tuple(index in call.saved for index in range(len(call.outputs))))
        self.values = restate(self.graph, call.formula, self.saved)

    def seeds(self, present: Flags) -> dict[Key, Value]:
        return self._read(self.first_seed, present)

    def _read(self, first: int, present: Flags) -> dict[Key, Value]:
        return {
            (index, nth): self.graph.input(first + index, spec.dtype, nth)
            for index, spec in enumerate(self.pool[first : first + len(present)])
            if present[index]
            for nth in spec.window_numbers
        }

    def unchanged_seed(self, by_window: Sequence[Value], spec: Spec) -> int | None:
        """The pool index of the incoming gradient, if it is the wanted one as it stands."""
        steps, shape = [value.to(spec.dtype).step for value in by_window], self.call.shape
        if any(step.op != "input" or step.detail != (steps[0].detail[0], nth) for nth, step in enumerate(steps)):
            return None
        seed = self.pool[index := steps[0].detail[0]]
        if seed.lookup:
            return None
        is_each_once = spec.is_covered(shape) and len(steps) * math.prod(shape) == math.prod(spec.shape)
        return index if is_each_once and (seed.shape, seed.windows) == (spec.shape, spec.windows) else None

    def finish(self, outputs: Sequence[tuple[Spec, Sequence[Value]]], results: tuple[int | None, ...]) -> Derivative:
        """Each output is laid out like the given tensor, without its gaps."""
        if not outputs:
            return Derivative(None, (), results)
        call, (formula, operands) = self.call, compact(self.graph.finish([values for _, values in outputs]))
        specs = tuple(spec._replace(strides=strides_like(spec.shape, spec.strides)) for spec, _ in outputs)
        lookups = [spec.lookup for spec in (*map(self.pool.__getitem__, operands), *specs) if spec.lookup]
        operands = tuple(dict.fromkeys((*operands, *(lookup.operand for lookup in lookups))))

        def renumbered(spec: Spec) -> Spec:
            return spec._replace(
                lookup=spec.lookup and spec.lookup._replace(operand=operands.index(spec.lookup.operand))
            )

        inputs, specs = tuple(renumbered(self.pool[index]) for index in operands), tuple(map(renumbered, specs))
        derivative = Call(formula, call.shape, inputs, specs, call.device, call.reduced, call.indices, passes_on=True)
        return Derivative(derivative.prepared(), operands, results)
