"""Size the tile for a grouping of dimensions, and keep its accesses wide where runs are not aligned."""

from ..sizes import gcd
from .space import VECTOR_BYTES, Axis, Dim, Space, is_constant, is_linear, length, merged
from .tiling import WARP, Tiling, ceil_div, next_power_of_2
from .tuning import TABLE

TILES_WORTH_A_LAUNCH = 8  # a sum this short stays in one program, so that it needs no second launch
_LONG_FORMULA_STEPS = 60  # which keep a thread busy with one vector
_MANY_RUNS = 1024  # enough to fold into whole 32-byte sectors without many partial sums
_MIN_FOLDED_RUNS = 32  # which fill a tile's other side
_COMMON_SIDE_ELEMENTS = 64  # of the tile that small spaces share
_ONE_WAVE_ELEMENTS = 1 << 21  # a vector of halves for each thread that an H100 runs at once


def tiled(kind: str, space: Space, batch: Axis, y_axis: Axis, x_axis: Axis, limit: int | None = None) -> Tiling:
    """Each program gets one tile."""
    tuning, area = TABLE[kind], _area(kind, space)
    if not y_axis:
        return Tiling(kind, batch, y_axis, x_axis, 1, area, tuning.warps, limit=limit)
    is_y_inner = space.dims[0] == y_axis[0]
    inner, outer = (length(y_axis), length(x_axis)) if is_y_inner else (length(x_axis), length(y_axis))
    # Small tensors share one tile, except for a sum along memory that would then need a second launch.
    inner_tile, outer_tile = _COMMON_SIDE_ELEMENTS, _COMMON_SIDE_ELEMENTS // 2
    is_long_sum = is_y_inner and inner > TILES_WORTH_A_LAUNCH * inner_tile
    padding = _padding(inner, inner_tile) * _padding(outer, outer_tile)
    is_free = space.is_small() and length(space.dims) * padding <= _ONE_WAVE_ELEMENTS
    if is_long_sum or space.is_compute_bound or not is_free:
        inner_tile, outer_tile = _fitted(kind, space, inner, outer)
    y_tile, x_tile = (inner_tile, outer_tile) if is_y_inner else (outer_tile, inner_tile)
    return Tiling(kind, batch, y_axis, x_axis, y_tile, x_tile, tuning.warps, limit=limit)


def _fitted(kind: str, space: Space, inner: int, outer: int) -> tuple[int, int]:
    """A tile's sides, along memory and across it. What a short side leaves of the area goes to the other."""
    area = _area(kind, space)
    across = min(next_power_of_2(outer), area // _least_padding(inner, _run(kind, space), 8 * space.vector))
    is_one_vector = kind == "map"
    along = min(inner if is_one_vector else side_for(space, inner), area // across)
    return along, min(next_power_of_2(outer), area // along)


def filled(space: Space, tiling: Tiling) -> Tiling:
    """For a tile without an x axis: a shorter one if the runs fill that better, with fewer warps."""
    tile = _least_padding(length(tiling.y_axis), tiling.y_tile, WARP * space.vector)
    return tiling._replace(y_tile=tile, warps=max(1, tiling.warps * tile // _area(tiling.kind, space)))


def folded(kind: str, space: Space, batch: Axis, y_axis: Axis, x_axis: Axis) -> Tiling | None:
    """Join several runs into one that is a whole number of vectors and, if there are enough, fills whole tiles."""
    (size, strides), *outer = y_axis
    unit = space.vector * (2 if size >= _MANY_RUNS else 1)
    factor = unit // gcd(length(x_axis), unit) if length(x_axis) % space.vector else 1
    fewest = _MANY_RUNS // 4 if batch else _MIN_FOLDED_RUNS  # a batch might otherwise need no partial sums
    while not _fills(length(x_axis) * factor, _run(kind, space)) and size >= 2 * factor * fewest:
        if size % (2 * factor) and (outer or not size % unit):  # a last run that is cut short costs registers
            break
        factor *= 2
    if factor == 1 or size < factor or (size % factor and outer):
        return None
    fewer = Dim(ceil_div(size, factor), tuple(stride * factor for stride in strides))
    limit = size * length(x_axis) if size % factor else None
    return tiled(kind, space, batch, (fewer, *outer), (*x_axis, Dim(factor, strides)), limit)


def peeled(space: Space, tiling: Tiling) -> Tiling | None:
    """Leave the tiles the whole vectors of each run of the innermost dimension, which must be their y axis."""
    lead = max(space.large, key=lambda port: space.ports[port].aligned_elements)
    if tiling.y_axis[0].strides[lead] != 1 or space.is_compute_bound:
        return None
    return tiling._replace(peeled=lead, peel_width=space.vector)


def shifted(kind: str, space: Space) -> Tiling | None:
    """At each y a tile holds one run, and the rest of its first and last vectors."""
    x_axis, y_axis, lead, vector = space.dims[:1], space.dims[1:], space.large[0], space.vector
    if not y_axis or not is_linear(y_axis, lead) or x_axis[0].strides[lead] != 1:
        return None
    if not 2 * vector < x_axis[0].size <= y_axis[0].strides[lead] or space.is_compute_bound:
        return None
    # What a program keeps for each x is shifted once, so all of its tiles must shift alike.
    keeps = any(is_constant(y_axis, port) and not is_constant(x_axis, port) for port in range(len(space.ports)))
    reach, area = x_axis[0].size + vector, _area(kind, space)
    fewest = vector if keeps else 1
    # A run may span several tiles, which overlap by at most a sixteenth.
    tile = min(side_for(space, reach), max(area // fewest, 16 * vector))
    tiling = Tiling(kind, (), y_axis, x_axis, max(fewest, area // tile), tile, TABLE[kind].warps)
    tiling = tiling._replace(shifted=lead, overlap=vector)
    return tiling if all(tiling.access_width(space, port) > 1 for port in space.large) else None


def side_for(space: Space, size: int) -> int:
    """A side of a tile that holds so many elements. Each is another kernel, so the shortest ones share."""
    return max(16 if space.is_small() else 4, next_power_of_2(size))


def deepened(space: Space, batch: Axis, y_axis: Axis, x_axis: Axis) -> Tiling | None:
    """Add a piece of the innermost dimension, which is in none of these groups, to the x axis."""
    (size, strides), area = space.dims[0], _area("sum_across", space)
    depth = gcd(size, min(max(area // next_power_of_2(length(x_axis)), 4 * space.vector), area // 2))
    if depth == 1:
        return None
    x_axis = (Dim(depth, strides), *x_axis)
    batch = merged((Dim(size // depth, tuple(stride * depth for stride in strides)), *batch))
    tile = min(area, next_power_of_2(length(x_axis)))
    return Tiling("sum_across", batch, y_axis, x_axis, area // tile, tile, TABLE["sum_across"].warps, depth=depth)


def area_of(kind: str, space: Space, shares: int = 1) -> int:
    """The elements of a tile, where each thread takes one of so many shares of the table's vectors."""
    each = min(space.vector * max(1, TABLE[kind].vectors // shares), space.thread_elements)
    return min(TABLE[kind].warps * WARP * each, space.largest_tile)


def _area(kind: str, space: Space) -> int:
    """For a formula without reductions."""
    # Many tensors already keep many loads in flight, and need the registers.
    shares = ceil_div(len(space.large) + len(space.summed), 4)
    if space.summed:  # its totals are as large as the tile, so take only what keeps memory busy
        shares = max(shares, sum(not space.ports[port].is_output for port in space.large))
    return area_of(kind, space, TABLE[kind].vectors if len(space.steps) > _LONG_FORMULA_STEPS else shares)


def _least_padding(size: int, largest: int, smallest: int) -> int:
    """The largest of a few tiles that `size` fills."""
    tile = largest
    while tile >= 4 * smallest and not _fills(size, tile):
        tile //= 4
    return tile


def _fills(size: int, tile: int) -> bool:
    return _padding(size, tile) <= 1.125


def _padding(size: int, tile: int) -> float:
    return ceil_div(size, tile) * tile / size


def _run(kind: str, space: Space) -> int:
    """The longest side of a tile along memory."""
    return min(_area(kind, space), TABLE[kind].run_bytes * space.vector // VECTOR_BYTES)
