"""What Triton calls to start a kernel: it checks the arguments, and keeps the records of launches."""

import ctypes
import math
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from triton.runtime.cache import get_cache_manager

from . import machine, races, reach
from .errors import Fault
from .memory import GlobalMemory, Launch
from .parse import parse

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_UNBOUNDED = 2**34  # bytes allowed after an address whose tensor is not known
_state = SimpleNamespace(launches=None, execute=True, total=0)


def launch_count() -> int:
    return _state.total


@contextmanager
def record() -> Iterator[list[Launch]]:
    """Collect a `Launch`, with its traffic counts, for each kernel run inside the block."""
    outer, _state.launches = _state.launches, []
    try:
        yield _state.launches
    finally:
        _state.launches = outer


@contextmanager
def skip_kernels() -> Iterator[None]:
    """Make launches return at once. Under `record`, their bytes are then estimated from their code."""
    outer, _state.execute = _state.execute, False
    try:
        yield
    finally:
        _state.execute = outer


class Launcher:
    def __init__(self, src: Any, metadata: Any) -> None:
        self.src, self.metadata = src, metadata
        name = f"{metadata.name[:150]}.ptx"  # as Triton cuts it
        self.ptx = Path(get_cache_manager(metadata.hash).get_file(name)).read_text()
        self.module = parse(self.ptx)
        self.reach: tuple[reach.Reach, reach.Reach] | None = None

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        _state.total += 1
        grid, args = (x, y, z), rest[6:]
        if not _state.execute:
            if _state.launches is not None:
                _state.launches.append(self._estimated(grid, args))
            return
        if any(not 0 <= n <= limit for n, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise Fault(f"grid {grid} is past CUDA's limits {_GRID_LIMITS}")
        regions = [(t.ctypes.data, t.ctypes.data + t.size) for t in self.module.tables.values()]
        params = list(self._params((), tuple(self.src.signature.values()), args, regions))
        launch = None
        if _state.launches is not None:
            passed = sum(end - start for start, end in set(regions) if end - start < _UNBOUNDED)
            launch = Launch(self.metadata.name, grid, self.module.threads, self.ptx, passed)
            _state.launches.append(launch)
        params += [0, 0]  # Triton's two pointers to scratch memory
        run, skew = partial(machine.launch, self.module, grid, params, self.metadata.shared), _skew()
        if skew == "both" and not self.module.has_atomics:  # whose order may rightly change a result
            races.run_and_compare(run, regions, launch)
        else:
            run(GlobalMemory(regions, launch), int(skew) if skew.isdigit() else None)

    def _estimated(self, grid: tuple[int, int, int], args: tuple[Any, ...]) -> Launch:
        values = _flattened(tuple(self.src.signature.values()), args)
        tensors = {index: value for index, value in enumerate(values) if isinstance(value, torch.Tensor)}
        self.reach = self.reach or reach.thread_reach(self.module.entry, set(tensors))
        read, written = (reach.bytes_moved(side, tensors, math.prod(grid) * self.module.threads) for side in self.reach)
        return Launch(self.metadata.name, grid, self.module.threads, self.ptx, read=read, written=written)

    def _params(self, path: tuple[int, ...], kind: Any, value: Any, regions: list[tuple[int, int]]) -> Iterator[int]:
        """Flatten an argument to parameter bits, checking what the kernel was compiled to assume."""
        where = f"argument {path} of {self.metadata.name}"
        if isinstance(kind, tuple):
            for i, (part, item) in enumerate(zip(kind, value, strict=True)):
                yield from self._params((*path, i), part, item, regions)
        elif kind == "constexpr":
            compiled = self.src.constants.get(path)
            if type(value) is int and type(compiled) is int and value != compiled:
                raise Fault(f"{where} is {value}, but was compiled as the constant {compiled}")
        elif kind in ("fp32", "fp64"):
            yield int.from_bytes(_float_bytes(value, kind), "little")
        else:
            if kind[0] == "*":
                value = _pointer(value, regions)
            elif kind in ("i32", "i64") and not -(half := 2 ** (int(kind[1:]) - 1)) <= value < half:
                raise Fault(f"{where} is {value}, but was compiled as {kind}")
            for name, multiple in self.src.attrs.get(path, []):
                if name == "tt.divisibility" and value % multiple:
                    raise Fault(f"{where} was compiled as a multiple of {multiple}, and is not one")
            yield value % 2**64


def _flattened(kind: Any, value: Any) -> Iterator[Any]:
    """The values of the kernel's parameters."""
    if isinstance(kind, tuple):
        for part, item in zip(kind, value, strict=True):
            yield from _flattened(part, item)
    elif kind != "constexpr":
        yield value


def _skew() -> str:
    setting = os.environ.get("PTXSIM_SKEW", "")
    if setting not in ("", "0", "1", "both"):
        raise ValueError(f"PTXSIM_SKEW must be 0, 1, both or empty, not {setting!r}")
    return setting


def _float_bytes(value: float, kind: str) -> bytes:
    try:
        return struct.pack("<f" if kind == "fp32" else "<d", value)
    except OverflowError:
        return struct.pack("<f", math.copysign(math.inf, value))


def _pointer(value: Any, regions: list[tuple[int, int]]) -> int:
    if value is None or isinstance(value, int):
        regions.append((4096, 2**62))  # A bare address says nothing of its bounds.
        return value or 0
    storage = (value if isinstance(value, torch.Tensor) else value.base).untyped_storage()
    regions.append((storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    if value.dtype in (torch.int64, torch.uint64) and 8 <= storage.nbytes() <= 1 << 20:
        # It may be a table of addresses, which says nothing of bounds either.
        words = np.frombuffer(ctypes.string_at(storage.data_ptr(), storage.nbytes() // 8 * 8), np.int64)
        regions += [(word, word + _UNBOUNDED) for word in words[(words > 2**46) & (words < 2**47)].tolist()]
    return value.data_ptr()
