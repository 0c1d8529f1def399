"""Writes that are made while a function still runs, because Python needs their values. An error takes them back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals

EarlyWrites = dict[Any, tuple[Tensor, Tensor]]  # by each piece of memory: a tensor of it, and its first values


def note(writes: EarlyWrites, targets: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    """Before a call of these operands writes. Autograd cannot forget a write, and tracers would see the copies."""
    with internals.without_torch_functions():
        is_recorded = torch.is_grad_enabled() and internals.any_requires_grad(*operands)
        if is_recorded or internals.is_traced() or internals.is_transformed():
            return
        for x in targets:
            if type(x) in internals.ORDINARY_TYPES and x.layout == torch.strided:
                # An alias keeps this layout whatever becomes of the tensor, and has each element once.
                sizes = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
                alias = x.detach().as_strided(sizes, x.stride())
                if (key := (alias.data_ptr(), alias.shape, alias.stride(), alias.dtype)) not in writes:
                    writes[key] = alias, alias.clone()


def undo(writes: EarlyWrites) -> None:
    """Versions only go up, since a backward may have saved the values that are taken back."""
    with torch.inference_mode():  # in which any tensor may be written
        for alias, values in reversed(writes.values()):
            alias.copy_(values)
