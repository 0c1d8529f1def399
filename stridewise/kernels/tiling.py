"""How programs cover a space.

Dimensions fall into three groups. A program takes one index of `batch`, one tile of `columns` and a
span of `rows`, which it walks a tile at a time. Either of rows and columns may lie along memory.
"""

import math
from typing import NamedTuple

from .space import VECTOR_BYTES, Axis, Dim, Space, is_constant, is_linear, length, merged
from .tuning import TABLE

WARP = 32
STEPS_WORTH_A_LAUNCH = 8  # a sum this short stays in one program, so that it needs no second launch
_LONG = 60  # steps of a formula that keep a thread busy with one vector
_MANY_ROWS = 1024  # enough to fold into whole 32-byte sectors without many partial sums
_MIN_FOLDED_ROWS = 32  # which fill a tile's other side
PREFETCH_BYTES = 1 << 15  # of a program's shared memory, which leaves room for its sums on any GPU
_MEDIUM = 1 << 20  # elements, which take a few microseconds in any kernel
_SHORT = 256  # elements of the innermost dimension
_COMMON_SIDE = 64  # of a tile, which shorter rows share while their padding costs nothing


class Tiling(NamedTuple):
    kind: str  # its row in the tuning table
    batch: Axis
    rows: Axis
    columns: Axis
    row_tile: int
    column_tile: int
    warps: int
    parts: int = 0  # programs that divide the tiles of rows among them; 0 for one program a tile
    # Where the last vector or folded row is partly filled: the true count of rows times columns.
    limit: int | None = None
    # Where rows lie along memory but start anywhere: the port whose first and last few elements are taken apart.
    peeled: int | None = None
    # Where columns do so: the port that moves each row back to the start of its first vector.
    shifted: int | None = None
    overlap: int = 0  # of neighbouring tiles of columns, which leaves room for that
    # The innermost dimension of the columns, if outputs may keep it and sum over the others; else 1.
    depth: int = 1
    reduces: tuple[int, ...] = ()  # the sides of the tile that a formula's reductions span: 0 for rows, 1 for columns
    walks: bool = False  # whether a row of those reductions spans several tiles

    @property
    def steps(self) -> int:
        return ceil_div(length(self.rows), self.row_tile)

    @property
    def chunks(self) -> int:
        return self.parts or self.steps

    @property
    def shares_rows(self) -> bool:
        """Whether several programs each reduce a part of one row."""
        return self.walks and self.chunks > 1

    @property
    def column_tiles(self) -> int:
        return ceil_div(length(self.columns), self.column_tile - self.overlap)

    @property
    def programs(self) -> int:
        return length(self.batch) * self.chunks * self.column_tiles

    @property
    def thread_elements(self) -> int:
        return ceil_div(self.row_tile * self.column_tile, self.warps * WARP)

    def loops(self, space: Space) -> bool:
        """A short launch that sums is not worth compiling a second time, without the loop."""
        return (
            self.steps > self.chunks or (bool(space.summed) and length(space.dims) <= _MEDIUM) or self.kind == "finish"
        )

    def stages(self, space: Space) -> int:
        """How many tiles the loop over rows holds at once. Those that it prefetches wait in shared memory."""
        if not self.loops(space) or not self.tile_bytes(space):
            return 1
        return min(TABLE[self.kind].stages, 1 + PREFETCH_BYTES // self.tile_bytes(space))

    def tile_bytes(self, space: Space) -> int:
        """Of the inputs that fill a tile."""
        loaded = [p for p, own in enumerate(space.ports) if not (own.is_output or own.is_index)]
        walked = [p for p in loaded if not (is_constant(self.rows, p) or is_constant(self.columns, p))]
        return self.row_tile * self.column_tile * sum(space.ports[p].dtype.itemsize for p in walked)

    def access_width(self, space: Space, port: int) -> int:
        """Elements that one load or store of a port moves."""
        # Each width is another kernel to compile, so a width is given up where it would gain little.
        is_small, is_short = space.is_small(), bool(self.rows) and space.dims[0].size <= _SHORT
        if self.kind == "finish" or (is_small and is_short) or not (port in space.large or self.is_any_wide(space)):
            return 1
        width = self._possible_width(space, port)
        is_partial = width < min(space.lanes, space.ports[port].aligned_elements)
        return 1 if is_partial and (is_small or is_short) else width

    def is_any_wide(self, space: Space) -> bool:
        return any(self.access_width(space, port) > 1 for port in space.large)

    def _possible_width(self, space: Space, port: int) -> int:
        own = space.ports[port]
        if self.peeled is not None:
            gaps = [dim.strides[port] - dim.strides[self.peeled] for dim in self.batch]
            lead = space.ports[self.peeled]
            aligned = math.gcd(own.aligned_elements, lead.aligned_elements, own.start - lead.start, *gaps)
            return math.gcd(space.lanes, aligned) if self.rows[0].strides[port] == 1 else 1
        if self.shifted is not None:
            is_alike = all(dim.strides[port] == dim.strides[self.shifted] for dim in (*self.rows, *self.columns))
            return math.gcd(space.lanes, own.aligned_elements) if is_alike and own.start % space.lanes == 0 else 1
        for axis, other, tile in (
            (self.columns, self.rows, self.column_tile),
            (self.rows, self.columns, self.row_tile),
        ):
            if axis and axis[0].strides[port] == 1:
                run, across = (axis, ()) if is_linear(axis, port) else (axis[:1], axis[1:])
                whole = 0 if self.limit is not None and run is self.columns else length(run)
                strides = (dim.strides[port] for dim in (*across, *other, *self.batch))
                return math.gcd(space.lanes, own.aligned_elements, own.start, tile, whole, *strides)
        return 1

    def kept_columns(self, port: int) -> Axis | None:
        """The dimensions of the columns that an output keeps, or None if a tile does not sum it over any."""
        if is_constant(self.columns, port):
            return ()
        sums = self.depth > 1 and is_constant(self.columns[1:], port) and not is_constant(self.rows, port)
        return self.columns[:1] if sums else None

    def partial_elements(self, port: int) -> int:
        """The size of the partial sums that a summed output needs, or 0 if one launch completes it."""
        count, complete, kept = 1, True, self.kept_columns(port) or ()
        columns = self.columns[len(kept) :]
        for axis, parts in ((self.batch + kept, None), (self.rows, self.chunks), (columns, self.column_tiles)):
            if parts and is_constant(axis, port):
                count, complete = count * parts, complete and parts == 1
            else:
                count, complete = count * length(axis), complete and all(dim.strides[port] for dim in axis)
        return 0 if complete else count


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def tiled(kind: str, space: Space, batch: Axis, rows: Axis, columns: Axis, limit: int | None = None) -> Tiling:
    """Size the tile for a grouping of dimensions. Each program gets one tile of rows."""
    tuning, area = TABLE[kind], area_of(kind, space)
    if not rows:
        return Tiling(kind, batch, rows, columns, 1, area, tuning.warps, limit=limit)
    rows_inner = space.dims[0] == rows[0]
    inner, outer = (length(rows), length(columns)) if rows_inner else (length(columns), length(rows))
    inner_tile, outer_tile = _COMMON_SIDE, _COMMON_SIDE // 2  # which small tensors share, unless it adds a launch
    adds_launch = rows_inner and inner > STEPS_WORTH_A_LAUNCH * inner_tile
    if adds_launch or not space.is_small(_padding(inner, inner_tile) * _padding(outer, outer_tile)):
        inner_tile = _least_padding(inner, _run(kind, space), 8 * space.lanes)
        outer_tile = min(next_power_of_2(outer), area // inner_tile)
        inner_tile = min(inner if kind == "map" else coarse_side(space, inner), area // outer_tile)
        outer_tile = min(next_power_of_2(outer), area // inner_tile)
    row_tile, column_tile = (inner_tile, outer_tile) if rows_inner else (outer_tile, inner_tile)
    return Tiling(kind, batch, rows, columns, row_tile, column_tile, tuning.warps, limit=limit)


def folded(kind: str, space: Space, batch: Axis, rows: Axis, columns: Axis) -> Tiling | None:
    """Join several rows into one that is a whole number of vectors and, if there are enough, fills whole tiles."""
    (size, strides), *outer = rows
    unit = space.lanes * (2 if size >= _MANY_ROWS else 1)
    factor = unit // math.gcd(length(columns), unit) if length(columns) % space.lanes else 1
    while not _fills(length(columns) * factor, _run(kind, space)) and size >= 2 * factor * _MIN_FOLDED_ROWS:
        if size % (2 * factor) == factor:  # a last row that is cut short costs registers
            break
        factor *= 2
    if factor == 1 or size < factor or (size % factor and outer):
        return None
    fewer = Dim(ceil_div(size, factor), tuple(stride * factor for stride in strides))
    limit = size * length(columns) if size % factor else None
    return tiled(kind, space, batch, (fewer, *outer), (*columns, Dim(factor, strides)), limit)


def peeled(kind: str, space: Space) -> Tiling | None:
    """Each program walks one run of the innermost dimension, from its first aligned element."""
    rows, batch = space.dims[:1], space.dims[1:]
    lead = max(space.large, key=lambda port: space.ports[port].aligned_elements)
    if rows[0].strides[lead] != 1 or rows[0].size < WARP * space.lanes // 2:
        return None
    tiling = tiled(kind, space, batch, rows, ())
    tile = _least_padding(rows[0].size, tiling.row_tile, WARP * space.lanes)
    warps = min(tiling.warps, max(1, tile // (WARP * space.lanes * _vectors(kind, space))))
    return tiling._replace(row_tile=tile, column_tile=1, warps=warps, peeled=lead)


def shifted(kind: str, space: Space, area: int = 0) -> Tiling | None:
    """Each row of a tile holds a run of the innermost dimension, and the rest of its first and last vectors."""
    columns, rows, lead, lanes = space.dims[:1], space.dims[1:], space.large[0], space.lanes
    if not rows or not is_linear(rows, lead) or columns[0].strides[lead] != 1:
        return None
    if not 2 * lanes < columns[0].size <= rows[0].strides[lead]:
        return None
    # What a program keeps for each column is shifted once, so all of its tiles must shift alike.
    keeps = any(is_constant(rows, port) and not is_constant(columns, port) for port in range(len(space.ports)))
    tile, area = coarse_side(space, columns[0].size + lanes), area or area_of(kind, space)
    fewest = lanes if keeps and space.summed else 1
    tile = tile if space.reduced else min(tile, max(area // fewest, 16 * lanes))
    tiling = Tiling(kind, (), rows, columns, max(fewest, area // tile), tile, TABLE[kind].warps)
    tiling = tiling._replace(shifted=lead, overlap=lanes)
    return tiling if all(tiling.access_width(space, port) > 1 for port in space.large) else None


def coarse_side(space: Space, size: int) -> int:
    """A side of a tile. Each is another kernel to compile, so up to 1,024 they are powers of 4."""
    side = max(_COMMON_SIDE if space.is_small(_COMMON_SIDE / size) else 4, next_power_of_2(size))
    return side * 2 if side < 1024 and side.bit_length() % 2 == 0 else side


def deepened(space: Space, batch: Axis, rows: Axis, columns: Axis) -> Tiling | None:
    """Add a piece of the innermost dimension, which is in none of these groups, to the columns."""
    (size, strides), area = space.dims[0], area_of("sum_across", space)
    depth = math.gcd(size, min(max(area // next_power_of_2(length(columns)), 4 * space.lanes), area // 2))
    if depth == 1:
        return None
    columns = (Dim(depth, strides), *columns)
    batch = merged((Dim(size // depth, tuple(stride * depth for stride in strides)), *batch))
    tile = min(area, next_power_of_2(length(columns)))
    return Tiling("sum_across", batch, rows, columns, area // tile, tile, TABLE["sum_across"].warps, depth=depth)


def area_of(kind: str, space: Space) -> int:
    """Of a tile, in elements."""
    return TABLE[kind].warps * WARP * _vectors(kind, space) * space.lanes


def _vectors(kind: str, space: Space) -> int:
    """Vectors of each large tensor that a thread takes at once."""
    if space.steps > _LONG:
        return 1
    # Many tensors already keep many loads in flight, and need the registers.
    shares = ceil_div(len(space.large) + len(space.summed), 4)
    if space.summed:  # its totals are as large as the tile, so take only what keeps memory busy
        shares = max(shares, sum(not space.ports[port].is_output for port in space.large))
    return max(1, TABLE[kind].vectors // shares)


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
    return min(area_of(kind, space), TABLE[kind].run_bytes * space.lanes // VECTOR_BYTES)
