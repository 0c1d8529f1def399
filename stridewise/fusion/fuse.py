"""`fuse`: record a function on every call, and run the schedule of the path that it took."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import torch_internals as internals
from ..autograd.execution import signature
from ..backends import requested_backend
from ..cache import Section
from ..torch_internals import is_intercepted
from . import independent
from .lowering import lower
from .operands import check_fallback_allowed, has_symbolic_sizes, tensors_in, unsupported
from .recording import Recording, begin, current, keep
from .refusal import refuse
from .schedule import Outputs, Schedule
from .stand_ins import StandIn
from .tree import Node, given_slots, replay

P = ParamSpec("P")
R = TypeVar("R")

_PLAIN_RESULTS = (Tensor, type(None), int, float, complex, str, np.generic, torch.dtype, torch.device, torch.Size)


def fuse(function: Callable[P, R]) -> Callable[P, R]:
    """Run a function of elementwise operations, views and reductions as one kernel forward and one backward.

    docs/fusion.md lists what the function may contain.

    >>> @sw.fuse
    ... def swiglu(both, scale=0.5):
    ...     gate, up = both.chunk(2, -1)
    ...     return torch.nn.functional.silu(gate) * up * scale
    >>> swiglu(torch.tensor([0.0, 20.0, 3.0, 4.0]))
    tensor([ 0., 40.])
    """
    if not callable(function):
        raise TypeError(f"fuse() takes a function, not {type(function).__name__}")
    return Fused(function)


class Fused:
    """Like a function it binds as a method. Unlike one it pickles and copies with what it wraps."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        def method(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs) if is_dynamo_compiling() else _call(function, args, kwargs)

        functools.update_wrapper(self, function, updated=())
        self._method = functools.update_wrapper(method, function, updated=())  # Dynamo needs a method to be a function

    def __set_name__(self, owner: type, name: str) -> None:
        if not self._is_importable():
            setattr(owner, name, self._method)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self._method if is_dynamo_compiling() or not self._is_importable() else self
        return functools.partial(self, instance) if is_dynamo_compiling() else types.MethodType(self._method, instance)

    def __reduce__(self) -> Any:
        return self.__qualname__ if self._is_importable() else (fuse, (self.__wrapped__,))

    def _is_importable(self) -> bool:
        found: Any = sys.modules.get(self.__module__)
        for name in vars(self).get("__qualname__", "").split("."):
            found = inspect.getattr_static(found, name, None)
        return found is self

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        return _call(self.__wrapped__, args, kwargs)


@dataclass(slots=True)
class _Leaf:
    """The end of a path in the tree."""

    schedule: Schedule
    grad_modes: frozenset[bool]  # of its operations, where they are not the caller's
    bound: Callable[..., Outputs] | None  # if its inputs are ordinary


_leaves: Section[_Leaf] = Section(8)
_known_leaf = _leaves.get


def _call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
        leaf = _known_leaf((node, wanted, backend)) or _add_leaf(recording, wanted, backend, signatures is not None)
    finally:
        recording.end()
    outputs = leaf.bound(inputs) if leaf.bound else _run(leaf, node, inputs, wanted)
    return rebuild(outputs) if rebuild else outputs[0]


internals.never_compile_alone(_call)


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


def _add_leaf(recording: Recording, wanted: tuple[int, ...], backend: str, unwatched: bool) -> _Leaf:
    builder, inputs = recording.built(), recording.inputs
    schedule = lower(builder.graph, [builder.values[slot] for slot in wanted], may_save_outputs=False)
    modes = frozenset(node.call.grad for node in recording.node.path() if node.call)
    modes = modes if modes - {torch.is_grad_enabled()} else frozenset()
    ordinary = unwatched and not modes and signature([inputs[place] for place in schedule.tensors]) is not None
    leaf = _Leaf(schedule, modes, schedule.bind(inputs, backend) if ordinary else None)
    return keep(_leaves, (recording.node, wanted, backend), leaf)


def _run(leaf: _Leaf, node: Node, inputs: Sequence[Any], wanted: tuple[int, ...]) -> Outputs:
    def replayed() -> Outputs:
        values = {slot: inputs[place] for slot, place in given_slots(node.path()).items()}
        replay(node.path(), inputs, values)
        return [values[slot] for slot in wanted]

    def in_torch() -> Outputs:
        return leaf.schedule.evaluate(inputs) if leaf.schedule.is_plain() else replayed()

    if len(leaf.grad_modes) > 1:  # an `enable_grad` block in part of a function that was called without grad
        return replayed()
    if leaf.grad_modes:
        with torch.enable_grad():
            return leaf.schedule.run("fuse", inputs, in_torch)
    return leaf.schedule.run("fuse", inputs, in_torch)
