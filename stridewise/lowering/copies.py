"""Copy what is about to be overwritten: for a later stage, or for a backward that would read it."""

import dataclasses
from collections.abc import Collection

from torch import Tensor

from ..runtime.schedule import Schedule
from ..runtime.stages import Stage, TorchStage
from ..runtime.writes import CopyIn

_FOR_THE_BACKWARD = "the backward needs a copy of a tensor that others may overwrite"
_FOR_A_LATER_STAGE = "a later kernel reads the old values of a tensor that is written"


def with_copies(schedule: Schedule, exposed: Collection[int], constant: Collection[int]) -> Schedule:
    """Both have pool indices. Others may overwrite the `exposed` tensors, and `constant` inputs need no gradient."""
    unsafe = {*exposed, *(write.input_index for write in schedule.writes)}
    if not unsafe:
        return schedule
    varying = set(schedule.tensors).difference(constant)
    last_reads = {index: nth for nth, stage in enumerate(schedule.stages) for index in stage.operands}
    aliases = {index: [index] for index in schedule.tensors}  # the views of an input all share its list
    old_values: dict[int, int] = {}
    stages: list[Stage] = []
    pool_size = schedule.pool_size

    def cloned(index: int, reason: str) -> int:
        nonlocal pool_size
        stages.append(TorchStage((index,), range(pool_size, pool_size + 1), Tensor.clone, reason=reason))
        varying.update([pool_size] if index in varying else [])
        pool_size += 1
        return pool_size - 1

    for nth, stage in enumerate(schedule.stages):
        operands = [old_values.get(index, index) for index in stage.operands]
        for position in stage.saved(tuple(index in varying for index in operands)):
            if operands[position] in unsafe:
                if copying := stage.saving_a_copy(position):
                    stage = copying
                else:
                    operands[position] = cloned(operands[position], _FOR_THE_BACKWARD)
        if isinstance(stage, CopyIn):
            stale = (index for index in aliases[operands[0]] if last_reads.get(index, -1) > nth)
            old_values |= {index: cloned(index, _FOR_A_LATER_STAGE) for index in stale}
        elif stage.may_give_a_view and operands and operands[0] in aliases:
            aliases[operands[0]].append(stage.outputs[0])
            aliases[stage.outputs[0]] = aliases[operands[0]]
        if stage.may_give_a_view and not unsafe.isdisjoint(operands[:1]):
            unsafe.update(stage.outputs)
        if not varying.isdisjoint(operands):
            varying.update(stage.outputs)
        stages.append(dataclasses.replace(stage, operands=tuple(operands)))
    return schedule._replace(stages=tuple(stages), pool_size=pool_size)
