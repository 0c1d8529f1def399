"""Torch calls that a recording does not take: they run for real if they do not depend on the function's arguments.

Known operations on such values have been put off, so that they can join a kernel. Those are settled first. If the call
could see a write that has been put off, or change what a kernel has yet to read, all that was recorded is run first.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..runtime.operands import tensors_in
from ..tensors.torch_ops.spellings import name_of
from .refusal import custom_function, refuse, refuse_without_grad
from .stand_ins import StandIn
from .state import RecordingState
from .tree import Node, given_values, mask_of, run_in_pytorch, slots_of

_HINTS = {
    "setattr": "setting a tensor's attribute",
    "__bool__": "`if` on a tensor (`__bool__`): use `torch.where`",
    "__setitem__": "assignment to an index that is a tensor or a list (`__setitem__`)",
    "__float__": "a tensor's conversion to a Python number (`__float__`)",
    "__int__": "a tensor's conversion to a Python number (`__int__`)",
}
_LENDS_MEMORY = ("numpy", "__array__", "__dlpack__", "untyped_storage", "storage")  # to writers that PyTorch cannot see
KEEPS_STATISTICS = ("batch_norm", "instance_norm", "moving_avg")  # parts of names
_SETTERS = ("__set__", "setattr", "requires_grad_", "detach_")  # of attributes
_READ_BEFORE = "a write to a tensor that the function has already read"


def surely_written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What a call is sure to write to. The version counters catch the rest, afterwards."""
    name = getattr(func, "__name__", "")
    by_operator = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    by_name = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", *_SETTERS)
    first = [*args, *kwargs.values()][:1] if by_operator or by_name or kwargs.get("inplace") else ()
    declared = [args[at] if at < len(args) else kwargs.get(key) for at, key in internals.written_arguments(func)]
    return [*{id(x): x for x in tensors_in((first, declared, kwargs.get("out")))}.values()]


def describe(func: Any) -> str:
    name = name_of(func)
    if getattr(func, "__name__", "") == "__set__":
        return f"setting a tensor's `{name}`"
    return _HINTS.get(name, f"`{name}`, which is not among its operations")


def run(recording: RecordingState, what: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in((args, kwargs))
    function = custom_function() if recording.forward_grad > internals.is_forward_grad_enabled() else None
    if depends_on_arguments(recording, tensors):
        refuse_without_grad() if function else refuse(what)
    if function and (
        given := [x for x in tensors + tensors_in(list(function[1].f_locals.values())) if type(x) is StandIn]
    ):
        return _inside_a_function(recording, given, func, args, kwargs)
    if not tensors:
        return func(*args, **kwargs)
    make_writes_seen(recording, tensors)
    settle(recording)
    written = surely_written(func, args, kwargs)
    with internals.without_torch_functions():
        check_addresses(recording, slots_of(overwritten := _sharing(recording, written)))
        at_risk = _sharing(recording, tensors) if _may_hide_a_write(func, kwargs) else 0
        if _still_needed(recording, overwritten | at_risk):
            _run_everything(recording)
        # Beyond the memory of its operands, a call can reach only gradients, or what a wrapper hides.
        may_reach_all = name_of(func) == "backward" or None in map(_storage, tensors)
        reached = recording.node.input_slots if may_reach_all else _sharing(recording, tensors)
        read = _still_needed(recording, reached & ~_sharing(recording, written))
        versions = list(map(internals.version, read))
    result = func(*args, **kwargs)
    with internals.without_torch_functions():
        if versions != list(map(internals.version, read)):
            refuse(_READ_BEFORE)
    for x in written:  # its shape may have changed
        recording.addresses.pop(recording.slots.pop(id(x), -1), None)
    return result


def _may_hide_a_write(func: Any, kwargs: dict[str, Any]) -> bool:
    name = name_of(func)
    return name in _LENDS_MEMORY or any(part in name for part in KEEPS_STATISTICS) or bool(kwargs.get("max_norm"))


def check_addresses(recording: RecordingState, slots: Iterable[int]) -> None:
    """No torch function mode sees `set_` or `swap_tensors`, after which a kernel would misread the tensor."""
    with internals.without_torch_functions():
        for slot in slots:
            if slot in recording.addresses and recording.real[slot].data_ptr() != recording.addresses[slot]:
                refuse("a change of a tensor's storage, as by `set_`, after the function has read it")


def _inside_a_function(
    recording: RecordingState, stand_ins: Sequence[StandIn], func: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    """Autograd cannot see that a stand-in needs a gradient, so a custom `Function` may have only those that need none.

    It also holds them, so they cannot be settled. The call gets copies.
    """
    slots, tensors = _slots(recording, stand_ins), [*stand_ins, *tensors_in((args, kwargs))]
    if slots & recording.node.dependent or internals.is_transformed() or _sees_pending_writes(recording, tensors):
        refuse_without_grad()
    values: dict[int, Any] = dict(recording.real)
    with internals.without_torch_functions():
        run_in_pytorch(_computing(recording, slots), recording.inputs, values)
        writes = any(type(x) is StandIn for x in surely_written(func, args, kwargs))
        if writes or any(values[x.slot].requires_grad for x in stand_ins):
            refuse_without_grad()
    args, kwargs = internals.tree_map_only(StandIn, lambda x: values[x.slot], (args, kwargs))
    return func(*args, **kwargs)


def depends_on_arguments(recording: RecordingState, tensors: Sequence[Tensor]) -> bool:
    return any(id(x) in recording.nested for x in tensors) or bool(
        _slots(recording, tensors) & recording.node.dependent
    )


def settle(recording: RecordingState) -> None:
    """Turn each stand-in that is still in use, and does not depend on the arguments, into the real tensor."""
    if slots := recording.unsettled():
        values = _make_real(recording, slots, _computing(recording, mask_of(slots)), dict(recording.real))
        recording.add_settled({slot: values[slot] for slot in slots})


def make_writes_seen(recording: RecordingState, tensors: Sequence[Tensor]) -> None:
    if _sees_pending_writes(recording, tensors):
        _run_everything(recording)


def keep_stored(recording: RecordingState, returned: Sequence[Tensor]) -> None:
    """At the end: what the function has stored away must become real, if it does not depend on the arguments."""
    stored = mask_of(recording.held()) & ~_slots(recording, returned) & ~recording.node.dependent
    if stored and (stored & recording.node.pending or _sees_pending_writes(recording, ())):
        _run_everything(recording)


def _run_everything(recording: RecordingState) -> None:
    """In PyTorch, in the function's order. The recording starts afresh."""
    check_addresses(recording, recording.addresses)
    node, first = recording.node, recording.root.slot_count
    held = [slot for slot in recording.held() if slot >= first and slot not in recording.real]
    values = _make_real(recording, held, node.path(), given_values(node.path(), recording.inputs))
    recording.restart([values[slot] for slot in (*held, *recording.real) if node.dependent >> slot & 1])


def _make_real(recording: RecordingState, slots: Sequence[int], path: Sequence[Node], values: dict[int, Any]) -> Any:
    def made(slot: int, tensor: Tensor) -> Tensor:
        if slot not in slots:
            return tensor
        stand_in = recording.release(slot)
        torch.utils.swap_tensors(stand_in, internals.unknown_to_fake_mode(tensor))
        return stand_in

    with internals.without_torch_functions():
        run_in_pytorch(path, recording.inputs, values, made)
    return values


def _sees_pending_writes(recording: RecordingState, tensors: Sequence[Tensor]) -> bool:
    """Whether a call on these tensors would, or the settling before it."""
    node = recording.node
    if not node.pending:
        return False
    if _slots(recording, tensors) & node.pending:
        return True
    read = _reads(_computing(recording, mask_of(recording.unsettled())))
    seen = [x for x in tensors if type(x) is not StandIn] + [
        _given(recording, x) for x in slots_of(read & node.input_slots)
    ]
    with internals.without_torch_functions():
        return bool(_sharing(recording, seen) & node.pending)


def _reads(path: Iterable[Node]) -> int:
    return functools.reduce(operator.or_, (node.reads for node in path), 0)


def _slots(recording: RecordingState, tensors: Sequence[Tensor]) -> int:
    """Of those that have one."""
    known = (recording.slot_of(x) if type(x) is StandIn else recording.slots.get(id(x)) for x in tensors)
    return mask_of(slot for slot in known if slot is not None)


def _computing(recording: RecordingState, slots: int) -> list[Node]:
    """The calls that lead from real tensors to these slots."""
    nodes, real = [], recording.node.input_slots
    node: Any = recording.node
    while slots := slots & ~real:
        if slots & node.new_slots:
            nodes.append(node)
            slots = slots & ~node.new_slots | node.reads
        node = node.parent
    return nodes[::-1]


def _still_needed(recording: RecordingState, slots: int) -> list[Tensor]:
    """Of the real tensors in these slots, those that the kernels may have yet to read."""
    node = recording.node
    if not slots & (node.dependent | node.pending | node.ever_read):
        return []
    if node.needed is None:  # the path decides it, so a repeated call need not walk that
        needed = node.dependent | node.pending | _reads(x for x in node.path() if x.reads & (x.dependent | x.pending))
        node.needed = needed | _reads(_computing(recording, needed))
    return tensors_in([_given(recording, slot) for slot in slots_of(slots & node.needed)])


def _given(recording: RecordingState, slot: int) -> Any:
    return recording.inputs[slot] if slot < recording.root.slot_count else recording.real[slot]


def _sharing(recording: RecordingState, tensors: Sequence[Tensor]) -> int:
    """The real slots that share a storage with these. Each is looked at once, so that many calls take linear time."""
    memory = recording.memory
    for slot in slots_of(recording.node.input_slots & ~recording.indexed):
        if isinstance(x := _given(recording, slot), Tensor):
            for key in (id(x), _storage(x)):
                memory[key] = memory.get(key, 0) | 1 << slot
    recording.indexed = recording.node.input_slots
    keys = {key for x in tensors for key in (id(x), _storage(x))} - {None}
    return functools.reduce(operator.or_, (memory.get(key, 0) for key in keys), 0)


def _storage(x: Tensor) -> torch.UntypedStorage | None:
    try:
        return x.untyped_storage()
    except RuntimeError:  # sparse and wrapped tensors have none
        return None
