"""The kernel of every elementwise call: map a formula over tiles, storing or summing each result.

An output without strides along an axis is summed over that axis. Sums have a fixed order.
"""

import triton
import triton.language as tl

from .indexing import load_fixed, load_tile, locate, offset, row_tile, store, tile_addresses
from .language import device_function, loop_bound


@device_function
def _store_deep_sums(base: tl.tensor, place: tl.tuple, layout: tl.tuple, tile: tl.tensor, row_mask: tl.tensor) -> None:
    sums = tl.sum(tl.reshape(tile, (tile.shape[0], tile.shape[1] // layout[4][0], layout[4][0])), 1)
    store(tile_addresses(base + tl.arange(0, layout[4][0]) * layout[4][1], place, layout[2]), sums, row_mask[:, None])


@device_function
def _step(
    bases: tl.tuple,
    layouts: tl.tuple,
    fixed: tl.tuple,
    scalars: tl.tuple,
    place: tl.tuple,
    row_mask: tl.tensor,
    mask: tl.tensor,
    totals: tl.tuple,
    FORMULA: tl.constexpr,
) -> tl.tuple:
    results = FORMULA(load_tile(bases, layouts, fixed, place, row_mask, mask), scalars)
    updated = ()
    for r in tl.static_range(len(results)):
        if len(layouts[len(fixed) + r][2]) == 0:
            updated += (totals[r] + tl.where(mask, results[r], 0).to(totals[r].dtype),)
        else:
            base = bases[len(fixed) + r]
            if len(layouts[len(fixed) + r][4]) > 0:
                _store_deep_sums(base, place, layouts[len(fixed) + r], tl.where(mask, results[r], 0), row_mask)
            elif len(layouts[len(fixed) + r][3]) == 0:
                row_sums = tl.sum(tl.where(mask, results[r], 0), 1)
                store(base + offset(place, layouts[len(fixed) + r][2]), row_sums, row_mask)
            else:
                store(tile_addresses(base, place, layouts[len(fixed) + r][2]), results[r], mask)
            updated += (totals[r],)
    return updated


@device_function
def _zeros(pointers: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr, INPUTS: tl.constexpr) -> tl.tuple:
    """A total for each output. The compiler drops those of outputs that are stored."""
    totals = ()
    for p in tl.static_range(INPUTS, len(pointers)):
        totals += (tl.zeros((ROWS, COLUMNS), tl.float64 if pointers[p].dtype.element_ty.is_fp64() else tl.float32),)
    return totals


@triton.jit
def map_kernel(
    pointers: tl.tuple,
    scalars: tl.tuple,
    layouts: tl.tuple,
    programs: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    steps: tl.tensor,
    limit: tl.tensor,
    peel: tl.tuple,
    FORMULA: tl.constexpr,
    INPUTS: tl.constexpr,
    LOOPS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    bases, first_column, column, chunk, head = locate(pointers, layouts, programs, columns, peel)
    column_mask = column < columns[0]
    fixed = load_fixed(bases, layouts, column_mask, INPUTS)
    totals = _zeros(pointers, rows[3], columns[3], INPUTS)
    size = rows[0]
    if len(peel) > 0:
        size = (size - head) // peel[1][peel[0]] * peel[1][peel[0]]
        # The rows before the first whole vector and after the last.
        edge = tl.arange(0, 2 * peel[1][peel[0]]) - peel[1][peel[0]]
        edge = edge + tl.where(edge < 0, 0, size)
        edge_mask = (edge >= 0 - head) & (edge < rows[0] - head) & (edge * 0 == chunk)
        edges = _zeros(pointers, 2 * peel[1][peel[0]], 1, INPUTS)
        edges = _step(bases, layouts, fixed, scalars, (edge,), edge_mask, edge_mask[:, None], edges, FORMULA)

    first_step = chunk * steps if LOOPS else chunk
    own_steps = tl.minimum(steps, tl.cdiv(size, rows[3]) - first_step)
    for step in tl.range(loop_bound(own_steps) if LOOPS else 1, num_stages=STAGES):
        first_row = (first_step + step) * rows[3]
        place = row_tile(first_row, rows)
        row_mask = place[0] < size
        mask = row_mask[:, None] & column_mask[None, :]
        if limit is None or (first_row + rows[3] - 1) * columns[0] + first_column + columns[3] <= limit:
            totals = _step(bases, layouts, fixed, scalars, place, row_mask, mask, totals, FORMULA)
        else:
            # A mask that ends inside a vector forces narrow accesses, so only the last tiles get it.
            exact = mask & (place[0][:, None] * columns[0] + column[None, :] < limit)
            totals = _step(bases, layouts, fixed, scalars, place, row_mask, exact, totals, FORMULA)

    for p in tl.static_range(INPUTS, len(pointers)):
        if len(layouts[p][2]) == 0:
            column_sums = tl.sum(totals[p - INPUTS], 0)
            if len(peel) > 0:
                column_sums += tl.sum(edges[p - INPUTS], 0)
            if len(layouts[p][3]) == 0:
                store(bases[p] + tl.zeros((1,), tl.int32), tl.sum(column_sums, 0, keep_dims=True), True)
            else:
                store(bases[p], column_sums, column_mask)
