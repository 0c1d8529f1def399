"""Bind a call to a backend for one signature of operands, and remember the binding."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from ..backends import resolve
from ..cache import Section
from ..formula.call import Call, Operand, Spec
from ..formula.dtypes import SUPPORTED
from ..formula.eager import evaluate, evaluate_into
from ..kernels.runner import Writer, kernel_writer, memory_of
from ..planning.work import Memory

_SUPPORTED = frozenset(SUPPORTED)

Onlooker = Callable[[Call, Sequence[Operand]], None]  # takes a backend's place, where the tensors are fake


class Runner(NamedTuple):
    call: Call
    backend: str | Onlooker  # as requested, for the backward
    run: Callable[[tuple[Operand, ...]], tuple[Tensor, ...]]


_runners: Section[Runner] = Section(16)
known_runner = _runners.get


def signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """All that a binding assumes of its operands, or None if one of them needs a closer look."""
    parts: tuple[Any, ...] = ()
    try:
        for x in operands:
            kind = type(x)
            if kind is Tensor or kind is Parameter:
                address, dtype = x.data_ptr(), x.dtype
                if x.is_neg() or dtype not in _SUPPORTED or (not address and x.numel()):
                    return None
                parts += (x.shape, x.stride(), dtype, x.device, address & 15)
            elif kind is float or kind is bool or (kind is int and -(2**63) <= x < 2**63):
                parts += (kind,)
            else:
                return None
    except RuntimeError:  # sparse, nested and wrapped tensors have no address or no strides
        return None
    return parts


def runner_for(call: Call, operands: Sequence[Operand], backend: str) -> Runner:
    signatures = signature(operands)
    if signatures is None:
        return _bind(call, operands, backend)
    return known_runner((call, backend, signatures)) or _runners.put(
        (call, backend, signatures), _bind(call, operands, backend)
    )


def _bind(call: Call, operands: Sequence[Operand], backend: str) -> Runner:
    """A runner that returns fresh outputs."""
    if call.originals:
        return Runner(call, backend, _sharing(call.originals, _bind(call.stored, operands, backend).run))
    if resolve(backend, call.device)[0] == "eager":
        return Runner(call, backend, partial(evaluate, call))
    write = kernel_writer(call, operands, [Memory(spec.strides) for spec in call.outputs])
    allocators = [_allocator(spec, call, operands) for spec in call.outputs]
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


def _sharing(originals: tuple[int, ...], run: Callable[[Any], tuple[Tensor, ...]]) -> Callable[[Any], Any]:
    distinct = sorted(set(originals))
    sources = [(distinct.index(original), original == index) for index, original in enumerate(originals)]

    def run_sharing(operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
        stored = run(operands)
        return tuple([stored[place] if is_first else stored[place].detach() for place, is_first in sources])

    return run_sharing


def pretending(call: Call, onlooker: Onlooker) -> Runner:
    """A runner that tells the onlooker and computes nothing."""

    def run(operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
        onlooker(call, operands)
        return tuple(torch.empty_strided(y.shape, y.strides, dtype=y.dtype, device=call.device) for y in call.outputs)

    return Runner(call, onlooker, run)


def bind_into(call: Call, operands: Sequence[Operand], targets: Sequence[Tensor], backend: str) -> Writer:
    """A writer of the call's outputs into existing tensors. It leaves their version counters alone."""
    if resolve(backend, call.device)[0] == "eager":
        return lambda tensors: evaluate_into(call, tensors[: len(call.inputs)], tensors[len(call.inputs) :])
    return kernel_writer(call, operands, [memory_of(target, call.device) for target in targets])


def _allocator(spec: Spec, call: Call, operands: Sequence[Operand]) -> Callable[[Any], Tensor]:
    empty_like, empty_strided, device = torch.empty_like, torch.empty_strided, call.device
    if not spec.is_covered(call.shape):
        return lambda _: empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device).zero_()
    for index, x in enumerate(operands):
        if isinstance(x, Tensor) and x.device == device and Spec.of(x, spec.windows) == spec:
            return lambda operands: empty_like(operands[index])  # the cheaper of the two
    return lambda _: empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=device)
