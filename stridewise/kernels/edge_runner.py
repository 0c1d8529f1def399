"""Bind a call with lookups to compiled kernels, as a function of its operands."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..formula.call import Call, Spec
from ..formula.edges import copying, identity, moving_alone, on_edges, without_lookups
from ..formula.shapes import dense_strides
from ..planning.edges import EdgePlan, PartialSums, plan_edges
from ..planning.work import Memory
from .runner import Run, bound_to_memory, picker

# By the memory of a checked index, which is the library's own and never written. So an entry lasts as long as the
# forward that made that tensor, and its backwards.
_sorted: WeakKeyDictionary[torch.UntypedStorage, dict[Any, tuple[Tensor, Tensor]]] = WeakKeyDictionary()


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
    sums = [(own, finishing(call, own, plan)) for own in plan.sums]
    finishes = [
        (own, bound_to_memory(sum, (Memory(sum.inputs[0].strides), Memory(sum.outputs[0].strides)), (0,)))
        for own, sum in sums
    ]

    def run(operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
        outputs = tuple([_allocate(spec, call) for spec in call.outputs])
        tensors = operands + outputs + tuple([x for index in plan.sorted for x in _keys_and_order(operands[index])])
        tensors += tuple([torch.empty(size, dtype=dtype, device=device) for size, dtype in plan.scratch])
        for start, pointers, scalars in launches:
            start(pointers(tensors), scalars(tensors))
        for own, finish in finishes:
            finish((tensors[own.scratch].view(own.shape), outputs[own.output]))
        return outputs

    return run


def finishing(call: Call, sums: PartialSums, plan: EdgePlan) -> Call:
    """The call that adds up partial sums."""
    output, dtype = (
        call.outputs[sums.output],
        plan.scratch[sums.scratch - len(call.inputs + call.outputs) - 2 * len(plan.sorted)][1],
    )
    copy = copying(Spec(sums.shape, dense_strides(sums.shape), dtype), dtype, call.device)
    output = output._replace(windows=(output.window(sums.window, call.shape),))
    return Call(copy.formula, copy.shape, copy.inputs, (output,), call.device).prepared()


def _allocate(spec: Spec, call: Call) -> Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=call.device)
    if spec.lookup:
        return tensor.fill_(identity(spec.lookup.op, spec.dtype))
    return tensor if 0 not in call.shape and spec.is_covered(call.shape) else tensor.zero_()


def _keys_and_order(index: Tensor) -> tuple[Tensor, Tensor]:
    known = _sorted.setdefault(index.untyped_storage(), {})
    key = index.storage_offset(), len(index), index.is_cuda and torch.cuda.current_stream(index.device)
    if key not in known:
        known[key] = tuple(torch.sort(index, stable=True))  # type: ignore[assignment]
    return known[key]


def _in_three_steps(call: Call, memory: Sequence[Memory | None]) -> Run:
    """Gather, run an ordinary call, and scatter."""

    def alone(spec: Spec, own: Memory | None, is_output: bool) -> Run | None:
        return (
            edge_run(moving_alone(spec, call, is_output), (own, memory[spec.lookup.operand])) if spec.lookup else None
        )

    def moved(runs: Sequence[Run | None], specs: Sequence[Spec], tensors: Any, operands: Any) -> tuple[Any, ...]:
        return tuple(
            run((x, operands[spec.lookup.operand]))[0] if run and spec.lookup else x
            for run, spec, x in zip(runs, specs, tensors, strict=True)
        )

    plain = without_lookups(call).prepared()
    gathers = [alone(spec, own, False) for spec, own in zip(call.inputs, memory, strict=True)]
    scatters = [alone(spec, Memory(on_edges(spec, call, True).strides), True) for spec in call.outputs]
    between = [
        Memory(edges.strides) if gather else own
        for gather, edges, own in zip(gathers, plain.inputs, memory, strict=True)
    ]
    middle = bound_to_memory(plain, tuple(between), ())
    return lambda operands: moved(
        scatters, call.outputs, middle(moved(gathers, call.inputs, operands, operands)), operands
    )
