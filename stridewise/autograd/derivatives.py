"""The call that computes a call's gradients or tangents. `formula/chain_rule.py` supplies its steps.

A derivative draws its operands from a pool: the call's inputs, its outputs, and the seeds (incoming gradients or
tangents). Its own outputs follow those. It is derived from an outline of the call, without sizes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..cache import Section
from ..formula.call import Call, Spec, Varying
from ..formula.dtypes import compute_dtype
from ..formula.graph import Formula, Graph, Key, Value, compact
from ..formula.shapes import strides_like
from .chain_rule import pull_back, push_forward, restate

Flags = tuple[bool, ...]


class Derivative(NamedTuple):
    call: Call | None  # None where there is nothing to compute
    operands: tuple[int, ...]  # places in the pool
    results: tuple[int | None, ...]  # likewise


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
    varying: Varying
    saved: tuple[int, ...]
    inputs: tuple[_Tensor, ...]
    outputs: tuple[_Tensor, ...]


class _Derived(NamedTuple):
    formula: Formula
    operands: tuple[int, ...]
    like: tuple[int, ...]  # for each output, the place of a tensor with its spec
    results: tuple[int | None, ...]


_savings: Section[Saving] = Section(1)
_derivatives: Section[Derivative] = Section(2)
_by_outline: Section[Any] = Section(16)


def saving(call: Call, wanted: Flags) -> Saving:
    return _savings.get((call, wanted)) or _savings.put((call, wanted), _derived(_saving, call, wanted))


def gradients(call: Call, wanted: Flags, seeded: Flags) -> Derivative:
    """The gradients of the wanted inputs, given those of the seeded outputs."""
    key = (call, wanted, seeded)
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
    outline = _Outline(call.formula, call.varying, call.saved, tensors[:count], tensors[count:])
    key = (derive, outline, *flags)
    return _by_outline.get(key) or _by_outline.put(key, derive(outline, *flags))


def _each_once(spec: Spec, call: Call) -> bool:
    return spec.is_covered(call.shape) and len(spec.window_numbers) * math.prod(call.shape) == math.prod(spec.shape)


def _sized(derived: _Derived, call: Call, seeds: Sequence[Spec]) -> Derivative:
    pool, (formula, operands, like, results) = [*call.inputs, *call.outputs, *seeds], derived
    inputs = tuple(pool[place] for place in operands)
    outputs = tuple(pool[place]._replace(strides=strides_like(*pool[place][:2])) for place in like)
    computing = Call(formula, call.shape, inputs, outputs, call.device, call.reduced, call.indices) if outputs else None
    return Derivative(computing, operands, results)


def _saving(call: _Outline, wanted: Flags) -> Saving:
    seeded = tuple(output.dtype.is_floating_point for output in call.outputs)
    forward = _Derivation(call, call.inputs)
    reached = {result for result, _ in push_forward(call.formula, forward.values, forward.seeds(wanted))}
    return Saving(
        tuple(place for place in _gradients(call, wanted, seeded).operands if place < forward.first_seed),
        tuple(index for index, is_float in enumerate(seeded) if not is_float or index not in reached),
    )


def _tangents(call: _Outline, seeded: Flags) -> _Derived:
    derivation = _Derivation(call, call.inputs)
    found = push_forward(call.formula, derivation.values, derivation.seeds(seeded))
    floating = [index for index, output in enumerate(call.outputs) if output.dtype.is_floating_point]
    results = [derivation.by_window(found, index, call.outputs[index]) for index in floating]
    places = {index: place for place, index in enumerate(floating, len(derivation.given))}
    like = tuple(len(call.inputs) + index for index in floating)
    return _Derived(*compact(derivation.graph.finish(results)), like, tuple(map(places.get, range(len(call.outputs)))))


def _gradients(call: _Outline, wanted: Flags, seeded: Flags) -> _Derived:
    derivation = _Derivation(call, call.outputs)
    found = pull_back(call.formula, derivation.values, derivation.seeds(seeded), call.varying)
    reached = {
        index: derivation.by_window(found, index, call.inputs[index]) for index, _ in sorted(found) if wanted[index]
    }
    places = {}
    alike: dict[Any, list[int]] = {}  # equal gradients are written once
    for index, by_window in reached.items():
        if (place := derivation.unchanged_seed(by_window, call.inputs[index])) is not None:
            places[index] = place
        else:
            alike.setdefault((call.inputs[index], *(value.index for value in by_window)), []).append(index)
    firsts = tuple(indices[0] for indices in alike.values())
    places |= {index: place for place, indices in enumerate(alike.values(), len(derivation.given)) for index in indices}
    formula = derivation.graph.finish([reached[index] for index in firsts])
    return _Derived(*compact(formula), firsts, tuple(map(places.get, range(len(call.inputs)))))


class _Derivation:
    """A derivative under construction, over a graph that starts with the call's own formula."""

    def __init__(self, call: _Outline, seeds: Sequence[_Tensor]) -> None:
        self.graph, self.given = Graph(), [*call.inputs, *call.outputs, *seeds]
        self.first_seed = len(call.inputs) + len(call.outputs)
        saved = self._read(len(call.inputs), tuple(index in call.saved for index in range(len(call.outputs))))
        self.values = restate(self.graph, call.formula, saved)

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
