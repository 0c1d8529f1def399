"""PyTorch draws a dropout's mask, and the region after it applies that. So the backward needs no pass of its own."""

import torch
from torch import Tensor
from torch.fx import Node
from torch.nn import functional
from torch.overrides import handle_torch_function

from .. import torch_internals as internals
from ..fusion.builtin import is_being_recorded
from ..tensors.torch_ops.random import scaled_where
from .nodes import example, retarget
from .roles import DRAWN_BY_PYTORCH, Role, Verdict, decide, only_feeds_regions, verdict

_DEVICES = ("cpu", "cuda")  # whose way of drawing `dropout_mask` follows


def split_dropout(node: Node) -> Node | None:
    """Returns the node that draws the mask, if this is a dropout that gains by it."""
    if node.target not in (functional.dropout, torch.dropout) or verdict(node) != DRAWN_BY_PYTORCH or not node.args:
        return None
    input, p, like = node.args[0], node.args[1] if len(node.args) > 1 else node.kwargs.get("p", 0.5), example(node)
    # `vmap` has rules of its own for a dropout.
    if type(p) is not float or p == 1 or type(like) is not internals.FakeTensor or like.device.type not in _DEVICES:
        return None
    if not node.users or not only_feeds_regions(node):
        return None
    with node.graph.inserting_before(node):
        mask = node.graph.call_function(dropout_mask, (input, p))
    with internals.unobserved():
        mask.meta["example_value"] = torch.empty_like(like, dtype=torch.bool)
        # The CPU rounds the scale to the input's dtype.
        scale = 1 / (1 - p) if like.is_cuda else torch.ones((), dtype=like.dtype, device="cpu").div(1 - p).item()
    mask.stack_trace = node.stack_trace
    decide(mask, DRAWN_BY_PYTORCH)
    retarget(node, _dropout, input, mask, scale)
    decide(node, Verdict(Role.COMPUTES))
    return mask


def dropout_mask(input: Tensor, p: float) -> Tensor:
    if input.is_cuda:  # where it depends on the input's dtype, strides and address
        return torch.native_dropout(input.detach(), p, True)[1]
    return torch.empty_like(input, dtype=torch.bool).bernoulli_(1 - p)


def _dropout(input: Tensor, kept: Tensor, scale: float) -> Tensor:
    if is_being_recorded((input, kept)):
        return handle_torch_function(scaled_where, (input, kept), input, kept, scale)  # type: ignore[no-any-return]
    return scaled_where(input, kept, scale)
