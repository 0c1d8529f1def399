"""A kernel that overwrites an input must not do so before every thread has read it.

Only a GPU, or a simulator whose warps run out of step, can show such a race.
"""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE, randn


def loss_then_softmax(x, b, target):
    loss = functional.cross_entropy(x + b, target, reduction="none")
    x.copy_((x + b).softmax(-1))
    return loss


def read_then_zeroed(x, b, target):
    y = x.half() * b.half()
    x.zero_()
    return y


def swapped_halves(x, b, target):
    x.copy_(torch.cat(x.chunk(2, -1)[::-1], -1))


def picked_then_filled(x, b, target):
    loss = functional.nll_loss(x, target, reduction="none")
    x.fill_(3)
    return loss


CASES = [
    (loss_then_softmax, (4, 65536), torch.bfloat16),
    (loss_then_softmax, (4, 1000), torch.bfloat16),
    (read_then_zeroed, (16, 4096), torch.float32),
    (read_then_zeroed, (16, 4096), torch.float64),
    (swapped_halves, (64, 1300), torch.bfloat16),
    (picked_then_filled, (4, 65536), torch.float32),
]


@pytest.mark.parametrize(("function", "shape", "dtype"), CASES)
def test_no_thread_overwrites_what_another_has_yet_to_read(monkeypatch, function, shape, dtype):
    x, b = randn(*shape, dtype=dtype), randn(*shape)
    target = torch.randint(shape[1], shape[:1], device=DEVICE)
    plain = x.clone()
    wanted = function(plain, b, target)
    for skew in ("0", "1"):
        monkeypatch.setenv("PTXSIM_SKEW", skew)
        ours = x.clone()
        assert_close(sw.fuse(function)(ours, b, target), wanted)
        assert_close(ours, plain)
