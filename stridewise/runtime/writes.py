"""Writes to a schedule's inputs: the checks, which all come first, and the stages that make them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from .. import torch_internals as internals
from ..autograd.binding import Backend, Runner, bind_call
from ..autograd.derivatives import saving
from ..autograd.function import write_differentiably
from ..backends import resolve
from ..formula.call import Call, loading_first
from .overlap import any_share_memory, check_no_internal_overlap, span
from .schedule import Schedule, ScheduledWrite, take_views
from .stages import Bound, KernelStage, Outputs, Stage


@dataclass(frozen=True, eq=False)
class WritingStage(Stage):
    writes: tuple[ScheduledWrite, ...]


@dataclass(frozen=True, eq=False)
class CopyIn(WritingStage):
    """Its operands are an input and the values for each write to that. It gives the input."""

    def apply(self, operands: Sequence[Any], backend: Backend) -> Outputs:
        for write, value in zip(self.writes, operands[1:], strict=True):
            target = take_views(write.views, operands[0])  # only now, so that it has the earlier writes' history
            with torch.set_grad_enabled(write.is_tracked and torch.is_grad_enabled()):
                (target if write.versions else target.data).copy_(value)
            _count_writes(target, write.versions - 1)
        return operands[:1]


@dataclass(frozen=True, eq=False)
class StoreIn(WritingStage):
    """A kernel that stores some outputs straight into inputs. Its operands are the call's, then one for each write."""

    call: Call
    given_outputs: tuple[int, ...]  # for each write
    differentiated: Call | None = None  # if the first operand is its only output, and may need a gradient

    def apply(self, operands: Sequence[Any], backend: Backend) -> Outputs:
        return self.bind(operands, str(backend))(tuple(operands))

    def bind(self, operands: Sequence[Any], backend: str) -> Bound:
        count, has_views = len(self.call.inputs), any(write.views for write in self.writes)

        def with_targets(operands: Sequence[Any]) -> tuple[Any, ...]:
            return *operands[:count], *map(take_views, (write.views for write in self.writes), operands[count:])

        run = bind_call(self.call, with_targets(operands), backend, self.given_outputs)

        def store(operands: tuple[Any, ...]) -> Outputs:
            outputs = run(with_targets(operands) if has_views else operands)
            for write, output in zip(self.writes, self.given_outputs, strict=True):
                _count_writes(outputs[output], write.versions)
            return outputs

        wanted = tuple(isinstance(x, Tensor) and x.requires_grad for x in operands[:count])
        if not (self.differentiated and torch.is_grad_enabled() and any(wanted)):
            return store
        runner, saved = Runner(self.differentiated, backend, run), saving(self.differentiated, wanted).saved

        def store_and_record(operands: tuple[Any, ...]) -> Outputs:
            given = operands[:count]
            originals = [x.clone() if x is given[0] and nth in saved else x for nth, x in enumerate(given)]
            if any(isinstance(x, Tensor) and x.is_inference() for nth, x in enumerate(originals) if nth in saved):
                raise RuntimeError("Inference tensors cannot be saved for backward: clone the tensor first")
            write_differentiably(runner, given, originals)
            return given[:1]

        return store_and_record

    @property
    def calls(self) -> tuple[Call, Call]:
        return self.differentiated or self.call, self.call


def _count_writes(target: Tensor, count: int) -> None:
    if count > 0 and not target.is_inference():
        increment_version([target] * count)


def check_writable(target: Tensor, is_recorded: bool) -> None:
    """Raise what autograd would raise only after the write."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    if not is_recorded:
        return
    if internals.is_protected_view(target):
        raise RuntimeError(
            "this view cannot be modified inplace, since it was created in no_grad mode, by a function "
            "that returns multiple views (such as chunk or unbind), or inside a custom Function"
        )
    base = internals.view_base(target)
    if (base.is_leaf and base.requires_grad) or (target.is_leaf and target.requires_grad):
        what = "a leaf Variable" if base is target else "a view of a leaf Variable"
        raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")


class Writer:
    """A schedule that writes, for inputs of one signature."""

    def __init__(self, schedule: Schedule, inputs: Sequence[Any], backend: str) -> None:
        self._writes, self._may_record = schedule.writes, schedule.may_record
        self._written = {write.input_index for write in schedule.writes}
        self._keeps_state = not all(write.is_tracked and write.needs_grad for write in schedule.writes)
        self._spans = {index: span(inputs[index]) for index in schedule.tensors}
        self._is_recorded = self._records(inputs)
        targets = [take_views(write.views, inputs[write.input_index]) for write in schedule.writes]
        for target in targets:
            check_no_internal_overlap(target)
        self.schedule = schedule if self._is_recorded else _storing_directly(schedule, targets, backend)

    def _records(self, inputs: Sequence[Any]) -> bool:
        return self._may_record and torch.is_grad_enabled() and any(inputs[x].requires_grad for x in self._spans)

    def check(self, inputs: Sequence[Any]) -> bool:
        """Raise what PyTorch would. Returns whether the schedule holds, which it does not for shared memory."""
        for write in self._writes:
            target = take_views(write.views, inputs[write.input_index])
            if not write.versions and target.is_inference():  # which a batch norm may update, but `.data` may not
                return False
            check_writable(target, self._is_recorded and write.needs_grad)
        # A checkpoint's second run stops at the last tensor that is saved, which would be before our writes.
        if self._is_recorded and self._keeps_state and internals.saved_tensor_hooks_active():
            return False
        return self._is_recorded == self._records(inputs) and not (
            any_share_memory(inputs, self._spans, self._written) or (self._is_recorded and self._spoils_another(inputs))
        )

    def _spoils_another(self, inputs: Sequence[Any]) -> bool:
        """Views of one tensor share a version counter, so a backward could not read the one that is not written."""
        changing = {inputs[index].untyped_storage() for index in self._written}
        return any(inputs[index].untyped_storage() in changing for index in self._spans.keys() - self._written)


def _storing_directly(schedule: Schedule, targets: Sequence[Tensor], backend: str) -> Schedule:
    """With each write that a kernel can make itself moved from its `CopyIn` to that kernel's stage."""
    parts: dict[int, list[Tensor]] = {}
    for write, target in zip(schedule.writes, targets, strict=True):
        parts.setdefault(write.input_index, []).append(target)
    unmade = {  # by the pool index of the value. No write may cover another
        value: write
        for stage in schedule.stages
        if isinstance(stage, CopyIn)
        if not any_share_memory(own := parts[stage.operands[0]], dict(enumerate(map(span, own))), range(len(own)))
        for value, write in zip(stage.operands[1:], stage.writes, strict=True)
    }
    readers = Counter(x for stage in schedule.stages if not isinstance(stage, CopyIn) for x in set(stage.operands))
    made: set[int] = set()
    stages = list(schedule.stages)
    for nth, stage in enumerate(stages):
        if isinstance(stage, KernelStage) and resolve(backend, stage.call.device)[0] == "triton":
            own_writes = {y: unmade[value] for y, value in enumerate(stage.outputs) if value in unmade}
            if writes := {y: x for y, x in own_writes.items() if _can_store(stage, y, x, readers[x.input_index])}:
                made.update(stage.outputs[y] for y in writes)
                call = loading_first(stage.call, [y for y, x in writes.items() if x.input_index in stage.operands])
                operands = (*stage.operands, *(write.input_index for write in writes.values()))
                stages[nth] = StoreIn(operands, stage.outputs, tuple(writes.values()), call, tuple(writes))
        elif isinstance(stage, CopyIn):
            left = {x: write for x, write in zip(stage.operands[1:], stage.writes, strict=True) if x not in made}
            stages[nth] = CopyIn((stage.operands[0], *left), stage.outputs, tuple(left.values()))
    return schedule._replace(stages=tuple(stages))


def _can_store(stage: KernelStage, output: int, write: ScheduledWrite, readers: int) -> bool:
    """Whether no other stage reads the input, and only the thread block that writes an element reads that."""
    call = stage.call
    if call.has_lookups:
        return False
    reads = [spec for spec, operand in zip(call.inputs, stage.operands, strict=True) if operand == write.input_index]
    if not reads or readers > 1:
        return not readers
    is_statistic = call.reduced and (output, 0) not in call.varying.outputs
    return not (write.views or is_statistic or any(spec.windows != call.outputs[output].windows for spec in reads))
