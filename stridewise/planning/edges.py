"""The launches of a call with lookups (formula/edges.py), which `kernels/edge_kernel.py` runs.

A tile's rows are *lanes*. Each walks a run of edges, at one index of the features that are not the tile's columns.
A scatter's lanes walk equal runs of the edges sorted by their keys, and store a total when the key changes. A run's
first and last totals may be incomplete. Those are *carried*: they form a shorter sorted list for another launch.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..formula.call import Call, Lookup
from ..formula.dtypes import compute_dtype
from ..formula.edges import axes_of, identity
from ..formula.graph import Formula, Graph
from ..formula.shapes import Shape, dense_strides, dimension_order
from .arguments import Integer, Runtime
from .passes import Pass, passes
from .space import VECTOR_BYTES, Dim, Port, merged
from .tiling import ceil_div
from .work import Memory, Work

RUN_EDGES, CARRIED_RUN_EDGES = 64, 32  # a run carries two totals, so these bound that traffic
_TILE_ELEMENTS, _MAX_LANES, _THREAD_ELEMENTS = 1024, 128, 8
_MAX_COLUMNS, _MAX_HELD_COLUMNS = 256, 8192
_COMBINATIONS = ("sum", "amax", "amin")
NO_LOOKUP = -1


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
    bytes: int  # counting a table's elements once


class PartialSums(NamedTuple):
    """A scratch tensor that an ordinary call adds up into a window of an output."""

    scratch: int
    shape: Shape
    output: int
    window: int


class EdgePlan(NamedTuple):
    """Its tensors are the call's operands and outputs, the keys and order of each sorted index, and the scratch."""

    launches: tuple[EdgeLaunch, ...]
    sorted: tuple[int, ...]  # operands
    scratch: tuple[tuple[int, torch.dtype], ...]
    sums: tuple[PartialSums, ...]


class _Placed(NamedTuple):
    port: Port
    strides: Shape  # over the call's shape. A lookup's are 0 along the edges
    lookup: Lookup | None = None
    row_stride: int = 0
    sums_run: bool = False


class _Misfit(Exception):
    pass


def plan_edges(call: Call, memory: Sequence[Memory | None]) -> EdgePlan | None:
    """None if the kernel cannot hold its rows, or cannot make one of its sums."""
    try:
        return _Planner(call, memory).plan()
    except _Misfit:
        return None


class _Planner:
    def __init__(self, call: Call, memory: Sequence[Memory | None]) -> None:
        self.call, self.memory, self.specs = call, memory, call.inputs + call.outputs
        within_rows = [
            own._replace(strides=(*own.strides[: x.lookup.dim], 0, *own.strides[x.lookup.dim + 1 :]))
            if own and x.lookup
            else own
            for own, x in zip(memory, self.specs, strict=True)
        ]
        self.work = Work.of(call, within_rows)
        self.edges = [axis for axis, _ in axes_of(call) or ()]
        self.count = math.prod(call.shape[axis] for axis in self.edges)
        self.features = [axis for axis, size in enumerate(call.shape) if size > 1 and axis not in self.edges]
        self.rows = frozenset(axis for axis in self.features if axis - len(call.shape) in call.reduced)
        self.sorted = list(dict.fromkeys(spec.lookup.operand for spec in call.outputs if spec.lookup))
        self.launches: list[EdgeLaunch] = []
        self.scratch: list[tuple[int, torch.dtype]] = []
        self.sums: list[PartialSums] = []

    def plan(self) -> EdgePlan:
        """Outputs share a launch if they are scattered by one index, and summed over the same features or none."""
        needs = [self._needs(self._placed(*placed)) for placed in self.work.outputs]
        groups: list[tuple[int | None, frozenset[int], list[int]]] = []
        for nth in sorted(range(len(needs)), key=lambda nth: (needs[nth][0] is None, not needs[nth][1])):
            index, summed = needs[nth]
            for position, (own_index, inner, outputs) in enumerate(groups):
                if index in (None, own_index) and (summed == inner or not summed or not inner):
                    groups[position] = own_index, inner or summed, [*outputs, nth]
                    break
            else:
                groups.append((index, summed, [nth]))
        for index, inner, outputs in groups:
            self._add(sorted(outputs), index, inner or self.rows)
        return EdgePlan(tuple(self.launches), tuple(self.sorted), tuple(self.scratch), tuple(self.sums))

    def _placed(self, port: Port, strides: Shape) -> _Placed:
        lookup = None if port.is_index else self.specs[port.tensor].lookup
        if lookup:
            return _Placed(port, strides, lookup, self.memory[port.tensor].strides[lookup.dim])  # type: ignore[union-attr]
        is_still = bool(self.edges) and not any(strides[axis] for axis in self.edges)
        return _Placed(port, strides, sums_run=port.is_output and is_still)

    def _needs(self, output: _Placed) -> tuple[int | None, frozenset[int]]:
        """The index by which the edges must be sorted, and the features that must be the tile's columns."""
        if output.sums_run:
            return None, frozenset()
        summed = frozenset(axis for axis in self.features if not output.strides[axis])
        summed -= self.rows if output.port.is_statistic else frozenset()
        if (summed and self.rows) or not (output.lookup or all(output.strides[axis] for axis in self.edges)):
            raise _Misfit
        return output.lookup and output.lookup.operand, summed

    def _add(self, outputs: Sequence[int], index: int | None, inner: frozenset[int]) -> None:
        work, shape = self.work.only(outputs), self.call.shape
        placed = [self._placed(*x) for x in work.placed]
        length = RUN_EDGES if index is not None or any(x.sums_run for x in placed) else 1
        runs, first = ceil_div(self.count, length), len(placed) - len(outputs)
        for nth, output in enumerate(outputs, first):
            placed[nth] = self._partial_sums(placed[nth], output, runs) if placed[nth].sums_run else placed[nth]
        deciding = sorted(placed, key=lambda x: -sum(bool(x.strides[axis]) for axis in self.features))
        order = [axis for axis in dimension_order(shape, [x.strides for x in deciding]) if axis in self.features]
        columns, lanes = (
            merged(
                [
                    Dim(shape[axis], tuple(x.strides[axis] for x in placed))
                    for axis in order
                    if (axis in inner) == is_inner
                ]
            )
            for is_inner in (True, False)
        )
        if len(columns) > 1 or (columns and columns[0].size > _MAX_HELD_COLUMNS):
            raise _Misfit
        if not inner:
            columns, lanes = lanes[:1], lanes[1:]
        column = columns[0] if columns else Dim(1, (0,) * len(placed))
        edges = merged([Dim(shape[axis], tuple(x.strides[axis] for x in placed)) for axis in self.edges])
        keys = None if index is None else self._tensor(len(self.specs) + 2 * self.sorted.index(index), index)
        self._launch(
            work.formula,
            work.scalars,
            placed,
            _Axes(edges, lanes, column, bool(inner)),
            self.count,
            length,
            keys,
            index,
        )

    def _partial_sums(self, output: _Placed, nth: int, runs: int) -> _Placed:
        port, shape = output.port, list(self.work.statistics_shape if output.port.is_statistic else self.call.shape)
        for axis in self.edges:
            shape[axis] = runs if axis == self.edges[0] else 1
        scratch, strides = self._scratch(math.prod(shape), compute_dtype(port.dtype)), dense_strides(tuple(shape))
        window = sum(x.port.tensor == port.tensor for x in self.work.outputs[:nth])
        self.sums.append(PartialSums(scratch.tensor, tuple(shape), port.tensor - len(self.call.inputs), window))
        own = tuple(stride if axis in self.features and shape[axis] > 1 else 0 for axis, stride in enumerate(strides))
        return _Placed(scratch._replace(is_statistic=port.is_statistic), own, None, strides[self.edges[0]], True)

    def _scratch(self, count: int, dtype: torch.dtype) -> Port:
        self.scratch.append((count, dtype))
        return Port(len(self.specs) + 2 * len(self.sorted) + len(self.scratch) - 1, dtype, is_output=True)

    def _tensor(self, tensor: int, index: int) -> Port:
        return Port(tensor, self.call.inputs[index].dtype, is_output=False)

    def _launch(
        self,
        formula: Formula,
        scalars: tuple[int, ...],
        placed: Sequence[_Placed],
        axes: "_Axes",
        count: int,
        length: int,
        keys: Port | None,
        sorted_by: int | None,
    ) -> None:
        """`keys` are sorted. If they are those of the index `sorted_by`, its order follows them."""
        tensors = [x.port for x in placed]

        def pointer(port: Port) -> int:
            tensors.append(port)
            return len(tensors) - 1

        runs, lanes, width = ceil_div(count, length), math.prod(dim.size for dim in axes.lanes), axes.column.size
        indices = list(dict.fromkeys(x.lookup.operand for x in placed if x.lookup and not x.port.is_output))
        pointers = Pointers(tuple(0 if x == sorted_by else pointer(self._tensor(x, x)) for x in indices))
        if keys:
            order = 0 if sorted_by is None else pointer(Port(keys.tensor + 1, torch.int64, False))
            pointers = pointers._replace(keys=pointer(keys), order=order)
            pointers = pointers._replace(carried_keys=pointer(self._scratch(2 * runs, keys.dtype)))
        layouts, carried = [], {}
        for nth, x in enumerate(placed):
            layout = _layout(x, nth, axes, indices)
            if x.lookup and x.port.is_output:
                dtype = compute_dtype(x.port.dtype) if x.port.dtype.is_floating_point else torch.int64
                carried[nth] = self._scratch(2 * runs * lanes * (width if layout.has_x else 1), dtype)
                combination, start = _COMBINATIONS.index(x.lookup.op), identity(x.lookup.op, dtype)
                layout = layout._replace(carry=pointer(carried[nth]), combination=combination, identity=start)
            layouts.append(layout)
        wide = [x.port for x, layout in zip(placed, layouts, strict=True) if layout.has_x] or tensors[:1]
        wide += carried.values()
        tiling, blocks = _tiling(runs * lanes, width, axes.holds, max(x.dtype.itemsize for x in wide))
        stride, step = (length, 1) if keys else (1, runs)  # without a sort, neighbouring lanes read neighbouring edges
        sizes = [tuple(Runtime("i64", dim.size) for dim in own[:-1]) for own in (axes.edges, axes.lanes)]
        numbers = (*(Runtime("i64", n) for n in (count, runs, min(length, count), stride, step)), sizes[0])
        geometry = Runs._make(
            (*numbers, Runtime("i64", lanes), sizes[1], _runtime(width, width), Runtime("i32", blocks))
        )
        moved = sum(self._bytes(x, nth, axes, count, runs) for nth, x in enumerate(placed))
        moved += sum(
            math.prod(self.scratch[-nth][:1]) * self.scratch[-nth][1].itemsize for nth in range(1, len(carried) + 1)
        )
        moved += count * sum(
            tensors[at].dtype.itemsize for at in (*pointers.indices, pointers.keys, pointers.order) if at
        )
        self.launches.append(
            EdgeLaunch(
                formula, scalars, tuple(tensors), tuple(layouts), geometry, pointers, tiling, passes(formula), moved
            )
        )
        if keys and runs > 1:
            self._add_carried(placed, carried, axes, 2 * runs, tensors[pointers.carried_keys])

    def _add_carried(
        self, placed: Sequence[_Placed], carried: dict[int, Port], axes: "_Axes", count: int, keys: Port
    ) -> None:
        """They lie as (edge, lane, column)."""
        graph, lanes = Graph(), math.prod(dim.size for dim in axes.lanes)
        formula = graph.finish([[graph.input(nth, port.dtype)] for nth, port in enumerate(carried.values())])
        widths = [axes.column.size if axes.column.strides[nth] else 1 for nth in carried]

        def along(dim: Dim, inputs: Sequence[int]) -> Dim:
            return Dim(dim.size, (*inputs, *(dim.strides[nth] for nth in carried)))

        inner = [math.prod(dim.size for dim in axes.lanes[:nth]) for nth in range(len(axes.lanes))]
        axes = _Axes(
            (Dim(count, (*(lanes * width for width in widths), *[0] * len(widths))),),
            tuple(along(dim, [own * width for width in widths]) for dim, own in zip(axes.lanes, inner, strict=True)),
            along(axes.column, [int(bool(axes.column.strides[nth])) for nth in carried]),
            axes.holds,
        )
        inputs = [_Placed(port._replace(is_output=False), ()) for port in carried.values()]
        outputs = [placed[nth]._replace(port=placed[nth].port._replace(is_statistic=True)) for nth in carried]
        self._launch(
            formula, (), inputs + outputs, axes, count, CARRIED_RUN_EDGES, keys._replace(is_output=False), None
        )

    def _bytes(self, placed: _Placed, nth: int, axes: "_Axes", count: int, runs: int) -> int:
        each = math.prod(dim.size for dim in (*axes.lanes, axes.column) if dim.strides[nth])
        if placed.lookup:
            rows = min(count, self.specs[placed.port.tensor].shape[placed.lookup.dim])
        else:
            rows = runs if placed.sums_run else math.prod(dim.size for dim in axes.edges if dim.strides[nth])
        return 0 if placed.port.is_index else rows * each * placed.port.dtype.itemsize


class _Axes(NamedTuple):
    edges: tuple[Dim, ...]
    lanes: tuple[Dim, ...]
    column: Dim
    holds: bool  # whether one tile must have all columns


def _layout(placed: _Placed, nth: int, axes: _Axes, indices: Sequence[int]) -> EdgeLayout:
    port, x_stride = placed.port, axes.column.strides[nth]
    vector = axes.column.size if x_stride == 1 else 1  # only a vector's alignment is worth another kernel

    def strides(dims: Sequence[Dim]) -> tuple[Integer, ...]:
        return tuple(_runtime(dim.strides[nth], vector) for dim in dims)

    return EdgeLayout(
        _runtime(port.start, vector),
        strides(axes.lanes),
        bool(x_stride),
        1 if x_stride == 1 else _runtime(x_stride, 1),
        any(dim.strides[nth] for dim in axes.edges),
        strides(axes.edges),
        indices.index(placed.lookup.operand) if placed.lookup and not port.is_output else NO_LOOKUP,
        _runtime(placed.row_stride, vector),
        port.is_index,
        sums_x=port.is_output and not (x_stride or port.is_statistic),
        sums_run=placed.sums_run,
    )


def _runtime(value: int, vector: int) -> Runtime:
    return Runtime("i64", value, math.gcd(value, vector, VECTOR_BYTES))


def _tiling(lanes: int, width: int, holds: bool, itemsize: int) -> tuple[EdgeTiling, int]:
    """And the number of tiles along the columns."""
    columns = 1 << (width - 1).bit_length()
    columns = columns if holds else min(columns, _MAX_COLUMNS)
    height, blocks = max(1, min(_TILE_ELEMENTS // columns, _MAX_LANES)), ceil_div(width, columns)
    warps = max(4, min(16, height * columns // (32 * _THREAD_ELEMENTS)))
    return EdgeTiling(
        ceil_div(lanes, height) * blocks, height, columns, min(columns, VECTOR_BYTES // itemsize), warps
    ), blocks
