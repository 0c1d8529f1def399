import itertools
from functools import partial

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import stridewise as sw

from .helpers import (
    DEVICE,
    FLOATS,
    INF,
    NAN,
    assert_equal,
    assert_same_bits,
    check_against_float64,
    check_derivatives,
    doubles,
    positive,
    randn,
    tensor,
)

ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
FAMILY = ["rsub", "pow", "maximum", "minimum", "fmax", "fmin", "remainder", "fmod", "atan2"]
SHAPES = [
    ((13, 17), (13, 17), None),
    ((32,), (32,), None),
    *(((2, 3, 4), shape, None) for shape in [(1,), (1, 1), (4,), (2, 1, 4), (1, 1, 4)]),
    ((2, 3, 4), (2,), 0),
    ((2, 3, 4), (3,), 1),
    ((2, 3, 4), (3, 4), 1),
    ((2, 3, 4, 5), (3, 4), 1),
    ((2, 3, 4, 5), (2, 1), 0),
    ((2, 1), (1,), 1),
    ((4, 5), (2, 3, 4, 5), 2),
    ((3,), (2, 3, 4), 1),
    ((3, 20, 20), (3, 1, 1), None),
    ((2, 3, 1, 5), (2, 1, 4, 1), None),
    ((3, 4, 5, 6), (5, 6), -1),
    ((3, 4, 5, 6), (4, 5, 6), None),
    ((), (3,), None),
]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 0.1, 1e-40, -1e-40, 6e-8, 1e30, INF, -INF, NAN]


def all_pairs(values, dtype):
    return (
        tensor(list(itertools.product(values, repeat=2)), torch.float64 if dtype.is_floating_point else None)
        .to(dtype)
        .T.contiguous()
    )


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize(("x_shape", "y_shape", "axis"), SHAPES)
def test_broadcast_values_and_each_set_of_gradients(backend, name, x_shape, y_shape, axis):
    def aligned(x, y):
        rank = max(x.dim(), y.dim())
        ones = [0 if axis in (None, -1) or t.dim() == rank else rank - axis - t.dim() for t in (x, y)]
        return x.reshape(x.shape + (1,) * ones[0]), y.reshape(y.shape + (1,) * ones[1])

    for wants_x, wants_y in [(True, True), (True, False), (False, True)]:
        x, y = positive(*x_shape, grad=wants_x), positive(*y_shape, grad=wants_y)
        (got,), _ = check_against_float64(
            lambda x, y: getattr(sw, name)(x, y, axis=axis), lambda x, y: getattr(torch, name)(*aligned(x, y)), [x, y]
        )
    assert_equal(got, torch.from_numpy(ARITHMETIC[name](*(t.detach().cpu().numpy() for t in aligned(x, y)))))


@pytest.mark.parametrize("name", ARITHMETIC)
@pytest.mark.parametrize("dtype", FLOATS)
def test_arithmetic_has_numpys_bits(backend, name, dtype):
    wide = randn(2, 2000, dtype=torch.float64) * 10 ** (3 * randn(2, 2000, dtype=torch.float64))
    a, b = torch.cat([all_pairs(SPECIAL, dtype), wide.to(dtype)], 1)
    compute = torch.promote_types(dtype, torch.float32)
    with np.errstate(all="ignore"):
        wanted = ARITHMETIC[name](a.to(compute).cpu().numpy(), b.to(compute).cpu().numpy())
    assert_same_bits(getattr(sw, name)(a, b), torch.from_numpy(wanted).to(dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_division_by_and_of_a_scalar_is_true_division(backend, dtype):
    x, compute = positive(500, dtype=dtype), torch.promote_types(dtype, torch.float32)
    wide = x.to(compute).cpu().numpy()
    for scalar in (100, 0.1, np.float32(3), torch.tensor(7.0, dtype=torch.float64)):
        number = wide.dtype.type(float(scalar))
        assert_equal(sw.div(x, scalar), torch.from_numpy(wide / number).to(dtype))
        assert_equal(sw.div(scalar, x), torch.from_numpy(number / wide).to(dtype))


def test_known_answers(backend):
    assert sw.div(tensor([99.0]), 100).item() == np.float32(0.99000001)
    assert sw.div(0.001, tensor([1e-5], torch.float16)).item() == 99.875
    assert sw.div(tensor([4.6875]), tensor([0.9375])).item() == 5
    assert sw.mul(tensor([1.0], torch.float64), 0.1).item() == 0.1
    assert [sw.mul(tensor([1]), n).item() for n in (42, 1, 2**40 + 1, -(2**63))] == [42, 1, 2**40 + 1, -(2**63)]
    assert sw.mul(tensor([1.0]), 2**63).item() == 2.0**63
    assert sw.mul(tensor([1.0]), -0.0).signbit().item()
    assert_equal(
        sw.floor_divide(tensor([7, -7], torch.float16), tensor([2, 2], torch.int32)), tensor([3, -4], torch.float16)
    )
    assert sw.floor_divide(tensor([1, 0.5]), tensor([0.1, 0.1])).tolist() == [9, 4]
    assert sw.floor_divide(tensor([-7, 7]), tensor([2, -2])).tolist() == [-4, -4]
    assert sw.remainder(tensor([-7, 7]), tensor([2, -2])).tolist() == [1, -1]
    assert sw.maximum(tensor([NAN, 1]), tensor([1, NAN])).isnan().all()
    x = tensor([2.0], grad=True)
    assert_close(torch.autograd.grad(sw.atan2(tensor([1], torch.uint8), x), x)[0], tensor([-0.2]))


@pytest.mark.parametrize("name", [*FAMILY, "heaviside", "floor_divide"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_family_at_ties_zeros_infinities_and_nan(backend, name, dtype):
    a, b = all_pairs([value for value in SPECIAL if value != 1e30 and abs(value) != 1e-40], dtype)
    ours, theirs = ([a.to(d).clone().requires_grad_(), b.to(d).clone().requires_grad_()] for d in (DEVICE, "cpu"))
    got, wanted = getattr(sw, name)(*ours), getattr(torch, name)(*theirs)
    assert_close(got.cpu(), wanted, equal_nan=True, atol=0, rtol=4 * torch.finfo(dtype).eps)
    gradients = torch.autograd.grad(got.sum(), ours)
    expected = torch.autograd.grad(wanted.sum(), theirs) if name in FAMILY else [torch.zeros_like(a)] * 2
    assert_close(gradients, tuple(expected), equal_nan=True, check_device=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("values", [[1e30, -1e30, 3.0, -0.7], [1e30, -0.7, 1e-40, -3e-40]], ids=["huge", "subnormal"])
def test_remainders_of_huge_quotients_and_subnormals(dtype, values):
    a, b = all_pairs(values, dtype)
    with np.errstate(all="ignore"):
        for name in ("fmod", "remainder"):
            assert_equal(getattr(sw, name)(a, b), torch.from_numpy(getattr(np, name)(a.cpu().numpy(), b.cpu().numpy())))
    assert sw.floor_divide(tensor([-1e-40], dtype), 1).item() == -1


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.5])
def test_pow_of_a_number_takes_pytorchs_shortcuts(backend, exponent):
    x, reference = tensor(SPECIAL, torch.float64, True), torch.tensor(SPECIAL, dtype=torch.float64, requires_grad=True)
    got, wanted = sw.pow(x, exponent), reference**exponent
    assert_close(got.cpu(), wanted, equal_nan=True)
    assert_close(
        torch.autograd.grad(got.sum(), x)[0].cpu(), torch.autograd.grad(wanted.sum(), reference)[0], equal_nan=True
    )


@pytest.mark.parametrize("name", ["add", "sub", "mul", "pow", "maximum", "fmin", "remainder", "fmod", "floor_divide"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers_wrap_as_in_pytorch(name, dtype):
    a, b = all_pairs([1, -1, 2, -2, 7, -7, 63, 100, torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1], dtype)
    assert_equal(getattr(sw, name)(a, b), getattr(torch, name)(a.cpu(), b.cpu()))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int64])
def test_integer_division_by_zero_gives_zero_and_overflow_wraps(dtype):
    lowest = torch.iinfo(dtype).min
    a, b = tensor([5, -5, 0, lowest], dtype), tensor([0, 0, 0, -1], dtype)
    assert sw.floor_divide(a, b).tolist() == sw.div(a, b, rounding_mode="trunc").tolist() == [0, 0, 0, lowest]
    assert sw.remainder(a, b).tolist() == sw.fmod(a, b).tolist() == [0, 0, 0, 0]


def test_promotion_is_pytorchs_for_every_pair_of_kinds():
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, *FLOATS]
    operands = [True, 3, 2.5, *(torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in [(), (2,)])]
    with sw.backend("eager"):
        for a, b in itertools.product(operands, repeat=2):
            assert sw.mul(a, b).dtype == torch.mul(a, b).dtype, (a, b)
            assert sw.div(a, b).dtype == torch.div(a, b).dtype, (a, b)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (torch.bool, torch.bool),
        (torch.bool, torch.bfloat16),
        (torch.uint8, torch.int8),
        (torch.int16, torch.float16),
        (torch.int64, torch.float32),
        (torch.float16, torch.bfloat16),
        (torch.bfloat16, torch.float64),
    ],
)
def test_mixed_dtypes(left, right):
    a, b = tensor([[0], [1], [200]]).to(left), tensor([0, 1, -3, 100]).to(right)
    for name in ("add", "mul", "div", "maximum"):
        assert_equal(getattr(sw, name)(a, b), getattr(torch, name)(a.cpu(), b.cpu()))


def test_default_dtype_is_read_at_every_call():
    x = tensor([1, 2])
    assert sw.div(x, 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert sw.div(x, 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", ["add", "sub", "rsub"])
def test_alpha(backend, name):
    for alpha in (2, -0.3, np.float32(0.5)):
        ours, theirs = (partial(getattr(m, name), alpha=alpha) for m in (sw, torch))
        check_against_float64(ours, theirs, doubles((3, 4), (4,)))
    assert_equal(getattr(sw, name)(tensor([5]), 2, alpha=3), getattr(torch, name)(tensor([5]), 2, alpha=3))


@pytest.mark.thorough(sample=4)
@pytest.mark.parametrize("name", [*ARITHMETIC, *FAMILY])
def test_gradcheck(name):
    check_derivatives(getattr(sw, name), doubles((3, 1, 4), (2, 1)))


def test_gradcheck_with_scalars_on_either_side():
    check_derivatives(lambda x: (sw.div(2, x), sw.pow(x, 3), sw.pow(1.5, x)), doubles((5,)))


@pytest.mark.parametrize(("a_shape", "b_shape"), [((0, 3), (3,)), ((2, 0), (2, 1)), ((0,), ())])
def test_empty_tensors_launch_nothing_and_sum_to_zero(launches, a_shape, b_shape):
    a, b = randn(*a_shape, grad=True), randn(*b_shape, grad=True)
    result = sw.mul(a, b)
    result.sum().backward()
    assert result.shape == a.grad.shape == a_shape
    assert_equal(b.grad, torch.zeros_like(b))
    assert not launches


def test_keywords_have_pytorchs_names():
    x = tensor([2.0])
    assert sw.sub(other=1, input=x).item() == 1
    assert sw.pow(input=x, exponent=3).item() == 8
    assert sw.heaviside(input=x, values=x).item() == 1


def test_a_number_to_a_power_is_row_major_as_in_pytorch():
    x = randn(3, 4).T
    assert sw.pow(2, x).stride() == torch.pow(2, x).stride()
