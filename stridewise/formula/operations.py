"""PyTorch's elementwise operations on typed values: promote, check, then emit primitives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from . import activations, conventions, numbers
from .activations import primitive
from .dtypes import DIMENSIONED, HALVES, NUMBER, ZERO_DIM, Kind, compute_dtype, floating, promote
from .graph import PREDICATES, Value


class TypedValue(NamedTuple):
    """A value with the dtype that PyTorch would give it. A computed half is held in fp32, unrounded."""

    value: Value
    dtype: torch.dtype
    priority: int


def _strictly_inside(name: str, x: Value, *bounds: Value) -> Value:
    if name == "clamp":
        return (x > bounds[0]) & (x < bounds[1])
    return x > bounds[0] if name == "clamp_min" else x < bounds[0]


class Operation(NamedTuple):
    to_float: bool = False  # integer operands give the default floating dtype
    takes_bool: bool = True
    takes_integers: bool = True
    takes_floats: bool = True
    promoted: int | None = None  # how many leading operands decide the dtype; all by default
    autocasts: bool = False  # GPU autocast runs it in fp32
    autocasts_together: bool = False  # GPU autocast runs it in fp32 if any of its tensors is
    rounds_numbers: bool = False  # to a half, as PyTorch does, since the result or its slope jumps at them
    define: Callable[..., Value] | None = None  # (dtype, *values); by default the primitive of its name
    number_rules: tuple[numbers.Rule, ...] = ()  # for the operands after the first; by default `numbers.operand`


OPERATIONS = {
    **dict.fromkeys(("add", "mul", "maximum", "minimum", "fmax", "fmin", "heaviside", "sign"), Operation()),
    **dict.fromkeys(("and", "or", "xor", "lt", "le", "eq", "ne"), Operation()),
    "gt": Operation(define=lambda dtype, a, b: a > b),
    "ge": Operation(define=lambda dtype, a, b: a >= b),
    **dict.fromkeys(("sub", "floor_divide", "trunc_divide"), Operation(takes_bool=False)),
    **dict.fromkeys(("remainder", "fmod"), Operation(takes_bool=False, rounds_numbers=True)),
    **dict.fromkeys(("neg", "abs", "relu"), Operation(takes_bool=False)),
    **dict.fromkeys(("div", "sqrt", "sin", "cos", "erf", "sigmoid", "tanh"), Operation(to_float=True)),
    "atan2": Operation(to_float=True, autocasts_together=True),
    **dict.fromkeys(("rsqrt", "exp", "expm1", "log", "log1p"), Operation(to_float=True, autocasts=True)),
    "clamp": Operation(number_rules=(numbers.lower_bound, numbers.upper_bound)),
    "clamp_min": Operation(number_rules=(numbers.lower_bound,)),
    "clamp_max": Operation(number_rules=(numbers.upper_bound,)),
    "pow": Operation(autocasts=True, number_rules=(numbers.exponent,)),
    "add_scaled": Operation(
        promoted=2,
        define=lambda dtype, a, b, alpha: a + b * alpha,
        number_rules=(numbers.operand, numbers.parameter),
    ),
    "sub_scaled": Operation(
        promoted=2,
        takes_bool=False,
        define=lambda dtype, a, b, alpha: a - b * alpha,
        number_rules=(numbers.operand, numbers.subtracted),
    ),
    # PyTorch's `1 / x` goes through `reciprocal`, so autocast widens it, though not `torch.div(1, x)`.
    "reflected_div": Operation(to_float=True, autocasts=True, define=lambda dtype, b, a: primitive("div", dtype, a, b)),
    "reciprocal": Operation(to_float=True, autocasts=True, define=lambda dtype, x: x.graph.apply("reciprocal", 1, x)),
    "silu": Operation(takes_integers=False, define=lambda dtype, x: x * primitive("sigmoid", dtype, x)),
    "gelu": Operation(takes_integers=False, define=lambda dtype, x: x * primitive("normal_cdf", dtype, x)),
    "tanh_gelu": Operation(takes_integers=False, define=activations.tanh_gelu),
    "softplus": Operation(
        takes_integers=False,
        promoted=1,
        autocasts=True,
        define=activations.softplus,
        number_rules=(numbers.parameter,) * 2,
    ),
    "lerp": Operation(takes_integers=False, number_rules=(numbers.operand, numbers.parameter)),
}


def _activation(define: Callable[..., Value], takes_integers: bool = False) -> Operation:
    """Of one tensor, and numbers that must fit its dtype."""
    rules = (numbers.parameter,) * 3
    return Operation(takes_bool=False, takes_integers=takes_integers, promoted=1, define=define, number_rules=rules)


def _whole(name: str) -> Operation:
    return Operation(takes_bool=False, define=lambda dtype, x: x.apply(name) if dtype.is_floating_point else x)


OPERATIONS |= {
    **{name: _whole(name) for name in ("round", "floor", "ceil", "trunc")},
    **dict.fromkeys(("exp2", "atan", "asinh", "acosh", "atanh", "erfc", "logit"), Operation(to_float=True)),
    **dict.fromkeys(("copysign", "xlogy"), Operation(to_float=True)),
    **dict.fromkeys(("log2", "log10", "tan", "asin", "acos", "sinh", "cosh"), Operation(to_float=True, autocasts=True)),
    **dict.fromkeys(("hypot", "logaddexp"), Operation(takes_integers=False)),
    **dict.fromkeys(("lshift", "rshift"), Operation(takes_bool=False, takes_floats=False)),
    "frac": _activation(lambda dtype, x: x - x.apply("trunc")),
    "round_to": _activation(activations.rounded)._replace(number_rules=()),
    "bounded_logit": Operation(to_float=True, promoted=1, define=activations.logit),
    "addcmul": Operation(
        takes_bool=False,
        promoted=3,
        autocasts_together=True,
        define=lambda dtype, a, b, c, value: a + value * b * c,
        number_rules=(numbers.operand, numbers.operand, numbers.parameter),
    ),
    "addcdiv": Operation(
        takes_integers=False,
        promoted=3,
        autocasts_together=True,
        define=lambda dtype, a, b, c, value: a + primitive("div", dtype, value * b, c),
        number_rules=(numbers.operand, numbers.operand, numbers.parameter),
    ),
    "nan_to_num": _activation(activations.nan_to_num)._replace(number_rules=()),
    "scaled_where": _activation(lambda dtype, x, kept, scale: x * kept.equals(0).where(0, scale)),
    "leaky_relu": _activation(lambda dtype, x, slope: (x > 0).where(x, x * slope)),
    "threshold": _activation(activations.threshold, takes_integers=True),
    "gpu_threshold": _activation(activations.threshold, takes_integers=True)._replace(rounds_numbers=True),
    "hardtanh": _activation(activations.hardtanh, takes_integers=True),
    "hardsigmoid": _activation(activations.hardsigmoid),
    "hardswish": _activation(lambda dtype, x: x * activations.hardsigmoid(dtype, x)),
    "hardshrink": _activation(activations.hardshrink)._replace(rounds_numbers=True),
    "softshrink": _activation(activations.softshrink)._replace(number_rules=(numbers.width,), rounds_numbers=True),
    "tanhshrink": Operation(to_float=True, takes_bool=False, define=lambda dtype, x: x - x.apply("tanh")),
    "celu": _activation(activations.celu)._replace(number_rules=(numbers.nonzero_alpha,)),
    **{name: _activation(getattr(activations, name)) for name in ("elu", "mish", "log_sigmoid")},
}


def result_dtype(name: str, kinds: Sequence[Kind], autocast: bool = False) -> torch.dtype:
    """The dtype that an operation computes for. Raises where PyTorch refuses these dtypes."""
    operation = OPERATIONS[name]
    dtype = promote(kinds[: operation.promoted])
    if name in ("sub", "sub_scaled") and torch.bool in (kinds[0][0], kinds[1][0]):
        raise NotImplementedError("Subtraction, the `-` operator, with a bool tensor is not supported: use `^` or `~`")
    if dtype == torch.bool and (not operation.takes_bool or (name == "pow" and kinds[1][1] != NUMBER)):
        raise NotImplementedError(f"{name} is not implemented for {dtype}")
    if not (operation.takes_floats if dtype.is_floating_point else operation.takes_integers):
        raise NotImplementedError(f"{name} is not implemented for {dtype}")
    if name in ("and", "or", "xor") and dtype.is_floating_point:
        raise NotImplementedError(f"bitwise {name} is not implemented for {dtype}")
    if name == "heaviside" and kinds[0][0] != kinds[1][0] and NUMBER not in (kinds[0][1], kinds[1][1]):
        raise RuntimeError(
            f"heaviside is not yet implemented for tensors with different dtypes: {kinds[0][0]} and {kinds[1][0]}"
        )
    if name == "lerp":
        _check_lerp(*kinds)
    if name in ("add_scaled", "sub_scaled"):
        if kinds[2][0] == torch.bool and dtype != torch.bool:
            raise RuntimeError(f"Boolean alpha only supported for Boolean results, not for {dtype}")
        if kinds[2][0].is_floating_point and not dtype.is_floating_point:
            raise RuntimeError(
                f"For integral input tensors, argument alpha must not be a floating point number: the result is {dtype}"
            )
    if autocast and operation.autocasts:
        dtype = compute_dtype(dtype)
    return floating(dtype) if operation.to_float else dtype


def _check_lerp(start: Kind, end: Kind, weight: Kind) -> None:
    """Only a weight without dimensions is promoted."""
    if not start[0].is_floating_point and weight[1] == NUMBER:
        raise NotImplementedError(f"lerp is not implemented for {start[0]}")
    for name, (dtype, priority), lowest_checked in (("end", end, ZERO_DIM), ("weight", weight, DIMENSIONED)):
        if dtype != start[0] and priority >= lowest_checked:
            raise RuntimeError(f"expected dtype {start[0]} for `{name}` but got dtype {dtype}")


def operate(name: str, dtype: torch.dtype, *operands: TypedValue) -> Value:
    """`dtype` is the operation's `result_dtype`. A result of a half dtype is left in fp32."""
    values = [operand.value for operand in operands]
    if dtype == torch.bool or (name in PREDICATES and dtype in HALVES):
        values = [value.to(dtype) for value in values]  # so that bf16(0.1) == 0.1, as in PyTorch
    computed = torch.uint8 if dtype == torch.bool else compute_dtype(dtype)
    values = [value.to(computed) for value in values]
    if OPERATIONS[name].rounds_numbers:
        values = _with_rounded_numbers(dtype, values, operands)
    if name.startswith("clamp") and dtype.is_floating_point:
        value = _clamped(name, dtype, values, operands)
    elif define := OPERATIONS[name].define:
        value = define(dtype, *values)
    elif name == "pow" and operands[1].priority == NUMBER and dtype.is_floating_point:
        value = primitive("pow_number", dtype, *values)
    else:
        value = primitive(name, dtype, *values)
    if dtype == torch.bool or name in PREDICATES:
        return value.to(torch.bool)
    return value


def _with_rounded_numbers(dtype: torch.dtype, values: Sequence[Value], operands: Sequence[TypedValue]) -> list[Value]:
    """And any other operand that is not of this dtype, if it is a half."""
    return [
        value.to(dtype).widen() if dtype in HALVES and operand.dtype != dtype else value
        for value, operand in zip(values, operands, strict=True)
    ]


def _clamped(name: str, dtype: torch.dtype, values: Sequence[Value], operands: Sequence[TypedValue]) -> Value:
    """A half's bounds are rounded for the gradient, whose ties are then PyTorch's. The result is rounded as any is."""
    x, *bounds = _with_rounded_numbers(dtype, values, operands)
    if _stop_gradient_at_ties(operands[1:]):
        x = _strictly_inside(name, x, *bounds).apply("gate", x)
    if dtype not in HALVES or all(operand.dtype == dtype for operand in operands):
        return x.apply(name, *bounds)
    return values[0].apply(name, *values[1:]).apply("attach", x.apply(name, *bounds))


def _stop_gradient_at_ties(bounds: Sequence[TypedValue]) -> bool:
    """Bounds that are numbers may. Beside a number, PyTorch reads a 0-dim tensor as one too."""
    priorities = [bound.priority for bound in bounds]
    return NUMBER in priorities and DIMENSIONED not in priorities and conventions.installed().clamp_splits_ties


def select(dtype: torch.dtype, condition: TypedValue, chosen: TypedValue, otherwise: TypedValue) -> Value:
    if condition.dtype not in (torch.bool, torch.uint8):
        raise RuntimeError(f"where expected condition to be a boolean tensor, but got {condition.dtype}")
    # A choice between two stored halves stays one, so that a NaN keeps its bits.
    held = dtype if chosen.value.dtype == otherwise.value.dtype == dtype else compute_dtype(dtype)
    return condition.value.to(torch.bool).where(chosen.value.to(held), otherwise.value.to(held))
