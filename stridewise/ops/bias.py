"""A matrix product adds its bias before it rounds, so the bias stays there. Only its gradient is summed by us.

The product gets the bias without a gradient, and the call after it gets the gradient without the values.
"""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .. import torch_internals as internals
from ..fusion.builtin import is_being_recorded
from ..tensors.torch_ops import products
from ..tensors.torch_ops.spellings import KNOWN, Spelling

_ORDINARY = (*internals.ORDINARY_TYPES, internals.FakeTensor)


def can_hold_back(bias: Tensor, *factors: Tensor) -> bool:
    is_ordinary = all(type(x) in _ORDINARY for x in (bias, *factors))
    return bias.requires_grad and torch.is_grad_enabled() and is_ordinary and not internals.is_transformed()


def held_back(bias: Tensor) -> tuple[Tensor, Tensor]:
    """The bias for the product, and for `with_bias_gradient`.

    A backward holds the second but never reads it, so the bias may be overwritten before then, as in PyTorch.
    """
    return bias.detach(), internals.alias_with_own_version(bias)


def with_bias_gradient(biased: Tensor, bias: Tensor) -> Tensor:
    """The values of `biased`, with the gradient of `biased + bias`."""
    if is_being_recorded((biased, bias)):
        return handle_torch_function(with_bias_gradient, (biased, bias), biased, bias)  # type: ignore[no-any-return]
    return _WithBiasGradient.apply(biased, bias) if bias.requires_grad else biased  # type: ignore[no-any-return]


class _WithBiasGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, biased: Tensor, bias: Tensor) -> Tensor:
        ctx.shape = bias.shape
        return biased.detach()

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor, Tensor]:
        return seeds[0], seeds[0].sum_to_size(ctx.shape)


KNOWN[with_bias_gradient] = Spelling(products.with_bias_gradient, passes_numbers=False)
