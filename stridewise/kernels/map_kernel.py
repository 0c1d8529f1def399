"""The kernel of every call: map a formula over tiles, storing or summing each result.

Ports are the inputs, the outputs, and then the outputs that are statistics. An output that lacks an axis is summed over
it, in a fixed order. A formula with reductions is given its rows' statistics, which reducing.py finds.
"""

import triton
import triton.language as tl

from ..planning.arguments import Layout, Peel, Ragged, Reduction, Share, TileAxis
from .indexing import (
    Known,
    Program,
    Tile,
    edge_tile,
    load_fixed,
    load_tile,
    locate,
    offset,
    ragged_tile,
    shifts,
    store,
    tile_addresses,
    tile_at,
)
from .language import device_function, loop_bound
from .reducing import held_statistics, row_length, store_statistics, walked_statistics


@triton.jit
def map_kernel(
    pointers: tl.tuple,
    scalars: tl.tuple,
    layouts: tl.tuple,
    programs: tl.tuple,
    y_axis: TileAxis,
    x_axis: TileAxis,
    share: Share,
    ragged: Ragged,
    peel: Peel,
    reduction: Reduction,
    FORMULA: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LOOPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    program = locate(pointers, layouts, programs, y_axis, x_axis, peel)
    edges = None if peel is None else edge_tile(program, y_axis, peel)
    first_tile = program.chunk * share.tiles + tl.minimum(program.chunk, share.longer) if LOOPS else program.chunk
    own_tiles = share.tiles + tl.minimum(tl.maximum(share.longer - program.chunk, 0), 1)
    shift = None if ragged is None else shifts(first_tile * y_axis.tile, y_axis, ragged)  # the same in its other tiles
    fixed = load_fixed(program, layouts, x_axis, shift, INPUTS)

    WALKS: tl.constexpr = reduction.walks
    HOLDS: tl.constexpr = reduction.length > 0 and not WALKS
    statistics = ()
    if WALKS:
        span = (first_tile, own_tiles, x_axis.size if len(reduction.sides) == 2 else 1)
        statistics = walked_statistics(program, layouts, fixed, scalars, y_axis, span, edges, reduction, STAGES)
        results = reduction.formula(fixed, scalars, statistics, program.x_mask[None, :])
        store_statistics(program, layouts, None, results)

    if OUTPUTS > 0 or not WALKS:
        known = Known(program, fixed, scalars, statistics)
        length = row_length(y_axis, x_axis, reduction.sides) if HOLDS else None
        totals = _zeros(pointers, y_axis.tile, x_axis.tile, INPUTS, OUTPUTS)
        if peel is not None and not HOLDS:
            edge_totals = _zeros(pointers, peel.edge_height, x_axis.tile, INPUTS, OUTPUTS)
            edge_totals = _map_tiles(known, layouts, (edges,), length, edge_totals, reduction, FORMULA)
        for nth in tl.range(loop_bound(own_tiles) if LOOPS else 1, num_stages=STAGES):
            # After a walk the cache holds the last tiles, so this one goes backwards.
            first_y = (first_tile + (own_tiles - 1 - nth if WALKS and LOOPS else nth)) * y_axis.tile
            tile = tile_at(first_y, y_axis, program)
            if ragged is not None:
                tile = ragged_tile(tile, first_y, program.first_x, y_axis, x_axis, ragged)
            tiles = (tile, edges) if peel is not None and HOLDS else (tile,)
            totals = _map_tiles(known, layouts, tiles, length, totals, reduction, FORMULA)

        for p in tl.static_range(INPUTS, INPUTS + OUTPUTS):
            if not layouts[p].has_y:
                over_y = tl.sum(_unshifted(totals[p - INPUTS], shift, layouts[p]), 0)
                if peel is not None:
                    over_y += tl.sum(edge_totals[p - INPUTS], 0)
                if layouts[p].has_x:
                    store(program.bases[p], over_y, program.x_mask)
                else:
                    store(program.bases[p] + tl.zeros((1,), tl.int32), tl.sum(over_y, 0, keep_dims=True), True)


@device_function
def _map_tiles(
    known: Known,
    layouts: tl.tuple,
    tiles: tl.tuple,
    length: tl.tensor,
    totals: tl.tuple,
    reduction: Reduction,
    FORMULA: tl.constexpr,
) -> tl.tuple:
    """One tile, or two where a held row is peeled. `length` is such a row's."""
    program, fixed, scalars, statistics = known
    values: tl.tuple = ()
    masks = ()
    for t in tl.static_range(len(tiles)):
        values += (load_tile(program, layouts, fixed, tiles[t]),)
        masks += (tiles[t].mask,)
    if reduction.length > 0 and not reduction.walks:
        statistics = held_statistics(values, masks, length, scalars, reduction)
        store_statistics(program, layouts, tiles[0], reduction.formula(values[0], scalars, statistics, tiles[0].mask))
    for t in tl.static_range(len(tiles)):
        results = FORMULA(values[t], scalars, statistics, masks[t])
        totals = _store_or_add(program, layouts, tiles[t], results, totals, len(fixed))
    return totals


@device_function
def _store_or_add(
    program: Program, layouts: tl.tuple, tile: Tile, results: tl.tuple, totals: tl.tuple, INPUTS: tl.constexpr
) -> tl.tuple:
    """Store the results that have a y axis, and add the others to their totals."""
    updated = ()
    for r in tl.static_range(len(results)):
        if layouts[INPUTS + r].has_y:
            _store_rows(program.bases[INPUTS + r], layouts[INPUTS + r], tile, results[r])
            updated += (totals[r],)
        else:
            updated += (totals[r] + tl.where(tile.mask, results[r], 0).to(totals[r].dtype),)
    return updated


@device_function
def _store_rows(base: tl.tensor, layout: Layout, tile: Tile, result: tl.tensor) -> None:
    if layout.width > 1:
        store(tile_addresses(base, layout, tile), result, tile.whole)
        if layout.is_shifted or tile.is_last:
            store(tile_addresses(base, layout, tile), result, tile.mask & ~tile.whole)
    elif layout.has_x:
        store(tile_addresses(base, layout, tile), result, tile.mask)
    elif layout.depth > 1:
        terms = tl.where(tile.mask, result, 0)
        sums = tl.sum(tl.reshape(terms, (terms.shape[0], terms.shape[1] // layout.depth, layout.depth)), 1)
        kept = base + tl.arange(0, layout.depth) * layout.depth_stride
        store(tile_addresses(kept, layout, tile), sums, tile.y_mask[:, None])
    else:
        over_x = tl.sum(tl.where(tile.mask, result, 0), 1)
        store(base + offset(tile.coords, layout.y_strides), over_x, tile.y_mask)


@device_function
def _unshifted(totals: tl.tensor, shift: tl.tensor, layout: Layout) -> tl.tensor:
    if layout.is_shifted:
        xs = tl.arange(0, totals.shape[1])[None, :] + shift[:, None].to(tl.int32)
        totals = tl.gather(totals, xs & (totals.shape[1] - 1), 1)
    return totals


@device_function
def _zeros(
    pointers: tl.tuple, Y_TILE: tl.constexpr, X_TILE: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr
) -> tl.tuple:
    """A total for each output. The compiler drops those of outputs that have a y axis."""
    totals = ()
    for p in tl.static_range(INPUTS, INPUTS + OUTPUTS):
        totals += (tl.full((Y_TILE, X_TILE), 0, tl.float64 if pointers[p].dtype.element_ty.is_fp64() else tl.float32),)
    return totals
