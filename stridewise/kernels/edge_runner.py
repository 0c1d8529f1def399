"""Bind a call with lookups to compiled kernels, as a function of its operands."""

from collections.abc import Sequence
from itertools import starmap
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..formula.call import Call, Spec
from ..formula.edges import identity, moving_alone, without_lookups
from ..planning.edges import EdgePlan, plan_edges
from ..planning.work import Memory
from ..torch_internals import version
from .runner import Run, bound_to_memory, picker

# By the memory of each checked index, which is the library's own and never written. So an entry lasts as long as the
# forward that made that tensor, and its backwards.
_sorted: WeakKeyDictionary[torch.UntypedStorage, dict[Any, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def sort_only_once(index: Tensor) -> None:
    """For a tensor of ours. Any other may be a buffer that a saved-tensor hook fills again."""
    _sorted[index.untyped_storage()] = {}


def edge_run(call: Call, memory: Sequence[Memory | None]) -> Run:
    """`memory` is that of the operands."""
    if 0 in call.shape:
        return lambda _: tuple(_allocate(spec, call) for spec in call.outputs)
    plan = plan_edges(call, [*memory, *(Memory(spec.strides) for spec in call.outputs)])
    return _in_three_steps(call, memory) if plan is None else _bound(call, plan)


def _bound(call: Call, plan: EdgePlan) -> Run:
    from . import compiler  # which imports Triton

    compiler.check_device(device := call.device)
    launches = [
        (compiler.starter(launch, device), picker([port.tensor for port in launch.tensors]), picker(launch.scalars))
        for launch in plan.launches
    ]
    finishes = [
        (own, bound_to_memory(own.call, tuple(Memory(x.strides) for x in own.call.inputs + own.call.outputs), (0,)))
        for own in plan.sums
    ]

    def run(operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
        outputs = tuple([_allocate(spec, call) for spec in call.outputs])
        tensors = operands + outputs + tuple([x for index in plan.sorted for x in _keys_and_order(operands[index])])
        tensors += tuple([torch.empty(size, dtype=dtype, device=device) for size, dtype in plan.scratch])
        for start, pointers, scalars in launches:
            start(pointers(tensors), scalars(tensors))
        for own, finish in finishes:
            finish((tensors[own.scratch].view(own.call.shape), outputs[own.output]))
        return outputs

    return run


def _allocate(spec: Spec, call: Call) -> Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=call.device)
    if spec.lookup:
        return tensor.fill_(identity(spec.lookup.op, spec.dtype))
    return tensor if 0 not in call.shape and spec.is_covered(call.shape) else tensor.zero_()


def _keys_and_order(index: Tensor) -> tuple[Tensor, Tensor]:
    known = _sorted.get(index.untyped_storage(), {})
    key = index.storage_offset(), len(index), version(index), index.is_cuda and torch.cuda.current_stream(index.device)
    if key not in known:
        known[key] = tuple(torch.sort(index, stable=True))  # type: ignore[assignment]
    return known[key]


def _in_three_steps(call: Call, memory: Sequence[Memory | None]) -> Run:
    """Gather, run an ordinary call, and scatter."""

    plain, count = without_lookups(call).prepared(), len(call.inputs)
    between = [
        Memory(y.strides) if x.lookup else own for x, y, own in zip(call.inputs, plain.inputs, memory, strict=True)
    ]
    sources = [*memory, *(Memory(spec.strides) for spec in plain.outputs)]
    moves = {  # by position among the inputs and outputs, each with its index
        nth: (edge_run(moving_alone(call, nth), (sources[nth], memory[spec.lookup.operand])), spec.lookup.operand)
        for nth, spec in enumerate(call.inputs + call.outputs)
        if spec.lookup
    }
    middle = bound_to_memory(plain, tuple(between), ())

    def run(operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
        def moved(nth: int, x: Any) -> Any:
            return moves[nth][0]((x, operands[moves[nth][1]]))[0] if nth in moves else x

        return tuple(starmap(moved, enumerate(middle(tuple(starmap(moved, enumerate(operands)))), count)))

    return run
