"""A tensor that turns the torch functions called on it into steps of a formula."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import numbers
from .dtypes import SUPPORTED, Kind, can_cast, kind_of, promote
from .operations import OPERATIONS, Term, operate, result_dtype, select
from .tracing import Trace, refuse


class Symbol(Tensor):
    record: Trace
    term: Term
    read_only: bool

    @staticmethod
    def of(trace: Trace, term: Term, read_only: bool = False) -> "Symbol":
        symbol: Any = torch.empty(0, device="meta").as_subclass(Symbol)
        symbol.record, symbol.term, symbol.read_only = trace, term, read_only
        return symbol  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self.term.dtype} tensor>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _REFUSALS:
            refuse(_REFUSALS[name])
        base = "where_method" if func is Tensor.where else name.strip("_")
        in_place = name.endswith("_") and not name.startswith("_")
        if name.startswith("__i") and base[1:] in SPELLINGS:
            base, in_place = base[1:], True
        if name.startswith("__r"):
            base, args = "reflected_div" if base in ("rdiv", "rtruediv") else base[1:], args[::-1]
        if base not in SPELLINGS or not (getattr(func, "__module__", None) or "torch").startswith("torch"):
            refuse(f"`{name}`, which is not among its elementwise operations")
        kwargs = {keyword: value for keyword, value in kwargs.items() if value is not None}
        in_place = kwargs.pop("inplace", False) or in_place
        try:
            result = SPELLINGS[base](*args, **kwargs)
        except (TypeError, KeyError):
            refuse(f"`{name}` with these arguments")
        return overwrite(args[0], result) if in_place else result


def emit(name: str, *operands: Any) -> Symbol:
    """Apply an entry of `OPERATIONS`, or "where", to symbols and numbers."""
    trace = next((operand.record for operand in operands if isinstance(operand, Symbol)), None)
    if trace is None:
        refuse(_CAPTURED)
    trace.count_operation()
    if not torch.is_grad_enabled():
        refuse("a `no_grad` block or a custom `autograd.Function`: use `detach`")
    operands = tuple(_operand(trace, operand) for operand in operands)
    kinds = [_kind(operand) for operand in operands]
    autocast = trace.device.type == "cuda" and torch.is_autocast_enabled("cuda")
    own_rules: tuple[numbers.Rule, ...]
    if name == "where":
        dtype, own_rules = promote(kinds[1:]), (numbers.branch,) * 2
    else:
        dtype, own_rules = result_dtype(name, kinds, autocast), OPERATIONS[name].number_rules
    rules = dict(enumerate(own_rules, 1))
    terms = [
        _term(trace, operand, rules.get(place, numbers.operand), dtype, constant=name == "pow" and place == 1)
        for place, operand in enumerate(operands)
    ]
    return Symbol.of(trace, select(*terms) if name == "where" else operate(name, *terms, autocast=autocast))


def overwrite(target: Any, result: Symbol) -> Symbol:
    """An in-place operation on an intermediate value, which every name for it then sees."""
    if not isinstance(target, Symbol) or target.read_only:
        refuse("an in-place operation on an argument, or on a detached tensor")
    if not can_cast(result.term.dtype, target.term.dtype):
        raise RuntimeError(
            f"result type {result.term.dtype} can't be cast to the desired output type {target.term.dtype}"
        )
    target.record.writes.append((target.term.value, result.term.value))
    target.term = result.term if result.term.dtype == target.term.dtype else _converted(result.term, target.term.dtype)
    return target


_CAPTURED = "a tensor that is not one of the function's arguments: pass the captured tensor as an argument"
_REFUSALS = {
    "__bool__": "`if` on a tensor (`__bool__`): use `torch.where`",
    "__getitem__": "indexing (`__getitem__`)",
    "__setitem__": "indexing (`__setitem__`)",
    "__float__": "a tensor's conversion to a Python number (`__float__`)",
    "__int__": "a tensor's conversion to a Python number (`__int__`)",
    "__set__": "setting a tensor's attribute",
}


def _operand(trace: Trace, operand: Any) -> Any:
    """A symbol of this trace, or a number."""
    if isinstance(operand, Symbol) and operand.record is trace:
        return operand
    if isinstance(operand, Tensor):
        refuse(_CAPTURED)
    operand = operand.item() if isinstance(operand, np.generic) else operand
    if not isinstance(operand, (int, float)):
        refuse(f"an operand of type {operand.__class__.__name__}")
    return operand


def _kind(operand: Any) -> Kind:
    return operand.term.kind if isinstance(operand, Symbol) else kind_of(operand)


def _term(trace: Trace, operand: Any, rule: numbers.Rule, dtype: torch.dtype, constant: bool = False) -> Term:
    return operand.term if isinstance(operand, Symbol) else trace.term(operand, rule, dtype, constant)


def _converted(term: Term, dtype: torch.dtype) -> Term:
    return term._replace(value=term.rounded).to(dtype)


def _cast(input: Symbol, dtype: torch.dtype) -> Symbol:
    """An explicit cast starts from the value that PyTorch would hold, so a computed half is rounded first."""
    if dtype not in SUPPORTED:
        refuse(f"a cast to {dtype}")
    if dtype != input.term.dtype:
        return Symbol.of(input.record, _converted(input.term, dtype))
    input.term = _converted(input.term, dtype)  # PyTorch returns the tensor itself
    return input


def _to(input: Symbol, *args: Any, non_blocking: bool = False, copy: bool = False, **kwargs: Any) -> Symbol:
    for wanted in (*args, *kwargs.values()):
        if isinstance(wanted, (Tensor, torch.dtype, type)):
            dtype = wanted.dtype if isinstance(wanted, Tensor) else torch.empty(0, dtype=wanted, device="meta").dtype  # type: ignore[arg-type]
            input = _cast(input, dtype)
        elif str(wanted) not in (str(input.record.device), input.record.device.type):
            refuse(f"`to({wanted!r})`")
    return Symbol.of(input.record, input.term) if copy else input


def _detach(input: Symbol) -> Symbol:
    # A detached tensor shares its source's memory, so neither may be written afterwards.
    input.read_only = True
    return Symbol.of(input.record, input.term._replace(value=input.term.value.apply("detach")), read_only=True)


def _filled(input: Symbol, fill_value: Any, *, dtype: torch.dtype | None = None, device: Any = None) -> Symbol:
    _to(input, device or input.record.device)
    dtype = dtype or input.term.dtype
    filled = _term(input.record, _operand(input.record, fill_value), numbers.stored, dtype).to(dtype)
    # Selecting by the input keeps it among what the result's shape depends on.
    value = emit("ne", input, input).term.value.where(filled.value, filled.value)
    return Symbol.of(input.record, Term(value, filled.dtype, input.term.priority))


def _scaled(name: str, input: Any, other: Any, *, alpha: Any = 1) -> Symbol:
    return (
        emit(name, input, other) if type(alpha) is int and alpha == 1 else emit(f"{name}_scaled", input, other, alpha)
    )


def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Symbol:
    return emit(f"{rounding_mode}_divide" if rounding_mode else "div", input, other)


def _clamp(input: Symbol, min: Any = None, max: Any = None) -> Symbol:
    if min is None or max is None:
        return emit("clamp_max", input, max) if min is None else emit("clamp_min", input, min)
    return emit("clamp", input, min, max)


def _extremum(name: str, input: Symbol, other: Any = None) -> Symbol:
    if not isinstance(other, Tensor):
        refuse(f"the reduction `{name}`")
    return emit(f"{name}imum", input, other)


def _invert(input: Symbol) -> Symbol:
    return emit("xor", input, True if input.term.dtype == torch.bool else -1)


def _direct(name: str, /, *args: Any, **kwargs: Any) -> Symbol:
    """An operation that has PyTorch's name takes its operands in PyTorch's order."""
    keywords = ("condition", "input", "self", "other", "exponent", "values", "end", "weight", "min", "max")
    if unknown := kwargs.keys() - keywords:
        refuse(f"`{name}` with the argument `{unknown.pop()}`")
    return emit(name, *args, *(kwargs[keyword] for keyword in keywords if keyword in kwargs))


def _logical(name: str) -> Callable[..., Symbol]:
    return lambda input, other: emit(name, emit("ne", input, 0), emit("ne", other, 0))


_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}
_CASTS |= {"bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16}
_CASTS |= {"int": torch.int32, "long": torch.int64}

# By the name of a torch function, method or operator, without its underscores.
SPELLINGS: dict[str, Callable[..., Any]] = {
    **{name: partial(_direct, name) for name in OPERATIONS},
    **{name: partial(_cast, dtype=dtype) for name, dtype in _CASTS.items()},
    **{f"logical_{name}": _logical(name) for name in ("and", "or", "xor")},
    **{f"bitwise_{name}": partial(_direct, name) for name in ("and", "or", "xor")},
    "add": partial(_scaled, "add"),
    "sub": partial(_scaled, "sub"),
    "rsub": lambda input, other, *, alpha=1: _scaled("sub", other, input, alpha=alpha),
    "div": _div,
    "gt": lambda input, other: emit("lt", other, input),
    "ge": lambda input, other: emit("le", other, input),
    "max": partial(_extremum, "max"),
    "min": partial(_extremum, "min"),
    "square": lambda input: emit("pow", input, 2),
    "invert": _invert,
    "logical_not": lambda input: emit("eq", input, 0),
    "isnan": lambda input: emit("ne", input, input),
    "gelu": lambda input, approximate="none": emit({"none": "gelu", "tanh": "tanh_gelu"}[approximate], input),
    "softplus": lambda input, beta=1.0, threshold=20.0: emit("softplus", input, beta, threshold),
    "clamp": _clamp,
    "where": partial(_direct, "where"),
    "where_method": lambda input, condition, other: emit("where", condition, input, other),
    "detach": _detach,
    "clone": lambda input: Symbol.of(input.record, input.term),
    "positive": lambda input: input,
    "zeros_like": partial(_filled, fill_value=0),
    "ones_like": partial(_filled, fill_value=1),
    "full_like": _filled,
    "to": _to,
    "type": lambda input, dtype: _to(input, dtype),
    "dtype": lambda input: input.term.dtype,
    "device": lambda input: input.record.device,
    "is_floating_point": lambda input: input.term.dtype.is_floating_point,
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
    "invert": "bitwise_not",
    "positive": "pos contiguous",
    "to": "type_as",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
}
SPELLINGS |= {alias: SPELLINGS[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}
