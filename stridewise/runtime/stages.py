"""The stages of a schedule. `Stage` is all that the executor, the lowering and `explain` know of one."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from .. import torch_internals as internals
from ..autograd.binding import Backend, runner_for
from ..autograd.derivatives import Flags, saving
from ..autograd.function import apply, run_differentiably
from ..autograd.saving import saving_a_copy
from ..formula.call import Call
from .shards import run_on_shards

Outputs = Sequence[Tensor]
Bound = Callable[[tuple[Any, ...]], Outputs]  # a function of operands, or of a schedule's inputs


@dataclass(frozen=True, eq=False)
class Stage(abc.ABC):
    operands: tuple[int, ...]  # pool indices
    outputs: range  # likewise. It may return more, which only its own backward reads
    reason: str | None = field(default=None, kw_only=True)  # why it is not part of another, for `explain`
    takes_shards: bool = field(default=True, kw_only=True)

    @abc.abstractmethod
    def apply(self, operands: Sequence[Any], backend: Backend) -> Outputs:
        """Run on any tensors, on either backend, and under any transform.

        So this also gives its eager form, its derivatives and its batched form.
        """

    def bind(self, operands: Sequence[Any], backend: str) -> Bound:
        """The quickest way to run on ordinary tensors with the signature of these, while nothing transforms them."""
        return partial(self.apply, backend=backend)

    def on_shards(self, operands: Sequence[Any], backend: str) -> Outputs:
        """Run on DTensors without communication, or raise `NotLocal`."""
        return self.apply(operands, backend)

    def saved(self, may_need_gradients: Flags) -> Sequence[int]:
        """The operands that its backward would read, where PyTorch's might not."""
        return ()

    def saving_a_copy(self, operand: int) -> "Stage | None":
        """One that saves a copy of its own instead, if it can make that in passing."""
        return None

    @property
    def calls(self) -> tuple[Call, Call] | None:
        """The call that autograd records and the one that is launched, whose bytes `explain` counts."""
        return None

    def inputs_of_the_call(self, operands: Sequence[Any]) -> Sequence[Any]:
        """In a dry run."""
        return operands


@dataclass(frozen=True, eq=False)
class TorchStage(Stage):
    """An operation that is left to PyTorch, such as a view."""

    function: Callable[..., Tensor]

    def apply(self, operands: Sequence[Any], backend: Backend) -> Outputs:
        return (self.function(*operands),)


@dataclass(frozen=True, eq=False)
class KernelStage(Stage):
    call: Call

    def apply(self, operands: Sequence[Any], backend: Backend) -> Outputs:
        """A subclass that overrides nothing runs the kernels too, and results keep the most derived one."""
        kinds = [type(x) for x in operands if isinstance(x, Tensor) and type(x) not in internals.ORDINARY_TYPES]
        if not kinds or not isinstance(backend, str):
            return apply(self.call, operands, backend)
        with internals.without_subclass_functions():
            bare = [x.as_subclass(Tensor) if isinstance(x, Tensor) else x for x in operands]
        kind = max(filter(internals.propagates, kinds), key=lambda kind: len(kind.__mro__), default=Tensor)
        return [y if kind is Tensor else y.as_subclass(kind) for y in apply(self.call, bare, backend)]

    def bind(self, operands: Sequence[Any], backend: str) -> Bound:
        return partial(run_differentiably, runner_for(self.call, operands, backend))

    def on_shards(self, operands: Sequence[Any], backend: str) -> Outputs:
        return run_on_shards(backend, self.call, operands)

    def saved(self, may_need_gradients: Flags) -> Sequence[int]:
        call = self.call
        wanted = tuple(
            may and spec.dtype.is_floating_point and index not in call.detached
            for index, (spec, may) in enumerate(zip(call.inputs, may_need_gradients, strict=True))
        )
        return [index for index in saving(call, wanted).saved if index < len(call.inputs)] if any(wanted) else []

    def saving_a_copy(self, operand: int) -> Stage | None:
        call = saving_a_copy(self.call, operand)
        return dataclasses.replace(self, call=call.prepared()) if call else None

    @property
    def calls(self) -> tuple[Call, Call]:
        return self.call, self.call.stored
