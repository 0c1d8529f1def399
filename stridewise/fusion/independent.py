"""Operations that a recording does not take: they run for real if they do not depend on the function's arguments.

Known operations on such values have been put off, so that they can join a kernel. Those are settled first.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from .operands import tensors_in
from .refusal import refuse, refuse_without_grad
from .spellings import name_of
from .stand_ins import StandIn
from .tree import replay

if TYPE_CHECKING:
    from .recording import Recording

_HINTS = {
    "setattr": "setting a tensor's attribute",
    "__bool__": "`if` on a tensor (`__bool__`): use `torch.where`",
    "__setitem__": "assignment to an index (`__setitem__`)",
    "__float__": "a tensor's conversion to a Python number (`__float__`)",
    "__int__": "a tensor's conversion to a Python number (`__int__`)",
}
_READ_BEFORE = "a write to a tensor that the function has already read"


def describe(func: Any) -> str:
    name = name_of(func)
    if getattr(func, "__name__", "") == "__set__":
        return f"setting a tensor's `{name}`"
    return _HINTS.get(name, f"`{name}`, which is not among its operations")


def run(recording: "Recording", what: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in((args, kwargs))
    if not tensors:
        return func(*args, **kwargs)
    in_function = recording.key[-1] and not internals.is_forward_grad_enabled()
    for x in tensors:
        is_dependent = type(x) is StandIn and recording.node.dependent >> recording.slot_of(x) & 1
        if is_dependent or id(x) in recording.nested or (in_function and type(x) is StandIn):
            refuse_without_grad() if in_function else refuse(what)
    if not in_function:  # whose inputs autograd holds, so they cannot be swapped
        settle(recording)
    written = _written(func, args, kwargs)
    with internals.without_torch_functions():
        read = _still_needed(recording)
        if any(_share_storage(x, y) for x in written for y in read):
            refuse(_READ_BEFORE)
        versions = list(map(internals.version, read))
    result = func(*args, **kwargs)
    with internals.without_torch_functions():
        if versions != list(map(internals.version, read)):
            refuse(_READ_BEFORE)
    for x in written:  # its shape may have changed
        recording.slots.pop(id(x), None)
    return result


def settle(recording: "Recording") -> None:
    """Turn each stand-in that is still in use, and does not depend on the arguments, into the real tensor."""
    slots = [slot for slot in recording.held() if not recording.node.dependent >> slot & 1]
    if slots:
        values: dict[int, Any] = {}
        with internals.without_torch_functions():
            replay(_leading_to(recording, sum(1 << slot for slot in slots)), recording.inputs, values)
            with torch.enable_grad():
                for slot in slots:  # a fresh alias, since swapping needs a tensor that nothing else holds
                    recording.real[slot] = stand_in = recording.release(slot)
                    alias = values[slot].view_as(values[slot])
                    torch.utils.swap_tensors(stand_in, alias)


def _leading_to(recording: "Recording", slots: int) -> list[Any]:
    """The nodes that compute these slots."""
    nodes = []
    for node in reversed(recording.node.path()):
        if node.operation is None or slots >> node.first_slot & ((1 << len(node.metas)) - 1):
            nodes.append(node)
            slots |= node.reads
    return nodes[::-1]


def _still_needed(recording: "Recording") -> list[Tensor]:
    """The real tensors that the kernels have yet to read."""
    slots = recording.node.dependent | sum(1 << slot for slot in recording.held())
    for node in reversed(recording.node.path()):
        if slots & node.reads & node.dependent or slots >> node.first_slot & ((1 << len(node.metas)) - 1):
            slots |= node.reads
    arguments = recording.inputs[: recording.node.path()[1].slots]
    real = [x for slot, x in recording.real.items() if slots >> slot & 1]
    return [x for x in (*arguments, *real) if isinstance(x, Tensor)]


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What a call is sure to write to. The version counters catch the rest, afterwards."""
    name = getattr(func, "__name__", "")
    by_operator = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    by_name = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", "__set__", "setattr")
    return tensors_in((args[:1] if by_operator or by_name or kwargs.get("inplace") else (), kwargs.get("out")))


def _share_storage(a: Tensor, b: Tensor) -> bool:
    try:
        return a is b or a.untyped_storage() is b.untyped_storage()
    except RuntimeError:  # sparse and wrapped tensors have none
        return False
