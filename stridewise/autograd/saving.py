"""Which of its outputs a call saves, so that its backward reads the fewest bytes."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..formula import reductions
from ..formula.call import Call, Spec
from ..formula.dtypes import HALVES
from ..formula.graph import Formula, Graph, Key, Value
from ..formula.primitives import PRIMITIVES
from ..formula.shapes import dense_strides, strides_like
from .chain_rule import activations_behind, pull_back, restate

_LONG_ROW_ELEMENTS = 257  # from which a statistic is cheaper to store than to reduce again
_PASSES_GRADIENTS = ("cast", "add", "where", "detach", "attach", "eq")

Softmaxes = dict[int, tuple[str, int]]  # by a result's step: "softmax" or "log_softmax", and the step of its logits


class _Option(NamedTuple):
    formula: Formula  # whose results beyond the call's own are statistics, for hidden outputs
    saved: tuple[int, ...]
    reads: frozenset[int]  # by the backward: indices among the inputs and then the outputs


def saving_activations(call: Call, may_be_saved: tuple[bool, ...]) -> Call:
    """Save the outputs if the backward needs nothing else: each is an activation of sums."""
    steps = (step for step in call.formula.steps if step.args and step.op not in _PASSES_GRADIENTS)
    if all(PRIMITIVES[step.op].needs_only_result for step in steps):
        return dataclasses.replace(call, saved=tuple(index for index, may in enumerate(may_be_saved) if may))
    return call


def saving_cheapest(call: Call, may_be_saved: tuple[bool, ...]) -> Call:
    """For a call with reductions. The statistics of a long row become hidden outputs, which stay differentiable."""
    options = _options(call, may_be_saved)
    sizes = [math.prod(spec.shape) * spec.dtype.itemsize for spec in call.inputs + call.outputs]
    formula, saved, _ = min(options, key=lambda option: sum([sizes[x] for x in option.reads if x < len(sizes)]))
    shape, statistics = call.statistics_shape, formula.results[len(call.outputs) :]
    hidden = [Spec(shape, dense_strides(shape), formula.steps[step].dtype) for (step,) in statistics]
    return dataclasses.replace(call, formula=formula, outputs=(*call.outputs, *hidden), saved=saved, hidden=len(hidden))


def saving_a_copy(call: Call, operand: int) -> Call | None:
    """With a hidden output that the backward reads in place of this input.

    None unless the call reads each element once, and the copy would add no edge to autograd's graph.
    """
    spec, formula, new = call.inputs[operand], call.formula, len(call.outputs)
    loads = {step.detail: index for index, step in enumerate(formula.steps) if step.op == "input"}
    copy = tuple(loads[operand, nth] for nth in spec.window_numbers if (operand, nth) in loads)
    is_read_once = spec.is_covered(call.shape) and len(copy) * math.prod(call.shape) == math.prod(spec.shape) > 1
    if not is_read_once or len(copy) < len(spec.window_numbers) or operand in call.detached:
        return None
    return dataclasses.replace(
        call,
        formula=formula._replace(results=(*formula.results, copy)),
        outputs=(*call.outputs, spec._replace(strides=strides_like(spec.shape, spec.strides))),
        saved=(*call.saved, new),
        hidden=call.hidden + 1,
        originals=call.originals and (*call.originals, new),
    )


def _options(call: Call, may_be_saved: tuple[bool, ...]) -> list[_Option]:
    """The first of equally good ones wins. It saves only each softmax, as PyTorch does, and the last saves none."""
    formula, softmaxes = call.formula, _softmaxes(call.formula)
    varies = reductions.varying(formula, call.varying.inputs)
    always: list[int] = []
    usual: list[int] = []
    optional: list[int] = []
    for output, steps in itertools.compress(enumerate(formula.results), may_be_saved):
        first = formula.steps[steps[0]]
        if first.op in ("peak", "centre"):
            always.append(output)  # a peak is stored only for another call, so no user can write to it
        elif all(step in softmaxes and varies[step] for step in steps):
            usual.append(output)
        elif first.dtype.is_floating_point and all(varies[y] and not activations_behind(formula, y) for y in steps):
            optional.append(output)  # not a statistic, since `loss /= steps` must keep working
    declared = _declaring(formula, usual, softmaxes)
    choices = dict.fromkeys([*((*usual, *more) for more in [(), *zip(optional), optional]), ()])
    return [_option(call, (*always, *chosen), declared) for chosen in choices]


def _softmaxes(formula: Formula) -> Softmaxes:
    """Only those computed for their own dtype. A graph shares equal steps, so building one again finds it."""
    graph = Graph()
    values = restate(graph, formula, {})
    built: Softmaxes = {}
    for step in formula.steps:
        if step.op == "peak" and len(step.args) == 1:
            for name in ("softmax", "log_softmax"):
                for exp, dtypes in (("exp", (step.dtype,)), ("half_exp", HALVES)):
                    y = getattr(reductions, name)(values[step.args[0]], exp, graph.apply)
                    built |= {y.to(dtype).index: (name, step.args[0]) for dtype in dtypes}
    results = (step for steps in formula.results for step in steps)
    return {step: built[values[step].index] for step in results if values[step].index in built}


def _option(call: Call, outputs: tuple[int, ...], formula: Formula) -> _Option:
    is_long = math.prod([call.shape[axis] for axis in call.reduced]) >= _LONG_ROW_ELEMENTS
    statistics = _statistics(formula, outputs) if is_long else []
    reads = _backward_reads(call, formula, outputs, statistics)
    first = len(call.inputs) + len(formula.results)
    hidden = [(step,) for index, step in enumerate(statistics, first) if index in reads]
    results = (*formula.results, *hidden)
    return _Option(formula._replace(results=results), (*outputs, *range(len(formula.results), len(results))), reads)


def _declaring(formula: Formula, outputs: Sequence[int], softmaxes: Softmaxes) -> Formula:
    """Each softmax among these becomes the primitive whose derivative needs only its result, as that is stored."""
    graph, steps = Graph(), formula.steps
    results = (index for output in outputs for index in formula.results[output] if index in softmaxes)
    unrounded = {steps[index].args[0] if steps[index].op == "cast" else index: index for index in results}

    def declared(index: int, values: Sequence[Value]) -> Value | None:
        if index not in unrounded:
            return None
        step, (name, logits) = steps[index], softmaxes[result := unrounded[index]]
        value = values[logits].apply(name, graph.restated(step, [values[arg] for arg in step.args]))
        return value.to(steps[result].dtype).to(step.dtype)

    return graph.rewritten(formula, declared)


def _statistics(formula: Formula, saved: Sequence[int]) -> list[int]:
    """Not an extremum or what follows from one: the backward must find it among values that it has computed itself."""
    recomputed: set[int] = set()
    for index, step in enumerate(formula.steps):
        if step.op in ("amax", "amin") or not recomputed.isdisjoint(step.args):
            recomputed.add(index)
    excluded = recomputed | {formula.results[output][0] for output in saved}
    return [
        index
        for index, step in enumerate(formula.steps)
        if step.op in reductions.REDUCTIONS and step.dtype.is_floating_point and index not in excluded
    ]


def _backward_reads(call: Call, formula: Formula, saved: Sequence[int], statistics: Sequence[int]) -> frozenset[int]:
    """Indices count the inputs, the outputs, these statistics, and then the incoming gradients."""
    graph, shown = Graph(), range(len(formula.results))
    extended = formula._replace(results=(*formula.results, *((step,) for step in statistics)))
    first_output, first_seed = len(call.inputs), len(call.inputs) + len(extended.results)

    def read(outputs: Sequence[int], first: int) -> dict[Key, Value]:
        return {
            (output, nth): graph.input(first + output, formula.steps[step].dtype, nth)
            for output in outputs
            for nth, step in enumerate(extended.results[output])
            if formula.steps[step].dtype.is_floating_point
        }

    values = restate(graph, extended, read([*saved, *range(len(shown), len(extended.results))], first_output))
    gradients = pull_back(formula, values, read(shown, first_seed), call.varying)
    wanted = [gradient for (index, _), gradient in gradients.items() if not call.inputs[index].is_number]
    return frozenset(index for index, _ in graph.finish([wanted]).inputs)
