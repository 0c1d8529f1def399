"""One call of a fused function: record it, and run the schedule of the path that it took."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import torch_internals as internals
from ..autograd.execution import signature
from ..backends import requested_backend
from ..cache import Section
from ..lowering.lower import Uses, lower
from ..runtime.observer import observer
from ..runtime.operands import check_fallback_allowed, has_symbolic_sizes, tensors_in, unsupported
from ..runtime.schedule import Outputs, Schedule
from ..runtime.shards import are_shards
from ..runtime.writes import bind_writes
from ..torch_internals import is_intercepted
from . import independent
from .recording import Recording, begin, current
from .refusal import refuse
from .stand_ins import StandIn
from .state import keep
from .tree import Node, given_values, replay
from .under_dynamo import inline
from .visible import read_again, with_visible

_PLAIN_RESULTS = (Tensor, type(None), int, float, complex, str, np.generic, torch.dtype, torch.device, torch.Size)


@dataclass(slots=True, eq=False)
class _Leaf:
    """The end of a path in the tree."""

    schedule: Schedule
    grad_modes: frozenset[bool]  # of its operations, where they are not the caller's
    bound: Callable[..., Outputs] | None  # if its inputs are ordinary


_leaves: Section[_Leaf] = Section(8)
_minds_gradients: Section[bool] = Section(1)
_watched: Section[Callable[..., Outputs]] = Section(8)
_known_leaf = _leaves.get


def run_fused(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_dynamo_compiling():
        return inline(function, args, kwargs)
    values = [*args, *kwargs.values()] if kwargs else [*args]
    tensors: list[Any] = []
    slots: dict[int, int] = {}
    nested: dict[int, Tensor] = {}
    places, containers, has_complex = [], [], False
    for place, x in enumerate(values):
        if isinstance(x, Tensor):
            if (slot := slots.setdefault(id(x), len(tensors))) == len(tensors):
                tensors.append(x)
            places.append((place, slot))
        elif isinstance(x, (tuple, list, dict)):
            containers.append(x)
            nested |= {id(item): item for item in tensors_in(x)}
        elif type(x) is complex:
            has_complex = True
    signatures = None if is_intercepted() else signature(tensors)
    if signatures is None or nested or has_complex:
        given = [*values, *nested.values()]
        if current() or any(type(x) is StandIn for x in given):
            return function(*args, **kwargs)  # it becomes part of the caller's kernel
        if unsupported(given) or has_symbolic_sizes(given):
            check_fallback_allowed("fuse", given)
            return function(*args, **kwargs)

    recording = begin(tensors, signatures, nested)
    try:
        for place, slot in places:
            values[place] = recording.stand_ins[slot]
        if kwargs:
            result = recording.call(function, values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True)))
        else:
            result = recording.call(function, values, kwargs)
        wanted: tuple[int, ...]
        if recording.addresses:
            independent.check_addresses(recording, recording.addresses)
        if recording.node.pending:
            independent.keep_stored(recording, tensors_in((result, containers)))
        if containers and (stored := _stored_in(containers)):
            wanted, rebuild = _returned_and_stored(recording, result, stored)
        elif type(result) is StandIn and result.recording is recording:
            wanted, rebuild = (result.slot,), None
        else:
            wanted, rebuild = _returned(recording, result)
        del values, result  # or the recording would take their stand-ins for ones that the function has stored away
        if recording.real:
            independent.settle(recording)
        node, inputs, backend = recording.node, tuple(recording.inputs), requested_backend()
        key = node, wanted, backend, _constant(inputs, torch.is_grad_enabled()) if node.pending else None
        leaf = _known_leaf(key) or _leaf(recording, *key[1:], signatures is not None)
    except BaseException:
        torch.set_grad_enabled(recording.grad)  # an interrupt may have come while a `no_grad` block was ending
        raise
    finally:
        recording.end()
    outputs = leaf.bound(inputs) if leaf.bound else _run(leaf, node, inputs, wanted)
    return rebuild(outputs) if rebuild else outputs[0]


internals.never_compile_alone(run_fused)


def _returned(recording: Recording, result: Any) -> tuple[tuple[int, ...], Callable[[Outputs], Any]]:
    """The slots of the stand-ins in a function's result, and how to put tensors in their places."""
    if type(result) is tuple and all(type(x) is StandIn and x.recording is recording for x in result):
        return tuple([x.slot for x in result]), tuple
    leaves, structure = internals.tree_flatten(result)
    for x in leaves:
        if not isinstance(x, _PLAIN_RESULTS):
            refuse(f"a function that returns a {type(x).__name__}: return tensors, in tuples, lists or dicts")
    places = [place for place, x in enumerate(leaves) if type(x) is StandIn]
    wanted = tuple(recording.slot_of(leaves[place]) for place in places)
    others = [None if type(x) is StandIn else x for x in leaves]

    def rebuild(outputs: Outputs) -> Any:
        for place, output in zip(places, outputs, strict=True):
            others[place] = output
        return internals.tree_unflatten(others, structure)

    return wanted, rebuild


def _stored_in(container: Any) -> list[tuple[Any, Any]]:
    """Each list or dict in which the function has put a stand-in, with the index or key."""
    if not isinstance(container, (tuple, list, dict)):
        return []
    items = list(container.items() if isinstance(container, dict) else enumerate(container))
    own = [(container, key) for key, x in items if not isinstance(container, tuple) and type(x) is StandIn]
    return own + [found for _, x in items for found in _stored_in(x)]


def _returned_and_stored(
    recording: Recording, result: Any, stored: Sequence[tuple[Any, Any]]
) -> tuple[tuple[int, ...], Callable[[Outputs], Any]]:
    """What a function leaves in its arguments' lists and dicts is a result too."""
    wanted, rebuild = _returned(recording, (result, [container[key] for container, key in stored]))

    def rebuild_and_store(outputs: Outputs) -> Any:
        returned, tensors = rebuild(outputs)
        for (container, key), tensor in zip(stored, tensors, strict=True):
            container[key] = tensor
        return returned

    return wanted, rebuild_and_store


def _constant(inputs: Sequence[Any], grad: bool) -> frozenset[int]:
    """The places that need no gradient."""
    if internals.is_transformed():  # then a tensor may need one without saying so
        return frozenset()
    return frozenset([place for place, x in enumerate(inputs) if not (grad and getattr(x, "requires_grad", False))])


def _leaf(
    recording: Recording, wanted: tuple[int, ...], backend: str, constant: frozenset[int] | None, unwatched: bool
) -> _Leaf:
    """`constant` is None unless the function writes.

    Writes, clones and results that are read again cost less without a gradient. That is worth a schedule of its own.
    """
    if constant is None:
        key = recording.node, wanted
        if (minds := _minds_gradients.get(key)) is None:
            builder = recording.built()
            minds = keep(_minds_gradients, key, bool(builder.protected() or read_again(builder, wanted)))
        constant = _constant(recording.inputs, True) if minds else None
    own = recording.node, wanted, backend, constant
    return _known_leaf(own) or keep(
        _leaves, own, _new_leaf(recording, wanted, backend, constant or frozenset(), unwatched)
    )


def _new_leaf(
    recording: Recording, wanted: tuple[int, ...], backend: str, constant: frozenset[int], unwatched: bool
) -> _Leaf:
    inputs = recording.inputs
    builder = with_visible(recording.built(), inputs, wanted, constant)
    uses = Uses(
        apart=frozenset(range(len(wanted) + len(builder.graph.writes))),
        constant=constant,
        exposed=builder.protected(),
        are_shards=are_shards(inputs),
    )
    schedule = lower(builder.graph, [builder.values[slot] for slot in wanted], saves_activations=False, uses=uses)
    node, caller = recording.node, torch.is_grad_enabled()
    modes = frozenset(earlier.call.grad for earlier in node.path() if earlier.call)
    modes = modes if modes - {caller} else frozenset()
    leaf = _Leaf(schedule, modes, None)
    if unwatched and caller >= any(modes) and signature([inputs[place] for place in schedule.tensors]) is not None:
        leaf.bound = _bound(schedule, node, wanted, inputs, backend)
    return leaf


def _bound(
    schedule: Schedule, node: Node, wanted: tuple[int, ...], inputs: Sequence[Any], backend: str
) -> Callable[..., Outputs]:
    in_torch = functools.partial(_replayed, node, wanted)
    if schedule.writes:
        return bind_writes(schedule, inputs, backend, in_torch)
    bound = schedule.bind(inputs, backend)
    if schedule.behind_aliases:
        return lambda inputs: (in_torch if schedule.gives_an_alias_a_history(inputs) else bound)(inputs)
    return bound


def _replayed(node: Node, wanted: tuple[int, ...], inputs: Sequence[Any]) -> Outputs:
    """The function's own torch calls."""
    values = given_values(node.path(), inputs)
    replay(node.path(), inputs, values)
    return [values[slot] for slot in wanted]


def _run(leaf: _Leaf, node: Node, inputs: Sequence[Any], wanted: tuple[int, ...]) -> Outputs:
    schedule, modes = leaf.schedule, leaf.grad_modes

    def in_torch() -> Outputs:
        return schedule.evaluate(inputs) if schedule.is_plain() else _replayed(node, wanted, inputs)

    if not observer.get():
        is_transformed, enables_grad = internals.is_transformed(), True in modes and not torch.is_grad_enabled()
        if schedule.writes and not (enables_grad or is_transformed or internals.is_traced()):
            with internals.without_torch_functions():  # under a mode that only watches
                if (signatures := signature([inputs[place] for place in schedule.tensors])) is not None:
                    key = (leaf, backend := requested_backend(), signatures)
                    bound = _watched.get(key) or _watched.put(key, _bound(schedule, node, wanted, inputs, backend))
                    return bound(inputs)
        # Forward mode goes on inside `no_grad`, and an `enable_grad` block records only its own part.
        if schedule.writes or schedule.behind_aliases or (False in modes and (is_transformed or enables_grad)):
            return _replayed(node, wanted, inputs)
    with torch.set_grad_enabled(torch.is_grad_enabled() or True in modes):
        return schedule.run("fuse", inputs, in_torch)
