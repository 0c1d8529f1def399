"""Compile a function inside its decorators, one of which may be a checkpoint."""

import functools
import types
from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]


def inside_decorators(function: Function, replace: Callable[[Function], Function]) -> Function:
    """A copy of the decorated function, whose innermost one is replaced. The original stays as it is."""
    inner = getattr(function, "__wrapped__", None)
    cells = getattr(function, "__closure__", None) or ()
    if not isinstance(function, types.FunctionType) or inner is None or not any(_holds(x, inner) for x in cells):
        return replace(function)
    cell = types.CellType(inside_decorators(inner, replace))
    closure = tuple(cell if _holds(own, inner) else own for own in cells)
    copy = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(copy, function)


def _holds(cell: types.CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # it is empty
        return False
