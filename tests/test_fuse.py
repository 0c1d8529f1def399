import math
import operator
import pickle
import re

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from bench.cases import dynamic_tanh, modulate
from stridewise.fusion.recording import MAX_OPERATIONS

from .helpers import (
    DEVICE,
    INF,
    NAN,
    assert_equal,
    check_against_float64,
    check_derivatives,
    doubles,
    positive,
    randn,
    saved_by,
    tensor,
)

UNARY = "neg abs sign reciprocal square sqrt rsqrt exp expm1 log log1p sin cos erf sigmoid tanh relu".split()  # noqa: SIM905
EXPRESSIONS = {
    "operators": lambda x, y: (-x + 2 * y - x / y) * (1 - x) + 3 / y + x**2 + 2**y + x**y + abs(x - 1) + x % y,
    "comparisons": lambda x, y: x * (x > y) + y * ((x <= 1) & ~(y == 1) | (x != y) ^ (x >= y)) + (1 < x),  # noqa: SIM300
    "functions": lambda x, y: torch.add(x, y, alpha=2) * torch.rsub(x, y) + torch.atan2(x, other=y) + torch.fmod(x, y),
    "extrema": lambda x, y: torch.maximum(x, y) + torch.min(x, y) * x.fmax(y) - torch.fmin(y, x),
    "rounding": lambda x, y: x * torch.div(3 * x, y, rounding_mode="floor") + y * x.div(y, rounding_mode="trunc"),
    "ours": lambda x, y: sw.div(sw.sigmoid(x), sw.add(y, 1, alpha=2)) + sw.pow(sw.tanh(x), 2) + sw.rsub(x, y),
    "functional": lambda x, y: (
        F.silu(x) + F.gelu(y - 1) + F.gelu(x - 1, approximate="tanh") + F.relu(x - 1) + F.tanh(y)
    ),
    "softplus": lambda x, y: F.softplus(x) + F.softplus(y, beta=3, threshold=2) + F.softplus(1000 * x),
    "clamp": lambda x, y: x.clamp(0.8, 1.2) + torch.clamp(x, min=y) + x.clamp(max=y) + x.clip(y - 0.2, 2 - y),
    "where": lambda x, y: torch.where(x > y, x, 0.5) + x.where(y > 1, y) + torch.lerp(x, y, 0.3) + x.lerp(y, y - 0.5),
    "numbers": lambda x, y: sw.maximum(x, True) + sw.fmod(2, y) * sw.atan2(x, 3) * x.new_tensor(2),
    "detach": lambda x, y: x.detach() * y + x,
    "in place": lambda x, y: F.relu((x - y).mul_(y).add_(0.1), inplace=True) + torch.ones_like(x),
    "outputs": lambda x, y: {"product": x * y, "pair": (x + y, y.exp())},
}
SCALE = 2.0


@sw.fuse
def scaled(x, factor=3, *, shift=0.0):
    return x * factor * SCALE + shift


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(backend, name):
    check_against_float64(sw.fuse(EXPRESSIONS[name]), EXPRESSIONS[name], doubles((5, 6), (6,)), roundings=64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_unary_functions_on_special_values(backend, dtype):
    def everything(*xs):
        return [getattr(torch, name)(x) for name, x in zip(UNARY, xs, strict=True)]

    values = [0.0, -0.0, 0.3, -0.7, 1, -1, 2.5, 30, -30, INF, -INF, NAN]
    xs = [tensor(values, dtype, grad=True) for _ in UNARY]
    ours, theirs = sw.fuse(everything)(*xs), everything(*xs)
    assert_close(ours, theirs, equal_nan=True)
    assert_close(*(torch.autograd.grad(sum(ys).sum(), xs) for ys in (ours, theirs)), equal_nan=True)


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize("name", ["operators", "functional", "softplus", "clamp", "where", "extrema"])
def test_gradcheck(name):
    check_derivatives(sw.fuse(EXPRESSIONS[name]), doubles((2, 3), (3,)))


@pytest.mark.thorough(sample=3)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (modulate, [(3, 100, 128), (3, 1, 128), (3, 1, 128)]),
        (dynamic_tanh, [(300, 128), (128,), (128,), (1,)]),
        (dynamic_tanh, [(301, 127), (127,), (127,), ()]),
        (dynamic_tanh, [(6, 50, 128), (6, 1, 1), (50, 1), (128,)]),
        (modulate, [(6, 48, 128), (6, 1, 128), (48, 128)]),
        (modulate, [(70, 67, 24), (70, 1, 24), (67, 24)]),
        (modulate, [(4, 5, 1), (4, 1, 6), (5, 6)]),
    ],
)
def test_all_gradients_come_from_one_pass(launches, function, shapes):
    inputs = [positive(*shape, grad=True) for shape in shapes]
    check_against_float64(sw.fuse(function), function, inputs)
    assert sum(launch.tiling.kind != "finish" for launch in launches) == 2
    assert {id(x) for x in saved_by(sw.fuse(function), *inputs)} <= {id(x) for x in inputs}


def test_outputs_have_the_plain_functions_shapes_dtypes_and_grad(backend):
    def mixed(x, n, s):
        return (
            x * s,
            x > 0.1,
            n // 2 + 1,
            n / 2,
            x.float() * n,
            (x * 9).to(torch.int32),
            s * 2,
            x.double().half(),
            x.detach() + 1,
        )

    inputs = positive(3, 4, dtype=torch.bfloat16, grad=True), tensor([1, -3, 5, 8]), positive(dtype=torch.float64)
    ours, theirs = sw.fuse(mixed)(*inputs), mixed(*inputs)
    assert_close(ours, theirs)
    assert [y.requires_grad for y in ours] == [y.requires_grad for y in theirs]


def test_a_cast_rounds_and_other_steps_do_not(backend):
    x = tensor([1.0], torch.bfloat16)
    assert sw.fuse(lambda x: (x + 2**-10) - x)(x).item() == 2**-10
    assert sw.fuse(lambda x: (x + 2**-10).bfloat16() - x)(x.float()).item() == 0
    assert sw.fuse(lambda x: x == 0.1)(tensor([0.1], torch.bfloat16)).item()


@pytest.mark.parametrize(
    "cast",
    [
        lambda y, a: y.to(torch.bfloat16).float(),
        lambda y, a: y.float(),
        lambda y, a: y.to(torch.float32, False, True),
        lambda y, a: y.to(a).double(),
        lambda y, a: y.half().float(),
        lambda y, a: y.type_as(a) - a,
        lambda y, a: y.bfloat16() - a,
        lambda y, a: y.type(a.dtype).sub_(a) + y,
    ],
)
def test_any_cast_first_rounds_a_half(backend, cast):
    def function(a, b):
        return cast(a + b, a)

    a, b = tensor([256.0], torch.bfloat16, grad=True), tensor([1.0], torch.bfloat16)
    ours, theirs = sw.fuse(function)(a, b), function(a, b)
    assert ours.item() in (0, 256)
    assert_equal(ours, theirs)
    assert_equal(*(torch.autograd.grad(y, a) for y in (ours, theirs)))


def test_kahan_summation_keeps_its_correction(backend):
    @sw.fuse
    def add(total, lost, x):
        x = x - lost
        rounded = (total + x).to(total.dtype)
        return rounded, (rounded - total) - x

    total, lost, x = (tensor([value], torch.bfloat16) for value in (1, 0, 0.001))
    steps = 1000 if backend == "eager" else 63  # the interpreter is slow; without the correction, any count gives 1
    for _ in range(steps):
        total, lost = add(total, lost, x)
    assert total.item() == {1000: 2, 63: 1.0625}[steps]


@pytest.mark.parametrize(
    "write", [operator.iadd, torch.Tensor.mul_, sw.add_, lambda y, b: y.clamp_(min=b * 2), lambda y, b: y.add_(b) * 0]
)
def test_an_in_place_operation_cannot_grow_its_target(backend, write):
    def function(a, b):
        y = a * 2
        write(y, b)
        return y

    fused = sw.fuse(function)
    for shapes in [((3, 4), (4,)), ((3, 1), ())]:
        inputs = [randn(*shape) for shape in shapes]
        assert_close(fused(*inputs), function(*inputs))
    for shapes, message in [(((3, 1), (4,)), r"\[3, 1\].*\[3, 4\]"), (((), (1,)), r"\[\].*\[1\]")]:
        with pytest.raises(RuntimeError, match=f"output with shape {message}"):
            fused(*(randn(*shape) for shape in shapes))


def test_keywords_defaults_nesting_methods_and_pickling(launches):
    class Layer:
        gain = 5

        @sw.fuse
        def forward(self, x):
            return scaled(x, shift=x) * self.gain

    x = tensor([1.0])
    assert Layer().forward(x).item() == 35 and len(launches) == 1
    assert [scaled(x).item(), scaled(x, 4).item(), scaled(shift=1, x=x).item(), scaled(x, np.float32(0.5)).item()] == [
        6,
        8,
        7,
        1,
    ]
    assert pickle.loads(pickle.dumps(scaled)) is scaled


def test_numbers_may_steer_the_function():
    def steered(x, n, mode):
        y = x / math.sqrt(n) if mode == "root" and isinstance(n, int) else x * 2**-n
        return y + 1 if n > 2 else y

    fused, x = sw.fuse(steered), tensor([6])
    for n, mode in [(4, "root"), (9, "root"), (4, "root"), (4.0, "root"), (1, None), (3, None), (-1, None)]:
        assert_close(fused(x, n, mode), steered(x, n, mode))


class Custom(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2


class Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


class Ignoring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.ones(3, device=DEVICE)


WEIGHT = torch.ones(3, device=DEVICE)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.cumsum(0), "`cumsum`"),
        (lambda x: x[[0, 1]], "advanced indexing"),
        (lambda x: x[x > 0], "advanced indexing"),
        (lambda x: setattr(x * 2, "name", "y"), "attribute"),
        (lambda x: x.view(torch.int32), "dtype"),
        (lambda x: (x * 2).__setitem__([0], 1), "assignment"),
        (lambda x: x if x > 0 else -x, "`if` on a tensor"),
        (lambda x: WEIGHT.clone().add_(x).cumsum(0), "`cumsum`"),
        (lambda x: torch.dot(WEIGHT * x, WEIGHT), "`dot`"),
        (lambda x: x * WEIGHT.cfloat(), "dtype"),
        (lambda x: torch.inference_mode()(torch.sin)(x), "`inference_mode`"),
        (lambda x: torch.vmap(torch.sin)(x[None]), "`vmap`"),
        (lambda x: torch.add(x, x, out=x * 2), "`add` with these arguments"),
        (lambda x: x @ x[None, :, None], "not a matrix"),
        (lambda x: x * x.item(), "`item`"),
        (lambda x: x * math.sqrt(x), "`__float__`"),
        (lambda x: F.gelu(x, approximate="fast"), "`gelu` with these arguments"),
        (lambda x: torch.sum(x, 0, out=x[0] * 2), "`sum` with these arguments"),
        (lambda x: x[None].norm("nuc"), "nuclear"),
        (lambda x: F.alpha_dropout(x, training=True), "`alpha_dropout`"),
        (lambda x: Custom.apply(x), "`autograd.Function` `Custom`"),
        (lambda x: x + Ignoring.apply(x), "`autograd.Function` `Ignoring`"),
        (lambda x: Identity.apply(x * 2), "custom `autograd.Function`"),
        (lambda x: x * Custom.apply(WEIGHT.clone().requires_grad_() + 1), "`autograd.Function` `Custom`"),
    ],
)
def test_what_cannot_be_fused_is_named_with_its_line(backend, function, message):
    with pytest.raises(NotImplementedError, match=re.escape(message)) as caught:
        sw.fuse(function)(randn(3))
    assert __file__ in str(caught.value) and "Move this step out" in str(caught.value)
    assert f"line {function.__code__.co_firstlineno}" in str(caught.value)


def test_shared_subexpressions_stay_shared_up_to_the_size_limit(launches):
    def doubling(x, times):
        for _ in range(times):
            x = (x + x) * 0.5
        return x

    x = randn(3, grad=True)
    sw.fuse(doubling)(x, 60).sum().backward()
    assert_equal(x.grad, torch.ones_like(x))
    assert len(launches[1].formula.steps) <= 60 * 4 + 1  # a number, its cast, a product and a sum
    with sw.backend("eager"):
        assert_equal(torch.autograd.grad(sw.fuse(doubling)(x, MAX_OPERATIONS // 2).sum(), x)[0], x.grad)
    with pytest.raises(NotImplementedError, match=f"more than {MAX_OPERATIONS} operations"):
        sw.fuse(doubling)(x, MAX_OPERATIONS)


def test_users_names_and_strings_reach_no_generated_code(launches):
    def function(tl, values, secret):
        return tl * values if secret else tl

    function.__name__ = "secret():\n"
    assert sw.fuse(function)(tensor([2.0]), 3, "secret").item() == 6
    assert "secret" not in repr(launches[0].formula)


def test_sums_that_no_tile_shares_take_a_second_pass_and_no_large_scratch(launches):
    inputs = [positive(*shape, grad=True) for shape in [(6, 48, 127), (6, 1, 127), (48, 127)]]
    check_against_float64(sw.fuse(modulate), modulate, inputs)
    assert sum(launch.tiling.kind != "finish" for launch in launches) == 3
    assert sum(launch.bytes for launch in launches[1:]) < 4.5 * inputs[0].nbytes


def test_numbers_that_escape_raise_or_outgrow_64_bits():
    kept = {}

    def function(x, n):
        try:
            scale = 1 / n
        except ZeroDivisionError:
            scale = 0.0
        return x * scale + kept.setdefault("first", n + 1) + x / 2**n

    fused, x = sw.fuse(function), tensor([2.0])
    assert [fused(x, n).item() for n in (0, 2, 0, 64)] == [3, 2.5, 3, 1 + 1 / 32]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cheap_gelu_exp_and_softplus_of_halves(dtype):
    x = torch.linspace(-9, 9, 4000, device=DEVICE).to(dtype).requires_grad_()
    for function in (F.gelu, torch.exp, F.softplus):
        check_against_float64(sw.fuse(function), function, [x])


@pytest.mark.no_kernels
@pytest.mark.parametrize("dtype", [torch.complex64, torch.float8_e4m3fn, torch.uint16], ids=str)
def test_dtypes_without_kernels_go_to_pytorch(dtype):
    fused, x = sw.fuse(lambda x: x.to(torch.complex64).view(x.shape[0], 1) * 2), torch.ones(2, device=DEVICE).to(dtype)
    with sw.backend("auto"):
        assert fused(x).tolist() == [[2], [2]]
    with pytest.raises(NotImplementedError, match=str(dtype)):
        fused(x)
