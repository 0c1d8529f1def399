"""Dynamo leaves nothing of a `with torch.cuda.stream(s)` block but a note on each node. This puts the block back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch.fx import GraphModule, Node

from .. import torch_internals as internals


def stream_of(node: Node) -> int | None:
    """Its number among the objects that Dynamo keeps for the graph, if the node is in such a block."""
    return node.meta.get("custom", {}).get("stream")  # type: ignore[no-any-return]


def restore_streams(module: GraphModule, callers: int | None) -> None:
    """`callers` is the stream of the node that calls this graph."""
    graph, current, block = module.graph, callers, None
    for node in list(graph.nodes):
        wanted = callers if node.op == "output" or stream_of(node) is None else stream_of(node)
        if node.op in ("placeholder", "get_attr") or wanted == current:
            continue
        with graph.inserting_before(node):
            if block is not None:
                graph.call_method("close", (block,))
            current, block = wanted, None if wanted == callers else graph.call_function(_enter, (wanted,))


def _enter(number: int) -> ExitStack:
    stream, block = internals.object_of_a_graph(number), ExitStack()
    block.enter_context(torch.get_device_module(stream.device).stream(stream))
    return block


def switches_streams(module: GraphModule) -> bool:
    graphs = [x.graph for x in module.modules() if isinstance(x, GraphModule)]
    return any(graph.find_nodes(op="call_function", target=_enter) for graph in graphs)


@contextmanager
def keeping_the_stream() -> Iterator[None]:
    """An error inside a block would leave its stream on."""
    stream = torch.accelerator.current_stream() if torch.accelerator.is_available() else None
    try:
        yield
    except BaseException:
        if stream is not None:
            torch.accelerator.set_stream(stream)
        raise
