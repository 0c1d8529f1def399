"""The dense layer: PyTorch's product with its bias, then the activation, whose backward sums the bias's gradient."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_internals as internals
from ..fusion.builtin import Builtin, builtin, run
from ..runtime.checks import check_broadcasts_to, check_tensors
from .activations import activate, activation_name
from .bias import can_hold_back, held_back, with_bias_gradient

_ACTIVATE = Builtin("linear", activate, promoted=0)


@builtin("linear", promoted=1)
def _activate_biased(biased: Tensor, bias: Tensor, activation: str) -> Tensor:
    return activate(with_bias_gradient(biased, bias), activation)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(input @ weight.T + bias)`. Without an activation it is `torch.nn.functional.linear`.

    >>> sw.linear(torch.ones(1, 3), torch.ones(2, 3), torch.tensor([-5.0, 1.0]), "relu")
    tensor([[0., 4.]])
    """
    if activation is None:
        return functional.linear(input, weight, bias)
    name = activation_name(activation)
    if bias is not None:
        _check_bias(input, weight, bias)
        if weight.dim() == 1:  # for which PyTorch takes no bias
            return linear(input, weight[None], bias[..., None], name).squeeze(-1)
        if bias.dim() > 1 and input.dim() > 2:  # PyTorch would flatten only the input
            rows = bias.expand(*input.shape[:-1], -1).flatten(0, -2)
            return linear(input.flatten(0, -2), weight, rows, name).unflatten(0, input.shape[:-1])
        if not torch.compiler.is_compiling() and not internals.is_traced() and can_hold_back(bias, input, weight):
            held, differentiable = held_back(bias)
            return run(_activate_biased, (functional.linear(input, weight, held), differentiable), (name,))[0]
    return run(_ACTIVATE, (functional.linear(input, weight, bias),), (name,))[0]


def _check_bias(input: Tensor, weight: Tensor, bias: Tensor) -> None:
    check_tensors("linear", input=input, weight=weight, bias=bias)
    if bias.dtype != weight.dtype and (input.is_meta or not torch.is_autocast_enabled(input.device.type)):
        raise RuntimeError(
            f"linear(): bias and weight must have the same dtype, but got {bias.dtype} and {weight.dtype}"
        )
    check_broadcasts_to("bias", bias.shape, input.shape[:-1] + weight.shape[:-1])
