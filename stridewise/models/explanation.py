"""Show what a call will do, by running it on fake tensors and planning its kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_internals as internals
from ..autograd.derivatives import gradients
from ..backends import backend, requested_backend, resolve
from ..formula.call import Call
from ..kernels.runner import memory_of
from ..planning.plan import H100_MULTIPROCESSORS, Plan, plan
from ..planning.work import Memory
from ..runtime.dry_run import DryRun, dry_running
from ..runtime.operands import tensors_in
from .description import Explanation, PlannedCall
from .traffic import Attention, step_bytes


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `function(*args, **kwargs)` will do in each stridewise call. Nothing is computed or written.

    It needs no GPU. If no argument requires grad, the backward is that for all floating operands. Given a
    model compiled with this backend, it shows each region, what is left to PyTorch, and eager's bytes beside ours.

    >>> sw.explain(sw.mul, torch.empty(8, 64, 1000, dtype=torch.bfloat16), torch.empty(1000, dtype=torch.bfloat16))
    mul of shape (8, 64, 1000)
      backend: ...
      forward: 2,050,000 bytes
        kernel map: merged shape (512, 1000), ... 16-byte accesses
      backward: ... bytes
        kernel sum_across: merged shape (512, 1000), ... 16-byte accesses
        kernel finish: ...
    """
    calls = tuple(planned_calls(function, args, kwargs))
    if not any(call.in_a_graph for call in calls):
        return Explanation(calls)
    with backend("eager"):
        eager = all_bytes(function, args, kwargs)
    return Explanation(calls, eager, all_bytes(function, args, kwargs))


def planned_calls(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[PlannedCall]:
    everything = not any(x.requires_grad for x in tensors_in((args, kwargs)))
    dry_run, _ = _dry_run(function, args, kwargs)
    planned = []
    for name, operands, calls, reason, in_a_graph in dry_run.notes:
        if calls is None:
            shape = next((tuple(x.shape) for x in tensors_in(operands)), ())
            planned.append(PlannedCall(name, "eager", reason or "", shape, in_a_graph=in_a_graph))
            continue
        (call, launched), assumed = calls, everything and not in_a_graph
        inputs = operands[: len(call.inputs)]
        wanted = tuple(isinstance(x, Tensor) and x.is_floating_point() and (assumed or x.requires_grad) for x in inputs)
        plans = _plan(launched, _memory(launched, operands)), _backward_plan(call, _memory(call, inputs), wanted)
        chosen = resolve(requested_backend(), call.device)
        planned.append(PlannedCall(name, *chosen, call.outputs[0].shape, *plans, reason, in_a_graph))
    return planned


def all_bytes(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    """Of a forward and backward: the kernels' and those of PyTorch's memory-bound operations."""
    dry_run, pytorchs = _dry_run(lambda *args, **kwargs: step_bytes(lambda: function(*args, **kwargs)), args, kwargs)
    stored = ((call.stored, operands) for call, operands in dry_run.launches)
    return int(pytorchs) + sum(_plan(call, _memory(call, operands)).bytes for call, operands in stored)


def _dry_run(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[DryRun, Any]:
    mode = internals.FakeTensorMode(allow_non_fake_inputs=True)
    args, kwargs = internals.tree_map_only(Tensor, mode.from_tensor, (tuple(args), kwargs))
    dry_run = DryRun(_FakeCaptured(mode))
    with dry_running(dry_run), mode, dry_run.faking:
        return dry_run, function(*args, **kwargs)


class _FakeCaptured(TorchFunctionMode):
    """Keeps a module's own buffers and parameters from being written."""

    def __init__(self, mode: internals.FakeTensorMode) -> None:
        super().__init__()
        self.mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        args, kwargs = internals.as_fake((args, kwargs or {}), self.mode)
        if func is torch.nn.functional.scaled_dot_product_attention:
            return Attention.apply(*args[:3], *(kwargs[name] for name in ("query", "key", "value")[len(args) :]))
        return func(*args, **kwargs)


internals.never_compile_alone(_FakeCaptured.__torch_function__)


def _memory(call: Call, operands: Sequence[Any]) -> list[Memory | None]:
    """Of the call's inputs and outputs. The operands may end with a tensor that it overwrites."""
    offsets = [int(x.storage_offset()) * x.element_size() if isinstance(x, Tensor) else 0 for x in operands]
    given = [memory_of(x, call.device, offset) for x, offset in zip(operands, offsets, strict=True)]
    return [*given, *(Memory(spec.strides) for spec in call.outputs[len(given) - len(call.inputs) :])]


def _plan(call: Call, memory: Sequence[Memory | None]) -> Plan:
    on_gpu = call.device.type == "cuda" and torch.cuda.is_available()
    processors = torch.cuda.get_device_properties(call.device).multi_processor_count if on_gpu else H100_MULTIPROCESSORS
    return plan(call, memory, processors)


def _backward_plan(call: Call, memory: Sequence[Memory | None], wanted: tuple[bool, ...]) -> Plan:
    shown = len(call.outputs) - call.hidden
    seeded = tuple(spec.dtype.is_floating_point and index < shown for index, spec in enumerate(call.outputs))
    pool, (backward, indices, _) = [*memory, *memory[len(call.inputs) :]], gradients(call, wanted, seeded)
    if backward is None:
        return Plan()
    return _plan(backward, [*(pool[index] for index in indices), *(Memory(spec.strides) for spec in backward.outputs)])
