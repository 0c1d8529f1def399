"""Every operation's value and gradient at its kinks, zeros, infinities and NaN, beside the installed PyTorch's."""

import itertools
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.formula import conventions
from stridewise.formula.operations import OPERATIONS

from .helpers import DEVICE, INF, NAN, SIMULATED_GPU, assert_equal, run_python, tensor, with_gaps

POINTS = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -2.5, 20.0, INF, -INF, NAN]
UNARY = "neg abs sign reciprocal sqrt rsqrt exp expm1 log log1p sin cos erf sigmoid tanh relu"
UNARY += " round floor ceil trunc frac exp2 log2 log10 tan asin acos atan sinh cosh asinh acosh atanh erfc logit"
UNARY += " nan_to_num"
ACTIVATIONS = "silu gelu softplus leaky_relu elu celu hardtanh hardsigmoid hardshrink softshrink tanhshrink"
ACTIVATIONS += " mish"
BINARY = "add sub mul div pow maximum minimum fmax fmin remainder fmod atan2 clamp_min clamp_max"
BINARY += " hypot copysign xlogy logaddexp"
# By entry of the operations table: PyTorch's function, and how many tensors it takes.
FUNCTIONS = {
    **{name: (getattr(torch, name), 1) for name in UNARY.split()},
    **{name: (getattr(torch, name), 2) for name in BINARY.split()},
    **{name: (getattr(F, name), 1) for name in ACTIVATIONS.split()},
    **{f"{mode}_divide": (partial(torch.div, rounding_mode=mode), 2) for mode in ("trunc", "floor")},
    **{f"{name}_scaled": (partial(getattr(torch, name), alpha=-3), 2) for name in ("add", "sub")},
    "tanh_gelu": (partial(F.gelu, approximate="tanh"), 1),
    "reflected_div": (lambda x: 2 / x, 1),
    # At NaN, PyTorch's gradient depends on whether the element falls in a whole vector.
    "hardswish": (lambda x: F.hardswish(x.where(x == x, 1)), 1),
    "log_sigmoid": (F.logsigmoid, 1),
    "threshold": (lambda x: F.threshold(x, 0.5, 3.0), 1),
    "gpu_threshold": (lambda x: F.threshold(x, -1, 0.5), 1),
    "round_to": (lambda x: x.round(decimals=-1) + x.round(decimals=1), 1),
    "bounded_logit": (lambda x: x.logit(0.25), 1),
    "addcmul": (partial(torch.addcmul, value=-3), 3),
    "addcdiv": (partial(torch.addcdiv, value=-3), 3),
    "clamp": (torch.clamp, 3),
    "lerp": (torch.lerp, 3),
    "where": (lambda a, b: torch.where(a > b, a, b), 2),
}
WITHOUT_GRADIENT = {"and", "or", "xor", "lt", "le", "gt", "ge", "eq", "ne", "heaviside", "lshift", "rshift"}


def values_and_gradients(function, columns, copy):
    inputs = [copy(x).requires_grad_() for x in columns]
    result = function(*inputs)
    seed = torch.linspace(-2, 3, result.numel(), dtype=result.dtype, device=result.device)
    return [result, *torch.autograd.grad(result, inputs, copy(seed))]


def check(function, count, dtype, wrap=sw.fuse):
    columns = torch.tensor(list(itertools.product(POINTS, repeat=count)), dtype=dtype).T
    found = values_and_gradients(wrap(function), columns.to(DEVICE), torch.clone)
    expected = values_and_gradients(function, columns, with_gaps)
    for place, (got, wanted) in enumerate(zip(found, expected, strict=True)):
        wrong = ~torch.isclose(got.cpu(), wanted, rtol=1e-5, atol=1e-6, equal_nan=True)
        what = f"gradient {place - 1}" if place else "value"
        assert not wrong.any(), f"{what} at {columns.T[wrong].tolist()}: {got.cpu()[wrong]}, not {wanted[wrong]}"


def test_every_operation_is_here():
    assert {*FUNCTIONS, *WITHOUT_GRADIENT} == {*OPERATIONS, "where"} - {"scaled_where"}  # dropout's


@pytest.mark.parametrize("name", FUNCTIONS)
def test_on_tensors(backend, name):
    check(*FUNCTIONS[name], torch.float64)


@pytest.mark.parametrize("name", ["fmax", "fmin", "clamp", "clamp_min", "clamp_max"])
def test_conventions_that_vary_in_fp32(backend, name):
    check(*FUNCTIONS[name], torch.float32)


WITH_NUMBERS = {
    "min": lambda x, n: x.clamp(min=n),
    "max": lambda x, n: x.clamp_max(n),
    "from": lambda x, n: x.clamp(n, 1.0),
    "to": lambda x, n: x.clip(0, n),
    "power": lambda x, n: x**n,
    "base": lambda x, n: n**x,
    "weight": lambda x, n: x.lerp(2 * x + 1, n),
    "threshold": lambda x, n: F.softplus(x, threshold=n),
}


@pytest.mark.parametrize("name", WITH_NUMBERS)
def test_with_a_number(backend, name):
    fused = sw.fuse(WITH_NUMBERS[name])
    for number in (0.0, 0.5, 1.0, 2.0, -1.0):
        check(partial(WITH_NUMBERS[name], n=number), 1, torch.float64, lambda _, n=number: partial(fused, n=n))


@pytest.mark.parametrize("name", ["min", "to"])
def test_a_traced_clamp_keeps_the_convention_for_numbers(name):
    check(partial(WITH_NUMBERS[name], n=1.0), 1, torch.float32, lambda f: torch.func.functionalize(sw.fuse(f)))


def test_a_bound_of_no_dimensions_is_a_number_only_beside_one():
    x, bound = tensor([1.0, 3.0], grad=True), tensor(3.0)
    for function in (lambda x, n, b: x.clamp(n, b), lambda x, n, b: x.clamp(b - 2, b), lambda x, n, b: x.clamp(max=b)):
        assert_close(*(torch.autograd.grad(f(x, 1.0, bound).sum(), x) for f in (sw.fuse(function), function)))


@pytest.mark.parametrize("context", ["inference", "checkpoint", "transform", "meta"])
def test_conventions_read_the_same_in_any_context(context):
    wanted, found = conventions.installed(), []

    def read(x):
        conventions.installed.cache_clear()
        found.append(conventions.installed())
        return x.sin().sum()

    x = tensor([1.0], grad=True)
    if context == "checkpoint":
        checkpoint(read, x, use_reentrant=False).backward()
    elif context == "transform":
        torch.func.grad(read)(x)
    else:
        with torch.inference_mode() if context == "inference" else torch.device("meta"):
            read(x)
    assert set(found) == {wanted}


@pytest.mark.no_kernels
def test_conventions_can_be_read_after_the_main_thread_has_ended():
    code = """
import threading
from stridewise.formula import conventions
threading.Thread(target=lambda: (threading.main_thread().join(), print(conventions.installed()))).start()
"""
    assert str(conventions.installed()) in run_python("-c", code)


def test_a_halfs_bound_is_rounded_only_where_its_result_is(backend):
    x = tensor([0.0], torch.float16)
    assert sw.fuse(lambda x: x.clamp(min=1e-12).log())(x).item() == -27.625
    assert sw.fuse(lambda x: x.clamp(min=1e-12))(x).item() == 0


AT_A_NUMBER = {
    "min": lambda x, n: x.clamp(min=n),
    "max": lambda x, n: x.clamp(max=n),
    "both": lambda x, n: x.clamp(-n, n),
    "hardtanh": lambda x, n: F.hardtanh(x, -n, n),
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "threshold": lambda x, n: F.threshold(x, n, 5.0),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", AT_A_NUMBER)
def test_a_half_that_is_the_rounding_of_a_number(backend, name, dtype):
    if name == "threshold" and SIMULATED_GPU:
        pytest.skip("the simulated GPU runs PyTorch's CPU code, which does not round this number")
    for n in (0.1, 0.3, 0.7):
        columns, function = tensor([[n, -n, 1, 3]], dtype), lambda x, n=n: AT_A_NUMBER[name](x, n)
        found = values_and_gradients(sw.fuse(function), columns, torch.clone)
        assert_close(found, values_and_gradients(function, columns, with_gaps), rtol=0.01, atol=1e-3)


def test_integers_beside_a_half_are_rounded_before_a_jump(backend):
    x, n = tensor([256.0, 300], torch.bfloat16), tensor([257, 7])
    for function in (lambda x, n: (x - n).sign(), lambda x, n: x - n == 0, torch.remainder):
        assert_equal(sw.fuse(function)(x, n), function(x, n))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_forward_mode(name):
    """At the finite points where PyTorch's tangent is finite."""
    function, count = FUNCTIONS[name]
    columns = torch.tensor(list(itertools.product(POINTS[:-3], repeat=count)), dtype=torch.float64).T

    def tangent(f, place):
        with sw.backend("eager"), forward_ad.dual_level():
            inputs = [*map(with_gaps, columns)]
            inputs[place] = forward_ad.make_dual(inputs[place], torch.ones_like(inputs[place]))
            result, found = forward_ad.unpack_dual(f(*inputs))
            return torch.zeros_like(result) if found is None else found.clone()

    for place in range(count):
        wanted = tangent(function, place)
        assert_close(tangent(sw.fuse(function), place)[wanted.isfinite()], wanted[wanted.isfinite()])
