"""Reverse- and forward-mode differentiation of a formula, in time linear in its length.

Both extend a graph in which the formula has been restated, and map (tensor, window) keys to values.
"""

from collections.abc import Mapping

from .dtypes import compute_dtype
from .graph import Formula, Graph, Value
from .primitives import PRIMITIVES

Key = tuple[int, int]
_PASSES_GRADIENTS = ("cast", "add", "where", "detach", "eq")


def results_suffice(formula: Formula) -> bool:
    """Whether the backward can start from the results alone: each is an activation of sums, or a choice of them."""
    return all(
        not step.args or step.op in _PASSES_GRADIENTS or PRIMITIVES[step.op].needs_only_result for step in formula.steps
    )


def restate(graph: Graph, formula: Formula, saved_results: Mapping[Key, Value]) -> list[Value]:
    """Add a formula's steps to a graph. A saved result stands in for the activation that gave it."""
    stand_ins: dict[int, Value] = {}
    pending = [(step, saved_results[key]) for key, step in _result_steps(formula).items() if key in saved_results]
    while pending:
        index, saved = pending.pop()
        step = formula.steps[index]
        if step.op in ("cast", "where"):
            pending += [(arg, saved) for arg in step.args[-2:]]
        elif step.args and PRIMITIVES[step.op].needs_only_result:
            stand_ins[index] = saved.to(step.dtype)
    values: list[Value] = []
    for index, step in enumerate(formula.steps):
        args = tuple(values[arg].index for arg in step.args)
        values.append(stand_ins.get(index) or graph.add(step._replace(args=args)))
    return values


def pull_back(formula: Formula, values: list[Value], seeds: Mapping[Key, Value]) -> dict[Key, Value]:
    """The gradient of each input that the seeded results depend on."""
    adjoints: dict[int, Value] = {}
    for key, index in _result_steps(formula).items():
        if key in seeds:
            _accumulate(adjoints, index, seeds[key].to(compute_dtype(formula.steps[index].dtype)))
    for index in reversed(range(len(formula.steps))):
        step = formula.steps[index]
        if index in adjoints:
            for arg, partial in zip(step.args, _partials(formula, values, index, adjoints[index]), strict=False):
                dtype = formula.steps[arg].dtype
                if partial is not None and dtype.is_floating_point:
                    _accumulate(adjoints, arg, partial.to(compute_dtype(dtype)))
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
            partials = _partials(formula, values, index, tangents[arg]) if arg in tangents else ()
            if partials and (partial := partials[position]) is not None:
                _accumulate(tangents, index, partial.to(compute_dtype(step.dtype)))
    return {key: tangents[index] for key, index in _result_steps(formula).items() if index in tangents}


def _result_steps(formula: Formula) -> dict[Key, int]:
    return {(result, window): step for result, steps in enumerate(formula.results) for window, step in enumerate(steps)}


def _partials(formula: Formula, values: list[Value], index: int, seed: Value) -> tuple[Value | None, ...]:
    step = formula.steps[index]
    if step.op == "cast":
        return (seed,)
    rule = PRIMITIVES[step.op].derivative if step.args else None
    return rule(seed, values[index], *(values[arg] for arg in step.args)) if rule else ()


def _accumulate(totals: dict[int, Value], index: int, value: Value) -> None:
    totals[index] = totals[index] + value if index in totals else value
