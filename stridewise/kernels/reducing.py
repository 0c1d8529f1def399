"""Device functions that find the statistics of rows, in a tile that holds them or over the tiles that they span.

Statistics keep both sides of the tile, with size 1 along those that are reduced. arguments.py describes `Reduction`.
"""

import triton.language as tl

from ..planning.arguments import Reduction, RowPass, TileAxis
from .arithmetic import divide, maximum, minimum
from .indexing import Known, Program, Tile, load_at, load_tile, offset, store, tile_at
from .language import device_function, extremum, loop_bound

_INFINITY = tl.constexpr(float("inf"))
_MEAN_ERROR = tl.constexpr(2.0**-8)  # a bound on the relative error of a tile's mean of equal values


@device_function
def row_length(y_axis: TileAxis, x_axis: TileAxis, sides: tl.tuple) -> tl.tensor:
    """Of a row that is held."""
    return y_axis.size * x_axis.size if len(sides) == 2 else y_axis.size if sides[0] == 0 else x_axis.size


@device_function
def held_statistics(
    values: tl.tuple, masks: tl.tuple, length: tl.tensor, scalars: tl.tuple, reduction: Reduction
) -> tl.tuple:
    """`values` and `masks` have an entry for each of the tiles that together hold whole rows."""
    statistics = ()
    for p in tl.static_range(reduction.length):
        statistics += _reduce_tiles(values, masks, length, scalars, statistics, reduction.passes[p], reduction.sides)
    return statistics


@device_function
def walked_statistics(
    program: Program,
    layouts: tl.tuple,
    fixed: tl.tuple,
    scalars: tl.tuple,
    y_axis: TileAxis,
    span: tl.tuple,
    edges: Tile,
    reduction: Reduction,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """`span` is the first tile, the number of tiles, and the elements that each y of a tile adds to a statistic.

    `edges` is None unless rows are peeled.
    """
    statistics = ()
    for p in tl.static_range(reduction.length):
        known = Known(program, fixed, scalars, statistics)
        if reduction.passes[p].position is None:
            statistics += _walk(known, layouts, y_axis, span, edges, reduction.passes[p], reduction.sides, STAGES)
        else:
            statistics += _pick(known, layouts, y_axis, reduction.passes[p], reduction.sides)
    return statistics


@device_function
def _walk(
    known: Known,
    layouts: tl.tuple,
    y_axis: TileAxis,
    span: tl.tuple,
    edges: Tile,
    row_pass: RowPass,
    sides: tl.tuple,
    STAGES: tl.constexpr,
) -> tl.tuple:
    program = known.program
    first_tile, own_tiles, width = span
    if edges is None:
        totals = _identities(row_pass, 1 if len(sides) == 2 else program.x_mask.shape[0])
    else:
        peeled_off = tl.where(program.chunk == 0, y_axis.size - program.y_count, 0)
        totals = _load_and_reduce(known, layouts, edges, peeled_off, row_pass, sides)
    for nth in tl.range(loop_bound(own_tiles), num_stages=STAGES):
        first_y = (first_tile + nth) * y_axis.tile
        tile = tile_at(first_y, y_axis, program)
        count = tl.minimum(tl.maximum(program.y_count - first_y, 0), y_axis.tile) * width
        totals = _merged(totals, _load_and_reduce(known, layouts, tile, count, row_pass, sides), row_pass)
    return totals


@device_function
def _load_and_reduce(
    known: Known, layouts: tl.tuple, tile: Tile, count: tl.tensor, row_pass: RowPass, sides: tl.tuple
) -> tl.tuple:
    program, fixed, scalars, statistics = known
    values = load_tile(program, layouts, fixed, tile)
    return _reduce_tiles((values,), (tile.mask,), count, scalars, statistics, row_pass, sides)


@device_function
def _pick(known: Known, layouts: tl.tuple, y_axis: TileAxis, row_pass: RowPass, sides: tl.tuple) -> tl.tuple:
    program, fixed, scalars, statistics = known
    position = row_pass.position(fixed, scalars, statistics, program.x_mask[None, :])[0]
    mask = program.x_mask[None, :] & (position >= 0) & (position < y_axis.size)
    values = load_at(program, layouts, fixed, position.to(y_axis.size.dtype) - program.head, mask)
    return _reduce_tiles((values,), (mask,), 1, scalars, statistics, row_pass, sides)


@device_function
def store_statistics(program: Program, layouts: tl.tuple, tile: Tile, results: tl.tuple) -> None:
    """To the last ports."""
    for r in tl.static_range(len(results)):
        _store_statistic(program.bases[r - len(results)], layouts[r - len(results)], program, tile, results[r])


@device_function
def _store_statistic(base: tl.tensor, layout: tl.tuple, program: Program, tile: Tile, value: tl.tensor) -> None:
    if layout.has_y:
        store(base + offset(tile.coords, layout.y_strides)[:, None], value, tile.y_mask[:, None])
    elif layout.has_x:
        store(base[None, :], value, program.x_mask[None, :])
    else:
        store(base + tl.zeros((1, 1), tl.int32), value, True)


@device_function
def _reduce_tiles(
    values: tl.tuple,
    masks: tl.tuple,
    count: tl.tensor,
    scalars: tl.tuple,
    statistics: tl.tuple,
    row_pass: RowPass,
    sides: tl.tuple,
) -> tl.tuple:
    """`count` is how many elements of each row the masks take."""
    SIDE: tl.constexpr = sides[0] if len(sides) == 1 else None
    terms: tl.tuple = ()
    for nth in tl.static_range(len(masks)):
        terms += (row_pass.formula(values[nth], scalars, statistics, masks[nth]),)
    totals = ()
    for t in tl.static_range(row_pass.length):
        own: tl.tuple = ()
        for nth in tl.static_range(len(masks)):
            term = terms[nth][t]
            if row_pass.terms[t].exp is not None:
                term = row_pass.terms[t].exp(term - totals[t - 1])
            own += (term,)
        if row_pass.terms[t].kind == "count":
            zeros = tl.zeros((1, masks[0].shape[1] if SIDE == 0 else 1), row_pass.terms[t].dtype)
            total = count.to(zeros.dtype) + zeros
        elif row_pass.terms[t].kind == "centre":
            total, squares = _moments(own, masks, totals[t - 1], SIDE)
        elif row_pass.terms[t].kind == "squares":
            total = squares
        else:
            total = _total(own, masks, row_pass.terms[t].kind, row_pass.terms[t].identity, SIDE)
        totals += (total,)
    return totals


@device_function
def _total(
    tiles: tl.tuple, masks: tl.tuple, KIND: tl.constexpr, IDENTITY: tl.constexpr, SIDE: tl.constexpr
) -> tl.tensor:
    identity = tl.full([], IDENTITY, tiles[0].dtype)
    total = _reduce(tl.where(masks[0], tiles[0], identity), SIDE, KIND)
    if len(tiles) == 2:
        total = _combined(total, _reduce(tl.where(masks[1], tiles[1], identity), SIDE, KIND), KIND)
    if KIND == "peak":  # whose identity is the lowest finite number
        total = minimum(maximum(total, identity), -identity)
    return total


@device_function
def _moments(tiles: tl.tuple, masks: tl.tuple, count: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """The centre, and the sum of the squared distances from it."""
    centre = divide(_total(tiles, masks, "sum", 0, SIDE), tl.maximum(count, 1))
    each: tl.tuple = ()
    for nth in tl.static_range(len(tiles)):
        each += ((tiles[nth] - centre) * (tiles[nth] - centre),)
    squares = _total(each, masks, "sum", 0, SIDE)
    # Only a row whose spread could be the error of its mean may hold equal values. Other tiles skip the search.
    error = centre * _MEAN_ERROR
    is_spread = (squares > error * error * count) | (centre == 0)
    if tl.min(is_spread.to(tl.int32)) == 0:
        highest = _total(tiles, masks, "amax", -_INFINITY, SIDE)
        are_equal = highest == _total(tiles, masks, "amin", _INFINITY, SIDE)
        centre, squares = tl.where(are_equal, highest, centre), tl.where(are_equal, highest - highest, squares)
    return centre, squares


@device_function
def _reduce(x: tl.tensor, SIDE: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    return tl.sum(x, SIDE, keep_dims=True) if KIND == "sum" else extremum(x, SIDE, KIND != "amin")


@device_function
def _identities(row_pass: RowPass, X_TILE: tl.constexpr) -> tl.tuple:
    totals = ()
    for t in tl.static_range(row_pass.length):
        totals += (tl.full((1, X_TILE), row_pass.terms[t].identity, row_pass.terms[t].dtype),)
    return totals


@device_function
def _merged(a: tl.tuple, b: tl.tuple, row_pass: RowPass) -> tl.tuple:
    totals = ()
    for t in tl.static_range(len(a)):
        if row_pass.terms[t].exp is not None:  # each sum is measured from its own peak
            total = a[t] * row_pass.terms[t].exp(a[t - 1] - totals[t - 1])
            total += b[t] * row_pass.terms[t].exp(b[t - 1] - totals[t - 1])
        elif row_pass.terms[t].kind == "centre":  # this and the next are Chan's rules
            total = a[t] + (b[t] - a[t]) * divide(b[t - 1], tl.maximum(totals[t - 1], 1))
        elif row_pass.terms[t].kind == "squares":
            gap = b[t - 1] - a[t - 1]
            total = a[t] + b[t] + gap * (gap * (a[t - 2] * divide(b[t - 2], tl.maximum(totals[t - 2], 1))))
        else:
            total = _combined(a[t], b[t], row_pass.terms[t].kind)
        totals += (total,)
    return totals


@device_function
def _combined(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    IS_LARGER: tl.constexpr = KIND == "amax" or KIND == "peak"
    return maximum(a, b) if IS_LARGER else minimum(a, b) if KIND == "amin" else a + b
