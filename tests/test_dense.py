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
    compiled,
    doubles,
    positive,
    randn,
    tensor,
    value_and_gradients,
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


def plain_layer(input, weight, bias):
    return functional.linear(input, weight, bias).relu()


LAYERS = {"linear": lambda *inputs: sw.linear(*inputs, "relu"), "backend": compiled(plain_layer)}


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    ("dtype", "input", "weight", "bias", "wanted"),
    [
        (torch.bfloat16, [256, 1], [1, 1], -256, 1),
        (torch.float16, [300], [300], -60000, 30000),
        (torch.float32, [2], [3], INF, INF),
    ],
)
def test_a_product_adds_its_bias_before_it_rounds(launches, name, dtype, input, weight, bias, wanted):
    inputs = tensor([input], dtype), tensor([weight], dtype), tensor([bias], dtype, grad=True)
    y = LAYERS[name](*inputs)
    assert_equal(y, plain_layer(*inputs))
    assert y.item() == wanted or DEVICE == "cuda"  # where the rounding is up to cuBLAS
    y.backward()
    assert inputs[2].grad.item() == (y.item() > 0) and len(launches) == 2


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("wrap", [compiled, lambda function: function])
def test_a_bias_may_be_overwritten_before_the_backward(wrap):
    def gradients(layer):
        x, weight, bias = inputs = [x.clone() for x in leaves]
        y = layer(x, weight, bias)
        bias.detach().mul_(3)
        return torch.autograd.grad(y.sum(), inputs)

    leaves = doubles((3, 5), (4, 5), (4,))
    ours = wrap(lambda *inputs: sw.linear(*inputs, "gelu"))
    assert_close(gradients(ours), gradients(lambda *inputs: functional.gelu(functional.linear(*inputs))))


@pytest.mark.parametrize(
    "shapes", [[(2, 3, 5), (4, 5), (3, 4)], [(2, 3, 5), (4, 5), (2, 1, 1)], [(5,), (4, 5), ()], [(3, 5), (5,), (3,)]]
)
def test_a_bias_of_any_shape_that_broadcasts(shapes):
    def reference(input, weight, bias):
        return (input @ weight.t() + bias).tanh()

    inputs = doubles(*shapes)
    assert_close(*(value_and_gradients(f, inputs) for f in (lambda *inputs: sw.linear(*inputs, "tanh"), reference)))


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
@pytest.mark.parametrize(("input", "state"), [([256, 1], 0), ([256, 0], 1)])
def test_cells_round_their_products_as_pytorchs_do(name, input, state):
    def result(modules):
        cell = getattr(modules, name)(2, 1, device=DEVICE, dtype=torch.bfloat16)
        for parameter, value in zip(cell.parameters(), (1, 1, -256, 0), strict=True):
            torch.nn.init.constant_(parameter, value)
        h = tensor([[state]], torch.bfloat16)
        return cell(tensor([input], torch.bfloat16), (h, h) if name == "LSTMCell" else h)

    assert_close(result(sw.nn), result(torch.nn))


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
