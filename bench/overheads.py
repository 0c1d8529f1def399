"""The costs that no layout shows: the first call, a call's host time, and `accelerate` when idle."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import stridewise as sw

from .inductor import compiled_afresh
from .timing import Step, call_time, empty_disk_caches
from .workers import Job, Record


@dataclass
class Overheads(Job):
    def prepare(self) -> None:
        self._first_calls(lambda x, y: x * y + 1)  # loads both compilers, which happens once a process

    def measure(self) -> list[Record]:
        x, times = torch.ones(64, 64, device="cuda"), {}
        calls: dict[str, Step] = {"x * x": lambda: x * x, "x.sum(0)": lambda: x.sum(0)}
        for name, call in calls.items():
            times[f"{name}, eager"] = call_time(call, 500)
            with sw.accelerate():
                times[f"{name}, left alone by accelerate"] = call_time(call, 500)
        fused, compiled = sw.fuse(lambda a, b: a * b), compiled_afresh(torch.mul)
        products: dict[str, Any] = {"sw.mul": sw.mul, "a fused product": fused, "a compiled product": compiled}
        for name, function in products.items():
            function(x, x)
            times[f"{name}, no grad"] = call_time(lambda function=function: function(x, x), 500)  # type: ignore[misc]
        times |= self._first_calls(lambda x, y: torch.tanh(x * (1 + y)) * 3 - y)
        return [{"kind": "overhead", "what": what, "call_us": quantiles} for what, quantiles in times.items()]

    def _first_calls(self, function: Callable[..., Tensor]) -> dict[str, list[float]]:
        inputs, times = [torch.ones(shape, device="cuda", requires_grad=True) for shape in ((512, 512), (512,))], {}
        wrappers: dict[str, Any] = {"sw.fuse": sw.fuse, "torch.compile": compiled_afresh}
        for name, wrap in wrappers.items():
            with empty_disk_caches():
                start = time.perf_counter()
                wrap(function)(*inputs).sum().backward()
                torch.cuda.synchronize()
                elapsed = (time.perf_counter() - start) * 1e6
            times[f"first forward and backward, {name}, empty disk cache, one run"] = [elapsed] * 3
        return times
