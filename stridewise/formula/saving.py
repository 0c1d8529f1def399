"""Which of its outputs a call saves, so that its backward reads the fewest bytes."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..cache import Section
from . import reductions
from .call import Call, Spec, Varying
from .chain_rule import activations_behind, pull_back, restate
from .dtypes import HALVES
from .graph import Formula, Graph, Value
from .primitives import PRIMITIVES
from .shapes import dense_strides

_LONG_ROW = 512  # from which a statistic is cheaper to store than to reduce again
_PASSES_GRADIENTS = ("cast", "add", "where", "detach", "eq")


class _Option(NamedTuple):
    formula: Formula  # whose results beyond the call's own are statistics, for hidden outputs
    saved: tuple[int, ...]
    reads: frozenset[int]  # the inputs and outputs that the backward would


_options: Section[list[_Option]] = Section(16)


def saving_activations(call: Call) -> Call:
    """Save the outputs if the backward needs nothing else: each is an activation of sums, or a choice of them."""
    steps = (step for step in call.formula.steps if step.args and step.op not in _PASSES_GRADIENTS)
    if all(PRIMITIVES[step.op].needs_only_result for step in steps):
        return dataclasses.replace(call, saved=tuple(range(len(call.outputs))))
    return call


def saving_cheapest(call: Call) -> Call:
    """For a call with reductions. The statistics of a long row become hidden outputs, which stay differentiable."""
    is_long = math.prod([call.shape[axis] for axis in call.reduced]) >= _LONG_ROW
    key = (call.formula, call.varying, len(call.inputs), is_long)
    options = _options.get(key) or _options.put(key, _list_options(*key))
    sizes = [math.prod(spec.shape) * spec.dtype.itemsize for spec in call.inputs + call.outputs]
    formula, saved, _ = min(options, key=lambda option: sum([sizes[x] for x in option.reads if x < len(sizes)]))
    shape = call.statistics_shape
    hidden = [
        Spec(shape, dense_strides(shape), formula.steps[y].dtype) for (y,) in formula.results[len(call.outputs) :]
    ]
    return dataclasses.replace(call, formula=formula, outputs=(*call.outputs, *hidden), saved=saved, hidden=len(hidden))


def _list_options(formula: Formula, varying: Varying, inputs: int, is_long: bool) -> list[_Option]:
    """In order of preference: a softmax is saved as PyTorch saves it, and other outputs only for a gain."""
    varies = reductions.varying(formula, varying.inputs)
    softmaxes, candidates = _softmaxes(formula), []
    for output, steps in enumerate(formula.results):
        # A statistic is not worth it: `loss /= steps` must keep working.
        if all(varies[step] and formula.steps[step].dtype.is_floating_point for step in steps) and all(
            step in softmaxes or not activations_behind(formula, step) for step in steps
        ):
            candidates.append(output)
    preferred = tuple(output for output in candidates if formula.results[output][0] in softmaxes)
    choices = dict.fromkeys([preferred, (), *((output,) for output in candidates), tuple(candidates)])
    return [_option(_rounded(formula, saved, softmaxes), saved, varying, inputs, is_long) for saved in choices]


def _softmaxes(formula: Formula) -> dict[int, tuple[str, int]]:
    """The results that are a softmax or its logarithm, computed for their own dtype, each with its logits."""
    graph = Graph()
    found: dict[int, tuple[str, int]] = {}
    values = restate(graph, formula, {})
    for step in formula.steps:
        if step.op == "peak" and len(step.args) == 1:
            for name in ("softmax", "log_softmax"):
                for exp, dtypes in (("exp", (step.dtype,)), ("half_exp", HALVES)):
                    y = getattr(reductions, name)(values[step.args[0]], exp, graph.apply)
                    found |= {y.to(dtype).index: (name, step.args[0]) for dtype in dtypes}
    return {
        step: found[values[step].index] for steps in formula.results for step in steps if values[step].index in found
    }


def _rounded(formula: Formula, saved: Sequence[int], softmaxes: dict[int, tuple[str, int]]) -> Formula:
    """Each saved output replaces what it was rounded from, so that the backward agrees with the forward."""
    results = {}
    for index in (step for output in saved for step in formula.results[output]):
        op, args, dtype, _ = formula.steps[index]
        is_rounded = op == "cast" and dtype in HALVES and formula.steps[args[0]].dtype == torch.float32
        results[args[0] if is_rounded else index] = index
    graph = Graph()
    values: list[Value] = []
    for index, step in enumerate(formula.steps):
        value = graph.restated(step, [values[arg] for arg in step.args])
        if (result := results.get(index)) is not None:
            if result in softmaxes:
                name, logits = softmaxes[result]
                value = values[logits].apply(name, value)
            value = value.to(formula.steps[result].dtype).to(step.dtype)
        values.append(value)
    return graph.finish([[values[step] for step in steps] for steps in formula.results])


def _option(formula: Formula, saved: tuple[int, ...], varying: Varying, inputs: int, is_long: bool) -> _Option:
    # Not an extremum or what follows from one: the backward must find it among values that it has computed itself.
    recomputed: set[int] = set()
    for index, step in enumerate(formula.steps):
        if step.op in ("amax", "amin") or not recomputed.isdisjoint(step.args):
            recomputed.add(index)
    statistics = [
        (index,)
        for index, step in enumerate(formula.steps)
        if is_long and step.op in ("sum", "peak") and step.dtype.is_floating_point and index not in recomputed
    ]
    # A peak that is stored for another call is no user's result, so it can be saved as it is.
    stored = [output for output, steps in enumerate(formula.results) if formula.steps[steps[0]].op == "peak"]
    hidden = [steps for steps in statistics if steps not in [formula.results[output] for output in stored]]
    count, graph = len(formula.results), Graph()
    everything = formula._replace(results=(*formula.results, *hidden))

    def read(outputs: Sequence[int], first: int) -> dict[tuple[int, int], Value]:
        return {
            (output, nth): graph.input(first + output, formula.steps[step].dtype, nth)
            for output in outputs
            for nth, step in enumerate(everything.results[output])
        }

    saved += tuple(stored)
    values = restate(graph, everything, read([*saved, *range(count, count + len(hidden))], inputs))
    floating = [
        output for output, steps in enumerate(formula.results) if formula.steps[steps[0]].dtype.is_floating_point
    ]
    gradients = pull_back(formula, values, read(floating, inputs + len(everything.results)), varying)
    reads = frozenset(place for place, _ in graph.finish([list(gradients.values())]).inputs)
    needed = [steps for place, steps in enumerate(hidden, inputs + count) if place in reads]
    saved += tuple(range(count, count + len(needed)))
    return _Option(formula._replace(results=(*formula.results, *needed)), saved, reads)
