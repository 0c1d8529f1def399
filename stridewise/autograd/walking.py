"""Walk autograd's graph."""

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge


def nodes_behind(results: Sequence[Tensor]) -> list[Node]:
    """Those that a backward from these results would reach."""
    nodes = list(dict.fromkeys(get_gradient_edge(y).node for y in results))
    seen = set(nodes)
    for node in nodes:
        earlier = {x for x, _ in node.next_functions if x is not None} - seen
        seen |= earlier
        nodes += earlier
    return nodes
