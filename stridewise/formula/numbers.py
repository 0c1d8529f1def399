"""How a Python number enters an operation that computes in some dtype.

In PyTorch an operand wraps or overflows, as in `x * 300`. A parameter, such as a bound, `alpha` or an exponent, must
fit. Each rule here takes the dtype and the number, and returns the number that a formula reads. A rule leaves
its own results alone, since PyTorch may be given them too.
"""

import math
from collections.abc import Callable

import torch

from . import conventions
from .dtypes import HALVES, INTEGERS, compute_dtype
from .graph import Number

Rule = Callable[[torch.dtype, Number], Number]


def is_large(number: Number) -> bool:
    """Whether it is an integer beyond int64."""
    return type(number) is int and not -(2**63) <= number < 2**63


def operand(dtype: torch.dtype, number: Number) -> Number:
    """Kernels take integers as int64, so a larger one becomes a float or wraps."""
    if not is_large(number):
        return number
    if dtype.is_floating_point:
        return float(number)
    if not 0 < number < 2**64:
        raise OverflowError(f"the integer {number} does not fit in 64 bits")
    return number - 2**64


def stored(dtype: torch.dtype, number: Number) -> Number:
    """A number that must fit the dtype itself."""
    if 0 <= number < 128:
        return number
    if dtype.is_floating_point:
        fits = not torch.finfo(dtype).max < abs(number) < math.inf
    elif dtype in INTEGERS:
        info = torch.iinfo(dtype)
        lowest = -info.max if info.min == 0 and isinstance(number, int) else info.min  # uint8 takes -1 as 255
        fits = lowest <= number < info.max + 1
    else:
        fits = True
    if not fits:
        raise RuntimeError(f"value {number} cannot be converted to type {dtype} without overflow")
    return operand(dtype, number)


def parameter(dtype: torch.dtype, number: Number) -> Number:
    """For a half it need only fit fp32, in which it is kept."""
    return stored(compute_dtype(dtype), number)


def subtracted(dtype: torch.dtype, alpha: Number) -> Number:
    """PyTorch subtracts by adding with `-alpha`."""
    parameter(dtype, -alpha)
    return operand(dtype, alpha)


def exponent(dtype: torch.dtype, number: Number) -> Number:
    if dtype.is_floating_point:
        return float(number)  # so that integers and floats share a kernel
    if number < 0:
        raise RuntimeError(f"Integers to negative integer powers are not allowed: the exponent is {number}")
    return stored(dtype, number)


def branch(dtype: torch.dtype, number: Number) -> Number:
    """Of `where`, which lets a half overflow to infinity."""
    return operand(dtype, number) if dtype in HALVES else stored(dtype, number)


def lower_bound(dtype: torch.dtype, number: Number) -> Number:
    if dtype in INTEGERS and conventions.installed().clamp_drops_slack_bounds:
        number = max(number, torch.iinfo(dtype).min)
    return parameter(dtype, number)


def upper_bound(dtype: torch.dtype, number: Number) -> Number:
    if dtype in INTEGERS and conventions.installed().clamp_drops_slack_bounds:
        if number < torch.iinfo(dtype).min:
            raise RuntimeError(f"the upper bound {number} is below every value of type {dtype}")
        number = min(number, torch.iinfo(dtype).max)
    return parameter(dtype, number)


def width(dtype: torch.dtype, number: Number) -> Number:
    if not 0 <= number <= torch.finfo(dtype).max:
        raise RuntimeError(f"lambda must be in range [0, {torch.finfo(dtype).max}], but found {number}")
    return number


def nonzero_alpha(dtype: torch.dtype, alpha: Number) -> Number:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return parameter(dtype, alpha)
