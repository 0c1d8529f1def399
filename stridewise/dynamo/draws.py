"""PyTorch makes a graph's draws, so that a seed gives eager's run. Only those of an explicit `fuse` are ours."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..fusion.recording import current
from ..fusion.running import run_fused
from ..tensors.torch_ops.rewrites import DRAWS


@functools.cache
def as_in_fuse(draw: Callable[..., Any], takes_seed: bool = False) -> Callable[..., Any]:
    """The draw as a fused call of its own. Its first argument may be a seed."""

    def fused(*args: Any, **kwargs: Any) -> Any:
        return run_fused(with_seed, (draw, *args), kwargs) if takes_seed else run_fused(draw, args, kwargs)

    fused.__name__ = draw.__name__
    return fused


OWN_DRAWS = frozenset(map(as_in_fuse, DRAWS))


def with_seed(function: Callable[..., Any], seed: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """In a recording, its draws come from this seed."""
    if recording := current():
        recording.draws[seed.device] = seed, 0
    return function(*args, **kwargs)
