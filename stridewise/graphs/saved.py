"""Which of a region's operands PyTorch would save for the backward. It is asked, on tensors without data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..cache import Section
from ..fusion.observer import observer
from ..fusion.operands import autocast_dtypes
from .program import Program

_known: Section[frozenset[int]] = Section(1)


def saved_by_pytorch(
    program: Program, operands: Sequence[Any], options: tuple[Any, ...], results: frozenset[int]
) -> frozenset[int]:
    """The places of those that a backward from these results would unpack, in the caller's autocast mode."""
    program = replace(program, results=tuple(program.results[nth] for nth in sorted(results)))
    described = tuple(
        (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if isinstance(x, Tensor) else type(x)
        for x in operands
    )
    key: Any = program.key, described, options, autocast_dtypes()
    found = _known.get(key)
    return _known.put(key, _tried(program, operands, options)) if found is None else found


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()


def _tried(program: Program, operands: Sequence[Any], options: tuple[Any, ...]) -> frozenset[int]:
    alive: WeakSet[_Saved] = WeakSet()  # a step that no gradient can reach frees what it has saved

    def pack(tensor: Tensor) -> _Saved:
        alive.add(saved := _Saved(tensor))
        return saved

    token = observer.set(None)
    try:
        with internals.faking(), torch.autograd.graph.saved_tensors_hooks(pack, lambda _: NotImplemented):
            fakes = {place: _fake(x) for place, x in enumerate(operands) if isinstance(x, Tensor)}
            results = program(*(fakes.get(place, x) for place, x in enumerate(operands)), *options)
            storages = {saved.storage for saved in alive}
            del results
            return frozenset(place for place, x in fakes.items() if x.untyped_storage() in storages)
    finally:
        observer.reset(token)


def _fake(x: Tensor) -> Tensor:
    return internals.fake_tensor(x, x.shape, x.stride()).requires_grad_(x.requires_grad)
