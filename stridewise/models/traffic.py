"""Count the bytes that a function's torch operations move, without running them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..autograd.walking import nodes_behind
from ..runtime.operands import autocast_dtypes, tensors_in

_COMPUTE_BOUND = ("mm", "convolution", "attention", "embedding")  # and the lookups, which are the same either way


def stored_bytes(tensors: Sequence[Tensor]) -> int:
    """Their size, counting an expanded dimension once."""
    return sum(
        x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
    )


class ByteCounter(internals.TorchDispatchMode):
    """`ignored` has words in the names of operators."""

    def __init__(self, ignored: Sequence[str] = ()) -> None:
        super().__init__()
        self.total, self._ignored = 0, ("empty", "unsafe", *ignored)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would step aside

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, written = func.overloadpacket.__name__, tensors_in(result)
        if written and not func.is_view and not any(word in name for word in self._ignored):
            self.total += stored_bytes(written if name.endswith("_like") else tensors_in(args) + written)
        return result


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
