"""Bind a call to a backend for one signature of operands, and remember the binding."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..backends import resolve
from ..cache import Section
from ..formula.call import Call, Operand
from ..formula.eager import evaluate, evaluate_into
from ..kernels.edge_runner import edge_run
from ..kernels.runner import Run, bound_to_memory, memory_of, passing_scalars
from .signatures import signature


class Pretender(Protocol):
    """It takes a backend's place in a dry run, where tensors have no data."""

    def note_launch(self, call: Call, operands: Sequence[Operand]) -> None: ...


Backend = str | Pretender


class Runner(NamedTuple):
    call: Call
    backend: Backend  # as requested, for the backward
    run: Run


_runners: Section[Runner] = Section(4)


def runner_for(
    call: Call, operands: Sequence[Operand], backend: Backend, given_outputs: tuple[int, ...] = ()
) -> Runner:
    """See `bind_call` for the given outputs."""
    if not isinstance(backend, str):
        return Runner(call, backend, partial(_pretend, call, backend))
    if (signatures := signature(operands)) is None:
        return Runner(call, backend, bind_call(call, operands, backend, given_outputs))
    key = call, backend, signatures
    found = _runners.find(key)
    return found or _runners.put(key, Runner(call, backend, bind_call(call, operands, backend, given_outputs)))


def bind_call(call: Call, operands: Sequence[Operand], backend: str, given_outputs: tuple[int, ...] = ()) -> Run:
    """The operands may end with existing tensors for these outputs. Their version counters are left alone."""
    if call.originals:
        distinct = sorted(set(call.originals))
        sources = [(distinct.index(original), original == index) for index, original in enumerate(call.originals)]
        return partial(_run_sharing, sources, bind_call(call.stored, operands, backend))
    if resolve(backend, call.device)[0] == "eager":
        return partial(evaluate_into if given_outputs else evaluate, call)
    memory = tuple([memory_of(x, call.device) for x in operands])
    run = edge_run(call, memory) if call.has_lookups else bound_to_memory(call, memory, given_outputs)
    return passing_scalars(run, operands, memory)


def _run_sharing(sources: Sequence[tuple[int, bool]], run: Run, operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
    stored = run(operands)
    return tuple([stored[index] if is_first else stored[index].detach() for index, is_first in sources])


def _pretend(call: Call, pretender: Pretender, operands: tuple[Operand, ...]) -> tuple[Tensor, ...]:
    pretender.note_launch(call, operands)
    given: Any = operands[len(call.inputs) :]
    new = (
        torch.empty_strided(y.shape, y.strides, dtype=y.dtype, device=call.device) for y in call.outputs[len(given) :]
    )
    return *given, *new
