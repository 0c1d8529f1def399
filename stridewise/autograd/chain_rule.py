"""Reverse- and forward-mode differentiation of a formula, in time linear in its length.

Both extend a graph in which the formula has been restated, and map (tensor, window) keys to values.
"""

from collections.abc import Mapping

from ..formula import reductions
from ..formula.call import Varying
from ..formula.dtypes import compute_dtype
from ..formula.graph import Formula, Graph, Key, Value
from ..formula.primitives import PRIMITIVES
from ..formula.reductions import REDUCTIONS


def activations_behind(formula: Formula, index: int) -> list[int]:
    """The step whose derivative needs only its result, if this step is that or its one floating cast.

    Behind a `where` or another cast, the activation has values that this step has lost.
    """
    step = formula.steps[index]
    if step.op == "cast" and step.dtype.is_floating_point:
        step = formula.steps[index := step.args[0]]
    return [index] if step.op in PRIMITIVES and PRIMITIVES[step.op].needs_only_result else []


def restate(graph: Graph, formula: Formula, saved_results: Mapping[Key, Value]) -> list[Value]:
    """Add a formula's steps to a graph. A saved result stands in for its step, and for the activation that gave it."""
    substitutes = {
        index: saved_results[key].to(formula.steps[index].dtype)
        for key, result in _result_steps(formula).items()
        if key in saved_results
        for index in (result, *activations_behind(formula, result))
    }
    return graph.copy(formula, lambda index, _: substitutes.get(index))


def pull_back(
    formula: Formula,
    values: list[Value],
    seeds: Mapping[Key, Value],
    varying: Varying,
    handles: Mapping[Key, Value] | None = None,
) -> dict[Key, Value]:
    """The gradient of each input that the seeded results depend on.

    Where a result's last primitive reads its own value, the gradient of that reading goes to the result's handle.
    """
    varies = reductions.varying(formula, varying.inputs)
    adjoints: dict[int, Value] = {}
    along_row: dict[int, Value] = {}  # what a statistic gets from each element of its row, and has yet to sum

    def contribute(index: int, value: Value, is_per_element: bool) -> None:
        totals = along_row if is_per_element and not varies[index] else adjoints
        _accumulate(totals, index, value.to(compute_dtype(formula.steps[index].dtype)))

    def pass_on(index: int, seed: Value, handle: Value | None = None) -> None:
        step, own = formula.steps[index], values[index]
        only_selects = step.op in ("cast", "where")
        own = own.apply("attach", handle.to(own.dtype)) if handle and not only_selects else own
        for arg, partial in zip(step.args, _partials(formula, values, index, own, seed), strict=False):
            if partial is not None and formula.steps[arg].dtype.is_floating_point:
                if handle and only_selects and formula.steps[arg].args and varies[arg] == varies[index]:
                    pass_on(arg, partial.to(compute_dtype(formula.steps[arg].dtype)), handle)
                else:
                    contribute(arg, partial, varies[index] or step.op in REDUCTIONS)

    for key, index in _result_steps(formula).items():
        step = formula.steps[index]
        if key in seeds and handles and key in handles and step.args and varies[index] == (key in varying.outputs):
            pass_on(index, seeds[key].to(compute_dtype(step.dtype)), handles[key])
        elif key in seeds:
            contribute(index, seeds[key], key in varying.outputs)
    for index in reversed(range(len(formula.steps))):
        if index in along_row:
            _accumulate(adjoints, index, along_row[index].apply("sum"))
        if index in adjoints:
            pass_on(index, adjoints[index])
    return {
        formula.steps[index].detail: value for index, value in adjoints.items() if formula.steps[index].op == "input"
    }


def push_forward(formula: Formula, values: list[Value], seeds: Mapping[Key, Value]) -> dict[Key, Value]:
    """The tangent of each result that depends on the seeded inputs."""
    tangents: dict[int, Value] = {}
    for index, step in enumerate(formula.steps):
        if not step.dtype.is_floating_point:
            continue
        if step.op == "input" and step.detail in seeds:
            tangents[index] = seeds[step.detail].to(compute_dtype(step.dtype))
        for position, arg in enumerate(step.args):
            partials = _partials(formula, values, index, values[index], tangents[arg], True) if arg in tangents else ()
            if partials and (partial := partials[position]) is not None:
                _accumulate(tangents, index, partial.to(compute_dtype(step.dtype)))
        if step.op in REDUCTIONS and index in tangents:
            tangents[index] = tangents[index].apply("sum")
    return {key: tangents[index] for key, index in _result_steps(formula).items() if index in tangents}


def _result_steps(formula: Formula) -> dict[Key, int]:
    return {(result, window): step for result, steps in enumerate(formula.results) for window, step in enumerate(steps)}


def _partials(
    formula: Formula, values: list[Value], index: int, own: Value, seed: Value, forward: bool = False
) -> tuple[Value | None, ...]:
    step = formula.steps[index]
    if step.op == "cast" or not step.args:
        return (seed,)
    rule = (forward and PRIMITIVES[step.op].tangent) or PRIMITIVES[step.op].derivative
    return rule(seed, own, *(values[arg] for arg in step.args)) if rule else ()


def _accumulate(totals: dict[int, Value], index: int, value: Value) -> None:
    totals[index] = totals[index] + value if index in totals else value
