"""Which results of one launch share an autograd node.

A backward runs, and frees, the graphs of all of a node's inputs, even of those that get no gradient. So results share a
node only if a computed input ties them together in PyTorch too. Results of leaves alone are tied by a common leaf.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..formula.call import Call, Operand
from ..formula.graph import Graph
from .derivatives import once_for_each_call

_CONSTANT, _LEAF, _COMPUTED = range(3)


class Part(NamedTuple):
    call: Call
    outputs: tuple[int, ...]
    detached: frozenset[int]  # the inputs that belong only to other parts


def parts_of(call: Call, operands: Sequence[Operand]) -> tuple[Part, ...]:
    """None at all if one node serves the whole call."""
    kinds = tuple(
        [
            (_LEAF if x.is_leaf else _COMPUTED) if isinstance(x, Tensor) and x.requires_grad else _CONSTANT
            for x in operands
        ]
    )
    return _divided(call, kinds)


@once_for_each_call
def _divided(call: Call, kinds: Sequence[int]) -> tuple[Part, ...]:
    histories = [frozenset(p for p in history if kinds[p] != _CONSTANT) for history in call.formula.histories()]
    ties = {
        output: frozenset(index for index in histories[output] if kinds[index] == _COMPUTED) or histories[output]
        for output in call.branches
        if histories[output]
    }
    # Those that meet the same others all meet each other. A sum of two losses meets both, and so joins neither.
    groups: dict[frozenset[int], list[int]] = {}
    for output, own in ties.items():
        groups.setdefault(frozenset(other for other in ties if own & ties[other]), []).append(output)
    if len(groups) < 2:
        return ()
    everything = frozenset(range(len(kinds)))
    return tuple(
        Part(_only(call, outputs), tuple(outputs), everything.difference(*(histories[y] for y in outputs)))
        for outputs in groups.values()
    )


def _only(call: Call, outputs: Sequence[int]) -> Call:
    """With no gradient through the other results, unless the backward reads them."""
    graph = Graph()
    values = graph.copy(call.formula, lambda *_: None)
    results = [
        [values[step] if output in (*outputs, *call.saved) else values[step].apply("detach") for step in steps]
        for output, steps in enumerate(call.formula.results)
    ]
    visible = call.visible.intersection(outputs)
    return dataclasses.replace(call, formula=graph.finish(results), branches=tuple(outputs), visible=visible).prepared()
