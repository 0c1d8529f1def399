"""`rms_norm` and `layer_norm` as modules."""

import torch
from torch import Tensor

from ..ops.norms import layer_norm, rms_norm


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`.

    >>> sw.nn.RMSNorm(2)(torch.tensor([3.0, 4.0])).detach()
    tensor([0.8485, 1.1314])
    """

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`.

    >>> sw.nn.LayerNorm(2)(torch.tensor([3.0, 5.0])).detach()
    tensor([-1.0000,  1.0000])
    """

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
