"""From tasks in order to a schedule: pool indices, writes, and copies of what is about to be overwritten."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..autograd.unread import with_unread
from ..formula.call import Call
from ..formula.heads import Head, product
from ..runtime.heads import HeadStage, ProductStage
from ..runtime.indices import IndexCheck, IndexStage
from ..runtime.schedule import Schedule, ScheduledWrite
from ..runtime.stages import KernelStage, Stage, TorchStage
from ..runtime.writes import CopyIn
from ..tensors.graph import BakedScalar, StoredTensor, TensorGraph, Traced, as_returned, as_written
from .splits import Source

_FOR_THE_BACKWARD = "the backward needs a copy of a tensor that others may overwrite"
_FOR_A_LATER_STAGE = "a later kernel reads the old values of a tensor that is written"


class Task(NamedTuple):
    """A stage before its values have pool indices."""

    work: Any  # a `Call`, a `Head`, or the function of a `TorchOperation`
    operands: tuple[Source, ...]
    outputs: tuple[StoredTensor, ...]
    reason: str | None = None


def scheduled(
    graph: TensorGraph,
    tasks: Sequence[Task],
    sources: Sequence[Source],
    results: Sequence[Traced],
    exposed: frozenset[int],
    constant: frozenset[int],
) -> Schedule:
    """`sources` has the results, and then the values of the writes. See `Uses` for `exposed` and `constant`."""
    read = dict.fromkeys([*(x for task in tasks for x in task.operands), *sources, *graph.tensors])
    count = max((x for x in read if isinstance(x, int)), default=-1) + 1
    fixed = [x for x in read if isinstance(x, BakedScalar)]
    pool: dict[Source, int] = {x: index for index, x in enumerate([*range(count), *fixed])}  # type: ignore[misc]
    values: dict[int, dict[Source, ScheduledWrite]] = {}  # by the written input
    for (root, (views, value, is_tracked, versions)), source in zip(graph.writes, sources[len(results) :], strict=True):
        needs_grad = is_tracked and bool({root.input_index, *graph.history(value.current.index)} - constant)
        write = ScheduledWrite(root.input_index, tuple(view.take for view in views), is_tracked, needs_grad, versions)
        values.setdefault(root.input_index, {})[source] = write
    writes = tuple(write for own in values.values() for write in own.values())
    # An input is written last, unless a later call reads its new values from memory.
    early = {task.operands[0] for task in tasks if task.work is as_written}
    late = (Task(as_written, (index, *own), (None,)) for index, own in values.items() if index not in early)  # type: ignore[arg-type]
    stages: list[Stage] = []
    size = len(pool)
    for work, given, made, reason in (*tasks, *late):
        operands, outputs = tuple(pool[x] for x in given), range(size, size := size + len(made))
        pool.update(zip(made, outputs, strict=True))
        if isinstance(work, Call):
            stages.append(
                KernelStage(operands, outputs, work.prepared(), reason=reason, takes_shards=not work.has_lookups)
            )
        elif isinstance(work, Head):
            stages.append(HeadStage(operands, outputs, work, reason=reason, takes_shards=False))
        elif isinstance(work, IndexCheck):
            stages.append(IndexStage(operands, outputs, work, takes_shards=False))
        elif work is product:
            stages.append(ProductStage(operands, outputs, work, reason=reason))
        elif work is as_written:
            stages.append(CopyIn(operands, outputs, tuple(values[operands[0]].values())))
        else:  # the zeros of `with_unread` would be plain tensors among shards
            stages.append(TorchStage(operands, outputs, work, takes_shards=work is not with_unread, reason=reason))
            exposed = exposed.union(outputs if work is as_returned else ())
    schedule = Schedule(
        count,
        tuple(graph.tensors),
        tuple(x.number for x in fixed),
        tuple(stages),
        size,
        tuple(pool[x] for x in sources[: len(results)]),
        writes,
        may_record=any(not x.root.is_input for x in results) or any(write.is_tracked for write in writes),
        needs_pytorch=bool(graph.behind_aliases - constant),
    )
    return _with_copies(schedule, exposed, constant)


def _with_copies(schedule: Schedule, exposed: Collection[int], constant: Collection[int]) -> Schedule:
    """For a later stage that reads the old values, or for a backward. `exposed` has pool indices."""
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
        may_be_a_view = not stage.calls and not isinstance(stage, (ProductStage, IndexStage))
        if isinstance(stage, CopyIn):
            stale = (index for index in aliases[operands[0]] if last_reads.get(index, -1) > nth)
            old_values |= {index: cloned(index, _FOR_A_LATER_STAGE) for index in stale}
        elif may_be_a_view and operands and operands[0] in aliases:
            aliases[operands[0]].append(stage.outputs[0])
            aliases[stage.outputs[0]] = aliases[operands[0]]
        if may_be_a_view and not unsafe.isdisjoint(operands[:1]):
            unsafe.update(stage.outputs)
        if not varying.isdisjoint(operands):
            varying.update(stage.outputs)
        stages.append(dataclasses.replace(stage, operands=tuple(operands)))
    return schedule._replace(stages=tuple(stages), pool_size=pool_size)
