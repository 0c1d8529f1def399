"""RMSNorm and LayerNorm."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from ..fusion.builtin import run_by_keywords
from ..runtime.checks import check_optional_tensors, check_tensors


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`torch.nn.functional.rms_norm`.

    >>> sw.rms_norm(torch.tensor([3.0, 4.0]), (2,), eps=0.0)
    tensor([0.8485, 1.1314])
    """
    check_tensors("rms_norm", input=input)
    check_optional_tensors("rms_norm", weight=weight)
    return run_by_keywords(
        functional.rms_norm, input, normalized_shape=_sizes(normalized_shape), weight=weight, eps=eps
    )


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
    check_tensors("layer_norm", input=input)
    check_optional_tensors("layer_norm", weight=weight, bias=bias)
    shape = _sizes(normalized_shape)
    return run_by_keywords(functional.layer_norm, input, normalized_shape=shape, weight=weight, bias=bias, eps=eps)


def _sizes(shape: Any) -> Any:
    return tuple(shape) if isinstance(shape, (list, tuple)) else shape
