import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw

from .helpers import (
    DEVICE,
    FLOATS,
    INF,
    NAN,
    assert_equal,
    assert_rounded,
    check_against_float64,
    check_derivatives,
    doubles,
    positive,
    randn,
    tensor,
)


def test_paddles_dense_layer_to_five_digits(backend):
    x, weight, row = positive(32, 784), positive(100, 784) / 784, positive(784)
    hidden = sw.linear(sw.add(x, row), weight, row[:100], "sigmoid")
    exact = torch.sigmoid((x.double() + row.double()) @ weight.double().T + row[:100].double())
    assert_close(hidden.double(), exact, rtol=1e-5, atol=0)
    assert_close(sw.softmax(hidden).double(), exact.softmax(-1), rtol=1e-5, atol=0)


@pytest.mark.parametrize("activation", [None, "sigmoid", "tanh", "relu", "silu", "gelu"])
@pytest.mark.parametrize("bias", [True, False])
def test_linear(launches, activation, bias):
    def reference(*inputs):
        return getattr(functional, activation)(functional.linear(*inputs)) if activation else functional.linear(*inputs)

    inputs = [randn(*shape, dtype=torch.float64, grad=True) for shape in [(2, 3, 5), (4, 5), (4,)][: 2 + bias]]
    check_against_float64(lambda *inputs: sw.linear(*inputs, activation=activation), reference, inputs)
    assert len(launches) == (2 if activation else 0)


def test_linear_under_autocast_and_with_pytorchs_state(backend):
    ours, theirs, x = (
        sw.nn.Linear(5, 4, device=DEVICE, activation="tanh"),
        torch.nn.Linear(5, 4, device=DEVICE),
        randn(3, 5),
    )
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x).tanh())
    with torch.autocast(DEVICE, torch.bfloat16):
        y = ours(x)
    y.sum().backward()
    assert (y.dtype, ours.weight.grad.dtype, ours.bias.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    assert_close(y.float(), theirs(x).tanh(), rtol=0, atol=2**-6)
    check_derivatives(lambda *inputs: sw.linear(*inputs, "sigmoid"), doubles((3, 5), (4, 5), (4,)))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [
        ((5, 1), 1),
        ((33, 7), -1),
        ((3, 1000), 1),
        ((6, 50, 9), 1),
        ((1100, 40), 0),
        ((2, 70001), 1),
        ((), 0),
        ((0, 3), 1),
        ((3, 0), 1),
    ],
)
def test_softmax_shapes(backend, shape, dim):
    x = randn(*shape, grad=True)
    check_against_float64(lambda x: sw.softmax(x, dim), lambda x: x.softmax(dim), [x], roundings=32)


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax_dtypes_and_strides(dtype):
    for x in (randn(32, 32, dtype=dtype).T, randn(9, 80, dtype=dtype)[:, ::2], randn(9, 1, dtype=dtype).expand(9, 8)):
        y = sw.softmax(x, 1)
        assert y.is_contiguous()
        assert_rounded(y, x.double().softmax(1))
    assert_close(sw.softmax(x, 0, torch.float32), x.softmax(0, torch.float32))


@pytest.mark.parametrize("length", [5, 8192, 40000])
def test_softmax_on_infinities_and_nan(backend, length):
    x = torch.full((5, length), -INF, device=DEVICE)
    x[0, -2:] = 0
    x[2, -1], x[3, -1], x[3, 0] = INF, NAN, 0
    x[4, 0] = torch.finfo(x.dtype).min
    y = sw.softmax(x)
    assert_equal(y, x.softmax(-1))
    assert_equal(y[0, -3:], tensor([0, 0.5, 0.5]))


@pytest.mark.parametrize("mask_grad", [False, True])
def test_attention_softmax(backend, launches, mask_grad):
    x, mask = randn(2, 3, 5, 16, grad=True), randn(2, 1, 1, 16)
    mask[..., -3:] = -INF
    ours, reference = (lambda x, m: sw.softmax(x, scale=0.3, mask=m)), (lambda x, m: (x * 0.3 + m).softmax(-1))
    check_against_float64(ours, reference, [x, mask.requires_grad_(mask_grad)])
    assert backend == "eager" or len(launches) == 2


@pytest.mark.parametrize("dim", [0, 1])
def test_softmax_gradcheck(dim):
    check_derivatives(lambda x: sw.softmax(x, dim), doubles((3, 4)))
    check_derivatives(lambda x, mask: sw.softmax(x, dim, scale=2, mask=mask), doubles((3, 4), (4,)))
