"""How `explain` learns what each call would do, while it runs a function on fake tensors."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..formula.call import Call


class Observation(NamedTuple):
    name: str
    operands: Sequence[Any]
    call: Call | None  # None for PyTorch's own work
    reason: str | None = None  # why it is PyTorch's, or a call of its own
    in_place: Call | None = None  # what writes the call's result into its first operand


observer: ContextVar[Callable[[Observation], None] | None] = ContextVar("stridewise_observer", default=None)
