"""Fit a plan into a device's shared memory.

Changing a tile's layout can take as much of it as the whole tile, and only the compiler knows whether that happens.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

from triton import OutOfResources

from ..formula.call import Call
from ..planning.plan import Launch, Plan, plan
from ..planning.space import LARGEST_TILE
from ..planning.work import Memory

Loaded = TypeVar("Loaded")

_SMALLEST_TILE = 256  # elements, a vector for each thread of one warp


def fitted_plan(
    call: Call, memory: Sequence[Memory | None], multiprocessors: int, load: Callable[[Launch], Loaded]
) -> tuple[Plan, list[Loaded]]:
    """A plan, and what `load` gives for each launch. Where that raises `OutOfResources`, tiles are halved."""
    largest_tile = LARGEST_TILE
    while True:
        planned, loaded = plan(call, memory, multiprocessors, largest_tile), []
        try:
            for launch in planned.launches:
                loaded.append(load(launch))
        except OutOfResources:
            largest_tile = min(largest_tile, launch.tiling.y_tile * launch.tiling.x_tile) // 2
            if largest_tile < _SMALLEST_TILE:
                raise
        else:
            return planned, loaded
