"""Let a backward of ours sum the gradient of a dense layer's bias, which is otherwise a pass of its own.

That is the backward of the region after the layer. If the result is only cut into equal pieces, such as queries, keys
and values, it is the backward that joins their gradients.
"""

import operator
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional

from .. import torch_internals as internals
from ..ops.bias import can_hold_back, held_back, with_bias_gradient
from .memory import Buffer
from .nodes import concrete, example, function_of, needs_gradient
from .pieces import EqualPieces
from .policy import current_policy
from .region import are_small
from .roles import Role, Verdict, decide, only_feeds_regions, role, verdict


def take_bias_gradient(node: Node, buffer: Buffer, masks: Container[Node]) -> None:
    """If the node is a dense layer. `masks` may read its result too, through `before_bias_gradient`."""
    if role(node) is Role.COMPUTES:  # a head, which does this itself
        return
    if node.target is functional.linear and len(node.args) + len(node.kwargs) == 3 and len(node.args) >= 2:
        *factors, bias = (*node.args, *node.kwargs.values())
    elif function_of(node) in (torch.addmm, Tensor.addmm) and len(node.args) == 3 and not node.kwargs:
        bias, *factors = node.args
    else:
        return
    if not (isinstance(bias, Node) and needs_gradient(bias) and needs_gradient(node)) or bias in factors:
        return
    readers = list(node.users)
    with node.graph.inserting_after(node):
        step = node.graph.call_function(with_bias_gradient, (node, bias))
    step.meta = {key: x for key, x in node.meta.items() if x is not verdict(node)}
    is_known = role(step) is Role.COMPUTES
    if is_known and readers and only_feeds_regions(node, masks):
        step.replace_input_with(bias, _hold_back(node, bias, factors, may_leave_small=False))
        for reader in readers:
            reader.replace_input_with(node, step)
        return
    node.graph.erase_node(step)
    is_a_row = example(bias).shape == example(node).shape[-1:]
    if is_known and buffer.is_private and is_a_row and (pieces := EqualPieces.of(node)):
        pieces.sum_gradient_of(_hold_back(node, bias, factors, may_leave_small=True))


def before_bias_gradient(node: Node) -> Node:
    """A node with the same values, which waits for no region if this is a view of a dense layer's result."""
    if node.target is with_bias_gradient:
        return node.all_input_nodes[0]
    if role(node) is not Role.VIEWS:
        return node
    base = node.all_input_nodes[0]
    if (earlier := before_bias_gradient(base)) is base:
        return node
    with node.graph.inserting_before(node):
        return node.graph.node_copy(node, lambda x: earlier if x is base else x)


def _hold_back(product: Node, bias: Node, factors: Sequence[Any], may_leave_small: bool) -> Node:
    """Returns the node that has the bias's gradient."""
    graph, like = product.graph, example(bias)
    with graph.inserting_before(product):
        both = graph.call_function(_held_back, (bias, may_leave_small, *factors))
        held, differentiable = (graph.call_function(operator.getitem, (both, nth)) for nth in (0, 1))
    # Nothing reads its values, so it counts as memory of its own, which nobody writes.
    differentiable.meta["example_value"] = internals.fake_tensor(like, concrete(like.shape), concrete(like.stride()))
    example(differentiable).requires_grad_()
    for new in (both, held, differentiable):
        decide(new, Verdict(Role.READS))
    product.replace_input_with(bias, held)
    return differentiable


def _held_back(bias: Tensor, may_leave_small: bool, *factors: Tensor) -> tuple[Tensor, Tensor]:
    if can_hold_back(bias, *factors) and not current_policy().reason_to_leave(
        bias.device, may_leave_small and are_small(factors[:1])
    ):
        return held_back(bias)
    return bias, bias.detach()
