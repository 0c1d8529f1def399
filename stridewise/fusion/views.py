"""Views, `cat` and `stack` on the tensors of a graph. Tensors without data work out each view, and raise its errors."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import common_device, resized
from ..formula.dtypes import DIMENSIONED, compute_dtype, promote
from ..formula.graph import Step
from ..formula.shapes import Shape, dense_strides
from .checks import dim_from_end
from .elementwise import cast, clone, strides_in
from .refusal import Unknown
from .tensor_graph import Computed, Joined, Meta, Strided, Traced, View

# Each takes distinct elements or repeats them by a stride of 0, which lowering relies on. `unfold` does neither.
VIEWS = {"view", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "contiguous"}
VIEWS |= {"expand", "broadcast_to", "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"}
VIEWS |= {"t", "T", "mT", "getitem", "narrow", "select", "diagonal"}
VIEWS |= {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}


def view(func: Callable[..., Any], input: Traced, *args: Any, **kwargs: Any) -> Traced | tuple[Traced, ...]:
    """Call one of `VIEWS`. Those that copy when they must, such as `reshape`, do so where PyTorch would."""
    if func.__name__ == "__getitem__" and not all(map(is_basic, args[0] if type(args[0]) is tuple else args)):
        raise Unknown("advanced indexing (`__getitem__`)")
    if any(isinstance(x, (Traced, torch.dtype)) for x in _leaves((*args, *kwargs.values()))):
        raise Unknown(f"`{func.__name__}` by a tensor or a dtype")
    shape, strides, dtype, device = input.meta

    def traced(actual: Tensor, flat: Tensor, pick: int | None) -> Traced:
        meta = Meta(tuple(actual.shape), actual.stride(), dtype, device)
        if actual is as_laid_out:
            return input
        if actual.untyped_storage() is not as_laid_out.untyped_storage():
            return Traced(input.graph, meta, input.value)
        strided = None
        if flat.untyped_storage() is row_major.untyped_storage():
            strided = Strided.of(int(flat.storage_offset()), meta.shape, flat.stride(), math.prod(shape))
        return input.viewed(View(strided, functools.partial(_take, func, args, kwargs, pick)), meta)

    as_laid_out, row_major = input.graph.once(_probes, shape, strides)
    actual = func(as_laid_out, *args, **kwargs)
    flat = actual if row_major is as_laid_out else func(row_major, *args, **kwargs)
    if isinstance(actual, Tensor):
        return traced(actual, flat, None)
    return tuple(traced(*pair, pick) for pick, pair in enumerate(zip(actual, flat, strict=True)))


def _leaves(items: Sequence[Any]) -> list[Any]:
    return [leaf for item in items for leaf in (_leaves(item) if isinstance(item, (tuple, list)) else (item,))]


def is_basic(index: Any) -> bool:
    bounds = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    return all(bound is None or bound is ... or type(bound) in (int, float) for bound in bounds)


def _probes(shape: Shape, strides: Shape) -> tuple[Tensor, Tensor]:
    """A tensor as it is laid out, which decides errors and copies, and a row-major one, which shows what is taken."""
    as_laid_out = _without_data(shape, strides)
    return as_laid_out, as_laid_out if strides == dense_strides(shape) else _without_data(shape, dense_strides(shape))


def _without_data(shape: Shape, strides: Shape) -> Tensor:
    return torch.empty_strided(shape, strides, device="meta")


def _take(func: Callable[..., Any], args: Any, kwargs: Any, pick: int | None, tensor: Tensor) -> Tensor:
    taken = func(tensor, *args, **kwargs)
    return taken if pick is None else taken[pick]  # type: ignore[no-any-return]


def one_view(func: Callable[..., Any], input: Traced, *args: Any) -> Traced:
    return view(func, input, *args)  # type: ignore[return-value]


def detach(input: Traced) -> Traced:
    return input.viewed(View(None, Tensor.detach, is_tracked=False), input.meta)


def data(input: Traced) -> Traced:
    return input.viewed(View(None, operator.attrgetter("data"), is_tracked=False, is_counted=False), input.meta)


def repeat_interleave(input: Traced, repeats: Any, dim: int | None = None, *, output_size: int | None = None) -> Traced:
    if type(repeats) is not int:
        raise Unknown("`repeat_interleave` by a tensor")
    if repeats < 0:
        raise RuntimeError("Repeats must be non-negative")
    if dim is None or not input.meta.shape:
        input = one_view(Tensor.flatten, input)
    dim = dim_from_end(dim or 0, len(input.meta.shape))
    if output_size not in (None, size := repeats * input.meta.shape[dim]):
        raise RuntimeError(f"repeat_interleave: Invalid output_size, expected {size} but got {output_size}")
    column = one_view(Tensor.unsqueeze, input, dim)
    repeated = one_view(Tensor.expand, column, resized(column.meta.shape, dim, repeats))
    return one_view(Tensor.flatten, clone(repeated, memory_format=torch.contiguous_format), dim - 1, dim)


def cat(tensors: Sequence[Traced], dim: int = 0, *, axis: int | None = None) -> Traced:
    dim = dim if axis is None else axis
    graph, metas = tensors[0].graph, [x.meta for x in tensors]
    dtype, device = promote([(meta.dtype, DIMENSIONED) for meta in metas]), common_device(metas)
    parts = [x for x in tensors if x.meta.shape != (0,)] or list(tensors)  # PyTorch lets these go with any shape
    first = parts[0].meta.shape
    if not -len(first) <= dim < len(first) or any(
        len(x.meta.shape) != len(first) or resized(x.meta.shape, dim, 0) != resized(first, dim, 0) for x in parts
    ):
        _raise_torchs_error(torch.cat, metas, dim)
    dim %= len(first)
    parts = [x if x.meta.dtype == dtype else cast(x, dtype) for x in parts]
    parts = [x for x in parts if x.meta.shape[dim]] or parts
    sizes = tuple(x.meta.shape[dim] for x in parts)
    shape = resized(first, dim, sum(sizes))
    meta = Meta(shape, strides_in(shape, shared_format(metas)), dtype, device)
    by_torch = Computed(functools.partial(_cat, dim, meta.strides), tuple(x.whole() for x in parts), meta)
    values = tuple(x.value.widen().index for x in parts)
    return Traced(graph, meta, graph.add(Step("cat", values, compute_dtype(dtype), Joined(dim, sizes, by_torch))))


def _cat(dim: int, strides: Shape, *parts: Tensor) -> Tensor:
    joined = torch.cat(parts, dim)
    if joined.stride() == strides:
        return joined
    return joined.new_empty_strided(joined.shape, strides).copy_(joined)  # a later `view` may need these


def shared_format(metas: Sequence[Meta]) -> torch.memory_format:
    if all(len(meta.shape) in (4, 5) and meta.strides[1] <= meta.strides[-1] for meta in metas):
        formats = {internals.suggested_memory_format(_without_data(*meta[:2])) for meta in metas}
        if len(formats) == 1:
            return formats.pop()
    return torch.contiguous_format


def stack(tensors: Sequence[Traced], dim: int = 0, *, axis: int | None = None) -> Traced:
    dim, shape = dim if axis is None else axis, tensors[0].meta.shape
    if not -len(shape) - 1 <= dim <= len(shape) or any(x.meta.shape != shape for x in tensors):
        _raise_torchs_error(torch.stack, [x.meta for x in tensors], dim)
    dim %= len(shape) + 1
    if dim == len(shape):  # PyTorch's two routes, which decide the strides
        return cat([one_view(Tensor.unsqueeze, x, dim) for x in tensors], dim)
    return one_view(Tensor.view, cat(tensors, dim), (*shape[:dim], len(tensors), *shape[dim:]))


def _raise_torchs_error(join: Callable[..., Tensor], metas: Sequence[Meta], dim: int) -> None:
    """On CPU tensors of one element, since the errors for tensors without data are worded differently."""
    join([torch.empty((), device="cpu").expand(meta.shape) for meta in metas], dim)
    raise Unknown(f"`{join.__name__}` of these shapes")
