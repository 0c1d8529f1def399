"""Autocast casts an operand inside each product that reads it. As a node of its own, that cast can join a region.

The region then stores the half alone, once for all readers, and its backward adds up their gradients in fp32.
"""

import operator
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from .. import torch_internals as internals
from ..formula.dtypes import HALVES
from .nodes import example, function_of, is_ordinary
from .roles import Role, role

MAX_GRADIENTS = 4  # of one value, which all stay in memory until its region's backward
_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm")
# Autocast casts their first arguments, and without it they refuse mixed dtypes.
_CASTING = {getattr(owner, name) for name in _PRODUCTS for owner in (torch, Tensor)}
_CASTING |= {getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)}
_CASTING |= {operator.matmul, functional.linear, functional.scaled_dot_product_attention}
_CAST_ARGUMENTS = 3


def add_casts(graph: Graph) -> None:
    """Where a region computes the operand, or several products read it with nothing in between that could change it."""
    readers: dict[tuple[Node, torch.dtype], list[Node]] = {}
    for node in list(graph.nodes):
        for x in _cast_operands(node):
            readers.setdefault((x, example(node).dtype), []).append(node)
        if role(node) in (Role.ACTS, Role.WRITES):  # as the graph's output is
            for (x, half), own in readers.items():
                if len(own) > 1 or _is_computed(x):
                    for start in range(0, len(own), MAX_GRADIENTS):
                        _cast(x, half, own[start : start + MAX_GRADIENTS])
            readers.clear()


def _cast_operands(node: Node) -> Iterator[Node]:
    is_product = function_of(node) in _CASTING and role(node) is Role.READS  # a region casts its own
    if is_product and is_ordinary(result := example(node)) and result.dtype in HALVES:
        for x in dict.fromkeys(x for x in node.args[:_CAST_ARGUMENTS] if isinstance(example(x), Tensor)):
            like = example(x)
            is_cached = like.is_leaf and like.requires_grad  # autocast keeps its cast of a weight
            if like.dtype == torch.float32 and like.device == result.device and is_ordinary(like) and not is_cached:
                yield x  # type: ignore[misc]


def _is_computed(node: Node) -> bool:
    return role(node) is Role.COMPUTES or (role(node) is Role.VIEWS and _is_computed(node.all_input_nodes[0]))


def _cast(operand: Node, half: torch.dtype, readers: list[Node]) -> None:
    like = example(operand)
    with operand.graph.inserting_before(readers[0]):
        cast = operand.graph.call_method("to", (operand, half))
    with internals.unobserved():
        cast.meta["example_value"] = torch.empty_like(like, dtype=half).requires_grad_(like.requires_grad)
    cast.stack_trace = readers[0].stack_trace
    for reader in readers:
        reader.replace_input_with(operand, cast)
