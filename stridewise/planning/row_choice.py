"""Choose a tiling for a space with reductions.

A row that fits is *held* in registers, along one side of a tile. A longer one is *walked*, once for each pass and once
more for the results. One of several dimensions, such as a group of channels, may span both sides of the tile.
"""

from collections.abc import Iterator

from .choice import affordable_parts, is_worth_its_partial_sums, summed_by, without
from .space import VECTOR_BYTES, Axis, Space, length
from .tile_sizes import area_of, peeled, side_for
from .tiling import PREFETCH_BYTES, WARP, Tiling, ceil_div, next_power_of_2
from .tuning import TABLE

_REGISTER_BYTES = 160 << 10  # of a program, for values that wait for their row's statistics
_MAX_WARPS = 16
_WARP_ELEMENTS = 1024  # of a held tile, at most, unless one row has more
_MIN_SUMMING_PROGRAMS = 2  # on one multiprocessor, whatever their partial sums cost
_READ_ONCE_ELEMENTS = 1 << 12  # of the longest held row that is read once anyway, and gains nothing from being held
_MIN_TWO_SIDED_ELEMENTS, _MIN_INNER_ELEMENTS = 1024, 64  # of a row that fills a program: in all, and in each run
_MIN_PEELED_ELEMENTS = 2048  # of a walked row
_PEELED_TILE_ELEMENTS = 1 << 13  # of such a row, which leaves two programs on a multiprocessor registers for its ends
_MIN_SUMMED_TERMS = 4  # behind each partial sum
_SHARED_ELEMENTS = 1 << 16  # of a program, above which sharing its rows is worth the extra launches


def choose_rows(space: Space, reads: int, multiprocessors: int) -> Tiling | None:
    """`reads` is how often a walked row is read. None if no tile gives both the statistics and the summed outputs."""
    kept = without(space.dims, space.reduced)
    if not reads:  # it only picks an element of each row
        return Tiling("walked", (), space.reduced, kept, 1, 4 * WARP, 4, parts=1, reduces=(0,), walks=True)
    for tiling in _candidates(space, kept, reads, multiprocessors):
        if is_worth_its_partial_sums(space, tiling):
            return _shared(tiling, multiprocessors // min(reads, 2), multiprocessors)
    return None


def _candidates(space: Space, kept: Axis, reads: int, multiprocessors: int) -> Iterator[Tiling]:
    row = space.reduced
    # Rows that do not lie along memory come many to a tile, so that its accesses do.
    along_memory = TABLE["walked"].run_bytes // space.itemsize
    neighbours = 1 if space.dims[0] is row[0] else min(next_power_of_2(kept[0].size), along_memory)
    has_long_runs = neighbours == 1 and len(row) > 1 and _MIN_INNER_ELEMENTS <= row[0].size <= _largest(space) // 4
    if has_long_runs and length(row) >= _MIN_TWO_SIDED_ELEMENTS:
        yield _on_both_sides(space, kept, reads)
    walked = _walked(space, kept, neighbours, reads)
    neighbours = max(1, neighbours // 2) if space.summed else neighbours  # which leaves room for the totals
    held = _held(space, kept, neighbours, multiprocessors)
    is_better_walked = _is_wide(space, walked) and not _is_wide(space, held) and not space.summed
    whole_rows = neighbours * held.x_tile if held.peeled is None else held.y_tile
    if whole_rows <= _capacity(space, held, reads) and not is_better_walked:
        yield held
    yield walked


def _held(space: Space, kept: Axis, neighbours: int, multiprocessors: int) -> Tiling:
    kind, size = "held_summed" if space.summed else "held", length(space.reduced)
    y_axis = summed_by(kept, tuple(space.summed)) or kept
    x_tile = side_for(space, size) if neighbours == 1 else max(4, next_power_of_2(size))
    warps = _held_warps(space, neighbours, x_tile)
    area = area_of(kind, space) if space.summed or neighbours > 1 else min(area_of(kind, space), warps * _WARP_ELEMENTS)
    y_tile = max(neighbours, area // x_tile // min(neighbours, 2))
    tiling = Tiling(kind, without(kept, y_axis), y_axis, space.reduced, y_tile, x_tile, warps, reduces=(1,))
    is_wide = _is_wide(space, tiling)
    if neighbours == 1 and len(space.reduced) == 1 and not is_wide and (unaligned := _held_peeled(space)):
        return unaligned
    if len(space.reduced) > 1 or not is_wide:  # addresses take registers too
        tiling = tiling._replace(y_tile=max(neighbours, tiling.y_tile // (4 if space.summed else 2)))
    if not space.summed:
        return tiling
    if tiling.y_tile * tiling.x_tile > _capacity(space, tiling, 2) or tiling.tile_bytes(space) > PREFETCH_BYTES:
        tiling = tiling._replace(y_tile=max(neighbours, tiling.y_tile // 2))
    return _with_summing_programs(space, tiling, tiling.y_tile // neighbours, multiprocessors)


def _with_summing_programs(space: Space, tiling: Tiling, most: int, multiprocessors: int) -> Tiling:
    """Divide a tile that fills a multiprocessor among at most so many programs, which then wait for no common barrier.

    Each sums over many tiles. There are never more than run at once, or the last would take as long again.
    """
    batch = length(tiling.batch)
    programs = max(_MIN_SUMMING_PROGRAMS * multiprocessors, affordable_parts(space, tiling) * batch)
    affordable = max(1, min(programs, tiling.y_tiles * batch) // multiprocessors)
    sharing = 1 << (min(TABLE[tiling.kind].waves, tiling.warps, most, affordable).bit_length() - 1)
    tiling = tiling._replace(y_tile=tiling.y_tile // sharing, warps=tiling.warps // sharing)
    parts = min(sharing * multiprocessors // batch, tiling.y_tiles, length(tiling.y_axis) // _MIN_SUMMED_TERMS)
    return tiling._replace(parts=max(1, parts))


def _held_peeled(space: Space) -> Tiling | None:
    """At each x the tile holds the whole vectors of one row."""
    size, area = length(space.reduced), area_of("held", space)
    if space.summed or space.is_small() or size <= 2 * space.vector:
        return None
    side = next_power_of_2(size // space.vector * space.vector)
    warps = _warps(space, max(side, area), 1)
    tiling = Tiling("held", (), space.reduced, space.dims[1:], side, max(1, area // side), warps, 1, reduces=(0,))
    found = peeled(space, tiling)
    return found if found and _is_wide(space, found) else None


def _held_warps(space: Space, neighbours: int, x_tile: int) -> int:
    if space.summed:  # These have all of a multiprocessor's registers. More threads would spend more on addresses.
        return TABLE["held_summed"].warps
    # A row that is spread over several warps costs barriers, so it gets as few as its registers allow.
    is_spread = neighbours > 1 or x_tile > WARP * space.vector
    return _warps(space, neighbours * x_tile // min(neighbours, 2), 1 if is_spread else TABLE["held"].warps)


def _walked(space: Space, kept: Axis, neighbours: int, reads: int) -> Tiling:
    row, (kind, area) = space.reduced, _walking(space, reads)
    tiling = Tiling(kind, (), row, kept, area // neighbours, neighbours, TABLE[kind].warps, 1, reduces=(0,), walks=True)
    may_peel = neighbours == 1 and len(row) == 1 and row[0].size >= _MIN_PEELED_ELEMENTS and not _is_wide(space, tiling)
    one_row = tiling._replace(batch=kept, x_axis=(), y_tile=min(tiling.y_tile, _PEELED_TILE_ELEMENTS))
    return (may_peel and peeled(space, one_row)) or tiling


def _on_both_sides(space: Space, kept: Axis, reads: int) -> Tiling:
    row = space.reduced
    y_tile, x_tile = next_power_of_2(length(row[1:])), next_power_of_2(row[0].size)
    tiling = Tiling("held", kept, row[1:], row[:1], y_tile, x_tile, 1, parts=1, reduces=(0, 1))
    if y_tile * x_tile > _capacity(space, tiling, reads):
        kind, area = _walking(space, reads)
        tiling = tiling._replace(kind=kind, y_tile=max(1, area // x_tile), walks=True)
    return tiling._replace(warps=_warps(space, tiling.y_tile * x_tile, TABLE[tiling.kind].warps))


def _walking(space: Space, reads: int) -> tuple[str, int]:
    """The kind and a tile's area. A row that is read again gets a large program, so few rows compete for the cache."""
    kind = "walked" if reads == 1 else "rewalked"
    return kind, area_of(kind, space, next_power_of_2(sum(not space.ports[port].is_output for port in space.large)))


def _shared(tiling: Tiling, enough: int, multiprocessors: int) -> Tiling:
    """Divide each of a few long rows among several programs."""
    elements = length(tiling.y_axis) * tiling.x_tile
    if not tiling.walks or tiling.programs >= enough or elements <= _SHARED_ELEMENTS:
        return tiling
    wanted = TABLE["walked"].waves * multiprocessors // tiling.programs
    return tiling._replace(parts=min(wanted, ceil_div(tiling.y_tiles, 2)))


def _waiting_bytes(space: Space, ports: list[int]) -> int:
    """For each element of a tile, the registers that these inputs and all totals take."""
    inputs = [port for port in ports if port in space.loaded]
    count = sum(space.reduced[0].strides[port] != 0 for port in inputs + space.summed)
    return max(1, count) * max(4, *(space.ports[port].dtype.itemsize for port in space.large))


def _capacity(space: Space, tiling: Tiling, reads: int) -> int:
    """The elements that a program can hold. Narrow accesses take registers for their addresses, and a peel more."""
    elements = min(_REGISTER_BYTES // _waiting_bytes(space, space.loaded), _largest(space))
    shares = 3 if tiling.peeled is not None else 1 if _is_wide(space, tiling) else 2
    return min(elements // shares, _READ_ONCE_ELEMENTS if reads == 1 else elements)


def _warps(space: Space, area: int, fewest: int) -> int:
    wanted = next_power_of_2(area * _waiting_bytes(space, space.large) // (WARP * TABLE["held"].thread_bytes))
    return min(_MAX_WARPS, max(fewest, wanted, area // (WARP * space.thread_elements)))


def _largest(space: Space) -> int:
    """Holding a row saves a pass, which is worth twice the code."""
    return min(space.largest_tile, 2 * _MAX_WARPS * WARP * space.thread_elements)


def _is_wide(space: Space, tiling: Tiling) -> bool:
    """A wider dtype may take several full accesses for a vector of the narrowest."""
    return all(
        tiling.access_width(space, port) >= min(space.vector, VECTOR_BYTES // space.ports[port].dtype.itemsize)
        for port in space.large
    )
