"""Softmax, with attention's scale and mask in the same pass, and its logarithm."""

from typing import Any

import torch
from torch import Tensor

from ..formula.dtypes import compute_dtype, kind_of, promote
from ..fusion.builtin import Builtin, builtin, is_being_recorded, run
from ..runtime.checks import check_broadcasts_to, check_tensors, dim_from_end
from ..runtime.operands import autocasts

_LOG_SOFTMAX = Builtin("log_softmax", torch.log_softmax, promoted=0)


def softmax(
    input: Tensor,
    dim: int = -1,
    dtype: torch.dtype | None = None,
    *,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """`torch.softmax(input * scale + mask, dim, dtype)`. The mask is additive and broadcasts to the input.

    >>> sw.softmax(torch.zeros(3), mask=torch.tensor([0.0, -torch.inf, 0.0]))
    tensor([0.5000, 0.0000, 0.5000])
    """
    check_tensors("softmax", input=input)
    dim = dim_from_end(dim, max(input.dim(), 1))
    if isinstance(scale, Tensor):
        raise TypeError("softmax(): scale must be a number, not a tensor")
    if mask is not None:
        check_tensors("softmax", mask=mask)
        check_broadcasts_to("mask", mask.shape, input.shape)
        if not mask.is_floating_point():
            raise TypeError(f"softmax(): the mask is added to the input, so it must be floating, not {mask.dtype}")
    if dtype is None:
        dtype = input.dtype if mask is None else promote([kind_of(input), kind_of(mask)])
        if input.is_floating_point() and autocasts(input):
            dtype = compute_dtype(dtype)
    if not (dtype := _as_dtype(dtype)).is_floating_point:
        raise NotImplementedError(f"softmax is not implemented for {dtype}")
    return run(_softmax, (input, *(x for x in (scale, mask) if x is not None)), (dim, dtype, mask is not None))[0]


@builtin("softmax", promoted=0)
def _softmax(input: Tensor, *arguments: Any) -> Tensor:
    *others, dim, dtype, has_mask = arguments
    logits = input if input.dtype == dtype else input.to(dtype)
    if not is_being_recorded((input, *others)):  # where PyTorch would round each step
        logits = logits.to(compute_dtype(dtype))
    if len(others) > has_mask:
        logits = logits * others[0]
    if has_mask:
        logits = logits + (others[-1] if others[-1].dtype == logits.dtype else others[-1].to(compute_dtype(dtype)))
    return logits.softmax(dim).to(dtype)  # type: ignore[no-any-return]


def log_softmax(input: Tensor, dim: int = -1, dtype: torch.dtype | None = None) -> Tensor:
    """`torch.log_softmax`.

    >>> sw.log_softmax(torch.tensor([1e8, 1e8]))
    tensor([-0.6931, -0.6931])
    """
    check_tensors("log_softmax", input=input)
    return run(_LOG_SOFTMAX, (input,), (dim_from_end(dim, max(input.dim(), 1)), dtype and _as_dtype(dtype)))[0]


def _as_dtype(dtype: Any) -> torch.dtype:
    """PyTorch takes `float` too."""
    return dtype if isinstance(dtype, torch.dtype) else torch.empty(0, dtype=dtype, device="meta").dtype
