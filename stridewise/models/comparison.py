"""What `explain` says of `torch.compile`'s graphs: a training step's bytes, beside eager PyTorch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..autograd.walking import nodes_behind
from ..runtime.operands import autocast_dtypes, tensors_in
from .traffic import ByteCounter

_COMPUTE_BOUND = ("mm", "convolution", "attention", "embedding")  # and the lookups, which are the same either way


def step_bytes(forward: Callable[[], Any]) -> int:
    """Of the torch operations in a forward and its backward, which starts from the scalar results if there are any."""
    with ByteCounter(ignored=_COMPUTE_BOUND) as counter, torch.autograd.set_multithreading_enabled(False):
        results = [y for y in tensors_in(forward()) if y.requires_grad]
        if results := [y for y in results if not y.dim()] or results:
            leaves = [node.variable for node in nodes_behind(results) if hasattr(node, "variable")]
            torch.autograd.grad(results, leaves, [torch.empty_like(y) for y in results], allow_unused=True)
    return counter.total


class Attention(torch.autograd.Function):
    """In place of `scaled_dot_product_attention`, which is one kernel on a GPU and can be many operations elsewhere."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value)
        shape = (*query.shape[:-1], value.shape[-1])
        dtype = dict(autocast_dtypes()).get(query.device.type, query.dtype)
        return torch.empty_like(query, dtype=dtype) if shape == query.shape else query.new_empty(shape, dtype=dtype)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))
