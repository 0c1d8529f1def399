"""Kernels take only *checked* indices: flat copies of the user's, with every element within bounds.

A copy cannot change before the backward, and so can keep its sorted order. A bad element fails by an assertion.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..autograd.binding import Backend
from ..autograd.function import apply
from ..cache import Section
from ..formula.call import Call, Spec
from ..formula.graph import Graph
from ..kernels.edge_runner import sort_only_once
from .stages import Outputs, Stage


class IndexCheck(NamedTuple):
    size: int  # of the indexed dimension
    wraps: bool  # whether a negative index counts from the end

    @property
    def dtype(self) -> torch.dtype:
        return torch.int32 if self.size < 2**31 else torch.int64


class _Checked(NamedTuple):
    original: Tensor  # so that no other tensor gets its memory
    copy: Tensor
    refused_negatives: bool


# While it is set, equal checks of one tensor share a copy, and so a sort. Nothing may write to an index meanwhile.
shared_indices: ContextVar[dict[Any, _Checked] | None] = ContextVar("stridewise_shared_indices", default=None)
_calls: Section[Call] = Section(1)


@dataclass(frozen=True, eq=False)
class IndexStage(Stage):
    check: IndexCheck

    def apply(self, operands: Sequence[Any], backend: Backend) -> Outputs:
        (index,), (size, wraps), shared = operands, self.check, shared_indices.get()
        if shared is None or type(index) not in (Tensor, internals.FakeTensor) or internals.is_transformed():
            return self._checked(index, backend)
        stream = index.is_cuda and not internals.hides_data(index) and torch.cuda.current_stream(index.device)
        key = index.untyped_storage(), index.storage_offset(), index.shape, index.stride(), index.dtype, size, stream
        found = shared.get(key)
        if found is None or not (wraps or found.refused_negatives):
            (copy,) = self._checked(index, backend)
            found = shared[key] = _Checked(index, found.copy if found else copy, not wraps)
        return (found.copy,)

    def _checked(self, index: Tensor, backend: Backend) -> Outputs:
        key = Spec.of(index), self.check.dtype, self.check.wraps, index.device
        (copy,) = apply(_calls.find(key) or _calls.put(key, _checking(*key)), (index, self.check.size), backend)
        if not internals.hides_data(copy):
            sort_only_once(internals.below_transforms(copy))
        return (copy,)


def _checking(index: Spec, dtype: torch.dtype, wraps: bool, device: torch.device) -> Call:
    graph = Graph()
    position, size = graph.input(0, index.dtype).to(torch.int64), graph.input(1, torch.int64)
    position = (position < 0).where(position + size, position) if wraps else position
    exists = (position >= 0) & (position < size)
    formula = graph.finish([[exists.where(position, 0).apply("checked_index", exists).to(dtype)]])
    return Call(formula, index.shape, (index, Spec.of(0)), (Spec(index.shape, (1,), dtype),), device).prepared()
