"""The few operations in which indexing.py writes all of PyTorch's gathers and scatters.

Each is a plain function, for where PyTorch runs a recording, and has a twin on the tensors of a graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from ...formula import numbers
from ...formula.call import Spec, resized
from ...formula.edges import scattered
from ...formula.graph import Step
from ...formula.primitives import PRIMITIVES
from ...formula.shapes import Shape, dense_strides
from ...runtime.indices import IndexCheck
from ..graph import Meta, TorchOperation, Traced
from .rows import Rows
from .spellings import KNOWN, Spelling


class Gather(NamedTuple):
    """Of a table and a checked index. Lowering moves it into the calls that read it, as it does a `Scatter`."""

    table: Spec
    dim: int


class Scatter(NamedTuple):
    edges: Spec
    dim: int
    op: str


def _recorded_as(twin: Callable[..., Traced]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def decorate(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
        KNOWN[plain] = Spelling(twin, passes_numbers=False)
        return lambda *args: handle_torch_function(plain, args, *args)

    return decorate


def _step(function: Any, operands: tuple[Traced, ...], shape: Shape, dtype: torch.dtype) -> Traced:
    graph, meta = operands[0].graph, Meta(shape, dense_strides(shape), dtype, operands[0].meta.device)
    computed = TorchOperation(function, tuple(x.as_stored() for x in operands), meta)
    return Traced(graph, meta, graph.add(Step("torch", (), dtype, computed)))


def _checked(index: Traced, table: Traced, dim: int, wraps: bool) -> Traced:
    check = IndexCheck(table.meta.shape[dim], wraps)
    if check.size == 0 and index.meta.shape != (0,):
        raise IndexError("index is out of bounds for dimension with size 0")
    return _step(check, (index,), index.meta.shape, check.dtype)


@_recorded_as(_checked)
def checked(index: Tensor, table: Tensor, dim: int, wraps: bool) -> Tensor:
    """A flat index along a dimension of the table, of which only the size is read."""
    size = table.shape[dim]
    index = torch.where(index < 0, index + size, index) if wraps else index
    return torch.arange(size, device=index.device).index_select(0, index)  # which fails where it is out of bounds


def _gather(table: Traced, dim: int, index: Traced) -> Traced:
    return _step(
        Gather(Spec(*table.meta[:3]), dim),
        (table, index),
        resized(table.meta.shape, dim, index.meta.shape[0]),
        table.meta.dtype,
    )


@_recorded_as(_gather)
def gather(table: Tensor, dim: int, index: Tensor) -> Tensor:
    return table.index_select(dim, index)


def _scatter(edges: Traced, dim: int, index: Traced, table: Traced, table_dim: int, op: str) -> Traced:
    shape = resized(edges.meta.shape, dim, table.meta.shape[table_dim])
    return _step(Scatter(Spec(*edges.meta[:3]), dim, op), (edges, index), shape, edges.meta.dtype)


@_recorded_as(_scatter)
def scatter(edges: Tensor, dim: int, index: Tensor, table: Tensor, table_dim: int, op: str) -> Tensor:
    """The "sum", "amax" or "amin" of the edges at each index, and else its identity. Only a sum has a gradient."""
    return scattered(edges, dim, index, table.shape[table_dim], op)


def _positions(like: Traced, dim: int) -> Traced:
    shape, _, _, device = like.meta
    rows = Rows(like.graph, shape, device, (dim,))
    value = rows.index().to(torch.int64) if shape[dim] > 1 and 0 not in shape else like.graph.constant(0, torch.int64)
    return Traced(like.graph, Meta(shape, dense_strides(shape), torch.int64, device), value)


@_recorded_as(_positions)
def positions(like: Tensor, dim: int) -> Tensor:
    """Each element's own along a dimension."""
    return torch.arange(like.shape[dim], device=like.device).view(-1, *[1] * (like.dim() - dim - 1)).expand_as(like)


def _with_gradient_of(values: Traced, other: Traced) -> Traced:
    if not values.graph.history(other.value.index):
        return values
    return Traced(values.graph, values.meta, values.value.apply("attach", other.value))


@_recorded_as(_with_gradient_of)
def with_gradient_of(values: Tensor, other: Tensor) -> Tensor:
    return PRIMITIVES["attach"].eager(values, other)


def _backward_gate(is_open: Traced, x: Traced) -> Traced:
    where = x.graph.operand(is_open, x.meta.shape, numbers.operand, torch.bool).value
    return Traced(x.graph, x.meta, where.apply("backward_gate", x.value.widen()))


@_recorded_as(_backward_gate)
def backward_gate(is_open: Tensor, x: Tensor) -> Tensor:
    """`x`, with a gradient only where the gate is open, and a tangent everywhere."""
    return PRIMITIVES["backward_gate"].eager(is_open, x)
