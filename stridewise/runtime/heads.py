"""The stages of a product with a weight: alone, or inside the head that reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import torch_internals as internals
from ..autograd.binding import Backend
from ..autograd.derivatives import Flags
from ..autograd.heads import run_head, wanted_operands
from ..autograd.signatures import bindable_signature
from ..formula.call import Call
from ..formula.heads import Factors, Head
from .stages import KernelStage, Outputs, Stage, TorchStage


@dataclass(frozen=True, eq=False)
class ProductStage(TorchStage):
    def saved(self, may_need_gradients: Flags) -> Sequence[int]:
        return [factor for factor in (0, 1) if may_need_gradients[1 - factor]]


@dataclass(frozen=True, eq=False)
class HeadStage(Stage):
    head: Head

    def apply(self, operands: Sequence[Any], backend: Backend) -> Outputs:
        is_ordinary = bindable_signature(operands) is not None if isinstance(backend, str) else True
        if is_ordinary and not internals.is_transformed() and self._is_one_node(operands):
            return run_head(self.head, operands, backend)
        return KernelStage((), self.outputs, self.head.call).apply(self.head.with_logits(operands), backend)

    def _is_one_node(self, operands: Sequence[Any]) -> bool:
        """Whether PyTorch too would allow only one backward, since every result passes the same product."""
        head, wanted = self.head, wanted_operands(self.head, operands)
        if any(isinstance(x, Tensor) and x.device != head.call.device for x in operands):
            return False
        if head.has_one_backward or not head.call.has_unlike_branches:
            return True
        needed = {index for index, own in enumerate(head.wanted_inputs(wanted)) if own}
        histories = [history for history in head.call.formula.histories() if history & needed]
        return not histories or bool(needed.intersection(head.products, *histories))

    def saved(self, may_need_gradients: Flags) -> Sequence[int]:
        return range(len(self.operands)) if any(may_need_gradients) else ()

    @property
    def calls(self) -> tuple[Call, Call]:
        return self.head.call, self.head.call

    def inputs_of_the_call(self, operands: Sequence[Any]) -> Sequence[Any]:
        def logits(index: int, factors: Factors) -> Tensor:
            (input, weight, *_), spec = factors.of(operands), self.head.call.inputs[index]
            like = internals.fake_tensor(input, spec.shape, spec.strides)
            return like.requires_grad_(input.requires_grad or weight.requires_grad)

        return [logits(nth, x) if isinstance(x, Factors) else operands[x] for nth, x in enumerate(self.head.sources)]
