"""A call saves its own copy of an input that others may overwrite before the backward."""

import dataclasses
import math
from collections.abc import Collection, Sequence

from torch import Tensor

from ..autograd.derivatives import saving
from ..formula.call import Call
from ..formula.shapes import strides_like
from ..runtime.schedule import Schedule, Stage, as_returned

_REASON = "the backward needs a copy of a tensor that others may overwrite"


def with_copies(schedule: Schedule, exposed: Collection[int], constant: Collection[int]) -> Schedule:
    """Both have places among the recording's inputs. The `constant` ones need no gradient.

    A result that later calls read is exposed too.
    """
    if not exposed and not any(stage.work is as_returned for stage in schedule.stages):
        return schedule
    count = len(schedule.used) + len(schedule.numbers)
    moved = list(range(count))  # where each item of the pool is now
    unsafe = {nth for nth, place in enumerate(schedule.used) if place in exposed}
    varying = {nth for nth, place in enumerate(schedule.used) if place in schedule.tensors and place not in constant}
    stages: list[Stage] = []
    for stage in schedule.stages:
        work, operands = stage.work, [moved[place] for place in stage.operands]
        own = range(len(moved), len(moved) + (len(work.outputs) if isinstance(work, Call) else 1))
        if isinstance(work, Call):
            for position in _saved_inputs(work, [place in varying for place in stage.operands]):
                if stage.operands[position] not in unsafe:
                    continue
                if _can_copy(work, position):
                    work = _copying(work, position)
                else:
                    stages.append(Stage(Tensor.clone, (operands[position],), _REASON))
                    operands[position], count = count, count + 1
        elif work is as_returned or not unsafe.isdisjoint(stage.operands[:1]):  # the latter may give a view
            unsafe.update(own)
        if not varying.isdisjoint(stage.operands):
            varying.update(own)
        stages.append(stage._replace(work=work, operands=tuple(operands)))
        moved += range(count, count + len(own))
        count += len(work.outputs) if isinstance(work, Call) else 1
    return schedule._replace(
        stages=tuple(stages),
        results=tuple(moved[place] for place in schedule.results),
        writes=tuple(write._replace(source=moved[write.source]) for write in schedule.writes),
    )


def _saved_inputs(call: Call, may_need_gradients: Sequence[bool]) -> list[int]:
    wanted = tuple(
        may and spec.dtype.is_floating_point and position not in call.detached
        for position, (spec, may) in enumerate(zip(call.inputs, may_need_gradients, strict=True))
    )
    return [place for place in saving(call, wanted).saved if place < len(call.inputs)] if any(wanted) else []


def _can_copy(call: Call, position: int) -> bool:
    """Whether it reads each element once, and a copy would add no edge to autograd's graph."""
    spec = call.inputs[position]
    read = len([nth for operand, nth in call.formula.inputs if operand == position])
    is_read_once = spec.is_covered(call.shape) and read * math.prod(call.shape) == math.prod(spec.shape) > 1
    return is_read_once and read == len(spec.window_numbers) and position not in call.detached


def _copying(call: Call, position: int) -> Call:
    """With a hidden output that the backward reads in place of this input."""
    spec, formula, new = call.inputs[position], call.formula, len(call.outputs)
    loads = {step.detail: index for index, step in enumerate(formula.steps) if step.op == "input"}
    copy = tuple(loads[position, nth] for nth in spec.window_numbers)
    return dataclasses.replace(
        call,
        formula=formula._replace(results=(*formula.results, copy)),
        outputs=(*call.outputs, spec._replace(strides=strides_like(spec.shape, spec.strides))),
        saved=(*call.saved, new),
        hidden=call.hidden + 1,
        originals=call.originals and (*call.originals, new),
    )
