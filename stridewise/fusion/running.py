"""One call of a fused function: record it, and run the schedule of the path that it took."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .. import torch_internals as internals
from ..autograd.signatures import bindable_signature, signature
from ..backends import requested_backend
from ..cache import Section
from ..lowering.lower import Uses
from ..runtime import executor
from ..runtime.operands import has_symbolic_sizes, tensors_in, unsupported
from ..runtime.shards import are_shards
from ..runtime.stages import Bound, Outputs
from ..torch_internals import is_intercepted
from . import independent
from .recording import Recording, begin, current
from .refusal import refuse
from .schedules import Request, schedule_of
from .stand_ins import StandIn
from .tree import Node, given_values, run_in_pytorch
from .under_dynamo import inline

_PLAIN_RESULTS = (Tensor, type(None), int, float, complex, str, np.generic, torch.dtype, torch.device, torch.Size)

_bound_paths: Section[Bound] = Section(1)
_find_bound = _bound_paths.find


def run_fused(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_dynamo_compiling():
        return inline(function, args, kwargs)
    values = [*args, *kwargs.values()] if kwargs else [*args]
    tensors: list[Any] = []
    slots: dict[int, int] = {}
    nested: dict[int, Tensor] = {}
    positions, containers, has_complex = [], [], False
    for position, x in enumerate(values):
        if isinstance(x, Tensor):
            if (slot := slots.setdefault(id(x), len(tensors))) == len(tensors):
                tensors.append(x)
            positions.append((position, slot))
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
            executor.note_fallback("fuse", given)
            return function(*args, **kwargs)
        signatures = bindable_signature(tensors)

    recording = begin(tensors, signatures, id(getattr(function, "__code__", function)), nested)
    try:
        for position, slot in positions:
            values[position] = recording.stand_ins[slot]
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
        inputs, key = tuple(recording.inputs), (recording.node, wanted, requested_backend())
        bound = _find_bound(key) or recording.keep(_bound_paths, key, _bind_path(recording, wanted))
    except BaseException:
        torch.set_grad_enabled(recording.grad)  # an interrupt may have come while a `no_grad` block was ending
        raise
    finally:
        recording.end()
    outputs = bound(inputs)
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
    positions = [position for position, x in enumerate(leaves) if type(x) is StandIn]
    wanted = tuple(recording.slot_of(leaves[position]) for position in positions)
    others = [None if type(x) is StandIn else x for x in leaves]

    def rebuild(outputs: Outputs) -> Any:
        for position, output in zip(positions, outputs, strict=True):
            others[position] = output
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


def _bind_path(recording: Recording, wanted: tuple[int, ...]) -> Bound:
    """Bind the schedule of the recorded path, which fixes each input's signature, and so whether it requires grad."""
    node, inputs = recording.node, tuple(recording.inputs)
    grad = recording.grad or any(earlier.call and earlier.call.grad for earlier in node.path())
    with internals.without_torch_functions():
        constant = [nth for nth, x in enumerate(inputs) if not (grad and getattr(x, "requires_grad", False))]
    # Under a transform, a tensor may need a gradient without saying so.
    uses = Uses(constant=frozenset(() if internals.is_transformed() else constant), are_shards=are_shards(inputs))
    schedule, fallback = schedule_of(recording, Request(wanted, uses, False)), partial(_in_pytorch, node, wanted)
    tensors = [inputs[index] for index in schedule.tensors]
    if recording.function is not None and not schedule.enables_grad and bindable_signature(tensors) is not None:
        return executor.bind(schedule, inputs, requested_backend(), fallback)
    return partial(executor.run, "fuse", schedule, fallback=fallback)


def _in_pytorch(node: Node, wanted: tuple[int, ...], inputs: Sequence[Any]) -> Outputs:
    """The function's own torch calls."""
    values = given_values(node.path(), inputs)
    run_in_pytorch(node.path(), inputs, values)
    return [values[slot] for slot in wanted]
