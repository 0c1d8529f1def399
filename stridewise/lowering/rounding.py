"""Which computed halves are rounded. PyTorch rounds them all, and we those whose extra bits could be seen.

- One that is stored or cast is rounded for its other uses too, so that a value has one value.
- One on which a jump depends is computed and rounded as in PyTorch, so that both land on the same side.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ..formula.dtypes import HALVES
from ..tensors.graph import TensorGraph

_JUMPS = {"floor", "ceil", "trunc", "round", "sign", "copysign", "heaviside"}
_JUMPS |= {"fmod", "remainder", "floor_divide", "trunc_divide"}
# These are made of the same comparisons and choices as the continuous activations, so only their names tell.
JUMPING_FUNCTIONS = ("threshold", "hardshrink", "nan_to_num")
# Steps whose elements are those of some of their arguments.
_MOVES = dict.fromkeys(("half", "view", "cat", "replace", "detach", "where"), slice(None)) | {"attach": slice(1)}


class Rounding(NamedTuple):
    rounded: frozenset[int] = frozenset()  # "half" steps
    decisive: frozenset[int] = frozenset()  # the steps on which a jump depends, which take no cheaper instructions


def rounding_for(graph: TensorGraph, stored: Iterable[int]) -> Rounding:
    """Given the steps that become real tensors."""
    halves = {index for index, step in enumerate(graph.steps) if step.op == "half"}
    if not halves:
        return Rounding()
    live, decisive = set(stored), set(graph.decisive)
    cast: set[int] = set()  # their elements reach a cast to a half
    read = set(live)  # their elements reach anything else
    for index in reversed(range(len(graph.steps))):
        step, args = graph.steps[index], graph.arguments(index)
        if index in decisive or (index in live and step.op in _JUMPS):
            decisive.update(args)
        if index not in live:
            continue
        live.update(args)
        if step.op in _MOVES:
            for reached in (cast, read):
                reached.update(args[_MOVES[step.op]] if index in reached else ())
        else:
            (cast if step.op == "cast" and step.dtype in HALVES else read).update(args)
    return Rounding(frozenset(halves & (decisive | cast & read)), frozenset(decisive))
