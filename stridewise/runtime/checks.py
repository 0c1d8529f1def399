"""Checks of the public functions' arguments, with PyTorch's wording."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..formula.shapes import broadcasts_to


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


def check_writable(target: Tensor, is_recorded: bool) -> None:
    """Raise what autograd would raise only after the write."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    if not is_recorded:
        return
    if internals.is_protected_view(target):
        raise RuntimeError(
            "this view cannot be modified inplace, since it was created in no_grad mode, by a function "
            "that returns multiple views (such as chunk or unbind), or inside a custom Function"
        )
    base = internals.view_base(target)
    if (base.is_leaf and base.requires_grad) or (target.is_leaf and target.requires_grad):
        what = "a leaf Variable" if base is target else "a view of a leaf Variable"
        raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")
