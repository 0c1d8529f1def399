"""A fused module: an instance of a subclass with a fused `forward`, which shares all of the original's attributes."""

import functools
from typing import Any

from torch.nn import Module

from .. import torch_internals as internals
from .running import run_fused


def fused_module(module: Module) -> Module:
    if "forward" in vars(module):
        raise TypeError("fuse() cannot take a module whose `forward` has been replaced: fuse that function instead")
    fused = blank(type(module))
    object.__setattr__(fused, "__dict__", vars(module))
    return fused


def blank(kind: Any) -> Module:
    """Pickles of fused modules name this function."""
    return object.__new__(kind if hasattr(kind, "_is_fused") else _subclass(kind))


@functools.cache
def _subclass(kind: type[Module]) -> type[Module]:
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        # A hook inside it may keep its tensors, or wait for their gradients.
        if internals.has_inner_hooks(self):
            return kind.forward(self, *args, **kwargs)
        return run_fused(kind.forward, (self, *args), kwargs)

    members = {
        "forward": functools.update_wrapper(forward, kind.forward, updated=()),
        "__reduce_ex__": lambda self, protocol: (blank, (kind,), self.__getstate__()),
        "_is_fused": True,
    }
    return type(f"Fused{kind.__name__}", (kind,), members)
