"""PyTorch gives zeros, and not None, to a tensor that a result came from but reads nothing of."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import torch_internals as internals


class _Unread(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *unread: Tensor) -> Tensor:
        return result.detach()  # an input as it stands would become a view, which may not be written

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.result, *ctx.unread = [(x.shape, x.dtype, x.device) for x in inputs]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        (seed,) = seeds
        wanted = zip(ctx.unread, ctx.needs_input_grad[1:], strict=True)
        return seed, *(_zeros(seed, *like) if seed is not None and is_wanted else None for like, is_wanted in wanted)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor:
        shape, dtype, device = ctx.result
        return torch.zeros(shape, dtype=dtype, device=device) if tangents[0] is None else tangents[0]


def _zeros(seed: Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    zeros = torch.zeros(shape, dtype=dtype, device=device)
    # PyTorch's zeros for a `cat` can be differentiated again.
    return zeros + seed[None][:0].sum().to(zeros) if seed.requires_grad else zeros


def with_unread(result: Tensor, *unread: Tensor) -> Tensor:
    """The result, in the same memory, with a gradient of zeros for the others."""
    if internals.is_transformed() or (torch.is_grad_enabled() and internals.any_requires_grad(*unread)):
        return _Unread.apply(result, *unread)  # type: ignore[no-any-return]
    return result
