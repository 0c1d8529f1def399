"""How `explain` learns what each call would do: the executor notes it here, while a function runs on fake tensors."""

import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from .. import torch_internals as internals
from ..formula.call import Call


class Note(NamedTuple):
    name: str  # of the function, or in a compiled graph of the region or node, with its line
    operands: Sequence[Any]
    calls: tuple[Call, Call] | None  # see `Stage.calls`. None for PyTorch's own work
    reason: str | None  # why it is PyTorch's, or a call of its own
    in_a_graph: bool


class DryRun:
    def __init__(self, faking: AbstractContextManager[Any]) -> None:
        self.faking = faking  # a function mode that replaces real tensors
        self.notes: list[Note] = []  # of the forward
        self.launches: list[tuple[Call, Sequence[Any]]] = []  # derivatives too, each with its operands
        self._region: str | None = None

    def note(self, name: str, operands: Sequence[Any], calls: tuple[Call, Call] | None, reason: str | None) -> None:
        if self._region:
            name = self._region if calls else f"a part of {self._region}"
            reason = reason and re.sub(r" at <eval_with_key>\S*", "", reason)  # a line of generated code
        if calls or reason:
            self.notes.append(Note(name, operands, calls, reason, bool(self._region)))

    def note_left(self, name: str, reason: str) -> None:
        """A node or a region of a compiled graph that PyTorch runs."""
        self.notes.append(Note(name, (), None, reason, in_a_graph=True))

    def note_launch(self, call: Call, operands: Sequence[Any]) -> None:
        self.launches.append((call, operands))

    @contextmanager
    def inside(self, region: str) -> Iterator[None]:
        self._region = region
        try:
            yield
        finally:
            self._region = None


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
