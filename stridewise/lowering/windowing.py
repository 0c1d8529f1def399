"""Make one call of some steps of a graph of tensors.

Views are pushed back to the stored tensors, where they become windows. A `cat` divides the outputs into equal pieces,
each of which reads one part. The first reduction decides the call's reduced axes. Whatever does not fit is split off.
"""

import heapq
import math
import operator
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..autograd.saving import saving_activations, saving_cheapest
from ..formula.call import Call, Spec
from ..formula.graph import INDEX, Graph, Step, Value
from ..formula.primitives import HALF_VARIANTS
from ..formula.reductions import REDUCTIONS
from ..formula.shapes import Shape, broadcasts_to
from ..formula.windows import Move, Walk, Window, overlap
from ..tensors.graph import Reduced, StoredTensor
from .budget import Budget, OverBudget
from .rounding import Rounding
from .splits import Source, Splits
from .walks import Factor, NoRow, Pieces, Uneven, Unfit, through_cat, through_reduction, through_view, window_of

_EXACT = {variant: name for variants in HALF_VARIANTS.values() for name, variant in variants.items()}

Read = tuple[int, Walk]  # a step, and how it is walked


class TooWide(Exception):
    """Several outputs cannot share a call, or a stored `cat` cannot be made by one."""


class _Obstacle(Exception):
    def __init__(self, index: int, cause: Unfit | Factor | NoRow) -> None:
        self.index, self.cause = index, cause.with_traceback(None)  # whose frames would hold the user's tensors


class _Reads(NamedTuple):
    computed: dict[Read, list[Read]]  # what each reads in turn, latest first
    # Of stored steps. There is no window for a number, in an empty call, or where only the flattened tensor has one.
    loaded: dict[int, dict[Walk, Window | None]]


def call_of(
    splits: Splits,
    rounding: Rounding,
    outputs: Sequence[StoredTensor],
    reduced: Reduced | None,
    may_be_saved: tuple[bool, ...],
    saves_activations: bool,
) -> tuple[Call, list[Source]]:
    """The call that computes a group of outputs, and its operands. With `reduced`, some may be its statistics."""
    steps, device = splits.graph.steps, outputs[0].meta.device
    pieces, reads = _fitted(splits, outputs, reduced)
    graph, values, specs = Graph(), {}, []
    operands: list[Source] = []

    def input_order(index: int) -> float:
        return (
            steps[index].detail[0] if steps[index].op == "input" and type(steps[index].detail[0]) is int else math.inf
        )

    for index in sorted(reads.loaded, key=input_order):  # inputs first and in order, as a built-in's operands are
        for source, spec, walks in _operands(splits, index, reads.loaded[index], pieces.shape, device):
            for walk, nth in walks.items():
                values[index, walk] = graph.input(len(operands), spec.dtype, nth).to(steps[index].dtype)
            operands.append(source)
            specs.append(spec)
    indices: dict[Walk, int] = {}
    unrounded: set[int] = set()  # the formula's steps that PyTorch has only as halves
    for (index, walk), arguments in reversed(reads.computed.items()):
        step, args = steps[index], [values[argument] for argument in arguments]
        if step.op == "index":
            step = step._replace(detail=(INDEX, indices.setdefault(walk, len(indices))))
        elif step.op == "half":
            unrounded.add(args[0].index)
            args = [args[0].to(step.detail).to(step.dtype)] if index in rounding.rounded else args
        elif step.op in _EXACT and index in rounding.decisive:
            step = step._replace(op=_EXACT[step.op])
        values[index, walk] = _rebuilt(graph, step, args)
    written = list(zip(outputs, pieces.outputs, strict=True))
    formula = graph.finish([[values[y.step, walk].to(y.meta.dtype) for walk in walks] for y, walks in written])
    results = tuple(_output(y, walks, pieces.shape) for y, walks in written)
    dims = tuple(axis - len(pieces.shape) for axis in pieces.reduced)
    branches = tuple(nth for nth, y in enumerate(outputs) if splits.graph.history(y.step))
    call = Call(formula, pieces.shape, tuple(specs), results, device, dims, tuple(indices), branches=branches)
    if dims:
        call = saving_cheapest(call, may_be_saved)
    elif saves_activations:
        lossy = (any(_loses(values[y.step, walk], unrounded) for walk in walks) for y, walks in written)
        call = saving_activations(
            call, tuple(may and not loses for may, loses in zip(may_be_saved, lossy, strict=True))
        )
    return call, operands


def _loses(result: Value, unrounded: Container[int]) -> bool:
    """Whether it is a narrowing cast of a tensor, from all of whose bits PyTorch would take a derivative."""
    op, args, dtype, _ = result.step
    return op == "cast" and dtype.itemsize < result.graph.steps[args[0]].dtype.itemsize and args[0] not in unrounded


def _output(output: StoredTensor, walks: Sequence[Walk], shape: Shape) -> Spec:
    own_shape, strides, dtype, _ = output.meta
    if own_shape == shape:
        return Spec(own_shape, strides, dtype)
    return _spec(own_shape, strides, dtype, tuple(window_of(walk, own_shape, shape) for walk in walks), shape)


def _spec(own_shape: Shape, strides: Shape, dtype: torch.dtype, windows: tuple[Window, ...], shape: Shape) -> Spec:
    is_plain = broadcasts_to(own_shape, shape) and windows == (Window.broadcasting(own_shape, shape),)
    return Spec(own_shape, strides, dtype, () if is_plain else windows)


def _fitted(splits: Splits, outputs: Sequence[StoredTensor], reduced: Reduced | None) -> tuple[Pieces, _Reads]:
    """Divide the outputs, and split the graph, until every read can be followed to a stored tensor."""
    whole = Pieces.of([y.meta.shape for y in outputs], reduced)
    pieces, dividing = whole, None  # and the last step that divided them
    while True:
        own = {y.step for y in outputs if y.step in splits.reasons and y == splits.stored(y.step)}
        budget = Budget(sum(map(len, pieces.outputs)))
        try:
            return pieces, _followed(splits, outputs, pieces, own, budget)
        except OverBudget:
            # Pieces multiply all the code, so they go first. Several outputs are divided unless one cut helps them all.
            index = dividing if dividing is not None else budget.best_cut(only_clean=len(outputs) > 1)
            if index is None or index in own or (dividing is not None and len(outputs) > 1):
                raise TooWide from None
            why = "would make a kernel that takes too long to compile"
        except _Obstacle as obstacle:
            index, cause = obstacle.index, obstacle.cause
            if isinstance(cause, Factor):
                pieces, dividing = pieces.factored(cause), index if cause.unrolled else dividing
                continue
            if isinstance(cause, NoRow) and (reducing := pieces.with_row(cause.walk, cause.length)):
                pieces, dividing = reducing, index if len(reducing.row) > 1 else dividing
                continue
            if index in own:
                raise TooWide from None
            if isinstance(cause, Uneven):
                why = "has parts too unequal to compute in equal pieces"
            elif splits.graph.steps[index].op in REDUCTIONS:
                why = "reduces rows that are not those of the call that reads it"
            else:
                why = "is read in an order that no window follows"
        splits.add(index, why)
        pieces, dividing = whole, None


def _followed(
    splits: Splits, outputs: Sequence[StoredTensor], pieces: Pieces, own: Container[int], budget: Budget
) -> _Reads:
    """From the outputs back. `own` has the split steps that this very call stores."""
    graph, shape, empty, reads = splits.graph, pieces.shape, 0 in pieces.shape, _Reads({}, {})
    walks: dict[int, dict[Walk, None]] = {}
    for y, written in zip(outputs, pieces.outputs, strict=True):
        walks.setdefault(y.step, {}).update(dict.fromkeys(written))
    latest_first = sorted(-index for index in walks)  # a heap
    first_output = min(walks)
    while latest_first:
        index = -heapq.heappop(latest_first)
        step, is_loaded = graph.steps[index], splits.is_stored(index) and index not in own
        if graph.varies(index) and not empty:  # numbers cost next to nothing, and an empty call has no kernel
            if index < first_output and index in graph.described and step.op != "view" and splits.is_computed(index):
                waiting = [-earlier for earlier in latest_first if graph.varies(-earlier)]
                windows = sum(len(walks[each]) for each in (index, *waiting))
                budget.offer_cut(index, windows, bypasses=sum(map(splits.is_computed, waiting)))
            budget.has_sums |= any(_repeats(walk, shape) for walk in walks[index])
            budget.add(step, len(walks[index]), is_loaded)
        for walk in walks[index]:
            try:
                if is_loaded:
                    reads.loaded.setdefault(index, {})[walk] = None if empty else _window(splits, index, walk, shape)
                    continue
                if step.op == "view" and not empty:
                    arguments = [(step.args[0], through_view(walk, step.detail, shape))]
                elif step.op == "cat" and not empty:
                    part, inside = through_cat(walk, step.detail, shape)
                    arguments = [(step.args[part], inside)]
                elif step.op in REDUCTIONS and graph.described[index].meta.device != outputs[0].meta.device:
                    raise Unfit
                elif step.op in REDUCTIONS and not empty:
                    arguments = [(step.args[0], each) for each in through_reduction(walk, step.detail.length, pieces)]
                else:
                    arguments = [(arg, walk) for arg in step.args]
            except (Unfit, Factor, NoRow) as cause:
                raise _Obstacle(index, cause) from None
            reads.computed[index, walk] = arguments
            for arg, inside in arguments:
                if arg not in walks:
                    heapq.heappush(latest_first, -arg)
                walks.setdefault(arg, {})[inside] = None
    return reads


def _repeats(walk: Walk, shape: Shape) -> bool:
    return any(size > 1 and not stride for size, stride in zip(shape, walk.strides, strict=True))


def _window(splits: Splits, index: int, walk: Walk, shape: Shape) -> Window | None:
    try:
        return window_of(walk, splits.stored(index).meta.shape, shape) if splits.graph.varies(index) else None
    except Unfit:
        return None


def _operands(
    splits: Splits, index: int, loads: dict[Walk, Window | None], shape: Shape, device: torch.device
) -> Iterator[tuple[Source, Spec, dict[Walk, int]]]:
    """A stored step as one operand or more, each with the number of each walk's window."""
    step = splits.graph.steps[index]
    if not splits.graph.varies(index):
        yield step.detail[0], Spec((), (), step.dtype, is_number=True), dict.fromkeys(loads, 0)
        return
    tensor = splits.stored(index)
    own_shape, strides, dtype, own_device = tensor.meta
    if own_shape and own_device != device:  # only single elements of a CPU tensor can have got here, as scalars
        for walk in loads:
            element = (0,) * len(own_shape) if 0 in shape else window_of(walk, own_shape, shape).start
            yield tensor._replace(views=(operator.itemgetter(element),)), Spec((), (), dtype), {walk: 0}
    elif 0 in shape:
        nothing = () if broadcasts_to(own_shape, shape) else (Window((0,) * len(own_shape), (Move(),) * len(shape)),)
        yield splits.source(tensor), Spec(own_shape, strides, dtype, nothing), dict.fromkeys(loads, 0)
    else:
        if None in loads.values():
            tensor, own_shape, strides = tensor._replace(views=(Tensor.flatten,)), (math.prod(own_shape),), (1,)
            loads = {walk: window_of(walk, own_shape, shape) for walk in loads}
        for group in _disjoint({walk: window for walk, window in loads.items() if window}, own_shape, shape):
            spec = _spec(own_shape, strides, dtype, tuple(group.values()), shape)
            yield splits.source(tensor), spec, {walk: nth for nth, walk in enumerate(group)}


def _disjoint(windows: dict[Walk, Window], own_shape: Shape, shape: Shape) -> list[dict[Walk, Window]]:
    """Windows that overlap belong to separate operands, so that autograd adds their gradients."""
    groups: list[dict[Walk, Window]] = []
    for walk, window in sorted(windows.items()):
        apart = (g for g in groups if not any(overlap(window, other, own_shape, shape) for other in g.values()))
        if (group := next(apart, None)) is None:
            groups.append(group := {})
        group[walk] = window
    return groups


def _rebuilt(graph: Graph, step: Step, args: Sequence[Value]) -> Value:
    if step.op in ("view", "half", "replace", "cat"):  # an empty `cat` keeps all of its parts in autograd's graph
        return sum(args[1:], args[0]) if step.dtype.is_floating_point else args[0]
    return graph.restated(step._replace(detail=None) if step.op in REDUCTIONS else step, args)
