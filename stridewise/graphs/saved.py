"""Which of a region's operands PyTorch would save for the backward. It is asked, on tensors without data."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..cache import Section
from ..fusion.observer import observer
from ..fusion.operands import autocast_dtypes
from .program import Program

_known: Section[frozenset[int]] = Section(1)


def saved_by_pytorch(program: Program, operands: Sequence[Any], options: tuple[Any, ...]) -> frozenset[int]:
    """Their places, in the caller's autocast mode."""
    described = tuple(
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else type(x)
        for x in operands
    )
    key: Any = program.key, described, options, autocast_dtypes()
    found = _known.get(key)
    return _known.put(key, _tried(program, operands, options)) if found is None else found


def _tried(program: Program, operands: Sequence[Any], options: tuple[Any, ...]) -> frozenset[int]:
    saved = set()
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.untyped_storage()), lambda _: NotImplemented)
    token = observer.set(None)
    try:
        with internals.faking(), hooks:
            fakes = {place: _fake(x) for place, x in enumerate(operands) if isinstance(x, Tensor)}
            program(*(fakes.get(place, x) for place, x in enumerate(operands)), *options)
            return frozenset(place for place, x in fakes.items() if x.untyped_storage() in saved)
    finally:
        observer.reset(token)


def _fake(x: Tensor) -> Tensor:
    return internals.fake_tensor(x, x.shape, x.stride()).requires_grad_(x.requires_grad)
