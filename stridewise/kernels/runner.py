"""Bind a call's plan to compiled kernels, as a function of its tensors."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formula.call import Call, Operand
from ..planning.space import VECTOR_BYTES
from ..planning.work import Memory

Writer = Callable[[tuple[Any, ...]], None]  # takes the operands and then the outputs


def memory_of(operand: Operand, device: torch.device, address: int | None = None) -> Memory | None:
    """None for a number, or for a CPU scalar that goes with a GPU call: these are passed by value."""
    if not isinstance(operand, Tensor) or operand.device != device:
        return None
    return Memory(operand.stride(), math.gcd(operand.data_ptr() if address is None else address, VECTOR_BYTES))


def kernel_writer(call: Call, operands: Sequence[Operand], outputs: Sequence[Memory | None]) -> Writer:
    from . import compiler, fitting  # which import Triton

    device = call.device
    compiler.check_device(device)
    memory = [*(memory_of(operand, device) for operand in operands), *outputs]
    if any(
        own and own.alignment < spec.dtype.itemsize
        for own, spec in zip(memory, call.inputs + call.outputs, strict=True)
    ):
        raise RuntimeError("a tensor's address is not a multiple of its element size")
    (launches, scratch, _, _), starters = fitting.fitted_plan(
        call, memory, compiler.multiprocessors(device), lambda launch: compiler.starter(launch, device)
    )
    steps = [
        (start, picker([port.tensor for port in launch.space.ports]), picker(launch.scalars))
        for start, launch in zip(starters, launches, strict=True)
    ]
    host_tensors = any(
        own is None and isinstance(operand, Tensor) for own, operand in zip(memory, operands, strict=False)
    )
    first_output = len(operands)

    def write_zeros(tensors: tuple[Any, ...]) -> None:
        for output in tensors[first_output:]:
            if output.numel():  # a sum over nothing
                output.zero_()

    def write(tensors: tuple[Any, ...]) -> None:
        if host_tensors:
            tensors = tuple(t.item() if isinstance(t, Tensor) and t.device != device else t for t in tensors)
        for size, dtype in scratch:
            tensors += (torch.empty(size, dtype=dtype, device=device),)
        for start, pointers, scalars in steps:
            start(pointers(tensors), scalars(tensors))

    if len(launches) == 1 and not (host_tensors or scratch):  # the usual case, worth its own few lines
        ((start, pointers, scalars),) = steps
        return lambda tensors: start(pointers(tensors), scalars(tensors))
    return write if launches else write_zeros


def picker(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(indices) > 1:
        return operator.itemgetter(*indices)
    return operator.itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))
