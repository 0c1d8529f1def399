"""Which nodes of a graph share memory, and who else can reach it."""

import operator
from dataclasses import dataclass, field

from torch import Tensor
from torch.fx import Graph, Node

from ..runtime.operands import tensors_in
from .nodes import example, is_pick, name_of, needs_gradient, storages
from .roles import Role, is_public, role, updated_by

_COPY_FOR_SOME_STRIDES = ("contiguous", "reshape", "reshape_as", "flatten", "ravel")
_ALWAYS_COPY = ("clone", "_like")


def aliased_inputs(node: Node, trusts_strides: bool = False) -> list[Node]:
    """Those with which its result may share memory. Dynamo's examples do not always have the real strides."""
    if role(node) in (Role.VIEWS, Role.WRITES) or is_pick(node):
        return node.all_input_nodes[:1]
    if not trusts_strides and _copies_for_some_strides(node):
        return node.all_input_nodes[:1]
    return [x for x in node.all_input_nodes if role(node) is not Role.COMPUTES and storages(node) & storages(x)]


def _copies_for_some_strides(node: Node) -> bool:
    if not node.op.startswith("call") or not node.all_input_nodes:
        return False
    name, given, result = name_of(node), example(node.all_input_nodes[0]), example(node)
    if not (isinstance(given, Tensor) and isinstance(result, Tensor)):
        return False
    if (given.dtype, given.device) != (result.dtype, result.device):
        return False
    return name in _COPY_FOR_SOME_STRIDES or ("memory_format" in node.kwargs and not name.endswith(_ALWAYS_COPY))


@dataclass(eq=False)
class Buffer:
    """The memory of some nodes."""

    nodes: set[Node] = field(default_factory=set)
    is_shared: bool = False  # with the graph's caller, or with a function that may keep it
    last_write: int = -1  # the position of the last node that may write to it

    @property
    def is_private(self) -> bool:
        """Whether nothing but the graph's own reads will ever see it."""
        return not self.is_shared and self.last_write < 0


def buffers(graph: Graph, trusts_strides: bool = False) -> dict[Node, Buffer]:
    found: dict[Node, Buffer] = {}
    given: dict[object, Node] = {}
    for node in graph.nodes:
        found[node] = Buffer({node})
        twins = [given.setdefault(storage, node) for storage in storages(node) if role(node) is Role.GIVEN]
        for other in (*aliased_inputs(node, trusts_strides), *twins):
            found[other].nodes |= (joining := found[node].nodes)
            found |= dict.fromkeys(joining, found[other])
    for position, node in enumerate(graph.nodes):
        may_keep = node.op == "output" or (role(node) is Role.ACTS and not is_public(node))
        found[node].is_shared |= may_keep or role(node) is Role.GIVEN
        for x in node.all_input_nodes:
            found[x].is_shared |= may_keep
            is_target = x in updated_by(node) or (role(node) is Role.WRITES and x is node.all_input_nodes[0])
            is_written = is_target or role(node) is Role.ACTS
            if is_written and node.op != "output":
                found[x].last_write = position
    return found


def exits(graph: Graph, memory: dict[Node, Buffer]) -> dict[Node, frozenset[Node]]:
    """For each node, those that others can reach and from which a backward would come to it."""
    found: dict[Node, frozenset[Node]] = {}
    for node in reversed(graph.nodes):
        own = frozenset(() if memory[node].is_private else (node,))
        found[node] = own.union(*(found[x] for x in node.users)) if needs_gradient(node) else frozenset()
    return found


def writes_only_its_own(node: Node, memory: dict[Node, Buffer]) -> bool:
    """Whether it only writes to a tensor that the graph has made, which then concerns that tensor's readers alone."""
    if not (role(node) is Role.WRITES or node.target is operator.setitem):
        return False
    return all(role(x) not in (Role.GIVEN, Role.ACTS) for x in memory[node.all_input_nodes[0]].nodes)


def may_write_integers(graph: Graph) -> bool:
    written = (node for node, buffer in buffers(graph).items() if buffer.last_write >= 0)
    return any(not x.is_floating_point() for node in written for x in tensors_in(example(node)))
