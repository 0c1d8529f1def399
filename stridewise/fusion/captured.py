"""Notice when anything that a function can read, besides its arguments, has changed."""

import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from operator import is_
from typing import Any

import numpy as np
import torch

_MAX_WATCHED = 2000
_MISSING = object()
_IMMUTABLE = (
    types.CodeType,
    type(None),
    bool,
    int,
    float,
    complex,
    str,
    bytes,
    range,
    np.generic,
    torch.dtype,
    torch.device,
)
_PURE_PACKAGES = {"torch", "stridewise", "math", "operator", "_operator", "functools", "_functools", "itertools"}
_PURE_PACKAGES |= {"numpy", "builtins", "typing", "collections", "dataclasses", "enum", "abc", "types"}
_READS_ANYTHING = {"eval", "exec", "globals", "vars", "open", "input", "next", "__import__", "__dict__", "random"}
_READS_ANYTHING |= {"item", "tolist"}
_STATEFUL_PREFIXES = ("rand", "get_", "are_", "is_")  # of torch's functions, such as `get_default_dtype`
_IMPLICIT = ("__call__", "__init__", "__getattr__", "__getitem__", "__iter__", "__float__", "__bool__", "forward")


class Captured:
    """A snapshot of the globals, closures, attributes and containers that a function's code can reach.

    What cannot be watched (a tensor's values, the clock, an iterator) makes it count as always changed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._reads: list[Callable[[], Any]] = []
        self._values: list[Any] = []
        self._contents: list[tuple[Any, list[Any]]] = []
        self._names: set[str] = set(_IMPLICIT)
        self._holders: list[tuple[Any, set[str]]] = []  # objects, with the attributes watched so far
        self._seen: dict[int, Any] = {}
        self._pending: list[Any] = [function]
        self._opaque = False
        while self._pending and not self._opaque:
            while self._pending and not self._opaque:
                self._visit(self._pending.pop())
            for holder, watched in self._holders:  # any code seen so far may read any object seen so far
                for name in self._names - watched:
                    self._watch_attribute(holder, name)
                watched |= self._names
        self._opaque |= id(torch) in self._seen and any(map(_reads_torch_state, self._names))

    def changed(self) -> bool:
        if self._opaque:
            return True
        for read, value in zip(self._reads, self._values, strict=True):
            if read() is not value:
                return True
        for container, before in self._contents:
            now = _items(container)
            if len(now) != len(before) or not all(map(is_, now, before)):
                return True
        return False

    def _watch(self, read: Callable[[], Any]) -> None:
        self._reads.append(read)
        self._values.append(read())
        self._pending.append(self._values[-1])

    def _watch_attribute(self, holder: Any, name: str) -> None:
        owners = holder.__mro__ if isinstance(holder, type) else (holder, *type(holder).__mro__)
        spaces = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        found = next((place for place, space in enumerate(spaces) if name in space), None)
        if found is None:
            if name not in _IMPLICIT and self._names & {"getattr", "hasattr", "AttributeError"}:
                self._watch(functools.partial(getattr, holder, name, _MISSING))
        elif isinstance(spaces[found][name], types.MemberDescriptorType) and not isinstance(holder, type):
            self._watch(functools.partial(getattr, holder, name, _MISSING))  # a slot
        else:
            for space in spaces[: found + 1]:
                self._watch(functools.partial(space.get, name, _MISSING))

    def _visit(self, value: Any) -> None:
        if isinstance(value, str) and "getattr" in self._names:
            self._names.add(value)
        if value is _MISSING or isinstance(value, _IMMUTABLE) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        self._opaque |= len(self._seen) + len(self._reads) > _MAX_WATCHED
        if isinstance(value, types.MethodType):
            self._pending += [value.__func__, value.__self__]
        elif isinstance(value, (staticmethod, classmethod)):
            self._pending.append(value.__func__)
        elif isinstance(value, property):
            self._pending.append(value.fget)
        elif isinstance(value, functools.partial):
            self._pending += [value.func, value.args, value.keywords]
        elif isinstance(value, (list, tuple, set, frozenset, dict)):
            self._contents.append((value, _items(value)))
            self._pending += _items(value)
            if hasattr(value, "__dict__"):
                self._holders.append((value, set()))
        elif inspect.isroutine(value) or isinstance(value, (types.ModuleType, type, np.ufunc)):
            self._visit_code(value)
        elif isinstance(value, torch.Tensor) or not _is_python_object(value):
            self._opaque |= not inspect.isdatadescriptor(value)
        else:
            self._holders.append((value, set()))
            if hasattr(value, "__dict__") and any(_is_library(kind.__module__) for kind in type(value).__mro__[:-1]):
                self._pending.append(vars(value))  # inherited code, which is not read here, may use any of it

    def _visit_code(self, value: Any) -> None:
        module = value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        if isinstance(value, types.FunctionType):
            module = value.__globals__.get("__name__", "__main__")  # `functools.wraps` copies `__module__`
        package = (module or "builtins").partition(".")[0]
        if isinstance(value, types.BuiltinMethodType) and not isinstance(value.__self__, (types.ModuleType, type)):
            self._pending.append(value.__self__)
        elif hasattr(value, "__wrapped__") and getattr(value, "__globals__", {}).get("__package__") == __package__:
            self._pending.append(value.__wrapped__)  # another fused function
        elif package in _PURE_PACKAGES:
            self._opaque |= package == "torch" and _reads_torch_state(getattr(value, "__name__", ""))
        elif package in sys.stdlib_module_names:
            self._opaque = True
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        else:
            self._holders.append((value, set()))

    def _visit_function(self, function: types.FunctionType) -> None:
        uses = {(i.opname, i.argval) for i in _instructions(function.__code__) if isinstance(i.argval, str)}
        for opname, name in uses:
            if opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                self._watch(functools.partial(function.__globals__.get, name, _MISSING))
            elif opname == "IMPORT_NAME":
                self._pending.append(sys.modules.get(name, sys))
            if not opname.endswith(("FAST", "DEREF")):
                self._names.add(name)
        self._opaque |= bool(self._names & _READS_ANYTHING)
        for cell in function.__closure__ or ():
            self._watch(functools.partial(_cell_contents, cell))
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            self._watch(functools.partial(getattr, function, attribute))
        self._holders.append((function, set(_IMPLICIT)))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _PURE_PACKAGES | sys.stdlib_module_names


def _reads_torch_state(name: str) -> bool:
    return (
        name.startswith(_STATEFUL_PREFIXES) and hasattr(torch, name) and name not in ("is_tensor", "is_floating_point")
    )


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _is_python_object(value: Any) -> bool:
    """Whether all of its state is in attributes."""
    plain_bases = (object, types.SimpleNamespace)
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and package not in ("types", "argparse"):
        return False
    return all(kind in plain_bases or "__module__" in vars(kind) for kind in type(value).__mro__)
