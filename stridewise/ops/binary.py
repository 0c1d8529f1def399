"""The binary family. See docs/api.md for what all of these functions share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..formula.dtypes import kind_of, promote
from ..formula.operations import OPERATIONS
from .destination import run_in_place, run_into
from .dispatch import Operator, is_symbolic, run
from .elementwise import elementwise
from .exact_division import DIVISIONS
from .operands import Scalar, autocasts, integer, unboxed, unsupported

Operand = Tensor | Scalar

_ADD = elementwise("add", torch.add), elementwise("add_scaled", lambda a, b, alpha: torch.add(a, b, alpha=alpha))
_SUB = elementwise("sub", torch.sub), elementwise("sub_scaled", lambda a, b, alpha: torch.sub(a, b, alpha=alpha))
_MUL = elementwise("mul", torch.mul)
_POW = elementwise("pow", lambda a, b: torch.pow(a if torch.is_tensor(a) or torch.is_tensor(b) else torch.tensor(a), b))
_MAXIMUM = elementwise("maximum", torch.maximum, numbers=False)
_MINIMUM = elementwise("minimum", torch.minimum, numbers=False)
_FMAX = elementwise("fmax", torch.fmax, numbers=False)
_FMIN = elementwise("fmin", torch.fmin, numbers=False)
_REMAINDER = elementwise("remainder", torch.remainder, numbers=False)
_FMOD = elementwise("fmod", torch.fmod, numbers=False)
_ATAN2 = elementwise("atan2", torch.atan2, numbers=False)
_HEAVISIDE = elementwise("heaviside", torch.heaviside, numbers=False)


def _aligned(a: Any, b: Any, axis: int | None) -> tuple[Any, Any]:
    """Paddle's rule: the operand of lower rank starts at dimension `axis` of the other."""
    if axis is None or integer(axis, "axis") == -1:
        return a, b
    rank_a, rank_b = (x.dim() if isinstance(x, Tensor) else 0 for x in (a, b))
    trailing = abs(rank_a - rank_b) - axis
    if rank_a != rank_b and (axis < 0 or trailing < 0):
        raise IndexError(
            f"axis must be -1 or in the range [0, {abs(rank_a - rank_b)}] for operands of ranks {rank_a} and "
            f"{rank_b}, but got {axis}"
        )
    if rank_a == rank_b or min(rank_a, rank_b) == 0 or trailing == 0:
        return a, b
    padding = (..., *[None] * trailing)
    return (a[padding], b) if rank_a < rank_b else (a, b[padding])


def _binary(operator: Operator, a: Any, b: Any, axis: int | None, out: Tensor | None) -> Tensor:
    if axis is None and out is None:
        return run(operator, (a, b))[0]
    return run_into(out, operator, _aligned(a, b, axis))


def _in_place(operator: Operator, target: Any, other: Any, axis: int | None, *scale: Any) -> Tensor:
    # A target of lower rank is not padded, so that it fails as too small for the result.
    return run_in_place(operator, (target, _aligned(target, other, axis)[1], *scale))


def _scaled(operators: tuple[Operator, Operator], a: Any, b: Any, alpha: Any) -> tuple[Operator, tuple[Any, ...]]:
    """The operator for this alpha, and its extra operands."""
    if type(alpha) is int and alpha == 1:
        return operators[0], ()
    if isinstance(alpha, Tensor) and (alpha.dim() or alpha.requires_grad):
        raise TypeError(f"alpha must be a number, not a tensor of shape {tuple(alpha.shape)} or one that requires grad")
    _check_parameter(operators[1], alpha, a, b)
    return operators[1], (alpha,)


def _division(rounding_mode: str | None) -> Operator:
    if rounding_mode not in (None, "trunc", "floor"):
        raise RuntimeError(
            f"div expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    return DIVISIONS[rounding_mode]


def _check_parameter(operator: Operator, number: Any, a: Any, b: Any) -> None:
    """Raise if the operator's last operand is a number that must fit the dtype of `a` and `b`, and does not."""
    if torch.compiler.is_compiling():
        return  # the traced torch function checks it, and a comparison here would pin a dynamic size
    if is_symbolic((number, a, b)) or not isinstance(number, (int, float, np.integer, np.floating)):
        return
    if abs(number) < 1e38 if isinstance(number, float) else 0 <= number < 128:
        return  # it fits every dtype that it can go with
    if (isinstance(a, Tensor) or isinstance(b, Tensor)) and not unsupported((a, b)):
        rule = OPERATIONS[str(operator.operation)].number_rules[-1]
        rule(promote([kind_of(unboxed(a)), kind_of(unboxed(b))]), unboxed(number))


def add(
    input: Operand, other: Operand, *, alpha: Scalar = 1, axis: int | None = None, out: Tensor | None = None
) -> Tensor:
    """`input + alpha * other`.

    >>> sw.add(torch.tensor([[1, 2], [3, 4]]), torch.tensor([10, 20]), axis=0)
    tensor([[11, 12],
            [23, 24]])
    """
    operator, scale = _scaled(_ADD, input, other, alpha)
    return run_into(out, operator, _aligned(input, other, axis) + scale)


def add_(input: Tensor, other: Operand, *, alpha: Scalar = 1, axis: int | None = None) -> Tensor:
    """`add` in place.

    >>> sw.add_(torch.tensor([1, 2]), 3, alpha=2)
    tensor([7, 8])
    """
    operator, scale = _scaled(_ADD, input, other, alpha)
    return _in_place(operator, input, other, axis, *scale)


def sub(
    input: Operand, other: Operand, *, alpha: Scalar = 1, axis: int | None = None, out: Tensor | None = None
) -> Tensor:
    """`input - alpha * other`.

    >>> sw.sub(torch.tensor([5, 7]), 2)
    tensor([3, 5])
    """
    operator, scale = _scaled(_SUB, input, other, alpha)
    return run_into(out, operator, _aligned(input, other, axis) + scale)


def sub_(input: Tensor, other: Operand, *, alpha: Scalar = 1, axis: int | None = None) -> Tensor:
    """`sub` in place.

    >>> sw.sub_(torch.tensor([5, 7]), 2)
    tensor([3, 5])
    """
    operator, scale = _scaled(_SUB, input, other, alpha)
    return _in_place(operator, input, other, axis, *scale)


def rsub(
    input: Operand, other: Operand, *, alpha: Scalar = 1, axis: int | None = None, out: Tensor | None = None
) -> Tensor:
    """`other - alpha * input`.

    >>> sw.rsub(torch.tensor([5, 7]), 2)
    tensor([-3, -5])
    """
    return sub(other, input, alpha=alpha, axis=axis, out=out)


def mul(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """`input * other`.

    >>> sw.mul(torch.tensor([5, 7]), 2)
    tensor([10, 14])
    """
    return _binary(_MUL, input, other, axis, out)


def mul_(input: Tensor, other: Operand, *, axis: int | None = None) -> Tensor:
    """`mul` in place.

    >>> sw.mul_(torch.tensor([5, 7]), 2)
    tensor([10, 14])
    """
    return _in_place(_MUL, input, other, axis)


def div(
    input: Operand,
    other: Operand,
    *,
    rounding_mode: str | None = None,
    axis: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input / other`, correctly rounded on every device, or then rounded by `"trunc"` or `"floor"`.

    >>> sw.div(torch.tensor([99.0, -7.0]), 100)
    tensor([ 0.9900, -0.0700])
    """
    return _binary(_division(rounding_mode), input, other, axis, out)


def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None, axis: int | None = None) -> Tensor:
    """`div` in place.

    >>> sw.div_(torch.tensor([7, -7]), 2, rounding_mode="trunc")
    tensor([ 3, -3])
    """
    return _in_place(_division(rounding_mode), input, other, axis)


def pow(input: Operand, exponent: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`.

    >>> sw.pow(torch.tensor([2.0, 3.0]), 2)
    tensor([4., 9.])
    """
    _check_parameter(_POW, exponent, input, exponent)
    return run_into(out, _POW, _aligned(input, exponent, axis), (out is None and autocasts(input, exponent),))


def pow_(input: Tensor, exponent: Operand, *, axis: int | None = None) -> Tensor:
    """`pow` in place.

    >>> sw.pow_(torch.tensor([2.0, 3.0]), 2)
    tensor([4., 9.])
    """
    _check_parameter(_POW, exponent, input, exponent)
    return _in_place(_POW, input, exponent, axis)


def maximum(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """The larger of two values, or NaN if either is NaN.

    >>> sw.maximum(torch.tensor([1.0, torch.nan]), 2)
    tensor([2., nan])
    """
    return _binary(_MAXIMUM, input, other, axis, out)


def minimum(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """The smaller of two values, or NaN if either is NaN.

    >>> sw.minimum(torch.tensor([1.0, torch.nan]), 2)
    tensor([1., nan])
    """
    return _binary(_MINIMUM, input, other, axis, out)


def fmax(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """The larger of two values, ignoring a NaN.

    >>> sw.fmax(torch.tensor([3.0, torch.nan]), 2)
    tensor([3., 2.])
    """
    return _binary(_FMAX, input, other, axis, out)


def fmin(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """The smaller of two values, ignoring a NaN.

    >>> sw.fmin(torch.tensor([1.0, torch.nan]), 2)
    tensor([1., 2.])
    """
    return _binary(_FMIN, input, other, axis, out)


def remainder(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """Python's `input % other`, which has the sign of `other`.

    >>> sw.remainder(torch.tensor([-7, 7]), 3)
    tensor([2, 1])
    """
    return _binary(_REMAINDER, input, other, axis, out)


def remainder_(input: Tensor, other: Operand, *, axis: int | None = None) -> Tensor:
    """`remainder` in place.

    >>> sw.remainder_(torch.tensor([-7, 7]), 3)
    tensor([2, 1])
    """
    return _in_place(_REMAINDER, input, other, axis)


def fmod(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """C's remainder, which has the sign of `input`.

    >>> sw.fmod(torch.tensor([-7, 7]), 3)
    tensor([-1,  1])
    """
    return _binary(_FMOD, input, other, axis, out)


def fmod_(input: Tensor, other: Operand, *, axis: int | None = None) -> Tensor:
    """`fmod` in place.

    >>> sw.fmod_(torch.tensor([-7, 7]), 3)
    tensor([-1,  1])
    """
    return _in_place(_FMOD, input, other, axis)


def floor_divide(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """Python's `input // other`.

    >>> sw.floor_divide(torch.tensor([-7, 7]), 2)
    tensor([-4,  3])
    """
    return _binary(DIVISIONS["floor"], input, other, axis, out)


def floor_divide_(input: Tensor, other: Operand, *, axis: int | None = None) -> Tensor:
    """`floor_divide` in place.

    >>> sw.floor_divide_(torch.tensor([-7, 7]), 2)
    tensor([-4,  3])
    """
    return _in_place(DIVISIONS["floor"], input, other, axis)


def atan2(input: Operand, other: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """The angle of the point with y = `input` and x = `other`.

    >>> sw.atan2(torch.tensor([1.0, -1.0]), 1)
    tensor([ 0.7854, -0.7854])
    """
    return _binary(_ATAN2, input, other, axis, out)


def atan2_(input: Tensor, other: Operand, *, axis: int | None = None) -> Tensor:
    """`atan2` in place.

    >>> sw.atan2_(torch.tensor([1.0, -1.0]), 1)
    tensor([ 0.7854, -0.7854])
    """
    return _in_place(_ATAN2, input, other, axis)


def heaviside(input: Operand, values: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """0 below zero, `values` at zero and 1 above.

    >>> sw.heaviside(torch.tensor([-1.0, 0.0, 2.0]), 0.5)
    tensor([0.0000, 0.5000, 1.0000])
    """
    return _binary(_HEAVISIDE, input, values, axis, out)


def heaviside_(input: Tensor, values: Operand, *, axis: int | None = None) -> Tensor:
    """`heaviside` in place.

    >>> sw.heaviside_(torch.tensor([-1.0, 0.0, 2.0]), 0.5)
    tensor([0.0000, 0.5000, 1.0000])
    """
    return _in_place(_HEAVISIDE, input, values, axis)
