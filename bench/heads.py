"""A language model's head and loss alone, and other libraries' ways to run it."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn import functional

from stridewise.autograd import heads

_SEQUENCES = 4


class Head(nn.Module):
    def __init__(self, tokens: int, width: int, classes: int) -> None:
        super().__init__()
        self.hidden = nn.Parameter(torch.randn(tokens, width))
        self.weight = nn.Parameter(torch.randn(classes, width) / width**0.5)
        self.targets = nn.Buffer(torch.randint(classes, (tokens,)))


class CrossEntropy(Head):
    def forward(self) -> Tensor:
        return functional.cross_entropy(functional.linear(self.hidden, self.weight).float(), self.targets)


class Preferences(Head):
    def forward(self) -> Tensor:
        chances = functional.linear(self.hidden, self.weight).float().log_softmax(-1).gather(-1, self.targets[:, None])
        chosen, rejected = chances.view(_SEQUENCES, -1).mean(-1).chunk(2)
        return -functional.logsigmoid(0.1 * (chosen - rejected)).mean()


def unchunked(head: Head) -> Callable[[], Tensor]:
    """Our backend, made to keep the logits whole."""
    compiled = torch.compile(head, backend="stridewise", dynamic=False)
    return mock.patch.multiple(heads, MIN_CHUNKED_BYTES=torch.inf, FORCED_ROWS=torch.inf)(lambda: compiled())


def _ligers(head: Head) -> Callable[[], Tensor]:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return lambda: LigerFusedLinearCrossEntropyLoss()(head.weight, head.hidden, head.targets)


def _pytorchs(head: Head) -> Callable[[], Tensor]:
    """In its chunked form."""
    options = nn.LinearCrossEntropyOptions()
    return lambda: functional.linear_cross_entropy(head.hidden, head.weight, head.targets, options=options)


CROSS_ENTROPY_PEERS: dict[str, Any] = {"Liger": ("liger_kernel", _ligers)}
if hasattr(nn, "LinearCrossEntropyOptions"):
    CROSS_ENTROPY_PEERS["F.linear_cross_entropy"] = "torch", _pytorchs
