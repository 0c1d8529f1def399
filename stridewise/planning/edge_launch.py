"""One launch of `kernels/edge_kernel.py`, with its arguments.

A tile's rows are *lanes*. Each walks a *run* of edges, at one index of the features that are not the tile's columns.
A scatter's lanes walk equal runs of the edges sorted by their keys, and store a total when the key changes. A run's
first and last totals may be incomplete. Those are *carried*: they form a shorter sorted list for another launch.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..formula.call import Lookup
from ..formula.dtypes import compute_dtype
from ..formula.edges import identity
from ..formula.graph import Formula, Graph
from ..formula.shapes import Shape
from .arguments import Integer, Runtime
from .passes import Pass, passes
from .space import VECTOR_BYTES, Axis, Dim, Port, length
from .tiling import ceil_div

RUN_EDGES, CARRIED_RUN_EDGES = 64, 32  # a run carries two totals, so these bound that traffic
_TILE_ELEMENTS, _MAX_LANES, _MAX_COLUMNS, _THREAD_ELEMENTS = 1024, 128, 256, 8
_COMBINATIONS = ("sum", "amax", "amin")
NO_LOOKUP = -1

Scratch = Callable[[int, torch.dtype], Port]  # adds a tensor of so many elements to the plan


class EdgeLayout(NamedTuple):
    """Where a port's elements lie."""

    start: Integer
    lane_strides: tuple[Integer, ...]
    has_x: bool
    x_stride: Integer
    has_edges: bool
    edge_strides: tuple[Integer, ...]
    lookup: int  # which of the launch's indices gives its row, or `NO_LOOKUP`
    row_stride: Integer  # for partial sums, from one run's to the next
    is_index: bool  # an input whose values are its own offsets
    sums_x: bool = False  # the rest is about outputs
    sums_run: bool = False  # it has a partial sum for each run
    carry: int = 0  # for a scatter, the position of the pointer to what it carries
    combination: int = 0  # among `_COMBINATIONS`
    identity: int | float = 0


class Runs(NamedTuple):
    edges: Runtime
    total: Runtime  # how many there are
    length: Runtime
    stride: Runtime  # in edges, from one run to the next
    step: Runtime  # and within one
    edge_sizes: tuple[Runtime, ...]  # of each edge axis but the outermost
    lanes: Runtime  # for each run
    lane_sizes: tuple[Runtime, ...]  # likewise
    width: Runtime  # the columns
    blocks: Runtime  # tiles along those


class Pointers(NamedTuple):
    """Positions among a launch's pointers, which start with its ports. 0 means that there is none."""

    indices: tuple[int, ...]
    keys: int = 0  # sorted
    order: int = 0  # the edge of each key
    carried_keys: int = 0


class EdgeTiling(NamedTuple):
    programs: int
    lanes: int
    columns: int
    vector: int  # elements
    warps: int
    registers: int | None = None
    kind: str = "edges"


class EdgeLaunch(NamedTuple):
    formula: Formula
    scalars: tuple[int, ...]
    tensors: tuple[Port, ...]  # one for each pointer
    layouts: tuple[EdgeLayout, ...]
    runs: Runs
    pointers: Pointers
    tiling: EdgeTiling
    passes: tuple[Pass, ...]
    bytes: int  # counting each element of a table at most once


class EdgePort(NamedTuple):
    port: Port
    strides: Shape  # over the call's shape. A table's are 0 along the edges
    lookup: Lookup | None = None
    row_stride: int = 0  # see `EdgeLayout`
    rows: int = 0  # of a table
    sums_run: bool = False


class EdgeWork(NamedTuple):
    """What one launch is to do. Its dimensions have a stride for each port."""

    formula: Formula
    scalars: tuple[int, ...]
    ports: Sequence[EdgePort]
    edges: Axis
    lanes: Axis
    column: Dim
    holds: bool  # whether one tile must have all columns
    run_length: int
    indices: dict[int, Port | None]  # by the operand of each that an input reads. None for the one that is sorted
    keys: Port | None = None  # for a scatter
    order: Port | None = None  # None if the edges themselves lie in the order of the keys

    @property
    def runs(self) -> int:
        return ceil_div(length(self.edges), self.run_length)


def launches_for(work: EdgeWork, scratch: Scratch) -> list[EdgeLaunch]:
    """Its own, and those that finish what it carries."""
    tensors = [x.port for x in work.ports]

    def position(port: Port | None) -> int:
        tensors.extend([port] if port else [])
        return len(tensors) - 1 if port else 0

    carried_keys = work.keys and scratch(2 * work.runs, work.keys.dtype)
    indices = tuple(map(position, work.indices.values()))
    pointers = Pointers(indices, *map(position, (work.keys, work.order, carried_keys)))
    layouts, carried = [_layout(work, nth) for nth in range(len(work.ports))], {}
    for nth, (port, _, lookup, *_) in enumerate(work.ports):
        if lookup and port.is_output:
            dtype = compute_dtype(port.dtype) if port.dtype.is_floating_point else torch.int64
            carried[nth] = scratch(_carried_elements(work, nth), dtype)
            combination, start = _COMBINATIONS.index(lookup.op), identity(lookup.op, dtype)
            layouts[nth] = layouts[nth]._replace(carry=position(carried[nth]), combination=combination, identity=start)
    wide = [x.port for x, layout in zip(work.ports, layouts, strict=True) if layout.has_x]
    tiling = _tiling(work, max((x.dtype.itemsize for x in (*wide, *carried.values())), default=VECTOR_BYTES))
    arguments = tuple(tensors), tuple(layouts), _runs(work, tiling), pointers, tiling
    launch = EdgeLaunch(work.formula, work.scalars, *arguments, passes(work.formula), _bytes(work, carried))
    if carried_keys is None or work.runs == 1:
        return [launch]
    return [launch, *launches_for(_finishing(work, carried, carried_keys), scratch)]


def _carried_width(work: EdgeWork, nth: int) -> int:
    return work.column.size if work.column.strides[nth] else 1


def _carried_elements(work: EdgeWork, nth: int) -> int:
    return 2 * work.runs * length(work.lanes) * _carried_width(work, nth)


def _finishing(work: EdgeWork, carried: dict[int, Port], keys: Port) -> EdgeWork:
    """Scatter the carried totals, which lie as (edge, lane, column)."""
    graph, widths = Graph(), [_carried_width(work, nth) for nth in carried]
    formula = graph.finish([[graph.input(nth, port.dtype)] for nth, port in enumerate(carried.values())])

    def along(dim: Dim, inputs: Sequence[int]) -> Dim:
        return Dim(dim.size, (*inputs, *(dim.strides[nth] for nth in carried)))

    edges = Dim(2 * work.runs, (*(length(work.lanes) * width for width in widths), *[0] * len(widths)))
    lanes = [along(dim, [length(work.lanes[:nth]) * width for width in widths]) for nth, dim in enumerate(work.lanes)]
    column = along(work.column, [int(width > 1) for width in widths])
    ports = [EdgePort(port._replace(is_output=False), ()) for port in carried.values()]
    # Their columns have been summed already.
    ports += [work.ports[nth]._replace(port=work.ports[nth].port._replace(is_statistic=True)) for nth in carried]
    return EdgeWork(formula, (), ports, (edges,), tuple(lanes), column, work.holds, CARRIED_RUN_EDGES, {}, keys)


def _layout(work: EdgeWork, nth: int) -> EdgeLayout:
    (port, _, lookup, row_stride, _, sums_run), x_stride = work.ports[nth], work.column.strides[nth]
    vector = work.column.size if x_stride == 1 else 1  # only a vector's alignment is worth another kernel
    return EdgeLayout(
        _runtime(port.start, vector),
        tuple(_runtime(dim.strides[nth], vector) for dim in work.lanes),
        bool(x_stride),
        1 if x_stride == 1 else _runtime(x_stride),
        any(dim.strides[nth] for dim in work.edges),
        tuple(_runtime(dim.strides[nth], vector) for dim in work.edges),
        list(work.indices).index(lookup.operand) if lookup and not port.is_output else NO_LOOKUP,
        _runtime(row_stride, vector),
        port.is_index,
        sums_x=port.is_output and not (x_stride or port.is_statistic),
        sums_run=sums_run,
    )


def _runs(work: EdgeWork, tiling: EdgeTiling) -> Runs:
    count, width = length(work.edges), work.column.size
    # Without a sort, neighbouring lanes read neighbouring edges.
    stride, step = (work.run_length, 1) if work.keys else (1, work.runs)
    return Runs(
        edges=_runtime(count),
        total=_runtime(work.runs),
        length=_runtime(min(work.run_length, count)),
        stride=_runtime(stride),
        step=_runtime(step),
        edge_sizes=tuple(_runtime(dim.size) for dim in work.edges[:-1]),
        lanes=_runtime(length(work.lanes)),
        lane_sizes=tuple(_runtime(dim.size) for dim in work.lanes[:-1]),
        width=_runtime(width, width),
        blocks=Runtime("i32", ceil_div(width, tiling.columns)),
    )


def _runtime(value: int, vector: int = 1) -> Runtime:
    return Runtime("i64", value, math.gcd(value, vector, VECTOR_BYTES))


def _tiling(work: EdgeWork, itemsize: int) -> EdgeTiling:
    columns = 1 << (work.column.size - 1).bit_length()
    columns = columns if work.holds else min(columns, _MAX_COLUMNS)
    lanes = max(1, min(_TILE_ELEMENTS // columns, _MAX_LANES))
    programs = ceil_div(work.runs * length(work.lanes), lanes) * ceil_div(work.column.size, columns)
    warps = max(4, min(16, lanes * columns // (32 * _THREAD_ELEMENTS)))
    return EdgeTiling(programs, lanes, columns, min(columns, VECTOR_BYTES // itemsize), warps)


def _bytes(work: EdgeWork, carried: dict[int, Port]) -> int:
    count = length(work.edges)
    total = count * sum(x.dtype.itemsize for x in (*work.indices.values(), work.keys, work.order) if x)
    for nth, x in enumerate(work.ports):
        own = math.prod(dim.size for dim in work.edges if dim.strides[nth])
        rows = min(count, x.rows) if x.lookup else work.runs if x.sums_run else own
        features = math.prod(dim.size for dim in (*work.lanes, work.column) if dim.strides[nth])
        total += 0 if x.port.is_index else rows * features * x.port.dtype.itemsize
    return total + sum(_carried_elements(work, nth) * port.dtype.itemsize for nth, port in carried.items())
