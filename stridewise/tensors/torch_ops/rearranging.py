"""Operations that repeat, reorder or mask a tensor's elements. Each takes the arguments of its namesake."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...formula.shapes import dense_strides
from ..graph import Meta, Traced
from .elementwise import clone, emit, filled, like
from .fallback import require
from .views import one_view


def _counts(given: tuple[Any, ...], named: Any) -> tuple[int, ...]:
    counts = tuple(named if named is not None else given[0] if given and type(given[0]) is not int else given)
    require(bool(counts) and all(type(count) is int and count > 0 for count in counts))
    return counts


def repeat(input: Traced, *sizes: Any, repeats: Any = None) -> Traced:
    counts, own = _counts(sizes, repeats), input.meta.shape
    require(len(counts) >= len(own))
    pairs = list(zip(counts, (1,) * (len(counts) - len(own)) + own, strict=True))
    spaced = one_view(Tensor.reshape, input, tuple(n for _, size in pairs for n in (1, size)))
    repeated = one_view(Tensor.expand, spaced, tuple(n for pair in pairs for n in pair))
    shape = tuple(count * size for count, size in pairs)
    return Traced(input.graph, input.meta._replace(shape=shape, strides=dense_strides(shape)), repeated.value)


def tile(input: Traced, *sizes: Any, dims: Any = None) -> Traced:
    counts = _counts(sizes, dims)
    return repeat(input, *(1,) * (len(input.meta.shape) - len(counts)), *counts)


def triangle(keeps: str, input: Traced, diagonal: int = 0) -> Traced:
    """`tril` keeps the elements whose column less their row is "le" the diagonal, and `triu` "ge"."""
    graph, (shape, _, _, device) = input.graph, input.meta
    require(len(shape) >= 2 and type(diagonal) is int and abs(diagonal) < 2**31)

    def counting(*own: int) -> Traced:
        index = graph.index(own[0], device)
        return Traced(graph, Meta(own, dense_strides(own), index.dtype, device), index)

    distance = emit("sub", counting(shape[-1]), counting(shape[-2], 1))
    masked = emit("where", emit(keeps, distance, diagonal), input, filled(input, 0, like(input, None)))
    return clone(masked, memory_format=torch.contiguous_format)


def _reordered(input: Tensor, orders: list[tuple[int, Callable[[Tensor], Tensor]]]) -> Tensor:
    """Windows only run forwards, so these are gathers. Each order maps a dimension's positions to their sources."""
    result = input
    for dim, order in orders:
        result = result.index_select(dim, order(torch.arange(input.shape[dim], device=input.device)))
    return torch.empty_like(input).copy_(result)


def _as_list(x: Any) -> list[Any]:
    return list(x) if isinstance(x, (tuple, list)) else [x]


def flip(input: Tensor, *given: Any, dims: Any = None) -> Any:
    dims = _as_list(dims if dims is not None else given[0] if len(given) == 1 else given)
    torch.flip(torch.empty([1] * input.dim(), device="cpu"), dims)  # for its errors
    return _reordered(input, [(dim, lambda at: at.flip(0)) for dim in dims if input.dim()])


def roll(input: Tensor, shifts: Any, dims: Any = ()) -> Any:
    shifts, dims = _as_list(shifts), _as_list(() if dims is None else dims)
    torch.roll(torch.empty([1] * input.dim(), device="cpu"), shifts, dims)  # for its errors
    if not dims:
        return roll(input.reshape(-1), shifts, 0).view(input.shape)
    orders = [(dim, lambda at, by=by: at.roll(by)) for dim, by in zip(dims, shifts, strict=True)]
    layout = internals.suggested_memory_format(input) if input.device.type == "cpu" else torch.contiguous_format
    return _reordered(input.contiguous(memory_format=layout), orders)  # type: ignore[arg-type]


REORDERING: dict[Any, Callable[..., Any]] = {
    getattr(owner, x.__name__): x for x in (flip, roll) for owner in (torch, Tensor)
}
