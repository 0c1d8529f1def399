"""Group a formula's reductions into passes over a row. Each pass may use the statistics of those before it."""

from collections.abc import Container
from typing import NamedTuple

from ..formula.chain_rule import Key
from ..formula.graph import Formula
from ..formula.reductions import REDUCTIONS, varying


class Term(NamedTuple):
    step: int  # the reduction
    kind: str  # its name; or "exp" or "half_exp", for a sum of those of the distances from the preceding peak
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
            if (peak := _peak_of(formula, index)) and peak not in paired:
                terms = groups[level, -1]
                terms.insert(terms.index(peak) + 1, Term(index, steps[args[0]].op, peak.reads))
                paired.add(peak)
            else:
                level, position = level + 1, _position(formula, index, varies, positions)
                groups.setdefault((level, position), []).append(Term(index, op, args[0]))
        levels.append(level)
    return tuple(Pass(tuple(terms), None if at < 0 else at) for (_, at), terms in sorted(groups.items()))


def _peak_of(formula: Formula, index: int) -> Term | None:
    """For `sum(exp(x - peak(x)))`, which one pass can find together with the peak."""
    steps = formula.steps
    weights = steps[steps[index].args[0]]
    if steps[index].op == "sum" and weights.op in ("exp", "half_exp") and steps[weights.args[0]].op == "sub":
        x, peak = steps[weights.args[0]].args
        if steps[peak][:2] == ("peak", (x,)):
            return Term(peak, "peak", x)
    return None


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
