"""Cross-entropy."""

from torch import Tensor
from torch.nn import functional

from ..fusion.builtin import run_by_keywords
from ..runtime.checks import check_optional_tensors, check_tensors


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
    check_tensors("cross_entropy", input=input, target=target)
    check_optional_tensors("cross_entropy", weight=weight)
    return run_by_keywords(
        functional.cross_entropy,
        input,
        target=target,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
