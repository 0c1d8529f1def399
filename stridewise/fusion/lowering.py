"""Turn a graph of tensors into a schedule: a call for the results of each shape, after whatever those calls read."""

import dataclasses
import functools
import graphlib
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..formula.call import Call
from ..formula.chain_rule import results_suffice
from .schedule import Schedule, Stage
from .splits import Source, Splits
from .tensor_graph import Computed, TensorGraph, Traced, Whole
from .windowing import TooWide, call_of


class _Task(NamedTuple):
    """A stage before it has a place in the order."""

    work: Call | Callable[..., Tensor]
    operands: tuple[Source, ...]
    outputs: tuple[Whole, ...]
    reason: str | None = None


def lower(graph: TensorGraph, results: Sequence[Traced], may_save_outputs: bool) -> Schedule:
    lowering = _Lowering(graph, may_save_outputs)
    roots = {root: number for number, root in enumerate(dict.fromkeys(x.root for x in results))}
    groups: dict[Hashable, list[Traced]] = {}
    for root in roots:
        if not root.is_input:
            groups.setdefault((root.meta.shape, root.meta.device), []).append(root)
    for nth, group in enumerate(groups.values()):
        reason = f"{graph.described[group[0].current.index].origin} gives a result of another shape or device"
        lowering.add_call([root.as_view_of_root(roots[root]) for root in group], reason if nth else None)
    return lowering.schedule([lowering.splits.source(x.as_view_of_root(roots[x.root])) for x in results])


class _Lowering:
    def __init__(self, graph: TensorGraph, may_save_outputs: bool) -> None:
        self.graph, self.splits, self.may_save_outputs = graph, Splits(graph), may_save_outputs
        self.tasks: dict[Source, _Task] = {}  # by each of their outputs

    def add_call(self, outputs: Sequence[Whole], reason: str | None) -> None:
        """A task for outputs of one shape, or several if one call cannot hold them."""
        try:
            call, operands = call_of(self.splits, outputs)
        except TooWide:
            if len(outputs) == 1:
                index = outputs[0].step
                self._add_computed(outputs[0], self.graph.steps[index].detail.by_torch, self.splits.reasons[index])
            else:
                self.add_call(outputs[: len(outputs) // 2], reason)
                self.add_call(outputs[len(outputs) // 2 :], "one call would hold too many windows")
        else:
            if self.may_save_outputs and results_suffice(call.formula):
                call = dataclasses.replace(call, saves_outputs=True)
            self.tasks |= dict.fromkeys(outputs, _Task(call, tuple(operands), tuple(outputs), reason))

    def schedule(self, results: Sequence[Source]) -> Schedule:
        """Add tasks for all that is still missing, and put them in order."""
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
        places: dict[Source, int] = {source: place for place, source in enumerate(inputs)}
        stages = []
        for source in graphlib.TopologicalSorter(dict(reversed(needs.items()))).static_order():
            if source not in places:
                task = self.tasks[source]
                # A stored step can be a result itself, unless another call would save it for its backward.
                if _only_copies(task) and readers[task.operands[0]] == 1:
                    task = task._replace(work=lambda x: x, reason=None)
                stages.append(Stage(task.work, tuple(places[operand] for operand in task.operands), task.reason))
                places |= {output: place for place, output in enumerate(task.outputs, len(places))}
        wanted = tuple(places[source] for source in results)
        return Schedule(tuple(self.graph.tensors), tuple(inputs), tuple(stages), wanted)

    def _add_task(self, whole: Whole) -> None:
        step = self.graph.steps[whole.step]
        if whole.views:
            take = functools.partial(functools.reduce, lambda x, view: view(x), whole.views)
            self.tasks[whole] = _Task(take, (self.splits.source(whole._replace(views=())),), (whole,))
        elif step.op == "torch" and whole == self.splits.stored(whole.step):
            origin = self.graph.described[whole.step].origin
            self._add_computed(whole, step.detail, f"{origin} writes to part of a tensor")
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
