import pytest
import torch
from torch.testing import assert_close

import stridewise as sw
from stridewise import cache
from stridewise.runtime.traffic import stored_bytes

from .helpers import DEVICE, assert_equal, assert_rounded, doubles, positive, randn, saved_by


def test_a_half_gradient_is_the_wide_sum_rounded_once(backend):
    bias, seed = randn(8, dtype=torch.bfloat16, grad=True), randn(4096, 8, dtype=torch.bfloat16)
    sw.add(torch.zeros_like(seed), bias).backward(seed)
    assert_equal(bias.grad, seed.double().sum(0).bfloat16())


def test_backward_repeats_bit_for_bit_and_writes_to_nothing_it_reads():
    a, b, seed = positive(300, 136, grad=True), positive(136, grad=True), randn(300, 136)
    result = sw.div(a, b)
    before = [x.detach().clone() for x in (a, b, seed, result)]
    first, second = (torch.autograd.grad(result, (a, b), seed, retain_graph=True) for _ in range(2))
    assert_equal(first, second)
    assert_equal([a, b, seed, result], before)


def test_an_expanded_gradient_is_read_without_a_copy(launches):
    a, b = randn(40, 24, grad=True), randn(24, grad=True)
    sw.mul(a, b).sum().backward()
    assert_equal(a.grad, b.detach().expand(40, 24))
    assert launches[1].bytes == 4 * (2 * 40 * 24 + 2 * 24 + 1)


def test_only_the_wanted_gradients_are_computed(launches):
    a, b = randn(8, 16, grad=True), randn(16)
    sw.mul(a, b).backward(randn(8, 16))
    assert [port.is_output for port in launches[1].space.ports] == [False, False, True]
    launches.clear()
    sw.add(a, b).backward(randn(8, 16))
    assert len(launches) == 1, "the gradient of a sum is the incoming one"


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "pow", "maximum", "remainder", "atan2"])
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_both_backends_save_the_same_and_no_more_than_eager(name, wanted):
    inputs = positive(6, 8, grad=wanted[0]), positive(8, grad=wanted[1])
    ours = saved_by(getattr(sw, name), *inputs)
    assert stored_bytes(ours) <= stored_bytes(saved_by(getattr(torch, name), *inputs))
    with sw.backend("eager"):
        assert list(map(id, saved_by(getattr(sw, name), *inputs))) == list(map(id, ours))


def test_a_gradient_has_its_dense_inputs_strides(backend):
    a, b = randn(4, 5, 6).permute(2, 0, 1).requires_grad_(), randn(5, 4).T.requires_grad_()
    gradients = torch.autograd.grad(sw.mul(a, b), (a, b), randn(6, 4, 5))
    assert [g.stride() for g in gradients] == [a.stride(), b.stride()]


def test_a_result_can_be_changed_in_place(backend):
    a, b = doubles((3, 4), (4,))
    ours, theirs = (torch.autograd.grad(m.div(a, b).sub_(1).relu_().sum(), (a, b)) for m in (sw, torch))
    assert_close(ours, theirs)


def test_fourth_derivative(backend):
    def derivative(m):
        x, w = doubles((3, 4), (4,))
        y = m.tanh(m.div(m.sigmoid(x), w)).sum()
        for _ in range(4):
            y = sum(g.sin().sum() for g in torch.autograd.grad(y, (x, w), create_graph=True))
        return y

    ours = derivative(sw)
    torch.manual_seed(0)
    assert_close(ours, derivative(torch))


def test_lazy_negations_and_zeros_are_resolved():
    negated = torch.complex(randn(6), randn(6)).conj().imag
    sw.mul(randn(12)[1::2], 2)  # the same signature, but for the negation
    assert_equal(sw.mul(negated, 2), negated * 2)
    assert_equal(sw.mul_(negated, 2), negated.clone())
    x = randn(6, grad=True)
    sw.mul(x, x).sgn().sum().backward()
    assert_equal(x.grad, torch.zeros_like(x))


def test_backward_uses_the_backend_of_its_forward(launches):
    x = randn(5, grad=True)
    y = sw.tanh(x)
    with sw.backend("eager"):
        y.sum().backward()
        z = sw.tanh(x)
    z.sum().backward()
    assert len(launches) == 2
    assert_rounded(x.grad, 2 * (1 - y.detach().double() ** 2))


def test_new_sizes_and_scalars_compile_little(variants):
    scale = randn(64, grad=True)
    for length in range(100, 201):
        y = sw.mul(torch.empty(2, length, 64, device=DEVICE, requires_grad=True), scale)
        y.backward(torch.empty_like(y))
    assert len(variants) <= 4
    variants.clear()
    for scalar in (0, 1, 2, 16, -1, 2**40):
        sw.mul(scale, scalar)
    cache.clear()
    assert len(variants) == 1


@pytest.mark.sparse
def test_a_sparse_incoming_gradient(backend):
    weight = randn(3, 2, grad=True)
    torch.nn.functional.embedding(torch.tensor([1], device=DEVICE), sw.mul(weight, 2), sparse=True).sum().backward()
    assert weight.grad.tolist() == [[0, 0], [2, 2], [0, 0]]
