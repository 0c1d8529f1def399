"""Run a schedule. `bind` prepares one for ordinary tensors, and `run` serves all else, including `explain`.

Each takes a fallback: a function of the inputs that gives the same results in plain PyTorch.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import torch_internals as internals
from ..autograd.binding import Backend
from ..backends import requested_backend
from ..kernels.runner import picker
from .dry_run import current_dry_run
from .operands import left_to_torch, unsupported
from .schedule import Schedule
from .shards import NotLocal, are_shards
from .stages import Bound, Outputs, Stage
from .writes import Writer, WritingStage


def bind(schedule: Schedule, inputs: tuple[Any, ...], backend: str, fallback: Bound) -> Bound:
    """For inputs with the signature of these, in the same grad mode, while nothing transforms or traces them."""
    if not schedule.writes:
        return fallback if schedule.needs_pytorch else _bind_stages(schedule, inputs, backend)
    writer = Writer(schedule, inputs, backend)
    bound = _bind_stages(writer.schedule, inputs, backend)
    return lambda inputs: (bound if writer.check(inputs) and not schedule.needs_pytorch else fallback)(inputs)


def _bind_stages(schedule: Schedule, inputs: tuple[Any, ...], backend: str) -> Bound:
    count, numbers, stages = schedule.input_count, schedule.numbers, schedule.stages
    if len(stages) == 1 and schedule.results == tuple(stages[0].outputs):  # the usual case needs no pool
        indices = [index if index < count else index - count + len(inputs) for index in stages[0].operands]
        pick, shown = picker(indices), len(schedule.results)
        only = stages[0].bind(pick(inputs + numbers), backend)
        if indices == list(range(len(inputs))) and not (stages[0].calls and stages[0].calls[0].hidden):
            return only
        return lambda inputs: only(pick(inputs + numbers))[:shown]
    bound: dict[Stage, Bound] = {}

    def run_stage(stage: Stage, operands: tuple[Any, ...]) -> Outputs:
        # The first run shows the signatures of what one stage passes to another.
        return (bound.get(stage) or bound.setdefault(stage, stage.bind(operands, backend)))(operands)

    return lambda inputs: _run_stages(schedule, inputs, run_stage)


def _run_stages(schedule: Schedule, inputs: Sequence[Any], run_stage: Callable[[Stage, Any], Outputs]) -> Outputs:
    pool: list[Any] = [*inputs[: schedule.input_count], *schedule.numbers]
    pool += [None] * (schedule.pool_size - len(pool))
    for stage in schedule.stages:
        outputs, own = run_stage(stage, tuple([pool[index] for index in stage.operands])), stage.outputs
        pool[own.start : own.stop] = outputs[: len(own)]
    return [pool[index] for index in schedule.results]


def run(name: str, schedule: Schedule, inputs: Sequence[Any], fallback: Bound) -> Outputs:
    dry_run, backend = current_dry_run(), requested_backend()
    # Forward mode goes on inside `no_grad`, and an `enable_grad` block records only its own part.
    has_mixed_modes = schedule.has_no_grad_part and (schedule.enables_grad or internals.is_transformed())
    if not dry_run and (schedule.writes or schedule.needs_pytorch or has_mixed_modes):
        return fallback(tuple(inputs))

    def watch(stage: Stage, operands: Sequence[Any]) -> Outputs:
        assert dry_run
        dry_run.note(name, stage.inputs_of_the_call(operands), stage.calls, stage.reason)
        return operands[:1] if isinstance(stage, WritingStage) else stage.apply(operands, dry_run)

    with torch.set_grad_enabled(torch.is_grad_enabled() or schedule.enables_grad):
        tensors = [inputs[index] for index in schedule.tensors]
        if dry_run:
            return _run_stages(schedule, inputs, watch)
        if not left_to_torch(tensors):
            return _run_stages(schedule, inputs, lambda stage, operands: stage.apply(operands, backend))
        if are_shards(tensors) and all(stage.takes_shards for stage in schedule.stages):
            with contextlib.suppress(NotLocal):
                return _run_stages(schedule, inputs, lambda stage, operands: stage.on_shards(operands, backend))
        return fallback(tuple(inputs))


def backend_in_effect() -> Backend:
    """For a call that is no stage of a schedule."""
    return current_dry_run() or requested_backend()


def takes(operands: Sequence[Any], writes: bool = False) -> bool:
    """Whether `run` might do more with these than to fall back, so that they are worth a recording."""
    if writes and not current_dry_run():
        return False
    return not left_to_torch(operands) or (
        not unsupported(operands) and bool(current_dry_run() or are_shards(operands))
    )


def note_fallback(name: str, operands: Sequence[Any]) -> None:
    """PyTorch is about to run a whole call. If that is for want of a kernel, the triton backend raises."""
    if reason := unsupported(operands):
        if dry_run := current_dry_run():
            dry_run.note(name, operands, None, reason)
        elif requested_backend() == "triton" and not internals.is_traced():
            raise NotImplementedError(f"{name}() on the triton backend: {reason}")
