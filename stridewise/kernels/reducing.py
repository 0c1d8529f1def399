"""Device functions that find the statistics of rows, in a tile that holds them or over the tiles that they span.

Statistics keep both sides of the tile, with size 1 along those that are reduced. arguments.py describes `Reduction`.
"""

import triton.language as tl

from .arguments import Reduction, RowPass, TileAxis
from .arithmetic import maximum, minimum
from .indexing import Known, Program, Tile, load_at, load_tile, offset, store, tile_at
from .language import device_function, extremum, libdevice, loop_bound


@device_function
def held_statistics(values: tl.tuple, masks: tl.tuple, scalars: tl.tuple, reduction: Reduction) -> tl.tuple:
    """`values` and `masks` have an entry for each of the tiles that together hold whole rows."""
    statistics = ()
    for p in tl.static_range(reduction.length):
        statistics += _reduce_tiles(values, masks, scalars, statistics, reduction.passes[p], reduction.sides)
    return statistics


@device_function
def walked_statistics(
    program: Program,
    layouts: tl.tuple,
    fixed: tl.tuple,
    scalars: tl.tuple,
    rows: TileAxis,
    span: tl.tuple,
    edges: Tile,
    reduction: Reduction,
    STAGES: tl.constexpr,
) -> tl.tuple:
    """`span` is the first tile and the number of tiles. `edges` is None unless rows are peeled."""
    statistics = ()
    for p in tl.static_range(reduction.length):
        known = Known(program, fixed, scalars, statistics)
        if reduction.passes[p].position is None:
            statistics += _walk(known, layouts, rows, span, edges, reduction.passes[p], reduction.sides, STAGES)
        else:
            statistics += _pick(known, layouts, rows, reduction.passes[p], reduction.sides)
    return statistics


@device_function
def _walk(
    known: Known,
    layouts: tl.tuple,
    rows: TileAxis,
    span: tl.tuple,
    edges: Tile,
    row_pass: RowPass,
    sides: tl.tuple,
    STAGES: tl.constexpr,
) -> tl.tuple:
    program = known.program
    first_tile, own_tiles = span
    if edges is None:
        totals = _identities(row_pass, 1 if len(sides) == 2 else program.column_mask.shape[0])
    else:
        totals = _load_and_reduce(known, layouts, edges, row_pass, sides)
    for nth in tl.range(loop_bound(own_tiles), num_stages=STAGES):
        tile = tile_at((first_tile + nth) * rows.tile, rows, program)
        totals = _merged(totals, _load_and_reduce(known, layouts, tile, row_pass, sides), row_pass)
    return totals


@device_function
def _load_and_reduce(known: Known, layouts: tl.tuple, tile: Tile, row_pass: RowPass, sides: tl.tuple) -> tl.tuple:
    program, fixed, scalars, statistics = known
    return _reduce_tiles(
        (load_tile(program, layouts, fixed, tile),), (tile.mask,), scalars, statistics, row_pass, sides
    )


@device_function
def _pick(known: Known, layouts: tl.tuple, rows: TileAxis, row_pass: RowPass, sides: tl.tuple) -> tl.tuple:
    program, fixed, scalars, statistics = known
    position = row_pass.position(fixed, scalars, statistics)[0]
    mask = program.column_mask[None, :] & (position >= 0) & (position < rows.size)
    values = load_at(program, layouts, fixed, position.to(rows.size.dtype) - program.head, mask)
    return _reduce_tiles((values,), (mask,), scalars, statistics, row_pass, sides)


@device_function
def store_statistics(program: Program, layouts: tl.tuple, tile: Tile, results: tl.tuple) -> None:
    """To the last ports."""
    for r in tl.static_range(len(results)):
        _store_statistic(program.bases[r - len(results)], layouts[r - len(results)], program, tile, results[r])


@device_function
def _store_statistic(base: tl.tensor, layout: tl.tuple, program: Program, tile: Tile, value: tl.tensor) -> None:
    if layout.has_rows:
        store(base + offset(tile.place, layout.row_strides)[:, None], value, tile.row_mask[:, None])
    elif layout.has_columns:
        store(base[None, :], value, program.column_mask[None, :])
    else:
        store(base + tl.zeros((1, 1), tl.int32), value, True)


@device_function
def _reduce_tiles(
    values: tl.tuple, masks: tl.tuple, scalars: tl.tuple, statistics: tl.tuple, row_pass: RowPass, sides: tl.tuple
) -> tl.tuple:
    terms: tl.tuple = ()
    for nth in tl.static_range(len(masks)):
        terms += (row_pass.formula(values[nth], scalars, statistics),)
    totals = ()
    for t in tl.static_range(row_pass.length):
        parts: tl.tuple = ()
        for nth in tl.static_range(len(masks)):
            term = terms[nth][t]
            if row_pass.terms[t].exp is not None:
                term = _exp(term - totals[t - 1], row_pass.terms[t].exp)
            term = tl.where(masks[nth], term, tl.full([], row_pass.terms[t].identity, term.dtype))
            parts += (_reduce(term, sides[0] if len(sides) == 1 else None, row_pass.terms[t].kind),)
        total = parts[0] if len(parts) == 1 else _combined(parts[0], parts[1], row_pass.terms[t].kind)
        if row_pass.terms[t].kind == "peak":  # whose identity is the lowest finite number
            lowest = tl.full([], row_pass.terms[t].identity, term.dtype)
            total = minimum(maximum(total, lowest), -lowest)
        totals += (total,)
    return totals


@device_function
def _reduce(x: tl.tensor, SIDE: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    return tl.sum(x, SIDE, keep_dims=True) if KIND == "sum" else extremum(x, SIDE, KIND != "amin")


@device_function
def _identities(row_pass: RowPass, COLUMNS: tl.constexpr) -> tl.tuple:
    totals = ()
    for t in tl.static_range(row_pass.length):
        totals += (tl.full((1, COLUMNS), row_pass.terms[t].identity, row_pass.terms[t].dtype),)
    return totals


@device_function
def _merged(a: tl.tuple, b: tl.tuple, row_pass: RowPass) -> tl.tuple:
    totals = ()
    for t in tl.static_range(len(a)):
        if row_pass.terms[t].exp is not None:  # each sum is measured from its own peak
            total = a[t] * _exp(a[t - 1] - totals[t - 1], row_pass.terms[t].exp)
            total += b[t] * _exp(b[t - 1] - totals[t - 1], row_pass.terms[t].exp)
        else:
            total = _combined(a[t], b[t], row_pass.terms[t].kind)
        totals += (total,)
    return totals


@device_function
def _combined(a: tl.tensor, b: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return a + b if KIND == "sum" else minimum(a, b) if KIND == "amin" else maximum(a, b)


@device_function
def _exp(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """As the primitive of that name is spelled, so that the compiler shares it with the formula's own."""
    return tl.exp(x) if NAME == "half_exp" else libdevice.exp(x)
