"""How programs, Triton's word for thread blocks, cover a space.

Dimensions fall into three groups. A program takes one index of `batch`, one tile along `x_axis`, and a chunk of
`y_axis`, through which it loops a tile at a time. Tiles are indexed [y, x], and either side may lie along memory.
A *run* is the elements along the innermost dimension. A *row* is always a reduction's. See docs/tilings.md.
"""

from typing import NamedTuple

from ..sizes import gcd
from .space import Axis, Space, is_constant, is_linear, length
from .tuning import TABLE

WARP = 32
PREFETCH_BYTES = 1 << 15  # of a program's shared memory, which leaves room for its sums on any GPU
_MULTIPROCESSOR_REGISTERS = 1 << 16
# The longest innermost dimensions that take single elements in place of half a vector, and in place of less than half.
_TINY_RUN_ELEMENTS, _SHORT_RUN_ELEMENTS = 64, 1024


class Tiling(NamedTuple):
    kind: str  # its entry in the tuning table
    batch: Axis
    y_axis: Axis
    x_axis: Axis
    y_tile: int
    x_tile: int
    warps: int
    parts: int = 0  # programs that divide the tiles along y among them; 0 for one program a tile
    limit: int | None = None  # the elements that exist, where the last vector or folded run is only partly filled
    peeled: int | None = None  # where runs along y start anywhere: the port whose unaligned ends get a tile apart
    peel_width: int = 1  # with a peel, the elements of a vector: the other tiles take a multiple of so many along y
    shifted: int | None = None  # where runs along x start anywhere: the port that is read from each one's first vector
    overlap: int = 0  # of neighbouring tiles along x, which leaves room for that shift
    depth: int = 1  # the innermost dimension of x, if outputs may keep it and sum over the rest of x; else 1
    reduces: tuple[int, ...] = ()  # the sides of the tile that a formula's reductions span: 0 for y, 1 for x
    walks: bool = False  # whether a row of those reductions spans several tiles

    @property
    def y_tiles(self) -> int:
        return ceil_div(length(self.y_axis) // self.peel_width * self.peel_width, self.y_tile)

    @property
    def chunks(self) -> int:
        """How many programs divide the y axis."""
        return self.parts or self.y_tiles

    @property
    def shares_rows(self) -> bool:
        """Whether several programs each reduce a part of one row."""
        return self.walks and self.chunks > 1

    @property
    def x_tiles(self) -> int:
        return ceil_div(length(self.x_axis), self.x_tile - self.overlap)

    @property
    def programs(self) -> int:
        return length(self.batch) * self.chunks * self.x_tiles

    @property
    def registers(self) -> int | None:
        """A thread's share, where we fix how many run at once. The assembler would spill to make room for more."""
        return (
            min(255, _MULTIPROCESSOR_REGISTERS // (TABLE[self.kind].warps * WARP))
            if self.kind == "held_summed"
            else None
        )

    @property
    def edge_height(self) -> int:
        """Of the tile for a peel's ends. Triton lays a held tile out alike, so each thread must get an element."""
        is_held = self.reduces and not self.walks
        return max(2 * self.peel_width, self.warps * WARP // self.x_tile if is_held else 0)

    @property
    def loops(self) -> bool:
        """Whether a program may take several tiles. A finishing kernel always may, so that all sums share it."""
        return self.y_tiles > self.chunks or self.kind == "finish"

    def stages(self, space: Space) -> int:
        """How many tiles the loop along y holds at once. Those that it prefetches wait in shared memory."""
        prefetched = self.tile_bytes(space) if self.loops else 0
        return min(TABLE[self.kind].stages, 1 + PREFETCH_BYTES // prefetched) if prefetched else 1

    def tile_bytes(self, space: Space) -> int:
        """Of the inputs that fill a tile."""
        walked = [p for p in space.loaded if not (is_constant(self.y_axis, p) or is_constant(self.x_axis, p))]
        return self.y_tile * self.x_tile * sum(space.ports[p].dtype.itemsize for p in walked)

    def access_width(self, space: Space, port: int) -> int:
        """Elements that one load or store of a port moves."""
        if self.kind == "finish":
            return 1
        width, is_large = self._possible_width(space, port), port in space.large
        is_part = width < min(space.vector, space.ports[port].aligned_elements)  # of a vector
        # Each width is another kernel for each size of tile, and short runs have many sizes.
        longest = _TINY_RUN_ELEMENTS if 2 * width >= space.vector else _SHORT_RUN_ELEMENTS
        if is_part and (space.is_small() or (self.y_axis and (space.dims[0].size <= longest or not is_large))):
            return 1
        if is_large:
            return width
        return min(width, max(self.access_width(space, large) for large in space.large))

    def _possible_width(self, space: Space, port: int) -> int:
        own = space.ports[port]
        if self.peeled is not None:
            gaps = [dim.strides[port] - dim.strides[self.peeled] for dim in (*self.x_axis, *self.batch)]
            lead = space.ports[self.peeled]
            aligned = gcd(own.aligned_elements, lead.aligned_elements, own.start - lead.start, *gaps)
            return gcd(space.vector, aligned) if self.y_axis[0].strides[port] == 1 else 1
        if self.shifted is not None:
            is_alike = all(dim.strides[port] == dim.strides[self.shifted] for dim in (*self.y_axis, *self.x_axis))
            return gcd(space.vector, own.aligned_elements) if is_alike and own.start % space.vector == 0 else 1
        for axis, other, tile in ((self.x_axis, self.y_axis, self.x_tile), (self.y_axis, self.x_axis, self.y_tile)):
            if axis and axis[0].strides[port] == 1:
                run, across = (axis, ()) if is_linear(axis, port) else (axis[:1], axis[1:])
                whole = 0 if self.limit is not None and run is self.x_axis else length(run)
                strides = (dim.strides[port] for dim in (*across, *other, *self.batch))
                return gcd(space.vector, own.aligned_elements, own.start, tile, whole, *strides)
        return 1

    def kept_x_dims(self, port: int) -> Axis | None:
        """The dimensions of x that an output keeps, or None if a tile does not sum it over any."""
        if is_constant(self.x_axis, port):
            return ()
        sums = self.depth > 1 and is_constant(self.x_axis[1:], port) and not is_constant(self.y_axis, port)
        return self.x_axis[:1] if sums else None

    def partial_elements(self, port: int) -> int:
        """The size of the partial sums that a summed output needs, or 0 if one launch completes it."""
        count, complete, kept = 1, True, self.kept_x_dims(port) or ()
        x_axis = self.x_axis[len(kept) :]
        for axis, parts in ((self.batch + kept, None), (self.y_axis, self.chunks), (x_axis, self.x_tiles)):
            if parts and is_constant(axis, port):
                count, complete = count * parts, complete and parts == 1
            else:
                count, complete = count * length(axis), complete and all(dim.strides[port] for dim in axis)
        return 0 if complete else count


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
