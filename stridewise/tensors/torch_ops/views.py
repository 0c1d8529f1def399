"""Views on the tensors of a graph. Tensors without data work out each view, and raise its errors."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...formula.call import resized
from ...formula.shapes import Shape, dense_strides
from ...runtime.checks import dim_from_end
from ...sizes import opaque
from ..errors import Unknown
from ..graph import Meta, Strided, Traced, View
from .elementwise import clone

# Each takes distinct elements or repeats them by a stride of 0, which lowering relies on. `unfold` does neither.
VIEWS = {"view", "reshape", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze", "contiguous"}
VIEWS |= {"expand", "broadcast_to", "permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis"}
VIEWS |= {"t", "T", "mT", "getitem", "narrow", "select", "diagonal"}
VIEWS |= {"chunk", "split", "split_with_sizes", "tensor_split", "unbind"}


class _Probed(NamedTuple):
    shape: Shape
    strides: Shape
    is_input: bool
    is_copy: bool
    taken: (
        tuple[int, Shape] | None
    )  # an offset and strides in the input's row-major order, unless it takes all in order


def view(func: Callable[..., Any], input: Traced, *args: Any, **kwargs: Any) -> Traced | tuple[Traced, ...]:
    """Call one of `VIEWS`. Those that copy when they must, such as `reshape`, do so where PyTorch would."""
    if func.__name__ == "__getitem__" and not all(map(is_basic, args[0] if type(args[0]) is tuple else args)):
        raise Unknown("advanced indexing (`__getitem__`)")
    if any(isinstance(x, (Traced, torch.dtype)) for x in internals.tree_flatten((args, kwargs))[0]):
        raise Unknown(f"`{func.__name__}` by a tensor or a dtype")
    shape, strides, dtype, device = input.meta

    def traced(probed: _Probed, pick: int | None) -> Traced:
        meta = Meta(probed.shape, probed.strides, dtype, device)
        if probed.is_input or probed.is_copy:
            return input if probed.is_input else Traced(input.graph, meta, input.value)
        strided = probed.taken and Strided.of(probed.taken[0], meta.shape, probed.taken[1], math.prod(shape))
        return input.viewed(View(strided, functools.partial(_take, func, args, kwargs, pick)), meta)

    found = opaque(_probe, func, shape, strides, args, kwargs)
    return traced(found, None) if isinstance(found, _Probed) else tuple(map(traced, found, range(len(found))))


def is_basic(index: Any) -> bool:
    bounds = (index.start, index.stop, index.step) if isinstance(index, slice) else (index,)
    return all(bound is None or bound is ... or bound.__class__ in (int, float) for bound in bounds)


def _probe(func: Any, shape: Shape, strides: Shape, args: Any, kwargs: Any) -> _Probed | tuple[_Probed, ...]:
    """A tensor as it is laid out decides errors and copies, and a row-major one shows what is taken."""

    def probed(actual: Tensor, flat: Tensor) -> _Probed:
        taken = (int(flat.storage_offset()), flat.stride()) if flat.untyped_storage() is flat_storage else None
        is_copy = actual.untyped_storage() is not storage
        return _Probed(tuple(actual.shape), actual.stride(), actual is as_laid_out, is_copy, taken)

    with internals.unobserved():
        as_laid_out = _without_data(shape, strides)
        row_major = as_laid_out if strides == (dense := dense_strides(shape)) else _without_data(shape, dense)
        storage, flat_storage = as_laid_out.untyped_storage(), row_major.untyped_storage()
        actual = func(as_laid_out, *args, **kwargs)
        flat = actual if row_major is as_laid_out else func(row_major, *args, **kwargs)
        return probed(actual, flat) if isinstance(actual, Tensor) else tuple(map(probed, actual, flat))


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


def shared_format(metas: Sequence[Meta]) -> torch.memory_format:
    if all(len(meta.shape) in (4, 5) and meta.strides[1] <= meta.strides[-1] for meta in metas):
        formats = {opaque(_suggested_format, *meta[:2]) for meta in metas}
        if len(formats) == 1:
            return formats.pop()
    return torch.contiguous_format


def _suggested_format(shape: Shape, strides: Shape) -> torch.memory_format:
    with internals.unobserved():
        return internals.suggested_memory_format(_without_data(shape, strides))
