"""The tree of known recordings. A path from a root is one run of a function: its inputs and operations, in order.

A run that follows a known path costs one lookup for each operation. Only a new branch builds a graph.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from ..cache import Section
from ..formula.dtypes import number_dtype
from .refusal import Unknown
from .spellings import KNOWN, name_of
from .tensor_graph import Meta, NumberRule, Passed, TensorGraph, Traced

# A pattern stands for an operation's argument, and is its part of a key. It is one of:
# - a tensor's slot, which counts the tensors of a recording, as an int;
# - `float`, `int` or `LARGE` for a number that is passed at launch;
# - (type, value) for a constant, or (type, *patterns) for a tuple, a list or a slice.
Pattern = Any
LARGE = "an integer beyond int64"
SEQUENCES = (tuple, list, torch.Size)
_NESTED = (*SEQUENCES, slice)


class Operation(NamedTuple):
    """With its parent, the key of a node."""

    func: Callable[..., Any]
    grad: bool
    forward_grad: bool
    autocast: bool
    args: tuple[Pattern, ...]
    kwargs: tuple[tuple[str, Pattern], ...]


@dataclass(eq=False, slots=True)
class Node:
    """An operation, or some inputs. Sets of slots are bit masks."""

    parent: "Node | None" = None
    operation: Operation | None = None
    metas: tuple[Meta | None, ...] = ()  # of the new slots; None for a tensor that no formula can read
    slots: int = 0  # so far
    inputs: int = 0  # so far: tensors and numbers
    dependent: int = 0  # the slots whose values depend on the arguments
    reads: int = 0
    result: int | tuple[int, ...] = ()  # slots, which may be old ones
    rules: tuple[NumberRule, ...] = ()

    @property
    def first_slot(self) -> int:
        return self.slots - len(self.metas)

    def meta(self, slot: int) -> Meta | None:
        node: Any = self
        while slot < node.slots - len(node.metas):
            node = node.parent
        return node.metas[slot - node.slots]  # type: ignore[no-any-return]

    def path(self, since: "Node | None" = None) -> list["Node"]:
        nodes, node = [], self
        while node is not since:
            nodes.append(node)
            node = node.parent  # type: ignore[assignment]
        return nodes[::-1]

    def with_inputs(self, metas: Sequence[Meta | None], are_arguments: bool) -> "Node":
        count = len(metas)
        dependent = self.dependent | (((1 << count) - 1) << self.slots if are_arguments else 0)
        return Node(self, None, tuple(metas), self.slots + count, self.inputs + count, dependent)


ROOT = Node()
NOT_RECORDED = Node()  # an operation that runs as it is, on real tensors
nodes: Section[Node] = Section(1)


def reads_of(operation: Operation) -> int:
    return _slots_in((*operation.args, *dict(operation.kwargs).values()))


def _slots_in(patterns: Sequence[Pattern]) -> int:
    slots = 0
    for pattern in patterns:
        if type(pattern) is int:
            slots |= 1 << pattern
        elif type(pattern) is tuple and pattern[0] in _NESTED:
            slots |= _slots_in(pattern[1:])
    return slots


def _arguments(operation: Operation, values: Any, number: Callable[[Pattern], Any]) -> tuple[list[Any], dict[str, Any]]:
    args = [_filled(pattern, values, number) for pattern in operation.args]
    return args, {name: _filled(pattern, values, number) for name, pattern in operation.kwargs}


def _filled(pattern: Pattern, values: Any, number: Callable[[Pattern], Any]) -> Any:
    if type(pattern) is not tuple:
        return values[pattern] if type(pattern) is int else number(pattern)
    if pattern[0] not in _NESTED:
        return pattern[1]
    items = [_filled(item, values, number) for item in pattern[1:]]
    return slice(*items) if pattern[0] is slice else items if pattern[0] is list else tuple(items)


class Builder:
    """The graph of a path, which catches up with the recording only when that leaves the known paths."""

    def __init__(self) -> None:
        self.graph, self.node = TensorGraph(), ROOT
        self.values: list[Any] = []  # by slot
        self._slots: dict[Any, int] = {}
        self.operations = 0

    def catch_up(self, node: Node, inputs: Sequence[Any]) -> None:
        for step in node.path(self.node) if node is not self.node else ():
            if step.operation:
                self.extend(step.operation, step.reads, inputs, "")
            else:
                for place, meta in enumerate(step.metas, self.node.inputs):
                    self._slot(self._input(place, meta, inputs[place]))
            self.node = step

    def _input(self, place: int, meta: Meta | None, given: Any) -> Traced | Passed | None:
        if meta is None or isinstance(given, torch.Tensor):
            return meta and self.graph.tensor(place, meta)
        return Passed(self.graph, place, given, meta.dtype, type(given) is int and not -(2**63) <= given < 2**63)

    def extend(self, operation: Operation, reads: int, inputs: Sequence[Any], line: str) -> Node:
        """The node of one more operation, whose numbers are the last inputs. The caller makes it `node`."""
        graph, parent, spelling = self.graph, self.node, KNOWN[operation.func]
        count = parent.inputs

        def number(pattern: Pattern) -> Passed:
            nonlocal count
            count += 1
            dtype = number_dtype(0.0 if pattern is float else 0)
            return Passed(graph, count - 1, inputs[count - 1], dtype, pattern is LARGE)

        args, kwargs = _arguments(operation, self.values, number)
        name = name_of(operation.func)
        graph.origin, graph.autocast, graph.rules = f"`{name}`{line}", operation.autocast, []
        try:
            with internals.unobserved():
                returned = spelling.add(*args, **kwargs)
        except (TypeError, KeyError, AttributeError) as error:
            raise Unknown(f"`{name}` with these arguments") from error
        self.operations += 1
        results = returned if isinstance(returned, tuple) else (returned,)
        slots = tuple(map(self._slot, results))
        dependent = parent.dependent
        if reads & dependent:
            dependent |= (1 << len(self.values)) - (1 << parent.slots)
            if spelling.in_place or kwargs.get("inplace"):
                sharing = (
                    slot for slot, x in enumerate(self.values) if isinstance(x, Traced) and x.root is args[0].root
                )
                dependent |= sum(1 << slot for slot in sharing)
        metas = tuple([x.meta for x in self.values[parent.slots :]])
        result = slots if isinstance(returned, tuple) else slots[0]
        return Node(parent, operation, metas, len(self.values), count, dependent, reads, result, tuple(graph.rules))

    def _slot(self, value: Traced | Passed | None) -> int:
        if value is None or value not in self._slots:
            self._slots[value] = len(self.values)
            self.values.append(value)
        return self._slots[value]


def replay(path: Sequence[Node], inputs: Sequence[Any], values: dict[int, Any]) -> None:
    """Run the operations of a path as they were called, and put each slot's real tensor in `values`."""
    for node in path:
        given = iter(inputs[node.parent.inputs if node.parent else 0 : node.inputs])
        if (operation := node.operation) is None:
            values.update(enumerate(given, node.first_slot))
        else:
            args, kwargs = _arguments(operation, values, lambda _, given=given: next(given))  # type: ignore[misc]
            autocast: Any = contextlib.nullcontext()
            if operation.autocast != torch.is_autocast_enabled("cuda"):
                autocast = torch.autocast("cuda", enabled=operation.autocast)
            with torch.set_grad_enabled(operation.grad), autocast:
                result = operation.func(*args, **kwargs)
            values.update(
                zip(node.result, result, strict=True) if isinstance(node.result, tuple) else [(node.result, result)]
            )
