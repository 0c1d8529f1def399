"""`fuse`, and the object that it makes of a function."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, overload

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from .modules import fused_module
from .running import run_fused

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=Module)


@overload
def fuse(function: M) -> M: ...  # type: ignore[overload-overlap]
@overload
def fuse(function: Callable[P, R]) -> Callable[P, R]: ...
def fuse(function: Any) -> Any:
    """Run a function of elementwise operations, views and reductions as one kernel forward and one backward.

    Given a module, it returns one that shares all of its state. docs/fusion.md lists what the function may contain.

    >>> @sw.fuse
    ... def swiglu(both, scale=0.5):
    ...     gate, up = both.chunk(2, -1)
    ...     return torch.nn.functional.silu(gate) * up * scale
    >>> swiglu(torch.tensor([0.0, 20.0, 3.0, 4.0]))
    tensor([ 0., 40.])
    """
    if not callable(function):
        raise TypeError(f"fuse() takes a function, not {type(function).__name__}")
    is_module = isinstance(function, Module) and not isinstance(function, torch.jit.ScriptModule)
    return fused_module(function) if is_module else Fused(function)


class Fused:
    """Like a function it binds as a method. Unlike one it pickles and copies with what it wraps."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any]) -> None:
        def method(*args: Any, **kwargs: Any) -> Any:
            return run_fused(function, args, kwargs)

        functools.update_wrapper(self, function, updated=())
        self._method = functools.update_wrapper(method, function, updated=())  # Dynamo needs a method to be a function

    def __set_name__(self, owner: type, name: str) -> None:
        if not self._is_importable():
            setattr(owner, name, self._method)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        if instance is None:
            return self._method if is_dynamo_compiling() or not self._is_importable() else self
        return functools.partial(self, instance) if is_dynamo_compiling() else types.MethodType(self._method, instance)

    def __reduce__(self) -> Any:
        return self.__qualname__ if self._is_importable() else (fuse, (self.__wrapped__,))

    def _is_importable(self) -> bool:
        found: Any = sys.modules.get(self.__module__)
        for name in vars(self).get("__qualname__", "").split("."):
            found = inspect.getattr_static(found, name, None)
        return found is self

    def __repr__(self) -> str:
        return f"fuse({self.__wrapped__!r})"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return run_fused(self.__wrapped__, args, kwargs)
