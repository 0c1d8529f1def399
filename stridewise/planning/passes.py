"""Group a formula's reductions into passes over a row. Each pass may use the statistics of those before it."""

from collections.abc import Container
from typing import NamedTuple

from ..formula.graph import Formula, Key
from ..formula.reductions import REDUCTIONS, varying

_MEASURED_FROM = {"exp": "peak", "half_exp": "peak", "squares": "centre"}


class Term(NamedTuple):
    step: int  # the reduction
    # Its name. A sum over the distances from the preceding term, a peak or a centre, is named for what it takes of
    # each: "exp", "half_exp" or "squares". A centre follows its count.
    kind: str
    reads: int  # the step that gives each element's value


class Pass(NamedTuple):
    terms: tuple[Term, ...]
    position: int | None = None  # the step that says which element to read, if its sums are 0 at all others


def passes(formula: Formula, moving: Container[Key] = (), positions: Container[Key] = ()) -> tuple[Pass, ...]:
    """Given the inputs that move along the row, and those that count it, a sum that picks reads one element."""
    steps, varies = formula.steps, varying(formula, moving)
    levels: list[int] = []  # how many passes must come before each step is known
    groups: dict[tuple[int, int], list[Term]] = {}  # by level and position
    paired: set[Term] = set()
    for index, (op, args, _, _) in enumerate(steps):
        level = max([levels[arg] for arg in args], default=0)
        if op in REDUCTIONS:
            leader, kind = _leader(formula, index)
            if leader and leader not in paired:
                terms = groups[level, -1]
                terms.insert(terms.index(leader) + 1, Term(index, kind, leader.reads))
                paired.add(leader)
            else:
                level, position = level + 1, _position(formula, index, varies, positions)
                groups.setdefault((level, position), []).append(Term(index, op, args[0]))
        levels.append(level)
    return tuple(Pass(tuple(terms), None if at < 0 else at) for (_, at), terms in sorted(groups.items()))


def _leader(formula: Formula, index: int) -> tuple[Term | None, str]:
    """The term that a reduction needs, if one pass can find both, and the reduction's kind as a term beside it.

    So it is for a centre, for `sum(exp(x - peak(x)))`, and for the sum of the squares of `x - centre(x)`.
    """
    steps = formula.steps
    op, args, _, _ = steps[index]
    if op == "centre":
        return Term(args[1], "count", args[0]), op
    each = steps[args[0]]
    kind = "squares" if each.op == "mul" and each.args[0] == each.args[1] else each.op
    if op == "sum" and kind in _MEASURED_FROM and steps[each.args[0]].op == "sub":
        x, origin = steps[each.args[0]].args
        if steps[origin].op == _MEASURED_FROM[kind] and steps[origin].args[0] == x:
            return Term(origin, steps[origin].op, x), kind
    return None, op


def _position(formula: Formula, index: int, varies: list[bool], positions: Container[Key]) -> int:
    """For `sum(where(index == position, x, 0))`, where the position is a statistic. Otherwise -1."""
    steps = formula.steps
    choice = steps[steps[index].args[0]]
    if steps[index].op == "sum" and choice.op == "where":
        test, _, otherwise = (steps[arg] for arg in choice.args)
        is_zero = otherwise.op == "constant" and otherwise.number == 0
        if is_zero and test.op == "eq" and steps[test.args[0]].detail in positions and not varies[test.args[1]]:
            return test.args[1]
    return -1
