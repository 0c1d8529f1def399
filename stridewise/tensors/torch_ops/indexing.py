"""PyTorch's gathers and scatters along one dimension, rewritten in the operations of lookups.py.

Each takes the arguments of its namesake, and returns `NotImplemented` for a form that stays with PyTorch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ... import torch_internals as internals
from ...formula.call import resized
from ...formula.dtypes import compute_dtype
from ...formula.shapes import broadcasts_to, dimension_order
from ...runtime.checks import dim_from_end
from . import lookups
from .views import is_basic

_INDEX_DTYPES = (torch.int32, torch.int64)
_REDUCTIONS = ("sum", "mean", "amax", "amin")


def _is_index(index: Any, table: Tensor) -> bool:
    return isinstance(index, Tensor) and index.dtype in _INDEX_DTYPES and index.device == table.device


def _dim(dim: Any, x: Tensor) -> int:
    return dim_from_end(dim, max(x.dim(), 1)) + max(x.dim(), 1)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _at_least_1d(x: Tensor) -> Tensor:
    return x if x.dim() else x[None]


def _rows(table: Tensor, dim: int, index: Tensor, wraps: bool = False) -> Tensor:
    """With the index's dimensions in place of that one."""
    rows = lookups.gather(table, dim, lookups.checked(index.flatten(), table, dim, wraps))
    return rows if index.dim() == 1 else rows.unflatten(dim, index.shape) if index.dim() else rows.squeeze(dim)


def _laid_out(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    order = dimension_order(tuple(x.shape), [strides])[::-1]
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.dim())])


def index_select(input: Tensor, dim: int, index: Tensor) -> Any:
    if not _is_index(index, input) or index.dim() > 1:
        return NotImplemented
    _require(bool(input.dim()) or index.numel() == 1, "index_select(): Index to scalar can have only 1 value")
    rows = _rows(_at_least_1d(input), _dim(dim, input), _at_least_1d(index))
    return rows if input.dim() else rows[0].clone()


def has_a_tensor(index: Any) -> bool:
    return isinstance(index, Tensor) or (type(index) is tuple and any(isinstance(x, Tensor) for x in index))


def getitem(input: Tensor, index: Any) -> Any:
    parts = index if type(index) is tuple else (index,)
    (at, tensor), *others = [(at, x) for at, x in enumerate(parts) if isinstance(x, Tensor)]
    basic = (*parts[:at], slice(None), *parts[at + 1 :])
    if others or not (_is_index(tensor, input) and tensor.dim() and all(map(is_basic, basic))):
        return NotImplemented
    table = input if len(parts) == 1 and input.dim() else input[basic]
    before, after = ([x for x in side if type(x) is not int] for side in (parts[:at], parts[at + 1 :]))
    dim = table.dim() - 1 - len(after) if ... in before else len(before)
    rows = _rows(table, dim, tensor, wraps=True)
    if table.is_contiguous() and tensor.is_contiguous():
        return rows
    layouts = [(x.shape, x.stride(), x.dtype) for x in (table, tensor)]
    with internals.unobserved():  # the result follows the layouts of both
        like, like_index = (torch.empty_strided(*x[:2], dtype=x[2], device="meta") for x in layouts)
        strides = like[(slice(None),) * dim + (like_index,)].stride()
    return rows if strides == rows.stride() else _laid_out(rows, strides).clone()


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None or scale_grad_by_freq or sparse or weight.dim() != 2 or not _is_index(input, weight):
        return NotImplemented
    if padding_idx is not None and not -len(weight) <= padding_idx < len(weight):
        raise AssertionError("Padding_idx must be within num_embeddings")
    rows = _rows(weight, 0, input)
    if padding_idx is None:
        return rows
    return lookups.backward_gate((input != padding_idx % len(weight))[..., None], rows).contiguous()


def _torch_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Any:
    padding = padding_idx if 0 <= padding_idx < len(weight) else None
    return embedding(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)


class _Elementwise:
    """An index with an entry for each element, as `gather` takes, seen as a flat index of rows.

    The dimensions along which it is only expanded are those of a row. The others are joined into one.
    """

    def __init__(self, table: Tensor, dim: int, index: Tensor) -> None:
        self.shape = resized(tuple(index.shape), dim, table.shape[dim])  # of the part of the table that it can reach
        self.joined = [
            d for d, size in enumerate(index.shape) if d == dim or (size != 1 and index.stride(d)) or not size
        ]
        own = index[tuple(slice(None) if d in self.joined else 0 for d in range(index.dim()))]
        self.index, self.dim = lookups.checked(own.flatten(), table, dim, False), dim
        if len(self.joined) > 1:
            position: Any = 0
            for nth, d in enumerate(self.joined):
                position = position * self.shape[d] + (
                    self.index.view(own.shape).long() if d == dim else lookups.positions(own, nth)
                )
            self.dim, self.index = 0, lookups.checked(position.flatten(), self.rows(table, self.shape), 0, False)

    def rows(self, x: Tensor, shape: Any) -> Tensor:
        """Of its first elements."""
        x = x if x.shape == shape else x[tuple(map(slice, shape))]
        return x.movedim(self.joined, self._front).flatten(0, len(self.joined) - 1) if len(self.joined) > 1 else x

    def restored(self, rows: Tensor, shape: Any) -> Tensor:
        if len(self.joined) > 1:
            rows = rows.unflatten(0, [shape[d] for d in self.joined]).movedim(self._front, self.joined)
        return rows.contiguous()

    @property
    def _front(self) -> list[int]:
        return list(range(len(self.joined)))


def _check_index_fits(name: str, index: Tensor, table: Tensor, dim: int | None, what: str = "self") -> None:
    _require(
        index.dim() == table.dim(), f"{name}(): Index tensor must have the same number of dimensions as {what} tensor"
    )
    fits = all(own <= size for d, (own, size) in enumerate(zip(index.shape, table.shape, strict=True)) if d != dim)
    _require(fits, f"{name}(): Expected index {list(index.shape)} to be no larger than {what} {list(table.shape)}")


def _takes_one_of_each_row(input: Tensor, dim: Any, shape: Any) -> bool:
    """Then it is a reduction, which can join others along those rows."""
    return (
        type(dim) is int
        and input.dim() > 0
        and 0 not in input.shape
        and resized(tuple(input.shape), _dim(dim, input), 1) == shape
    )


def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    if (
        sparse_grad
        or (index.numel() and not _is_index(index, input))
        or _takes_one_of_each_row(input, dim, index.shape)
    ):
        return NotImplemented
    dim, table, own = _dim(dim, input), _at_least_1d(input), _at_least_1d(index)
    if not own.numel():  # PyTorch then checks no shapes
        return table.flatten()[:0].reshape(own.shape).clone()
    _check_index_fits("gather", own, table, dim)
    where = _Elementwise(table, dim, own)
    taken = where.restored(lookups.gather(where.rows(table, where.shape), where.dim, where.index), own.shape)
    return taken if index.dim() else taken[0].clone()


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    if not _is_index(indices, input) or indices.dtype != torch.int64:
        return NotImplemented
    if dim is None:
        return input.flatten().gather(0, indices.flatten())
    _require(
        input.dim() == indices.dim(), "take_along_dim(): input and indices should have the same number of dimensions"
    )
    if not input.dim():
        return NotImplemented
    dim = _dim(dim, input)
    shape = torch.broadcast_shapes(resized(tuple(input.shape), dim, 1), resized(tuple(indices.shape), dim, 1))
    own = indices[tuple(slice(None) if stride else slice(1) for stride in indices.stride())]
    own = own % input.shape[dim] if input.shape[dim] else own  # as in PyTorch
    return input.expand(resized(shape, dim, input.shape[dim])).gather(
        dim, own.expand(resized(shape, dim, indices.shape[dim]))
    )


def _reduced_into(table: Tensor, dim: int, index: Tensor, edges: Tensor, reduce: str, include_self: bool) -> Tensor:
    """The index has been checked. Halves are rounded once."""
    dtype = table.dtype
    _require(dtype != torch.bool or reduce != "mean", "a mean is not implemented for 'Bool'")
    if dtype.is_floating_point or dtype == torch.bool:
        table, edges = (x.to(compute_dtype(dtype) if dtype.is_floating_point else torch.int64) for x in (table, edges))

    def scattered(x: Tensor, op: str = "sum") -> Tensor:
        return lookups.scatter(x, dim, index, table, dim, op)

    count = lookups.scatter(torch.ones_like(index, dtype=torch.int32), 0, index, table, dim, "sum")
    count = count[(..., *[None] * (table.dim() - dim - 1))]
    if reduce in ("sum", "mean"):
        result = table + scattered(edges) if include_self else scattered(edges)
        if reduce == "mean":
            result = torch.div(
                result, (count + include_self).clamp(min=1), rounding_mode=None if dtype.is_floating_point else "floor"
            )
    else:
        result = scattered(edges.detach(), reduce)
        result = (
            (torch.maximum if reduce == "amax" else torch.minimum)(table.detach(), result) if include_self else result
        )
        if dtype.is_floating_point:
            # Ties share the gradient. PyTorch counts the table's own element among them even where it is left out.
            wins, own_wins = edges.detach() == lookups.gather(result, dim, index), table.detach() == result
            chosen = scattered(wins * edges) + own_wins * table if include_self else scattered(wins * edges)
            ties = scattered(wins.to(table.dtype)) + own_wins
            result = lookups.with_gradient_of(
                result, chosen / (ties if include_self else torch.where(count > 0, ties, 1))
            )
    return (result if include_self else torch.where(count > 0, result, table)).to(dtype)


def scatter_reduce(input: Tensor, dim: int, index: Tensor, src: Any, reduce: str, *, include_self: bool = True) -> Any:
    if reduce not in _REDUCTIONS or not _is_index(index, input) or not isinstance(src, Tensor):
        return NotImplemented
    _require(src.dtype == input.dtype, "scatter(): Expected self.dtype to be equal to src.dtype")
    dim, (table, own, src) = _dim(dim, input), map(_at_least_1d, (input, index, src))
    if not own.numel():  # PyTorch then checks no shapes
        return (input + src.flatten()[:0].sum().to(input.dtype)).contiguous()
    _check_index_fits("scatter", own, table, dim)
    _check_index_fits("scatter", own, src, None, "src")
    where = _Elementwise(table, dim, own)
    rows = _reduced_into(
        where.rows(table, where.shape), where.dim, where.index, where.rows(src, own.shape), reduce, include_self
    )
    result = where.restored(rows, where.shape)
    if table.shape != where.shape:
        result, part = table.clone(memory_format=torch.contiguous_format), result
        result[tuple(map(slice, where.shape))] = part
    return result if input.dim() else result[0].clone()


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Any:
    return scatter_reduce(input, dim, index, src, "sum")


def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Any:
    return NotImplemented if reduce == "sum" else _by_rows(input, dim, index, source, reduce, include_self)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Any:
    alpha = alpha if source.is_floating_point() else int(alpha)
    return _by_rows(input, dim, index, source if alpha == 1 else (source * alpha).to(source.dtype), "sum", True)


def _by_rows(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool) -> Any:
    if reduce not in _REDUCTIONS or not _is_index(index, input) or index.dim() > 1 or source.dim() != input.dim():
        return NotImplemented
    _require(
        source.dtype == input.dtype, f"self ({input.dtype}) and source ({source.dtype}) must have the same scalar type"
    )
    dim, (table, index, source) = _dim(dim, input), map(_at_least_1d, (input, index, source))
    _require(
        source.shape == resized(tuple(table.shape), dim, len(index)),
        f"source tensor shape {list(source.shape)} must match self's {list(table.shape)}, with the number of indices "
        f"({len(index)}) in dimension {dim}",
    )
    result = _reduced_into(table, dim, lookups.checked(index, table, dim, False), source, reduce, include_self)
    return result.contiguous() if input.dim() else result[0].clone()


def index_put(input: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
    if not (accumulate and len(indices) == 1 and _is_index(index := indices[0], input) and input.dim()):
        return NotImplemented
    shape = (*index.shape, *input.shape[1:])
    if values.dtype != input.dtype or values.device != input.device or not broadcasts_to(values.shape, shape):
        return NotImplemented
    edges = values.expand(shape).reshape(index.numel(), *input.shape[1:])
    result = _reduced_into(input, 0, lookups.checked(index.flatten(), input, 0, True), edges, "sum", True)
    return result if input.is_contiguous() else torch.empty_like(input).copy_(result)


def _widened(name: str, rewrite: Callable[..., Any]) -> Callable[..., Any]:
    """Autocast gives the floating operands of some of these the widest of their dtypes."""

    def call(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        kind = input.device.type
        if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) and internals.has_autocast(name, kind):
            floating = [x for x in (input, *args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point()]
            if any(x.dtype == torch.float32 for x in floating):
                input, args, kwargs = internals.tree_map_only(Tensor, _half_to_float, (input, args, kwargs))
        return rewrite(input, *args, **kwargs)

    return call


def _half_to_float(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype)) if x.is_floating_point() else x


def _in_place(rewrite: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = rewrite(input, *args, **kwargs)
    return result if result is NotImplemented else input.copy_(result)


_GATHERS: list[Any] = [index_select, gather, take_along_dim]
_SCATTERS: list[Any] = [index_add, index_reduce, scatter_add, scatter_reduce, index_put]
INDEXING: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: getitem,
    functional.embedding: embedding,
    torch.embedding: _torch_embedding,
    **{getattr(owner, x.__name__): x for x in _GATHERS for owner in (torch, Tensor)},
    **{getattr(owner, x.__name__): _widened(x.__name__, x) for x in _SCATTERS for owner in (torch, Tensor)},
    **{getattr(Tensor, f"{x.__name__}_"): functools.partial(_in_place, x) for x in _SCATTERS},
    torch.index_put_: functools.partial(_in_place, index_put),
}
