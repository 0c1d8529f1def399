"""Dynamo keeps its graphs on a function's code object, and limits how many each may have."""

import itertools
import types
from collections.abc import Callable
from typing import Any

_numbers = itertools.count()


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """A copy that shares no graphs. Its name differs too, since Dynamo notes by that which sizes have changed."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_numbers)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)
