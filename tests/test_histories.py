"""Which inputs a backward reaches: those that PyTorch's does, with zeros or without."""

import pytest
import torch
from torch.testing import assert_close

import stridewise as sw

from .helpers import check_derivatives, compiled, doubles, other_work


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
    "an empty part": lambda a, b: torch.cat((a[:0], b)) * 2,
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


def test_the_zeros_are_ordinary_and_come_only_with_a_gradient(backend):
    fused, (a, b, c) = sw.fuse(UNREAD["cut off"]), doubles((2, 3), (2, 3), (2, 3))
    assert (torch.autograd.grad(fused(a, b).sum(), a)[0].add_(1) == 1).all()
    sw.fuse(lambda y, c: (y * 2, c * 2))(fused(a, b), c)[1].sum().backward()
    assert a.grad is None and b.grad is None
    for moving in (lambda a: fused(a, b), lambda b: fused(a, b)):
        assert torch.func.jvp(moving, (c,), (torch.zeros_like(c),))[1].count_nonzero() == 0


def test_assigning_a_number_to_a_part_adds_no_zeros():
    def function(b, c):
        product = b * c
        product[:, :2] = 0
        return product

    b, c = doubles((4, 4), (4, 4))
    work = other_work(lambda: torch.autograd.grad(sw.fuse(function)(b, c), (b, c), b))
    assert not any("add" in str(op) for op in work)


def test_a_result_that_pytorch_saves_may_be_written_if_no_backward_needs_it(fresh_dynamo):
    def function(a):
        doubled = a * 2
        shares = doubled.softmax(-1)
        shares[:1] = 0
        return doubled.sin(), shares.detach()

    (a,) = doubles((2, 3))
    assert_close(*(torch.autograd.grad(f(a)[0].sum(), a) for f in (compiled(function), function)))
