"""Measure a function on the GPU. Times are microseconds at the quantiles in `QUANTILES`."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch

QUANTILES = (0.5, 0.2, 0.8)
MIN_SAMPLES = 10
Step = Callable[[], Any]


def captured(step: Step) -> Step:
    """The replay of its CUDA graph, which leaves out the host. The current stream must not be the default one."""
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        step()
    finally:
        graph.capture_end()
    return graph.replay


def kernel_time(step: Step, milliseconds: int = 5) -> list[float]:
    """`do_bench` flushes the L2 cache before each step."""
    from triton.testing import do_bench

    times: list[float] = []
    while len(times) < MIN_SAMPLES:  # `do_bench` takes as many as fit in the time, which can be one
        times += [1000 * ms for ms in do_bench(step, warmup=1, rep=milliseconds, return_mode="all")]
        milliseconds *= 4
    return _quantiles(times)


def call_time(step: Step, calls: int) -> list[float]:
    """Wall time a call, back to back: the host's or the GPU's, whichever is slower."""
    times = []
    for _ in range(MIN_SAMPLES):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return _quantiles(times)


def _quantiles(times: list[float]) -> list[float]:
    return [float(value) for value in np.quantile(times, QUANTILES)]


def peak_bytes(step: Step) -> int:
    """The most that a step has allocated at once, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


@contextmanager
def empty_disk_caches() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder),
    ):
        yield
