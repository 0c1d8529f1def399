"""Every primitive step: how torch evaluates it, how Triton spells it, and its derivative.

A derivative rule takes the seed `g`, the result `y` and the arguments, and returns `g` times each
partial derivative, or None where nothing flows. Forward mode shares them, unless there is a `tangent`.
Conventions at ties, zeros and NaN are the installed PyTorch's. So is whether a rule reads `y`, which
decides the hooks that a second derivative passes.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import conventions
from .graph import Value
from .random import random_bits

Partials = tuple[Value | None, ...]


class Primitive(NamedTuple):
    eager: Callable[..., Tensor]
    triton: str  # an expression over the names in kernels/arithmetic.py; empty for those of reductions.py
    derivative: Callable[..., Partials] | None = None
    needs_only_result: bool = False  # its derivative reads `y` and no argument
    tangent: Callable[..., Partials] | None = None  # forward mode's rule, if it is not `derivative`


def _zeros(g: Value, y: Value, *args: Value) -> Partials:
    return (g.graph.constant(0, g.dtype),) * len(args)


def _division(op: str) -> Callable[..., Partials]:
    # Dividing twice avoids the overflow of b * b.
    return lambda g, y, a, b: (g.apply(op, b), -g * a.apply(op, b).apply(op, b))


def _power(op: str) -> Callable[..., Partials]:
    # x ** 0 is flat in x, and 0 ** e is flat in e for e >= 0, where the plain rules give NaN.
    return lambda g, y, a, b: (
        b.equals(0).where(0, g * (b * a.apply(op, b - 1))),
        g * (a.equals(0) & (b >= 0)).where(0, y * a.apply("log")),
    )


def _extremum(g: Value, a_loses: Value, b_loses: Value, tie: Value) -> Partials:
    # A tie splits the gradient. Beside a NaN neither side loses, so both get all of it.
    share = tie.where(g * 0.5, g)
    return a_loses.where(0, share), b_loses.where(0, share)


def _either(g: Value, first: Value) -> Partials:
    return first.where(g, 0), first.where(0, g)


def _extremum_of_numbers(g: Value, a: Value, b: Value, a_loses: Value, b_loses: Value) -> Partials:
    """`fmax` and `fmin`, in which a NaN loses to a number."""
    if conventions.installed().fmax_feeds_nan:
        return _extremum(g, a_loses, b_loses, a.equals(b))
    tie = a.equals(b)
    first = b_loses | tie | b.is_nan()
    if conventions.installed().fmax_splits_ties:
        return tie.where(g * 0.5, first.where(g, 0)), tie.where(g * 0.5, first.where(0, g))
    return _either(g, first)


def _fmax_tangents(t: Value, y: Value, a: Value, b: Value) -> Partials:
    """Where a tie is not split, PyTorch's forward mode gives it to the other operand than its backward."""
    if conventions.installed().fmax_splits_ties:
        return _extremum_of_numbers(t, a, b, a < b, b < a)
    return _either(t, (a > b) | b.is_nan())


def _atan2(g: Value, y: Value, a: Value, b: Value) -> Partials:
    norm = a * a + b * b
    scale = norm.equals(0).where(0, 1 / norm)
    return g * b * scale, g * -a * scale


def _one_bound(g: Value, outside: Value, inside: Value, tie: Value) -> Partials:
    if conventions.installed().clamp_splits_ties:
        return _extremum(g, outside, inside, tie)
    return (inside | tie).where(g, 0), outside.where(g, 0)


def _clamp(g: Value, y: Value, x: Value, low: Value, high: Value) -> Partials:
    # `high` wins when the bounds cross.
    apart, crossed = low < high, high < low
    if not conventions.installed().clamp_splits_ties:
        inside, below, above = (x >= low) & (x <= high), (x < low) & apart, (x > high) | crossed
        return inside.where(g, 0), below.where(g, 0), above.where(g, 0)
    at_low, at_high, half = x.equals(low) & apart, x.equals(high) & apart, g * 0.5
    return (
        (at_low | at_high).where(half, ((x < low) | (x > high)).where(0, g)),
        at_low.where(half, ((x < low) & (low <= high)).where(g, 0)),
        at_high.where(half, (((x > high) & (low <= high)) | crossed).where(g, 0)),
    )


def _clamp_tangents(t: Value, y: Value, x: Value, low: Value, high: Value) -> Partials:
    """Below two equal bounds, PyTorch's forward mode follows the lower one and its backward neither."""
    of_x, of_low, of_high = _clamp(t, y, x, low, high)
    if not conventions.installed().clamp_splits_ties:
        of_low = ((x < low) & (low <= high)).where(t, 0)
    return of_x, of_low, of_high


def _normal_density(exp: str) -> Callable[..., Partials]:
    return lambda g, y, x: (g * ((-0.5 * x * x).apply(exp) * (1 / math.sqrt(2 * math.pi))),)


def _sigmoid_with_subnormals(x: Tensor) -> Tensor:
    # torch.sigmoid gives 0 once exp(-x) overflows, where bf16 still has subnormals.
    return torch.where(x < -80, x.clamp(max=0).exp(), x.sigmoid())


def _shared_among_ties(g: Value, y: Value, *pieces: Value) -> Partials:
    # Beside a NaN nothing equals the extremum, so the whole row gets NaN.
    hits = [x.equals(y).to(y.dtype) for x in pieces]
    share = g / functools.reduce(Value.__add__, hits).apply("sum")
    return tuple(share * hit for hit in hits)


def _shifted_log(g: Value, y: Value, x: Value, peak: Value) -> Partials:
    # As in PyTorch, the slope is a function of the result. But `exp(y - peak)` would lose digits.
    return g / x.apply("attach", x.apply("detach") * (y - y.apply("detach")).apply("exp")), None


def _peak(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    return x.detach().amax(dims, keepdim).nan_to_num(torch.nan)


def _centre(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> Tensor:
    x = x.detach()
    highest = x.amax(dims, keepdim)
    return torch.where(highest == x.amin(dims, keepdim), highest, x.mean(dims, keepdim))


def _checked_class(is_valid: Tensor, target: Tensor) -> Tensor:
    if not is_valid.all():
        raise IndexError(f"Target {target.expand_as(is_valid)[~is_valid][0].item()} is out of bounds.")
    return target


class _BackwardGate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(is_open: Tensor, x: Tensor) -> Tensor:
        return torch.where(is_open, x, x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, torch.where(ctx.saved_tensors[0], gradient, 0)

    @staticmethod
    def jvp(ctx: Any, _: None, tangent: Tensor) -> Any:
        return _BackwardGate.apply(*ctx.saved_tensors, tangent)


PRIMITIVES = {
    "lt": Primitive(torch.lt, "{0} < {1}"),
    "le": Primitive(torch.le, "{0} <= {1}"),
    "eq": Primitive(torch.eq, "{0} == {1}"),
    "ne": Primitive(torch.ne, "{0} != {1}"),
    "and": Primitive(torch.bitwise_and, "{0} & {1}"),
    "or": Primitive(torch.bitwise_or, "{0} | {1}"),
    "xor": Primitive(torch.bitwise_xor, "{0} ^ {1}"),
    "where": Primitive(torch.where, "tl.where({0}, {1}, {2})", lambda g, y, c, a, b: (None, *_either(g, c))),
    # Its second argument, whose gradient is dropped where the first is false.
    "gate": Primitive(lambda c, x: torch.where(c, x, x.detach()), "{1}", lambda g, y, c, x: (None, c.where(g, 0))),
    # Likewise, but it keeps its tangent.
    "backward_gate": Primitive(
        _BackwardGate.apply,
        "{1}",
        lambda g, y, c, x: (None, c.where(g, 0)),
        tangent=lambda t, y, c, x: (None, c.apply("backward_gate", t)),
    ),
    # Its argument, once every thread of the block has loaded its part of the tile.
    "after_loads": Primitive(lambda x: x, "after_loads({0})"),
    "detach": Primitive(lambda x: x.detach().view_as(x), "{0}"),
    "add": Primitive(torch.add, "{0} + {1}", lambda g, y, a, b: (g, g)),
    "sub": Primitive(torch.sub, "{0} - {1}", lambda g, y, a, b: (g, -g)),
    "mul": Primitive(torch.mul, "{0} * {1}", lambda g, y, a, b: (g * b, g * a)),
    "div": Primitive(torch.div, "divide({0}, {1})", _division("div")),
    "rough_div": Primitive(torch.div, "{0} / {1}", _division("rough_div")),
    "reciprocal": Primitive(torch.div, "divide({0}, {1})", lambda g, y, one, x: (None, -g * (y * y))),
    "trunc_divide": Primitive(functools.partial(torch.div, rounding_mode="trunc"), "trunc_divide({0}, {1})", _zeros),
    "floor_divide": Primitive(functools.partial(torch.div, rounding_mode="floor"), "floor_divide({0}, {1})", _zeros),
    "fmod": Primitive(torch.fmod, "fmod({0}, {1})", lambda g, y, a, b: (g, -g * a.apply("trunc_divide", b))),
    "remainder": Primitive(
        torch.remainder, "remainder({0}, {1})", lambda g, y, a, b: (g, -g * a.apply("floor_divide", b))
    ),
    "pow": Primitive(torch.pow, "power({0}, {1})", _power("pow")),
    "pow_number": Primitive(torch.pow, "power_of_number({0}, {1})", _power("pow_number")),
    "root": Primitive(
        torch.pow, "power_of_number({0}, {1})", lambda g, y, x, e: (g * e * y.apply("pow_number", 1 - 1 / e), None)
    ),
    "atan2": Primitive(torch.atan2, "libdevice.atan2({0}, {1})", _atan2),
    "heaviside": Primitive(
        lambda a, b: torch.where(a == 0, b.detach(), (a > 0).to(a.dtype)),
        "tl.where({0} == 0, {1}, ({0} > 0).to({0}.dtype))",
        _zeros,
    ),
    "maximum": Primitive(
        torch.maximum, "maximum({0}, {1})", lambda g, y, a, b: _extremum(g, a < b, b < a, a.equals(b))
    ),
    "minimum": Primitive(
        torch.minimum, "minimum({0}, {1})", lambda g, y, a, b: _extremum(g, a > b, b > a, a.equals(b))
    ),
    "fmax": Primitive(
        torch.fmax,
        "tl.where(({0} >= {1}) | ({1} != {1}), {0}, {1})",
        lambda g, y, a, b: _extremum_of_numbers(g, a, b, a < b, b < a),
        tangent=_fmax_tangents,
    ),
    "fmin": Primitive(
        torch.fmin,
        "tl.where(({0} <= {1}) | ({1} != {1}), {0}, {1})",
        lambda g, y, a, b: _extremum_of_numbers(g, a, b, a > b, b > a),
    ),
    "clamp": Primitive(torch.clamp, "minimum(maximum({0}, {1}), {2})", _clamp, tangent=_clamp_tangents),
    "clamp_min": Primitive(
        torch.clamp_min, "maximum({0}, {1})", lambda g, y, x, low: _one_bound(g, x < low, x > low, x.equals(low))
    ),
    "clamp_max": Primitive(
        torch.clamp_max, "minimum({0}, {1})", lambda g, y, x, high: _one_bound(g, x > high, x < high, x.equals(high))
    ),
    "fma": Primitive(
        lambda a, b, c: torch.addcmul(c, a, b), "tl.fma({0}, {1}, {2})", lambda g, y, a, b, c: (g * b, g * a, g)
    ),
    "lerp": Primitive(torch.lerp, "lerp({0}, {1}, {2})", lambda g, y, a, b, w: (g * (1 - w), g * w, g * (b - a))),
    "neg": Primitive(torch.neg, "negate({0})", lambda g, y, x: (-g,)),
    "abs": Primitive(torch.abs, "tl.abs({0})", lambda g, y, x: (g * x.apply("sign"),)),
    "sign": Primitive(torch.sign, "({0} > 0).to({0}.dtype) - ({0} < 0).to({0}.dtype)", _zeros),
    "sqrt": Primitive(torch.sqrt, "square_root({0})", lambda g, y, x: (g / (2 * y),)),
    "rsqrt": Primitive(torch.rsqrt, "libdevice.rsqrt({0})", lambda g, y, x: (-0.5 * g * (y * y * y),)),
    "exp": Primitive(torch.exp, "libdevice.exp({0})", lambda g, y, x: (g * y,)),
    "expm1": Primitive(torch.expm1, "libdevice.expm1({0})", lambda g, y, x: (g * (y + 1),)),
    "scaled_expm1": Primitive(
        lambda x, scale: x.expm1() * scale, "libdevice.expm1({0}) * {1}", lambda g, y, x, scale: (g * (y + scale), None)
    ),
    "shifted_log": Primitive(lambda x, peak: peak + x.log(), "{1} + libdevice.log({0})", _shifted_log),
    "log": Primitive(torch.log, "libdevice.log({0})", lambda g, y, x: (g / x,)),
    "log1p": Primitive(torch.log1p, "libdevice.log1p({0})", lambda g, y, x: (g / (x + 1),)),
    "sin": Primitive(torch.sin, "libdevice.sin({0})", lambda g, y, x: (g * x.apply("cos"),)),
    "cos": Primitive(torch.cos, "libdevice.cos({0})", lambda g, y, x: (g * -x.apply("sin"),)),
    "erf": Primitive(
        torch.erf, "libdevice.erf({0})", lambda g, y, x: (2 / math.sqrt(math.pi) * (-(x * x)).apply("exp") * g,)
    ),
    "normal_cdf": Primitive(
        lambda x: 0.5 * (1 + torch.erf(x * math.sqrt(0.5))), "normal_cdf({0})", _normal_density("exp")
    ),
    "sigmoid": Primitive(torch.sigmoid, "sigmoid({0})", lambda g, y, x: (g * (1 - y) * y,), True),
    "tanh": Primitive(torch.tanh, "libdevice.tanh({0})", lambda g, y, x: (g * (1 - y * y),), True),
    "relu": Primitive(torch.relu, "maximum({0}, tl.zeros_like({0}))", lambda g, y, x: ((y <= 0).where(0, g),), True),
}


def _logit_divisor(x: Value) -> Value:
    """At -0.0 its sign changed with the conventions for NaN."""
    return x * (1 - x) if conventions.installed().nan_fails_ranges else (x * (1 - x)).apply("abs")


def _libdevice(name: str, slope: Callable[[Value, Value], Value] | None, spelling: str = "") -> Primitive:
    """A function of one number. `slope` takes that and the result, and is None for steps."""
    derivative = (lambda g, y, x: (g * slope(x, y),)) if slope else _zeros
    return Primitive(getattr(torch, name), f"libdevice.{spelling or name}({{0}})", derivative)


def _binary_cross_entropy(x: Tensor, y: Tensor) -> Tensor:
    x, y = torch.broadcast_tensors(x, y)
    return torch.nn.functional.binary_cross_entropy(x, y, reduction="none")


PRIMITIVES |= {
    **{name: _libdevice(name, None) for name in ("floor", "ceil", "trunc")},
    "round": _libdevice("round", None, "nearbyint"),
    "exp2": _libdevice("exp2", lambda x, y: y * math.log(2)),
    "log2": _libdevice("log2", lambda x, y: 1 / (x * math.log(2))),
    "log10": _libdevice("log10", lambda x, y: 1 / (x * math.log(10))),
    "tan": _libdevice("tan", lambda x, y: 1 + y * y),
    "asin": _libdevice("asin", lambda x, y: (1 - x * x).apply("rsqrt")),
    "acos": _libdevice("acos", lambda x, y: -(1 - x * x).apply("rsqrt")),
    "atan": _libdevice("atan", lambda x, y: 1 / (1 + x * x)),
    "sinh": _libdevice("sinh", lambda x, y: x.apply("cosh")),
    "cosh": _libdevice("cosh", lambda x, y: x.apply("sinh")),
    "asinh": _libdevice("asinh", lambda x, y: (x * x + 1).apply("rsqrt")),
    "acosh": _libdevice("acosh", lambda x, y: (x * x - 1).apply("rsqrt")),
    "atanh": _libdevice("atanh", lambda x, y: 1 / (1 - x * x)),
    "erfc": _libdevice("erfc", lambda x, y: (-2 / math.sqrt(math.pi)) * (-(x * x)).apply("exp")),
    "logit": Primitive(
        torch.logit,
        "libdevice.log(divide({0}, 1 - {0}))",
        lambda g, y, x: (((x >= 0) & (x <= 1)).where(g / _logit_divisor(x), math.nan),),
    ),
    "hypot": Primitive(torch.hypot, "libdevice.hypot({0}, {1})", lambda g, y, a, b: (g * (a / y), g * (b / y))),
    "copysign": Primitive(
        torch.copysign,
        "libdevice.copysign({0}, {1})",
        lambda g, y, a, b: (g * a.equals(0).where(0, y / a.equals(0).where(1, a)), _zeros(g, y, b)[0]),
    ),
    "xlogy": Primitive(
        torch.xlogy,
        "tl.where(({0} == 0) & ({1} == {1}), tl.zeros_like({0}), {0} * libdevice.log({1}))",
        lambda g, y, a, b: ((a.equals(0) & (b <= 0)).where(0, g.apply("xlogy", b)), g * a / b),
    ),
    "logaddexp": Primitive(
        torch.logaddexp,
        "logaddexp({0}, {1})",
        lambda g, y, a, b: (g * (a - b).apply("sigmoid"), g * (b - a).apply("sigmoid")),
    ),
    # Its logarithms stop at -100, and its slope where the probability is within 1e-12 of 0 or 1.
    "binary_cross_entropy": Primitive(
        _binary_cross_entropy,
        "binary_cross_entropy({0}, {1})",
        lambda g, y, x, t: (g * (x - t) / (x * (1 - x)).apply("maximum", 1e-12), -g * x.apply("logit")),
    ),
    "lshift": Primitive(torch.bitwise_left_shift, "shift_left({0}, {1})"),
    "rshift": Primitive(torch.bitwise_right_shift, "shift_right({0}, {1})"),
    # Of a seed and an index.
    "random16": Primitive(functools.partial(random_bits, 16), "random_bits({0}, {1}, 16)"),
    "random32": Primitive(functools.partial(random_bits, 32), "random_bits({0}, {1}, 32)"),
}

# What reductions need. Their `eager` also takes the dimensions and `keepdim`.
PRIMITIVES |= {
    "sum": Primitive(torch.sum, "", lambda g, y, *pieces: (g,) * len(pieces)),
    "amax": Primitive(torch.amax, "", _shared_among_ties),
    "amin": Primitive(torch.amin, "", _shared_among_ties),
    "peak": Primitive(_peak, ""),
    "centre": Primitive(_centre, ""),
    # Its first argument, with the gradient of the second.
    "attach": Primitive(lambda a, b: a.detach() - (b.detach() - b).nan_to_num(0), "", lambda g, y, a, b: (None, g)),
    # A term of a variance. The gaps add up to 0, so the mean gets no gradient, and a backward takes one pass less.
    "squared_gap": Primitive(lambda square, x, gap: square, "", lambda g, y, _, x, gap: (None, (g + g) * gap, None)),
    # Each takes the logits and its own value, to declare that its derivative needs only the latter.
    "softmax": Primitive(torch.softmax, "", lambda g, y, x, _: (y * (g - (g * y).apply("sum")), None), True),
    "log_softmax": Primitive(
        torch.log_softmax,
        "",
        lambda g, y, x, _: (g - y.apply("exp") * g.apply("sum"), None),
        True,
        lambda t, y, x, _: (t - (t * y.apply("exp")).apply("sum"), None),
    ),
    # Its second argument. Where the first is false, only torch operations can raise.
    "checked_class": Primitive(_checked_class, "{1}"),
}


def _check(message: str) -> Primitive:
    def eager(x: Tensor, is_valid: Tensor) -> Tensor:
        if not is_valid.all():
            raise RuntimeError(message)
        return x

    return Primitive(eager, f"checked({{0}}, {{1}}, mask, {message!r})", lambda g, y, x, is_valid: (g, None))


# Each is its first argument, and fails where the second is false. A kernel fails by a device-side assertion.
CHECKS = {
    "checked_input": _check("binary_cross_entropy: all elements of input should be between 0 and 1"),
    "checked_target": _check("binary_cross_entropy: all elements of target should be between 0 and 1"),
    "checked_index": _check("index out of bounds"),
    "checked_chance": _check("bernoulli: all probabilities should be between 0 and 1"),
}
PRIMITIVES |= CHECKS

# A result that is rounded to a half can use cheaper instructions and stay within 1 ULP.
PRIMITIVES |= {
    "half_div": PRIMITIVES["div"]._replace(derivative=_division("rough_div")),
    "half_exp": PRIMITIVES["exp"]._replace(triton="rough_exp({0}, {ptx})"),
    "half_normal_cdf": PRIMITIVES["normal_cdf"]._replace(
        triton="rough_normal_cdf({0}, {ptx})", derivative=_normal_density("half_exp")
    ),
    "fp16_sigmoid": PRIMITIVES["sigmoid"]._replace(triton="rough_sigmoid({0}, {ptx})"),
    "bf16_sigmoid": PRIMITIVES["sigmoid"]._replace(triton="rough_sigmoid({0}, {ptx})", eager=_sigmoid_with_subnormals),
    "fp16_tanh": PRIMITIVES["tanh"]._replace(triton="rough_tanh({0}, {ptx})"),
    "bf16_tanh": PRIMITIVES["tanh"]._replace(triton="hardware_tanh({0}, {ptx})"),
}
_EITHER_HALF = {name: f"half_{name}" for name in ("div", "exp", "normal_cdf")}
HALF_VARIANTS = {
    torch.float16: {**_EITHER_HALF, "sigmoid": "fp16_sigmoid", "tanh": "fp16_tanh"},
    torch.bfloat16: {**_EITHER_HALF, "sigmoid": "bf16_sigmoid", "tanh": "bf16_tanh"},
}
