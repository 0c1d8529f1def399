"""The torch functions, methods and operators that a recording knows, by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ... import torch_internals as internals
from ...formula import conventions
from ...formula.dtypes import number_dtype
from ...formula.operations import OPERATIONS
from ..errors import Unknown
from ..graph import BakedScalar, Traced
from . import distances, joins, layers, losses, norms, products, random, rearranging, reductions, views
from .elementwise import cast, clone, copy_into, emit, fill, filled, like, masked_fill, overwrite, refilled
from .fallback import ours_or_torchs


class Spelling(NamedTuple):
    add: Callable[..., Any]  # takes the function's own arguments, with `Traced` tensors
    passes_numbers: bool  # they are values; otherwise sizes or dimensions, which are part of the recording
    constants: tuple[int, ...] = ()  # the values that are not passed, since they have a cheaper form
    in_place: bool = False
    is_view: bool = False

    def writes(self, keywords: Sequence[tuple[str, Any]]) -> bool:
        """Whether a call with these patterns of keywords writes to its first argument."""
        return self.in_place or ("inplace", (bool, True)) in keywords


# PyTorch's functions are added as they are met.
KNOWN: dict[Callable[..., Any], Spelling] = {
    random.random_integers: Spelling(random.add_random_integers, True),
    random.checked: Spelling(random.add_checked, True),
    random.scaled_where: Spelling(partial(emit, "scaled_where"), True),
}
# Another library's `relu` is not PyTorch's.
_TORCHS_OWN = {
    id(value): value
    for owner in (torch, functional, torch.special, torch.linalg, *Tensor.__mro__)
    for value in list(vars(owner).values())
}


def name_of(func: Any) -> str:
    """For a property's getter or setter, that of the property."""
    name = getattr(func, "__name__", None) or repr(func)
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[no-any-return]


def is_torchs_own(func: Any) -> bool:
    """Whether it is in `torch`, `torch.nn.functional`, `torch.special` or `torch.linalg`, or a tensor's method."""
    return id(func) in _TORCHS_OWN


def spelling_of(func: Any) -> Spelling | None:
    """`torch.add`, `Tensor.add_`, `Tensor.__iadd__` and `Tensor.__radd__` are all spellings of "add"."""
    name, is_getter = name_of(func), getattr(func, "__name__", "") == "__get__"
    if not is_torchs_own(func.__self__ if is_getter else func) and not internals.is_aten_operator(func):
        return None
    base = "where_method" if func is Tensor.where else "refilled" if name == "fill" else name.strip("_")
    in_place, reflected = name.endswith("_") and not name.startswith("_"), name.startswith("__r") and base != "rshift"
    if name.startswith("__i") and base[1:] in _OF_VALUES:
        base, in_place = base[1:], True
    if reflected:
        base, reflected = ("reflected_div", False) if base in ("rdiv", "rtruediv") else (base[1:], True)
    if name == "__rmatmul__":
        return None
    if name == "copy_":
        return KNOWN.setdefault(func, Spelling(copy_into, True, in_place=True))
    if base in _OF_VALUES:
        add = partial(_of_values, _OF_VALUES[base], reflected, in_place)
        return KNOWN.setdefault(
            func,
            Spelling(
                add, base not in ("round", "special_round", "hardtanh"), (2, 3) if base == "pow" else (), in_place
            ),
        )
    if name in _LAYERS:
        return KNOWN.setdefault(func, Spelling(partial(ours_or_torchs, *_LAYERS[name], func), False))
    if in_place or name in ("__bool__", "__int__", "__float__") or not (base in _OF_SHAPES or base in views.VIEWS):
        return None
    return KNOWN.setdefault(
        func, Spelling(_OF_SHAPES.get(base) or partial(views.view, func), False, is_view=base in views.VIEWS)
    )


def _of_values(
    add: Callable[..., Traced], reflected: bool, in_place: bool, *args: Any, inplace: bool = False, **kwargs: Any
) -> Traced:
    kwargs = kwargs and {key: x for key, x in kwargs.items() if x is not None}
    result = add(*(args[::-1] if reflected else args), **kwargs)
    return overwrite(args[0], result) if in_place or inplace else result


def _check_device(input: Traced, device: Any) -> None:
    if device is not None and str(device) not in (str(input.meta.device), input.meta.device.type):
        raise Unknown(f"a move to {device!r}")


def _is_cpu_scalar(input: Traced) -> bool:
    return input.meta.device.type == "cpu" and not input.meta.shape


def _to(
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


_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
_CASTS |= {"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16}
_CASTS |= {"int": torch.int32, "long": torch.int64}

_PYTHON_TYPES: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float64}

# By the name of a torch function, method or operator, without its underscores.
_OF_SHAPES: dict[str, Callable[..., Any]] = {
    **{name: partial(_to, dtype=dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("cat", "concat", "concatenate"), joins.cat),
    "stack": joins.stack,
    "linear": products.linear,
    "matmul": products.matmul,
    "mm": products.mm,
    "gather": reductions.gather,
    "repeat_interleave": views.repeat_interleave,
    "detach": views.detach,
    "data": views.data,
    "clone": clone,
    "to": _to,
    "type": lambda input, dtype: _to(input, dtype),
}
_OF_VALUES: dict[str, Callable[..., Any]] = {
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
# Each with the ATen operator whose autocast it follows.
_LAYERS: dict[str, tuple[Callable[..., Any], str]] = {
    "sum": (reductions.total, "sum"),
    "mean": (reductions.mean, "mean"),
    **{name: (partial(reductions.extremum, name), name) for name in ("amax", "amin")},
    **{name: (partial(reductions.max_or_min, name), name) for name in ("max", "min")},
    **{f"arg{name}": (partial(reductions.position, f"a{name}"), f"arg{name}") for name in ("max", "min")},
    "any": (partial(reductions.any_or_all, "amax"), "any"),
    "all": (partial(reductions.any_or_all, "amin"), "all"),
    **{name: (partial(reductions.spread, name), name) for name in ("var", "std", "var_mean", "std_mean")},
    **dict.fromkeys(("logsumexp", "special_logsumexp"), (reductions.logsumexp, "logsumexp")),
    "norm": (reductions.norm, "linalg_vector_norm"),
    "linalg_norm": (reductions.linalg_norm, "linalg_vector_norm"),
    "linalg_vector_norm": (reductions.vector_norm, "linalg_vector_norm"),
    "normalize": (reductions.normalize, "linalg_vector_norm"),
    **{
        prefix + name: (partial(reductions.softmax, name), f"{name}.int")
        for name in ("softmax", "log_softmax")
        for prefix in ("", "special_")
    },
    **{name: (getattr(norms, name), name) for name in ("rms_norm", "layer_norm", "group_norm")},
    **{name: (getattr(losses, name), "nll_loss") for name in ("nll_loss", "cross_entropy")},
    **{name: (getattr(rearranging, name), name) for name in ("repeat", "tile")},
    **{name: (partial(rearranging.triangle, keeps), name) for name, keeps in (("tril", "le"), ("triu", "ge"))},
    "softmin": (partial(layers.softmin, partial(reductions.softmax, "softmax")), "softmax.int"),
    **{name: (getattr(layers, name), name) for name in ("glu", "prelu", "batch_norm", "pad", "constant_pad_nd")},
    **{
        name: (getattr(distances, name), name)
        for name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div")
    },
    **{name: (getattr(distances, name), name) for name in ("binary_cross_entropy", "binary_cross_entropy_with_logits")},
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
_OF_VALUES |= {alias: _OF_VALUES[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}


_REREADING = {"exp", "exp2", "expm1", "sqrt", "rsqrt", "reciprocal", "tan", "tanh", "sigmoid", "expit", "hypot"}
_REREADING |= {"copysign", "softmax", "log_softmax", "softmin", "logsumexp", "std", "std_mean", "norm", "vector_norm"}


def rereads_its_result(name: str, args: Sequence[Any], is_in_place: bool) -> bool:
    """Whether PyTorch's backward of this call computes with the saved result, in a way that has a gradient."""
    base = name.strip("_").removeprefix("special_").removeprefix("linalg_")
    if base in ("pow", "ipow", "rpow"):  # for the exponent's gradient
        return base == "rpow" or not args[1:] or isinstance(args[1], Traced)
    return base in _REREADING or (is_in_place and base in ("elu", "selu", "celu"))


def _to_like(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    other = args[0] if args else kwargs.pop("other", kwargs.pop("tensor", None))
    if isinstance(other, Tensor):
        args = (other.device, other.dtype, *args[1:])
    return Tensor.to, (input, *args), kwargs


def _shaped_like(func: Any) -> Callable[..., tuple[Any, ...]]:
    return lambda input, other: (func, (input, other.shape), {})


def _made_like(func: Any) -> Callable[..., tuple[Any, ...]]:
    return lambda like, *args, **kwargs: (func, (torch.empty(0, dtype=like.dtype, device=like.device), *args), kwargs)


# Each gives the same call as a function, arguments and keywords, without the tensor whose values do not matter.
READS_ONLY_METADATA: dict[Any, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys((Tensor.to, Tensor.type_as), _to_like),
    **{getattr(Tensor, f"{name}_as"): _shaped_like(getattr(Tensor, name)) for name in ("view", "reshape", "expand")},
    **{
        func: _made_like(func)
        for func in (Tensor.new_tensor, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty)
    },
}
