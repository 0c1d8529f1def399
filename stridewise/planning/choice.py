"""Choose a tiling for each kind of layout."""

import itertools
import math
from collections.abc import Iterator

from .space import VECTOR_BYTES, Axis, Dim, Space, elements, is_constant, is_linear, length, merged
from .tile_sizes import STEPS_WORTH_A_LAUNCH, area_of, deepened, filled, folded, peeled, shifted, tiled
from .tiling import WARP, Tiling, ceil_div
from .tuning import TABLE

_PLANE = 1024  # elements, below which a transposed plane cannot fill a tile and the cache serves its gathers
_MIN_SHARING = 4  # rows that make it worth holding their common operands in registers
_MIN_STEPS = 4  # of a program that sums, to pay for its own loads and its reduction
_MIN_ROWS = 8  # behind each partial sum, however few programs that leaves
_PARTIAL_SHARE, _PARTIAL_FLOOR = 0.015, 1 << 18  # bytes of partial sums: over the traffic, and in any case
_SMALL_SCRATCH = 1 << 15  # elements, which cost less than another launch
_MAX_PARTIAL_SUMS = 1 << 15  # behind one element, which a single program finishes
_FEW_PARTS = 8  # partial sums, which one thread adds up
_MANY_SUMS = 4096  # of few parts each, above which the usual tile would fill the GPU with idle threads
_SHIFTED_TILE = 64  # elements along memory. Peeling would take too many of a shorter run for its ends
_MIN_SHIFTED_ROWS = 32  # to pay for shifting their totals back
_LONG_RUN = 2048  # elements along memory that fill a program


def choose_map(space: Space) -> Tiling:
    dims, count = space.dims, length(space.dims)
    if not space.is_small() and len(dims) > 1:
        for port in space.large:
            across = next((dim for dim in dims[1:] if dim.strides[port] == 1), None)
            if (
                across
                and dims[0].strides[port] > 1
                and across.size >= space.lanes
                and across.size * dims[0].size >= _PLANE
            ):
                return tiled("transpose", space, without(dims[1:], (across,)), (across,), dims[:1])
        gathered = [port for port in range(len(space.ports)) if not is_linear(dims, port)]
        if dims[0].size % space.lanes and dims[-1].size >= 64 and all(is_constant(dims[-1:], p) for p in gathered):
            # Finding a small operand's elements one by one is dear, so several rows share the work.
            grouping = ((), dims[-1:], dims[:-1])
            return folded("gather", space, *grouping) or tiled("gather", space, *grouping)
        (width, strides), lanes = dims[0], space.lanes
        shared = tuple(port for port in gathered if strides[port] and port not in space.large)
        rows = summed_by(dims, shared)
        if (
            width % lanes == 0
            and len(shared) > 1
            and length(rows) >= _MIN_SHARING
            and length(dims) >= _PLANE * length(rows)
        ):
            # Loaded again for each row, such operands as a rotary's cos and sin would double the requests.
            return tiled("repeat", space, (), rows, without(dims, rows))
        along_run = sum(strides[port] == 0 for port in gathered)  # operands that do not change
        if width >= _LONG_RUN and along_run > (width % lanes == 0):
            # A program stays within one run, and loads those operands once.
            tiling = tiled("run", space, dims[1:], dims[:1], ())
            return (width % lanes and peeled(space, filled(space, tiling))) or tiling
        if width % lanes == 0 and along_run:
            # Each vector is a row of its own, so that an operand that is constant along it is loaded once.
            vectors = Dim(width // lanes, tuple(stride * lanes for stride in strides))
            return tiled("map", space, (), merged((vectors, *dims[1:])), (Dim(lanes, strides),))
    return tiled("map", space, (), (), dims, count if count % space.lanes else None)


def choose_sum(space: Space, multiprocessors: int) -> Tiling:
    candidates = [_split_rows(space, tiling, multiprocessors) for tiling in _sum_candidates(space)]
    if space.is_small():
        return min(candidates, key=lambda tiling: _partial_bytes(space, tiling))
    return min(candidates, key=lambda tiling: _cost(space, tiling))


def choose_finish(space: Space) -> Tiling:
    """Sum partial sums in one launch. All formulas share its three kernels."""
    rows = summed_by(space.dims, (-1,))
    columns = without(space.dims, rows) or (Dim(1, (1,) * len(space.ports)),)  # one sum needs no kernel of its own
    tuning = TABLE["finish"]
    area, run = area_of("finish", space), tuning.run_bytes // space.itemsize
    parts, width = length(rows), run
    if parts <= 2 * _FEW_PARTS and length(columns) > _MANY_SUMS:
        width = area // _FEW_PARTS
    elif parts > 4 * max(length(columns), area // run):  # narrow tiles give enough programs
        width = 1
    return Tiling("finish", (), rows, columns, area // width, width, tuning.warps, parts=1)


def is_worth_its_partial_sums(space: Space, tiling: Tiling) -> bool:
    return all(tiling.partial_elements(port) <= max(length(space.dims) // 3, _SMALL_SCRATCH) for port in space.summed)


def affordable_parts(space: Space, tiling: Tiling, free_bytes: int = 0) -> int:
    """How many programs may divide the rows before their partial sums are a noticeable part of the traffic."""
    chunk_bytes = max(1, _partial_bytes(space, tiling._replace(parts=2), along_rows=True) // 2)
    return max(free_bytes, math.floor(_PARTIAL_SHARE * sum(map(space.bytes, space.large)))) // chunk_bytes


def without(dims: Axis, taken: Axis) -> Axis:
    # By identity: two dimensions of an expanded tensor can be equal.
    return tuple(dim for dim in dims if not any(dim is other for other in taken))


def summed_by(dims: Axis, ports: tuple[int, ...]) -> Axis:
    return tuple(dim for dim in dims if not any(dim.strides[port] for port in ports))


def _sum_candidates(space: Space) -> Iterator[Tiling]:
    """Walk dimensions that outputs sum over as rows; outputs that keep those sum over the columns."""
    dims, summed = space.dims, tuple(space.summed)
    groups = [summed, *itertools.combinations(summed, 1), *itertools.combinations(summed, 2)]
    shared = [summed_by(dims, group) for group in groups]
    # Leaving an odd innermost dimension to the second launch lets the first use whole vectors.
    shared += [without(rows, dims[:1]) for rows in shared if dims[0].size % space.lanes]
    if dims[0].size % space.lanes and not space.is_small():
        yield from filter(None, [_with_aligned_vectors(space)])
    for rows in filter(None, dict.fromkeys(shared)):
        rest = without(dims, rows)
        kind = "sum_along" if rows[0] is dims[0] else "sum_across"
        others = tuple(port for port in summed if not is_constant(rows, port))
        inside = tuple(itertools.takewhile(lambda dim, first=rows[0]: dim is not first, dims))  # type: ignore[misc]
        may_fold = bool(inside) and not others and not space.is_small()
        fold = folded("sum_across", space, without(rest, inside), rows, inside) if may_fold else None
        if fold and fold.is_any_wide(space):
            yield fold
            if inside[0].size % space.lanes == 0:  # it is as wide as those below, and spares their narrower tiles
                continue
        # Where all outputs sum over these rows, a batch would do no better than more columns, in another kernel.
        for columns in dict.fromkeys((summed_by(rest, others), rest, inside if others and inside else rest)):
            yield tiled(kind, space, without(rest, columns), rows, columns)
        crossing = summed_by(rest, others)
        if others and crossing and rest[0] is dims[0] and crossing[0] is not dims[0] and not space.is_small():
            yield from filter(None, [deepened(space, without(rest[1:], crossing), rows, crossing)])


def _with_aligned_vectors(space: Space) -> Tiling | None:
    """For sums where the innermost dimension is odd."""
    run, rest = space.dims[:1], space.dims[1:]
    if not all(is_constant(run, port) for port in space.summed):
        return shifted("sum_across", space) if length(rest) >= _MIN_SHIFTED_ROWS else None
    if length(run) + space.lanes <= _SHIFTED_TILE:
        return shifted("sum_along", space)
    return peeled(space, tiled("sum_along", space, (), run, rest))


def _split_rows(space: Space, tiling: Tiling, multiprocessors: int) -> Tiling:
    """Give programs spans of rows: enough programs to fill the GPU, and few partial sums."""
    steps, whole = tiling.steps, tiling._replace(parts=1)
    if steps <= STEPS_WORTH_A_LAUNCH and (space.is_small() or whole.programs >= multiprocessors):
        return whole
    # A sum that keeps some dimensions of the columns leaves a partial sum for each index of the others.
    counts = (elements(tiling.columns, port) for port in space.summed if not is_constant(tiling.columns, port))
    kept = min(counts, default=length(tiling.columns))
    wanted = min(
        TABLE[tiling.kind].waves * multiprocessors // whole.programs,
        steps // _MIN_STEPS,
        affordable_parts(space, tiling, _PARTIAL_FLOOR),
        _MAX_PARTIAL_SUMS * kept // length(tiling.columns),
    )
    parts = max(wanted, ceil_div(multiprocessors, whole.programs))
    return tiling._replace(parts=min(parts, ceil_div(steps, ceil_div(_MIN_ROWS, tiling.row_tile))))


def _partial_bytes(space: Space, tiling: Tiling, along_rows: bool = False) -> int:
    ports = (port for port in space.summed if not along_rows or is_constant(tiling.rows, port))
    return sum(tiling.partial_elements(port) * max(4, space.ports[port].dtype.itemsize) for port in ports)


def _cost(space: Space, tiling: Tiling) -> float:
    """Bytes moved, weighted by how badly each tensor is accessed and by idle threads."""
    traffic = 0.0
    for port in space.large:
        share = tiling.access_width(space, port) * space.ports[port].dtype.itemsize / VECTOR_BYTES
        if share == 1:
            traffic += space.bytes(port) * (1 if tiling.shifted is None else 1.1)  # its stores are partly narrow
        else:
            coalesced = any(axis and axis[0].strides[port] == 1 for axis in (tiling.rows, tiling.columns))
            traffic += space.bytes(port) * (1.6 - 0.6 * share if coalesced else 4)
    steps = tiling.steps * tiling.column_tiles * length(tiling.batch)
    area = max(tiling.row_tile * tiling.column_tile, tiling.warps * WARP * space.lanes)
    return traffic * max(1, steps * area / length(space.dims) / 1.5) ** 0.5 + 3 * _partial_bytes(space, tiling)
