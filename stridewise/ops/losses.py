"""Cross-entropy."""

from typing import Any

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
