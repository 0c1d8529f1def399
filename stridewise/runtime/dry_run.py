"""A run on fake tensors, which shows what each call would do. The executor and `dynamo/watching.py` note that here."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import Call
from ..kernels.runner import memory_of
from ..planning.work import Memory


class Layout(NamedTuple):
    """An operand that is a tensor. A note must not hold the tensor itself, whose memory would never count as freed."""

    shape: tuple[int, ...]
    memory: Memory | None  # see `memory_of`
    is_floating: bool
    requires_grad: bool


def _layouts(operands: Sequence[Any], call: Call | None) -> list[Layout | None]:
    def layout(x: Tensor) -> Layout:
        memory = memory_of(x, call.device, int(x.storage_offset()) * x.element_size()) if call else None
        return Layout(() if x.is_nested else tuple(x.shape), memory, x.is_floating_point(), x.requires_grad)

    return [layout(x) if isinstance(x, Tensor) else None for x in operands]


class Note(NamedTuple):
    name: str  # of the function, or in a compiled graph of the region, with its line
    operands: Sequence[Layout | None]
    calls: tuple[Call, Call] | None  # see `Stage.calls`. None for PyTorch's own work
    reason: str | None  # why it is PyTorch's, or a call of its own
    in_a_graph: bool


class Place(NamedTuple):
    """Where PyTorch's operations come from."""

    name: str  # with its line
    reason: str  # why they are not ours


class DryRun:
    def __init__(self, faking: AbstractContextManager[Any] | None = None) -> None:
        self.faking = faking or nullcontext()  # a function mode that replaces real tensors
        self.notes: list[Note] = []  # of the forward
        self.launches: list[tuple[Call, Sequence[Layout | None]]] = []  # derivatives too, each with its operands
        self.graphs = 0  # compiled ones that have run
        self.breaks: Counter[str] = Counter()  # the causes that ended those, or kept code from becoming one
        self.place: Place | None = None  # the running node of such a graph

    def note(self, name: str, operands: Sequence[Any], calls: tuple[Call, Call] | None, reason: str | None) -> None:
        if self.place:
            reason = reason and re.sub(r" at <eval_with_key>\S*", "", reason)  # a line of generated code
            name, self.place = self.place.name, self.place._replace(reason=reason or self.place.reason)
        if (calls or reason) and not internals.is_in_a_backward():  # or a checkpoint's calls would be noted twice
            self.notes.append(Note(name, _layouts(operands, calls and calls[0]), calls, reason, bool(self.place)))

    def note_launch(self, call: Call, operands: Sequence[Any]) -> None:
        self.launches.append((call, _layouts(operands, call)))


_current: ContextVar[DryRun | None] = ContextVar("stridewise_dry_run", default=None)
current_dry_run = _current.get


@contextmanager
def dry_running(dry_run: DryRun | None) -> Iterator[None]:
    token = _current.set(dry_run)
    try:
        yield
    finally:
        _current.reset(token)


def is_traced_by_others() -> bool:
    """A dry run's fake tensors count as a tracer too, but it wants to see what a real run would do."""
    return internals.is_traced() and not current_dry_run()
