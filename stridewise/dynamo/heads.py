"""A matrix product joins a region only as part of a head: where just statistics of its rows are used."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from .. import torch_internals as internals
from .memory import Buffer, buffers, writes_only_its_own
from .nodes import concrete, elements, example, function_of, is_pick, retarget
from .roles import PRODUCT, Role, Verdict, decide, role, verdict


def take_heads(graph: Graph) -> None:
    if not (products := [node for node in graph.nodes if verdict(node) == PRODUCT]):
        return
    memory, nodes = buffers(graph), list(graph.nodes)
    order = {node: position for position, node in enumerate(nodes)}
    blocks = _no_grad_blocks(nodes)
    for node in products:
        if (readers := _readers_of_logits(node, memory)) is None:
            continue
        between = nodes[order[node] : max(map(order.__getitem__, readers)) + 1]
        if all(
            role(x) not in (Role.ACTS, Role.WRITES) or x in blocks or writes_only_its_own(x, memory) for x in between
        ):
            decide(node, Verdict(Role.COMPUTES))
            for block in {blocks[x] for x in between if x in blocks}:
                _dissolve(block)


def _readers_of_logits(product: Node, memory: dict[Node, Buffer]) -> list[Node] | None:
    """None unless regions compute them all, nobody else can reach them, and they end in statistics of rows."""
    width = concrete(example(product).shape[-1])
    rows, wide, readers = elements(product) // max(1, width), [product], dict[Node, None]()
    for node in wide:
        if not memory[node].is_private or not node.users:
            return None
        for user in (x for x in node.users if x not in readers):
            if role(user) not in (Role.COMPUTES, Role.VIEWS):
                return None
            readers[user] = None
            if role(user) is Role.VIEWS or is_pick(user) or elements(user) >= elements(node):
                wide.append(user)
            elif elements(user) > rows or not _reduces_rows(node, user, width):
                return None
    return list(readers)


def _reduces_rows(logits: Node, statistic: Node, width: int) -> bool:
    shape = concrete(example(logits).shape)
    return (math.prod(shape) // max(1, elements(statistic))) % (width if width in shape else shape[-1]) == 0


def _no_grad_blocks(nodes: Sequence[Node]) -> dict[Node, tuple[Node, ...]]:
    """By each of their nodes, those that hold only steps, views and products, with the switch at either end."""
    switches = [position for position, x in enumerate(nodes) if x.target is internals.traced_grad_mode]
    found: dict[Node, tuple[Node, ...]] = {}
    for start, end in itertools.pairwise(switches):
        block = tuple(nodes[start : end + 1])
        is_known = all(role(x) in (Role.COMPUTES, Role.VIEWS, Role.GIVEN) or verdict(x) == PRODUCT for x in block[1:-1])
        if (block[0].args, block[-1].args) == ((False,), (True,)) and is_known:
            found |= dict.fromkeys(block, block)
    return found


def _dissolve(block: Sequence[Node]) -> None:
    """Such as a teacher's. Each of its nodes then turns gradients off by itself, which does not end a region."""
    first, *inside, last = block
    if first.target is not internals.traced_grad_mode:  # an earlier head has done it
        return
    for node in inside:
        if (function := function_of(node)) and not is_pick(node):
            retarget(node, _without_grad(function), *node.args, **node.kwargs)
    for switch in (first, last):
        retarget(switch, bool)
        decide(switch, Verdict(Role.READS))


@functools.cache
def _without_grad(function: Callable[..., Any]) -> Callable[..., Any]:
    def without_grad(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return function(*args, **kwargs)

    without_grad.__name__ = function.__name__
    return without_grad
