"""Softmax, with attention's scale and mask in the same pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..formula.call import Call, Spec, common_device
from ..formula.dtypes import compute_dtype, kind_of, promote
from ..formula.graph import Graph
from ..formula.shapes import dense_strides
from ..fusion.builtin import Builtin, run
from ..fusion.checks import check_broadcasts_to, check_tensors, dim_from_end
from ..fusion.operands import autocasts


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
    if dtype is not None and not isinstance(dtype, torch.dtype):
        dtype = torch.empty(0, dtype=dtype, device="meta").dtype  # PyTorch takes `float` too
    if dtype is None:
        dtype = input.dtype if mask is None else promote([kind_of(input), kind_of(mask)])
        if input.is_floating_point() and autocasts(input):
            dtype = compute_dtype(dtype)
    elif compute_dtype(dtype) != dtype or input.dtype == torch.float64:
        input = input.to(dtype)  # PyTorch narrows first; widening needs no pass of its own
    if not dtype.is_floating_point:
        raise NotImplementedError(f"softmax is not implemented for {dtype}")
    operands = (input if input.dim() else input[None], *(x for x in (scale, mask) if x is not None))
    (output,) = run(_SOFTMAX, operands, (dim, dtype))
    return output if input.dim() else output[0]


def _logits(values: Sequence[Any], operands: Sequence[Any]) -> Any:
    logits = values[0]
    for value, operand in zip(values[1:], operands[1:], strict=True):
        logits = logits + value if isinstance(operand, Tensor) else logits * value
    return logits


def _call(operands: tuple[Any, ...], dim: int, dtype: torch.dtype) -> Call:
    graph, inputs = Graph(), tuple(map(Spec.of, operands))
    values = [graph.input(place, spec.dtype).to(compute_dtype(dtype)) for place, spec in enumerate(inputs)]
    formula, shape = graph.finish([[_logits(values, operands)]]), inputs[0].shape
    output = Spec(shape, dense_strides(shape), dtype)
    return Call(formula, shape, inputs, (output,), common_device(operands), dim, "softmax")


def _softmax(*arguments: Any) -> Tensor:
    *operands, dim, dtype = arguments
    values = [x.to(compute_dtype(dtype)) if isinstance(x, Tensor) else x for x in operands]
    return _logits(values, operands).softmax(dim).to(dtype)  # type: ignore[no-any-return]


_SOFTMAX = Builtin("softmax", _softmax, promoted=0, call=_call)
