"""`torch.compile` as a peer, at its best. The benchmark's private torch APIs are here."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from stridewise.dynamo.allowance import with_own_code

from .cases import Function


def compiled_afresh(function: Function, fullgraph: bool = True) -> Function:
    """With its own code object, so that Dynamo's recompile limit never turns this peer into eager."""

    def call(*inputs: Tensor, **named: Tensor) -> Any:
        return function(*inputs, **named)

    fresh = with_own_code(call)
    # A choice of kernel that was made on a busy GPU must not be stored.
    return torch.compile(fresh, dynamic=False, fullgraph=fullgraph, options={"autotune_local_cache": False})


def allow_repeated_backwards() -> None:
    """It costs memory, so whole steps do without."""
    from torch._functorch import config

    config.donated_buffer = False


def at_its_best() -> Any:
    """A context in which Dynamo traces `autograd.grad`, and checkpoints with side effects as transformers has."""
    return torch._dynamo.config.patch(trace_autograd_ops=True, skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def forget_tuning() -> None:
    """Inductor times its candidate kernels on their first run, which is while other workers use the GPU.

    After this it loads them from its disk cache and times them again, so call it once the GPU is free.
    """
    from torch._inductor.utils import clear_caches

    torch.compiler.reset()
    clear_caches()


@contextlib.contextmanager
def without_autotuning() -> Iterator[None]:
    """For the simulated GPU, whose times mean nothing. The choice of tiles changes no count."""
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    with (
        config.patch({"triton.autotune_pointwise": False}),
        mock.patch.object(CachingAutotuner, "bench", return_value=1),
    ):
        yield
