"""Show what a call will do, by running it on fake tensors and planning its kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..autograd.derivatives import gradients
from ..backends import requested_backend, resolve
from ..formula.call import Call
from ..fusion.refusal import users_line
from ..planning.plan import Plan
from ..planning.work import Memory
from ..runtime.dry_run import DryRun, Place, current_dry_run
from ..runtime.operands import tensors_in
from ..runtime.traffic import COMPUTE_BOUND, Meter, backward_from, memory_in, planned, plans_of
from .description import Explanation, PlannedCall, StepCost
from .faking import run_dry
from .probing import probed

_UNCOMPILED = "it runs outside any compiled graph"
_WORTH_A_PROBE = 0.1  # the share of bytes outside graphs from which we look for the cause


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `function(*args, **kwargs)` will do in each stridewise call. Nothing is computed or written.

    It needs no GPU. If no argument requires grad, the backward is that for all floating operands. Given a
    compiled model, it shows what a training step gains over the uncompiled model's, and what is in the way.

    >>> sw.explain(sw.mul, torch.empty(8, 64, 1000, dtype=torch.bfloat16), torch.empty(1000, dtype=torch.bfloat16))
    mul of shape (8, 64, 1000)
      backend: ...
      forward: 2,050,000 bytes
        kernel map: merged shape (512, 1000), ... 16-byte accesses
      backward: ... bytes
        kernel sum_across: merged shape (512, 1000), ... 16-byte accesses
        kernel finish: ...
    """
    dry_run, _ = run_dry(function, args, kwargs)
    calls = tuple(_planned(dry_run, (args, kwargs)))
    if not (dry_run.graphs or dry_run.breaks):
        return Explanation(calls)
    with torch.compiler.set_stance("force_eager"):
        eager = step_cost(function, args, kwargs)
    compiled = step_cost(function, args, kwargs)
    outside = sum(
        moved.total() for place, moved in compiled.by_pytorch.items() if place and place.reason == _UNCOMPILED
    )
    # A break inside a loop leaves no graph to tell of it.
    if not dry_run.breaks and outside > _WORTH_A_PROBE * compiled.bytes:
        _, probe = run_dry(lambda function, *args, **kwargs: probed(function, args, kwargs), (function, *args), kwargs)
        dry_run.breaks.update([probe.cause] if probe and probe.cause else [])
    return Explanation(calls, eager, compiled, dry_run.breaks)


def planned_calls(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[PlannedCall]:
    return _planned(run_dry(function, args, kwargs)[0], (args, kwargs))


def _planned(dry_run: DryRun, arguments: Any) -> list[PlannedCall]:
    everything = not any(x.requires_grad for x in tensors_in(arguments))
    found = []
    for name, operands, calls, reason, in_a_graph in dry_run.notes:
        if calls is None:
            shape = next((x.shape for x in operands if x), ())
            found.append(PlannedCall(name, "eager", reason or "", shape, in_a_graph=in_a_graph))
            continue
        (call, launched), assumed = calls, everything and not in_a_graph
        inputs = operands[: len(call.inputs)]
        wanted = tuple(x is not None and x.is_floating and (assumed or x.requires_grad) for x in inputs)
        plans = planned(launched, memory_in(launched, operands)), _backward_plan(call, memory_in(call, inputs), wanted)
        chosen = resolve(requested_backend(), call.device)
        found.append(PlannedCall(name, *chosen, call.outputs[0].shape, *plans, reason, in_a_graph))
    return found


def step_cost(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> StepCost:
    """Of a forward and its backward, which starts from the scalar results if there are any."""
    meter = Meter(COMPUTE_BOUND, _place)

    def step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with meter:
            results = [y for y in tensors_in(function(*args, **kwargs)) if y.requires_grad]
            results = [y for y in results if not y.dim()] or results
            backward_from(results)

    plans = plans_of(run_dry(step, (function, *args), kwargs)[0].launches)
    moved, launches = sum(plan.bytes for plan in plans), sum(len(plan.launches) for plan in plans)
    return StepCost(meter.total + moved, meter.launches + launches, meter.peak, meter.moved)


def _place() -> Place:
    dry_run = current_dry_run()
    return (dry_run and dry_run.place) or Place("{}:{}".format(*users_line()), _UNCOMPILED)


def _backward_plan(call: Call, memory: Sequence[Memory | None], wanted: tuple[bool, ...]) -> Plan:
    shown = len(call.outputs) - call.hidden
    seeded = tuple(spec.dtype.is_floating_point and index < shown for index, spec in enumerate(call.outputs))
    pool, (backward, indices, _) = [*memory, *memory[len(call.inputs) :]], gradients(call, wanted, seeded)
    if backward is None:
        return Plan()
    return planned(
        backward, [*(pool[index] for index in indices), *(Memory(spec.strides) for spec in backward.outputs)]
    )
