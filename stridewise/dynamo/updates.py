"""An *update* is a write to a graph's input that autograd does not record, such as an optimizer's. It joins a region.

It then runs later than it stands in the graph, though never past a node that uses the same input. Dynamo does not check
whether two inputs share memory, so each run of such a graph does.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional

from .. import torch_internals as internals
from ..runtime.operands import tensors_in
from ..runtime.overlap import any_share_memory, span
from ..tensors.torch_ops.views import is_basic
from .memory import aliased_inputs
from .nodes import concrete, elements, example, is_ordinary, is_recorded, needs_gradient, retarget
from .roles import WRITES_TO_OTHERS, Role, Verdict, decide, forget, role, updated_by, verdict


def inputs_behind(graph: Graph) -> dict[Node, frozenset[Node]]:
    """For each node, the graph's inputs and constants whose memory it may share."""
    found: dict[Node, frozenset[Node]] = defaultdict(frozenset)
    for node in graph.nodes:
        found[node] = frozenset([node] if role(node) is Role.GIVEN else ()).union(*map(found.get, aliased_inputs(node)))  # type: ignore[arg-type]
    return found


def _can_compare_inputs(graph: Graph) -> bool:
    """The memory inside a subclass cannot be compared."""
    return all(is_ordinary(x) for node in graph.nodes if role(node) is Role.GIVEN for x in tensors_in(example(node)))


def take_batch_norms(graph: Graph) -> None:
    """In training, each updates its running statistics. One that nothing would join stays with cuDNN."""
    for node in graph.find_nodes(op="call_function", target=functional.batch_norm):
        running = [x for x in node.args[1:3] if isinstance(x, Node) and role(x) is Role.GIVEN and not needs_gradient(x)]
        is_joined = any(role(x) in (Role.COMPUTES, Role.WRITES) for x in node.users)
        if verdict(node) == WRITES_TO_OTHERS and len(running) == 2 and is_joined and _can_compare_inputs(graph):
            decide(node, Verdict(Role.COMPUTES, keeps_statistics=True))


def mark_updates(graph: Graph) -> None:
    """Each becomes a step without a result."""
    if not _can_compare_inputs(graph):
        return
    behind = inputs_behind(graph)
    for node in list(graph.nodes):
        target: Any = node.args[0] if node.args else None
        # A counter would cost the check of memory, and gain nothing.
        if not (isinstance(target, Node) and behind[target] and elements(target) > 1) or is_recorded(target):
            continue
        if node.target is operator.setitem and (part := _assigned_part(node)):
            behind[part] = behind[target]
        if role(node) is Role.WRITES:
            node.replace_all_uses_with(node.all_input_nodes[0])
            like = example(node)
            node.meta["example_value"] = internals.fake_tensor(like, concrete(like.shape), concrete(like.stride()))
            decide(node, verdict(node)._replace(role=Role.COMPUTES, updates=True))


def _assigned_part(node: Node) -> Node | None:
    """Turns `x[index] = value` into a write to a view, which it returns."""
    target, index, value = node.args
    parts = index if isinstance(index, tuple) else (index,)
    if any(x not in (target, value) for x in node.all_input_nodes) or not all(map(is_basic, parts)):
        return None
    like, is_tensor = example(target)[index], isinstance(example(value), Tensor)
    if is_tensor and (example(value).dim() > like.dim() or example(value).device != like.device):
        return None
    with node.graph.inserting_before(node):
        part = node.graph.call_function(operator.getitem, (target, index))
    part.meta["example_value"] = node.meta["example_value"] = like
    part.stack_trace = node.stack_trace
    retarget(node, Tensor.copy_ if is_tensor else Tensor.fill_, part, value)
    forget(node)
    return part


def overlap_check(module: GraphModule, graph: Graph) -> Callable[[Sequence[Any]], bool] | None:
    """A test of whether an updated input shares memory with another, given the arguments. None without updates."""
    behind = inputs_behind(graph)
    updated = {x for node in graph.nodes for target in updated_by(node) for x in behind[target]}
    if not updated:
        return None
    attributes = graph.find_nodes(op="get_attr")
    constants = [operator.attrgetter(node.target)(module) for node in attributes]
    given = [*graph.find_nodes(op="placeholder"), *attributes]
    tensors = [index for index, node in enumerate(given) if isinstance(example(node), Tensor)]
    written = {index for index, node in enumerate(given) if node in updated}

    def may_overlap(args: Sequence[Any]) -> bool:
        if internals.is_transformed():  # its tensors have no address
            return True
        values = [*args, *constants]
        return any_share_memory(values, {index: span(values[index]) for index in tensors}, written)

    return may_overlap
