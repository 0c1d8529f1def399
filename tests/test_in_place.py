import pytest
import torch
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE, assert_equal, check_derivatives, doubles, positive, randn, tensor

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.thorough(sample=5)
@pytest.mark.parametrize("name", ["add_", "sub_", "mul_", "div_", "pow_", "remainder_", "fmod_", "atan2_"])
def test_binary_on_a_view(name):
    def on_view(function, x, y):
        base = x.clone()
        view = base[1:, ::2]
        assert function(view, y) is view
        return base

    inputs = doubles((3, 4), (2,))
    assert_close(on_view(getattr(sw, name), *inputs), on_view(getattr(torch.Tensor, name), *inputs))
    check_derivatives(lambda x, y: on_view(getattr(sw, name), x, y), inputs)


@pytest.mark.parametrize("index", [1, (slice(None), slice(4, 8))])
@pytest.mark.parametrize("name", ["tanh_", "sigmoid_"])
def test_activation_changes_only_its_view_and_reaches_the_base(name, index):
    x, seed, found = randn(3, 16, grad=True), randn(3, 16), []
    for m in (sw, torch):
        base = x.clone()
        getattr(m, name)(base[index])
        found.append((base, torch.autograd.grad(base, x, seed)))
    assert_close(*found)


def test_a_target_without_grad_and_an_operand_that_is_the_target():
    (x,) = doubles((4,))
    check_derivatives(lambda x: sw.mul_(torch.full((2, 4), 3.0, dtype=x.dtype, device=DEVICE), x), [x])
    check_derivatives(lambda x: sw.mul_(y := x.clone(), y), [x])


def test_each_write_bumps_the_version_once():
    y = randn(3, grad=True).exp()
    sw.sigmoid_(y)
    assert y._version == 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    out = torch.empty(3, device=DEVICE)
    sw.add(y.detach(), 1, out=out)
    sw.add_(out, 1)
    assert out._version == 2


def test_a_wider_operand_is_rounded_into_the_target():
    x, y = positive(9, dtype=torch.bfloat16, grad=True), positive(9, grad=True)
    ours, theirs = sw.mul_(x.clone(), y), x.clone().mul_(y)
    assert_equal(ours, theirs)
    assert_close(torch.autograd.grad(ours.sum(), (x, y)), torch.autograd.grad(theirs.sum(), (x, y)))


def test_out_may_be_strided_wider_an_input_or_empty():
    a, b = randn(4, 6), randn(6)
    wide = torch.zeros(6, 8, dtype=torch.float64, device=DEVICE)
    sw.mul(a, b, out=wide.T[::2])
    assert_equal(wide.T[::2], (a * b).double())
    assert not wide.T[1::2].any()
    assert sw.tanh(a.T, out=torch.empty(0, device=DEVICE)).stride() == (1, 6)
    with pytest.warns(UserWarning, match="resized"):
        assert_equal(sw.add(a, b, out=randn(5)), a + b)
    wanted = b - a
    assert_equal(sw.sub(b, a, out=a), wanted)


def test_overlaps_that_pytorch_lets_race_read_the_old_values():
    x = randn(50, 40)
    wanted = x - x[:, :1]
    assert_equal(sw.sub_(x, x[:, :1]), wanted)
    wanted = x[:, 1:] + x[:, :-1]
    assert_equal(sw.add_(x[:, 1:], x[:, :-1]), wanted)


def test_interleaved_views_that_share_nothing_are_not_copied(monkeypatch):
    x = tensor([[1.0, 2.0], [3.0, 4.0]])
    monkeypatch.setattr(torch.Tensor, "clone", None)
    sw.add_(x[:, 0], x[:, 1])
    assert x.tolist() == [[3, 2], [7, 4]]


def test_a_parameter_can_be_updated_without_grad():
    weight = torch.nn.Parameter(tensor([1.0]))
    with torch.no_grad():
        sw.sub_(weight, tensor([2.0]), alpha=0.25)
    assert weight.item() == 0.5 and weight.is_leaf


def test_in_place_by_another_part_of_the_same_tensor_with_gradients(backend):
    leaf = positive(2, 4, grad=True)
    rows = leaf * 1
    sw.mul_(rows[0], rows[1])
    (gradient,) = torch.autograd.grad(rows.sum(), leaf)
    assert_equal(gradient, torch.stack([leaf[1], leaf[0] + 1]).detach())
