"""PyTorch gives zeros, and not None, to a tensor that a result came from but reads nothing of."""

from typing import Any

from torch import Tensor
from torch.autograd import Function


class _Unread(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, *unread: Tensor) -> Tensor:
        return result.detach()  # an input as it stands would become a view, which may not be written

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.unread = [(x.shape, x.dtype, x.device) for x in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor, ...]:
        (seed,) = seeds
        zero = seed[None][:0].sum()  # which can be differentiated again, as PyTorch's zeros for a `cat` can
        return seed, *(zero.to(device, dtype).expand(shape) for shape, dtype, device in ctx.unread)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0]


def with_unread(result: Tensor, *unread: Tensor) -> Tensor:
    """The result, in the same memory, with a gradient of zeros for the others."""
    return _Unread.apply(result, *unread)  # type: ignore[no-any-return]
