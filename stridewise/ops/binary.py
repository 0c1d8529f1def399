"""The binary family. See docs/api.md for what all of these functions share."""

from typing import Any

import torch
from torch import Tensor

from ..fusion.builtin import Builtin, as_tensors, run
from ..fusion.in_place import run_in_place, run_into
from ..runtime.checks import integer
from ..runtime.operands import Scalar
from .exact_division import DIVIDE, divide

Operand = Tensor | Scalar

_ADD = Builtin("add", torch.add), Builtin("add", lambda a, b, alpha: torch.add(a, b, alpha=alpha), promoted=2)
_SUB = Builtin("sub", torch.sub), Builtin("sub", lambda a, b, alpha: torch.sub(a, b, alpha=alpha), promoted=2)
_MUL = Builtin("mul", torch.mul)
_POW = Builtin(
    "pow",
    lambda a, b: torch.pow(a if torch.is_tensor(a) or torch.is_tensor(b) else torch.tensor(a), b),
    autocasts=True,
)
_MAXIMUM = Builtin("maximum", lambda a, b: torch.maximum(*as_tensors(a, b)))
_MINIMUM = Builtin("minimum", lambda a, b: torch.minimum(*as_tensors(a, b)))
_FMAX = Builtin("fmax", lambda a, b: torch.fmax(*as_tensors(a, b)))
_FMIN = Builtin("fmin", lambda a, b: torch.fmin(*as_tensors(a, b)))
_REMAINDER = Builtin("remainder", lambda a, b: torch.remainder(*as_tensors(a, b)))
_FMOD = Builtin("fmod", lambda a, b: torch.fmod(*as_tensors(a, b)))
_FLOOR_DIVIDE = Builtin("floor_divide", lambda a, b: divide(a, b, "floor"))
_ATAN2 = Builtin("atan2", lambda a, b: torch.atan2(*as_tensors(a, b, to_float=True)))
_HEAVISIDE = Builtin("heaviside", lambda a, b: torch.heaviside(*as_tensors(a, b)))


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


def _binary(builtin: Builtin, a: Any, b: Any, axis: int | None, out: Tensor | None, *options: Any) -> Tensor:
    if axis is None and out is None:
        return run(builtin, (a, b), options)[0]
    return run_into(out, builtin, _aligned(a, b, axis), options)


def _in_place(builtin: Builtin, target: Any, other: Any, axis: int | None, *scale: Any, options: Any = ()) -> Tensor:
    # A target of lower rank is not padded, so that it fails as too small for the result.
    return run_in_place(builtin, (target, _aligned(target, other, axis)[1], *scale), options)


def _scaled(builtins: tuple[Builtin, Builtin], alpha: Any) -> tuple[Builtin, tuple[Any, ...]]:
    """The operation for this alpha, and its extra operands."""
    if type(alpha) is int and alpha == 1:
        return builtins[0], ()
    if isinstance(alpha, Tensor) and (alpha.dim() or alpha.requires_grad):
        raise TypeError(f"alpha must be a number, not a tensor of shape {tuple(alpha.shape)} or one that requires grad")
    return builtins[1], (alpha,)


def _checked(rounding_mode: str | None) -> str | None:
    if rounding_mode not in (None, "trunc", "floor"):
        raise RuntimeError(
            f"div expected rounding_mode to be one of None, 'trunc', or 'floor' but found {rounding_mode!r}"
        )
    return rounding_mode


def add(
    input: Operand, other: Operand, *, alpha: Scalar = 1, axis: int | None = None, out: Tensor | None = None
) -> Tensor:
    """`input + alpha * other`.

    >>> sw.add(torch.tensor([[1, 2], [3, 4]]), torch.tensor([10, 20]), axis=0)
    tensor([[11, 12],
            [23, 24]])
    """
    builtin, scale = _scaled(_ADD, alpha)
    return run_into(out, builtin, _aligned(input, other, axis) + scale)


def add_(input: Tensor, other: Operand, *, alpha: Scalar = 1, axis: int | None = None) -> Tensor:
    """`add` in place.

    >>> sw.add_(torch.tensor([1, 2]), 3, alpha=2)
    tensor([7, 8])
    """
    builtin, scale = _scaled(_ADD, alpha)
    return _in_place(builtin, input, other, axis, *scale)


def sub(
    input: Operand, other: Operand, *, alpha: Scalar = 1, axis: int | None = None, out: Tensor | None = None
) -> Tensor:
    """`input - alpha * other`.

    >>> sw.sub(torch.tensor([5, 7]), 2)
    tensor([3, 5])
    """
    builtin, scale = _scaled(_SUB, alpha)
    return run_into(out, builtin, _aligned(input, other, axis) + scale)


def sub_(input: Tensor, other: Operand, *, alpha: Scalar = 1, axis: int | None = None) -> Tensor:
    """`sub` in place.

    >>> sw.sub_(torch.tensor([5, 7]), 2)
    tensor([3, 5])
    """
    builtin, scale = _scaled(_SUB, alpha)
    return _in_place(builtin, input, other, axis, *scale)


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
    return _binary(DIVIDE, input, other, axis, out, _checked(rounding_mode))


def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None, axis: int | None = None) -> Tensor:
    """`div` in place.

    >>> sw.div_(torch.tensor([7, -7]), 2, rounding_mode="trunc")
    tensor([ 3, -3])
    """
    return _in_place(DIVIDE, input, other, axis, options=(_checked(rounding_mode),))


def pow(input: Operand, exponent: Operand, *, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """`input ** exponent`.

    >>> sw.pow(torch.tensor([2.0, 3.0]), 2)
    tensor([4., 9.])
    """
    return _binary(_POW, input, exponent, axis, out)


def pow_(input: Tensor, exponent: Operand, *, axis: int | None = None) -> Tensor:
    """`pow` in place.

    >>> sw.pow_(torch.tensor([2.0, 3.0]), 2)
    tensor([4., 9.])
    """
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
    return _binary(_FLOOR_DIVIDE, input, other, axis, out)


def floor_divide_(input: Tensor, other: Operand, *, axis: int | None = None) -> Tensor:
    """`floor_divide` in place.

    >>> sw.floor_divide_(torch.tensor([-7, 7]), 2)
    tensor([-4,  3])
    """
    return _in_place(_FLOOR_DIVIDE, input, other, axis)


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
