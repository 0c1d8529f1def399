"""The dense layer: PyTorch's matrix product, then the bias and the activation in one kernel."""

import torch
from torch import Tensor
from torch.nn import functional

from ..fusion.builtin import Builtin, builtin, run
from ..fusion.checks import check_broadcasts_to, check_tensors
from .activations import activate, activation_name

_ACTIVATE = Builtin("linear", activate)


@builtin("linear", promoted=1)
def _add_and_activate(product: Tensor, bias: Tensor, activation: str) -> Tensor:
    return activate(product + bias.to(product.dtype), activation)  # autocast leaves the bias wider


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(input @ weight.T + bias)`. Without an activation it is `torch.nn.functional.linear`.

    >>> sw.linear(torch.ones(1, 3), torch.ones(2, 3), torch.tensor([-5.0, 1.0]), "relu")
    tensor([[0., 4.]])
    """
    if activation is None:
        return functional.linear(input, weight, bias)
    name, product = activation_name(activation), functional.linear(input, weight)
    if bias is None:
        return run(_ACTIVATE, (product,), (name,))[0]
    check_tensors("linear", bias=bias)
    autocast = not product.is_meta and torch.is_autocast_enabled(product.device.type)
    if bias.dtype != weight.dtype and not autocast:
        raise RuntimeError(
            f"linear(): bias and weight must have the same dtype, but got {bias.dtype} and {weight.dtype}"
        )
    check_broadcasts_to("bias", bias.shape, product.shape)
    return run(_add_and_activate, (product, bias), (name,))[0]
