"""PyTorch draws a dropout's mask, and the region after it applies that. So the backward needs no pass of its own."""

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional
from torch.overrides import handle_torch_function

from .. import torch_internals as internals
from ..fusion.builtin import is_being_recorded
from ..fusion.chance import scaled_where
from .nodes import example, retarget
from .roles import DRAWN_BY_PYTORCH, Role, Verdict, decide, only_feeds_regions, verdict


def split_dropout(node: Node) -> Node | None:
    """Returns the node that draws the mask, if this is a dropout that gains by it."""
    if node.target not in (functional.dropout, torch.dropout) or verdict(node) != DRAWN_BY_PYTORCH or not node.args:
        return None
    input, p, like = node.args[0], node.args[1] if len(node.args) > 1 else node.kwargs.get("p", 0.5), example(node)
    # `vmap` has rules of its own for a dropout.
    if type(p) is not float or p == 1 or type(like) is not internals.FakeTensor or like.device.type not in _DRAW:
        return None
    if not node.users or not only_feeds_regions(node):
        return None
    with node.graph.inserting_before(node):
        mask = node.graph.call_function(_DRAW[like.device.type], (input, p))
    with internals.unobserved():
        mask.meta["example_value"] = torch.empty_like(like, dtype=torch.bool if like.is_cuda else like.dtype)
    mask.stack_trace = node.stack_trace
    decide(mask, DRAWN_BY_PYTORCH)
    if like.is_cuda:
        retarget(node, _dropout, input, mask, 1 / (1 - p))
    else:
        retarget(node, torch.mul, input, mask)
    decide(node, Verdict(Role.COMPUTES))
    return mask


def dropout_mask(input: Tensor, p: float) -> Tensor:
    """A GPU's depends on the input's dtype, strides and address, so the input itself goes through PyTorch's kernel."""
    return torch.native_dropout(input.detach(), p, True)[1]


def dropout_factors(input: Tensor, p: float) -> Tensor:
    """As PyTorch makes them on the CPU."""
    return torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)


def _dropout(input: Tensor, kept: Tensor, scale: float) -> Tensor:
    if is_being_recorded((input, kept)):
        return handle_torch_function(scaled_where, (input, kept), input, kept, scale)  # type: ignore[no-any-return]
    return scaled_where(input, kept, scale)


_DRAW = {"cuda": dropout_mask, "cpu": dropout_factors}
