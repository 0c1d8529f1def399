"""PTXSIM_SKEW=both: a launch that writes to a tensor that it reads must store the same bits under either skew."""

from collections.abc import Callable

import numpy as np

from .errors import Fault
from .memory import GlobalMemory, Launch
from .values import Array


class _UndoableMemory(GlobalMemory):
    def __init__(self, regions: list[tuple[int, int]], launch: Launch | None) -> None:
        super().__init__(regions, launch)
        self.is_read, self.is_written = np.zeros((2, len(self.starts)), bool)  # for each region
        self.stores: list[tuple[Array, Array, Array]] = []  # memory, indices into it, and what they held

    def open(self, address: Array, size: int, count: int, warp: Array, store: bool) -> tuple[Array, Array]:
        data, index = super().open(address, size, count, warp, store)
        (self.is_written if store else self.is_read)[self.region_of(address)] = True
        if store:
            items = index[:, None] + np.arange(count)
            self.stores.append((data, items, data[items]))
        return data, index

    def stored(self) -> list[Array]:
        """What now lies wherever this launch stored."""
        return [data[items] for data, items, _ in self.stores]

    def undo(self) -> None:
        for data, items, before in reversed(self.stores):
            data[items] = before


def run_and_compare(
    run: Callable[[GlobalMemory, int | None], None], regions: list[tuple[int, int]], launch: Launch | None
) -> None:
    """`run` launches the kernel with a skew. Only the first run, in lockstep, is counted in `launch`."""
    first = latest = _UndoableMemory(regions, launch)
    run(first, None)
    if not (first.is_read & first.is_written).any():
        return
    wanted = first.stored()
    for skew in (0, 1):
        latest.undo()
        latest = _UndoableMemory(regions, None)
        run(latest, skew)
        if not all(map(np.array_equal, first.stored(), wanted)):
            raise Fault(f"a race: the kernel stores other values with PTXSIM_SKEW={skew} than in lockstep")
