"""Cross-entropy."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..fusion.builtin import builtin, run
from ..runtime.checks import check_layer, check_tensors, number


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`torch.nn.functional.cross_entropy`. It makes no copy of the logits, and does not write to them.

    >>> sw.cross_entropy(torch.zeros(2, 4), torch.tensor([3, -100]))
    tensor(1.3863)
    """
    check_layer("cross_entropy", input, weight)
    check_tensors("cross_entropy", target=target)
    options = number(ignore_index), reduction, number(label_smoothing), type(ignore_index)  # 1.0 must not pass for 1
    return run(_cross_entropy, (input, target, weight), options)[0]


@builtin("cross_entropy", promoted=0, takes_none=True)
def _cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
    ignored, reduction, smoothing, _ = options
    return functional.cross_entropy(
        input, target, weight, ignore_index=ignored, reduction=reduction, label_smoothing=smoothing
    )


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, without storing large logits.

    It is `torch.nn.functional.linear_cross_entropy`, without its `options`.

    >>> sw.linear_cross_entropy(torch.ones(2, 8), torch.zeros(4, 8), torch.tensor([3, -100]))
    tensor(1.3863)
    """
    check_layer("linear_cross_entropy", input, weight)
    check_tensors("linear_cross_entropy", linear_weight=linear_weight, target=target)
    _check_head(input, linear_weight, linear_bias)
    ignored = -100 if ignore_index is None else number(ignore_index)
    options = ignored, reduction, number(label_smoothing), type(ignored)
    return run(_linear_cross_entropy, (input, linear_weight, linear_bias, target, weight), options)[0]


def _check_head(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if input.dim() not in (1, 2):
        raise RuntimeError(f"expected input with dimensionality 1 or 2, got {input.dim()}")
    if weight.dim() < 2:
        raise RuntimeError(f"expected linear_weight with dimensionality at least 2, got {weight.dim()}")
    if input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            "expected equal input and linear_weight last dimensions (in_features), "
            f"got {input.shape[-1]} and {weight.shape[-1]}, respectively"
        )
    if bias is not None:
        check_tensors("linear_cross_entropy", linear_bias=bias)
        if bias.shape != weight.shape[:-1]:
            raise RuntimeError(f"expected linear_bias shape {tuple(weight.shape[:-1])}, got {tuple(bias.shape)}")
    if weight.dim() > 2 and input.dim() == 1:
        raise RuntimeError(
            f"K-dimensional loss defined by linear_weight shape {tuple(weight.shape)} requires batched input"
        )


@builtin("linear_cross_entropy", promoted=0, takes_none=True)
def _linear_cross_entropy(input: Tensor, matrix: Tensor, bias: Tensor | None, *others: Any) -> Tensor:
    if bias is not None and bias.dtype != matrix.dtype and not torch.is_autocast_enabled(input.device.type):
        raise RuntimeError(f"self and mat2 must have the same dtype, but got {bias.dtype} and {matrix.dtype}")
    logits = functional.linear(input, matrix.flatten(0, -2), None if bias is None else bias.flatten())
    return _cross_entropy.function(logits.unflatten(-1, matrix.shape[:-1]), *others)  # type: ignore[no-any-return]
