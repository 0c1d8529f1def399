"""Builds the graph of tensors for a path of the tree. A recording needs one only when it leaves the known paths."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import torch_internals as internals
from ..formula.numbers import is_large
from ..lowering.rounding import JUMPING_FUNCTIONS
from ..tensors.errors import BadArguments, Unknown
from ..tensors.graph import Meta, RuntimeScalar, TensorGraph, Traced, same_elements
from ..tensors.torch_ops.spellings import KNOWN, name_of, rereads_its_result
from ..tensors.torch_ops.views import detach
from .tree import LARGE, ROOT, Node, Pattern, TorchCall, given_slots, slots_of


class Visible(NamedTuple):
    """A tensor that later calls are to read from memory."""

    slot: int
    since: int  # after so many torch calls
    results: tuple[int, ...]  # see `Traced.read_from_memory`


class _Added(NamedTuple):
    """A torch call."""

    reads: int
    grad: bool
    slots: int  # so far
    written: Sequence[Traced]  # roots


class Builder:
    def __init__(self, node: Node, inputs: Sequence[Any], grad: bool, visible: Sequence[Visible] = ()) -> None:
        self.graph, self.node = TensorGraph(), ROOT
        self.grad = grad  # the caller's mode
        self.values: list[Any] = []  # by slot
        self.real_steps: dict[int, int] = {}  # of the visible tensors, by slot
        self.reread: set[Traced] = set()  # the tensors whose values came from an operation whose backward reads them
        self._cloned: set[int] = set()
        self._visible = visible
        self._added: list[_Added] = []
        self._slots: dict[Any, int] = {}
        self._aliases: dict[Traced, int] = {}  # by each root, the slots that share its memory
        self._behind: dict[Traced, int] = {}  # by each root, a bit for each operation that leads to its values
        self._settled = given_slots([earlier for earlier in node.path() if not earlier.metas])
        self.catch_up(node, inputs)

    def last_change(self, slot: int) -> int:
        """After how many torch calls a tensor exists and has its last values."""
        root, added = self.values[slot].root, self._added
        made = next((count for count, call in enumerate(added, 1) if slot < call.slots), len(added))
        return max([made, *(count for count, call in enumerate(added, 1) if root in call.written)])

    def differentiates(self, root: Traced, since: int) -> bool:
        """Whether a later torch call reads its memory with gradients on."""
        return any(call.grad and call.reads & self._aliases[root] for call in self._added[since:])

    def protected(self) -> frozenset[int]:
        """The inputs that the function clones, which is how one keeps a tensor out of a backward."""
        return frozenset(self._cloned if any(call.grad for call in self._added) else ())

    def operations_behind(self, slots: int) -> int:
        """A bit for each that leads to the values in these slots. Casts, views and reductions do not count."""
        roots = (x.root for x in map(self.values.__getitem__, slots_of(slots)) if isinstance(x, Traced))
        return functools.reduce(operator.or_, (self._behind.get(root, 0) for root in roots), 0)

    def catch_up(self, node: Node, inputs: Sequence[Any]) -> None:
        for earlier in node.path(self.node):
            if earlier.call:
                self.extend(earlier.call, earlier.reads, inputs, earlier.line)
            else:
                for input_index, meta in zip(earlier.input_indices, earlier.metas, strict=False):
                    self._slot(self._input(input_index, meta, inputs[input_index]))
                for slot, input_index in given_slots([earlier]).items():
                    if not earlier.metas and slot not in self._settled:
                        self.values[slot] = self._placed(self.graph.tensor(input_index, self.values[slot].meta), slot)
            self.node = earlier

    def extend(self, call: TorchCall, reads: int, inputs: Sequence[Any], line: str) -> Node:
        """The node of one more call, whose numbers follow the inputs so far. The caller then makes it `node`."""
        graph, parent, spelling = self.graph, self.node, KNOWN[call.func]
        count, earlier_writes = parent.input_count, len(graph.written)

        def number(pattern: Pattern) -> RuntimeScalar:
            nonlocal count
            count += 1
            dtype = torch.float64 if pattern is float else torch.int64
            return RuntimeScalar(graph, count - 1, inputs[count - 1], dtype, pattern is LARGE)

        args, kwargs = call.arguments(self.values, number)
        name = name_of(call.func)
        graph.origin, graph.autocast, graph.rules = f"`{name}`{line}", dict(call.autocast), []
        graph.grad = call.grad >= self.grad
        if name.strip("_") in JUMPING_FUNCTIONS:
            graph.decisive.update(x.value.index for x in (*args, *kwargs.values()) if isinstance(x, Traced))
        if name == "clone" or kwargs.get("copy"):
            source = args[0] if args else kwargs.get("input")
            self._cloned.update(
                [source.root.input_index] if isinstance(source, Traced) and source.root.is_input else ()
            )
        try:
            with internals.unobserved():
                returned = spelling.add(*args, **kwargs)
        except BadArguments as error:
            raise TypeError(*error.args) from None
        except (TypeError, KeyError, AttributeError) as error:
            raise Unknown(f"`{name}` with these arguments") from error
        if not graph.grad:
            returned = (
                type(returned)([*map(self._detached, returned)])
                if isinstance(returned, tuple)
                else self._detached(returned)
            )
        result = tuple(map(self._slot, returned)) if isinstance(returned, tuple) else self._slot(returned)
        metas = tuple([x.meta for x in self.values[parent.slot_count :]])
        node = Node(parent, call, metas, len(self.values), count, parent.dependent, reads, result, tuple(graph.rules))
        node.container, node.line = type(returned), line
        writes = graph.written[earlier_writes:]
        self.reread -= {x for x in self.reread if x.root in writes and same_elements(x.views, args[0].views)}
        if graph.grad and rereads_its_result(name, args, bool(writes)):
            self.reread.add(returned[0] if isinstance(returned, tuple) else returned)
        changed = functools.reduce(operator.or_, (self._aliases.get(root, 0) for root in writes), node.new_slots)
        behind = self.operations_behind(reads) | spelling.passes_numbers << len(self._added)
        computed = [x for x in self.values[parent.slot_count :] if isinstance(x, Traced) and not x.is_input]
        self._behind |= dict.fromkeys(computed + writes, behind)
        node.input_slots, node.ever_read = parent.input_slots, parent.ever_read | reads
        node.dependent |= changed if reads & parent.dependent else 0
        node.pending = parent.pending | (changed if writes or reads & parent.pending else 0)
        self._added.append(_Added(reads, call.grad, node.slot_count, writes))
        for slot, since, results in self._visible:
            if since == len(self._added):
                self.real_steps[slot] = self.values[slot].read_from_memory(results)
        return node

    def _detached(self, x: Any) -> Any:
        """A result of a `no_grad` block."""
        if x in self._slots or not isinstance(x, Traced):
            return x
        return detach(x) if x.views else Traced(self.graph, x.meta, x.value.apply("detach"))

    def _input(self, input_index: int, meta: Meta | None, given: Any) -> Traced | RuntimeScalar | None:
        if meta is None or isinstance(given, torch.Tensor):
            return meta and self.graph.tensor(input_index, meta)
        return RuntimeScalar(self.graph, input_index, given, meta.dtype, is_large(given))

    def _slot(self, value: Any) -> int:
        if value is None or value not in self._slots:
            if (input_index := self._settled.get(len(self.values))) is not None:
                value = self.graph.tensor(input_index, value.meta)
            self.values.append(self._placed(value, len(self.values)))
        return self._slots[value]

    def _placed(self, value: Any, slot: int) -> Any:
        self._slots[value] = slot
        if isinstance(value, Traced):
            self._aliases[value.root] = self._aliases.get(value.root, 0) | 1 << slot
        return value
