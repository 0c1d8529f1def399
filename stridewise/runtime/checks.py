"""Checks of the public functions' arguments, with PyTorch's wording."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..formula.shapes import broadcasts_to

# What an operation raises for arguments that it does not take.
ARGUMENT_ERRORS = (TypeError, ValueError, IndexError, OverflowError, RuntimeError)


def check_tensors(name: str, **tensors: Any) -> None:
    for parameter, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name}(): argument '{parameter}' must be Tensor, not {type(tensor).__name__}")


def check_layer(name: str, input: Any, weight: Any, bias: Any = None) -> None:
    """An input and its optional parameters. The usual case is quick, since this runs on every call."""
    for parameter, x in (("input", input), ("weight", weight), ("bias", bias)):
        if not (isinstance(x, Tensor) or (x is None and parameter != "input")):
            check_tensors(name, **{parameter: x})


def number(value: Any) -> Any:
    """PyTorch takes a tensor of one element for a number."""
    return value.item() if isinstance(value, Tensor) else value


def integer(value: Any, what: str) -> int:
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    return operator.index(value)


def dim_from_end(dim: Any, rank: int) -> int:
    dim = integer(dim, "dim")
    if not -rank <= dim < rank:
        raise IndexError(f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], but got {dim})")
    return dim - rank if dim >= 0 else dim  # type: ignore[no-any-return]


def check_broadcasts_to(what: str, shape: Sequence[int], whole: Sequence[int]) -> None:
    if not broadcasts_to(shape, whole):
        raise RuntimeError(f"the {what} of shape {tuple(shape)} does not broadcast to {tuple(whole)}")
