"""A saved result stands only for itself."""

import pytest
import torch
from torch.testing import assert_close

import stridewise as sw

from .helpers import compiled, randn, saved_by


def masked_and_whole(x, z, mask, w):
    h = x.relu()
    return h.masked_fill(mask, 0) @ w + h @ w


def chosen_or_shifted(x, z, mask, w):
    s = x.sigmoid()
    return torch.where(mask, s, s + z) @ w


def truncated_too(x, z, mask, w):
    h = x.relu()
    return h @ w + h.long().to(w.dtype) @ w


def beside_an_infinity(x, z, mask, w):
    return torch.where(mask, x.tanh(), z / 0).cumsum(0).nan_to_num(0, 0, 0)


def through_two_casts(x, z, mask, w):
    return x.tanh().bfloat16().to(w.dtype) @ w


@pytest.mark.parametrize(
    "function", [masked_and_whole, chosen_or_shifted, truncated_too, beside_an_infinity, through_two_casts]
)
def test_an_activations_derivative_comes_from_its_own_values(fresh_dynamo, function):
    x, z, w = randn(8, 8, grad=True), randn(8, 8), torch.eye(8).to(randn(1).device)
    arguments = x, z, z > 0, w
    assert_close(*(torch.autograd.grad(f(*arguments).sum(), x) for f in (compiled(function), function)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_activation_alone_saves_its_result(dtype):
    x, results = randn(4, 8, dtype=dtype, grad=True), []
    (saved,) = saved_by(lambda: results.append(sw.tanh(x)))
    assert saved.data_ptr() == results[0].data_ptr()


@pytest.mark.parametrize(
    "copy", [torch.clone, lambda b: b.T.clone().detach(), lambda b: b.to(b.dtype, copy=True), lambda b: b[0].clone()]
)
@pytest.mark.parametrize("is_argument", [True, False])
def test_a_clone_keeps_an_input_out_of_the_backward(backend, copy, is_argument):
    def gradient(wrap):
        torch.manual_seed(0)
        x, buffer = randn(8, 8, grad=True), randn(8, 8)
        y = wrap(lambda x, b: (x * copy(b if is_argument else buffer)).tanh())(x, buffer if is_argument else None)
        buffer.data.mul_(3)
        return torch.autograd.grad(y.sum(), x)

    assert_close(gradient(sw.fuse), gradient(lambda function: function))


@pytest.mark.parametrize(
    ("requires_grad", "grad_mode", "outputs"), [(True, True, 2), (True, False, 1), (False, True, 1)]
)
def test_a_clone_is_stored_only_for_a_backward(launches, requires_grad, grad_mode, outputs):
    x = randn(8, 8, grad=requires_grad)
    with torch.set_grad_enabled(grad_mode):
        sw.fuse(lambda x: x.clone().sin())(x)
    (launch,) = launches
    assert sum(port.is_output for port in launch.space.ports) == outputs
