"""Device functions that turn a tile's indices into addresses. arguments.py builds what they take.

An axis is `(size, divisors, vector, tile)`. A port's layout is `(start, program strides, row strides,
column strides, depth)`, with no strides for an axis along which the port stays put. `depth` is empty, or
the size and stride of the innermost columns, which an output keeps as it sums over the rest.

Triton turns constants into run-time values when a tuple is assigned to a name, so these tuples are
only ever indexed and passed on.
"""

import triton.language as tl

from .language import convert, device_function


@device_function
def coordinates(index: tl.tensor, divisors: tl.tuple, VECTOR: tl.constexpr) -> tl.tuple:
    """The index, then its coordinate in each dimension. The elements of a vector share the divisions."""
    found = (index,)
    rest = index // VECTOR
    for d in tl.static_range(len(divisors)):
        if len(divisors[d]) == 1:
            quotient = rest // divisors[d][0]
        else:
            quotient = (rest.to(tl.uint32).to(tl.uint64) * divisors[d][1] >> divisors[d][2]).to(tl.int32)
        coordinate = rest - quotient * divisors[d][0]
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
def tile_addresses(base: tl.tensor, place: tl.tuple, row_strides: tl.tuple) -> tl.tensor:
    return base[None, :] + offset(place, row_strides)[:, None]


@device_function
def locate(pointers: tl.tuple, layouts: tl.tuple, programs: tl.tuple, columns: tl.tuple, peel: tl.tuple) -> tl.tuple:
    """This program's addresses in row 0 of each port, its columns, its chunk of rows, and the rows peeled off.

    `peel` is empty, or `(port, widths)`: row 0 then moves up to where that port's vectors start.
    """
    program = coordinates(tl.program_id(0).to(columns[0].dtype), programs, 1)
    first = program[1] * columns[3]
    tl.assume(first >= 0)
    column = first + tl.arange(0, columns[3])
    place = coordinates(column, columns[1], columns[2])
    head = first * 0
    if len(peel) > 0:
        head = -(offset(program, layouts[peel[0]][1]) + layouts[peel[0]][0]) & (peel[1][peel[0]] - 1)
    bases = ()
    for p in tl.static_range(len(pointers)):
        start = offset(program, layouts[p][1]) + layouts[p][0]
        if len(peel) > 0 and len(layouts[p][2]) > 0:
            start = (start + head * layouts[p][2][0]) // peel[1][p] * peel[1][p]  # exact, and now known to be aligned
        origin = pointers[p] + start
        bases += (origin + offset(place, layouts[p][3]) if len(layouts[p][3]) > 0 else origin,)
    return bases, first, column, program[2], head


@device_function
def row_tile(first: tl.tensor, rows: tl.tuple) -> tl.tuple:
    tl.assume(first >= 0)
    return coordinates(first + tl.arange(0, rows[3]), rows[1], rows[2])


@device_function
def load_fixed(bases: tl.tuple, layouts: tl.tuple, column_mask: tl.tensor, INPUTS: tl.constexpr) -> tl.tuple:
    """The inputs that are the same in every row, which a program reads once. Others hold a placeholder."""
    values = ()
    for p in tl.static_range(INPUTS):
        if len(layouts[p][2]) > 0:
            values += (column_mask,)
        elif len(layouts[p][3]) == 0:
            values += (tl.load(bases[p]),)
        else:
            values += (tl.load(bases[p], column_mask)[None, :],)
    return values


@device_function
def load_tile(
    bases: tl.tuple, layouts: tl.tuple, fixed: tl.tuple, place: tl.tuple, row_mask: tl.tensor, mask: tl.tensor
) -> tl.tuple:
    values = ()
    for p in tl.static_range(len(fixed)):
        if len(layouts[p][2]) == 0:
            values += (fixed[p],)
        elif len(layouts[p][3]) == 0:
            # Widened after the load, which Triton would otherwise repeat for each element of a vector.
            values += (tl.load(bases[p] + offset(place, layouts[p][2]), row_mask)[:, None],)
        else:
            values += (tl.load(tile_addresses(bases[p], place, layouts[p][2]), mask),)
    return values


@device_function
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, convert(value, pointer.dtype.element_ty), mask)
