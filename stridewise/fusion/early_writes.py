"""Writes that are made while a function still runs, because Python needs their values. An error takes them back."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals


class Before(NamedTuple):
    tensor: Tensor
    values: Tensor
    version: int


def remembered(tensors: Iterable[Tensor]) -> list[Before]:
    """Not where a tracer or a transform would see the copies."""
    if internals.is_traced() or internals.is_transformed():
        return []
    with internals.without_torch_functions():
        ordinary = [x for x in tensors if type(x) in internals.ORDINARY_TYPES]
        return [Before(x, x.detach().clone(), internals.version(x)) for x in ordinary]


def undo(writes: Sequence[Before]) -> None:
    for tensor, values, version in reversed(writes):
        if tensor.is_leaf:  # autograd cannot forget a write that it has recorded
            with torch.inference_mode():  # in which any tensor may be written
                tensor.copy_(values)
            internals.set_version(tensor, version)
