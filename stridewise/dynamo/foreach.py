"""Take apart the `_foreach_` calls that can then fuse with others, as an optimizer's do."""

from collections import Counter

from torch import Tensor
from torch.fx import Graph, Node

from ..runtime.operands import tensors_in, unsupported
from ..tensors.torch_ops.lists import FOREACH, OnOneTensor, on_each
from .nodes import elements, example, is_ordinary, is_pick, name_of
from .roles import Role, role


def take_lists_apart(graph: Graph) -> None:
    """Alone, PyTorch's call is already one pass, and in far fewer launches."""
    calls = dict.fromkeys(filter(_calls, graph.nodes))
    if not calls:
        return
    fusing = [node for node in graph.nodes if node in calls or role(node) in (Role.COMPUTES, Role.WRITES)]
    uses = Counter(x for node in fusing for x in _tensors(node))
    chosen = []
    for node in calls:
        is_counting = name_of(node).endswith("_") and all(role(x) is Role.GIVEN for x in node.args[0])  # type: ignore[arg-type, union-attr]
        if any(uses[x] > 1 and not (is_counting and elements(x) == 1) for x in _tensors(node)):
            chosen.append(node)
    for node in chosen:
        _replace(node, _calls(node) or [])


def _calls(node: Node) -> list[OnOneTensor] | None:
    if node.target not in FOREACH or name_of(node) in ("_foreach_norm", "_foreach_max"):  # nothing joins a total
        return None
    tensors = tensors_in([example(x) for x in (node, *node.all_input_nodes)])
    has_whole_lists = any(isinstance(example(x), (tuple, list)) for x in node.all_input_nodes)
    if has_whole_lists or not all(map(is_pick, node.users)) or not all(map(is_ordinary, tensors)):
        return None
    needs_gradient = any(x.grad_fn for x in tensors)
    return None if unsupported(tensors) else on_each(node.target, node.args, node.kwargs, needs_gradient, example)


def _tensors(node: Node) -> set[Node]:
    """The nodes that it reads or makes."""
    return {x for x in (node, *node.all_input_nodes, *filter(is_pick, node.users)) if isinstance(example(x), Tensor)}


def _replace(node: Node, calls: list[OnOneTensor]) -> None:
    graph, results = node.graph, []
    with graph.inserting_before(node):
        for nth, (function, args, kwargs) in enumerate(calls):
            results.append(new := graph.call_function(function, args, kwargs))
            new.meta["example_value"] = example(args[0]) if example(node) is None else example(node)[nth]
            new.stack_trace = node.stack_trace
    for pick in list(node.users):
        pick.replace_all_uses_with(results[pick.args[1]])  # type: ignore[index]
        graph.erase_node(pick)
    graph.erase_node(node)
