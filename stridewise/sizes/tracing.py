"""Symbolic sizes, which write what is done with them as lines of Python.

Arithmetic becomes an assignment. A comparison becomes a check that it has the same outcome again. Any other use, such
as `range(size)`, *pins* the size: a check that it has the same value. So the lines hold for all sizes that pass the
checks, whatever the code did.
"""

import dataclasses
import math
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeVar

T = TypeVar("T")

current: ContextVar["Trace | None"] = ContextVar("stridewise_size_trace", default=None)


class Trace:
    """The body of a function of `given`. A check that fails returns its own line number."""

    def __init__(self) -> None:
        self._lines: dict[str, str] = {}  # by their expressions, so that none is repeated
        self._constants: dict[str, Any] = {}
        self._by_value: dict[int, Size] = {}

    def assign(self, expression: str) -> str:
        return self._lines.setdefault(expression, f"v{len(self._lines)} = {expression}").partition(" ")[0]

    def check(self, condition: str) -> None:
        self._lines.setdefault(f"if {condition}", f"if not ({condition}): return {len(self._lines)}")

    def constant(self, value: Any) -> str:
        if type(value) is int:
            return f"({value})"
        self._constants[name := f"c{id(value)}"] = value
        return name

    def source(self, value: Any) -> str:
        """An expression that makes the value again, with other sizes in it."""
        if type(value) is Size:
            if value.trace is not self:
                raise RuntimeError("a symbolic size was kept after its trace, inside an object of unknown kind")
            return value.name
        make, parts = _taken_apart(value)
        sources = list(map(self.source, parts))
        if not any(source.startswith("v") for source in sources):
            return self.constant(value)
        listed = f"({', '.join(sources)},)"
        return self.assign(listed if type(value) is tuple else f"{self.constant(make)}({listed})")

    def receive(self, expression: str, value: Any, other: Any) -> Any:
        """The value of an expression, with a symbolic size for each one in which it differs from another example."""
        if type(value) is type(other) is int and value != other and value > 1:
            name = self.assign(expression)
            size = self._by_value.setdefault(value, Size(self, name, value))  # equal sizes are taken to stay equal
            self.check(f"{name} == {size.name}")
            return size
        if type(value) is type(other) and dataclasses.is_dataclass(value):
            name = self.assign(expression)
            fields = (field.name for field in dataclasses.fields(value))
            received = {x: self.receive(f"{name}.{x}", getattr(value, x), getattr(other, x)) for x in fields}
            return dataclasses.replace(value, **received)  # type: ignore[type-var]
        if type(value) is type(other) and isinstance(value, tuple) and len(value) == len(other) and value != other:
            self.check(f"len({(name := self.assign(expression))}) == {len(value)}")
            items = [self.receive(f"{name}[{nth}]", x, other[nth]) for nth, x in enumerate(value)]
            return tuple.__new__(type(value), items)
        self.check(f"{expression} == {self.constant(value)}")
        return value

    def finish(self, result: Any) -> Callable[[Any], Any]:
        """A function that gives a tuple with the result, or else a line number."""
        returned = self.source((result,))
        namespace = dict(self._constants)
        exec("\n    ".join(["def replay(given):", *self._lines.values(), f"return {returned}"]), namespace)
        return namespace.pop("replay")  # type: ignore[no-any-return]


class Size:
    """An int or a float. It is no subclass of those, or C code would read its value unseen."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self.value)

    def __hash__(self) -> int:
        # Unchecked. Keys that are equal only at other sizes stay apart, which at worst repeats some work.
        return hash(self.value)

    def __repr__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        return operator.index(pinned(self))

    def __float__(self) -> float:
        return float(pinned(self))

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __neg__(self: Any) -> Any:
        return 0 - self

    def __floor__(self) -> Any:
        return _computed(math.floor, self)

    def bit_length(self) -> Any:
        return _computed(int.bit_length, self)


def pinned(value: Any) -> Any:
    """The plain number, for what is compiled in or kept in a cache."""
    if type(value) is Size:
        operator.eq(value, value.value)  # which adds the check
        return value.value
    return value


def gcd(*numbers: int) -> int:
    if current.get() is None:
        return math.gcd(*numbers)
    sizes, fixed = [x for x in numbers if type(x) is Size], math.gcd(*(x for x in numbers if type(x) is not Size))
    return _computed(math.gcd, fixed, *sizes) if sizes and fixed != 1 else fixed


def opaque(function: Callable[..., T], *args: Any) -> T:
    """Call what cannot take symbolic sizes, such as PyTorch or NumPy. A replay calls it again."""
    trace = current.get()
    if trace is None or not (source := trace.source(args)).startswith("v"):
        return function(*args)
    result = function(*_with_values(args, 1))
    try:  # what does not change with the sizes is checked instead of followed
        other = function(*_with_values(args, 2))
    except Exception:
        other = _with_other_numbers(result)
    return trace.receive(f"{trace.constant(function)}(*{source})", result, other)  # type: ignore[no-any-return]


def _with_values(value: Any, factor: int) -> Any:
    if type(value) is Size:
        return value.value * factor
    make, parts = _taken_apart(value)
    return make([_with_values(part, factor) for part in parts]) if parts else value


def _with_other_numbers(value: Any) -> Any:
    return tuple.__new__(type(value), map(_with_other_numbers, value)) if isinstance(value, tuple) else -1


def _taken_apart(value: Any) -> tuple[Callable[[Any], Any], Sequence[Any]]:
    """A function that makes the value from its parts, and those. Objects of other kinds must hold no symbolic size."""
    kind = type(value)
    if issubclass(kind, tuple) and (kind is tuple or hasattr(kind, "_fields")):
        return partial(tuple.__new__, kind), value
    if kind is list or kind is dict:
        return kind, value if kind is list else list(value.items())
    if kind is slice or kind is operator.itemgetter:
        return (lambda parts: kind(*parts)), value.__reduce__()[1]
    if kind is partial:
        return (lambda parts: partial(parts[0], *parts[1], **parts[2])), (value.func, value.args, value.keywords)
    if dataclasses.is_dataclass(kind) and hasattr(value, "__dict__"):  # with its cached properties
        return partial(_instance, kind, tuple(vars(value))), tuple(vars(value).values())
    return tuple, ()


def _instance(kind: type, names: Sequence[str], values: Sequence[Any]) -> Any:
    instance: Any = object.__new__(kind)
    vars(instance).update(zip(names, values, strict=True))
    return instance


def _open_trace() -> Trace:
    return current.get() or Trace()  # which refuses every symbolic size


def _computed(function: Callable[..., Any], *numbers: Any) -> Any:
    trace = _open_trace()
    name = trace.assign(f"{trace.constant(function)}({', '.join(map(trace.source, numbers))})")
    return Size(trace, name, function(*_with_values(numbers, 1)))


def _operator(name: str, sign: str, is_reflected: bool = False) -> Callable[[Size, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        is_trivial = type(other) is int and other in (0, 1) and type(self.value) is int
        if is_trivial and (shortcut := _SHORTCUTS.get(f"{other} {sign} x" if is_reflected else f"x {sign} {other}")):
            return self if shortcut == "x" else 0
        trace, (a, b) = _open_trace(), (other, self) if is_reflected else (self, other)
        expression, value = f"{trace.source(a)} {sign} {trace.source(b)}", function(*_with_values((a, b), 1))
        if type(value) is not bool:
            return Size(trace, trace.assign(expression), value)
        if trace.source(a) != trace.source(b):
            trace.check(expression if value else f"not {expression}")
        return value

    return method


_SHORTCUTS = dict.fromkeys(("x + 0", "0 + x", "x - 0", "x * 1", "1 * x", "x // 1"), "x")
_SHORTCUTS |= dict.fromkeys(("x * 0", "0 * x", "x % 1", "0 // x", "0 % x"), "0")
_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
for _name, _sign in (_ARITHMETIC | {"lshift": "<<", "rshift": ">>", "and": "&"}).items():
    setattr(Size, f"__{_name}__", _operator(_name, _sign))
    setattr(Size, f"__r{_name}__", _operator(_name, _sign, is_reflected=True))
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    setattr(Size, f"__{_name}__", _operator(_name, _sign))
