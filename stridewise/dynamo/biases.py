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
from ..autograd.binding import Runner
from ..autograd.function import run_differentiably
from ..autograd.signatures import bindable_signature
from ..cache import Section
from ..formula.call import Call
from ..fusion.builtin import builtin, recorded
from ..ops.bias import can_hold_back, held_back, with_bias_gradient
from ..runtime.executor import backend_in_effect
from .memory import Buffer
from .nodes import concrete, example, function_of, name_of, needs_gradient, retarget
from .policy import current_policy
from .region import are_small
from .roles import Role, Verdict, decide, only_feeds_regions, role, verdict

_MAX_PIECES = 8

_calls: Section[Call] = Section(1)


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
    if is_known and buffer.is_private and is_a_row and (split := _split_of(node)):
        pieces = len(example(split))
        retarget(split, _in_pieces, split.args[0], _hold_back(node, bias, factors, may_leave_small=True), pieces)
        for changed in (split, *split.users):
            decide(changed, Verdict(Role.READS))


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


@builtin("pieces")
def _biased_pieces(biased: Tensor, bias: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(piece.clone() for piece in (biased + bias.to(biased.dtype)).chunk(count, -1))


def _in_pieces(biased: Tensor, bias: Tensor, count: int) -> Sequence[Tensor]:
    """Only views, with the backward of `_biased_pieces`. Nothing may write to them."""
    if not bias.requires_grad:
        return biased.chunk(count, -1)
    key = count, bindable_signature((biased, bias))
    if (call := _calls.find(key)) is None:
        call = recorded(_biased_pieces, (biased, bias), (count,)).only_call
        call = _calls.put(key, call) if key[1] else call
    pieces = biased.detach().chunk(count, -1)
    runner = Runner(call, backend_in_effect(), lambda _: tuple(x.detach() for x in pieces))
    return run_differentiably(runner, (biased, bias))


def _split_of(node: Node) -> Node | None:
    """The node that comes next but for reshapes, if it cuts the last dimension into a few equal pieces."""
    user, width = node.next, example(node).shape[-1]
    if list(node.users) != [user] or role(user) is not Role.VIEWS or type(width) is not int:
        return None
    if name_of(user) in ("view", "reshape"):
        return _split_of(user) if example(user).dim() and _is_fixed(example(user).shape[-1], width) else None
    if name_of(user) not in ("split", "chunk") or not 1 < len(pieces := example(user)) <= _MAX_PIECES:
        return None
    return user if all(_is_fixed(x.shape[-1], width / len(pieces)) for x in pieces) else None


def _is_fixed(size: Any, value: float) -> bool:
    """Whether it has this value in every call."""
    return type(size) is int and size == value
