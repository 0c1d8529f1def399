"""The kernel of a call that gathers or scatters. planning/edge_launch.py describes its lanes, runs and arguments.

Its indices have been checked, so it reads and writes within bounds. It uses no atomics.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..planning.arguments import Reduction
from ..planning.edge_launch import EdgeLayout, Pointers, Runs
from .arithmetic import maximum, minimum
from .indexing import store
from .language import convert, device_function, loop_bound
from .reducing import held_statistics


class Lanes(NamedTuple):
    """What has one value for each lane is a vector. As a column, Triton would load it once for each of the tile's."""

    run: tl.tensor
    within_run: tl.tensor
    exists: tl.tensor
    xs: tl.tensor
    x_mask: tl.tensor


class Edge(NamedTuple):
    """The one that each lane is at."""

    exists: tl.tensor
    number: tl.tensor
    key: tl.tensor  # -1 past the end of the run


@triton.jit
def edge_kernel(
    pointers: tl.tuple,
    scalars: tl.tuple,
    layouts: tl.tuple,
    runs: Runs,
    at: Pointers,
    reduction: Reduction,
    FORMULA: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LANES: tl.constexpr,
    COLUMNS: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    lane = (program // runs.blocks).to(tl.int64) * LANES + tl.arange(0, LANES)
    # All ports take vectors of one length, so that no tile has to change its layout.
    xs = tl.max_contiguous((program % runs.blocks) * COLUMNS + tl.arange(0, COLUMNS), VECTOR)[None, :]
    run = lane // runs.lanes
    lanes = Lanes(run, lane - run * runs.lanes, run < runs.total, xs, xs < runs.width)
    coords = _coordinates(lanes.within_run, runs.lane_sizes)
    starts, fixed, totals = (), (), ()
    for p in tl.static_range(INPUTS + OUTPUTS):
        starts += (_along(tl.zeros_like(run) + layouts[p].start, coords, layouts[p].lane_strides),)
    for p in tl.static_range(INPUTS):
        if layouts[p].has_edges or layouts[p].lookup >= 0:
            fixed += (run,)  # a placeholder
        else:
            fixed += (_load(pointers[p], starts[p], layouts[p], lanes.exists, lanes),)
    for p in tl.static_range(INPUTS, INPUTS + OUTPUTS):
        totals += (_identity(pointers, layouts[p], p, LANES, COLUMNS),)

    number, key = _edge(pointers, at, runs, lanes, 0)
    first_key, last_key = key, key
    for step in tl.range(loop_bound(runs.length)):
        edge = Edge(key >= 0, number, key)
        number, key = _edge(pointers, at, runs, lanes, step + 1)  # loaded a step ahead
        along = _coordinates(edge.number, runs.edge_sizes)
        values = _load_edge(pointers, layouts, at, starts, fixed, edge, along, lanes)
        mask = edge.exists[:, None] & lanes.x_mask
        statistics = held_statistics((values,), (mask,), runs.width, scalars, reduction)
        results = FORMULA(values, scalars, statistics, mask)
        # Where a key's edges end. The run's first and last keys may have more in other runs.
        ends, is_first = edge.exists & (key != edge.key), edge.key == first_key
        is_whole = (runs.total == 1) | ((key >= 0) & ~is_first)
        last_key = tl.where(edge.exists, edge.key, last_key)
        updated = ()
        for p in tl.static_range(INPUTS, INPUTS + OUTPUTS):
            total, result = totals[p - INPUTS], results[p - INPUTS]
            if layouts[p].sums_x:
                result = tl.sum(tl.where(mask, convert(result, total.dtype), 0), 1, keep_dims=True)
            if layouts[p].carry > 0:
                total = _combined(total, result, edge.exists, layouts[p].combination)
                row = starts[p] + edge.key.to(tl.int64) * layouts[p].row_stride
                _store(pointers[p], row, layouts[p], total, ends & is_whole, lanes)
                _carry(pointers, layouts[p], runs, lanes, tl.where(is_first, 0, 1), total, ends & ~is_whole)
                total = tl.where(ends[:, None], tl.full([], layouts[p].identity, total.dtype), total)
            elif layouts[p].sums_run:
                total = _combined(total, result, edge.exists, 0)
            else:
                row = _along(starts[p], along, layouts[p].edge_strides)
                _store(pointers[p], row, layouts[p], result, edge.exists, lanes)
            updated += (total,)
        totals = updated

    for p in tl.static_range(INPUTS, INPUTS + OUTPUTS):
        if layouts[p].carry > 0:  # a run with one key has nothing for its second place
            _carry(pointers, layouts[p], runs, lanes, 1, totals[p - INPUTS], lanes.exists & (first_key == last_key))
        elif layouts[p].sums_run:
            row = starts[p] + run * layouts[p].row_stride
            _store(pointers[p], row, layouts[p], totals[p - INPUTS], lanes.exists, lanes)
    if at.keys > 0:
        is_leader = lanes.exists & (lanes.within_run == 0) & (program % runs.blocks == 0)
        store(pointers[at.carried_keys] + 2 * run, first_key, is_leader)
        store(pointers[at.carried_keys] + 2 * run + 1, last_key, is_leader)


@device_function
def _edge(pointers: tl.tuple, at: Pointers, runs: Runs, lanes: Lanes, step: tl.tensor) -> tl.tuple:
    position = lanes.run * runs.stride + step * runs.step
    exists = lanes.exists & (position < runs.edges) & (tl.zeros_like(position) + step < runs.length)
    number = tl.load(pointers[at.order] + position, exists, 0) if at.order > 0 else position
    key = tl.load(pointers[at.keys] + position, exists, -1) if at.keys > 0 else tl.where(exists, 0, -1)
    return number, key


@device_function
def _coordinates(index: tl.tensor, sizes: tl.tuple) -> tl.tuple:
    """From the innermost."""
    found = ()
    for d in tl.static_range(len(sizes)):
        found += (index % sizes[d],)
        index = index // sizes[d]
    return found + (index,)


@device_function
def _along(row: tl.tensor, coords: tl.tuple, strides: tl.tuple) -> tl.tensor:
    for d in tl.static_range(len(strides)):
        row += coords[d] * strides[d]
    return row


@device_function
def _load_edge(
    pointers: tl.tuple,
    layouts: tl.tuple,
    at: Pointers,
    starts: tl.tuple,
    fixed: tl.tuple,
    edge: Edge,
    along: tl.tuple,
    lanes: Lanes,
) -> tl.tuple:
    keys, values = (), ()
    for i in tl.static_range(len(at.indices)):
        keys += (tl.load(pointers[at.indices[i]] + edge.number, edge.exists, 0) if at.indices[i] > 0 else edge.key,)
    for p in tl.static_range(len(fixed)):
        if layouts[p].lookup >= 0:
            row = starts[p] + keys[layouts[p].lookup].to(tl.int64) * layouts[p].row_stride
            values += (_load(pointers[p], row, layouts[p], edge.exists, lanes),)
        elif layouts[p].has_edges:
            row = _along(starts[p], along, layouts[p].edge_strides)
            values += (_load(pointers[p], row, layouts[p], edge.exists, lanes),)
        else:
            values += (fixed[p],)
    return values


@device_function
def _load(pointer: tl.tensor, row: tl.tensor, layout: EdgeLayout, exists: tl.tensor, lanes: Lanes) -> tl.tensor:
    """`row` is the offset of each lane's first column."""
    if layout.has_x:
        offsets = row[:, None] + lanes.xs * layout.x_stride
        value = offsets if layout.is_index else tl.load(pointer + offsets, exists[:, None] & lanes.x_mask)
    else:
        value = (row if layout.is_index else tl.load(pointer + row, exists))[:, None]
    return value


@device_function
def _store(
    pointer: tl.tensor, row: tl.tensor, layout: EdgeLayout, value: tl.tensor, exists: tl.tensor, lanes: Lanes
) -> None:
    if layout.has_x:
        store(pointer + (row[:, None] + lanes.xs * layout.x_stride), value, exists[:, None] & lanes.x_mask)
    else:
        store((pointer + row)[:, None], value, exists[:, None])


@device_function
def _carry(
    pointers: tl.tuple,
    layout: EdgeLayout,
    runs: Runs,
    lanes: Lanes,
    place: tl.tensor,
    total: tl.tensor,
    exists: tl.tensor,
) -> None:
    row = (2 * lanes.run + place) * runs.lanes + lanes.within_run
    if layout.has_x:
        store(pointers[layout.carry] + ((row * runs.width)[:, None] + lanes.xs), total, exists[:, None] & lanes.x_mask)
    else:
        store((pointers[layout.carry] + row)[:, None], total, exists[:, None])


@device_function
def _identity(
    pointers: tl.tuple, layout: EdgeLayout, PORT: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """In the type in which an output is accumulated."""
    WIDTH: tl.constexpr = COLUMNS if layout.has_x else 1
    if layout.carry > 0:
        total = tl.full((LANES, WIDTH), layout.identity, pointers[layout.carry].dtype.element_ty)
    else:
        total = tl.full((LANES, WIDTH), 0, tl.float64 if pointers[PORT].dtype.element_ty.is_fp64() else tl.float32)
    return total


@device_function
def _combined(total: tl.tensor, result: tl.tensor, exists: tl.tensor, COMBINATION: tl.constexpr) -> tl.tensor:
    result = convert(result, total.dtype)
    if COMBINATION == 0:
        result = total + result
    elif COMBINATION == 1:
        result = maximum(total, result)
    else:
        result = minimum(total, result)
    return tl.where(exists[:, None], result, total)
