"""Show what a call will do, by running it on fake tensors and planning its kernels."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
from ..runtime.observer import Observation, observer, observers_mode
from ..runtime.operands import tensors_in
from .comparison import Attention, step_bytes
from .description import Explanation, PlannedCall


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
        eager = _all_bytes(function, args, kwargs)
    return Explanation(calls, eager, _all_bytes(function, args, kwargs))


def planned_calls(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[PlannedCall]:
    calls: list[PlannedCall] = []
    everything = not any(x.requires_grad for x in tensors_in((args, kwargs)))

    def observe(seen: Observation) -> None:
        name, operands, call, reason, in_place, in_a_graph, is_running = seen
        if call is None:
            shape = next((tuple(x.shape) for x in tensors_in(operands)), ())
            calls.append(PlannedCall(name, "eager", reason or "", shape, in_a_graph=in_a_graph))
        elif not is_running:
            assumed = everything and not in_a_graph
            wanted = tuple(
                isinstance(x, Tensor) and x.is_floating_point() and (assumed or x.requires_grad) for x in operands
            )
            chosen, plans = resolve(requested_backend(), call.device), _plans(call, in_place, operands, wanted)
            calls.append(PlannedCall(name, *chosen, call.outputs[0].shape, *plans, reason, in_a_graph))

    with _faked(observe, args, kwargs) as (args, kwargs):
        function(*args, **kwargs)
    return calls


def _all_bytes(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    kernels: list[int] = []

    def observe(seen: Observation) -> None:
        if seen.call and seen.is_running:
            kernels.append(_plans(seen.call, None, seen.operands, (False,) * len(seen.operands))[0].bytes)

    with _faked(observe, args, kwargs) as (args, kwargs):
        return step_bytes(lambda: function(*args, **kwargs)) + sum(kernels)


@contextmanager
def _faked(observe: Callable[[Observation], None], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    mode = internals.FakeTensorMode(allow_non_fake_inputs=True)
    arguments = internals.tree_map_only(Tensor, mode.from_tensor, (tuple(args), kwargs))
    token, mode_token = observer.set(observe), observers_mode.set(_FakeCaptured(mode))
    try:
        with mode, observers_mode.get():
            yield arguments
    finally:
        observer.reset(token)
        observers_mode.reset(mode_token)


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


def _plans(call: Call, in_place: Call | None, operands: Sequence[Any], wanted: tuple[bool, ...]) -> tuple[Plan, Plan]:
    on_gpu = call.device.type == "cuda" and torch.cuda.is_available()
    processors = torch.cuda.get_device_properties(call.device).multi_processor_count if on_gpu else H100_MULTIPROCESSORS
    offsets = [int(x.storage_offset()) * x.element_size() if isinstance(x, Tensor) else 0 for x in operands]
    inputs = [memory_of(x, call.device, offset) for x, offset in zip(operands, offsets, strict=True)]
    outputs = [Memory(spec.strides) for spec in call.outputs]
    stored = inputs[:1] if in_place else [Memory(spec.strides) for spec in call.stored.outputs]
    forward = plan(in_place or call.stored, [*inputs, *stored], processors)
    shown = len(call.outputs) - call.hidden
    seeded = tuple(spec.dtype.is_floating_point and index < shown for index, spec in enumerate(call.outputs))
    pool, (backward, places, _) = [*inputs, *outputs, *outputs], gradients(call, wanted, seeded)
    if backward is None:
        return forward, Plan()
    results = [Memory(spec.strides) for spec in backward.outputs]
    return forward, plan(backward, [*(pool[place] for place in places), *results], processors)
