"""Give one module a `forward` of its own, and keep copies of the module from calling that with the original."""

import copy
import types
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from ..torch_internals import REPLICATING_METHOD

_REPLACED = "_uncompiled_forward"  # the module's own, if it had one. As an attribute, it follows a deep copy


def plain_forward(module: nn.Module) -> Callable[..., Any]:
    """The function that it would run without ours, which takes the module first."""
    own = module.__dict__.get(_REPLACED)
    if own is None:
        return type(module).forward
    return own.__func__ if isinstance(own, types.MethodType) and own.__self__ is module else _call_replaced


def _call_replaced(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(module, _REPLACED)(*args, **kwargs)


def attach_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    """A deep copy keeps it. Shallow copies, pickles and `DataParallel`'s replicas get what the module had before."""

    def without_ours(module: nn.Module) -> Any:
        twin = object.__new__(type(module))
        state = {name: x for name, x in vars(module).items() if getattr(x, "__func__", None) not in methods.values()}
        vars(twin).update(state if "forward" in state else {_restored(name): x for name, x in state.items()})
        return twin

    def reduce(module: nn.Module, protocol: int) -> Any:
        return without_ours(module).__reduce_ex__(protocol)

    def replicate(module: nn.Module) -> Any:
        warnings.warn("sw.compile: DataParallel runs a model uncompiled. Use DistributedDataParallel", stacklevel=1)
        return getattr(without_ours(module), REPLICATING_METHOD)()

    methods: dict[str, Any] = {"forward": forward, REPLICATING_METHOD: replicate}
    methods |= {"__reduce_ex__": reduce, "__deepcopy__": _deepcopy}
    if "forward" in vars(module):
        vars(module)[_REPLACED] = module.forward
    vars(module).update({name: types.MethodType(function, module) for name, function in methods.items()})


def _restored(name: str) -> str:
    return "forward" if name == _REPLACED else name


def _deepcopy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """As Python's own, but from the whole state. That binds each method to the copy."""
    kind: Any = type(module)
    if hasattr(kind, "__deepcopy__"):
        return kind.__deepcopy__(module, memo)  # type: ignore[no-any-return]
    twin = memo[id(module)] = kind.__new__(kind)
    twin.__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return twin  # type: ignore[no-any-return]
