"""The calls that compute a call's gradients or tangents. `formula/chain_rule.py` supplies their steps.

They draw their operands from a pool: the call's inputs, its outputs, the seeds (incoming gradients or
tangents), and then whatever earlier stages produced. They are derived from an outline of the call, without sizes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..cache import Section
from ..formula.call import Call, Spec, resized
from ..formula.chain_rule import Key, pull_back, push_forward, restate
from ..formula.dtypes import compute_dtype
from ..formula.graph import Formula, Graph, Value, compact
from ..formula.shapes import dense_strides, strides_like

Flags = tuple[bool, ...]


class Derivative(NamedTuple):
    calls: tuple[tuple[Call, tuple[int, ...]], ...]  # each with its operands' places in the pool
    results: tuple[int | None, ...]  # places in the pool


class Saving(NamedTuple):
    saved: tuple[int, ...]  # the tensors among the inputs and outputs that the backward reads
    constant: tuple[int, ...]  # outputs that no gradient flows through


class _Tensor(NamedTuple):
    """What a derivation needs of a spec. Places are those of the first equal ones."""

    dtype: torch.dtype
    windows: range
    same_spec: int
    same_elements: int | None  # its shape and windows, if the call reaches each element exactly once


class _Outline(NamedTuple):
    formula: Formula
    kernel: str
    saves_outputs: bool
    inputs: tuple[_Tensor, ...]
    outputs: tuple[_Tensor, ...]


class _Stage(NamedTuple):
    formula: Formula
    kernel: Any
    operands: tuple[int, ...]
    like: tuple[int | None, ...]  # for each output, the place of a tensor with its spec; None for a softmax's row sums


class _Derived(NamedTuple):
    stages: tuple[_Stage, ...]
    results: tuple[int | None, ...]


_savings: Section[Saving] = Section(1)
_derivatives: Section[Derivative] = Section(2)
_by_outline: Section[Any] = Section(16)


def saving(call: Call, wanted: Flags) -> Saving:
    return _savings.get((call, wanted)) or _savings.put((call, wanted), _derived(_saving, call, wanted))


def gradients(call: Call, wanted: Flags, seeded: Flags, final: bool) -> Derivative:
    """The gradients of the wanted inputs, given those of the seeded outputs. `final` ones have no derivative."""
    key = (call, wanted, seeded, final and call.kernel == "softmax")
    return _derivatives.get(key) or _derivatives.put(key, _sized(_derived(_gradients, *key), call, call.outputs))


def tangents(call: Call, seeded: Flags) -> Derivative:
    """The tangents of the floating outputs, given those of the seeded inputs."""
    key = (call, seeded)
    return _derivatives.get(key) or _derivatives.put(key, _sized(_derived(_tangents, *key), call, call.inputs))


def _derived(derive: Callable[..., Any], call: Call, *flags: Any) -> Any:
    specs = call.inputs + call.outputs
    elements = [(spec.shape, spec.windows) for spec in specs]
    tensors = tuple(
        _Tensor(
            spec.dtype, spec.window_numbers, specs.index(spec), elements.index(own) if _each_once(spec, call) else None
        )
        for spec, own in zip(specs, elements, strict=True)
    )
    count = len(call.inputs)
    outline = _Outline(call.formula, call.kernel, call.saves_outputs, tensors[:count], tensors[count:])
    key = (derive, outline, *flags)
    return _by_outline.get(key) or _by_outline.put(key, derive(outline, *flags))


def _each_once(spec: Spec, call: Call) -> bool:
    return spec.is_covered(call.shape) and len(spec.window_numbers) * math.prod(call.shape) == math.prod(spec.shape)


def _sized(derived: _Derived, call: Call, seeds: Sequence[Spec]) -> Derivative:
    def output(like: int | None) -> Spec:
        if like is None:
            shape = resized(call.shape, call.dim, 1)
            return Spec(shape, dense_strides(shape), compute_dtype(call.outputs[0].dtype))
        return pool[like]._replace(strides=strides_like(pool[like].shape, pool[like].strides))

    pool, calls = [*call.inputs, *call.outputs, *seeds], []
    for formula, kernel, operands, like in derived.stages:
        inputs, outputs = tuple(pool[place] for place in operands), tuple(map(output, like))
        calls.append((Call(formula, call.shape, inputs, outputs, call.device, call.dim, kernel), operands))
        pool += outputs
    return Derivative(tuple(calls), derived.results)


def _saving(call: _Outline, wanted: Flags) -> Saving:
    seeded = tuple(output.dtype.is_floating_point for output in call.outputs)
    read = {place for stage in _gradients(call, wanted, seeded, False).stages for place in stage.operands}
    stages = _Stages(call, call.inputs)
    reached = {result for result, _ in push_forward(call.formula, stages.values, stages.seeds(wanted))}
    return Saving(
        tuple(place for place in sorted(read) if place < stages.first_seed),
        tuple(index for index, is_float in enumerate(seeded) if not is_float or index not in reached),
    )


def _tangents(call: _Outline, seeded: Flags) -> _Derived:
    stages = _Stages(call, call.inputs)
    found = push_forward(call.formula, stages.values, stages.seeds(seeded))
    if call.kernel == "softmax" and found:
        found = {(0, 0): stages.through_softmax(found[0, 0])}
    floating = [index for index, output in enumerate(call.outputs) if output.dtype.is_floating_point]
    results = [stages.by_window(found, index, call.outputs[index]) for index in floating]
    places = dict(zip(floating, stages.add(results, [len(call.inputs) + index for index in floating]), strict=True))
    return _Derived(tuple(stages.stages), tuple(map(places.get, range(len(call.outputs)))))


def _gradients(call: _Outline, wanted: Flags, seeded: Flags, fused_softmax: bool) -> _Derived:
    stages = _Stages(call, call.outputs)
    seeds = stages.seeds(seeded)
    fused_softmax = fused_softmax and not any(wanted[1:])
    if call.kernel == "softmax" and seeds and not fused_softmax:
        seeds = {(0, 0): stages.through_softmax(seeds[0, 0])}
    found = pull_back(call.formula, stages.values, seeds)
    reached = {index: stages.by_window(found, index, call.inputs[index]) for index, _ in sorted(found) if wanted[index]}
    places = {0: stages.add_softmax_backward(reached.pop(0)[0])} if fused_softmax and reached else {}
    alike: dict[Any, list[int]] = {}  # equal gradients are written once
    for index, by_window in reached.items():
        if (place := stages.unchanged_seed(by_window, call.inputs[index])) is not None:
            places[index] = place
        else:
            alike.setdefault((call.inputs[index], *(value.index for value in by_window)), []).append(index)
    firsts = [indices[0] for indices in alike.values()]
    written = stages.add([reached[index] for index in firsts], firsts)
    places |= {index: place for indices, place in zip(alike.values(), written, strict=True) for index in indices}
    return _Derived(tuple(stages.stages), tuple(map(places.get, range(len(call.inputs)))))


class _Stages:
    """A derivative under construction, over a graph that starts with the call's own formula."""

    def __init__(self, call: _Outline, seeds: Sequence[_Tensor]) -> None:
        self.graph, self.given = Graph(), [*call.inputs, *call.outputs, *seeds]
        self.first_seed = len(call.inputs) + len(call.outputs)
        self.stages: list[_Stage] = []
        self.results = self._read(len(call.inputs), (True,) * len(call.outputs))
        self.values = restate(self.graph, call.formula, self.results if call.saves_outputs else {})

    def seeds(self, present: Flags) -> dict[Key, Value]:
        return self._read(self.first_seed, present)

    def _read(self, first: int, present: Flags) -> dict[Key, Value]:
        return {
            (index, nth): self.graph.input(first + index, tensor.dtype, nth)
            for index, tensor in enumerate(self.given[first : first + len(present)])
            if present[index]
            for nth in tensor.windows
        }

    def by_window(self, found: Mapping[Key, Value], index: int, tensor: _Tensor) -> list[Value]:
        """A value for each window of a tensor, with zeros where none was found."""
        return [
            found.get((index, nth)) or self.graph.constant(0, compute_dtype(tensor.dtype)) for nth in tensor.windows
        ]

    def unchanged_seed(self, by_window: Sequence[Value], tensor: _Tensor) -> int | None:
        """The place of the incoming gradient, if it is the wanted one as it stands."""
        steps = [value.to(tensor.dtype).step for value in by_window]
        if any(step.op != "input" or step.detail != (steps[0].detail[0], nth) for nth, step in enumerate(steps)):
            return None
        place: int = steps[0].detail[0]
        return (
            place
            if tensor.same_elements is not None and self.given[place].same_elements == tensor.same_elements
            else None
        )

    def through_softmax(self, seed: Value) -> Value:
        """Softmax's Jacobian is symmetric, so this serves gradients and tangents."""
        y, seed = self.results[0, 0].widen(), seed.widen()
        (place,) = self.add([[y * seed]], [None])
        return y * (seed - self.graph.input(place, y.dtype))

    def add_softmax_backward(self, gradient: Value) -> int:
        y = self.results[0, 0].widen()
        return self.add([[y], [gradient.to(y.dtype)]], [0], "softmax_backward")[0]

    def add(self, results: Sequence[Sequence[Value]], like: Sequence[int | None], kernel: str = "map") -> range:
        """One call for all of these tensors. Returns their places."""
        first = len(self.given) + sum(len(stage.like) for stage in self.stages)
        if results:
            formula, operands = compact(self.graph.finish(results))
            self.stages.append(_Stage(formula, kernel, operands, tuple(like)))
        return range(first, first + len(like))
