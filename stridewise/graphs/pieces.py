"""A dense layer whose result is cut into equal pieces, such as queries, keys and values.

The matrix product adds the bias for free, so the forward is only views. The backward joins the pieces' gradients and
sums the bias's in one pass, where PyTorch takes two.
"""

from collections.abc import Sequence

from torch import Tensor

from .. import torch_internals as internals
from ..autograd.execution import Runner
from ..autograd.function import run_differentiably
from ..fusion.builtin import builtin, recorded
from ..fusion.observer import backend_or_onlooker
from .policy import reason_to_leave
from .region import are_small


def add_bias(product: Tensor, bias: Tensor) -> Tensor:
    return product + bias.to(product.dtype)  # autocast leaves the bias wider


@builtin("pieces")
def _biased_pieces(product: Tensor, bias: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(piece.clone() for piece in add_bias(product, bias).chunk(count, -1))


def held_back(bias: Tensor, input: Tensor) -> Tensor:
    """For the product: without its gradient, if `in_pieces` will give that."""
    is_ordinary = all(type(x) in (*internals.ORDINARY_TYPES, internals.FakeTensor) for x in (bias, input))
    is_left = not is_ordinary or internals.is_transformed() or reason_to_leave(bias.device, are_small([input]))
    return bias if is_left else bias.detach()


def in_pieces(biased: Tensor, bias: Tensor, held: Tensor, count: int) -> Sequence[Tensor]:
    """Nothing may write to the pieces."""
    if held is bias:
        return biased.chunk(count, -1)
    (stage,) = recorded(_biased_pieces, (biased, bias), (count,)).schedule.stages
    pieces = biased.detach().chunk(count, -1)
    runner = Runner(stage.work, backend_or_onlooker("pieces"), lambda _: tuple(x.detach() for x in pieces))  # type: ignore[arg-type]
    return run_differentiably(runner, (biased, bias))
