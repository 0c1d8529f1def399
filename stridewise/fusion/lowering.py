"""Turn a graph of tensors into calls.

Views are pushed back to the inputs, where they become windows. A `cat` cuts the outputs into equal pieces, each of
which reads one part. Where neither works the graph is cut: one call stores that step, and a later one reads it.
"""

import dataclasses
import functools
import graphlib
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..formula.call import Call, Spec
from ..formula.chain_rule import results_suffice
from ..formula.graph import Graph, Step, Value
from ..formula.shapes import Shape, dense_strides
from ..formula.windows import Move, Window, overlap
from .program import Program, Stage
from .tensor_graph import Computed, TensorGraph, Traced, Whole
from .walks import Pieces, Split, Unfit, Walk, through_cat, through_view, window_of

_MAX_PIECES = 32
_MAX_LOADS = 64  # behind one value
_MAX_PORTS = 160  # of a call with several outputs, whose parameters then stay within 4 KB

Source = Whole | int  # an int is the place of an input
Read = tuple[int, Walk]  # a step, and how it is walked


class _Task(NamedTuple):
    work: Call | Callable[..., Tensor]
    operands: tuple[Source, ...]
    outputs: tuple[Whole, ...]
    reason: str | None = None


class _TooWide(Exception):
    """These outputs need too many pieces or ports to share a call."""


def lower(graph: TensorGraph, results: Sequence[Traced], may_save_outputs: bool) -> Program:
    lowering = _Lowering(graph, may_save_outputs)
    roots = list(dict.fromkeys(x.root for x in results))
    wanted = [lowering.source(x.as_view_of_root(roots.index(x.root))) for x in results]
    groups: dict[Hashable, list[Whole]] = {}
    for number, root in enumerate(roots):
        if not root.is_input:
            groups.setdefault((root.meta.shape, root.meta.device), []).append(root.as_view_of_root(number))
    for number, ((shape, device), group) in enumerate(groups.items()):  # type: ignore[has-type, misc]
        origin = graph.described[roots[group[0].result or 0].held.index][1]
        reason = f"{origin} gives a result of another shape or device, {shape} on {device}"  # type: ignore[has-type]
        lowering.add_call(group, reason if number else None)
    return lowering.program(wanted)


class _Lowering:
    def __init__(self, graph: TensorGraph, may_save_outputs: bool) -> None:
        self.graph, self.steps, self.may_save_outputs = graph, graph.steps, may_save_outputs
        self.tasks: dict[Whole, _Task] = {}  # by each of their outputs
        self.cuts: dict[int, str] = {}  # the steps that are stored, with the reasons
        self.handed_out: set[Whole] = set()  # stored steps that are results too
        self._cut_wide_values()

    def _cut_wide_values(self) -> None:
        loads: list[int] = []  # for each step, a bit for each distinct read of a stored tensor
        count = 0
        for index, (op, args, _, _) in enumerate(self.steps):
            own = 0
            for arg in args:
                own |= loads[arg]
            fresh = own.bit_count() if op == "view" else 0
            if own.bit_count() > _MAX_LOADS and index in self.graph.described:
                self._cut(index, f"reads more than {_MAX_LOADS} tensors and views")
            if self._is_stored(index) and self.graph.varies(index):
                fresh = 1
            loads.append(((1 << fresh) - 1) << count if fresh else own)
            count += fresh

    def _cut(self, index: int, why: str) -> None:
        self.cuts[index] = f"{self.graph.described[index][1]} {why}"

    def _is_stored(self, index: int) -> bool:
        return self.steps[index].op in ("input", "torch") or index in self.cuts

    def _stored(self, index: int) -> Whole:
        """The real tensor from which calls read a step."""
        step = self.steps[index]
        if step.op in ("cat", "torch"):
            return Whole(index, (step.detail.by_torch if step.op == "cat" else step.detail).meta)
        meta = self.graph.described[index][0]
        if step.op != "input":  # in the step's own dtype, so that the cut rounds nothing
            meta = meta._replace(strides=dense_strides(meta.shape), dtype=step.dtype)
        return Whole(index, meta)

    def source(self, whole: Whole) -> Source:
        step = self.steps[whole.step]
        is_input = step.op == "input" and self.graph.varies(whole.step) and whole == self._stored(whole.step)
        return step.detail[0] if is_input else whole  # type: ignore[no-any-return]

    def program(self, results: Sequence[Source]) -> Program:
        """Add tasks for all that is still missing, and put them in order."""
        needs: dict[Source, tuple[Source, ...]] = {}
        pending = list(results)
        while pending:
            if (source := pending.pop()) not in needs:
                if isinstance(source, Whole) and source not in self.tasks:
                    self._add_task(source)
                needs[source] = self.tasks[source].operands if isinstance(source, Whole) else ()
                pending += needs[source]
        inputs = sorted(source for source in needs if isinstance(source, int))
        places: dict[Source, int] = {source: place for place, source in enumerate(inputs)}
        stages = []
        for source in graphlib.TopologicalSorter(dict(reversed(needs.items()))).static_order():
            if source not in places:
                task = self.tasks[source]  # type: ignore[index]
                stages.append(Stage(task.work, tuple(places[operand] for operand in task.operands), task.reason))
                places |= {output: place for place, output in enumerate(task.outputs, len(places))}
        wanted = tuple(places[source] for source in results)
        return Program(tuple(self.graph.tensors), tuple(inputs), tuple(stages), wanted)

    def _add_task(self, whole: Whole) -> None:
        step = self.steps[whole.step]
        if whole.views:
            take = functools.partial(functools.reduce, lambda x, view: view(x), whole.views)
            self.tasks[whole] = _Task(take, (self.source(whole._replace(views=())),), (whole,))
        elif step.op == "torch" and whole == self._stored(whole.step):
            self._add_computed(whole, step.detail, f"{self.graph.described[whole.step][1]} writes to part of a tensor")
        else:
            self.add_call([whole], self.cuts.get(whole.step))

    def _add_computed(self, whole: Whole, computed: Computed, reason: str) -> None:
        self.tasks[whole] = _Task(computed.function, tuple(map(self.source, computed.operands)), (whole,), reason)

    def add_call(self, outputs: Sequence[Whole], reason: str | None) -> None:
        """A task for outputs of one shape, or several if one call cannot hold them."""
        try:
            task = self._call(outputs, reason)
        except _TooWide:
            if len(outputs) == 1:  # then it is the `cat` itself
                self._add_computed(outputs[0], self.steps[outputs[0].step].detail.by_torch, self.cuts[outputs[0].step])
            else:
                self.add_call(outputs[: len(outputs) // 2], reason)
                self.add_call(outputs[len(outputs) // 2 :], "one call would hold too many windows")
        else:
            self.tasks |= dict.fromkeys(outputs, self._without_copy(task))

    def _without_copy(self, task: _Task) -> _Task:
        """A result that only copies a stored step is that tensor."""
        call, (output, *others) = task.work, task.outputs
        assert isinstance(call, Call)
        stored = task.operands[0] if len(call.formula.steps) == len(task.operands) == 1 else None
        if others or not isinstance(stored, Whole) or stored.views or call.inputs[0].windows:
            return task
        if stored.meta != output.meta or stored in self.handed_out:
            return task
        self.handed_out.add(stored)
        return task._replace(work=lambda x: x, reason=None)

    def _call(self, outputs: Sequence[Whole], reason: str | None) -> _Task:
        first = outputs[0]
        pieces = Pieces.of(first.meta.shape)
        while isinstance(found := self._trace_back(outputs, pieces), Pieces):
            pieces = found
        sources, loads = found
        graph, values, specs = Graph(), {}, []
        operands: list[Source] = []
        for index in sorted(
            loads, key=lambda index: self.steps[index].detail[0] if self.steps[index].op == "input" else 1 << 30
        ):
            for source, spec, parts in self._operands(index, loads[index], pieces.shape, first.meta.device):
                for walk, part in parts.items():
                    values[index, walk] = graph.input(len(operands), spec.dtype, part).to(self.steps[index].dtype)
                operands.append(source)
                specs.append(spec)
        if len(outputs) > 1 and len(graph.steps) + len(outputs) * len(pieces.walks) > _MAX_PORTS:
            raise _TooWide
        for read, reads in reversed(sources.items()):
            values[read] = _rebuilt(graph, self.steps[read[0]], [values[source] for source in reads])
        formula = graph.finish([[values[y.step, walk].to(y.meta.dtype) for walk in pieces.walks] for y in outputs])
        windows: tuple[Window, ...] = ()
        if pieces.shape != first.meta.shape:
            windows = tuple(window_of(walk, first.meta.shape, pieces.shape) for walk in pieces.walks)
        results = tuple(Spec(*y.meta[:3], windows) for y in outputs)
        call = Call(formula, pieces.shape, tuple(specs), results, first.meta.device)
        if self.may_save_outputs and results_suffice(formula):
            call = dataclasses.replace(call, saves_outputs=True)
        return _Task(call, tuple(operands), tuple(outputs), reason)

    def _trace_back(
        self, outputs: Sequence[Whole], pieces: Pieces
    ) -> Pieces | tuple[dict[Read, list[Read]], dict[int, dict[Walk, Window | None]]]:
        """What each read reads in turn, latest first, and the windows of stored steps. Or the pieces to try next.

        A window of None is one that only the flattened tensor has.
        """
        shape, empty, first = pieces.shape, 0 in pieces.shape, outputs[0]
        own = first.step if first.step in self.cuts and first == self._stored(first.step) else None  # stored here
        walks: dict[int, dict[Walk, None]] = {y.step: dict.fromkeys(pieces.walks) for y in outputs}
        sources: dict[Read, list[Read]] = {}
        loads: dict[int, dict[Walk, Window | None]] = {}
        for index in range(max(walks), -1, -1):
            step = self.steps[index]
            for walk in walks.get(index, ()):
                try:
                    if self._is_stored(index) and index != own:
                        loads.setdefault(index, {})[walk] = None if empty else self._window(index, walk, shape)
                        continue
                    if step.op == "view" and not empty:
                        reads = [(step.args[0], self.graph.once(through_view, walk, step.detail, shape))]
                    elif step.op == "cat" and not empty:
                        part, inside = through_cat(walk, step.detail, shape)
                        reads = [(step.args[part], inside)]
                    else:
                        reads = [(arg, walk) for arg in step.args]
                except Unfit:
                    self._cut(index, "is read in an order that no window follows")
                    return Pieces.of(first.meta.shape)
                except Split as split:
                    if not split.unrolled or len(pieces.walks) * shape[split.axis] // split.inner <= _MAX_PIECES:
                        return pieces.split(split)
                    if len(outputs) > 1 or index == own:
                        raise _TooWide from None
                    self._cut(index, f"would need more than {_MAX_PIECES} equal pieces")
                    return Pieces.of(first.meta.shape)
                sources[index, walk] = reads
                for arg, inside in reads:
                    walks.setdefault(arg, {})[inside] = None
        return sources, loads

    def _window(self, index: int, walk: Walk, shape: Shape) -> Window | None:
        try:
            return window_of(walk, self._stored(index).meta.shape, shape) if self.graph.varies(index) else None
        except Unfit:
            return None

    def _operands(
        self, index: int, loads: dict[Walk, Window | None], shape: Shape, device: torch.device
    ) -> list[tuple[Source, Spec, dict[Walk, int]]]:
        """A stored step as operands, each with the window of each walk.

        Windows that overlap belong to separate operands, so that autograd adds their gradients.
        """
        if not self.graph.varies(index):
            return [(self.steps[index].detail[0], Spec((), (), self.steps[index].dtype), dict.fromkeys(loads, 0))]
        whole = self._stored(index)
        own_shape, strides, dtype, own_device = whole.meta
        if own_shape and own_device != device:  # only single elements of a CPU tensor can have got here, as scalars
            scalar = Spec((), (), dtype)
            return [(whole._replace(views=(_element(walk, own_shape, shape),)), scalar, {walk: 0}) for walk in loads]
        if 0 in shape:
            nothing = () if _broadcasts(own_shape, shape) else (Window((0,) * len(own_shape), (Move(),) * len(shape)),)
            return [(self.source(whole), Spec(own_shape, strides, dtype, nothing), dict.fromkeys(loads, 0))]
        windows = {walk: window for walk, window in loads.items() if window is not None}
        if len(windows) < len(loads):
            whole, own_shape, strides = whole._replace(views=(Tensor.flatten,)), (math.prod(own_shape),), (1,)
            windows = {walk: window_of(walk, own_shape, shape) for walk in loads}
        groups: list[dict[Walk, Window]] = []
        for walk, window in sorted(windows.items()):
            apart = (g for g in groups if not any(overlap(window, other, own_shape, shape) for other in g.values()))
            if (group := next(apart, None)) is None:
                groups.append(group := {})
            group[walk] = window
        plain = [Window.broadcasting(own_shape, shape)] if _broadcasts(own_shape, shape) else []
        return [
            (
                self.source(whole),
                Spec(own_shape, strides, dtype, () if [*group.values()] == plain else (*group.values(),)),
                {walk: part for part, walk in enumerate(group)},
            )
            for group in groups
        ]


def _element(walk: Walk, own_shape: Shape, shape: Shape) -> Callable[[Tensor], Tensor]:
    # An empty call's walks mean nothing, and it reads nothing.
    return operator.itemgetter((0,) * len(own_shape) if 0 in shape else window_of(walk, own_shape, shape).start)


def _broadcasts(own_shape: Shape, shape: Shape) -> bool:
    pairs = zip(own_shape[::-1], shape[::-1], strict=False)
    return len(own_shape) <= len(shape) and all(own in (1, size) for own, size in pairs)


def _rebuilt(graph: Graph, step: Step, args: Sequence[Value]) -> Value:
    if step.op in ("view", "cat"):  # an empty `cat` keeps all of its parts in autograd's graph
        return sum(args[1:], args[0]) if step.dtype.is_floating_point else args[0]
    if step.op == "cast":
        return args[0].to(step.dtype)
    return graph.add(Step(step.op, tuple([arg.index for arg in args]), step.dtype, step.detail))
