"""Device functions that turn a tile's indices into addresses. arguments.py describes what they take.

Triton turns a tuple's constants into run-time values when the tuple is assigned to a name. So an axis or a layout is
only ever passed on, and the tuples made here hold no constants.
"""

from typing import NamedTuple

import triton.language as tl

from ..planning.arguments import Layout, Peel, Ragged, TileAxis
from .language import convert, device_function


class Program(NamedTuple):
    """The part of the space that one program, Triton's word for a thread block, works on."""

    bases: tl.tuple  # for each port, the addresses of this tile's xs at y = 0
    first_x: tl.tensor
    x_mask: tl.tensor
    chunk: tl.tensor  # which part of the y axis
    head: tl.tensor  # for each x, the elements peeled off before its y = 0
    y_count: tl.tensor  # from y = 0. With a peel, each x has its own, a whole number of vectors


class Known(NamedTuple):
    """What is the same in all of a program's tiles."""

    program: Program
    fixed: tl.tuple
    scalars: tl.tuple
    statistics: tl.tuple  # of a row that it has walked


class Tile(NamedTuple):
    """A program's xs, at some of its ys."""

    coords: tl.tuple  # the `coordinates` of those ys
    y_mask: tl.tensor  # for ports without x. With a peel there are none, and it means nothing
    mask: tl.tensor
    # A mask that ends inside a vector would make every access narrow, so wide ones have masks of their own.
    whole: tl.tensor  # the vectors that lie wholly inside `mask`
    readable: tl.tensor  # those that may be loaded
    is_last: tl.tensor  # whether it holds the end of the tensors, where a vector cannot be
    shift: tl.tensor  # for each y, how many xs come before its run's first element


@device_function
def coordinates(index: tl.tensor, divisors: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """The index, then its coordinate in each dimension. The elements of a vector share the divisions."""
    found = (index,)
    rest = index // VECTOR
    for d in tl.static_range(len(divisors)):
        if divisors[d].multiplier is None:
            quotient = rest // divisors[d].size
        else:
            quotient = (rest.to(tl.uint32).to(tl.uint64) * divisors[d].multiplier >> divisors[d].shift).to(tl.int32)
        coordinate = rest - quotient * divisors[d].size
        if d == 0 and VECTOR > 1:
            coordinate = coordinate * VECTOR + index % VECTOR
        found += (coordinate,)
        rest = quotient
    return found + (rest,)


@device_function
def offset(coords: tl.tuple, strides: tl.tuple) -> tl.tensor:
    total = coords[0] * 0
    for d in tl.static_range(len(strides)):
        total += coords[d] * strides[d]
    return total


@device_function
def _rounded_down(x: tl.tensor, POWER_OF_2: tl.constexpr) -> tl.tensor:
    """The product tells Triton that it is a multiple, and the mask lets the division be compiled away."""
    return (x & -POWER_OF_2) // POWER_OF_2 * POWER_OF_2


@device_function
def tile_addresses(base: tl.tensor, layout: Layout, tile: Tile) -> tl.tensor:
    starts = offset(tile.coords, layout.y_strides)
    if layout.is_shifted:  # the division is exact, and tells the compiler that the starts are aligned
        starts = (starts - tile.shift * layout.x_strides[0]) // layout.width * layout.width
    return (base[None, :] if len(base.shape) else base) + (starts if len(starts.shape) == 2 else starts[:, None])


@device_function
def locate(
    pointers: tl.tuple, layouts: tl.tuple, programs: tl.tuple, y_axis: TileAxis, x_axis: TileAxis, peel: Peel
) -> Program:
    """With a `peel`, each x has its y = 0 moved up to where the vectors of the leading port start."""
    # The innermost dimensions of the grid are the tile along x and the chunk of y. The batch follows.
    grid = coordinates(tl.program_id(0).to(x_axis.size.dtype), programs, 1)
    x_tile, chunk = grid[1], grid[2]
    first_x = x_tile * x_axis.step
    tl.assume(first_x >= 0)
    xs = first_x + tl.arange(0, x_axis.tile)
    coords = coordinates(xs, x_axis.divisors, x_axis.vector)
    head, y_count = first_x * 0, y_axis.size
    if peel is not None:
        lead = offset(grid, layouts[peel.lead].grid_strides) + offset(coords, layouts[peel.lead].x_strides)
        head = -(lead + layouts[peel.lead].start) & (peel.width - 1)
        y_count = _rounded_down(y_axis.size - head, peel.width)
    bases = ()
    for p in tl.static_range(len(pointers)):
        start = offset(grid, layouts[p].grid_strides) + layouts[p].start
        across = offset(coords, layouts[p].x_strides)
        if peel is not None and layouts[p].has_y:
            start = _rounded_down(start + across + head * layouts[p].y_strides[0], peel.widths[p])  # as it already is
            bases += (start if layouts[p].is_index else pointers[p] + start,)
        else:
            origin = start if layouts[p].is_index else pointers[p] + start
            bases += (origin + across if layouts[p].has_x else origin,)
    end = tl.minimum(x_axis.size, first_x + x_axis.step) if x_axis.step < x_axis.tile else x_axis.size
    return Program(bases, first_x, xs < end, chunk, head, y_count)


@device_function
def tile_at(first_y: tl.tensor, y_axis: TileAxis, program: Program) -> Tile:
    tl.assume(first_y >= 0)
    ys = first_y + tl.arange(0, y_axis.tile)
    coords = coordinates(ys, y_axis.divisors, y_axis.vector)
    return plain_tile(coords, ys < y_axis.size, (ys[:, None] < program.y_count) & program.x_mask[None, :])


@device_function
def edge_tile(program: Program, y_axis: TileAxis, peel: Peel) -> Tile:
    """The elements that a peel leaves before and after each run's whole vectors. The first chunk takes them."""
    ys = tl.arange(0, peel.edge_height)[:, None] - peel.width
    ys = ys + tl.where(ys < 0, 0, program.y_count)
    mask = (ys >= 0 - program.head) & (ys < y_axis.size - program.head) & program.x_mask & (program.chunk == 0)
    return plain_tile((ys,), mask, mask)


@device_function
def plain_tile(coords: tl.tuple, y_mask: tl.tensor, mask: tl.tensor) -> Tile:
    """One whose mask takes all of a vector or none of it."""
    return Tile(coords, y_mask, mask, mask, mask, tl.full([], 0, tl.int1), coords[0] * 0)


@device_function
def shifts(first_y: tl.tensor, y_axis: TileAxis, ragged: Ragged) -> tl.tensor:
    """How far into a vector each run of a tile starts."""
    return (first_y + tl.arange(0, y_axis.tile)) * ragged.stride & (ragged.width - 1)


@device_function
def ragged_tile(
    tile: Tile, first_y: tl.tensor, first_x: tl.tensor, y_axis: TileAxis, x_axis: TileAxis, ragged: Ragged
) -> Tile:
    """The same, where runs start or end inside a vector."""
    WIDTH: tl.constexpr = ragged.width
    xs, shift = (first_x + tl.arange(0, x_axis.tile))[None, :], shifts(first_y, y_axis, ragged)
    is_last_y, is_last = tile.coords[0] == y_axis.size - 1, first_y + y_axis.tile >= y_axis.size
    end = tl.minimum(x_axis.size - tl.where(is_last_y, ragged.shortfall, 0), first_x + x_axis.step)
    end = tl.where(tile.y_mask, shift + end, 0)
    mask, whole = xs < end[:, None], xs < (end // WIDTH * WIDTH)[:, None]
    if ragged.is_shifted:
        mask &= xs >= (first_x + shift)[:, None]
        whole &= xs >= ((first_x + shift + WIDTH - 1) // WIDTH * WIDTH)[:, None]
        reach = end + tl.where(is_last_y, 0, WIDTH - 1)  # a load may reach into the next run, if there is one
        readable = xs < (reach // WIDTH * WIDTH)[:, None]
    else:
        readable = whole
        is_last &= first_x + x_axis.tile > x_axis.size - ragged.shortfall
    return Tile(tile.coords, tile.y_mask, mask, whole, readable, is_last, shift)


@device_function
def load_fixed(
    program: Program, layouts: tl.tuple, x_axis: TileAxis, shift: tl.tensor, INPUTS: tl.constexpr
) -> tl.tuple:
    """The inputs that are the same for every y, which a program reads once. Others hold a placeholder."""
    values = ()
    for p in tl.static_range(INPUTS):
        if layouts[p].has_y:
            values += (program.x_mask,)
        elif layouts[p].is_shifted:
            addresses = program.bases[p][None, :] - (shift * layouts[p].x_strides[0])[:, None]
            xs = program.first_x + tl.arange(0, x_axis.tile)[None, :] - shift[:, None]
            values += (_load(addresses, (xs >= 0) & (xs < x_axis.size)),)
        elif layouts[p].has_x:
            values += (_load(program.bases[p], program.x_mask)[None, :],)
        else:
            values += (_load(program.bases[p], None),)
    return values


@device_function
def load_tile(program: Program, layouts: tl.tuple, fixed: tl.tuple, tile: Tile) -> tl.tuple:
    values = ()
    for p in tl.static_range(len(fixed)):
        if not layouts[p].has_y:
            values += (fixed[p],)
        elif layouts[p].counts > 1:
            index = tile_addresses(program.bases[p], layouts[p], tile)
            values += (_in_groups(index, layouts[p].counts, layouts[p].counting_side),)
        elif layouts[p].has_x:
            mask = tile.readable if layouts[p].width > 1 else tile.mask
            values += (_load(tile_addresses(program.bases[p], layouts[p], tile), mask),)
        else:
            # Widened after the load, which Triton would otherwise repeat for each element of a vector.
            values += (_load(program.bases[p] + offset(tile.coords, layouts[p].y_strides), tile.y_mask)[:, None],)
    if tile.is_last:
        values = _with_partial_vectors(values, program, layouts, tile)
    return values


@device_function
def _with_partial_vectors(values: tl.tuple, program: Program, layouts: tl.tuple, tile: Tile) -> tl.tuple:
    complete = ()
    for p in tl.static_range(len(values)):
        if layouts[p].width > 1 and not layouts[p].is_index:
            addresses = tile_addresses(program.bases[p], layouts[p], tile)
            complete += (tl.load(addresses, tile.mask & ~tile.readable, values[p]),)
        else:
            complete += (values[p],)
    return complete


@device_function
def load_at(program: Program, layouts: tl.tuple, fixed: tl.tuple, ys: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """A tile of one element for each x, each from a y of its own. The y axis has one dimension."""
    values = ()
    for p in tl.static_range(len(fixed)):
        if layouts[p].has_y:
            address = program.bases[p] + tl.zeros(mask.shape, tl.int32) + ys * layouts[p].y_strides[0]
            values += (_load(address, mask),)
        else:
            values += (fixed[p],)
    return values


@device_function
def _in_groups(index: tl.tensor, COUNT: tl.constexpr, SIDE: tl.constexpr) -> tl.tensor:
    """The same, written so that the compiler knows its lowest bits."""
    low = tl.expand_dims(tl.arange(0, index.shape[SIDE]) & (COUNT - 1), 1 - SIDE)
    return ((index - low) & -COUNT) | low


@device_function
def _load(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(address, mask) if address.dtype.is_ptr() else address


@device_function
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, convert(value, pointer.dtype.element_ty), mask)
