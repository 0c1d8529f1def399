"""Turn a graph of tensors into a schedule: a call for the results of each shape, after whatever those calls read."""

import dataclasses
import functools
import graphlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula.call import Call
from ..formula.reductions import REDUCTIONS
from ..formula.saving import saving_activations
from ..formula.shapes import Shape
from .schedule import Schedule, Stage, Write
from .splits import Source, Splits
from .tensor_graph import Computed, Fixed, Reduced, TensorGraph, Traced, Whole, take_views
from .windowing import TooWide, call_of


class _Task(NamedTuple):
    """A stage before it has a place in the order."""

    work: Call | Callable[..., Tensor]
    operands: tuple[Source, ...]
    outputs: tuple[Whole, ...]
    reason: str | None = None


class Uses(NamedTuple):
    """What the caller knows of the results' future, by their places."""

    private: frozenset[int] = frozenset()  # never written: each gets its own gradient, and equal ones share memory
    overwritable: frozenset[int] = frozenset()  # so they must not be saved


def lower(graph: TensorGraph, results: Sequence[Traced], saves_activations: bool, uses: Uses) -> Schedule:
    written = [(root, write) for root in dict.fromkeys(graph.written) for write in root.written]
    wanted = [*results, *(write.value for _, write in written)]
    firsts: dict[Traced, int] = {}
    tensors = [nth if nth in uses.private else firsts.setdefault(x.root, nth) for nth, x in enumerate(wanted)]
    overwritable = frozenset(tensors[nth] for nth in uses.overwritable)
    lowering = _Lowering(graph, saves_activations, uses._replace(overwritable=overwritable))
    computed = {nth: wanted[nth].root for nth in tensors if not wanted[nth].root.is_input}
    groups: dict[tuple[Shape, torch.device], list[Whole]] = {}
    origins: dict[Whole, str] = {}
    for nth, root in computed.items():
        groups.setdefault((root.meta.shape, root.meta.device), []).append(output := root.as_view_of_root(nth))
        origins[output] = graph.described[root.current.index].origin
    for nth, (outputs, reduced) in enumerate(_with_their_statistics(graph, groups)):
        reason = f"{origins[outputs[0]]} gives a result of another shape or device"
        lowering.add_call(outputs, reason if nth else None, reduced)
    used, numbers, stages, places = lowering.ordered(
        [lowering.splits.source(x.as_view_of_root(nth)) for x, nth in zip(wanted, tensors, strict=True)]
    )
    writes = tuple(
        Write(root.given.step.detail[0], tuple(view.take for view in views), source, is_tracked, versions)  # type: ignore[union-attr]
        for (root, (views, _, is_tracked, versions)), source in zip(written, places[len(results) :], strict=True)
    )
    returned, computes = places[: len(results)], any(not x.root.is_input for x in results)
    return Schedule(
        tuple(graph.tensors), used, numbers, stages, returned, writes, computes, tuple(graph.behind_aliases)
    )


def _with_their_statistics(
    graph: TensorGraph, groups: dict[tuple[Shape, torch.device], list[Whole]]
) -> list[tuple[list[Whole], Reduced | None]]:
    """Results with one element for each row join the results that have the shape that was reduced."""
    joined: dict[tuple[Shape, torch.device], tuple[list[Whole], Reduced | None]] = {}
    for (shape, device), outputs in sorted(groups.items(), key=lambda group: -math.prod(group[0][0])):
        reduced = next(filter(None, (graph.last_reduction(y.step) for y in outputs)), None)
        if reduced and (host := joined.get((reduced.shape, device))) and host[1] in (None, reduced):
            kept = [size for dim, size in enumerate(reduced.shape) if size > 1 and dim not in reduced.dims]
            if kept == [size for size in shape if size != 1]:
                joined[reduced.shape, device] = host[0] + outputs, reduced
                continue
        joined[shape, device] = outputs, None
    return [joined[key] for key in groups if key in joined]


class _Lowering:
    def __init__(self, graph: TensorGraph, saves_activations: bool, uses: Uses) -> None:
        self.graph, self.splits, self.saves_activations, self.uses = graph, Splits(graph), saves_activations, uses
        self.tasks: dict[Source, _Task] = {}  # by each of their outputs

    def add_call(self, outputs: Sequence[Whole], reason: str | None, reduced: Reduced | None = None) -> None:
        """A task for the outputs, or several if one call cannot hold them."""
        may_be_saved = tuple(y.result not in self.uses.overwritable for y in outputs)
        try:
            call, operands = call_of(self.splits, outputs, reduced, may_be_saved)
            if len(outputs) > 1 and outputs[0].result is None and not self._come_first(operands, outputs):
                raise TooWide
        except TooWide:
            if len(outputs) == 1:
                index = outputs[0].step
                self._add_computed(outputs[0], self.graph.steps[index].detail.by_torch, self.splits.reasons[index])
            else:
                alike = sum(y.meta.shape == outputs[0].meta.shape for y in outputs) if reduced else len(outputs) // 2
                self.add_call(outputs[:alike], reason)
                for _, rest in itertools.groupby(outputs[alike:], lambda y: y.meta.shape):
                    self.add_call(list(rest), reason or "one call would hold too many windows")
        else:
            if self.saves_activations and not call.reduced:
                call = saving_activations(call, may_be_saved)
            task = _Task(self._sharing(call, outputs), tuple(operands), tuple(outputs), reason)
            self.tasks |= dict.fromkeys(outputs, task)

    def _sharing(self, call: Call, outputs: Sequence[Whole]) -> Call:
        values = [y._replace(result=None) if y.result in self.uses.private else y for y in outputs]
        originals = (*map(values.index, values), *range(len(values), len(call.outputs)))
        return call if len(set(originals)) == len(originals) else dataclasses.replace(call, originals=originals)

    def _come_first(self, operands: Sequence[Source], outputs: Sequence[Whole]) -> bool:
        """Whether a call reads only steps before all that it stores, so that no two calls can wait for each other."""
        steps = [x.step for x in operands if isinstance(x, Whole)]
        computed = (index for index in steps if self.graph.steps[index].op != "input")
        return max(computed, default=-1) < min(y.step for y in outputs)

    def ordered(self, results: Sequence[Source]) -> tuple[Any, Any, tuple[Stage, ...], tuple[int, ...]]:
        """Add the tasks that are missing. Returns the inputs, the numbers, the stages and the results' places."""
        needs: dict[Source, tuple[Source, ...]] = {}
        pending = list(results)
        while pending:
            if (source := pending.pop()) not in needs:
                if isinstance(source, Whole) and source not in self.tasks:
                    self._add_task(source)
                needs[source] = self.tasks[source].operands if isinstance(source, Whole) else ()
                pending += needs[source]
        readers = Counter(source for operands in needs.values() for source in operands)
        inputs = sorted(source for source in needs if isinstance(source, int))
        fixed = [source for source in needs if isinstance(source, Fixed)]
        given: list[Source] = [*inputs, *fixed]
        places = {source: place for place, source in enumerate(given)}
        stages, count = [], len(places)
        for source in graphlib.TopologicalSorter(dict(reversed(needs.items()))).static_order():
            if source not in places:
                task = self.tasks[source]
                # A stored step can be a result itself, unless a call would save it for its backward.
                if _only_copies(task) and readers[task.operands[0]] == 1 and not self._would_expose(task):
                    task = task._replace(work=lambda x: x, reason=None)
                stages.append(Stage(task.work, tuple(places[operand] for operand in task.operands), task.reason))
                places |= {output: place for place, output in enumerate(task.outputs, count)}
                count += len(task.work.outputs) if isinstance(task.work, Call) else 1
        wanted = tuple(places[source] for source in results)
        return tuple(inputs), tuple(x.number for x in fixed), tuple(stages), wanted

    def _would_expose(self, copy: _Task) -> bool:
        work, _, outputs, _ = self.tasks[stored := copy.operands[0]]
        is_saved = isinstance(work, Call) and outputs.index(stored) in work.saved
        return is_saved and copy.outputs[0].result in self.uses.overwritable

    def _add_task(self, whole: Whole) -> None:
        step = self.graph.steps[whole.step]
        if whole.views:
            take = functools.partial(take_views, whole.views)
            self.tasks[whole] = _Task(take, (self.splits.source(whole._replace(views=())),), (whole,))
        elif step.op == "torch" and whole == self.splits.stored(whole.step):
            self._add_computed(whole, step.detail, f"{self.graph.described[whole.step].origin} {step.detail.why}")
        elif step.op in REDUCTIONS and whole == self.splits.stored(whole.step):
            alike = (index for index in sorted(self.splits.reasons) if self.graph.steps[index].detail == step.detail)
            outputs = [y for y in map(self.splits.stored, alike) if y.meta.device == whole.meta.device]
            self.add_call([y for y in outputs if y not in self.tasks], self.splits.reasons[whole.step])
        else:
            self.add_call([whole], self.splits.reasons.get(whole.step))

    def _add_computed(self, whole: Whole, computed: Computed, reason: str) -> None:
        operands = tuple(map(self.splits.source, computed.operands))
        self.tasks[whole] = _Task(computed.function, operands, (whole,), reason)


def _only_copies(task: _Task) -> bool:
    """Whether it is a call that copies a tensor of the schedule's own into one just like it."""
    call = task.work
    if not isinstance(call, Call) or len(call.formula.steps) != 1 or call.inputs != call.outputs:
        return False
    (stored,) = task.operands
    return isinstance(stored, Whole) and not stored.views and stored.meta == task.outputs[0].meta
