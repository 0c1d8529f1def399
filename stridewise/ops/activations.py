"""`sigmoid` and `tanh`, and the activations that other functions take by name."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..fusion.builtin import Builtin
from ..fusion.in_place import run_in_place, run_into
from ..runtime.checks import check_tensors

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
}
_SIGMOID = Builtin("sigmoid", torch.sigmoid, promoted=0)
_TANH = Builtin("tanh", torch.tanh, promoted=0)


def activate(x: Tensor, name: str) -> Tensor:
    """Integers become floats first, except for "relu"."""
    return ACTIVATIONS[name](x if name == "relu" else as_floating(x))


def as_floating(x: Tensor) -> Tensor:
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())


def activation_name(name: Any) -> str:
    if not isinstance(name, str) or (name not in ACTIVATIONS and name != "logistic"):
        raise ValueError(f"unknown activation {name!r}: choose from logistic, {', '.join(ACTIVATIONS)}")
    return "sigmoid" if name == "logistic" else name


def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-input))`. Also named `logistic`.

    >>> sw.sigmoid(torch.tensor([0.0, 2.0]))
    tensor([0.5000, 0.8808])
    """
    check_tensors("sigmoid", input=input)
    return run_into(out, _SIGMOID, (input,))


def sigmoid_(input: Tensor) -> Tensor:
    """`sigmoid` in place. Also named `logistic_`.

    >>> sw.sigmoid_(torch.zeros(2))
    tensor([0.5000, 0.5000])
    """
    return run_in_place(_SIGMOID, (input,))


def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The hyperbolic tangent.

    >>> sw.tanh(torch.tensor([0.0, 50.0]))
    tensor([0., 1.])
    """
    check_tensors("tanh", input=input)
    return run_into(out, _TANH, (input,))


def tanh_(input: Tensor) -> Tensor:
    """`tanh` in place.

    >>> sw.tanh_(torch.tensor([0.0, -50.0]))
    tensor([ 0., -1.])
    """
    return run_in_place(_TANH, (input,))
