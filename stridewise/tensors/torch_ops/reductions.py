"""PyTorch's reductions and softmax on the tensors of a graph. Each takes the arguments of its namesake."""

import math
from typing import Any

import torch

from ...formula import reductions
from ...formula.activations import primitive
from ...formula.dtypes import HALVES, SUPPORTED, compute_dtype, floating
from ...formula.graph import Value
from ..errors import Unknown
from ..graph import Traced
from .elementwise import cast, emit, like
from .fallback import require
from .rows import Rows

_NOT_ONE_OF_EACH = "a `gather` that does not take one element from each row"


def rows_along(input: Traced, dim: Any) -> Rows:
    """No dimensions mean all."""
    rank = len(input.meta.shape)
    dims = list(dim) if isinstance(dim, (tuple, list)) else [] if dim is None else [dim]
    require(rank <= 64 and all(type(dim) is int and -max(rank, 1) <= dim < max(rank, 1) for dim in dims))
    require(len({dim % max(rank, 1) for dim in dims}) == len(dims))
    return Rows(input.graph, input.meta.shape, input.meta.device, dims or range(rank))


def exp_for(dtype: torch.dtype) -> str:
    return "half_exp" if dtype in HALVES else "exp"


def _in_dtype(input: Traced, dtype: torch.dtype | None, must_float: bool = False) -> tuple[Value, torch.dtype]:
    """Its value in the type that it is accumulated in, and the dtype of the result."""
    require(dtype in (None, *SUPPORTED))
    if dtype is not None and dtype != input.meta.dtype:
        input = cast(input, dtype)
    dtype = input.meta.dtype
    require(dtype.is_floating_point or not must_float)
    return input.value.to(compute_dtype(dtype) if dtype.is_floating_point else torch.int64), dtype


def total(input: Traced, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Traced:
    rows = rows_along(input, dim)
    x, dtype = _in_dtype(input, dtype or (None if input.meta.dtype.is_floating_point else torch.int64))
    return rows.reduced(rows.reduce("sum", x), dtype, keepdim)


def mean(input: Traced, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Traced:
    rows, (x, dtype) = rows_along(input, dim), _in_dtype(input, dtype, must_float=True)
    return rows.reduced(rows.mean(x), dtype, keepdim)


def extremum(op: str, input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    rows, (x, dtype) = rows_along(input, dim), _in_dtype(input, None)
    return rows.reduced(rows.reduce(op, x), dtype, keepdim)


def _winners(op: str, rows: Rows, x: Value) -> tuple[Value, Value, Value]:
    """The extremum without a gradient, which elements hold it, and the position of the first."""
    best = rows.reduce(op, x.apply("detach"))
    wins = x.equals(best) | x.is_nan()
    return (
        best,
        wins,
        rows.reduce("amin", wins.where(index := rows.index(), rows.graph.number(rows.length, index.dtype))),
    )


def max_or_min(name: str, input: Traced, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """Over all elements, ties share the gradient. Along a dimension, the first of them takes it."""
    if isinstance(dim, Traced) or other is not None:
        return emit(f"{name}imum", input, other or dim)
    rows, (x, dtype) = rows_along(input, dim), _in_dtype(input, None)
    best, wins, first = _winners(f"a{name}", rows, x)
    if dtype.is_floating_point:
        shares = wins if dim is None else rows.index().equals(first)
        chosen = rows.reduce("sum", shares.where(x, 0))
        best = best.apply("attach", chosen / rows.reduce("sum", wins.to(x.dtype)) if dim is None else chosen)
    values = rows.reduced(best, dtype, keepdim)
    if dim is None:
        return values
    return getattr(torch.return_types, name)((values, rows.reduced(first, torch.int64, keepdim)))


def position(op: str, input: Traced, dim: int | None = None, keepdim: bool = False) -> Traced:
    require(input.meta.dtype != torch.bool)
    rows = rows_along(input, dim)
    return rows.reduced(_winners(op, rows, _in_dtype(input, None)[0])[2], torch.int64, keepdim)


def gather(input: Traced, dim: int, index: Traced, *, sparse_grad: bool = False) -> Traced:
    rows = _rows_to_pick_from(input, dim, index)
    if sparse_grad or index.meta.shape != rows.kept_shape or index.meta.dtype not in (torch.int32, torch.int64):
        raise Unknown(_NOT_ONE_OF_EACH)
    return _picked(rows, input, rows.operand(index, torch.int64))


def _rows_to_pick_from(input: Traced, dim: int | None, index: Traced) -> Rows:
    shape, _, _, device = input.meta
    is_valid = type(dim) is int and -len(shape) <= dim < len(shape) == len(index.meta.shape)
    if not is_valid or 0 in shape or index.meta.device != device:
        raise Unknown(_NOT_ONE_OF_EACH)
    return rows_along(input, dim)


def _picked(rows: Rows, input: Traced, position: Value) -> Traced:
    exists = (position >= 0) & (position < rows.graph.number(rows.length, torch.int64))
    x, dtype = _in_dtype(input, None)
    picked = rows.pick(x, exists.where(position, -1).to(rows.index().dtype))
    return rows.reduced(picked.apply("checked_index", exists), dtype, keepdim=True)


def any_or_all(op: str, input: Traced, dim: Any = None, keepdim: bool = False) -> Traced:
    require(dim not in ((), []))
    rows, truth = rows_along(input, dim), input.rounded.to(torch.bool).to(torch.int32)
    return rows.reduced(rows.reduce(op, truth), torch.uint8 if input.meta.dtype == torch.uint8 else torch.bool, keepdim)


def moments(rows: Rows, x: Value, correction: float = 0) -> tuple[Value, Value]:
    """The variance and the mean. A sum of equal values is rounded, so it gives only the mean's gradient."""
    centre = rows.reduce("centre", x).apply("attach", rows.mean(x))
    gap = x - centre
    return rows.mean((gap * gap).apply("squared_gap", x, gap), correction), centre


def spread(
    name: str, input: Traced, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Traced | tuple[Traced, Traced]:
    """`var`, `std`, `var_mean` or `std_mean`."""
    if type(dim) is bool:
        dim, unbiased = None, dim
    correction = int(unbiased is not False) if correction is None else correction
    rows, (x, dtype) = rows_along(input, dim), _in_dtype(input, None, must_float=True)
    require(isinstance(correction, (int, float)) and rows.length > correction)
    variance, centre = moments(rows, x, correction)
    result = rows.reduced(_flat_at_zero(variance) if name.startswith("std") else variance, dtype, keepdim)
    return (result, rows.reduced(centre, dtype, keepdim)) if name.endswith("_mean") else result


def _flat_at_zero(x: Value, op: str = "sqrt", *exponent: Value, at_zero: float = 0) -> Value:
    """A power, by default the square root, whose infinite slope at 0 is taken as 0."""
    safe = (is_zero := x.equals(0)).where(1, x)
    return is_zero.where(at_zero, safe.apply(op, *exponent))


def _norm(rows: Rows, x: Value, order: Any) -> Value:
    require(isinstance(order, (int, float)))

    def power(op: str, base: Value, exponent: float) -> Value:
        at_zero = 0 if exponent > 0 else math.inf
        return _flat_at_zero(base, op, rows.graph.number(float(exponent), x.dtype), at_zero=at_zero)

    if order == 2:
        return _flat_at_zero(rows.reduce("sum", x * x))
    if order == 0:
        return rows.reduce("sum", x.apply("ne", 0).to(x.dtype).apply("attach", x.apply("sign")))  # of slope 0
    if order in (1, math.inf, -math.inf):
        return rows.reduce("sum" if order == 1 else "amax" if order > 0 else "amin", x.apply("abs"))
    return power("root", rows.reduce("sum", power("pow_number", x.apply("abs"), order)), 1 / order)


def vector_norm(x: Traced, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    require(x.meta.dtype.is_floating_point and (dtype is None or torch.promote_types(x.meta.dtype, dtype) == dtype))
    rows, (value, dtype) = rows_along(x, dim), _in_dtype(x, dtype)
    return rows.reduced(_norm(rows, value, ord), dtype, keepdim)


def norm(input: Traced, p: Any = "fro", dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    if p == "nuc":
        raise Unknown("the nuclear norm")
    require(p != "fro" or not isinstance(dim, (tuple, list)) or len(dim) <= 2)
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


def linalg_norm(input: Traced, ord: Any = None, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Traced:
    count = len(rows_along(input, dim).dims)
    if ord not in (None, "fro") and count == 2:
        raise Unknown("a matrix norm")
    require(count == 1 + (ord == "fro") or (ord is None and (dim is None or count == 2)))
    return vector_norm(input, 2 if ord in (None, "fro") else ord, dim, keepdim, dtype=dtype)


def normalize(input: Traced, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Traced:
    rows, (x, dtype) = rows_along(input, dim), _in_dtype(input, None, must_float=True)
    require(isinstance(eps, (int, float)))
    length = _norm(rows, x, p).apply("clamp_min", rows.graph.number(float(eps), x.dtype))
    return rows.elements(primitive("div", dtype, x, length), like(input, None))


def logsumexp(input: Traced, dim: Any, keepdim: bool = False) -> Traced:
    require(dim not in ((), []))
    rows, (x, dtype) = rows_along(input, dim), _in_dtype(input, floating(input.meta.dtype))
    peak, _, weight = reductions.exponentials(x, exp_for(dtype), rows.reduce)
    return rows.reduced(weight.apply("shifted_log", peak), dtype, keepdim)


def softmax(name: str, input: Traced, dim: Any = None, dtype: Any = None, *, _stacklevel: int = 0) -> Traced:
    """Or `log_softmax`."""
    if dim is None:  # PyTorch's deprecated default
        dim = 0 if len(input.meta.shape) in (0, 1, 3) else 1
    require(type(dim) is int)
    rows, (x, dtype) = rows_along(input, dim), _in_dtype(input, dtype, must_float=True)
    result = getattr(reductions, name)(x, exp_for(dtype), rows.reduce)
    return rows.elements(result, like(input, dtype, torch.contiguous_format))
