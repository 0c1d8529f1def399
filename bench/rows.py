"""One case at one size: check every implementation against float64, then time it."""

import contextlib
import functools
import importlib.util
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import stridewise as sw
from stridewise.models.explanation import planned_calls
from stridewise.runtime.operands import tensors_in

from .cases import CASES, Function, directions, make_inputs, seeded
from .inductor import allow_repeated_backwards, compiled_afresh, forget_tuning
from .timing import Step, call_time, captured, kernel_time, peak_bytes
from .workers import Job, Record

OURS, COMPILED = "stridewise", "torch.compile"
# On the norm of the error. Eager bf16 rounds every intermediate, and its gradients need this much.
_TOLERANCES = {"bf16": 3e-2, "fp32": 1e-4}
_DRAWS_DIFFER = 0.2
_CHECKED_BYTES = 1 << 25  # above this, float64 is too large to keep in every worker, and eager is the reference
_PEAK_OVER_SIZE = 8  # of the memory that checking a row takes


def steps(function: Function, inputs: Sequence[Tensor]) -> dict[str, Step]:
    outputs, trained = tensors_in(function(*inputs)), [x for x in inputs if x.requires_grad]
    draw = functools.partial(
        torch.rand, dtype=torch.bfloat16, device=inputs[0].device, generator=seeded(inputs[0].device, 1)
    )
    # Positive, so that a summed gradient does not cancel to nothing. Drawn in bf16 for every dtype to agree.
    seeds = [torch.empty_like(y).copy_(draw(y.shape)) for y in outputs]
    backward = functools.partial(torch.autograd.grad, outputs, trained, seeds, retain_graph=True, allow_unused=True)
    return {"forward": lambda: function(*inputs)} | ({"backward": backward} if trained else {})


def both_directions(function: Function, inputs: Sequence[Tensor]) -> Step:
    """For a loss, whose backward starts from 1."""
    trained = [x for x in inputs if x.requires_grad]
    return lambda: torch.autograd.grad(function(*inputs), trained)


def floor_bytes(function: Function, inputs: Sequence[Tensor]) -> dict[str, int]:
    calls = planned_calls(function, inputs, {})
    return {way: sum(getattr(call, way).floor_bytes for call in calls) for way in directions(inputs)}


@dataclass
class Row(Job):
    case: str
    dtype: str
    size: int
    device: str
    peers: bool = True
    timed: bool = True
    functions: dict[str, Function] = field(default_factory=dict, repr=False)
    errors: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def gpu_bytes(self) -> int:  # type: ignore[override]
        return _PEAK_OVER_SIZE * self.size

    def prepare(self) -> None:
        case = CASES[self.case]
        self.functions = {OURS: case.ours, "eager": case.eager}
        if self.peers:
            allow_repeated_backwards()
            self.functions[COMPILED] = compiled_afresh(case.eager)
            if case.peer and (case.peer[0] != "Liger" or importlib.util.find_spec("liger_kernel")):
                self.functions[case.peer[0]] = case.peer[1]
            if case.group in ("dense", "broadcast", "strided") and importlib.util.find_spec("flag_gems"):
                self.functions["FlagGems"] = case.eager
        expected = _results(case.eager, self._exact_inputs if self.size <= _CHECKED_BYTES else self._inputs)
        for name, function in self.functions.items():
            try:
                with _context(name):
                    results = _results(function, self._inputs)
                pairs = zip(results, expected, strict=True)
                gap = max((_gap_in_size if case.is_random else _gap)(got, wanted) for got, wanted in pairs)
                del pairs
                del results
                if not gap <= _TOLERANCES[self.dtype]:
                    self.errors[name] = f"wrong result: relative error {gap:.2g}"
            except Exception as error:
                self.errors[name] = self._logged(name, error)

    def measure(self) -> list[Record]:
        inputs = self._inputs()
        floors = floor_bytes(CASES[self.case].ours, inputs)
        if CASES[self.case].peer_is_joint:
            floors["both"] = sum(floors.values())
        identity = {
            "kind": "row",
            "case": self.case,
            "group": CASES[self.case].group,
            "dtype": self.dtype,
            "size": self.size,
        }
        identity["shapes"] = [list(x.shape) for x in inputs]
        records = [{**identity, "implementation": name, "error": error} for name, error in self.errors.items()]
        if not self.timed:
            return [*records, {**identity, "kind": "checked"}]
        correct = [name for name in self.functions if name not in self.errors]
        if COMPILED in correct:
            forget_tuning()
        makers = {name: functools.partial(self._steps, name, inputs) for name in correct}
        for name, make_steps in (makers | {"copy": functools.partial(_copies, floors, self.device)}).items():
            try:
                with _context(name):
                    for way, step in make_steps().items():
                        records.append(
                            {**identity, "direction": way, "floor_bytes": floors[way], **self._timed(name, step)}
                        )
            except Exception as error:
                records.append(
                    {**identity, "implementation": name, "error": f"while timing: {self._logged(name, error)}"}
                )
        return records

    def _steps(self, name: str, inputs: Sequence[Tensor]) -> dict[str, Step]:
        function = self.functions[name]
        each = {} if self._is_joint(name) else steps(function, inputs)
        return each | ({"both": both_directions(function, inputs)} if CASES[self.case].peer_is_joint else {})

    def _is_joint(self, name: str) -> bool:
        case = CASES[self.case]
        return case.peer_is_joint and case.peer is not None and name == case.peer[0]

    def _logged(self, name: str, error: Exception) -> str:
        """Printed at once, since a fault on the GPU ends this process before it can return a record."""
        print(f"{name} failed in {self!r}:", *traceback.format_exception(error), sep="\n", flush=True)
        return repr(error)[:200]

    def _inputs(self) -> list[Tensor]:
        return make_inputs(self.case, self.dtype, self.size, self.device)

    def _exact_inputs(self) -> list[Tensor]:
        wide = ((x.detach().double() if x.is_floating_point() else x, x.requires_grad) for x in self._inputs())
        return [x.requires_grad_(is_trained) for x, is_trained in wide]

    def _timed(self, name: str, step: Step) -> Record:
        step()  # a first call may compile or autotune
        peak = peak_bytes(step)
        whole = call_time(step, calls=max(2, min(10, (1 << 31) // self.size)))
        kernel = kernel_time(step if self._is_joint(name) else captured(step))
        return {"implementation": name, "kernel_us": kernel, "call_us": whole, "peak_bytes": peak}


def _copies(floors: dict[str, int], device: str) -> dict[str, Step]:
    """For each direction, a device copy that moves its floor."""
    sizes = {way: max(floor // 32, 1) * 16 for way, floor in floors.items()}
    source = torch.empty(max(sizes.values()), dtype=torch.uint8, device=device).random_(generator=seeded(device, 0))
    target = torch.empty_like(source)
    return {way: functools.partial(target[:size].copy_, source[:size]) for way, size in sizes.items()}


def _context(name: str) -> Any:
    if name == "FlagGems":
        import flag_gems

        ops = ["add", "mul", "true_divide", "maximum", "tanh", "tanh_backward", "neg", "sum", "sum_dim"]
        return flag_gems.use_gems(include=ops)
    return sw.backend("triton") if name == OURS else contextlib.nullcontext()


def _results(function: Function, inputs: Callable[[], Sequence[Tensor]]) -> list[Tensor]:
    """Each direction gets inputs of its own, since a peer may overwrite them."""
    outputs = [y.detach() for y in tensors_in(function(*inputs()))]
    return outputs + tensors_in(steps(function, inputs()).get("backward", list)())


def _gap(got: Tensor, wanted: Tensor) -> float:
    if got.shape != wanted.shape:
        return float("inf")
    norm = torch.linalg.vector_norm
    wide = torch.promote_types(wanted.dtype, torch.float32)
    return float(norm(got - wanted, dtype=wide) / norm(wanted, dtype=wide).clamp(min=1e-30))


def _gap_in_size(got: Tensor, wanted: Tensor) -> float:
    """Beyond what another draw can explain. The tests check the values."""
    ours, theirs = (float(torch.linalg.vector_norm(x, dtype=torch.float64)) for x in (got, wanted))
    return max(0.0, abs(ours / theirs - 1) - _DRAWS_DIFFER) if got.shape == wanted.shape else float("inf")
