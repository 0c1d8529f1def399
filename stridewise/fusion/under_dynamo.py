"""Dynamo inlines a fused function. Its draws are marked, so that our backend gives them the masks that `fuse` does.

The marks are notes on the graph's nodes, which other backends and exported programs ignore.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from .. import torch_internals as internals
from ..runtime.operands import tensors_in, unsupported
from ..tensors.torch_ops.rewrites import DRAWS, READS_ONLY_METADATA

OWN_DRAW = "stridewise_own_draw"
_STARTS = "stridewise_starts"  # the last node before each fused call that is being traced


def inline(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in((args, kwargs))  # noqa: F841 - `_leave` reads it
    internals.while_tracing()(_enter)
    try:
        return function(*args, **kwargs)
    finally:
        internals.while_tracing()(_leave)


def _enter(context: Any) -> None:
    graph = context.graph()
    vars(graph).setdefault(_STARTS, []).append(next(iter(reversed(graph.nodes)), None))


def _leave(context: Any) -> None:
    graph = context.graph()
    start = vars(graph)[_STARTS].pop()
    if not vars(graph)[_STARTS]:  # an inner call is only a part of the outermost one's recording
        del vars(graph)[_STARTS]
        arguments = [_example(proxy.node) for proxy in context.get_local("tensors").as_proxy()]
        if not unsupported(arguments):
            _mark_draws(_nodes_after(graph, start), arguments)


def _nodes_after(graph: Graph, start: Node | None) -> list[Node]:
    nodes = []
    for node in reversed(graph.nodes):
        if node is start:
            break
        nodes.append(node)
    return nodes[::-1]


def _mark_draws(nodes: Sequence[Node], arguments: Sequence[Tensor]) -> None:
    """As in a recording, a draw for a tensor that no argument leads to is PyTorch's."""
    dependent = set(map(id, arguments))
    for node in nodes:
        function: Any = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
        read = node.all_input_nodes
        if function in READS_ONLY_METADATA:
            read = [] if str(node.target).startswith("new_") else read[:1]
        if any(id(x) in dependent for x in tensors_in(list(map(_example, read)))):
            dependent.update(map(id, tensors_in(_example(node))))
            if function in DRAWS:
                node.meta[OWN_DRAW] = True


def _example(node: Node) -> Any:
    return node.meta.get("example_value")
