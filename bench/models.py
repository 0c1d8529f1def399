"""Whole training steps, and the costs that no layout shows: the first call, and `accelerate` when idle."""

import contextlib
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import stridewise as sw

from .inductor import compiled_afresh, forget_tuning
from .rows import COMPILED, OURS
from .timing import Step, call_time, peak_bytes
from .workers import Record

MODELS = ("BERT", "Llama", "LSTMCell", "MLP")


def _transformer(name: str, tiny: bool) -> tuple[torch.nn.Module, Callable[[Any], Tensor]]:
    import transformers

    width, batch, tokens = (32, 2, 8) if tiny else (1024, 16, 1024)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": 2, "num_attention_heads": 8}
    sizes |= {"vocab_size": 1000, "max_position_embeddings": tokens}
    if name == "BERT":
        model = transformers.BertModel(
            transformers.BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        )
    else:
        model = transformers.LlamaModel(transformers.LlamaConfig(**sizes, use_cache=False))
    ids = torch.randint(1000, (batch, tokens))
    return model, lambda run: run(ids).last_hidden_state


def _layers(name: str, nn: Any, tiny: bool) -> tuple[torch.nn.Module, Callable[[Any], Tensor]]:
    width, batch = (8, 2) if tiny else (1024, 16384)
    x = torch.randn(batch, width)
    if name == "LSTMCell":
        return nn.LSTMCell(width, width), lambda cell: cell(x, cell(x, cell(x, cell(x))))[0]
    first = (
        [nn.Linear(width, 4 * width), nn.GELU()] if nn is torch.nn else [nn.Linear(width, 4 * width, activation="gelu")]
    )
    return torch.nn.Sequential(*first, nn.Linear(4 * width, width)), lambda run: run(x)


@dataclass
class TrainingStep:
    """Forward and backward in bf16. Transformers run under `accelerate`; the others use `sw.nn`."""

    model: str
    implementation: str
    device: str
    step: Step | None = field(default=None, repr=False)
    accelerated: Any = field(default=None, repr=False)  # the last step's report

    def prepare(self) -> None:
        ours, tiny, unedited = self.implementation == OURS, self.device != "cuda", self.model in ("BERT", "Llama")
        torch.manual_seed(0)
        with torch.device(self.device), _default_dtype(torch.bfloat16):
            model, output = (
                _transformer(self.model, tiny) if unedited else _layers(self.model, sw.nn if ours else torch.nn, tiny)
            )
        run = compiled_afresh(model, fullgraph=False) if self.implementation == COMPILED else model

        def step() -> Tensor:
            # Without a GPU the point is to check the kernels, which `auto` would not run.
            with (
                sw.backend("triton" if tiny else "auto"),
                sw.accelerate() if ours and unedited else contextlib.nullcontext() as self.accelerated,
            ):
                loss = output(run)[..., :8].float().square().mean()
            loss.backward()
            model.zero_grad()
            return loss.detach()

        self.step = step
        step()

    def measure(self) -> list[Record]:
        assert self.step is not None
        if self.implementation == COMPILED:
            forget_tuning()
        record: Record = {
            "kind": "model",
            "model": self.model,
            "implementation": self.implementation,
            "loss": float(self.step()),
        }
        if self.accelerated is not None:
            left: Counter[str] = Counter()
            for (_, reason), count in self.accelerated.left.items():
                left[reason] += count
            record |= {"taken": dict(self.accelerated.taken), "left": dict(left)}
        if self.device == "cuda":
            record |= {"peak_bytes": peak_bytes(self.step), "call_us": call_time(self.step, calls=3)}
        return [record]


@contextlib.contextmanager
def _default_dtype(dtype: torch.dtype) -> Any:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@dataclass
class Overheads:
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
            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.dict(os.environ, TRITON_CACHE_DIR=folder, TORCHINDUCTOR_CACHE_DIR=folder),
            ):
                start = time.perf_counter()
                wrap(function)(*inputs).sum().backward()
                torch.cuda.synchronize()
                elapsed = (time.perf_counter() - start) * 1e6
            times[f"first forward and backward, {name}, empty disk cache, one run"] = [elapsed] * 3
        return times
