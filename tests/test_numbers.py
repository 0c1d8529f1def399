"""Python numbers that do not fit the dtype, or 64 bits, beside what the installed PyTorch makes of them."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE, INF, assert_equal, assert_same_bits, tensor

GOLDEN = 0x9E3779B97F4A7C15
INTEGERS = [-1, -128, -129, -255, -256, 127, 128, 200, 300, 2**32 + 1, -(2**40), GOLDEN]
FLOATS = [2.5, -3e38, 1e39, -1e39, INF]
FUSED = {
    "mul": lambda x, n: x * n,
    "div": lambda x, n: x / n,
    "compare": lambda x, n: x < n,
    "min": lambda x, n: x.clamp(min=n),
    "max": lambda x, n: x.clamp(max=n),
    "both": lambda x, n: x.clamp(1, n),
    "where": lambda x, n: torch.where(x > 2, x, n),
    "where, first": lambda x, n: torch.where(x > 2, n, x),
    "full_like": lambda x, n: torch.full_like(x, n),
    "alpha": lambda x, n: torch.add(x, x, alpha=n),
    "exponent": lambda x, n: x**n,
}
FLOAT_ONLY = {
    "weight": lambda x, n: x.lerp(x, n),
    "threshold": lambda x, n: F.softplus(x, threshold=n),
}
DIRECT = {
    "add": lambda m, x, n: m.add(x, x, alpha=n),
    "sub": lambda m, x, n: m.sub(x, x, alpha=n),
    "rsub": lambda m, x, n: m.rsub(x, x, alpha=n),
    "pow": lambda m, x, n: m.pow(x, n),
    "mul": lambda m, x, n: m.mul(x, n),
}


def agree(ours, theirs, x, number):
    try:
        wanted = theirs(x.cpu(), number)
    except RuntimeError as error:
        if "Promotion for uint16" not in str(error):  # there PyTorch lacks uint64, and we wrap
            with pytest.raises(RuntimeError):
                ours(x, number)
    else:
        assert_close(ours(x, number).cpu(), wanted, equal_nan=True, msg=lambda text: f"for {number}: {text}")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("name", [*FUSED, *FLOAT_ONLY])
def test_fused_arguments_and_constants(name, dtype):
    function, x = (FUSED | FLOAT_ONLY)[name], tensor([1, 3, 100]).to(dtype if name in FUSED else torch.float32)
    fused = sw.fuse(function)
    for number in [2, *INTEGERS, 3, *FLOATS]:
        agree(fused, function, x, number)  # mostly on a trace that was made for another number
        with sw.backend("eager"):
            agree(lambda x, n: sw.fuse(lambda x: function(x, n))(x), function, x, number)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.float32], ids=str)
@pytest.mark.parametrize("name", DIRECT)
def test_direct_calls(backend, name, dtype):
    for number in [2, *INTEGERS, *FLOATS]:
        if number == GOLDEN and name.endswith("sub"):
            continue  # PyTorch 2.13 negates this alpha as an unsigned number
        agree(*(lambda x, n, m=m: DIRECT[name](m, x, n) for m in (sw, torch)), tensor([1, 3, 100], dtype), number)


def test_known_answers(backend):
    x = tensor([-100, 5, 100], torch.int8)
    for function in (lambda x: x.clamp(min=200), lambda x: x.where(x > 0, 300), lambda x: torch.full_like(x, 300)):
        with pytest.raises(RuntimeError, match=r"value (200|300) cannot be converted to type torch\.int8"):
            sw.fuse(function)(x)
    with pytest.raises(RuntimeError, match=r"4294967297.*int32"):
        sw.pow_(x.int(), 2**32 + 1)
    with pytest.raises(RuntimeError, match=r"1e\+39.*float32"):
        sw.add(x.float(), x, alpha=1e39)
    assert_equal(sw.fuse(lambda x: x * GOLDEN)(tensor([1, 2])), tensor([GOLDEN - 2**64, 2 * GOLDEN - 2**64]))
    assert_close(sw.atan2(tensor([2**62]), 2**63), tensor([0.4636476]))
    with pytest.raises(OverflowError, match="64 bits"):
        sw.fuse(lambda x: x * 2**64)(x)


def test_a_halfs_parameter_need_only_fit_fp32_but_its_fill_must_fit_the_half(backend):
    x = torch.full((2,), 2**-10, dtype=torch.float16, device=DEVICE)
    assert sw.add(x * 0, x, alpha=2**17).tolist() == [128, 128]
    assert_equal(sw.fuse(lambda x: x.clamp(max=1e9))(x), x)
    assert sw.fuse(lambda x: torch.where(x < 0, x, -1e9))(x).tolist() == [-INF, -INF]
    with pytest.raises(RuntimeError, match="float16"):
        sw.fuse(lambda x: torch.full_like(x, 70000))(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, zero: F.pad(x, (1, 1), value=zero),
        lambda x, zero: F.hardtanh(x, zero, 1.0),
        lambda x, zero: torch.cat([F.hardtanh(x, zero, 1.0), F.hardtanh(x, -zero, 1.0)]),
        lambda x, zero: x.masked_fill(x < 0, zero),
    ],
    ids=["pad", "bound", "both bounds", "passed at launch"],
)
def test_a_zero_keeps_its_sign_whichever_came_first(backend, function):
    x = tensor([-2.0, 0.5])
    for zero in (0.0, -0.0, 0.0):
        assert_same_bits(sw.fuse(function)(x, zero).cpu(), function(x.cpu(), zero))
