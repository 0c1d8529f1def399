"""The arguments of PyTorch's elementwise functions and casts, turned into the operations of a formula."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...formula import conventions
from ...formula.dtypes import number_dtype
from ...formula.operations import OPERATIONS
from ..errors import Unknown
from ..graph import BakedScalar, Traced
from .elementwise import cast, clone, emit, fill, filled, like, masked_fill, refilled


def _check_device(input: Traced, device: Any) -> None:
    if device is not None and str(device) not in (str(input.meta.device), input.meta.device.type):
        raise Unknown(f"a move to {device!r}")


def _is_cpu_scalar(input: Traced) -> bool:
    return input.meta.device.type == "cpu" and not input.meta.shape


def to(
    input: Traced, *args: Any, non_blocking: bool = False, copy: bool = False, memory_format: Any = None, **kwargs: Any
) -> Traced:
    flags = [x for x in args if type(x) is bool]  # `non_blocking` and `copy`, given by position
    copy = copy or flags[1:] == [True]
    for wanted in (*args[: len(args) - len(flags)], *kwargs.values()):
        if isinstance(wanted, (torch.dtype, type)):
            input = cast(input, _PYTHON_TYPES.get(wanted, wanted))  # type: ignore[arg-type]
        elif isinstance(wanted, torch.device) and wanted.index is not None and _is_cpu_scalar(input):
            input = Traced(input.graph, input.meta._replace(device=wanted), input.value)  # it is passed by value
        else:
            _check_device(input, wanted)
    if copy or (memory_format and like(input, None, memory_format) != like(input, None)):
        return clone(input, memory_format=memory_format)
    return input


def _full_like(
    input: Traced, fill_value: Any, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **others: Any
) -> Traced:
    if any(x not in (False, torch.strided) for x in others.values()):
        raise Unknown("a new tensor that requires grad, or is pinned or sparse")
    _check_device(input, device)
    return filled(input, fill_value, like(input, _PYTHON_TYPES.get(dtype, dtype), memory_format))


def _scaled(name: str, input: Any, other: Any, *, alpha: Any = None) -> Traced:
    return emit(name, input, other) if alpha is None else emit(f"{name}_scaled", input, other, alpha)


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Traced:
    return emit(f"{rounding_mode}_divide" if rounding_mode else "div", input, other)


def _clamp(input: Traced, min: Any = None, max: Any = None) -> Traced:
    if min is None or max is None:
        return emit("clamp_max", input, max) if min is None else emit("clamp_min", input, min)
    return emit("clamp", input, min, max)


def _floats(input: Traced) -> bool:
    return input.meta.dtype.is_floating_point


def _round(input: Traced, *, decimals: int | None = None) -> Traced:
    if decimals is None:
        return emit("round", input)
    return emit("round_to", input, BakedScalar(math.copysign(10.0 ** abs(decimals), decimals), torch.float64))


def _hardtanh(input: Traced, min_val: Any = -1.0, max_val: Any = 1.0) -> Traced:
    if isinstance(min_val, (int, float)) and isinstance(max_val, (int, float)) and min_val > max_val:
        raise ValueError("min_val cannot be greater than max_val")
    if input.meta.dtype == torch.uint8 and isinstance(min_val, (int, float)) and min_val <= -1:
        if not conventions.installed().clamp_drops_slack_bounds:
            raise RuntimeError("cannot do hardtanh on an unsigned type with negative limits")
        min_val = 0
    bounds = [BakedScalar(x, number_dtype(x)) if isinstance(x, (int, float)) else x for x in (min_val, max_val)]
    return emit("hardtanh", input, *bounds)


def _threshold(input: Traced, threshold: Any, value: Any) -> Traced:
    return emit("threshold" if input.meta.device.type == "cpu" else "gpu_threshold", input, threshold, value)


def _log_sigmoid(input: Traced) -> Traced:
    result = emit("log_sigmoid", input)
    return clone(result, memory_format=torch.contiguous_format) if input.meta.device.type == "cpu" else result


def _nan_to_num(input: Traced, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Traced:
    if not _floats(input):
        return clone(input)
    defaults = zip(
        (nan, posinf, neginf), (0.0, torch.finfo(input.meta.dtype).max, torch.finfo(input.meta.dtype).min), strict=True
    )
    return emit("nan_to_num", input, *(default if x is None else x for x, default in defaults))


def _positive(input: Traced) -> Traced:
    if input.meta.dtype == torch.bool:
        raise NotImplementedError("The `+` operator, on a bool tensor is not supported.")
    return input


def _invert(input: Traced) -> Traced:
    return emit("xor", input, True if input.meta.dtype == torch.bool else -1)


def _direct(name: str, /, *args: Any, **kwargs: Any) -> Traced:
    """An operation that has PyTorch's name takes its operands in PyTorch's order."""
    if not kwargs and name != "where":
        return emit(name, *args)
    keywords = ("condition", "input", "self", "other", "exponent", "values", "end", "weight", "min", "max")
    if unknown := kwargs.keys() - keywords:
        raise Unknown(f"`{name}` with the argument `{unknown.pop()}`")
    if name == "where" and len(args) + len(kwargs) == 1:
        raise Unknown("`where` of a condition alone")
    return emit(name, *args, *(kwargs[keyword] for keyword in keywords if keyword in kwargs))


def _logical(name: str) -> Callable[..., Traced]:
    return lambda input, other: emit(name, emit("ne", input, 0), emit("ne", other, 0))


CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
CASTS |= {"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16}
CASTS |= {"int": torch.int32, "long": torch.int64}

_PYTHON_TYPES: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}

# By the name of a torch function, method or operator, without its underscores.
OF_VALUES: dict[str, Callable[..., Any]] = {
    **{name: partial(_direct, name) for name in OPERATIONS},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    **{f"bitwise_{name}": partial(_direct, name) for name in ("and", "or", "xor")},
    "add": partial(_scaled, "add"),
    "sub": partial(_scaled, "sub"),
    "rsub": lambda input, other, *, alpha=None: _scaled("sub", other, input, alpha=alpha),
    "div": _div,
    "square": lambda input: emit("pow", input, 2),
    "invert": _invert,
    "logical_not": lambda input: emit("eq", input, 0),
    "isnan": lambda input: emit("ne", input, input),
    "gelu": lambda input, approximate="none": emit({"none": "gelu", "tanh": "tanh_gelu"}[approximate], input),
    "softplus": lambda input, beta=1.0, threshold=20.0: emit("softplus", input, beta, threshold),
    "leaky_relu": lambda input, negative_slope=0.01: emit("leaky_relu", input, negative_slope),
    "elu": lambda input, alpha=1.0, scale=1.0, input_scale=1.0: emit("elu", input, alpha, scale, input_scale),
    "selu": lambda input: emit("elu", input, 1.6732632423543772, 1.0507009873554805, 1.0),
    "celu": lambda input, alpha=1.0: emit("celu", input, alpha),
    "hardtanh": _hardtanh,
    "softsign": lambda input: emit("div", input, emit("add", emit("abs", input), 1)),
    "log_sigmoid": _log_sigmoid,
    "relu6": lambda input: emit("hardtanh", input, 0, 6),
    "hardshrink": lambda input, lambd=0.5: emit("hardshrink", input, lambd),
    "softshrink": lambda input, lambd=0.5: emit("softshrink", input, lambd),
    "threshold": _threshold,
    "round": _round,
    "logit": lambda input, eps=None: emit("logit", input) if eps is None else emit("bounded_logit", input, eps),
    "addcmul": lambda input, tensor1, tensor2, *, value=1: emit("addcmul", input, tensor1, tensor2, value),
    "addcdiv": lambda input, tensor1, tensor2, *, value=1: emit("addcdiv", input, tensor1, tensor2, value),
    "nan_to_num": _nan_to_num,
    "isinf": lambda input: emit("eq", emit("abs", input), math.inf) if _floats(input) else emit("ne", input, input),
    "isfinite": lambda input: emit("lt", emit("abs", input), math.inf) if _floats(input) else emit("eq", input, input),
    "masked_fill": masked_fill,
    "fill": fill,
    "refilled": refilled,
    "zero": lambda input: fill(input, 0),
    "clamp": _clamp,
    "where": partial(_direct, "where"),
    "where_method": lambda input, condition, other: emit("where", condition, input, other),
    "positive": _positive,
    "zeros_like": partial(_full_like, fill_value=0),
    "empty_like": partial(_full_like, fill_value=0),
    "ones_like": partial(_full_like, fill_value=1),
    "full_like": _full_like,
}
_ALIASES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "atan2": "arctan2",
    "neg": "negative",
    "abs": "absolute",
    "sign": "sgn",
    "sigmoid": "special_expit",
    "erf": "special_erf",
    "expm1": "special_expm1",
    "log1p": "special_log1p",
    "clamp": "clip",
    **{name: f"arc{name[1:]}" for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    **{name: f"special_{name}" for name in ("exp2", "erfc", "logit", "xlogy", "round")},
    "trunc": "fix",
    "lshift": "bitwise_left_shift",
    "rshift": "bitwise_right_shift",
    "invert": "bitwise_not",
    "positive": "pos",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
}
OF_VALUES |= {alias: OF_VALUES[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}
