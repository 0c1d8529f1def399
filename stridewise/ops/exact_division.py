"""Division as an opaque operator for compiled graphs: on a GPU, Inductor's own is approximate."""

from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..fusion.builtin import Builtin, as_tensors, is_being_recorded, run


def divide(a: Any, b: Any, rounding_mode: str | None) -> Tensor:
    """`torch.div`, correctly rounded wherever it runs."""
    a, b = as_tensors(a, b, to_float=rounding_mode is None)
    if not is_being_recorded((a, b)):
        if isinstance(a, Tensor) and isinstance(b, Tensor) and b.device != a.device and b.dim() == 0:
            b = b.to(a.device)  # a GPU would multiply by the reciprocal of a CPU scalar
        if torch.compiler.is_compiling() and _takes_opaque_operator(a, b):
            return torch.ops.stridewise.div.default(a, b, rounding_mode)  # type: ignore[no-any-return]
    return _plain_division(a, b, rounding_mode)


DIVIDE = Builtin("div", divide)


def _takes_opaque_operator(a: Any, b: Any) -> bool:
    """The operator has no rules for complex numbers or wrapper subclasses, and does not batch."""
    real = all(isinstance(x, Tensor) and not x.is_complex() and not internals.is_wrapper_subclass(x) for x in (a, b))
    return real and not internals.is_transformed()


class _Division(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, rounding_mode: str | None) -> Tensor:
        ctx.rounding_mode = rounding_mode
        ctx.save_for_backward(a if b.requires_grad else None, b)
        with internals.below_autograd():
            return torch.ops.stridewise.div.default(a, b, rounding_mode)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # Autograd sums each gradient to its input's shape.
        a, b = ctx.saved_tensors
        if ctx.rounding_mode is not None:
            return torch.zeros_like(g), torch.zeros_like(g), None
        return g / b, None if a is None else -g * (a / b / b), None


def _plain_division(a: Tensor, b: Tensor, rounding_mode: str | None) -> Tensor:
    return torch.div(a, b) if rounding_mode is None else torch.div(a, b, rounding_mode=rounding_mode)


def _differentiable_division(a: Tensor, b: Tensor, rounding_mode: str | None) -> Tensor:
    # Not `torch.library.custom_op`, whose tangent would silently be zero in an exported program.
    return (_plain_division if internals.is_transformed() else _Division.apply)(a, b, rounding_mode)


def _kernel_division(a: Tensor, b: Tensor, rounding_mode: str | None) -> Tensor:
    return run(DIVIDE, (a.detach(), b.detach()), (rounding_mode,))[0]


internals.never_compile_alone(_differentiable_division)
internals.never_compile_alone(_kernel_division)
torch.library.define(
    "stridewise::div", "(Tensor a, Tensor b, str? rounding_mode) -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
torch.library.impl("stridewise::div", "CompositeExplicitAutograd", _kernel_division)
torch.library.impl("stridewise::div", "Autograd", _differentiable_division)
torch.library.register_fake("stridewise::div", _plain_division)
