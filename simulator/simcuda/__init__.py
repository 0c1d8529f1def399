"""Two simulated "cuda" devices for a CPU build of PyTorch. Import it before torch. See simulator/README.md."""

from .binding import State, library, state  # which must be loaded before torch is

# isort: split

import atexit
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ptxsim

from . import operators, runtime
from .children import child_environment

__all__ = ["State", "child_environment", "dry", "library", "state"]

operators.install()
library.simcuda_register()
runtime.install()
# After a backward returns, its thread still needs the GIL, and aborts the process if Python has begun to exit.
# That thread cannot be joined, and no wait for a real device gives it the time.
atexit.register(time.sleep, 0.1)


@contextmanager
def dry() -> Iterator[None]:
    """Allocate and launch as usual, but compute nothing large: for memory and launches at full size."""
    outer, state.dry = state.dry, 1
    try:
        with ptxsim.skip_kernels():
            yield
    finally:
        state.dry = outer


def pytest_report_header() -> str:
    return "simcuda: two simulated GPUs. No time that they report means anything"
