"""Global memory: the host's own, with bounds checks and traffic counts."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np

from .errors import Fault

SECTOR = 32


@dataclass
class Launch:
    """What one kernel launch did. The counts need `record()`."""

    name: str
    grid: tuple[int, int, int]
    threads: int
    ptx: str = field(repr=False)
    passed: int = 0  # bytes in the storages of its arguments
    instructions: int = 0  # PTX instructions, summed over threads
    atomics: int = 0
    requested: int = 0  # bytes that threads loaded and stored
    wide: int = 0  # of those, bytes moved 16 at a time
    sectors: int = 0  # 32-byte sectors, counted once per warp and instruction
    read: int = 0  # bytes in the distinct sectors loaded
    written: int = 0  # bytes in the distinct sectors stored


class GlobalMemory:
    def __init__(self, regions: list[tuple[int, int]], launch: Launch | None) -> None:
        """`regions` holds the (start, end) addresses that the kernel may touch."""
        ordered = sorted(regions) or [(0, 0)]
        self.starts = np.array([start for start, _ in ordered], np.int64)
        self.ends = np.maximum.accumulate(np.array([end for _, end in ordered], np.int64))
        self.launch = launch
        self.touched: dict[bool, list[np.ndarray]] = {False: [], True: []}

    def region_of(self, address: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, address, "right") - 1

    def open(
        self, address: np.ndarray, size: int, count: int, warp: np.ndarray, store: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Check an access of `count` items of `size` bytes; return memory and indices into it."""
        span = size * count
        if (address % span).any():
            raise Fault(f"misaligned address for a {span}-byte access")
        region = self.region_of(address)
        outside = (region < 0) | (address + span > self.ends[region])
        if outside.any():
            raise Fault(f"{outside.sum()} threads {'write' if store else 'read'} outside every tensor")
        if self.launch:
            sector = address // SECTOR
            self.launch.requested += span * len(address)
            self.launch.wide += (span == 16) * span * len(address)
            self.launch.sectors += len(np.unique(sector | warp.astype(np.int64) << 45))
            self.touched[store].append(np.unique(sector))
        low, high = int(address.min()), int(address.max()) + span
        layout = {"data": (low, False), "shape": ((high - low) // size,), "typestr": f"<u{size}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=layout)), (address - low) // size

    def close(self) -> None:
        if self.launch:
            self.launch.read, self.launch.written = (
                SECTOR * len(np.unique(np.concatenate(parts))) if parts else 0
                for parts in (self.touched[False], self.touched[True])
            )
