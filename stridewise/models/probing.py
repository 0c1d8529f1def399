"""Trace a call without running any of it, to learn where Dynamo would first stop."""

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from .. import torch_internals as internals
from ..dynamo.allowance import with_own_code
from ..dynamo.watching import AT_THE_LAYERS

_TESTS_OF_TRACING = {"is_compiling", "is_dynamo_compiling"}
_one_probe = threading.RLock()  # in torch 2.11, calls with `fullgraph` that overlap leave it on for the whole process


@dataclass
class Probe:
    cause: str | None = None  # of the first graph break, if that comes before the layers and the end
    asks_if_traced: bool = False  # up to there, so that it may compute something else than it does uncompiled
    has_arrived: bool = False

    def arrive(self) -> None:
        own = __name__.partition(".")[0]
        others = (code for code in internals.traced_code() if f"/{own}/" not in code.co_filename)
        self.has_arrived, self.asks_if_traced = True, any(_TESTS_OF_TRACING & {*code.co_names} for code in others)


# Set while a module above the layers is being traced or run. Another compiler may trace through them instead.
outer_call: ContextVar[Probe | None] = ContextVar("stridewise_outer_call", default=None)


def stop_before_layers(context: Any) -> None:
    """For `internals.while_tracing`."""
    if (probe := outer_call.get()) is not None:
        probe.arrive()
        context.graph_break(AT_THE_LAYERS)


class _Stopped(Exception):
    pass


def probed(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Probe | None:
    """None while Dynamo is turned off."""
    probe = Probe()

    def traced_only(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise _Stopped
        function(*args, **kwargs)
        return torch.empty(0)  # or a graph without operations would not reach the backend

    def at_the_end(*_: Any) -> NoReturn:
        probe.arrive()
        raise _Stopped

    token = outer_call.set(probe)
    try:
        with _one_probe:
            torch.compile(with_own_code(traced_only), backend=at_the_end, fullgraph=True)(*args, **kwargs)
    except internals.tracing_failure() as error:
        probe.cause = None if probe.has_arrived else internals.describe_failure(error)
    except _Stopped:
        return probe if probe.has_arrived else None
    finally:
        outer_call.reset(token)
    return probe
