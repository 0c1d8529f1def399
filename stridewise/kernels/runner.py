"""Bind a call's plan to compiled kernels, as a function of its operands.

That function is made of `partial`s, so that a replay can make it again with other sizes in it.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formula.call import Call, Operand, Spec
from ..planning.space import VECTOR_BYTES
from ..planning.work import Memory
from ..sizes import replayed

Run = Callable[[tuple[Any, ...]], tuple[Tensor, ...]]  # from operands to outputs
Picker = Callable[[Any], Any]
Allocator = tuple[Callable[..., Tensor], int | None]  # a function, and the operand that it is given, if any


def picker(indices: Sequence[int]) -> Picker:
    """The quickest way to take these items from a tuple, as a tuple."""
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def memory_of(operand: Operand, device: torch.device, address: int | None = None) -> Memory | None:
    """None for a number, or for a CPU scalar that goes with a GPU call: these are passed by value."""
    if not isinstance(operand, Tensor) or operand.device != device:
        return None
    return Memory(operand.stride(), math.gcd(operand.data_ptr() if address is None else address, VECTOR_BYTES))


def bound_to_memory(call: Call, memory: tuple[Memory | None, ...], given_outputs: tuple[int, ...]) -> Run:
    """The operands end with existing tensors for these outputs. The others are allocated."""
    return replayed((_bound, call.fingerprint), _bound, call, memory, given_outputs)


def passing_scalars(run: Run, operands: Sequence[Operand], memory: Sequence[Memory | None]) -> Run:
    """One that takes CPU scalars beside a GPU's tensors, if there are any among these operands."""
    if None in memory and any(own is None and isinstance(x, Tensor) for own, x in zip(memory, operands, strict=True)):
        return lambda tensors: run(tuple(x.item() if isinstance(x, Tensor) and x.is_cpu else x for x in tensors))
    return run


def _bound(call: Call, given: Sequence[Memory | None], given_outputs: tuple[int, ...]) -> Run:
    from . import compiler, fitting  # which import Triton

    device, count = call.device, len(call.inputs)
    compiler.check_device(device)
    # A run holds a tuple of the operands, the given outputs, the new outputs and the scratch tensors.
    new_outputs = [y for y in range(len(call.outputs)) if y not in given_outputs]
    outputs = [count + [*given_outputs, *new_outputs].index(y) for y in range(len(call.outputs))]
    held = [*given, *(Memory(call.outputs[y].strides) for y in new_outputs)]
    memory, specs = [*held[:count], *(held[index] for index in outputs)], call.inputs + call.outputs
    if any(own and own.alignment < spec.dtype.itemsize for own, spec in zip(memory, specs, strict=True)):
        raise RuntimeError("a tensor's address is not a multiple of its element size")
    plan, starters = fitting.fitted_plan(
        call, memory, compiler.multiprocessors(device), lambda launch: compiler.starter(launch, device)
    )
    allocators = [_allocator(call.outputs[y], call, given) for y in new_outputs]
    allocators += [(partial(torch.empty, size, dtype=dtype, device=device), None) for size, dtype in plan.scratch]
    indices = [*range(count), *outputs, *range(len(held), len(held) + len(plan.scratch))]  # of the plan's tensors
    launches = [
        (start, picker([indices[port.tensor] for port in launch.space.ports]), picker(launch.scalars))
        for start, launch in zip(starters, plan.launches, strict=True)
    ]
    return partial(_run, tuple(allocators), tuple(launches), picker(outputs))


def _run(allocators: Sequence[Allocator], launches: Sequence[Any], outputs: Picker, tensors: tuple[Any, ...]) -> Any:
    for allocate, like in allocators:
        tensors += (allocate() if like is None else allocate(tensors[like]),)
    for start, pointers, scalars in launches:
        start(pointers(tensors), scalars(tensors))
    return outputs(tensors)


def _allocator(spec: Spec, call: Call, given: Sequence[Memory | None]) -> Allocator:
    empty = partial(torch.empty_strided, spec.shape, spec.strides, dtype=spec.dtype, device=call.device)
    if 0 in call.shape or not spec.is_covered(call.shape):
        return partial(_zeros, empty), None
    for index, (own, memory) in enumerate(zip(call.inputs, given, strict=False)):
        if memory and (own.shape, memory.strides, own.dtype) == spec[:3]:
            return torch.empty_like, index  # the cheaper of the two
    return empty, None


def _zeros(empty: Callable[[], Tensor]) -> Tensor:
    return empty().zero_()
