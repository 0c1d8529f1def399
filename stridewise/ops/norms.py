"""RMSNorm and LayerNorm."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..fusion.builtin import builtin, run
from ..runtime.checks import check_layer, number


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`.

    >>> sw.rms_norm(torch.tensor([3.0, 4.0]), (2,), eps=0.0)
    tensor([0.8485, 1.1314])
    """
    check_layer("rms_norm", input, weight)
    return run(_rms_norm, (input, weight), (_sizes(normalized_shape), number(eps)))[0]


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.layer_norm`.

    >>> sw.layer_norm(torch.tensor([10000.0, 10001.0, 10002.0]), (3,), eps=0.0)
    tensor([-1.2247,  0.0000,  1.2247])
    """
    check_layer("layer_norm", input, weight, bias)
    return run(_layer_norm, (input, weight, bias), (_sizes(normalized_shape), number(eps)))[0]


@builtin("rms_norm", promoted=0, takes_none=True)
def _rms_norm(input: Tensor, weight: Tensor | None, shape: Any, eps: float | None) -> Tensor:
    return functional.rms_norm(input, shape, weight, eps)


@builtin("layer_norm", promoted=0, takes_none=True)
def _layer_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any, eps: float) -> Tensor:
    return functional.layer_norm(input, shape, weight, bias, eps)


def _sizes(shape: Any) -> Any:
    return tuple(shape) if isinstance(shape, (list, tuple)) else shape
