"""A half has one value, and a jump sees the halves that PyTorch has."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE, assert_equal, assert_rounded, compiled, positive, randn, tensor

both_ways = pytest.mark.parametrize("wrap", [sw.fuse, compiled])
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@both_ways
def test_a_guard_sees_the_value_that_it_guards(backend, wrap):
    def guarded(x, s):
        y = x * s
        return torch.where(y >= 1, (y - 1).sqrt(), 0)

    x = positive(4096, dtype=torch.bfloat16)
    assert_equal(*(f(x, 1 / x) for f in (wrap(guarded), guarded)))


@both_ways
def test_a_whole_part_and_a_fraction_add_up_to_the_result(wrap):
    parts = wrap(lambda x: (y := x.cos(), y.floor(), y.frac()))(tensor([0.01], torch.float16))
    assert [part.item() for part in parts] == [1, 1, 0]


@both_ways
def test_compensated_sums_keep_what_was_lost(wrap):
    def add(p, c, u):
        y = u + c
        s = p + y
        c.copy_(y - (s - p))
        p.copy_(s)

    step, (p, c, u) = wrap(add), (tensor([x], torch.bfloat16) for x in (1.0, 0.0, 2.0**-13))
    for _ in range(256):
        step(p, c, u)
    assert p.item() == 1.03125


JUMPS = {
    "comparison": lambda y: y > 1,
    "comparison in fp32": lambda y: y.float() * 3 > 3,
    "comparison in place": lambda y: y.ge_(1),
    "integer cast": lambda y: (y * 100).long(),
    "argmax": lambda y: y.argmax(-1),
    "max": lambda y: y.max(-1).indices,
    "any": lambda y: (y - 1).view(-1, 2).any(-1),
    "floor": lambda y: (y * 64).floor(),
    "round": lambda y: (y * 64).round(),
    "remainder": lambda y: y % 0.25,
    "floor division": lambda y: y // 0.25,
    "sign": lambda y: (y - 1).sign(),
    "threshold": lambda y: functional.threshold(y, 1, -5),
    "hardshrink": lambda y: functional.hardshrink(y, 1),
    "after an activation": lambda y: (y.tanh() * 256).floor(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_every_half_before_a_jump_is_pytorchs(jump, dtype):
    def function(a, b, c):
        return jump(a * b * c - 0.5 + 0.5)

    a, b = (positive(16, 64, dtype=dtype) for _ in range(2))
    c = (1 / (a.float() * b.float())).to(dtype)
    assert_equal(sw.fuse(function)(a, b, c), function(a, b, c))


STORES = {
    "result": lambda y: y,
    "copy": lambda y: y.clone(),
    "copy of a part": lambda y: y[:2].clone(),
    "cast": lambda y: y.float().sum(),
    "choice": lambda y: torch.where(torch.ones_like(y, dtype=torch.bool), y, 0),
    "cat": lambda y: torch.cat((y, y)),
    "cat by PyTorch": lambda y: torch.cat((y[:1, :1], y.view(1, -1)), 1).sin(),
}


@pytest.mark.parametrize("store", STORES.values(), ids=STORES)
def test_a_stored_half_is_rounded_for_its_earlier_uses_too(store):
    def function(a, b):
        y = a * b
        return y - 1, store(y)

    a, b = (positive(4, 64, dtype=torch.bfloat16) for _ in range(2))
    assert_equal(sw.fuse(function)(a, b)[0], function(a, b)[0])


@both_ways
def test_the_backward_sees_the_same_halves(backend, wrap):
    def function(x, s, w):
        y = x * s
        return torch.where(y > 1, w * (y - 1), 0)

    x, w = positive(1024, dtype=torch.bfloat16), positive(1024, dtype=torch.bfloat16, grad=True)
    s = (1.004 / x.float()).bfloat16()
    assert_equal(*(torch.autograd.grad(f(x, s, w).sum(), w) for f in (wrap(function), function)))


def test_other_halves_stay_in_fp32():
    def function(a, b):
        y = a * b
        return functional.leaky_relu(y - 1), (a > 1) * y

    a, b = (positive(256, dtype=torch.bfloat16) for _ in range(2))
    for got, exact in zip(sw.fuse(function)(a, b), function(a.double(), b.double()), strict=True):
        assert_rounded(got, exact)


def test_an_fp32_activation_keeps_its_derivative_when_it_is_cast_to_a_half():
    def function(x):
        return (x.sigmoid().bfloat16() @ torch.ones(3, 1, dtype=torch.bfloat16, device=DEVICE)).sum()

    x = (randn(2, 3) * 0.1 + 7).requires_grad_()
    assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled(function), function)), rtol=1e-3, atol=0)
