"""What a recording knows as it goes: its position in the tree, its stand-ins, and the real tensors that it has met."""

from collections.abc import Collection, Hashable, Sequence
from sys import getrefcount
from typing import Any, TypeVar

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..autograd.signatures import signature
from ..cache import Section
from ..formula.call import CPU
from ..formula.dtypes import number_dtype
from ..formula.numbers import is_large
from ..runtime.operands import has_symbolic_sizes, unsupported
from ..tensors.graph import Meta
from .builder import Builder
from .refusal import refuse
from .stand_ins import StandIn
from .tree import ROOT, nodes, slots_of

V = TypeVar("V")

_known_node = nodes.find
_UNHELD = (lambda items: getrefcount(items[0]))([object()])  # the references to what only a list holds


class RecordingState:
    """Between calls it holds only its stand-ins."""

    def __init__(self) -> None:
        self.stand_ins: list[StandIn] = []  # by slot
        self.node = self.root = ROOT  # the latter has only the arguments
        self.grad = self.forward_grad = True  # the caller's modes
        self.inputs: list[Any] = []  # tensors and numbers, in the order in which they were met
        self.nested: Collection[int] = ()
        self.slots: dict[int, int] = {}  # of the real tensors that the function itself holds, by id
        self.real: dict[int, Tensor] = {}  # those tensors, by slot
        self.builder: Builder | None = None
        self.level = 0  # of `torch.func`, outside the function
        self.is_traced = False
        self.function: Hashable = None  # tells functions apart, if the arguments are ordinary
        self.options: tuple[int, ...] = ()  # the integers that a built-in is given, which may be sizes
        self.has_predicted = False
        self.draws: dict[torch.device, tuple[Tensor, int]] = {}  # the seed, and how often it has been used
        self.kept: list[Tensor] = []  # so that their ids stay theirs
        self.addresses: dict[int, int] = {}  # of the ordinary tensors in `real` when they were met, by slot
        self.memory: dict[Any, int] = {}  # the real slots by their storage; see `independent._sharing`
        self.indexed = 0  # the slots in that

    def keep(self, section: Section[V], key: Any, value: V) -> V:
        """A traced call keeps nothing, since each of its nodes notes the user's line, for `explain`."""
        return value if self.is_traced else section.put(key, value)

    def kind_of_call(self) -> Any:
        """The function, its modes and its arguments, without their sizes. None unless those are ordinary."""
        if self.function is None:
            return None
        signatures, *modes = self.root.key
        return self.function, *modes, *[len(x) if isinstance(x, tuple) else x for x in signatures]

    def held(self) -> list[int]:
        """The slots whose stand-ins something else refers to."""
        stand_ins = self.stand_ins
        return [slot for slot in range(self.node.slot_count) if getrefcount(stand_ins[slot]) > _UNHELD]

    def unsettled(self) -> list[int]:
        """The held slots that PyTorch could compute now, since no argument or write that was put off leads to them."""
        node, stand_ins = self.node, self.stand_ins
        slots = slots_of((1 << node.slot_count) - 1 & ~(node.input_slots | node.dependent | node.pending))
        return [slot for slot in slots if getrefcount(stand_ins[slot]) > _UNHELD]

    def release(self, slot: int) -> StandIn:
        released, self.stand_ins[slot] = self.stand_ins[slot], StandIn.make(self, slot)
        return released

    def grow(self) -> None:
        self.stand_ins += [StandIn.make(self, slot) for slot in range(len(self.stand_ins), self.node.slot_count)]

    def meta(self, slot: int) -> Meta | None:
        return self.node.meta(slot)

    def check_running(self) -> None:
        """Does nothing. A stand-in that outlives its call is given `ENDED`, whose method raises."""

    def restart(self, dependent: Sequence[Tensor]) -> None:
        """All that was recorded has now been run. These real tensors, which it made or wrote, count as arguments."""
        self.kept += dependent
        self.nested = {*self.nested, *map(id, dependent)}
        self.node, self.builder = self.root, None
        self.slots, self.real, self.addresses, self.memory, self.indexed = {}, {}, {}, {}, 0
        del self.inputs[self.root.input_count :]

    def slot_of(self, tensor: Tensor) -> int:
        """A real tensor becomes an input when it is first met."""
        if type(tensor) is StandIn:
            if tensor.recording is not self:
                tensor.recording.check_running()
                refuse("a tensor of another fused call that is still running")
            return tensor.slot
        if (slot := self.slots.get(id(tensor))) is None:
            is_argument = id(tensor) in self.nested
            ordinary = not self.is_traced and signature((tensor,))
            key = (self.node, is_argument, ordinary or (self.described(tensor),))
            slot = self.slots[id(tensor)] = self.node.slot_count
            self.node = _known_node(key) or self.keep(
                nodes, key, self.node.with_inputs(key[1:], [self.meta_of(tensor)], is_argument)
            )
            self.real[slot] = tensor
            if ordinary:
                self.addresses[slot] = tensor.data_ptr()
            self.inputs.append(tensor)
            self.grow()
        return slot

    def add_settled(self, tensors: dict[int, Tensor]) -> None:
        """What these slots stood for has been computed."""
        slots, values = tuple(tensors), tuple(tensors.values())
        key = (self.node, slots, (not self.is_traced and signature(values)) or tuple(map(self.described, values)))
        self.node = _known_node(key) or self.keep(nodes, key, self.node.with_settled(key[1:], slots))
        self.inputs += values
        self.real |= tensors
        self.slots |= {id(tensor): slot for slot, tensor in tensors.items()}

    def described(self, x: Any) -> Any:
        """In place of a signature."""
        return type(x), self.meta_of(x), is_large(x), getattr(x, "requires_grad", False)

    def meta_of(self, x: Any) -> Meta | None:
        if not isinstance(x, Tensor):
            return Meta((), (), number_dtype(x), CPU)
        # A transform that began inside the function would unwrap a stand-in.
        if unsupported((x,)) or has_symbolic_sizes((x,)) or internals.transform_level(x) > self.level:
            return None
        return Meta(tuple(x.shape), x.stride(), x.dtype, x.device)
