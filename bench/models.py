"""Whole training steps, timed on a GPU."""

import contextlib
import functools
import importlib.util
import operator
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import stridewise as sw

from .inductor import at_its_best, compiled_afresh, forget_tuning
from .networks import NETWORKS, build
from .rows import COMPILED, OURS
from .timing import Step, call_time, empty_disk_caches, peak_bytes
from .workers import Job, Record

BACKEND = "stridewise backend"  # and OURS is `sw.nn` where a model has drop-ins, or else `accelerate`


def training_steps(models: Sequence[str], tiny: bool) -> list[Job]:
    """By implementation, since a wave of jobs waits for its slowest compiler."""
    ways = {BACKEND: models, "eager": models, COMPILED: models}
    for name in models:
        for peer, (needs, _) in NETWORKS[name].peers.items():
            ways[peer] = [*ways.get(peer, ()), *([name] if importlib.util.find_spec(needs) else [])]
    return [TrainingStep(name, way, "cuda", tiny) for way, names in (ways | {OURS: models}).items() for name in names]


@dataclass
class TrainingStep(Job):
    """A forward and backward."""

    model: str
    implementation: str
    device: str
    tiny: bool = False
    step: Step | None = field(default=None, repr=False)
    accelerated: Any = field(default=None, repr=False)  # the last step's report
    found: Record = field(default_factory=dict, repr=False)
    caches: contextlib.ExitStack = field(default_factory=contextlib.ExitStack, repr=False)

    @property
    def is_isolated(self) -> bool:  # type: ignore[override]
        """So that the first step finds nothing compiled, and Liger's patches reach no other model."""
        return self.device == "cuda"

    @property
    def gpu_bytes(self) -> int:  # type: ignore[override]
        return 0 if self.tiny else NETWORKS[self.model].gpu_bytes

    def prepare(self) -> None:
        self.caches.enter_context(empty_disk_caches())
        self.step, start = self._step(), time.perf_counter()
        try:
            float(self.step())
        except RuntimeError as error:
            if not self.implementation.startswith(COMPILED):
                raise
            self.found = {"error": str(error).partition("\n")[0][:200]}  # as for a third derivative
        else:
            self.found = {"first_step_us": (time.perf_counter() - start) * 1e6} if self.device == "cuda" else {}

    def _step(self) -> Step:
        drops_in = self.implementation == OURS and NETWORKS[self.model].has_drop_ins
        accelerates = self.implementation == OURS and not drops_in
        model, loss_of = build(self.model, self.device, sw.nn if drops_in else torch.nn, self.tiny)
        run, parameters = self._wrapped(model), [x for x in model.parameters() if x.requires_grad]
        if self.implementation.startswith(COMPILED) and NETWORKS[self.model].is_second_order:
            # Inductor has no second derivative, but can compile a first one that is taken inside its graph.
            run, loss_of = compiled_afresh(functools.partial(loss_of, model), fullgraph=False), operator.call

        def step() -> Tensor:
            # A tiny model is there to check the kernels, which `auto` would not run.
            with (
                sw.backend("triton" if self.tiny else "auto"),
                sw.accelerate() if accelerates else contextlib.nullcontext() as self.accelerated,
            ):
                loss = loss_of(run)
            if loss.requires_grad:
                torch.autograd.grad(loss, parameters, allow_unused=True)
            return loss.detach()

        return step

    def _wrapped(self, model: torch.nn.Module) -> Any:
        if self.implementation.startswith(COMPILED):
            self.caches.enter_context(at_its_best())
        if peer := NETWORKS[self.model].peers.get(self.implementation):
            return peer[1](model)
        if self.implementation == COMPILED:
            return compiled_afresh(model, fullgraph=False)
        return _with_our_backend(self.model, model) if self.implementation == BACKEND else model

    def measure(self) -> list[Record]:
        with self.caches:
            identity = {"kind": "model", "model": self.model, "implementation": self.implementation}
            return [identity | self.found | ({} if "error" in self.found else self._measured())]

    def _measured(self) -> Record:
        assert self.step is not None
        if self.implementation.startswith(COMPILED):
            forget_tuning()
        record: Record = {"loss": float(self.step()), "second_order": NETWORKS[self.model].is_second_order}
        if self.accelerated is not None:
            left: Counter[str] = Counter()
            for (_, reason), count in self.accelerated.left.items():
                left[reason] += count
            record |= {"taken": dict(self.accelerated.taken), "left": dict(left)}
        if self.device == "cuda":
            record |= {"peak_bytes": peak_bytes(self.step), "call_us": call_time(self.step, calls=3)}
        return record


def _with_our_backend(name: str, model: torch.nn.Module) -> Any:
    torch.compiler.reset()  # other models count towards Dynamo's recompile limit
    if NETWORKS[name].by_layers:
        return sw.compile(model)
    return torch.compile(model, backend="stridewise", dynamic=False)
