"""Activations and small functions as compositions of primitives. Each takes the dtype that it is computed for.

A `where` picks the branch whose gradient PyTorch gives at a kink. An inner one keeps an overflow in the unused branch
out of the gradient.
"""

import math

import torch

from . import conventions
from .dtypes import HALVES
from .graph import Value
from .primitives import HALF_VARIANTS


def primitive(name: str, dtype: torch.dtype, first: Value, *rest: Value) -> Value:
    """Or its cheaper variant for a half."""
    return first.graph.apply(HALF_VARIANTS[dtype].get(name, name) if dtype in HALVES else name, first, *rest)


def tanh_gelu(dtype: torch.dtype, x: Value) -> Value:
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
    return x * primitive("sigmoid", dtype, math.sqrt(8 / math.pi) * (x + 0.044715 * (x * x * x)))


def softplus(dtype: torch.dtype, x: Value, beta: Value, threshold: Value) -> Value:
    linear = x * beta > threshold
    return linear.where(x, primitive("exp", dtype, linear.where(0, x * beta)).apply("log1p") * (1 / beta))


def log_sigmoid(dtype: torch.dtype, x: Value) -> Value:
    negative = x < 0
    return negative.where(x, 0) - primitive("exp", dtype, negative.where(x, -x)).apply("log1p")


def mish(dtype: torch.dtype, x: Value) -> Value:
    return x * primitive("tanh", dtype, -log_sigmoid(dtype, -x))


def elu(dtype: torch.dtype, x: Value, alpha: Value, scale: Value, input_scale: Value) -> Value:
    curved = (x <= 0) | x.is_nan() if conventions.installed().nan_fails_ranges else x <= 0
    return curved.where(curved.where(x * input_scale, 0).apply("scaled_expm1", alpha * scale), x * scale)


def celu(dtype: torch.dtype, x: Value, alpha: Value) -> Value:
    return elu(dtype, x, alpha, x.graph.constant(1, x.dtype), 1 / alpha)


def threshold(dtype: torch.dtype, x: Value, bound: Value, value: Value) -> Value:
    return (x <= bound).where(value, x)


def hardtanh(dtype: torch.dtype, x: Value, low: Value | float, high: Value | float) -> Value:
    return (x <= low).where(_like(x, low), (x >= high).where(high, _stopping_nan(x)))


def hardsigmoid(dtype: torch.dtype, x: Value) -> Value:
    return (hardtanh(dtype, ((x > -3) & (x < 3)).apply("gate", x), -3, 3) + 3) / 6


def hardshrink(dtype: torch.dtype, x: Value, width: Value) -> Value:
    return ((x >= -width) & (x <= width)).where(0, _stopping_nan(x))


def softshrink(dtype: torch.dtype, x: Value, width: Value) -> Value:
    x = _stopping_nan(x)
    return ((x >= -width) & (x <= width)).where(0, (x > 0).where(x - width, x + width))


def rounded(dtype: torch.dtype, x: Value, scale: Value) -> Value:
    """`scale` is 10 to the number of decimals, or minus its reciprocal for a negative number of them."""
    return (scale > 0).where((x * scale).apply("round") / scale, (x / -scale).apply("round") * -scale)


def logit(dtype: torch.dtype, x: Value, eps: Value) -> Value:
    return (x < eps).where(eps, (x > 1 - eps).where(1 - eps, _stopping_nan(x))).apply("logit")


def nan_to_num(dtype: torch.dtype, x: Value, nan: Value, highest: Value, lowest: Value) -> Value:
    held = x.to(dtype).to(x.dtype)  # a computed half may overflow only now
    return x.is_nan().where(nan, held.equals(math.inf).where(highest, held.equals(-math.inf).where(lowest, x)))


def _stopping_nan(x: Value) -> Value:
    return x.equals(x).apply("gate", x) if conventions.installed().nan_fails_ranges else x


def _like(x: Value, other: Value | float) -> Value:
    return other if isinstance(other, Value) else x.graph.constant(other, x.dtype)
