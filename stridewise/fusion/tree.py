"""The tree of known recordings. A path from the root is one run of a function: its inputs and torch calls, in order.

A run that follows a known path costs one lookup for each call. Sets of slots are bit masks.
"""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..cache import Section
from ..runtime.operands import autocast_dtypes
from ..tensors.graph import Meta, NumberRule

# A pattern stands for a call's argument, and is its part of a key. It is one of:
# - a tensor's slot, as an int;
# - `float`, `int` or `LARGE` for a number that is passed at launch;
# - (type, value) for a constant, and then its text if it is a zero;
# - (type, *patterns) for a tuple, a list or a slice.
Pattern = Any
LARGE = "an integer beyond int64"
NESTED = (tuple, list, torch.Size, slice)


class TorchCall(NamedTuple):
    """A node's key is its parent and these fields. `Recording` and a stand-in's operators each spell it out."""

    func: Callable[..., Any]
    grad: bool
    forward_grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # by each type of device for which it is on
    args: tuple[Pattern, ...]
    kwargs: tuple[tuple[str, Pattern], ...]

    @property
    def reads(self) -> int:
        return _slots_in((*self.args, *dict(self.kwargs).values()))

    def arguments(self, values: Any, number: Callable[[Pattern], Any]) -> tuple[list[Any], dict[str, Any]]:
        """With `values[slot]` for each tensor, and what `number` gives for each number in turn."""
        args = [_filled(pattern, values, number) for pattern in self.args]
        return args, {name: _filled(pattern, values, number) for name, pattern in self.kwargs}


@dataclass(eq=False, slots=True)
class Node:
    """A torch call, or else some new inputs."""

    parent: "Node | None" = None
    key: tuple[Any, ...] = ()  # by which the parent leads to it: a `TorchCall`, or what describes the inputs
    metas: tuple[Meta | None, ...] = ()  # of the new slots; None for a tensor that no formula can read
    slot_count: int = 0  # so far
    input_count: int = 0  # so far: tensors and numbers
    dependent: int = 0  # the slots whose values depend on the arguments
    reads: int = 0
    result: int | tuple[int, ...] = ()  # the slots that the call returns or the inputs fill, which may be old ones
    rules: tuple[NumberRule, ...] = ()
    container: Any = tuple  # of several results
    pending: int = 0  # the slots whose values depend on a write that has been put off
    input_slots: int = 0
    ever_read: int = 0  # by the calls so far
    line: str = ""  # the user's, if the call was traced
    needed: int | None = None  # the slots that the kernels may have yet to read, once that is asked

    @property
    def call(self) -> TorchCall | None:
        return self.key if type(self.key) is TorchCall else None

    def resized(self, parent: "Node", key: tuple[Any, ...], metas: tuple[Meta | None, ...]) -> "Node":
        """A copy of this node for other sizes."""
        return Node(parent, key, metas, *without_sizes(self))

    @property
    def new_slots(self) -> int:
        return (1 << self.slot_count) - (1 << self.slot_count - len(self.metas))

    @property
    def results(self) -> tuple[int, ...]:
        return self.result if isinstance(self.result, tuple) else (self.result,)

    @property
    def input_indices(self) -> range:
        """Of the inputs that it adds."""
        return range(self.parent.input_count if self.parent else 0, self.input_count)

    def meta(self, slot: int) -> Meta | None:
        node: Any = self
        while slot < node.parent.slot_count:
            node = node.parent
        return node.metas[slot - node.parent.slot_count]  # type: ignore[no-any-return]

    def path(self, since: "Node | None" = None) -> list["Node"]:
        nodes: list[Node] = []
        node: Any = self
        while node is not (since or ROOT):
            nodes.append(node)
            node = node.parent
        return nodes[::-1]

    def with_inputs(self, key: tuple[Any, ...], metas: Sequence[Meta | None], are_arguments: bool) -> "Node":
        slots = self.slot_count + len(metas)
        node = Node(
            self, key, tuple(metas), slots, self.input_count + len(metas), result=tuple(range(self.slot_count, slots))
        )
        node.dependent = self.dependent | (node.new_slots if are_arguments else 0)
        node.pending, node.input_slots, node.ever_read = self.pending, self.input_slots | node.new_slots, self.ever_read
        return node

    def with_settled(self, key: tuple[Any, ...], slots: tuple[int, ...]) -> "Node":
        """These slots have been computed, and are inputs now, even for the calls that have already read them."""
        node = Node(self, key, (), self.slot_count, self.input_count + len(slots), self.dependent, result=slots)
        node.pending, node.input_slots, node.ever_read = self.pending, self.input_slots | mask_of(slots), self.ever_read
        return node


without_sizes = operator.attrgetter(*Node.__match_args__[3:-1])  # type: ignore[has-type]  # from `slot_count` to `line`
ROOT = Node()
NOT_RECORDED = Node()  # a call that runs as it is, on real tensors
nodes: Section[Node] = Section(1)


def mask_of(slots: Iterable[int]) -> int:
    return sum(1 << slot for slot in set(slots))


def slots_of(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def given_slots(path: Sequence[Node]) -> dict[int, int]:
    """For each slot that is an input, its index among those."""
    return {
        slot: input_index
        for node in path
        if not node.call
        for slot, input_index in zip(node.results, node.input_indices, strict=True)
    }


def given_values(path: Sequence[Node], inputs: Sequence[Any]) -> dict[int, Any]:
    """By slot."""
    return {slot: inputs[input_index] for slot, input_index in given_slots(path).items()}


def run_in_pytorch(
    path: Sequence[Node],
    inputs: Sequence[Any],
    values: dict[int, Any],
    made: Callable[[int, Tensor], Tensor] | None = None,
) -> None:
    """Make the calls of a path for real, and fill the slots that `values` lacks. `made` may replace new tensors."""
    for node in path:
        if call := node.call:
            numbers = iter([inputs[input_index] for input_index in node.input_indices])
            args, kwargs = call.arguments(values, lambda _, numbers=numbers: next(numbers))  # type: ignore[misc]
            with torch.set_grad_enabled(call.grad), contextlib.ExitStack() as stack:
                for device in dict(set(call.autocast) ^ set(autocast_dtypes())):
                    dtype = dict(call.autocast).get(device)
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
                returned = call.func(*args, **kwargs)
            for slot, y in zip(node.results, returned if isinstance(node.result, tuple) else [returned], strict=True):
                if slot not in values:
                    values[slot] = made(slot, y) if made else y


def _slots_in(patterns: Sequence[Pattern]) -> int:
    slots = 0
    for pattern in patterns:
        if type(pattern) is int:
            slots |= 1 << pattern
        elif type(pattern) is tuple and pattern[0] in NESTED:
            slots |= _slots_in(pattern[1:])
    return slots


def _filled(pattern: Pattern, values: Any, number: Callable[[Pattern], Any]) -> Any:
    if type(pattern) is not tuple:
        return values[pattern] if type(pattern) is int else number(pattern)
    if pattern[0] not in NESTED:
        return pattern[1]
    items = [_filled(item, values, number) for item in pattern[1:]]
    return slice(*items) if pattern[0] is slice else items if pattern[0] is list else tuple(items)
