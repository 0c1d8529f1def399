"""Trace a function once for each signature of dtypes, and run the trace as one operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import Call, common_device, map_call
from ..formula.dtypes import kind_of
from ..formula.eager import evaluate_formula
from ..formula.graph import Formula, Graph, Value, compact
from ..formula.operations import Term
from ..formula.shapes import broadcast_shape
from ..formula.symbols import Symbol
from ..formula.tracing import Trace, refuse
from ..ops.dispatch import Operator, is_symbolic, run
from ..ops.operands import check_fallback_allowed, unsupported
from .captured import Captured

P = ParamSpec("P")
R = TypeVar("R")

MAX_TENSORS = 64
_MAX_SIGNATURES, _TRACES_A_SIGNATURE = 256, 8
_STATIC = (type(None), bool, str, torch.dtype, torch.device)


class _Traced(NamedTuple):
    trace: Trace
    results: tuple[Value, ...]
    reads: tuple[tuple[int, ...], ...]  # the operands of each result
    writes: tuple[tuple[tuple[int, ...], ...], ...]  # the operands of an in-place target, and of what is written to it
    structure: Any  # of the returned value
    groups: dict[Any, Any]  # the operators that compute the results, by which results share a shape


def fuse(function: Callable[P, R]) -> Callable[P, R]:
    """Run an elementwise function of tensors and numbers as one kernel forward and one backward.

    docs/fusion.md lists what the function may contain.

    >>> @sw.fuse
    ... def modulate(x, scale, shift=0.5):
    ...     return x * (1 + scale) + shift
    >>> modulate(torch.ones(2, 2), torch.tensor([1.0, 2.0]))
    tensor([[2.5000, 3.5000],
            [2.5000, 3.5000]])
    """
    if not callable(function):
        raise TypeError(f"fuse() takes a function, not {type(function).__name__}")

    known: dict[Any, Any] = {}  # by signature: what the function had captured, and its traces

    @functools.wraps(function, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        return _call(function, known, args, kwargs)  # type: ignore[no-any-return]

    return fused


def _call(function: Callable[..., Any], known: dict[Any, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves, nesting = [*args, *kwargs.values()], None
    if any(isinstance(x, (tuple, list, dict)) for x in leaves):
        leaves, nesting = internals.tree_flatten((args, kwargs))
    if is_symbolic(leaves):
        return function(*args, **kwargs)
    kinds: list[Any] = []
    tensors, numbers, watchable = [], [], True
    for place, x in enumerate(leaves):
        if isinstance(x, np.generic):
            x = leaves[place] = x.item()
        if isinstance(x, Tensor):
            tensors.append(x)
            kinds.append(kind_of(x))
        elif type(x) in (int, float):
            numbers.append(x)
            kinds.append(type(x))
        else:
            kinds.append(x if isinstance(x, _STATIC) else object)
            watchable = watchable and isinstance(x, _STATIC)
    symbolic_sizes = not watchable and any(isinstance(x, (torch.SymInt, torch.SymFloat)) for x in leaves)
    if not tensors or unsupported(leaves) or symbolic_sizes:
        check_fallback_allowed("fuse", leaves)
        return function(*args, **kwargs)

    def call_on(stand_ins: list[Any]) -> Any:
        if nesting is None:
            return function(*stand_ins[: len(args)], **dict(zip(kwargs, stand_ins[len(args) :], strict=True)))
        new_args, new_kwargs = internals.tree_unflatten(stand_ins, nesting)
        return function(*new_args, **new_kwargs)

    device = common_device(tensors)
    autocast = device.type == "cuda" and torch.is_autocast_enabled("cuda")
    key = (tuple(kinds), tuple(kwargs), repr(nesting), device, autocast, torch.get_default_dtype())
    captured, traces = known.get(key, (None, ()))
    usable = traces if watchable and captured is not None and not captured.changed() else ()
    for traced in usable:
        if (passed := traced.trace.replay(numbers)) is not None:
            return _run(traced, (*tensors, *passed))
    traced = _trace(call_on, leaves, Trace(len(tensors), device, lifts_constants=bool(traces)))
    if len(known) >= _MAX_SIGNATURES:
        known.clear()
    known[key] = Captured(function), (traced, *usable[: _TRACES_A_SIGNATURE - 1])
    return _run(traced, (*tensors, *traced.trace.replay(numbers)))  # type: ignore[misc]


def _trace(call_on: Callable[[list[Any]], Any], leaves: list[Any], trace: Trace) -> _Traced:
    if trace.tensors > MAX_TENSORS:
        refuse(f"more than {MAX_TENSORS} tensor arguments")
    stand_ins, places = [], iter(range(trace.tensors))
    with internals.symbolic_run():
        for x in leaves:
            if isinstance(x, Tensor):
                x = Symbol.of(trace, Term(trace.graph.input(next(places), x.dtype), *kind_of(x)), read_only=True)
            stand_ins.append(trace.argument(x) if type(x) in (int, float) else x)
        outputs, structure = internals.tree_flatten(call_on(stand_ins))
    if not outputs or not all(isinstance(y, Symbol) and y.record is trace for y in outputs):
        refuse("a function that returns anything but tensors computed from its arguments, such as a captured tensor")
    results = tuple(y.term.rounded for y in outputs)

    def reads(value: Value) -> tuple[int, ...]:
        return _formula(trace.graph, [value])[1]

    writes = {(reads(target), reads(result)) for target, result in trace.writes}
    growing = tuple(
        sorted(write for write in writes if any(place < trace.tensors for place in {*write[1]} - {*write[0]}))
    )
    return _Traced(trace, results, tuple(map(reads, results)), growing, structure, {})


def _shape(reads: Sequence[int], operands: tuple[Any, ...]) -> tuple[int, ...]:
    return broadcast_shape([getattr(operands[place], "shape", ()) for place in reads])


def _check_writes(traced: _Traced, operands: tuple[Any, ...]) -> None:
    if any(type(size) is not int for x in operands for size in getattr(x, "shape", ())):
        return  # a tracer's sizes may depend on data, and then cannot be compared
    for write in traced.writes:
        target, written = (list(_shape(reads, operands)) for reads in write)
        if target != written:
            raise RuntimeError(f"output with shape {target} doesn't match the broadcast shape {written}")


def _run(traced: _Traced, operands: tuple[Any, ...]) -> Any:
    """Results of one shape share a launch. Usually that is all of them."""
    if traced.writes:
        _check_writes(traced, operands)
    grouping: tuple[int, ...] = (0,) * len(traced.reads)
    if len(set(traced.reads)) > 1:
        shapes = [_shape(reads, operands) for reads in traced.reads]
        grouping = tuple(map(shapes.index, shapes))
    if (groups := traced.groups.get(grouping)) is None:
        groups = []
        for leader in sorted(set(grouping)):
            members = [index for index, group in enumerate(grouping) if group == leader]
            formula, places = _formula(traced.trace.graph, [traced.results[index] for index in members])
            groups.append((_operator(formula), places, members))
        traced.groups[grouping] = groups
    outputs: list[Any] = [None] * len(grouping)
    for operator, places, members in groups:
        for index, output in zip(members, run(operator, tuple([operands[place] for place in places])), strict=True):
            outputs[index] = output
    return outputs[0] if traced.structure.is_leaf() else internals.tree_unflatten(outputs, traced.structure)


def _formula(graph: Graph, results: Sequence[Value]) -> tuple[Formula, tuple[int, ...]]:
    return compact(graph.finish([{0: result} for result in results]))


@functools.lru_cache(maxsize=256)
def _operator(formula: Formula) -> Operator:
    def prepare(operands: tuple[Any, ...]) -> Call:
        return map_call(formula, operands)

    return Operator("fuse", prepare, lambda operands: evaluate_formula(formula, operands))
