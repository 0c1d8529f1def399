"""`cat` and `stack` on the tensors of a graph."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...formula.call import common_device, resized
from ...formula.dtypes import DIMENSIONED, compute_dtype, promote
from ...formula.graph import Step
from ...formula.shapes import Shape
from ..graph import Joined, Meta, TorchOperation, Traced
from .elementwise import cast, strides_in
from .fallback import raise_torchs_error
from .views import one_view, shared_format


def cat(tensors: Sequence[Traced], dim: int = 0, *, axis: int | None = None) -> Traced:
    dim = dim if axis is None else axis
    graph, metas = tensors[0].graph, [x.meta for x in tensors]
    dtype, device = promote([(meta.dtype, DIMENSIONED) for meta in metas]), common_device(metas)
    parts = [x for x in tensors if x.meta.shape != (0,)] or list(tensors)  # PyTorch lets these go with any shape
    first = parts[0].meta.shape
    if not -len(first) <= dim < len(first) or any(
        len(x.meta.shape) != len(first) or resized(x.meta.shape, dim, 0) != resized(first, dim, 0) for x in parts
    ):
        raise_torchs_error(torch.cat, metas, dim)
    dim %= len(first)
    parts = [x if x.meta.dtype == dtype else cast(x, dtype) for x in parts]
    parts = [x for x in parts if x.meta.shape[dim]] or parts
    sizes = tuple(x.meta.shape[dim] for x in parts)
    shape = resized(first, dim, sum(sizes))
    meta = Meta(shape, strides_in(shape, shared_format(metas)), dtype, device)
    by_torch = TorchOperation(functools.partial(_cat, dim, meta.strides), tuple(x.as_stored() for x in parts), meta)
    values = tuple(x.value.widen().index for x in parts)
    joined = graph.add(Step("cat", values, compute_dtype(dtype), Joined(dim, sizes, by_torch)))
    for x in tensors:  # the empty ones get gradients too
        joined = graph.replacing(x.value, joined)
    return Traced(graph, meta, joined)


def _cat(dim: int, strides: Shape, *parts: Tensor) -> Tensor:
    joined = torch.cat(parts, dim)
    if joined.stride() == strides:
        return joined
    return joined.new_empty_strided(joined.shape, strides).copy_(joined)  # a later `view` may need these


def stack(tensors: Sequence[Traced], dim: int = 0, *, axis: int | None = None) -> Traced:
    dim, shape = dim if axis is None else axis, tensors[0].meta.shape
    if not -len(shape) - 1 <= dim <= len(shape) or any(x.meta.shape != shape for x in tensors):
        raise_torchs_error(torch.stack, [x.meta for x in tensors], dim)
    dim %= len(shape) + 1
    if dim == len(shape):  # PyTorch's two routes, which decide the strides
        return cat([one_view(Tensor.unsqueeze, x, dim) for x in tensors], dim)
    return one_view(Tensor.view, cat(tensors, dim), (*shape[:dim], len(tensors), *shape[dim:]))
