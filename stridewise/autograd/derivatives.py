"""The calls that compute a call's gradients or tangents.

They draw their operands from a pool: the call's inputs, its outputs, the seeds (incoming gradients or
tangents), and then whatever earlier stages produced.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..formula.call import Call, Spec, resized
from ..formula.derivative import Key, pull_back, push_forward, replay
from ..formula.dtypes import compute_dtype
from ..formula.graph import Graph, Value, compact
from ..formula.shapes import dense_strides, strides_like

Flags = tuple[bool, ...]


class Derivative(NamedTuple):
    stages: tuple[tuple[Call, tuple[int, ...]], ...]  # each call with its operands' places in the pool
    results: tuple[int | None, ...]  # places in the pool


class Recording(NamedTuple):
    saved: tuple[int, ...]  # the tensors among the inputs and outputs that the backward reads
    constant: tuple[int, ...]  # outputs that no gradient flows through


def recording(call: Call, wanted: Flags) -> Recording:
    if (found := call.derivatives.get(wanted)) is None:
        seeded = tuple(spec.dtype.is_floating_point for spec in call.outputs)
        read = {place for _, places in gradients(call, wanted, seeded, False).stages for place in places}
        builder = _Builder(call, call.inputs)
        reached = {result for result, _ in push_forward(call.formula, builder.values, builder.seeds(wanted))}
        found = call.derivatives[wanted] = Recording(
            tuple(place for place in sorted(read) if place < len(call.inputs) + len(call.outputs)),
            tuple(index for index, is_float in enumerate(seeded) if not is_float or index not in reached),
        )
    return found  # type: ignore[no-any-return]


def gradients(call: Call, wanted: Flags, seeded: Flags, final: bool) -> Derivative:
    """The gradients of the wanted inputs, given those of the seeded outputs. `final` ones have no derivative."""
    key = (wanted, seeded, final and call.kernel == "softmax")
    if (found := call.derivatives.get(key)) is None:
        found = call.derivatives[key] = _gradients(call, *key)
    return found  # type: ignore[no-any-return]


def tangents(call: Call, seeded: Flags) -> Derivative:
    """The tangents of the floating outputs, given those of the seeded inputs."""
    builder = _Builder(call, call.inputs)
    found = push_forward(call.formula, builder.values, builder.seeds(seeded))
    if call.kernel == "softmax" and found:
        found = {(0, 0): builder.through_softmax(found[0, 0])}
    specs = {index: spec for index, spec in enumerate(call.outputs) if spec.dtype.is_floating_point}
    places = builder.add_stage(found, specs)
    return Derivative(tuple(builder.stages), tuple(map(places.get, range(len(call.outputs)))))


def _gradients(call: Call, wanted: Flags, seeded: Flags, fused_softmax: bool) -> Derivative:
    builder = _Builder(call, call.outputs)
    seeds = builder.seeds(seeded)
    fused_softmax = fused_softmax and not any(wanted[1:])
    if call.kernel == "softmax" and seeds and not fused_softmax:
        seeds = {(0, 0): builder.through_softmax(seeds[0, 0])}
    found = pull_back(call.formula, builder.values, seeds)
    specs = {index: call.inputs[index] for index, _ in sorted(found) if wanted[index]}
    if fused_softmax and specs:
        places = {0: builder.add_softmax_backward(found[0, 0])}
    else:
        places = {i: place for i in specs if (place := builder.unchanged_seed(found.get((i, 0)), specs[i])) is not None}
        places |= builder.add_stage(found, {index: spec for index, spec in specs.items() if index not in places})
    return Derivative(tuple(builder.stages), tuple(map(places.get, range(len(call.inputs)))))


class _Builder:
    def __init__(self, call: Call, seed_specs: Sequence[Spec]) -> None:
        self.call, self.graph = call, Graph()
        self.pool = [*call.inputs, *call.outputs, *seed_specs]
        self.first_seed = len(call.inputs) + len(call.outputs)
        self.stages: list[tuple[Call, tuple[int, ...]]] = []
        self.results = self._read(len(call.inputs), (True,) * len(call.outputs))
        self.values = replay(self.graph, call.formula, self.results if call.saves_outputs else {})

    def seeds(self, present: Flags) -> dict[Key, Value]:
        return self._read(self.first_seed, present)

    def _read(self, first: int, present: Flags) -> dict[Key, Value]:
        return {
            (index, block): self.graph.input(first + index, spec.dtype, block)
            for index, spec in enumerate(self.pool[first : first + len(present)])
            if present[index]
            for block in range(spec.blocks)
        }

    def unchanged_seed(self, value: Value | None, spec: Spec) -> int | None:
        """The place of the incoming gradient, if it is the wanted one as it stands."""
        step = value.to(spec.dtype).step if value and spec.blocks == 1 else None
        if step is None or step.op != "input" or spec.shape != self.call.shape:
            return None
        return step.detail[0] if self.pool[step.detail[0]].shape == spec.shape else None

    def add_stage(self, values: Mapping[Key, Value], specs: Mapping[int, Spec]) -> dict[int, int]:
        """One call for all of these tensors, with zeros in blocks that have no value. Returns their places."""
        if not specs:
            return {}
        results = [
            {
                block: values.get((index, block)) or self.graph.constant(0, compute_dtype(spec.dtype))
                for block in range(spec.blocks)
            }
            for index, spec in specs.items()
        ]
        return dict(zip(specs, self._add_call(results, list(specs.values()), "map"), strict=True))

    def through_softmax(self, seed: Value) -> Value:
        """Softmax's Jacobian is symmetric, so this serves gradients and tangents."""
        y, seed = self.results[0, 0].widen(), seed.widen()
        shape = resized(self.call.shape, self.call.dim, 1)
        (place,) = self._add_call([{0: y * seed}], [Spec(shape, dense_strides(shape), y.dtype)], "map")
        return y * (seed - self.graph.input(place, y.dtype))

    def add_softmax_backward(self, gradient: Value) -> int:
        y = self.results[0, 0].widen()
        return self._add_call([{0: y}, {0: gradient.to(y.dtype)}], self.call.inputs[:1], "softmax_backward")[0]

    def _add_call(self, results: Sequence[Mapping[int, Value]], specs: Sequence[Spec], kernel: Any) -> range:
        formula, places = compact(self.graph.finish(results))
        inputs = tuple(self.pool[place] for place in places)
        outputs = tuple(spec._replace(strides=strides_like(spec.shape, spec.strides)) for spec in specs)
        call = self.call
        self.stages.append((Call(formula, call.shape, inputs, outputs, call.device, call.dim, kernel), places))
        self.pool += outputs
        return range(len(self.pool) - len(outputs), len(self.pool))
