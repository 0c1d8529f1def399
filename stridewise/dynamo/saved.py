"""What PyTorch would save for the backward. It is asked, on tensors without data."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node

from .. import torch_internals as internals
from ..autograd.walking import nodes_behind
from ..runtime.dry_run import dry_running
from ..runtime.operands import tensors_in
from .body import RegionBody, body_of, inputs_of
from .nodes import concrete, example

SAVING_THEIR_RESULTS = ("relu", "sigmoid", "tanh", "softmax", "log_softmax")  # in PyTorch, and in a region too


class _Saved:
    def __init__(self, tensor: Tensor) -> None:
        self.storage = tensor.untyped_storage()


def saved_by_pytorch(
    body: RegionBody, operands: Sequence[Any], options: tuple[Any, ...], results: frozenset[int]
) -> frozenset[int]:
    """The indices of those that a backward from these results would unpack, in the caller's autocast mode."""
    body = replace(body, results=tuple(body.results[nth] for nth in sorted(results)))
    alive: WeakSet[_Saved] = WeakSet()  # a step that no gradient can reach frees what it has saved

    def pack(tensor: Tensor) -> _Saved:
        alive.add(saved := _Saved(tensor))
        return saved

    with dry_running(None), internals.faking(), saved_tensors_hooks(pack, lambda _: NotImplemented):
        fakes = {index: _fake(x) for index, x in enumerate(operands) if isinstance(x, Tensor)}
        outputs = body(*(fakes.get(index, x) for index, x in enumerate(operands)), *options)
        storages = {saved.storage for saved in alive}
        del outputs
        return frozenset(index for index, x in fakes.items() if x.untyped_storage() in storages)


def _fake(x: Tensor) -> Tensor:
    return internals.fake_tensor(x, concrete(x.shape), concrete(x.stride())).requires_grad_(x.requires_grad)


def differentiates_its_result(node: Node) -> bool:
    """Whether PyTorch's second derivative of this operation passes through its saved result, as that of `exp` does."""
    inputs = inputs_of([node])
    values = [example(x) for x in (*inputs.operands, *inputs.options)]
    values = [_fake(x) if isinstance(x, Tensor) else concrete(x) for x in values]
    # A checkpoint around the call that is being compiled must not count these saved tensors.
    own_hooks = saved_tensors_hooks(Tensor.detach, lambda x: x) if internals.saved_tensor_hooks_active() else None
    with internals.faking(), torch.enable_grad(), own_hooks or contextlib.nullcontext():
        results = [y for y in tensors_in(body_of([node], inputs, [node])(*values)) if y.requires_grad]
        leaves = [x for x in tensors_in(values) if x.requires_grad]
        seeds = [torch.empty_like(y) for y in results]
        with torch.autograd.set_multithreading_enabled(False), contextlib.suppress(RuntimeError):  # it may have none
            gradients = torch.autograd.grad(results, leaves, seeds, create_graph=True, allow_unused=True)
            behind = nodes_behind([x for x in gradients if x is not None and x.requires_grad])
            return any(y.grad_fn in behind for y in results)
    return False
