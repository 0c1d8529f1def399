"""Move each gather into the calls that read it, and each scatter into the call that computes its edges."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..formula.call import Call, Lookup, Spec
from ..formula.edges import axes_of, common_edge_axes, copying, through
from ..tensors.graph import StoredTensor
from ..tensors.torch_ops.lookups import Gather, Scatter
from .scheduling import Task
from .splits import Source


def with_lookups(tasks: Sequence[Task], results: Collection[Source]) -> list[Task]:
    if not any(isinstance(task.work, (Gather, Scatter)) for task in tasks):
        return list(tasks)
    gathers: dict[Source, Task] = {task.outputs[0]: task for task in tasks if isinstance(task.work, Gather)}
    merged: dict[Source, Task] = {}  # by the first output of each
    stored = {*results, *(source for task in tasks for source in task.operands[isinstance(task.work, Scatter) :])}
    absorbed: set[Source] = set()
    for task in tasks:
        if isinstance(task.work, Scatter):
            edges = task.operands[0]
            producer = None if edges in stored else merged.get(edges)
            if producer and (scattering := _scattering(producer, task)):
                absorbed.add(edges)
            else:
                scattering = _scattering(_copy(edges, task), task)
            task = scattering or task
        merged[task.outputs[0]] = task
    needed, kept = set(results), []
    for task in reversed(merged.values()):
        if (isinstance(task.work, Gather) or task.outputs[0] in absorbed) and task.outputs[0] not in needed:
            continue
        if isinstance(task.work, Gather):  # something needs it stored, so it is a call of its own
            task = _copy(task.outputs[0], task)
        kept.append(task := _gathering(task, gathers))
        needed.update(task.operands)
    return kept[::-1]


def _copy(edges: Source, task: Task) -> Task:
    """Of the edges that this gather gives, or this scatter takes."""
    (y,) = task.outputs
    spec = Spec(*y.meta[:3]) if isinstance(task.work, Gather) else task.work.edges
    return Task(copying(spec, spec.dtype, y.meta.device), (edges,), (y,), task.reason)


def _with_index(call: Call, operands: list[Source], index: Source) -> tuple[Call, int]:
    """The call with this index among its inputs, and its position. Adds it to the operands."""
    assert isinstance(index, StoredTensor)
    if index in operands and call.inputs[position := operands.index(index)] == Spec(*index.meta[:3]):
        return call, position
    operands.append(index)
    return replace(call, inputs=(*call.inputs, Spec(*index.meta[:3]))), len(operands) - 1


def _scattering(producer: Task, scatter: Task) -> Task | None:
    call, work, (table,) = producer.work, scatter.work, scatter.outputs
    assert isinstance(work, Scatter)
    if not isinstance(call, Call) or len(producer.outputs) > 1 or call.has_lookups:
        return None
    if 0 not in call.shape and common_edge_axes(call.outputs[0], work.dim, call) is None:
        return None
    operands = list(producer.operands)
    call, index = _with_index(call, operands, scatter.operands[1])
    output = through(call.outputs[0], call, Spec(*table.meta[:3]), Lookup(index, work.dim, work.op))
    call = replace(call, outputs=(output, *call.outputs[1:]), saved=tuple(y for y in call.saved if y))
    return Task(call, tuple(operands), scatter.outputs, producer.reason)


def _gathering(task: Task, gathers: dict[Source, Task]) -> Task:
    """With tables as operands in place of the gathers that have the call's edges, which the longest decides."""
    call, operands = task.work, list(task.operands)
    if not isinstance(call, Call):
        return task
    positions = [nth for nth, source in enumerate(operands) if source in gathers]
    for position in sorted(positions, key=lambda nth: -call.inputs[nth].shape[gathers[operands[nth]].work.dim]):
        gather, edges = gathers[operands[position]], call.inputs[position]
        (table, index), dim = gather.operands, gather.work.dim
        axes = common_edge_axes(edges, dim, call)
        is_a_copy = task.outputs == gather.outputs
        if is_a_copy or (0 not in call.shape and axes is not None and axes_of(call) in (None, axes)):
            spec, operands[position] = gather.work.table, table
            call, at = _with_index(call, operands, index)
            indexed = through(edges, call, spec, Lookup(at, dim))
            call = replace(call, inputs=(*call.inputs[:position], indexed, *call.inputs[position + 1 :]))
    return task._replace(work=call, operands=tuple(operands))
