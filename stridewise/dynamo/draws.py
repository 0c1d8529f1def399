"""PyTorch makes a graph's draws, so that a seed gives eager's run. Only those of an explicit `fuse` are ours."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..fusion.recording import current
from ..fusion.running import run_fused
from ..tensors.torch_ops.rewrites import DRAWS


def _as_in_fuse(draw: Callable[..., Any]) -> Callable[..., Any]:
    def fused(*args: Any, **kwargs: Any) -> Any:
        return run_fused(draw, args, kwargs)

    fused.__name__ = draw.__name__
    return fused


OWN_DRAWS = {draw: _as_in_fuse(draw) for draw in DRAWS}


def is_own_draw(function: Any) -> bool:
    return function in OWN_DRAWS.values()


@functools.cache
def seeded(draw: Callable[..., Any]) -> Callable[..., Any]:
    """With a seed as its first argument."""

    def fused(*args: Any, **kwargs: Any) -> Any:
        return run_fused(with_seed, (draw, *args), kwargs)

    fused.__name__ = draw.__name__
    return fused


def with_seed(function: Callable[..., Any], seed: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """In a recording, its draws come from this seed."""
    if recording := current():
        recording.draws[seed.device] = seed, 0
    return function(*args, **kwargs)
