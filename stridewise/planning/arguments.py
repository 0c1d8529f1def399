"""A tiling as kernel arguments, each with what the compiler may assume about it.

Triton's own specialization knows only 1 and multiples of 16. Stating the assumptions here gives a
run of 1000 halves its 16-byte accesses, and keeps every other size out of the compiled code.
"""

from typing import Any, NamedTuple

from ..sizes import gcd
from .space import Axis, Dim, Space, is_constant, is_linear, length
from .tiling import Tiling, ceil_div

_INT32_LIMIT = 2**31 - 2**20  # leaves room for a tile's overhang


class Runtime(NamedTuple):
    """A value passed at launch. Anything else in an argument tuple is a compile-time constant."""

    type: str
    value: Any = None
    multiple_of: int = 1


Integer = Runtime | int


class Divisor(NamedTuple):
    """A dimension's size, with the multiplier and shift that divide a 31-bit number by it."""

    size: Runtime
    multiplier: Runtime | None = None  # None where indices need 64 bits
    shift: Runtime | None = None


class TileAxis(NamedTuple):
    """The y axis or the x axis. One index goes through all of its dimensions."""

    size: Runtime
    divisors: tuple[Divisor, ...]  # of each dimension but the outermost
    vector: int  # neighbouring indices that differ only in the innermost dimension
    tile: int
    step: int  # from one tile to the next


class Layout(NamedTuple):
    """Where a port's elements lie. Strides are for an axis's index, and then for each of its coordinates."""

    start: Integer
    grid_strides: tuple[Integer, ...]
    has_y: bool  # if not, an input is the same for every y, and an output is summed over y
    y_strides: tuple[Integer, ...]
    has_x: bool
    x_strides: tuple[Integer, ...]
    depth: int  # the innermost elements of x that an output keeps as it sums over the rest; 1 for none
    depth_stride: Integer
    is_index: bool  # an input whose values are its own offsets
    width: int  # of its vectors, where a `Ragged` tile needs to know; else 1
    is_shifted: bool  # see `Tiling.shifted`
    counts: int  # for an index: how many neighbours count up from a multiple of their number
    counting_side: int  # of the tile, along which they do: 0 for y, 1 for x


class Peel(NamedTuple):
    """For runs along y that start anywhere in a vector."""

    lead: int  # the port whose alignment decides where whole vectors start
    width: int  # of a vector
    widths: tuple[int, ...]  # of each port's accesses
    edge_height: int  # of the tile that takes both ends


class Ragged(NamedTuple):
    """For runs along x that start or end inside a vector."""

    width: int  # of a vector
    is_shifted: bool  # see `Tiling.shifted`
    stride: Integer  # from one run's start to the next, as far as that moves them within a vector
    shortfall: Integer  # of the last run, in elements


class Share(NamedTuple):
    """The tiles along y that a program loops over."""

    tiles: Runtime
    longer: Runtime  # how many programs, from the first, walk one more


class RowTerm(NamedTuple):
    kind: str  # "sum", "amax", "amin" or "peak"
    dtype: Any
    identity: int | float
    exp: Any  # the function, if any, that a sum applies to each distance from the preceding term, a peak


class RowPass(NamedTuple):
    formula: Any  # gives each element's value for each term
    terms: tuple[RowTerm, ...]
    length: int  # of `terms`
    position: Any  # a formula that gives the only element to read, or None to read all


class Reduction(NamedTuple):
    """Triton 3.6 can neither take the `len` of a tuple that holds strings or functions, nor compare it with None."""

    passes: tuple[RowPass, ...]
    length: int  # of `passes`; 0 for a formula without reductions
    formula: Any  # gives the outputs that are statistics
    sides: tuple[int, ...]  # see `Tiling.reduces`
    walks: bool  # whether a row spans several tiles


class Geometry(NamedTuple):
    """The kernels' arguments of these names."""

    layouts: tuple[Layout, ...]
    programs: tuple[Divisor, ...]  # of the grid's dimensions
    y_axis: TileAxis
    x_axis: TileAxis
    share: Share
    ragged: Ragged | None
    peel: Peel | None


def program_axis(tiling: Tiling, ports: int) -> Axis:
    zeros = (0,) * ports
    return (Dim(tiling.x_tiles, zeros), Dim(tiling.chunks, zeros), *tiling.batch)


def geometry(space: Space, tiling: Tiling, programs: Axis) -> Geometry:
    ports = range(len(space.ports))
    dims = (*programs, *tiling.y_axis, *tiling.x_axis)
    reach = [space.ports[p].start + sum((dim.size - 1) * dim.strides[p] for dim in dims) for p in ports]
    overhang = (tiling.stages(space) + 1) * tiling.y_tile
    reach += [length(tiling.y_axis) + overhang, length(tiling.x_axis)]
    index = "i32" if max(reach) < _INT32_LIMIT else "i64"
    accesses = tuple(tiling.access_width(space, port) for port in ports)
    peel = None if tiling.peeled is None else Peel(tiling.peeled, tiling.peel_width, accesses, tiling.edge_height)
    widths = (1,) * len(ports) if peel else accesses  # only the kernel's own arithmetic aligns a peeled start
    ragged, is_shifted = None, tiling.shifted is not None
    if tiling.shifted is not None:
        stride = Runtime(index, tiling.y_axis[0].strides[tiling.shifted] % space.vector)
        ragged = Ragged(space.vector, True, stride, 0)
    elif tiling.limit is not None:
        shortfall = length(tiling.y_axis) * length(tiling.x_axis) - tiling.limit
        ragged = Ragged(space.vector, False, 0, Runtime(index, shortfall))

    def layout(port: int) -> Layout:
        start, width = space.ports[port].start, widths[port]
        kept = tiling.kept_x_dims(port) if space.ports[port].is_output else None
        along_x = not peel and any(dim.strides[port] == 1 for dim in tiling.x_axis[:1])
        y_strides = _strides(tiling.y_axis, port, not along_x, index, 1 if is_shifted else width)
        x_strides = () if kept else _strides(tiling.x_axis, port, True, index, width)
        if peel and y_strides:  # each x has its own origin of y
            x_strides = x_strides or (0,)
        counts = accesses[port] if space.ports[port].is_index else 1
        grid_strides = (_stride(dim.strides[port], False, index, width) for dim in programs)
        return Layout(
            start=Runtime(index, start, width) if start else 0,
            grid_strides=() if is_constant(programs, port) else (0, *grid_strides),
            has_y=bool(y_strides),
            y_strides=y_strides,
            has_x=bool(x_strides),
            x_strides=x_strides,
            depth=tiling.depth if kept else 1,
            depth_stride=_stride(kept[0].strides[port], True, index, width) if kept else 0,
            is_index=space.ports[port].is_index,
            width=width if ragged and y_strides and x_strides else 1,
            is_shifted=is_shifted and bool(x_strides),
            counts=counts,
            counting_side=int(along_x),
        )

    def tile_axis(axis: Axis, tile: int, step: int) -> TileAxis:
        size, multiple, vector = length(axis), 1, 1
        if axis and not is_shifted and any(axis[0].strides[p] == 1 and widths[p] > 1 for p in ports):
            multiple = gcd(size, max(widths)) if tiling.limit is None else 1  # a limit has masks of its own
            vector = gcd(axis[0].size, space.vector, tile) if len(axis) > 1 else 1
            # Coordinates that are found once for every y, or in a short launch, are not worth another kernel.
            is_cheap = (axis is tiling.x_axis and tiling.y_axis) or space.is_small()
            is_needed = vector == space.vector and not all(is_linear(axis, p) for p in ports if widths[p] > 1)
            vector = 1 if is_cheap and not is_needed else vector
        return TileAxis(Runtime(index, size, multiple), _divisors(axis, vector, index), vector, tile, step)

    return Geometry(
        tuple(map(layout, ports)),
        _divisors(programs, 1, index),
        tile_axis(tiling.y_axis, tiling.y_tile, tiling.y_tile),
        tile_axis(tiling.x_axis, tiling.x_tile, tiling.x_tile - tiling.overlap),
        Share(*(Runtime(index, count) for count in divmod(tiling.y_tiles, tiling.chunks))),
        ragged,
        peel,
    )


def _stride(stride: int, innermost: bool, index: str, width: int) -> Integer:
    return stride if stride == 0 or (innermost and stride == 1) else Runtime(index, stride, width)


def _strides(axis: Axis, port: int, may_be_dense: bool, index: str, width: int) -> tuple[Integer, ...]:
    if is_constant(axis, port):
        return ()
    strides = [_stride(dim.strides[port], may_be_dense and nth == 0, index, width) for nth, dim in enumerate(axis)]
    if not axis:
        return (0,)
    return (strides[0],) if is_linear(axis, port) else (0, *strides)


def _divisors(axis: Axis, vector: int, index: str) -> tuple[Divisor, ...]:
    divisors = []
    for nth, dim in enumerate(axis[:-1]):
        size = dim.size // vector if nth == 0 else dim.size
        shift = 31 + (size - 1).bit_length()
        magic = (Runtime("u32", ceil_div(1 << shift, size)), Runtime("u32", shift)) if index == "i32" else ()
        divisors.append(Divisor(Runtime(index, size), *magic))
    return tuple(divisors)
