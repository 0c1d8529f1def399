"""Count what a step would move, launch and allocate, without running it."""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .. import torch_internals as internals
from ..autograd.walking import nodes_behind
from ..formula.call import Call
from ..planning.plan import H100_MULTIPROCESSORS, Plan, plan
from ..planning.work import Memory
from .dry_run import Layout
from .operands import tensors_in

COMPUTE_BOUND = ("mm", "convolution", "attention", "embedding")  # and the lookups, which are the same either way


def stored_bytes(tensors: Sequence[Tensor]) -> int:
    """Their size, counting an expanded dimension once."""
    return sum(
        x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
    )


class Meter(internals.TorchDispatchMode):
    """Of PyTorch's operators, but for those with one of the `ignored` words in their names.

    `locate` says where a forward operator comes from. Those of its backward are charged to the same place.
    """

    def __init__(self, ignored: Sequence[str] = (), locate: Callable[[], Hashable] = lambda: None) -> None:
        super().__init__()
        self.moved: dict[Any, Counter[str]] = defaultdict(Counter)  # bytes, by place and operator
        self.launches = self.peak = self._held = 0
        self._ignored, self._locate = ("empty", "unsafe", *ignored), locate
        self._places: dict[int, Hashable] = {}  # by the number of an autograd node

    @property
    def total(self) -> int:
        return sum(by_operator.total() for by_operator in self.moved.values())

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would step aside

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, read = func.overloadpacket.__name__, tensors_in(args)
        in_place = [x for position, _ in internals.written_arguments(func) for x in tensors_in(args[position:][:1])]
        if written := tensors_in(result) or in_place:
            place = self._place()
            if not func.is_view and not any(word in name for word in self._ignored):
                self.moved[place][name] += stored_bytes(written if name.endswith("_like") else read + written)
                self.launches += 1
            if not (func.is_view or internals.written_arguments(func) or "unsafe" in name):
                self._allocate(written)
        return result

    def _place(self) -> Hashable:
        running = internals.running_node_number()
        if running is not None and not torch.is_grad_enabled():  # or else it is a checkpoint's recomputation
            return self._places.get(running)
        self._places.setdefault(internals.last_node_number(), place := self._locate())
        return place

    def _allocate(self, tensors: Sequence[Tensor]) -> None:
        for storage in {x.untyped_storage() for x in tensors if x.layout == torch.strided}:
            self._held += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self._held)

    def _free(self, size: int) -> None:
        self._held -= size


def backward_from(results: Sequence[Tensor]) -> None:
    """With gradients that have no values. It runs on this thread, where the caller's modes see it."""
    if not (results := [y for y in results if y.requires_grad]):
        return
    nodes, seeds = nodes_behind(results), [torch.empty_like(y) for y in results]
    # Given tensors, these functions would turn off a function mode, which a checkpoint's recomputation needs.
    edges = [get_gradient_edge(y) for y in results]
    with torch.autograd.set_multithreading_enabled(False):
        if any(node.name() == "CheckpointFunctionBackward" for node in nodes):  # a reentrant one refuses `grad`
            torch.autograd.backward(edges, seeds)
        else:
            leaves = [get_gradient_edge(node.variable) for node in nodes if hasattr(node, "variable")]
            torch.autograd.grad(edges, leaves, seeds, allow_unused=True)


def memory_in(call: Call, operands: Sequence[Layout | None]) -> list[Memory | None]:
    """Of the call's inputs and outputs. The operands may end with a tensor that it overwrites."""
    given = [x and x.memory for x in operands]
    return [*given, *(Memory(spec.strides) for spec in call.outputs[len(given) - len(call.inputs) :])]


def planned(call: Call, memory: Sequence[Memory | None]) -> Plan:
    on_gpu = call.device.type == "cuda" and torch.cuda.is_available()
    processors = torch.cuda.get_device_properties(call.device).multi_processor_count if on_gpu else H100_MULTIPROCESSORS
    return plan(call, memory, processors)


def plans_of(launches: Sequence[tuple[Call, Sequence[Layout | None]]]) -> list[Plan]:
    return [planned(call.stored, memory_in(call.stored, operands)) for call, operands in launches]
