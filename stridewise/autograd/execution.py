"""Bind a call to a backend for one signature of operands, and remember the binding."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ..backends import resolve
from ..formula.call import Call, Operand, Spec
from ..formula.eager import evaluate, evaluate_into
from ..kernels.plan import Memory
from ..kernels.runner import Writer, kernel_writer, memory_of

CACHE_SIZE = 1024
_cache: dict[Hashable, Any] = {}
_cache_lock = threading.Lock()
cached = _cache.get


class Runner(NamedTuple):
    call: Call
    backend: str  # as requested, for the backward
    run: Callable[[tuple[Operand, ...]], tuple[Tensor, ...]]


def remember(key: Hashable, value: Any) -> None:
    with _cache_lock:
        if len(_cache) >= CACHE_SIZE:
            del _cache[next(iter(_cache))]
        _cache[key] = value


def forget_all() -> None:
    with _cache_lock:
        _cache.clear()


def signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a binding assumes of its operands, or None if one of them needs a closer look."""
    parts: tuple[Any, ...] = ()
    try:
        for x in operands:
            kind = type(x)
            if kind is Tensor or kind is Parameter:
                address = x.data_ptr()
                if x.is_neg() or (not address and x.numel()):
                    return None
                parts += (x.shape, x.stride(), x.dtype, x.device, address & 15)
            elif kind is float or kind is bool or (kind is int and -(2**63) <= x < 2**63):
                parts += (kind,)
            else:
                return None
    except RuntimeError:  # sparse, nested and wrapped tensors have no address or no strides
        return None
    return parts


def bind(call: Call, operands: Sequence[Operand], backend: str) -> Runner:
    """A runner that returns fresh outputs."""
    if resolve(backend, call.device)[0] == "eager":
        return Runner(call, backend, partial(evaluate, call))
    write = kernel_writer(call, operands, [Memory(spec.strides) for spec in call.outputs])
    allocators = [_allocator(spec, operands, call.device) for spec in call.outputs]
    first = allocators[0]

    def run_one(operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
        outputs = (first(operands),)
        write(operands + outputs)
        return outputs

    def run_many(operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
        outputs = tuple([allocate(operands) for allocate in allocators])
        write(operands + outputs)
        return outputs

    return Runner(call, backend, run_one if len(allocators) == 1 else run_many)


def bind_into(call: Call, operands: Sequence[Operand], target: Tensor, backend: str) -> Writer:
    """A writer of the call's one output into an existing tensor. It leaves the version counter alone."""
    if resolve(backend, call.device)[0] == "eager":
        return lambda tensors: evaluate_into(call, tensors[:-1], tensors[-1:])
    return kernel_writer(call, operands, [memory_of(target, call.device)])


def _allocator(spec: Spec, operands: Sequence[Operand], device: torch.device) -> Callable[[Any], Tensor]:
    empty_like, empty_strided = torch.empty_like, torch.empty_strided
    for index, x in enumerate(operands):
        if isinstance(x, Tensor) and x.device == device and Spec.of(x, spec.blocks) == spec:
            return lambda operands: empty_like(operands[index])  # the cheaper of the two
    return lambda _: empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
