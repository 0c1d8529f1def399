"""`torch.cuda.CUDAGraph`. The library captures PyTorch's operators, and Triton's launches go between them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .binding import library, state


class CUDAGraph:
    """Capture runs nothing; a replay repeats the operators and launches on the same memory, with the same numbers."""

    capturing: CUDAGraph | None = None

    def __init__(self, keep_graph: bool = False) -> None:
        self.steps: list[Callable[[], None]] = []
        self.first = self.next = 0  # the range of its operators among all that were captured

    def capture_begin(self, pool: Any = None, **_: Any) -> None:
        if not torch.cuda.current_stream().stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if state.capturing:
            raise RuntimeError("CUDA error: a graph is already being captured")
        self.first = self.next = library.simcuda_captured()
        CUDAGraph.capturing, state.capturing = self, 1

    def add(self, step: Callable[[], None]) -> None:
        end = library.simcuda_captured()
        self.steps += [partial(torch.ops.simcuda.replay, self.next, end), step]
        self.next = end

    def capture_end(self) -> None:
        self.add(lambda: None)
        CUDAGraph.capturing, state.capturing = None, 0

    def replay(self) -> None:
        if not state.dry:
            for step in self.steps:
                step()

    def pool(self) -> tuple[int, int]:
        return 0, id(self)

    def reset(self, forget: Any = torch.ops.simcuda.forget) -> None:
        """`forget` is bound early, since at exit a graph may outlive the name `torch`."""
        forget(self.first, self.next)
        self.steps = []

    __del__ = reset
