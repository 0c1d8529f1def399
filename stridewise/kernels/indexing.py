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

    bases: tl.tuple  # for each port, the addresses of these columns in row 0
    first_column: tl.tensor
    column_mask: tl.tensor
    chunk: tl.tensor  # which span of rows
    head: tl.tensor  # for each column, the rows peeled off before its row 0
    row_count: tl.tensor  # from row 0. With a peel, each column has its own, a whole number of vectors


class Known(NamedTuple):
    """What is the same in all of a program's tiles."""

    program: Program
    fixed: tl.tuple
    scalars: tl.tuple
    statistics: tl.tuple  # of a row that it has walked


class Tile(NamedTuple):
    """Some rows of a program's columns."""

    place: tl.tuple  # the rows' `coordinates`
    row_mask: tl.tensor  # for ports without columns. With a peel there are none, and it means nothing
    mask: tl.tensor
    # A mask that ends inside a vector would make every access narrow, so wide ones have masks of their own.
    whole: tl.tensor  # the vectors that lie wholly inside `mask`
    readable: tl.tensor  # those that may be loaded
    is_last: tl.tensor  # whether it holds the end of the tensors, where a vector cannot be
    shift: tl.tensor  # for each row, how many columns come before its first element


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
def offset(place: tl.tuple, strides: tl.tuple) -> tl.tensor:
    total = place[0] * 0
    for d in tl.static_range(len(strides)):
        total += place[d] * strides[d]
    return total


@device_function
def _rounded_down(x: tl.tensor, POWER_OF_2: tl.constexpr) -> tl.tensor:
    """The product tells Triton that it is a multiple, and the mask lets the division be compiled away."""
    return (x & -POWER_OF_2) // POWER_OF_2 * POWER_OF_2


@device_function
def tile_addresses(base: tl.tensor, layout: Layout, tile: Tile) -> tl.tensor:
    starts = offset(tile.place, layout.row_strides)
    if layout.is_shifted:  # the division is exact, and tells the compiler that the starts are aligned
        starts = (starts - tile.shift * layout.column_strides[0]) // layout.width * layout.width
    return (base[None, :] if len(base.shape) else base) + (starts if len(starts.shape) == 2 else starts[:, None])


@device_function
def locate(
    pointers: tl.tuple, layouts: tl.tuple, programs: tl.tuple, rows: TileAxis, columns: TileAxis, peel: Peel
) -> Program:
    """With a `peel`, each column's row 0 moves up to where the vectors of the leading port start."""
    # The innermost dimensions of the grid are the tile of columns and the chunk of rows. The batch follows.
    grid = coordinates(tl.program_id(0).to(columns.size.dtype), programs, 1)
    column_tile, chunk = grid[1], grid[2]
    first_column = column_tile * columns.step
    tl.assume(first_column >= 0)
    column = first_column + tl.arange(0, columns.tile)
    place = coordinates(column, columns.divisors, columns.vector)
    head, row_count = first_column * 0, rows.size
    if peel is not None:
        lead = offset(grid, layouts[peel.lead].grid_strides) + offset(place, layouts[peel.lead].column_strides)
        head = -(lead + layouts[peel.lead].start) & (peel.width - 1)
        row_count = _rounded_down(rows.size - head, peel.width)
    bases = ()
    for p in tl.static_range(len(pointers)):
        start = offset(grid, layouts[p].grid_strides) + layouts[p].start
        across = offset(place, layouts[p].column_strides)
        if peel is not None and layouts[p].has_rows:
            start = _rounded_down(start + across + head * layouts[p].row_strides[0], peel.widths[p])  # as it already is
            bases += (start if layouts[p].is_index else pointers[p] + start,)
        else:
            origin = start if layouts[p].is_index else pointers[p] + start
            bases += (origin + across if layouts[p].has_columns else origin,)
    end = tl.minimum(columns.size, first_column + columns.step) if columns.step < columns.tile else columns.size
    return Program(bases, first_column, column < end, chunk, head, row_count)


@device_function
def tile_at(first_row: tl.tensor, rows: TileAxis, program: Program) -> Tile:
    tl.assume(first_row >= 0)
    row = first_row + tl.arange(0, rows.tile)
    place = coordinates(row, rows.divisors, rows.vector)
    return plain_tile(place, row < rows.size, (row[:, None] < program.row_count) & program.column_mask[None, :])


@device_function
def edge_tile(program: Program, rows: TileAxis, peel: Peel) -> Tile:
    """The rows that a peel leaves before and after each column's whole vectors. The first chunk takes them."""
    row = tl.arange(0, peel.edge_rows)[:, None] - peel.width
    row = row + tl.where(row < 0, 0, program.row_count)
    mask = (row >= 0 - program.head) & (row < rows.size - program.head) & program.column_mask & (program.chunk == 0)
    return plain_tile((row,), mask, mask)


@device_function
def plain_tile(place: tl.tuple, row_mask: tl.tensor, mask: tl.tensor) -> Tile:
    """One whose mask takes all of a vector or none of it."""
    return Tile(place, row_mask, mask, mask, mask, tl.full([], 0, tl.int1), place[0] * 0)


@device_function
def shifts(first_row: tl.tensor, rows: TileAxis, ragged: Ragged) -> tl.tensor:
    """How far into a vector each row of a tile starts."""
    return (first_row + tl.arange(0, rows.tile)) * ragged.stride & (ragged.width - 1)


@device_function
def ragged_tile(
    tile: Tile, first_row: tl.tensor, first_column: tl.tensor, rows: TileAxis, columns: TileAxis, ragged: Ragged
) -> Tile:
    """The same, where rows start or end inside a vector."""
    WIDTH: tl.constexpr = ragged.width
    column, shift = (first_column + tl.arange(0, columns.tile))[None, :], shifts(first_row, rows, ragged)
    is_last_row, is_last = tile.place[0] == rows.size - 1, first_row + rows.tile >= rows.size
    end = tl.minimum(columns.size - tl.where(is_last_row, ragged.shortfall, 0), first_column + columns.step)
    end = tl.where(tile.row_mask, shift + end, 0)
    mask, whole = column < end[:, None], column < (end // WIDTH * WIDTH)[:, None]
    if ragged.is_shifted:
        mask &= column >= (first_column + shift)[:, None]
        whole &= column >= ((first_column + shift + WIDTH - 1) // WIDTH * WIDTH)[:, None]
        reach = end + tl.where(is_last_row, 0, WIDTH - 1)  # a load may reach into the next row, if there is one
        readable = column < (reach // WIDTH * WIDTH)[:, None]
    else:
        readable = whole
        is_last &= first_column + columns.tile > columns.size - ragged.shortfall
    return Tile(tile.place, tile.row_mask, mask, whole, readable, is_last, shift)


@device_function
def load_fixed(
    program: Program, layouts: tl.tuple, columns: TileAxis, shift: tl.tensor, INPUTS: tl.constexpr
) -> tl.tuple:
    """The inputs that are the same in every row, which a program reads once. Others hold a placeholder."""
    values = ()
    for p in tl.static_range(INPUTS):
        if layouts[p].has_rows:
            values += (program.column_mask,)
        elif layouts[p].is_shifted:
            addresses = program.bases[p][None, :] - (shift * layouts[p].column_strides[0])[:, None]
            column = program.first_column + tl.arange(0, columns.tile)[None, :] - shift[:, None]
            values += (_load(addresses, (column >= 0) & (column < columns.size)),)
        elif layouts[p].has_columns:
            values += (_load(program.bases[p], program.column_mask)[None, :],)
        else:
            values += (_load(program.bases[p], None),)
    return values


@device_function
def load_tile(program: Program, layouts: tl.tuple, fixed: tl.tuple, tile: Tile) -> tl.tuple:
    values = ()
    for p in tl.static_range(len(fixed)):
        if not layouts[p].has_rows:
            values += (fixed[p],)
        elif layouts[p].counts > 1:
            index = tile_addresses(program.bases[p], layouts[p], tile)
            values += (_in_groups(index, layouts[p].counts, layouts[p].counting_side),)
        elif layouts[p].has_columns:
            mask = tile.readable if layouts[p].width > 1 else tile.mask
            values += (_load(tile_addresses(program.bases[p], layouts[p], tile), mask),)
        else:
            # Widened after the load, which Triton would otherwise repeat for each element of a vector.
            values += (_load(program.bases[p] + offset(tile.place, layouts[p].row_strides), tile.row_mask)[:, None],)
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
def load_at(program: Program, layouts: tl.tuple, fixed: tl.tuple, row: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """A tile of one element for each column, from a row of the column's own. The rows have one dimension."""
    values = ()
    for p in tl.static_range(len(fixed)):
        if layouts[p].has_rows:
            address = program.bases[p] + tl.zeros(mask.shape, tl.int32) + row * layouts[p].row_strides[0]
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
