"""Softmax and its backward along the rows axis. A row that fits one tile is read once, others twice."""

import triton
import triton.language as tl

from .arguments import TileAxis
from .arithmetic import divide
from .indexing import load_fixed, load_tile, locate, store, tile_addresses, tile_at
from .language import device_function, libdevice, loop_bound


@device_function
def _read(source: tl.tuple, layouts: tl.tuple, rows: TileAxis, nth: tl.tensor, FORMULA: tl.constexpr) -> tl.tuple:
    """A tile's formula results, its mask, and its addresses in the output."""
    program, fixed, scalars = source
    tile = tile_at(tl.cast(nth, rows.size.dtype) * rows.tile, rows.size, rows, program)
    results = FORMULA(load_tile(program, layouts, fixed, tile), scalars)
    return results, tile.mask, tile_addresses(program.bases[len(fixed)], layouts[len(fixed)], tile)


@device_function
def _exp(x: tl.tensor, target: tl.tensor) -> tl.tensor:
    return tl.exp(x) if target.dtype.element_ty.primitive_bitwidth == 16 else libdevice.exp(x)


@device_function
def _forward(
    source: tl.tuple, layouts: tl.tuple, rows: TileAxis, tiles: tl.tensor, FORMULA: tl.constexpr, LOOPS: tl.constexpr
) -> None:
    results, mask, target = _read(source, layouts, rows, tiles * 0, FORMULA)
    logits = tl.where(mask, results[0], float("-inf"))
    peak = tl.max(logits, 0, keep_dims=True)
    if LOOPS:
        # A finite floor keeps leading tiles of -inf from giving NaN. A whole row of them still does: 0 * inf.
        peak = tl.maximum(peak, -1.7976931348623157e308 if logits.dtype.is_fp64() else -3.4028234663852886e38)
        totals = _exp(logits - peak, target)
        for nth in range(1, loop_bound(tiles)):
            results, mask, target = _read(source, layouts, rows, nth, FORMULA)
            logits = tl.where(mask, results[0], float("-inf"))
            higher = tl.maximum(peak, tl.max(logits, 0, keep_dims=True))
            totals = totals * _exp(peak - higher, target) + _exp(logits - higher, target)
            peak = higher
        scale = divide(tl.full([], 1, totals.dtype), tl.sum(totals, 0, keep_dims=True))
        for nth in range(loop_bound(tiles)):
            # Backwards, since the cache still holds the last tiles.
            results, mask, target = _read(source, layouts, rows, tiles - 1 - nth, FORMULA)
            store(target, _exp(results[0] - peak, target) * scale, mask)
    else:
        weights = _exp(logits - peak, target)
        store(target, weights * divide(tl.full([], 1, weights.dtype), tl.sum(weights, 0, keep_dims=True)), mask)


@device_function
def _backward(
    source: tl.tuple, layouts: tl.tuple, rows: TileAxis, tiles: tl.tensor, FORMULA: tl.constexpr, LOOPS: tl.constexpr
) -> None:
    results, mask, target = _read(source, layouts, rows, tiles * 0, FORMULA)
    products = tl.where(mask, results[0] * results[1], 0)
    if LOOPS:
        for nth in range(1, loop_bound(tiles)):
            results, mask, target = _read(source, layouts, rows, nth, FORMULA)
            products += tl.where(mask, results[0] * results[1], 0)
        dot = tl.sum(products, 0, keep_dims=True)
        for nth in range(loop_bound(tiles)):
            results, mask, target = _read(source, layouts, rows, tiles - 1 - nth, FORMULA)
            store(target, results[0] * (results[1] - dot), mask)
    else:
        store(target, results[0] * (results[1] - tl.sum(products, 0, keep_dims=True)), mask)


@triton.jit
def softmax_kernel(
    pointers: tl.tuple,
    scalars: tl.tuple,
    layouts: tl.tuple,
    programs: tl.tuple,
    rows: TileAxis,
    columns: TileAxis,
    tiles: tl.tensor,
    BACKWARD: tl.constexpr,
    FORMULA: tl.constexpr,
    INPUTS: tl.constexpr,
    LOOPS: tl.constexpr,
) -> None:
    program = locate(pointers, layouts, programs, columns, None)
    source = (program, load_fixed(program, layouts, INPUTS), scalars)
    if BACKWARD:
        _backward(source, layouts, rows, tiles, FORMULA, LOOPS)
    else:
        _forward(source, layouts, rows, tiles, FORMULA, LOOPS)
