"""A small autograd node for a result that the caller sees, on which its hooks then sit.

- A backward from the call's other results runs none of those hooks, and what is kept for it goes when it is dropped.
- PyTorch differentiates `exp` and its kin from the saved result, so a second derivative passes that result's hooks. We
  compute it again instead, and the caller may overwrite it. This node lends the backward a handle to pass them through.
"""

import contextlib
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import saved_tensors_hooks

from .. import torch_internals as internals


class _Apart(Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, lends_a_handle: bool) -> Tensor:
        _set_up(ctx, result, alias := result.detach(), lends_a_handle)  # which shares the version counter
        return alias

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, None]:
        if torch.is_grad_enabled() and ctx.lends_a_handle and seeds[0] is not None:
            node, output = ctx.next_functions[0]
            # Where PyTorch would raise, since the result was overwritten or freed, any path is as good.
            with contextlib.suppress(RuntimeError):
                vars(node).setdefault("handles", {})[output] = ctx.saved_tensors[0]
        return seeds[0], None


class _Transformable(_Apart):
    """For `torch.func` and forward-mode AD."""

    @staticmethod
    def forward(result: Tensor) -> Tensor:  # type: ignore[override]
        return result.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        _set_up(ctx, inputs[0], output, lends_a_handle=True)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return tangents[0]

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None], *results: Tensor) -> tuple[Tensor, int | None]:
        return results[0], in_dims[0]  # the batched call has given it a node


def _set_up(ctx: Any, result: Tensor, alias: Tensor, lends_a_handle: bool) -> None:
    if result.grad_fn is not None:
        vars(result.grad_fn).setdefault("apart", {})[result.output_nr] = weakref.ref(ctx)
    ctx.set_materialize_grads(False)
    ctx.lends_a_handle = lends_a_handle
    if lends_a_handle:
        ctx.save_for_backward(alias)


_apply = internals.direct_apply(_Apart)
# A handle needs only the result's place in the graph.
_without_values = saved_tensors_hooks(
    lambda y: (y.shape, y.dtype, y.device),
    lambda like: torch.zeros((), dtype=like[1], device=like[2]).expand(like[0]),
)


def set_apart(outputs: Sequence[Tensor], apart: Collection[int], with_handles: Collection[int]) -> tuple[Tensor, ...]:
    outputs = list(outputs)
    for nth, y in enumerate(outputs):
        if nth in with_handles and (internals.is_transformed() or not internals.saved_tensor_hooks_allowed()):
            outputs[nth] = _Transformable.apply(y)
        elif nth in with_handles and y.requires_grad:
            with _without_values:
                outputs[nth] = _apply(y, True)
        elif nth in apart and y.requires_grad:
            outputs[nth] = _apply(y, False)
    return tuple(outputs)
