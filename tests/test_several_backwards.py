"""A backward frees only what PyTorch's would."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw

from .helpers import check_derivatives, compiled, doubles

both_ways = pytest.mark.parametrize("wrap", [sw.fuse, compiled])
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def two_losses(a, b, w):
    return a.sin().mean(), b.exp().mean(), (a + b).mean().detach()


def two_losses_of_summed_terms(a, b, w):
    a, b = a.sin(), b.exp()
    return a.mean(), b.mean(), (a + b).mean().detach()


def with_one_temperature(a, b, w):
    return (a * w).log_softmax(-1), (b * w).tanh()


def of_one_tensor(a, b, w):
    return (w + 1, w.sin(), w.cos() * a.detach())


def one_behind_a_split(a, b, w):
    return w * w.square().sum(0).sum(), w.sin()


def long_rows(a, b, w):
    return a.logsumexp(-1), b.var(-1)


@both_ways
@pytest.mark.parametrize(
    "function",
    [two_losses, two_losses_of_summed_terms, with_one_temperature, of_one_tensor, one_behind_a_split, long_rows],
)
@pytest.mark.parametrize("order", [1, -1])
def test_a_backward_for_each_result(wrap, function, order):
    def gradients(function):
        torch.manual_seed(0)
        a, b, w = leaves = doubles((2, 300), (2, 300), (2, 300))
        found = []
        for y in function(a.exp(), b.exp(), w)[::order]:
            if y.requires_grad:
                y.sum().backward()
                found.append([None if x.grad is None else x.grad.clone() for x in leaves])
        return found

    assert_close(gradients(wrap(function)), gradients(function))


def test_a_backward_for_each_result_of_a_checkpoint():
    def function(a, b):
        return a.sin() * 2, b.cos() * (a > 1)

    a, b = doubles((4,), (4,))
    for y in checkpoint(sw.fuse(function), a.exp(), b.exp(), use_reentrant=False):
        y.sum().backward()
    assert_close((a.grad, b.grad), torch.autograd.grad(sum(function(a.exp(), b.exp())).sum(), (a, b)))


@both_ways
def test_a_backward_for_each_row(backend, wrap):
    (x,) = doubles((3, 4))
    for row in wrap(lambda x: (x + 1).unbind())(x):
        row.sum().backward()
    assert (x.grad == 1).all()


def test_one_launch_feeds_several_nodes_which_have_every_derivative(launches):
    fused, (a, b, w) = sw.fuse(with_one_temperature), doubles((2, 3), (2, 3), (3,))
    first, second = fused(a * 1, b * 1, w)
    assert len(launches) == 1 and first.grad_fn is not second.grad_fn
    second.mul_(2).sum().backward()
    assert a.grad is None
    check_derivatives(lambda a, b, w: fused(a * 1, b * 1, w), (a, b, w))


def test_results_with_an_input_in_common_have_one_backward(launches):
    a, b = (x * 1 for x in doubles((4,), (4,)))
    sum(sw.fuse(lambda a, b: (a.sin(), a * b))(a, b)).sum().backward()
    assert len(launches) == 2


def test_what_is_kept_is_checked_and_freed():
    fused, (w, c) = sw.fuse(lambda w, c: (w.sin(), w * c)), doubles((4,), (4,))
    c = c.detach()
    first, second = fused(w, c)
    first.sum().backward()
    c.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.sum().backward()

    first, second = fused(w, c := c.clone())
    memory = weakref.ref(c.untyped_storage())
    del c
    first.sum().backward()
    assert memory() is not None
    second.sum().backward()
    assert memory() is None
    with pytest.raises(RuntimeError, match="a second time"):
        first.sum().backward()


def test_a_result_that_is_kept_does_not_keep_its_node_alive():
    (w,) = doubles((2, 4))
    first, second = sw.fuse(lambda w: (w.sin(), w.softmax(-1)))(w)
    memory = weakref.ref(second.untyped_storage())
    first.sum().backward()
    gc.disable()
    try:
        del first, second
        assert memory() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("other", [torch.cos, lambda x: x.softmax(-1)])
def test_nothing_is_kept_for_a_result_that_was_dropped(other):
    (w,) = doubles((2, 4))
    first, second = sw.fuse(lambda x: (x.sin(), other(x)))(x := w * 2)
    memory = [weakref.ref(y.untyped_storage()) for y in (x, second)]
    later = second + 1
    del x, second
    first.sum().backward()
    assert any(storage() is not None for storage in memory)
    del later
    assert all(storage() is None for storage in memory)


@both_ways
def test_a_backward_calls_no_hook_of_another_result(wrap):
    (w,), seen = doubles((2, 4)), []
    first, second = wrap(lambda x: ((y := x * 2).sin(), y.softmax(-1)))(w)
    second.register_hook(seen.append)
    first.sum().backward()
    assert not seen


@pytest.mark.parametrize("other", [torch.softmax, torch.logsumexp])
def test_a_later_backward_has_a_graph_through_what_was_saved(other):
    def second_derivative(wrap):
        torch.manual_seed(0)
        (w,) = doubles((2, 300))
        first, second = wrap(lambda x: (x.sin(), other(x, -1)))(w)
        first.sum().backward()
        (slope,) = torch.autograd.grad(second.square().sum(), w, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), w)

    assert_close(second_derivative(sw.fuse), second_derivative(lambda function: function))


def test_a_write_to_a_saved_result_among_several_is_noticed():
    (w,) = doubles((2, 4))
    _, second = sw.fuse(lambda x: (x + 1, x.softmax(-1)))(w)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        second.mul_(2).sum().backward()
