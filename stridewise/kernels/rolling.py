"""A long formula takes a thread's elements in a loop.

Triton compiles a copy of the formula for each element of a thread, and the time to compile follows that code. A loop
holds only a few copies, and leaves the loads and stores as wide as they were.
"""

from collections.abc import Iterable
from typing import NamedTuple

import triton.language as tl

from ..formula.graph import Step
from ..planning.code_size import code_size
from .language import device_function

_UNROLLED_CODE_SIZE = 4096  # of a formula's copies, which take about a second to compile


class Threads(NamedTuple):
    """How a tile's elements are dealt out. Other figures would cost an exchange between threads, but not be wrong."""

    number: int
    vector: int  # neighbouring elements that each takes
    along_y: bool


def affordable_copies(steps: Iterable[Step]) -> int:
    return 1 << max(1, _UNROLLED_CODE_SIZE // max(1, code_size(steps))).bit_length() - 1


@device_function
def rolled(
    FORMULA: tl.constexpr,
    values: tl.tuple,
    scalars: tl.tuple,
    statistics: tl.tuple,
    mask: tl.tensor,
    results: tl.tuple,
    COPIES: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    ALONG_Y: tl.constexpr,
) -> tl.tuple:
    """The formula's results. `results` has a scalar of each one's type."""
    tile = tl.zeros(mask.shape, tl.int32)
    for v in tl.static_range(len(values)):
        if len(values[v].shape) == 2:
            tile = tl.broadcast(tile, values[v])[0]
    TRIPS: tl.constexpr = tile.numel // (THREADS * COPIES)
    if TRIPS < 2:
        results = FORMULA(values, scalars, statistics, mask)
    else:
        OWN_VECTOR: tl.constexpr = VECTOR if VECTOR < TRIPS * COPIES else TRIPS * COPIES
        values = _dealt(values, tile, TRIPS, THREADS, OWN_VECTOR, ALONG_Y)
        statistics = _dealt(statistics, tile, TRIPS, THREADS, OWN_VECTOR, ALONG_Y)
        masks = _dealt((mask.to(tl.int32),), tile, TRIPS, THREADS, OWN_VECTOR, ALONG_Y)
        found = ()
        for r in tl.static_range(len(results)):
            found += (tl.zeros((THREADS * COPIES, TRIPS), results[r].dtype),)
        for trip in tl.range(TRIPS):
            own = FORMULA(_picked(values, trip), scalars, _picked(statistics, trip), _column(masks[0], trip))
            found = _inserted(own, found, trip)
        results = _collected(found, tile, THREADS, OWN_VECTOR, ALONG_Y)
    return results


@device_function
def _dealt(
    values: tl.tuple,
    tile: tl.tensor,
    TRIPS: tl.constexpr,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
    ALONG_Y: tl.constexpr,
) -> tl.tuple:
    """With a column for each trip, and each row within one thread."""
    dealt = ()
    for v in tl.static_range(len(values)):
        x = values[v]
        if len(x.shape) == 2:
            x = tl.broadcast(x, tile)[0]
            x = tl.reshape(tl.trans(x) if ALONG_Y else x, (tile.numel // THREADS // VECTOR, THREADS, VECTOR))
            x = tl.reshape(tl.permute(x, (1, 0, 2)), (tile.numel // TRIPS, TRIPS))
        dealt += (x,)
    return dealt


@device_function
def _collected(
    found: tl.tuple, tile: tl.tensor, THREADS: tl.constexpr, VECTOR: tl.constexpr, ALONG_Y: tl.constexpr
) -> tl.tuple:
    """The inverse of `_dealt`."""
    results = ()
    for r in tl.static_range(len(found)):
        x = tl.permute(tl.reshape(found[r], (THREADS, tile.numel // THREADS // VECTOR, VECTOR)), (1, 0, 2))
        results += (tl.trans(tl.reshape(x, tl.trans(tile).shape)) if ALONG_Y else tl.reshape(x, tile.shape),)
    return results


@device_function
def _picked(values: tl.tuple, trip: tl.tensor) -> tl.tuple:
    picked = ()
    for v in tl.static_range(len(values)):
        picked += (_column(values[v], trip) if len(values[v].shape) == 2 else values[v],)
    return picked


@device_function
def _column(x: tl.tensor, trip: tl.tensor) -> tl.tensor:
    """Added up as bits, which keeps a NaN's payload and the sign of zero."""
    BITS: tl.constexpr = tl.core.get_int_dtype(x.dtype.primitive_bitwidth, False)
    bits = tl.where(tl.arange(0, x.shape[1])[None, :] == trip, x.to(BITS, bitcast=True), 0)
    return tl.sum(bits, 1, keep_dims=True).to(BITS).to(x.dtype, bitcast=True)


@device_function
def _inserted(results: tl.tuple, found: tl.tuple, trip: tl.tensor) -> tl.tuple:
    inserted = ()
    for r in tl.static_range(len(found)):
        is_this_trip = tl.arange(0, found[r].shape[1])[None, :] == trip
        inserted += (tl.where(is_this_trip, results[r].to(found[r].dtype), found[r]),)
    return inserted
