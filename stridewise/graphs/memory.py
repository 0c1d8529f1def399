"""Which nodes of a graph share memory, and who else can reach it."""

from dataclasses import dataclass, field

from torch.fx import Graph, Node

from .nodes import is_pick, storages
from .roles import Role, is_public, role


def aliased_inputs(node: Node) -> list[Node]:
    """Those with which its result may share memory."""
    if role(node) in (Role.VIEWS, Role.WRITES) or is_pick(node):
        return node.all_input_nodes[:1]
    return [x for x in node.all_input_nodes if role(node) is not Role.COMPUTES and storages(node) & storages(x)]


@dataclass(eq=False)
class Buffer:
    """The memory of some nodes."""

    nodes: set[Node] = field(default_factory=set)
    is_foreign: bool = False  # it comes from outside the graph, or from a function that may keep it
    escapes: bool = False
    last_write: int = -1  # the position of the last node that may write to it

    @property
    def is_private(self) -> bool:
        """Whether nothing but the graph's own reads will ever see it."""
        return not self.is_foreign and not self.escapes and self.last_write < 0


def buffers(graph: Graph) -> dict[Node, Buffer]:
    found: dict[Node, Buffer] = {}
    given: dict[object, Node] = {}
    for node in graph.nodes:
        found[node] = Buffer({node})
        twins = [given.setdefault(storage, node) for storage in storages(node) if role(node) is Role.GIVEN]
        for other in (*aliased_inputs(node), *twins):
            found[other].nodes |= (joining := found[node].nodes)
            found |= dict.fromkeys(joining, found[other])
    for position, node in enumerate(graph.nodes):
        found[node].is_foreign |= role(node) is Role.GIVEN or (role(node) is Role.ACTS and not is_public(node))
        for x in node.all_input_nodes:
            if node.op == "output":
                found[x].escapes = True
            elif role(node) is Role.ACTS or (role(node) is Role.WRITES and x is node.all_input_nodes[0]):
                found[x].last_write = position
    return found
