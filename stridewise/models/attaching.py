"""Give one module a `forward` of its own, and keep copies of the module from calling that with the original."""

import copy
import types
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from ..torch_internals import REPLICATING_METHOD


def attach_forward(module: nn.Module, forward: Callable[..., Any], replaced: Callable[..., Any] | None) -> None:
    """A deep copy keeps it. Shallow copies, pickles and `DataParallel`'s replicas get what the module had before."""

    def without_ours(module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        state = {name: x for name, x in state.items() if getattr(x, "__func__", None) not in methods.values()}
        return ({"forward": types.MethodType(replaced, module)} if replaced else {}) | state

    def getstate(module: nn.Module) -> Any:
        state = type(module).__getstate__(module)
        return without_ours(module, state) if isinstance(state, dict) else state

    def replicate(module: nn.Module) -> nn.Module:
        warnings.warn("sw.compile: DataParallel runs a model uncompiled. Use DistributedDataParallel", stacklevel=1)
        replica: nn.Module = getattr(type(module), REPLICATING_METHOD)(module)
        replica.__dict__ = without_ours(module, vars(replica))
        return replica

    methods: dict[str, Any] = {"forward": forward, REPLICATING_METHOD: replicate}
    methods |= {"__getstate__": getstate, "__deepcopy__": _deepcopy}
    vars(module).update({name: types.MethodType(function, module) for name, function in methods.items()})


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """As Python's own, but from the whole state. That binds each method to the copy."""
    kind: Any = type(module)
    if hasattr(kind, "__deepcopy__"):
        return kind.__deepcopy__(module, memo)  # type: ignore[no-any-return]
    twin = memo[id(module)] = kind.__new__(kind)
    twin.__setstate__(copy.deepcopy(kind.__getstate__(module), memo))
    return twin  # type: ignore[no-any-return]
