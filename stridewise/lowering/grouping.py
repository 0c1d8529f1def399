"""Which of a function's results share a call: those of one shape, and those that fit beside them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..formula.reductions import REDUCTIONS
from ..formula.shapes import Shape
from ..tensors.graph import Reduced, StoredTensor, TensorGraph

_MAX_BLOCKS = 4  # of a larger result. Each is another copy of its steps, and more leave too few threads their registers
_MAX_UNRELATED = 8  # results of one shape. Beyond that, those that read no common tensor get calls of their own


class Group(NamedTuple):
    outputs: list[StoredTensor]  # equal shapes are neighbours
    reduced: Reduced | None = None  # if those after the first shape's have one element for each row


def grouped(graph: TensorGraph, outputs: Sequence[StoredTensor], may_stack: bool) -> list[Group]:
    by_shape: dict[tuple[Shape, object, int], list[StoredTensor]] = {}
    for y in outputs:
        by_shape.setdefault((y.meta.shape, y.meta.device, graph.depth(y.step)), []).append(y)
    groups: list[Group] = []
    for alike in sorted(by_shape.values(), key=lambda alike: -math.prod(alike[0].meta.shape)):
        reduced = next(filter(None, (graph.last_reduction(y.step) for y in alike)), None)
        for nth, host in enumerate(groups):
            first, own = host.outputs[0], alike[0]
            if (first.meta.device, graph.depth(first.step)) == (own.meta.device, graph.depth(own.step)) and (
                _are_statistics(alike, reduced, host) if reduced else may_stack and _are_a_block(graph, alike, host)
            ):
                groups[nth] = Group(host.outputs + alike, reduced)
                break
        else:
            groups.append(Group(alike))
    order = {y: nth for nth, y in enumerate(outputs)}
    groups = [part for group in groups for part in _related(graph, group)]
    return sorted(groups, key=lambda group: order[group.outputs[0]])


def _related(graph: TensorGraph, group: Group) -> list[Group]:
    """Such as an optimizer's writes for each parameter, which would otherwise make a huge kernel for each shape."""
    if len(group.outputs) <= _MAX_UNRELATED or not _has_one_shape(group):
        return [group]
    parts: dict[int, list[StoredTensor]] = {}  # by the last result of each
    joined: dict[int, int] = {}  # by a result: the later one whose part took over its own
    readers: dict[int, int] = {}  # by an input's step: the last result that reads it
    for nth, y in enumerate(group.outputs):
        parts[nth] = [y]
        for index in _behind(graph, [y]):
            if graph.steps[index].op == "input" and graph.varies(index) and graph.described[index].meta.shape:
                other, readers[index] = readers.get(index, nth), nth
                while other in joined:
                    other = joined[other]
                if other != nth:
                    parts[nth], joined[other] = parts.pop(other) + parts[nth], nth
    return [group._replace(outputs=outputs) for outputs in parts.values()]


def _are_statistics(outputs: Sequence[StoredTensor], reduced: Reduced, host: Group) -> bool:
    kept = [size for dim, size in enumerate(reduced.shape) if size > 1 and dim not in reduced.dims]
    is_free = host.reduced == reduced or _has_one_shape(host)
    is_host = is_free and host.outputs[0].meta.shape == reduced.shape
    return is_host and kept == [size for size in outputs[0].meta.shape if size != 1]


def _are_a_block(graph: TensorGraph, outputs: Sequence[StoredTensor], host: Group) -> bool:
    """Such as a rotary embedding's keys, beside queries with more heads. One call reads their common inputs once.

    Both must come from a `cat`. Other results of different shapes are promised autograd nodes of their own.
    """
    shape, larger = outputs[0].meta.shape, host.outputs[0].meta.shape
    if not _has_one_shape(host) or len(shape) != len(larger) or 0 in shape:
        return False
    blocks = [whole / part for part, whole in zip(shape, larger, strict=True) if part != whole]
    if len(blocks) > 1 or blocks[0] not in range(2, _MAX_BLOCKS + 1):
        return False
    own, hosts = _behind(graph, outputs), _behind(graph, host.outputs)
    ops = [{graph.steps[index].op for index in steps} for steps in (own, hosts)]
    is_shared = any(graph.steps[index].op == "input" and graph.varies(index) for index in own & hosts)
    return is_shared and all("cat" in names and names.isdisjoint(REDUCTIONS) for names in ops)


def _has_one_shape(group: Group) -> bool:
    return group.outputs[0].meta.shape == group.outputs[-1].meta.shape


def _behind(graph: TensorGraph, outputs: Sequence[StoredTensor]) -> set[int]:
    """The steps that they depend on."""
    steps: set[int] = set()
    pending = [y.step for y in outputs]
    while pending:
        if (index := pending.pop()) not in steps:
            steps.add(index)
            pending += graph.steps[index].args
    return steps
