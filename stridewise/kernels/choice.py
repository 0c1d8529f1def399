"""Choose a tiling for each kind of layout."""

import itertools
import math
from collections.abc import Iterator

from .space import VECTOR_BYTES, Axis, Dim, Space, is_constant, is_linear, length, merged
from .tiling import WARP, Tiling, ceil_div, deepened, folded, next_power_of_2, peeled, tiled
from .tuning import TABLE

_SMALL = 1 << 15  # elements below which a launch costs more than any layout
_PLANE = 1024  # elements, below which a transposed plane cannot fill a tile and the cache serves its gathers
_STEPS_WORTH_A_LAUNCH = 8  # a sum this short stays in one program, so that it needs no second launch
_MIN_SHARING = 4  # rows that make it worth holding their common operands in registers
_MIN_STEPS = 4  # of a program that sums, to pay for its own loads and its reduction
_MIN_ROWS = 8  # behind each partial sum, however few programs that leaves
_PARTIAL_SHARE, _PARTIAL_FLOOR = 0.015, 1 << 18  # bytes of partial sums: over the traffic, and in any case
_SOFTMAX_TILE_BYTES = 1 << 17  # of a program's registers, for values that wait for the row's total


def choose_map(space: Space) -> Tiling:
    dims, count = space.dims, length(space.dims)
    if count > _SMALL and len(dims) > 1:
        for port in space.large:
            across = next((dim for dim in dims[1:] if dim.strides[port] == 1), None)
            if (
                across
                and dims[0].strides[port] > 1
                and across.size >= space.lanes
                and across.size * dims[0].size >= _PLANE
            ):
                return tiled("transpose", space, _without(dims[1:], (across,)), (across,), dims[:1])
        gathered = [port for port in range(len(space.ports)) if not is_linear(dims, port)]
        if dims[0].size % space.lanes and dims[-1].size >= 64 and all(is_constant(dims[-1:], p) for p in gathered):
            # Finding a small operand's elements one by one is dear, so several rows share the work.
            grouping = ((), dims[-1:], dims[:-1])
            return folded("repeat", space, *grouping) or tiled("repeat", space, *grouping)
        (width, strides), lanes = dims[0], space.lanes
        shared = tuple(port for port in gathered if strides[port] and port not in space.large)
        rows = _summed_by(dims, shared)
        if (
            width % lanes == 0
            and len(shared) > 1
            and length(rows) >= _MIN_SHARING
            and length(dims) >= _PLANE * length(rows)
        ):
            # Loaded again for each row, such operands as a rotary's cos and sin would double the requests.
            return tiled("repeat", space, (), rows, _without(dims, rows))
        if width % lanes == 0 and any(strides[port] == 0 for port in gathered):
            # Each vector is a row of its own, so that an operand that is constant along it is loaded once.
            vectors = Dim(width // lanes, tuple(stride * lanes for stride in strides))
            return tiled("map", space, (), merged((vectors, *dims[1:])), (Dim(lanes, strides),))
    return tiled("map", space, (), (), dims, count if count % space.lanes else None)


def choose_sum(space: Space, multiprocessors: int) -> Tiling:
    candidates = [_split_rows(space, tiling, multiprocessors) for tiling in _sum_candidates(space)]
    if length(space.dims) <= _SMALL:
        return min(candidates, key=lambda tiling: _partial_bytes(space, tiling))
    return min(candidates, key=lambda tiling: _cost(space, tiling))


def choose_finish(space: Space, multiprocessors: int) -> Tiling:
    """Sum partial sums in one launch: narrow tiles, so that there are enough programs."""
    rows = _summed_by(space.dims, (-1,))
    columns = _without(space.dims, rows)
    tiling = tiled("finish", space, (), rows, columns)
    narrow = next_power_of_2(ceil_div(length(columns), multiprocessors))
    if narrow < tiling.column_tile and length(rows) > tiling.row_tile:
        tiling = tiling._replace(row_tile=tiling.row_tile * tiling.column_tile // narrow, column_tile=narrow)
    return tiling._replace(span=length(rows))


def choose_softmax(space: Space, rows: Axis, values: int) -> Tiling:
    """Keep whole rows, of `values` numbers an element, in registers if they fit; else read them twice."""
    tuning, columns = TABLE["softmax"], _without(space.dims, rows)
    itemsize = max(4, space.ports[-1].dtype.itemsize)
    capacity = _SOFTMAX_TILE_BYTES // itemsize // values
    strided = any(rows[0].strides[port] > 1 for port in space.large)
    column_tile = min(next_power_of_2(length(columns)), tuning.run_bytes // itemsize) if strided else 1
    row_tile = max(next_power_of_2(length(rows)), 16)
    whole = Tiling("softmax", (), rows, columns, row_tile, column_tile, tuning.warps, length(rows))
    if strided or any(whole.access_width(space, port) < space.lanes for port in space.large):
        capacity //= 2  # their many addresses take the other half of the registers
    if row_tile * column_tile > capacity:
        row_tile = capacity // 4 // column_tile
    area = max(row_tile * column_tile, tuning.warps * WARP * tuning.vectors * space.lanes)
    warps = min(16, max(tuning.warps, area * itemsize * values // (WARP * 128)))
    return whole._replace(row_tile=row_tile, column_tile=area // row_tile, warps=warps)


def _without(dims: Axis, taken: Axis) -> Axis:
    # By identity: two dimensions of an expanded tensor can be equal.
    return tuple(dim for dim in dims if not any(dim is other for other in taken))


def _summed_by(dims: Axis, ports: tuple[int, ...]) -> Axis:
    return tuple(dim for dim in dims if not any(dim.strides[port] for port in ports))


def _sum_candidates(space: Space) -> Iterator[Tiling]:
    """Walk dimensions that outputs sum over as rows; outputs that keep those sum over the columns."""
    dims, summed = space.dims, tuple(space.summed)
    groups = [summed, *itertools.combinations(summed, 1), *itertools.combinations(summed, 2)]
    shared = [_summed_by(dims, group) for group in groups]
    # Leaving an odd innermost dimension to the second launch lets the first use whole vectors.
    shared += [_without(rows, dims[:1]) for rows in shared if dims[0].size % space.lanes]
    if dims[0].size % space.lanes and length(dims) > _SMALL and all(is_constant(dims[:1], port) for port in summed):
        yield from filter(None, [peeled(space)])
    for rows in filter(None, dict.fromkeys(shared)):
        rest = _without(dims, rows)
        kind = "sum_along" if rows[0] is dims[0] else "sum_across"
        others = tuple(port for port in summed if not is_constant(rows, port))
        inside = tuple(itertools.takewhile(lambda dim, first=rows[0]: dim is not first, dims))  # type: ignore[misc]
        for columns in dict.fromkeys((_summed_by(rest, others), rest, inside or rest)):
            yield tiled(kind, space, _without(rest, columns), rows, columns)
        crossing = _summed_by(rest, others)
        if others and crossing and rest[0] is dims[0] and crossing[0] is not dims[0] and length(dims) > _SMALL:
            yield from filter(None, [deepened(space, _without(rest[1:], crossing), rows, crossing)])
        if not others and length(dims) > _SMALL and (length(inside) % space.lanes):
            yield from filter(None, [folded("sum_across", space, _without(rest, inside), rows, inside)])


def _split_rows(space: Space, tiling: Tiling, multiprocessors: int) -> Tiling:
    """Give programs spans of rows: enough programs to fill the GPU, and few partial sums."""
    steps = ceil_div(length(tiling.rows), tiling.row_tile)
    whole = tiling._replace(span=steps * tiling.row_tile)
    if steps <= _STEPS_WORTH_A_LAUNCH and (length(space.dims) <= _SMALL or whole.programs >= multiprocessors):
        return whole
    halves = tiling._replace(span=ceil_div(steps, 2) * tiling.row_tile)
    chunk_bytes = max(1, _partial_bytes(space, halves, along_rows=True) // 2)
    budget = max(_PARTIAL_FLOOR, int(_PARTIAL_SHARE * sum(map(space.bytes, space.large))))
    wanted = min(
        TABLE[tiling.kind].waves * multiprocessors // whole.programs, steps // _MIN_STEPS, budget // chunk_bytes
    )
    chunks = max(wanted, ceil_div(multiprocessors, whole.programs))
    span = ceil_div(steps, chunks)
    if ceil_div(steps, span) * whole.programs < multiprocessors:
        span = max(1, span - 1)
    return tiling._replace(span=max(span, ceil_div(_MIN_ROWS, tiling.row_tile)) * tiling.row_tile)


def _partial_bytes(space: Space, tiling: Tiling, along_rows: bool = False) -> int:
    ports = (port for port in space.summed if not along_rows or is_constant(tiling.rows, port))
    return sum(tiling.partial_elements(port) * max(4, space.ports[port].dtype.itemsize) for port in ports)


def _cost(space: Space, tiling: Tiling) -> float:
    """Bytes moved, weighted by how badly each tensor is accessed and by idle threads."""
    traffic = 0.0
    for port in space.large:
        if tiling.access_width(space, port) * space.ports[port].dtype.itemsize == VECTOR_BYTES:
            traffic += space.bytes(port)
        else:
            coalesced = any(axis and axis[0].strides[port] == 1 for axis in (tiling.rows, tiling.columns))
            traffic += space.bytes(port) * (1.5 if coalesced else 4)
    steps = ceil_div(length(tiling.rows), tiling.row_tile) * tiling.column_tiles * length(tiling.batch)
    area = max(tiling.row_tile * tiling.column_tile, tiling.warps * WARP * space.lanes)
    return traffic * math.sqrt(max(1, steps * area / length(space.dims) / 1.5)) + 3 * _partial_bytes(space, tiling)
