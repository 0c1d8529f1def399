"""Bind a call to a backend for one signature of operands, and remember the binding."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from .. import torch_internals as internals
from ..backends import resolve
from ..cache import Section
from ..formula.call import Call, Operand
from ..formula.dtypes import SUPPORTED
from ..formula.eager import evaluate, evaluate_into
from ..kernels.runner import Run, kernel_run

_SUPPORTED = frozenset(SUPPORTED)


class Pretender(Protocol):
    """It takes a backend's place in a dry run, where tensors have no data."""

    def note_launch(self, call: Call, operands: Sequence[Operand]) -> None: ...


Backend = str | Pretender


class Runner(NamedTuple):
    call: Call
    backend: Backend  # as requested, for the backward
    run: Run


_runners: Section[Runner] = Section(4)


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
                grad = x.requires_grad or -x.is_inference()  # three states
                parts += (x.shape, x.stride(), dtype, x.device, address & 15, grad)
            elif kind is float or x is None or kind is bool or (kind is int and -(2**63) <= x < 2**63):
                parts += (kind,)
            else:
                return None
    except RuntimeError:  # sparse, nested and wrapped tensors have no address or no strides
        return None
    return parts


def bindable_signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """Also None under a transform or a tracer. A mode that only watches is no obstacle."""
    if not internals.is_intercepted():
        return signature(operands)
    with internals.without_torch_functions():
        return None if internals.is_transformed() or internals.is_traced() else signature(operands)


def runner_for(call: Call, operands: Sequence[Operand], backend: Backend) -> Runner:
    """One that returns new outputs."""
    if not isinstance(backend, str):
        return Runner(call, backend, partial(_pretend, call, backend))
    if (signatures := signature(operands)) is None:
        return Runner(call, backend, bind_call(call, operands, backend))
    key = call, backend, signatures
    return _runners.find(key) or _runners.put(key, Runner(call, backend, bind_call(call, operands, backend)))


def bind_call(call: Call, operands: Sequence[Operand], backend: str, given_outputs: tuple[int, ...] = ()) -> Run:
    """The operands may end with existing tensors for these outputs. Their version counters are left alone."""
    if call.originals:
        distinct = sorted(set(call.originals))
        sources = [(distinct.index(original), original == index) for index, original in enumerate(call.originals)]
        return partial(_run_sharing, sources, bind_call(call.stored, operands, backend))
    if resolve(backend, call.device)[0] == "eager":
        return partial(evaluate_into if given_outputs else evaluate, call)
    return kernel_run(call, operands, given_outputs)


def _run_sharing(sources: Sequence[tuple[int, bool]], run: Run, operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
    stored = run(operands)
    return tuple([stored[index] if is_first else stored[index].detach() for index, is_first in sources])


def _pretend(call: Call, pretender: Pretender, operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
    pretender.note_launch(call, operands)
    return tuple(torch.empty_strided(y.shape, y.strides, dtype=y.dtype, device=call.device) for y in call.outputs)
