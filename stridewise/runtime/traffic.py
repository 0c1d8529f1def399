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
from ..formula.edges import moving_alone, without_lookups
from ..planning.edges import EdgePlan, plan_edges
from ..planning.plan import H100_MULTIPROCESSORS, Plan, plan
from ..planning.work import Memory
from .dry_run import Layout
from .operands import tensors_in

COMPUTE_BOUND = ("mm", "convolution", "attention")
_GATHERS = ("index", "index_select", "gather", "embedding")
_SCATTERS_IN_PLACE = (
    "index_add_",
    "index_reduce_",
    "scatter_add_",
    "scatter_reduce_",
    "index_put_",
    "_index_put_impl_",
)


def stored_bytes(tensors: Sequence[Tensor]) -> int:
    """Their size, counting an expanded dimension once."""
    return sum(
        x.element_size() * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
    )


def _moved(operator: str, read: Sequence[Tensor], written: Sequence[Tensor]) -> int:
    """A table is touched only where its index leads."""
    if operator in _GATHERS:
        return min(stored_bytes(read[:1]), stored_bytes(written)) + stored_bytes([*read[1:], *written])
    if operator in _SCATTERS_IN_PLACE:
        return 2 * min(stored_bytes(written), read[-1].nbytes) + stored_bytes(read[1:])
    return stored_bytes(written if operator.endswith("_like") else [*read, *written])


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
                self.moved[place][name] += _moved(name, read, written)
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
    if call.has_lookups:
        return _planned_with_lookups(call, memory)
    on_gpu = call.device.type == "cuda" and torch.cuda.is_available()
    processors = torch.cuda.get_device_properties(call.device).multi_processor_count if on_gpu else H100_MULTIPROCESSORS
    return plan(call, memory, processors)


def _planned_with_lookups(call: Call, memory: Sequence[Memory | None]) -> Plan:
    """Without the sort, which other calls share."""
    if 0 in call.shape:
        return Plan()
    if (own := plan_edges(call, memory)) is None:
        calls = [moving_alone(call, nth) for nth, spec in enumerate(call.inputs + call.outputs) if spec.lookup]
        calls, own = [*calls, without_lookups(call)], EdgePlan((), (), (), ())
    else:
        calls = [sums.call for sums in own.sums]
    plans = [planned(x, [None if y.is_number else Memory(y.strides) for y in x.inputs + x.outputs]) for x in calls]
    filled = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in call.outputs if spec.lookup and own.launches)
    moved = filled + sum(launch.bytes for launch in own.launches) + sum(x.bytes for x in plans)
    return Plan((*own.launches, *(launch for x in plans for launch in x.launches)), own.scratch, moved, moved)  # type: ignore[arg-type]


def plans_of(launches: Sequence[tuple[Call, Sequence[Layout | None]]]) -> list[Plan]:
    return [planned(call.stored, memory_in(call.stored, operands)) for call, operands in launches]
