"""Turn a graph of tensors into a schedule: a call for the results of each shape, after whatever those calls read."""

import dataclasses
import functools
import graphlib
import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..autograd.unread import with_unread
from ..formula.call import Call
from ..formula.reductions import REDUCTIONS
from ..runtime.schedule import Schedule, take_views
from ..tensors.graph import (
    Reduced,
    StoredTensor,
    TensorGraph,
    TorchOperation,
    Traced,
    as_returned,
    as_written,
)
from .edges import with_lookups
from .grouping import grouped
from .heads import summed_rows, with_heads
from .histories import Histories
from .rounding import Rounding, rounding_for
from .scheduling import Task, scheduled
from .splits import Source, Splits
from .windowing import TooWide, call_of

_OTHER_SHAPE = "gives a result of another shape or device"
_READS_A_RESULT = "passes a gradient through a tensor that is returned or written (a returned `clone()` would not)"


class Uses(NamedTuple):
    """What the caller knows of the results' future and of the inputs, by their indices."""

    private: frozenset[int] = frozenset()  # never written: each gets its own gradient, and equal ones share memory
    overwritable: frozenset[int] = frozenset()  # so they must not be saved
    saved: frozenset[int] = frozenset()  # as in PyTorch, so that a second derivative passes their hooks
    apart: frozenset[int] = frozenset()  # the caller may hook them, or drop them while it keeps others
    reread: frozenset[int] = frozenset()  # PyTorch's backward reads them, and so passes their hooks
    spare_seeds: frozenset[int] = frozenset()  # their gradients will be new tensors, which nobody else holds
    constant: frozenset[int] = frozenset()  # inputs that need no gradient
    exposed: frozenset[int] = frozenset()  # inputs that others may overwrite, so that only copies may be saved
    passes_on: bool = False  # see `Call`
    are_shards: bool = False  # so a dimension that is taken apart could send them to PyTorch
    is_one_operation: bool = False  # as a fused cell is, so that nothing but its results is rounded


def lower(graph: TensorGraph, results: Sequence[Traced], saves_activations: bool, uses: Uses) -> Schedule:
    written = graph.writes
    wanted = [*results, *(write.value for _, write in written)]
    firsts: dict[Traced, int] = {}
    tensors = [nth if nth in uses.private else firsts.setdefault(x.root, nth) for nth, x in enumerate(wanted)]
    overwritable = frozenset(tensors[nth] for nth in uses.overwritable)
    histories = Histories(graph, results, written, uses.constant)
    computed = {nth: wanted[nth].root for nth in tensors if not wanted[nth].root.is_input}
    outputs = [root.as_view_of_root(nth) for nth, root in computed.items()]
    groups = grouped(graph, outputs, may_stack=not uses.are_shards)
    first = next((y for y in outputs if not graph.depth(y.step)), None)
    finals = [x.as_view_of_root(nth) for x, nth in zip(wanted, tensors, strict=True)]
    rounding = Rounding() if uses.is_one_operation else rounding_for(graph, (y.step for y in finals))
    summed = summed_rows(graph, [y.step for y in finals])
    while True:
        lowering = _Lowering(graph, histories, rounding, saves_activations, uses._replace(overwritable=overwritable))
        if summed is not None:
            lowering.splits.add(summed, "gives the terms of a sum")
        for alike, reduced in groups:
            origin = graph.described[computed[alike[0].result or 0].current.index].origin
            why = _READS_A_RESULT if graph.depth(alike[0].step) else _OTHER_SHAPE if alike[0] != first else None
            lowering.add_call(alike, why and f"{origin} {why}", reduced)
        sources = list(map(lowering.splits.source, finals))
        tasks = lowering.ordered(sources)
        # Only now is it known whether PyTorch makes a `cat`, for which its parts are stored too.
        stored = (y.step for y in (*finals, *lowering.joined_parts))
        if not lowering.joined_parts or rounding == (rounding := rounding_for(graph, stored)):
            break
    tasks = with_heads(tasks, sources, summed, len({y.step for y in finals if graph.history(y.step)}) == 1)
    tasks = with_lookups(tasks, sources)
    return scheduled(graph, tasks, sources, results, uses.exposed, uses.constant)


class _Lowering:
    def __init__(
        self, graph: TensorGraph, histories: Histories, rounding: Rounding, saves_activations: bool, uses: Uses
    ) -> None:
        self.graph, self.splits, self.saves_activations, self.uses = graph, Splits(graph), saves_activations, uses
        self.histories, self.rounding = histories, rounding
        self.joined_parts: list[StoredTensor] = []  # of the `cat`s that are left to PyTorch
        self.tasks: dict[Source, Task] = {}  # by each of their outputs

    def add_call(self, outputs: Sequence[StoredTensor], reason: str | None, reduced: Reduced | None = None) -> None:
        """A task for the outputs, or several if one call cannot hold them."""
        if len(groups := self.histories.by_node(outputs)) > 1:
            return self._add_apart(groups, reason, "only some results pass a gradient to a tensor that is written")
        may_be_saved = tuple(y.result not in self.uses.overwritable for y in outputs)
        try:
            call, operands = call_of(self.splits, self.rounding, outputs, reduced, may_be_saved, self.saves_activations)
            if len(outputs) > 1 and outputs[0].result is None and not self._come_first(operands, outputs):
                raise TooWide
        except TooWide:
            if len(outputs) > 1:
                half, is_one_shape = len(outputs) // 2, outputs[0].meta.shape == outputs[-1].meta.shape
                halves = [outputs[:half], outputs[half:]] if is_one_shape else [outputs]
                return self._add_apart(halves, reason, "one kernel would take too long to compile")
            by_torch = self.graph.steps[index := outputs[0].step].detail.by_torch
            self.joined_parts += by_torch.operands
            parts = [y for y in dict.fromkeys(by_torch.operands) if not (y.views or self.splits.is_stored(y.step))]
            for alike, rows in grouped(self.graph, [y for y in parts if y not in self.tasks], may_stack=False):
                self.add_call(alike, None, rows)  # alone, each step of a recurrence would repeat all those before it
            return self._add_computed(outputs[0], by_torch, self.splits.reasons[index])

        def among(results: frozenset[int]) -> frozenset[int]:
            return frozenset(nth for nth in call.branches if outputs[nth].result in results)

        uses, saved = self.uses, among(self.uses.saved).union(call.saved)
        call = dataclasses.replace(
            call,
            saved=tuple(sorted(saved)),
            visible=among(uses.apart),
            reread=among(uses.reread),
            passes_on=uses.passes_on,
            spare_seeds=among(uses.spare_seeds) - saved,
        )
        stored = list(outputs)
        for nth, unread in enumerate(self.histories.unread(call, operands, outputs)):
            if unread:
                stored[nth] = outputs[nth]._replace(is_bare=True)
                self.tasks[outputs[nth]] = Task(with_unread, (stored[nth], *unread), (outputs[nth],))
        self.tasks |= dict.fromkeys(stored, Task(self._sharing(call, stored), tuple(operands), tuple(stored), reason))

    def _add_apart(self, groups: Sequence[Sequence[StoredTensor]], reason: str | None, why: str) -> None:
        """A call for each shape of each group."""
        calls = [list(alike) for group in groups for _, alike in itertools.groupby(group, lambda y: y.meta.shape)]
        for nth, outputs in enumerate(calls):
            self.add_call(outputs, reason or (why if nth else None))

    def _sharing(self, call: Call, outputs: Sequence[StoredTensor]) -> Call:
        values = [y._replace(result=None) if y.result in self.uses.private else y for y in outputs]
        originals = (*map(values.index, values), *range(len(values), len(call.outputs)))
        return call if len(set(originals)) == len(originals) else dataclasses.replace(call, originals=originals)

    def _come_first(self, operands: Sequence[Source], outputs: Sequence[StoredTensor]) -> bool:
        """Whether a call reads only steps before all that it stores, so that no two calls can wait for each other."""
        steps = [x.step for x in operands if isinstance(x, StoredTensor)]
        computed = (index for index in steps if self.graph.steps[index].op != "input")
        return max(computed, default=-1) < min(y.step for y in outputs)

    def ordered(self, results: Sequence[Source]) -> list[Task]:
        """The tasks that these need, each after those that it reads. It adds the ones that are missing."""
        needs: dict[Source, tuple[Source, ...]] = {}
        pending = list(results)
        while pending:
            if (source := pending.pop()) not in needs:
                if isinstance(source, StoredTensor) and source not in self.tasks:
                    self._add_task(source, results)
                needs[source] = self.tasks[source].operands if isinstance(source, StoredTensor) else ()
                pending += needs[source]
        readers = Counter(source for operands in needs.values() for source in operands)
        tasks: dict[Source, Task] = {}  # by the first output of each
        order = graphlib.TopologicalSorter(dict(reversed(needs.items()))).static_order()
        for source in sorted(order, key=lambda source: not self._is_view_of_input(source)):  # before any is written
            if isinstance(source, StoredTensor) and (task := self.tasks[source]).outputs[0] not in tasks:
                # A stored step can be a result itself, unless a call would save it for its backward.
                if _only_copies(task) and readers[task.operands[0]] == 1 and not self._would_expose(task):
                    task = task._replace(work=lambda x: x, reason=None)
                tasks[task.outputs[0]] = task
        return list(tasks.values())

    def _is_view_of_input(self, source: Source) -> bool:
        if not isinstance(source, StoredTensor):
            return False
        return bool(source.views) and self.splits.source(source._replace(views=())) in self.graph.tensors

    def _would_expose(self, copy: Task) -> bool:
        work, _, outputs, _ = self.tasks[stored := copy.operands[0]]
        if work in (as_returned, as_written):
            return True
        is_saved = outputs.index(stored) in work.saved if isinstance(work, Call) else work is with_unread
        return is_saved and copy.outputs[0].result in self.uses.overwritable

    def _add_task(self, tensor: StoredTensor, results: Sequence[Source]) -> None:
        step = self.graph.steps[tensor.step]
        if tensor.views:
            bases = [tensor._replace(views=tensor.views[:count]) for count in range(len(tensor.views))]
            base = next((x for x in reversed(bases) if x in results), bases[0])  # the gradient must pass that result
            take = functools.partial(take_views, tensor.views[len(base.views) :])
            self.tasks[tensor] = Task(take, (self.splits.source(base),), (tensor,))
        elif step.op == "torch" and tensor == self.splits.stored(tensor.step):
            origin, why = self.graph.described[tensor.step].origin, step.detail.why
            self._add_computed(tensor, step.detail, f"{origin} {why}" if why else None)
        elif step.op in REDUCTIONS and tensor == self.splits.stored(tensor.step):
            alike = (index for index in sorted(self.splits.reasons) if self.graph.steps[index].detail == step.detail)
            alike = (index for index in alike if self.graph.depth(index) == self.graph.depth(tensor.step))
            outputs = [y for y in map(self.splits.stored, alike) if y.meta.device == tensor.meta.device]
            self.add_call([y for y in outputs if y not in self.tasks], self.splits.reasons[tensor.step])
        else:
            self.add_call([tensor], self.splits.reasons.get(tensor.step))

    def _add_computed(self, tensor: StoredTensor, computed: TorchOperation, reason: str | None) -> None:
        operands = tuple(map(self.splits.source, computed.operands))
        self.tasks[tensor] = Task(computed.function, operands, (tensor,), reason)


def _only_copies(task: Task) -> bool:
    """Whether it is a call that copies a tensor of the schedule's own into one just like it."""
    call = task.work
    if not isinstance(call, Call) or len(call.formula.steps) != 1 or call.inputs != call.outputs:
        return False
    (stored,) = task.operands
    return isinstance(stored, StoredTensor) and not stored.views and stored.meta == task.outputs[0].meta
