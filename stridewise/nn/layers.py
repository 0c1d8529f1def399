"""`linear` and `activate_slices` as modules."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..ops.activations import activation_name
from ..ops.linear import linear
from ..ops.slices import Activations, activate_slices


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` with an optional activation, whose backward also sums the bias's gradient.

    >>> sw.nn.Linear(4, 2, activation="gelu")
    Linear(in_features=4, out_features=2, bias=True, activation='gelu')
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = None if activation is None else activation_name(activation)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, self.activation)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, activation={self.activation!r}"


class SliceActivation(torch.nn.Module):
    """`activate_slices` with fixed arguments. It has no state.

    >>> sw.nn.SliceActivation(["sigmoid", "tanh"])(torch.zeros(2))
    tensor([0.5000, 0.0000])
    """

    def __init__(self, activations: Activations, dim: int = -1, chunks: int | None = None) -> None:
        super().__init__()
        self.activations = dict(activations) if isinstance(activations, Mapping) else list(activations)
        self.dim, self.chunks = dim, chunks
        for name in self.activations.values() if isinstance(self.activations, dict) else self.activations:
            if name is not None:
                activation_name(name)

    def forward(self, input: Tensor) -> Tensor:
        return activate_slices(input, self.activations, self.dim, self.chunks)

    def extra_repr(self) -> str:
        return f"{self.activations}, dim={self.dim}, chunks={self.chunks}"
