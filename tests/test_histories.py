"""Which inputs a backward reaches: those that PyTorch's does, with zeros or without."""

import pytest
import torch
from torch.testing import assert_close

import stridewise as sw

from .helpers import check_derivatives, compiled, doubles


def in_parts(a, b):
    a[0] = b[0]
    return a[0] * 2


def twice(a, b):
    out = b.detach().clone()
    out.copy_(a)
    return out.copy_(b).sin()


UNREAD = {
    "cut off": lambda a, b: torch.cat((a, b))[2:].sin(),
    "cut off after more steps": lambda a, b: torch.stack((a * b, b)).exp()[1].softmax(-1),
    "each half": lambda a, b: [half * 2 for half in torch.cat((a, b)).chunk(2)][1],
    "behind a split": lambda a, b: torch.cat((a, b))[2:].sum(0).sin().sum(),
    "zeroed": lambda a, b: a.zero_() + b,
    "zeroed alone": lambda a, b: (a * 2).zero_(),
    "filled": lambda a, b: torch.fill(a, 2.0) * b,
    "compared in place": lambda a, b: a.gt_(1) * b,
    "copied over": lambda a, b: a.sin().copy_(b),
    "in parts": in_parts,
    "twice": twice,
    "into another argument": lambda a, b: b.add_(a.zero_()),
}


@pytest.mark.parametrize("function", UNREAD.values(), ids=UNREAD)
@pytest.mark.parametrize("wrap", [sw.fuse, compiled])
def test_a_tensor_that_is_not_read_gets_zeros(backend, fresh_dynamo, function, wrap):
    a, b = doubles((2, 3), (2, 3))

    def outcome(function):
        result = function(a * 1, b * 1)
        return result, torch.autograd.grad(result.square().sum(), (a, b), allow_unused=True)

    wanted = outcome(function)
    assert not wanted[1][0].any()
    assert_close(outcome(wrap(function)), wanted)


def test_such_a_result_is_one_launch_may_be_written_and_has_every_derivative(launches):
    fused, (a, b) = sw.fuse(UNREAD["cut off"]), doubles((2, 3), (2, 3))
    fused(a, b).mul_(2).sum().backward()
    assert_close((a.grad, b.grad), (torch.zeros_like(a), 2 * b.cos()))
    assert len(launches) == 2 and a.grad.is_contiguous()
    check_derivatives(fused, (a, b))
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        assert_close(*(torch.vmap(transform(f, (0, 1)))(a[None], b[None]) for f in (fused, UNREAD["cut off"])))


@pytest.mark.parametrize(
    "function",
    [lambda x, w: w * x.detach(), lambda x, w: w * (x > 1), lambda x, w: w * x.argmax(), lambda x, w: w + x.long()],
)
@pytest.mark.parametrize("wrap", [sw.fuse, compiled])
def test_a_backward_leaves_the_graph_of_an_input_without_gradient_alone(backend, fresh_dynamo, function, wrap):
    leaf, w = doubles((3,), (3,))
    x = leaf.exp()
    wrap(function)(x, w).sum().backward()
    assert leaf.grad is None
    x.sum().backward()
    assert_close(leaf.grad, x)
