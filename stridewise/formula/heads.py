"""A *head* is a call that reads products with weights, its *logits*, and keeps only statistics of their rows."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_internals as internals
from .call import Call
from .windows import Move, Window


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """A recording has cast a product's operands already."""
    is_on = internals.is_any_autocast_enabled() and device.type in ("cpu", "cuda")
    return torch.autocast(device.type, enabled=False) if is_on else contextlib.nullcontext()


def product(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The call that reads it sums the bias's gradient, in passing."""
    with without_autocast(input.device):
        return functional.linear(input, weight, None if bias is None else bias.detach())


class Factors(NamedTuple):
    """The operands of a product, by their indices among a head's."""

    input: int
    weight: int
    bias: int | None = None

    def of(self, operands: Sequence[Any]) -> list[Any]:
        return [operands[index] for index in self if index is not None]


def differentiated(source: int | Factors) -> tuple[int, ...]:
    """The operands to which an input of a head's call passes its gradient."""
    return (source.input, source.weight) if isinstance(source, Factors) else (source,)


class Head(NamedTuple):
    call: Call
    sources: tuple[int | Factors, ...]  # for each input of the call: an operand of the head, or a product of some
    is_summed: bool  # one output has a gradient, and only its sum is used, so every row gets the same gradient
    has_one_backward: bool  # its caller has only one result that passes a gradient

    @property
    def products(self) -> dict[int, Factors]:
        return {index: source for index, source in enumerate(self.sources) if isinstance(source, Factors)}

    @property
    def rows(self) -> int:
        return math.prod(self.call.shape[:-1])

    def wanted_inputs(self, wanted_operands: Sequence[bool]) -> tuple[bool, ...]:
        """Whether each input of the call needs a gradient."""
        return tuple(any(wanted_operands[index] for index in differentiated(source)) for source in self.sources)

    def with_logits(self, operands: Sequence[Any]) -> list[Any]:
        """The call's inputs."""
        logits = {factors: product(*factors.of(operands)) for factors in dict.fromkeys(self.products.values())}
        return [logits[source] if isinstance(source, Factors) else operands[source] for source in self.sources]


def reads_whole_rows(call: Call, index: int) -> bool:
    """Whether each row of the call is one of this input's own, or a slice of one."""
    spec = call.inputs[index]
    for nth in spec.window_numbers:
        window, last = spec.window(nth, call.shape), len(spec.shape) - 1
        *leading, along = window.moves
        if window.sizes(call.shape) != call.shape or along.dim != last or along.stride < 1:
            return False
        if any(move.stride and move.dim == last for move in leading):
            return False
    return True


def window_of_input(logits: Window) -> Window:
    """The rows of a product's input that give this window of its result."""
    return Window((*logits.start[:-1], 0), (*logits.moves[:-1], Move(len(logits.start) - 1, 1)))


def classes_in(logits: Window, width: int) -> slice:
    """The rows of a product's weight that give it."""
    first, step = logits.start[-1], logits.moves[-1].stride
    return slice(first, first + (width - 1) * step + 1, step)
