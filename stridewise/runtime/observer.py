"""How `explain` learns what each call would do, while it runs a function on fake tensors."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..autograd.execution import Onlooker
from ..backends import requested_backend
from ..formula.call import Call


class Observation(NamedTuple):
    name: str
    operands: Sequence[Any]
    call: Call | None  # None for PyTorch's own work
    reason: str | None = None  # why it is PyTorch's, or a call of its own
    in_place: Call | None = None  # what writes the call's result into its first operand
    in_a_graph: bool = False  # of `torch.compile`: then the name is a region's or a node's, with its line
    is_running: bool = False  # it has been described, or is a derivative, and would now be launched


observer: ContextVar[Callable[[Observation], None] | None] = ContextVar("stridewise_observer", default=None)
# Its function mode. A compiled graph enters it again, since newer versions of Dynamo run graphs without modes.
observers_mode: ContextVar[AbstractContextManager[Any]] = ContextVar("stridewise_observers_mode")


def backend_or_onlooker(name: str) -> str | Onlooker:
    if (observe := observer.get()) is None:
        return requested_backend()
    return lambda call, operands: observe(Observation(name, operands, call, is_running=True))
