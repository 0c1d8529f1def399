"""Choose a tiling for each kind of layout."""

import itertools
import math
from collections.abc import Iterator

from .space import VECTOR_BYTES, Axis, Dim, Space, elements, is_constant, is_linear, length, merged
from .tile_sizes import TILES_WORTH_A_LAUNCH, area_of, deepened, filled, folded, peeled, shifted, tiled
from .tiling import WARP, Tiling, ceil_div
from .tuning import TABLE

_MIN_PLANE_ELEMENTS = 1024  # a smaller transposed plane cannot fill a tile, and the cache serves its scattered loads
_MIN_SHARING_RUNS = 4  # that make it worth holding their common operands in registers
_MIN_SUMMED_TILES = 4  # of a program that sums, to pay for its own loads and its reduction
_MIN_SUMMED_TERMS = 8  # behind each partial sum, however few programs that leaves
_PARTIAL_TRAFFIC_SHARE, _FREE_PARTIAL_BYTES = 0.015, 1 << 18  # partial sums may take the larger of these
_FREE_SCRATCH_ELEMENTS = 1 << 15  # which cost less than another launch
_MAX_PARTIAL_SUMS = 1 << 15  # behind one element, which a single program finishes
_FEW_PARTIAL_SUMS = 8  # which one thread adds up
_MANY_SUMS = 4096  # of few parts each, above which the usual tile would fill the GPU with idle threads
_MAX_SHIFTED_ELEMENTS = 64  # of a run. Peeling would take too much of so short a one for its ends
_MIN_SHIFTED_RUNS = 32  # to pay for shifting their totals back
_LONG_RUN_ELEMENTS = 2048  # which fill a program


def choose_map(space: Space) -> Tiling:
    count = length(space.dims)
    special = not space.is_small() and len(space.dims) > 1 and (_transposing(space) or _broadcasting(space))
    return special or tiled("map", space, (), (), space.dims, count if count % space.vector else None)


def _transposing(space: Space) -> Tiling | None:
    """For a large tensor that lies in another order than the space."""
    inner, rest = space.dims[0], space.dims[1:]
    for port in space.large:
        own = next((dim for dim in rest if dim.strides[port] == 1), None)
        if own and inner.strides[port] > 1 and own.size >= max(space.vector, _MIN_PLANE_ELEMENTS / inner.size):
            return tiled("transpose", space, without(rest, (own,)), (own,), (inner,))
    return None


def _broadcasting(space: Space) -> Tiling | None:
    """For operands that one flat index would load again and again."""
    dims, vector, (width, strides) = space.dims, space.vector, space.dims[0]
    broadcast = [port for port in range(len(space.ports)) if not is_linear(dims, port)]
    if width % vector and dims[-1].size >= 64 and all(is_constant(dims[-1:], port) for port in broadcast):
        # Finding a small operand's elements one by one is dear, so several runs share the work.
        grouping = ((), dims[-1:], dims[:-1])
        return folded("folded_broadcast", space, *grouping) or tiled("folded_broadcast", space, *grouping)
    shared = tuple(port for port in broadcast if strides[port] and port not in space.large)
    y_axis = summed_by(dims, shared)
    is_worth_sharing = _MIN_SHARING_RUNS <= length(y_axis) <= length(dims) // _MIN_PLANE_ELEMENTS
    if width % vector == 0 and len(shared) > 1 and is_worth_sharing:
        # Loaded again for each run, such operands as a rotary's cos and sin would double the requests.
        return tiled("repeat", space, (), y_axis, without(dims, y_axis))
    along_run = sum(strides[port] == 0 for port in broadcast)  # operands that do not change
    if width >= _LONG_RUN_ELEMENTS and along_run > (width % vector == 0):
        # A program stays within one run, and loads those operands once.
        tiling = tiled("run", space, dims[1:], dims[:1], ())
        return (width % vector and peeled(space, filled(space, tiling))) or tiling
    if width % vector or not along_run:
        return None
    # Each vector gets a y of its own, so that an operand that is constant along it is loaded once.
    vectors = Dim(width // vector, tuple(stride * vector for stride in strides))
    return tiled("map", space, (), merged((vectors, *dims[1:])), (Dim(vector, strides),))


def choose_sum(space: Space, multiprocessors: int) -> Tiling:
    candidates = [_divided(space, tiling, multiprocessors) for tiling in _sum_candidates(space)]
    cost = _partial_bytes if space.is_small() else _cost
    return min(candidates, key=lambda tiling: cost(space, tiling))


def choose_finish(space: Space) -> Tiling:
    """Sum partial sums in one launch. All formulas share its three kernels."""
    y_axis = summed_by(space.dims, (-1,))
    x_axis = without(space.dims, y_axis) or (Dim(1, (1,) * len(space.ports)),)  # one sum needs no kernel of its own
    area, run = area_of("finish", space), TABLE["finish"].run_bytes // space.itemsize
    parts, width = length(y_axis), run
    if parts <= 2 * _FEW_PARTIAL_SUMS and length(x_axis) > _MANY_SUMS:
        width = area // _FEW_PARTIAL_SUMS
    elif parts > 4 * max(length(x_axis), area // run):  # narrow tiles give enough programs
        width = 1
    return Tiling("finish", (), y_axis, x_axis, area // width, width, TABLE["finish"].warps, parts=1)


def is_worth_its_partial_sums(space: Space, tiling: Tiling) -> bool:
    most = max(length(space.dims) // 3, _FREE_SCRATCH_ELEMENTS)
    return all(tiling.partial_elements(port) <= most for port in space.summed)


def affordable_parts(space: Space, tiling: Tiling, free_bytes: int = 0) -> int:
    """How many programs may divide the y axis before their partial sums are a noticeable part of the traffic."""
    chunk_bytes = max(1, _partial_bytes(space, tiling._replace(parts=2), along_y=True) // 2)
    return max(free_bytes, math.floor(_PARTIAL_TRAFFIC_SHARE * sum(map(space.bytes, space.large)))) // chunk_bytes


def without(dims: Axis, taken: Axis) -> Axis:
    # By identity: two dimensions of an expanded tensor can be equal.
    return tuple(dim for dim in dims if not any(dim is other for other in taken))


def summed_by(dims: Axis, ports: tuple[int, ...]) -> Axis:
    return tuple(dim for dim in dims if not any(dim.strides[port] for port in ports))


def _sum_candidates(space: Space) -> Iterator[Tiling]:
    """The y axis has dimensions that outputs sum over. Outputs that keep those sum over x."""
    dims, summed = space.dims, tuple(space.summed)
    groups = [summed, *itertools.combinations(summed, 1), *itertools.combinations(summed, 2)]
    shared = [summed_by(dims, group) for group in groups]
    # Leaving an odd innermost dimension to the second launch lets the first use whole vectors.
    shared += [without(y_axis, dims[:1]) for y_axis in shared if dims[0].size % space.vector]
    if dims[0].size % space.vector and not space.is_small():
        yield from filter(None, [_with_aligned_vectors(space)])
    for y_axis in filter(None, dict.fromkeys(shared)):
        rest = without(dims, y_axis)
        kind = "sum_along" if y_axis[0] is dims[0] else "sum_across"
        others = tuple(port for port in summed if not is_constant(y_axis, port))
        inside = tuple(itertools.takewhile(lambda dim, first=y_axis[0]: dim is not first, dims))  # type: ignore[misc]
        may_fold = bool(inside) and not others and not space.is_small()
        fold = folded("sum_across", space, without(rest, inside), y_axis, inside) if may_fold else None
        if fold and any(fold.access_width(space, port) > 1 for port in space.large):
            yield fold
            if inside[0].size % space.vector == 0:  # it is as wide as those below, and spares their narrower tiles
                continue
        # Where all outputs sum over y, a batch would do no better than a longer x axis, in another kernel.
        for x_axis in dict.fromkeys((summed_by(rest, others), rest, inside if others and inside else rest)):
            yield tiled(kind, space, without(rest, x_axis), y_axis, x_axis)
        crossing = summed_by(rest, others)
        if others and crossing and rest[0] is dims[0] and crossing[0] is not dims[0] and not space.is_small():
            yield from filter(None, [deepened(space, without(rest[1:], crossing), y_axis, crossing)])


def _with_aligned_vectors(space: Space) -> Tiling | None:
    """For sums where the innermost dimension is odd."""
    run, rest = space.dims[:1], space.dims[1:]
    if not all(is_constant(run, port) for port in space.summed):
        return shifted("sum_across", space) if length(rest) >= _MIN_SHIFTED_RUNS else None
    if length(run) + space.vector <= _MAX_SHIFTED_ELEMENTS:
        return shifted("sum_along", space)
    return peeled(space, tiled("sum_along", space, (), run, rest))


def _divided(space: Space, tiling: Tiling, multiprocessors: int) -> Tiling:
    """Give programs chunks of the y axis: enough programs to fill the GPU, and few partial sums."""
    tiles, whole = tiling.y_tiles, tiling._replace(parts=1)
    if tiles <= TILES_WORTH_A_LAUNCH and (space.is_small() or whole.programs >= multiprocessors):
        return whole
    # A sum that keeps some dimensions of x leaves a partial sum for each index of the others.
    counts = (elements(tiling.x_axis, port) for port in space.summed if not is_constant(tiling.x_axis, port))
    kept = min(counts, default=length(tiling.x_axis))
    wanted = min(
        TABLE[tiling.kind].waves * multiprocessors // whole.programs,
        tiles // _MIN_SUMMED_TILES,
        affordable_parts(space, tiling, _FREE_PARTIAL_BYTES),
        _MAX_PARTIAL_SUMS * kept // length(tiling.x_axis),
    )
    parts = max(wanted, ceil_div(multiprocessors, whole.programs))
    return tiling._replace(parts=min(parts, ceil_div(tiles, ceil_div(_MIN_SUMMED_TERMS, tiling.y_tile))))


def _partial_bytes(space: Space, tiling: Tiling, along_y: bool = False) -> int:
    ports = (port for port in space.summed if not along_y or is_constant(tiling.y_axis, port))
    return sum(tiling.partial_elements(port) * max(4, space.ports[port].dtype.itemsize) for port in ports)


def _cost(space: Space, tiling: Tiling) -> float:
    """Bytes moved, weighted by how badly each tensor is accessed and by idle threads."""
    traffic = 0.0
    for port in space.large:
        share = tiling.access_width(space, port) * space.ports[port].dtype.itemsize / VECTOR_BYTES
        if share == 1:
            traffic += space.bytes(port) * (1 if tiling.shifted is None else 1.1)  # its stores are partly narrow
        else:
            coalesced = any(axis and axis[0].strides[port] == 1 for axis in (tiling.y_axis, tiling.x_axis))
            traffic += space.bytes(port) * (1.6 - 0.6 * share if coalesced else 4)
    tiles = tiling.y_tiles * tiling.x_tiles * length(tiling.batch)
    area = max(tiling.y_tile * tiling.x_tile, tiling.warps * WARP * space.vector)
    return traffic * max(1, tiles * area / length(space.dims) / 1.5) ** 0.5 + 3 * _partial_bytes(space, tiling)
