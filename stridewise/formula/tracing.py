"""The record of one run of a Python function on symbols, and the symbols for its number arguments."""

import linecache
import math
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from .dtypes import NUMBER, number_dtype
from .graph import Graph, Number, Value
from .numbers import Rule
from .operations import Term, constant_term

MAX_OPERATIONS = 1000
_MAX_LIFTED = 64
_LIBRARIES = ("torch", "stridewise")


def refuse(what: str) -> NoReturn:
    """Raise, naming the innermost line that is not PyTorch's or ours."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    path, line = frame.f_code.co_filename, frame.f_lineno
    source = linecache.getline(path, line).strip()
    # Not a TypeError, which Python's operators would replace with their own message.
    raise NotImplementedError(f'sw.fuse cannot fuse {what}\n  File "{path}", line {line}\n    {source}')


class Trace:
    """Arithmetic on numbers alone stays in Python: it is taped here and replayed on every call."""

    def __init__(self, tensors: int, device: torch.device, lifts_constants: bool = False) -> None:
        self.graph, self.device, self.tensors = Graph(), device, tensors
        self.lifts_constants = lifts_constants  # pass constants at launch, so that new ones do not recompile
        self.operations = 0
        self.numbers: list[Any] = []  # the arguments, then the tape's results
        self.tape: list[tuple[Callable[..., Any], tuple[int, ...]]] = []
        self.guards: dict[int, Any] = {}  # numbers that the function's control flow or C code has read
        self.passed: list[int] = []  # numbers that are operands of the formula, after the tensors
        self.writes: list[tuple[Value, Value]] = []  # each in-place operation's target and result
        self._converted: dict[tuple[Rule, torch.dtype, int], NumberSymbol] = {}

    def argument(self, number: Number) -> "NumberSymbol":
        self.numbers.append(number)
        return NumberSymbol(self, len(self.numbers) - 1)

    def compute(self, function: Callable[..., Any], *args: Any) -> "NumberSymbol":
        symbols = [self._symbol(arg) for arg in args]
        try:
            result = function(*(self.numbers[symbol.index] for symbol in symbols))
        except Exception:
            for symbol in symbols:  # the function may catch this, and go another way
                symbol.pinned()
            raise
        self.tape.append((function, tuple(symbol.index for symbol in symbols)))
        return self.argument(result)

    def _symbol(self, number: Any) -> "NumberSymbol":
        number = self._own(number)
        return number if type(number) is NumberSymbol else self.compute(lambda: number)

    def _own(self, number: Any) -> Any:
        """A symbol that outlived another trace is just its value."""
        return number.pinned() if type(number) is NumberSymbol and number.trace is not self else number

    def term(self, number: Any, rule: Rule, dtype: torch.dtype, constant: bool = False) -> Term:
        """A number or number symbol as an operand of an operation in `dtype`. `constant` ones are never lifted."""
        number = self._own(number)
        if type(number) is NumberSymbol:
            key = rule, dtype, number.index
            if key not in self._converted:  # taped, so that every call's value is checked
                self._converted[key] = self.compute(partial(rule, dtype), number)
            number = self._converted[key]
        elif constant or not self.lifts_constants or len(self.passed) >= _MAX_LIFTED:
            return constant_term(self.graph, rule(dtype, number))
        else:
            number = self._symbol(rule(dtype, number))
        if number.index not in self.passed:
            self.passed.append(number.index)
        own = number_dtype(self.numbers[number.index])
        return Term(self.graph.input(self.tensors + self.passed.index(number.index), own), own, NUMBER)

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            refuse(f"more than {MAX_OPERATIONS} operations")

    def replay(self, arguments: Sequence[Number]) -> list[Number] | None:
        """The formula's number operands for these arguments, or None if the trace does not hold for them."""
        numbers = list(arguments)
        for index in range(len(self.numbers)):
            if index >= len(arguments):
                function, places = self.tape[index - len(arguments)]
                try:
                    numbers.append(function(*[numbers[place] for place in places]))
                except Exception:
                    return None
            if type(numbers[index]) is not type(self.numbers[index]):
                return None
            if index in self.guards and repr(numbers[index]) != self.guards[index]:
                return None
        return [numbers[index] for index in self.passed]


class NumberSymbol:
    """Not a subclass of float, whose value C code would read unnoticed."""

    __slots__ = ("index", "trace")

    def __init__(self, trace: Trace, index: int) -> None:
        self.trace, self.index = trace, index

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that `isinstance(scale, float)` answers as it would untraced
        return type(self.trace.numbers[self.index])

    def pinned(self) -> Any:
        """Its value. The trace then holds for that value only."""
        value = self.trace.numbers[self.index]
        self.trace.guards[self.index] = repr(value)
        return value

    def __bool__(self) -> bool:
        return bool(self.trace.compute(bool, self).pinned())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.pinned(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Having this method lets a symbol through PyTorch's argument parser, on to a tensor symbol.
        if len(types) == 1:
            refuse(f"`{func.__name__}` of a number and no tensor argument")
        return NotImplemented


def _taped(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: NumberSymbol, *others: Any) -> Any:
        others = tuple(other.item() if isinstance(other, np.generic) else other for other in others)
        if not all(isinstance(other, (int, float)) for other in others):
            return NotImplemented
        return self.trace.compute(function, *((*others, self) if reflected else (self, *others)))

    return method


def _pinning(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: function(self.pinned(), *args, **kwargs)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(NumberSymbol, f"__{_name}__", _taped(getattr(operator, f"__{_name}__")))
    setattr(NumberSymbol, f"__r{_name}__", _taped(getattr(operator, f"__{_name}__"), reflected=True))
for _name in ("neg", "pos", "abs", "invert", "lt", "le", "gt", "ge", "eq", "ne"):
    setattr(NumberSymbol, f"__{_name}__", _taped(getattr(operator, f"__{_name}__")))
for _function in (float, int, operator.index, hash, repr, format, round, divmod, math.trunc, np.array):
    setattr(NumberSymbol, f"__{_function.__name__}__", _pinning(_function))
