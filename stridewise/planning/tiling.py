"""How programs cover a space.

Dimensions fall into three groups. A program takes one index of `batch`, one tile of `columns` and a
span of `rows`, which it walks a tile at a time. Either of rows and columns may lie along memory.
"""

from typing import NamedTuple

from ..sizes import gcd
from .space import Axis, Space, is_constant, is_linear, length
from .tuning import TABLE

WARP = 32
PREFETCH_BYTES = 1 << 15  # of a program's shared memory, which leaves room for its sums on any GPU
_REGISTERS = 1 << 16  # of a multiprocessor
# The longest innermost dimensions that take single elements in place of half a vector, and in place of less than half.
_TINY_RUN_ELEMENTS, _SHORT_RUN_ELEMENTS = 64, 1024


class Tiling(NamedTuple):
    kind: str  # its row in the tuning table
    batch: Axis
    rows: Axis
    columns: Axis
    row_tile: int
    column_tile: int
    warps: int
    parts: int = 0  # programs that divide the tiles of rows among them; 0 for one program a tile
    # Where the last vector or folded row may be partly filled: the true count of rows times columns.
    limit: int | None = None
    # Where rows lie along memory but start anywhere: the port whose first and last few elements are taken apart.
    peeled: int | None = None
    grain: int = 1  # with a peel, the elements of a vector: the other tiles take a multiple of so many rows
    # Where columns start anywhere: the port that moves each row back to the start of its first vector.
    shifted: int | None = None
    overlap: int = 0  # of neighbouring tiles of columns, which leaves room for that
    # The innermost dimension of the columns, if outputs may keep it and sum over the others; else 1.
    depth: int = 1
    reduces: tuple[int, ...] = ()  # the sides of the tile that a formula's reductions span: 0 for rows, 1 for columns
    walks: bool = False  # whether a row of those reductions spans several tiles

    @property
    def steps(self) -> int:
        return ceil_div(length(self.rows) // self.grain * self.grain, self.row_tile)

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

    @property
    def registers(self) -> int | None:
        """A thread's share, where we fix how many run at once. The assembler would spill to make room for more."""
        return min(255, _REGISTERS // (TABLE[self.kind].warps * WARP)) if self.kind == "held_summed" else None

    @property
    def edge_rows(self) -> int:
        """Of the tile for a peel's ends. Triton lays a held tile out alike, so each thread must get an element."""
        is_held = self.reduces and not self.walks
        return max(2 * self.grain, self.warps * WARP // self.column_tile if is_held else 0)

    @property
    def loops(self) -> bool:
        """Whether a program may take several tiles. A finishing kernel always may, so that all sums share it."""
        return self.steps > self.chunks or self.kind == "finish"

    def stages(self, space: Space) -> int:
        """How many tiles the loop over rows holds at once. Those that it prefetches wait in shared memory."""
        prefetched = self.tile_bytes(space) if self.loops else 0
        return min(TABLE[self.kind].stages, 1 + PREFETCH_BYTES // prefetched) if prefetched else 1

    def tile_bytes(self, space: Space) -> int:
        """Of the inputs that fill a tile."""
        loaded = [p for p, own in enumerate(space.ports) if not (own.is_output or own.is_index)]
        walked = [p for p in loaded if not (is_constant(self.rows, p) or is_constant(self.columns, p))]
        return self.row_tile * self.column_tile * sum(space.ports[p].dtype.itemsize for p in walked)

    def access_width(self, space: Space, port: int) -> int:
        """Elements that one load or store of a port moves."""
        if self.kind == "finish":
            return 1
        width = self._possible_width(space, port)
        is_part = width < min(space.lanes, space.ports[port].aligned_elements)  # of a vector
        # Each width is another kernel for each size of tile, and short runs have many sizes.
        longest = _TINY_RUN_ELEMENTS if 2 * width >= space.lanes else _SHORT_RUN_ELEMENTS
        if is_part and (space.is_small() or (self.rows and space.dims[0].size <= longest)):
            return 1
        if port in space.large:
            return width
        if is_part and self.rows:
            return 1
        return min(width, max(self.access_width(space, large) for large in space.large))

    def is_any_wide(self, space: Space) -> bool:
        return any(self.access_width(space, port) > 1 for port in space.large)

    def _possible_width(self, space: Space, port: int) -> int:
        own = space.ports[port]
        if self.peeled is not None:
            gaps = [dim.strides[port] - dim.strides[self.peeled] for dim in (*self.columns, *self.batch)]
            lead = space.ports[self.peeled]
            aligned = gcd(own.aligned_elements, lead.aligned_elements, own.start - lead.start, *gaps)
            return gcd(space.lanes, aligned) if self.rows[0].strides[port] == 1 else 1
        if self.shifted is not None:
            is_alike = all(dim.strides[port] == dim.strides[self.shifted] for dim in (*self.rows, *self.columns))
            return gcd(space.lanes, own.aligned_elements) if is_alike and own.start % space.lanes == 0 else 1
        for axis, other, tile in (
            (self.columns, self.rows, self.column_tile),
            (self.rows, self.columns, self.row_tile),
        ):
            if axis and axis[0].strides[port] == 1:
                run, across = (axis, ()) if is_linear(axis, port) else (axis[:1], axis[1:])
                whole = 0 if self.limit is not None and run is self.columns else length(run)
                strides = (dim.strides[port] for dim in (*across, *other, *self.batch))
                return gcd(space.lanes, own.aligned_elements, own.start, tile, whole, *strides)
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
