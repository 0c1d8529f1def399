"""PyTorch's type promotion, in plain Python so that Dynamo can trace it."""

from collections.abc import Iterable
from typing import Any

import torch

HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
SUPPORTED = (torch.bool, *INTEGERS, *HALVES, torch.float32, torch.float64)

# An operand of lower priority affects the result only if it is of a higher category.
NUMBER, ZERO_DIM, DIMENSIONED = 0, 1, 2
Kind = tuple[torch.dtype, int]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def floating(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def number_dtype(number: Any) -> torch.dtype:
    """The dtype that holds a Python number without loss."""
    if isinstance(number, bool):
        return torch.bool
    return torch.int64 if isinstance(number, (int, torch.SymInt)) else torch.float64


def kind_of(operand: Any) -> Kind:
    if isinstance(operand, torch.Tensor):
        return operand.dtype, DIMENSIONED if operand.dim() else ZERO_DIM
    return number_dtype(operand), NUMBER


def promote(kinds: Iterable[Kind]) -> torch.dtype:
    """`torch.result_type` for any number of real operands."""
    by_priority = [torch.bool] * 3
    for dtype, priority in kinds:
        if priority == NUMBER and dtype.is_floating_point:
            dtype = torch.get_default_dtype()
        by_priority[priority] = torch.promote_types(by_priority[priority], dtype)
    result = by_priority[DIMENSIONED]
    for weaker in (by_priority[ZERO_DIM], by_priority[NUMBER]):
        if _category(weaker) > _category(result):
            result = weaker
    return result


def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    return _category(source) <= _category(target)


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)
