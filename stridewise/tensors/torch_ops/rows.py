"""A tensor of a graph seen as rows along some of its dimensions, for writing reductions and what is made of them."""

import math
from collections.abc import Sequence

import torch

from ...formula import reductions
from ...formula.dtypes import HALVES, compute_dtype
from ...formula.graph import Step, Value
from ...formula.shapes import Shape, dense_strides
from ..graph import Meta, Reduced, Strided, TensorGraph, Traced


class Rows:
    """Values here have the tensor's shape. A statistic is repeated along its row until it becomes a result."""

    def __init__(self, graph: TensorGraph, shape: Shape, device: torch.device, dims: Sequence[int]) -> None:
        self.graph, self.shape, self.device = graph, shape, device
        self.dims = tuple(sorted(dim % len(shape) for dim in dims)) if shape else ()
        self.length = math.prod(shape[dim] for dim in self.dims)
        self.kept_shape = tuple(1 if dim in self.dims else size for dim, size in enumerate(shape))
        self.reduced_shape = tuple(size for dim, size in enumerate(shape) if dim not in self.dims)

    def operand(self, x: Traced, dtype: torch.dtype, shape: Shape | None = None) -> Value:
        """A tensor that broadcasts, once it is viewed in `shape`, in the type that `dtype` is computed in."""
        strided = Strided.broadcasting(x.meta.shape if shape is None else shape, self.shape)
        return self.graph.view(x.value, strided, self.device).to(compute_dtype(dtype))

    def reduce(self, op: str, value: Value) -> Value:
        if self.length == 1:
            only = reductions.of_pieces(op, [value], has_rows=False)
            return only.apply("detach") if op in ("peak", "centre") else only
        if op == "sum" and (inner := self._inner_rows(value)):  # so that the rows' sums join their own kernel
            value = inner.statistic(inner.reduce(op, value))
            return self._spread(self._reduced(op, value, inner.kept_shape))
        return self._spread(self._reduced(op, value, self.shape))

    def mean(self, value: Value, correction: float = 0) -> Value:
        return self.reduce("sum", value) / self.graph.number((self.length - correction) * 1.0, value.dtype)

    def index(self) -> Value:
        """Each element's position in its row."""
        index = self.graph.index(self.length, self.device)
        row_shape = tuple(size if dim in self.dims else 1 for dim, size in enumerate(self.shape))
        return self.graph.view(index, Strided.broadcasting(row_shape, self.shape), self.device)

    def pick(self, value: Value, position: Value) -> Value:
        """The element at that position in each row, or 0 if there is none."""
        return self.reduce("sum", self.index().equals(position).where(value, 0))

    def statistic(self, value: Value) -> Value:
        """One element of each row."""
        first = Strided.of(0, self.kept_shape, dense_strides(self.shape), math.prod(self.shape))
        return self.graph.view(value, first, self.device)

    def reduced(self, value: Value, dtype: torch.dtype, keepdim: bool = False) -> Traced:
        shape = self.kept_shape if keepdim else self.reduced_shape
        return self.elements(self.statistic(value), Meta(shape, dense_strides(shape), dtype, self.device))

    def elements(self, value: Value, meta: Meta) -> Traced:
        return Traced(self.graph, meta, value if meta.dtype in HALVES else value.to(meta.dtype))

    def _reduced(self, op: str, value: Value, shape: Shape) -> Value:
        order = sorted(range(len(shape)), key=self.dims.__contains__)  # which makes each row a run of elements
        strides = dense_strides(shape)
        sizes, moved = (tuple(items[dim] for dim in order) for items in (shape, strides))
        rows = self.graph.view(value, Strided.of(0, sizes, moved, math.prod(shape)), self.device)
        dims, kept = tuple(dim for dim in self.dims if shape[dim] > 1), self.kept_shape
        if dims == (len(shape) - 1,) and self.graph.classes(value.index):  # so that reshaped logits share one call
            count = math.prod(shape[:-1])
            shape, dims, kept = (count, shape[-1]), (1,), (count, 1)
        result = self.graph.add(Step(op, (rows.index,), value.dtype, Reduced(shape, dims)))
        self.graph.describe(result, Meta(kept, dense_strides(kept), value.dtype, self.device))
        return result

    def _spread(self, statistic: Value) -> Value:
        return self.graph.view(statistic, Strided.broadcasting(self.kept_shape, self.shape), self.device)

    def _inner_rows(self, value: Value) -> "Rows | None":
        """Those of logits or of the last reduction behind a value, if these rows are made of several of them."""
        is_longer = len(self.shape) - 1 in self.dims and self.length > self.shape[-1] > 1
        if is_longer and self.graph.classes(value.index):
            return Rows(self.graph, self.shape, self.device, (-1,))
        last = self.graph.last_reduction(value.index)
        if last and last.shape == self.shape and set(last.dims) < {dim for dim in self.dims if self.shape[dim] > 1}:
            return Rows(self.graph, self.shape, self.device, last.dims)
        return None
