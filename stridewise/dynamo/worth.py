"""Whether a region would clearly cost more than PyTorch's own operations. Both ways are tried on fake tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..runtime.dry_run import DryRun, dry_running
from ..runtime.traffic import COMPUTE_BOUND, Meter, backward_from, plans_of
from .saved import faked, watching_saved

_MORE_BYTES = 1.1  # than PyTorch moves
# Than PyTorch saves. An operand that we save is often kept by its other readers anyway.
_MORE_SAVED = 2


class _Cost(NamedTuple):
    moved: int
    saved: int


def reason_against(ours: Callable[..., Any], pytorchs: Callable[..., Any], operands: Sequence[Any]) -> str | None:
    """Each function takes the operands, and returns a sequence of tensors."""
    if internals.is_transformed() or not internals.saved_tensor_hooks_allowed():
        return None
    try:
        theirs = _cost(pytorchs, operands)
    except RuntimeError:  # it has no backward, or the real call is about to raise
        return None
    own = _cost(ours, operands)
    if own.moved > _MORE_BYTES * theirs.moved:
        return "fused, it would move more bytes"
    return "fused, it would save more for the backward" if own.saved > _MORE_SAVED * theirs.saved else None


def _cost(function: Callable[..., Any], operands: Sequence[Any]) -> _Cost:
    with (
        dry_running(dry_run := DryRun()),
        internals.faking(),
        watching_saved() as saved_storages,
        Meter(COMPUTE_BOUND) as meter,
    ):
        fakes = list(map(faked, operands))
        results: Sequence[Tensor] = function(*fakes)
        # A weight stays in memory whoever saves it, and so does a single number.
        free = {x.untyped_storage() for x, real in zip(fakes, operands, strict=True) if _is_free_to_save(real)}
        saved = sum(storage.nbytes() for storage in saved_storages() - free)
        backward_from(results)
    return _Cost(meter.total + sum(plan.floor_bytes for plan in plans_of(dry_run.launches)), saved)


def _is_free_to_save(x: Any) -> bool:
    return isinstance(x, torch.nn.Parameter) or (isinstance(x, Tensor) and x.numel() == 1)
