"""Division as an opaque operator for compiled graphs: on a GPU, Inductor's own is approximate."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from .dispatch import run
from .elementwise import elementwise


def _torch_division(rounding_mode: str | None) -> Callable[[Any, Any], Tensor]:
    def divide(a: Any, b: Any) -> Tensor:
        if isinstance(a, Tensor) and isinstance(b, Tensor) and b.device != a.device and b.dim() == 0:
            b = b.to(a.device)  # a GPU would multiply by the reciprocal of a CPU scalar
        if torch.compiler.is_compiling() and _takes_opaque_operator(a, b):
            return _opaque_division(a, b, rounding_mode)  # type: ignore[no-any-return]
        return torch.div(a, b, rounding_mode=rounding_mode)

    return divide


def _takes_opaque_operator(a: Any, b: Any) -> bool:
    """The operator has no rules for `torch.func`, forward mode, complex numbers or wrapper subclasses."""
    real = all(isinstance(x, Tensor) and not x.is_complex() and not internals.is_wrapper_subclass(x) for x in (a, b))
    return real and not internals.is_transformed()


DIVISIONS = {
    mode: elementwise(f"{mode}_divide" if mode else "div", _torch_division(mode), numbers=False)
    for mode in (None, "trunc", "floor")
}


@torch.library.custom_op("stridewise::div", mutates_args=())
def _opaque_division(a: Tensor, b: Tensor, rounding_mode: str | None) -> Tensor:
    with torch.no_grad():
        return run(DIVISIONS[rounding_mode], (a, b))[0]


@_opaque_division.register_fake
def _fake_division(a: Tensor, b: Tensor, rounding_mode: str | None) -> Tensor:
    return torch.div(a, b, rounding_mode=rounding_mode)


def _setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, str | None], output: Tensor) -> None:
    a, b, ctx.rounding_mode = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b)


def _backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    # Autograd sums each gradient to its input's shape.
    a, b = ctx.saved_tensors
    if ctx.rounding_mode is not None:
        return torch.zeros_like(g), torch.zeros_like(g), None
    return g / b, None if a is None else -g * (a / b / b), None


_opaque_division.register_autograd(_backward, setup_context=_setup_context)
