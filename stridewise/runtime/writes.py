"""Run a schedule that writes to its inputs. Every check comes before the first write."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..autograd.derivatives import saving
from ..autograd.execution import bind_into
from ..autograd.function import apply
from ..backends import resolve
from ..formula.call import Call, Spec
from ..formula.graph import Graph
from .checks import check_writable
from .overlap import any_share_memory, check_no_internal_overlap, span
from .schedule import Outputs, Schedule, Write, as_written, take_views


def bind_writes(
    schedule: Schedule, inputs: Sequence[Any], backend: str, in_torch: Callable[[Sequence[Any]], Outputs]
) -> Callable[[Sequence[Any]], Outputs]:
    """For ordinary tensors with the signature of these. `in_torch` serves those that no schedule can."""
    writes, written = schedule.writes, {write.place for write in schedule.writes}
    spans = {place: span(inputs[place]) for place in schedule.tensors}
    targets = [_target(write, inputs) for write in writes]
    for target in targets:
        check_no_internal_overlap(target)
    may_need_grad = schedule.computes_results or any(write.is_tracked for write in writes)
    direct = _direct_stages(schedule, targets, backend)

    def run(inputs: Sequence[Any]) -> Outputs:
        needs_grad = may_need_grad and torch.is_grad_enabled() and any(inputs[place].requires_grad for place in spans)
        targets = [_target(write, inputs) for write in writes]
        for write, target in zip(writes, targets, strict=True):
            check_writable("fuse", target, needs_grad and write.is_tracked and target.requires_grad)
        if any_share_memory(inputs, spans, written) or (
            schedule.behind_aliases and schedule.gives_an_alias_a_history(inputs)
        ):
            return in_torch(inputs)
        pool, waiting = schedule.pool(inputs), written
        changing = {inputs[place].untyped_storage() for place in written} if needs_grad else set()
        old: dict[int, Tensor] = {}  # copies from before an early write, by their places in the pool
        for index, (work, places, _) in enumerate(schedule.stages):
            operands = [old[place] if place in old else pool[place] for place in places]
            if not needs_grad and index in direct:
                pool += direct[index](operands, targets)
            elif isinstance(work, Call):
                with torch.set_grad_enabled(needs_grad):
                    pool += apply(work, _with_copies(work, operands, changing) if needs_grad else operands, backend)
            elif work is as_written:
                waiting = waiting - {schedule.used[places[0]]}
                pool.append(_write_early(schedule, index, inputs, pool, old))
            else:
                pool.append(work(*operands))
        for write, target in zip(writes, targets, strict=True):
            if write.place in waiting:  # a view that was taken before an earlier write would lack that one's history
                _finish(write, _target(write, inputs) if needs_grad else target, pool[write.source])
        return [pool[place] for place in schedule.results]

    return run


def _target(write: Write, inputs: Sequence[Any]) -> Tensor:
    return take_views(write.views, inputs[write.place])


def _write_early(
    schedule: Schedule, index: int, inputs: Sequence[Any], pool: list[Any], old: dict[int, Tensor]
) -> Tensor:
    """Make the writes to the input of a stage that is `as_written`. Later stages get copies of its old values."""
    place = schedule.used[schedule.stages[index].operands[0]]
    written: Tensor = inputs[place]
    read = {source for stage in schedule.stages[index + 1 :] for source in stage.operands} - old.keys()
    for source, x in enumerate(pool):
        if source in read and isinstance(x, Tensor) and x.untyped_storage() is written.untyped_storage():
            old[source] = x.clone()
    for write in schedule.writes:
        if write.place == place:
            _finish(write, _target(write, inputs), pool[write.source])
    return written


def _with_copies(call: Call, operands: list[Any], changing: Container[torch.UntypedStorage]) -> list[Any]:
    """Of the tensors that its backward will read, and that are about to change."""
    wanted = tuple(isinstance(x, Tensor) and x.requires_grad for x in operands)
    saved = saving(call, wanted).saved if any(wanted) else ()
    return [
        x.clone() if place in saved and isinstance(x, Tensor) and x.untyped_storage() in changing else x
        for place, x in enumerate(operands)
    ]


def _finish(write: Write, target: Tensor, value: Tensor) -> None:
    """Copy the value, unless a kernel has put it there, and count the function's writes as PyTorch would."""
    counted = 0
    if value is not target:
        with torch.set_grad_enabled(write.is_tracked and torch.is_grad_enabled()):
            (target if write.versions else target.data).copy_(value)
        counted = 1
    if write.versions > counted and not target.is_inference():
        torch.autograd.graph.increment_version([target] * (write.versions - counted))


def _direct_stages(
    schedule: Schedule, targets: Sequence[Tensor], backend: str
) -> dict[int, Callable[[Sequence[Any], Sequence[Tensor]], Outputs]]:
    """The stages whose kernels can store straight into the targets, each as a function of its operands and those."""
    readers = Counter(place for stage in schedule.stages for place in set(stage.operands))
    places = {place: nth for nth, place in enumerate(schedule.used)}  # in the pool
    apart = _apart(schedule.writes, targets)
    first, direct = len(schedule.used) + len(schedule.numbers), {}
    for index, (call, operands, _) in enumerate(schedule.stages):
        count = len(call.outputs) if isinstance(call, Call) else 1
        if isinstance(call, Call) and resolve(backend, call.device)[0] == "triton":
            aims, overwritten = {}, []
            for output in (output for output in range(count) if first + output in apart):
                write = schedule.writes[nth := apart[first + output]]
                place = places.get(write.place, -1)
                reads = [own for own, operand in zip(call.inputs, operands, strict=True) if operand == place]
                if readers[place] == bool(reads) and (not reads or _is_safe(call, output, write, reads)):
                    aims[output] = nth
                    overwritten += [output] if reads else []
            if aims:
                direct[index] = _aimed(_loading_first(call, overwritten), aims, backend)
        first += count
    return direct


def _apart(writes: Sequence[Write], targets: Sequence[Tensor]) -> Mapping[int, int]:
    """The numbers of the writes that no other may cover, by their sources."""
    parts: dict[int, list[Tensor]] = {}
    for write, target in zip(writes, targets, strict=True):
        parts.setdefault(write.place, []).append(target)
    overlapping = {
        place for place, own in parts.items() if any_share_memory(own, dict(enumerate(map(span, own))), range(len(own)))
    }
    return {write.source: nth for nth, write in enumerate(writes) if write.place not in overlapping}


def _is_safe(call: Call, output: int, write: Write, reads: Sequence[Spec]) -> bool:
    """Whether only the thread block that writes an element reads it."""
    is_statistic = call.reduced and (output, 0) not in call.varying.outputs
    return not (write.views or is_statistic or any(own.windows != call.outputs[output].windows for own in reads))


def _loading_first(call: Call, overwritten: Sequence[int]) -> Call:
    """With a barrier before the stores of these outputs, which go over inputs.

    The thread that stores an element need not be one that loads it. A lone elementwise value waits for its load anyway.
    """
    formula = call.formula
    if not overwritten or (not call.reduced and sum(map(len, formula.results)) == 1):
        return call
    graph = Graph()
    values = graph.copy(formula, lambda *_: None)
    results = [[values[step] for step in steps] for steps in formula.results]
    first = results[overwritten[0]]
    first[0] = first[0].apply("after_loads")  # a kernel computes all of a tile's results before it stores any
    return dataclasses.replace(call, formula=graph.finish(results))


def _aimed(call: Call, aims: dict[int, int], backend: str) -> Callable[[Sequence[Any], Sequence[Tensor]], Outputs]:
    writer = None

    def run(operands: Sequence[Any], targets: Sequence[Tensor]) -> Outputs:
        nonlocal writer
        outputs = [
            targets[aims[y]]
            if y in aims
            else torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=call.device)
            for y, x in enumerate(call.outputs)
        ]
        writer = writer or bind_into(call, operands, outputs, backend)
        writer((*operands, *outputs))
        return outputs

    return run
