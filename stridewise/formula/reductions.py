"""Steps that reduce a row: the elements of a call that differ only along its reduced dimensions.

A value either varies along the row, or is a *statistic*: one number for the whole row. A reduction takes one argument
for each piece of the row, and gives a statistic.
"""

import functools
from collections.abc import Callable, Container, Sequence

import torch

from .graph import Formula, Graph, Value

# "peak" is a maximum that is finite. "centre" is a mean that is exact for equal values. Neither has a gradient.
# "count" is the number of elements, by which kernels weigh the centres of a row's parts.
REDUCTIONS = ("sum", "amax", "amin", "peak", "centre", "count")
_JOINS = {"sum": "add", "amax": "maximum", "amin": "minimum", "peak": "maximum"}
# These take the value of one argument. The others are there only for the derivative.
_TAKEN_FROM = {"attach": 0, "squared_gap": 0, "softmax": 1, "log_softmax": 1}

Reduce = Callable[[str, Value], Value]  # the reduction of that name, for each element of its row


def varying(formula: Formula, inputs: Container[tuple[int, int]]) -> list[bool]:
    """Whether each step varies along the row, given the inputs that do."""
    varies: list[bool] = []
    for op, args, _, detail in formula.steps:
        inherited = op not in REDUCTIONS and any(varies[arg] for arg in args)
        varies.append(inherited or (op in ("input", "index") and detail in inputs))
    return varies


def for_evaluation(formula: Formula) -> Formula:
    """Without the steps that only its derivative needs."""
    taken = {index: args[_TAKEN_FROM[op]] for index, (op, args, _, _) in enumerate(formula.steps) if op in _TAKEN_FROM}
    if not taken:
        return formula
    return Graph().rewritten(formula, lambda index, values: values[taken[index]] if index in taken else None)


def of_pieces(op: str, pieces: Sequence[Value], has_rows: bool) -> Value:
    """A reduction as kernels take it, of one piece at a time. Without rows, each piece is a single element."""
    if op == "centre":
        first, *rest = [x.apply(op, x.apply("count")) for x in pieces] if has_rows else pieces
        if not rest:
            return first
        are_equal = functools.reduce(Value.__and__, map(first.equals, rest))
        return are_equal.where(first, sum(rest, first) / len(pieces))
    joined = functools.reduce(lambda a, b: a.apply(_JOINS[op], b), pieces)
    return joined.apply(op) if has_rows else finite(joined) if op == "peak" else joined


def finite(x: Value) -> Value:
    largest = torch.finfo(x.dtype).max
    return x.apply("clamp", -largest, largest)


def exponentials(x: Value, exp: str, reduce: Reduce) -> tuple[Value, Value, Value]:
    """A row's peak, the exponentials of its distances from that, and their sum."""
    peak = reduce("peak", x)
    weights = (x - peak).apply(exp)
    return peak, weights, reduce("sum", weights)


def normalizer(total: Value) -> Value:
    """The sum of the exponentials, but NaN for a row that holds infinity, as in PyTorch."""
    return (total < torch.inf).where(total, torch.nan)


def softmax(x: Value, exp: str, reduce: Reduce) -> Value:
    _, weights, total = exponentials(x, exp, reduce)
    return weights * (1 / normalizer(total))


def log_softmax(x: Value, exp: str, reduce: Reduce) -> Value:
    peak, _, total = exponentials(x, exp, reduce)
    return (x - peak) - normalizer(total).apply("log")
