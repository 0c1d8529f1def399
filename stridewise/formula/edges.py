"""Calls that read or write through an index. Its elements are the call's *edges*, and `Lookup` (call.py) says how.

Such a call means: gather each indexed input, run the call on those, and scatter each indexed output.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .call import Call, Lookup, Spec, resized
from .dtypes import compute_dtype
from .graph import Graph
from .shapes import dense_strides
from .windows import Window

EdgeAxes = tuple[
    tuple[int, int], ...
]  # axes of a call, from the innermost, each with the edges that a step along it passes


def edge_axes(window: Window, dim: int, shape: Sequence[int]) -> EdgeAxes:
    moving = [(stride, axis) for axis, (own, stride) in enumerate(window.moves) if stride and own == dim]
    return tuple([(axis, stride) for stride, axis in sorted(moving) if shape[axis] != 1])


def common_edge_axes(spec: Spec, dim: int, call: Call) -> EdgeAxes | None:
    """Of a tensor with an edge at each index along `dim`.

    None unless the call meets every edge once, and reduces over none.
    """
    windows = [spec.window(nth, call.shape) for nth in spec.window_numbers]
    axes, count = edge_axes(windows[0], dim, call.shape), 1
    for axis, stride in axes:
        if stride != count or axis - len(call.shape) in call.reduced:
            return None
        count *= call.shape[axis]
    are_alike = all(edge_axes(window, dim, call.shape) == axes for window in windows)
    return axes if are_alike and count == spec.shape[dim] else None


def axes_of(call: Call) -> EdgeAxes | None:
    """All of its lookups have the same. None if it has no lookup."""
    spec = next((spec for spec in call.inputs + call.outputs if spec.lookup), None)
    return spec and spec.lookup and edge_axes(spec.windows[0], spec.lookup.dim, call.shape)


def through(edges: Spec, call: Call, table: Spec, lookup: Lookup) -> Spec:
    """The table, read or written where the call had that tensor of edges."""
    return table._replace(windows=tuple(edges.window(nth, call.shape) for nth in edges.window_numbers), lookup=lookup)


def copying(edges: Spec, dtype: torch.dtype, device: torch.device) -> Call:
    """A call that copies a tensor of edges. With a lookup on either side, it is a gather or a scatter."""
    graph = Graph()
    output = Spec(edges.shape, dense_strides(edges.shape), dtype)
    formula = graph.finish([[graph.input(0, edges.dtype)]])
    return Call(formula, edges.shape, (edges,), (output,), device, branches=(0,) * dtype.is_floating_point)


def _on_edges(call: Call, nth: int) -> Spec:
    """The tensor of edges for which an input or output stands. Before a scatter adds them up, they are not rounded."""
    spec = (call.inputs + call.outputs)[nth]
    if not spec.lookup:
        return spec
    shape = resized(spec.shape, spec.lookup.dim, call.inputs[spec.lookup.operand].shape[0])
    return Spec(
        shape, dense_strides(shape), spec.dtype if nth < len(call.inputs) else compute_dtype(spec.dtype), spec.windows
    )


def without_lookups(call: Call) -> Call:
    specs = tuple(_on_edges(call, nth) for nth in range(len(call.inputs + call.outputs)))
    return replace(call, inputs=specs[: len(call.inputs)], outputs=specs[len(call.inputs) :])


def moving_alone(call: Call, nth: int) -> Call:
    """The gather or the scatter of one of a call's inputs and outputs. Its second operand is the index."""
    spec, edges = (call.inputs + call.outputs)[nth], _on_edges(call, nth)._replace(windows=())
    assert spec.lookup
    copy = copying(edges, edges.dtype, call.device)
    table, index = through(edges, copy, spec, spec.lookup._replace(operand=1)), call.inputs[spec.lookup.operand]
    if nth < len(call.inputs):
        return replace(copy, inputs=(table, index))
    return replace(copy, inputs=(edges, index), outputs=(table,))


def identity(op: str, dtype: torch.dtype) -> int | float:
    """What a scatter leaves where no edge arrives."""
    if op == "sum":
        return 0
    lowest, highest = (
        (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    )
    return lowest if op == "amax" else highest


def gathered(call: Call, operands: Sequence[Any]) -> list[Any]:
    """The operands of `without_lookups(call)`, by torch operations."""
    return [
        x.index_select(spec.lookup.dim, operands[spec.lookup.operand]) if spec.lookup else x
        for x, spec in zip(operands, call.inputs, strict=True)
    ]


def scattered(edges: Tensor, dim: int, index: Tensor, size: int, op: str) -> Tensor:
    start = edges.new_full(resized(tuple(edges.shape), dim, size), identity(op, edges.dtype))
    if op == "sum":
        return start.index_add(dim, index, edges)
    return start.scatter_reduce(dim, index.long().view(-1, *[1] * (edges.dim() - dim - 1)).expand_as(edges), edges, op)
