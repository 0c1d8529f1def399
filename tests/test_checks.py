"""What PyTorch refuses is refused in a fused function too, whether for its dtype or for its values."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE, NAN, REAL_GPU, compiled, randn, run_python, tensor


def losses(x, target):
    return F.binary_cross_entropy(x, target, reduction="none")


BAD_VALUES = {  # functions of a tensor that is 0.5 but for its last element, that element, and part of the message
    "target": (lambda x: F.binary_cross_entropy(x * 0, x), 255, "target should be between"),
    "input": (lambda x: losses(x, torch.zeros_like(x)), -0.1, "input should be between"),
    "NaN": (lambda x: losses(x, torch.zeros_like(x)).sum(0), NAN, "input should be between"),
    "statistic": (lambda x: losses(x.amax(1), x.amin(1)), 2, "input should be between"),
    "long formula": (lambda x: losses(x, x * 0).sin().cos().tan().sin().cos().tan(), 2, "input should be between"),
    "bernoulli": (torch.bernoulli, 1.5, "probabilities should be between"),
    "bernoulli_": (lambda x: torch.empty_like(x).bernoulli_(x), -1, "probabilities should be between"),
}


def call_with_a_bad_value(name, wrap=sw.fuse):
    function, value, _ = BAD_VALUES[name]
    x = torch.full((37, 1001), 0.5, device=DEVICE)
    x[-1, -1] = value
    wrap(function)(x).cpu()


@pytest.mark.skipif(REAL_GPU, reason="a failed assertion leaves a real GPU unusable")
@pytest.mark.parametrize("name", BAD_VALUES)
def test_a_bad_value_fails(backend, name):
    with pytest.raises(RuntimeError, match="between 0 and 1" if backend == "eager" else BAD_VALUES[name][2]):
        call_with_a_bad_value(name)


@pytest.mark.skipif(REAL_GPU, reason="a failed assertion leaves a real GPU unusable")
def test_a_bad_value_fails_in_a_compiled_model(launches, fresh_dynamo):
    with pytest.raises(RuntimeError, match="target should be between"):
        call_with_a_bad_value("target", compiled)
    assert launches


@pytest.mark.gpu
def test_a_bad_value_ends_a_process_on_a_gpu():
    code = "from tests.test_checks import call_with_a_bad_value; call_with_a_bad_value('target')"
    assert "target should be between" in run_python("-c", code, fails=True)


@pytest.mark.parametrize("shape", [(5, 3), (37, 1001), (170, 197), (2, 9001)])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: losses(x / x.sum(1, keepdim=True), x / x),
        lambda x: losses(x / x / 2, x / x).sum(0),
        lambda x: losses((total := x.sum(1)) / total / 2, total / total),
        lambda x: losses(x.T / x.T / 2, x.T / x.T).sin().cos().atan().sin().cos().sin().contiguous(),
    ],
    ids=["beside a reduction", "reduced", "of statistics", "long formula"],
)
def test_the_padding_of_a_tile_raises_no_alarm(function, shape):
    x = randn(*shape).abs() + 1
    assert_close(sw.fuse(function)(x), function(x))


def test_a_half_is_checked_as_pytorch_rounds_it(backend):
    x = tensor([1.0, 0.5], torch.bfloat16, grad=True)

    def function(x):
        return losses(x + 0.003 + 0.003, torch.ones_like(x))  # 1.006 without the roundings

    ours, theirs = sw.fuse(function)(x), function(x)
    assert_close((ours, *torch.autograd.grad(ours.sum(), x)), (theirs, *torch.autograd.grad(theirs.sum(), x)))


@pytest.mark.parametrize(
    "function",
    [
        F.gelu,
        lambda n: F.gelu(n, approximate="tanh"),
        F.silu,
        F.softplus,
        F.rrelu,
        torch.bernoulli,
        lambda n: n.lerp(n, 0.5),
        lambda n: n.float().lerp(n.double(), 0.5),
        lambda n: n.float().lerp(n.float(), n.half()),
        lambda n: +n.bool(),
        lambda n: F.batch_norm(n.float()[:, None], None, None, training=True, eps=0.0),
        lambda n: F.alpha_dropout(n.float(), 1.5),
    ],
)
def test_bad_dtypes_and_arguments_raise_as_in_pytorch(function):
    with pytest.raises((RuntimeError, ValueError)) as theirs:
        function(torch.ones(2, dtype=torch.int64))
    with pytest.raises(theirs.type) as ours:
        sw.fuse(function)(tensor([1, 1]))
    assert "fuse" not in str(ours.value)


def test_hardtanh_of_unsigned_integers_with_a_negative_limit(backend):
    x = tensor([0, 1, 200], torch.uint8)
    try:
        wanted = F.hardtanh(x)
    except RuntimeError as error:  # before torch 2.16
        with pytest.raises(RuntimeError, match=str(error)):
            sw.fuse(F.hardtanh)(x)
    else:
        assert sw.fuse(F.hardtanh)(x).equal(wanted)


def test_huber_loss_has_its_inputs_dtype(backend):
    x, target = randn(5, dtype=torch.bfloat16), randn(5)
    assert_close(sw.fuse(F.huber_loss)(x, target), F.huber_loss(x.float(), target).bfloat16())


@pytest.mark.filterwarnings("ignore:where received a uint8")
def test_where_takes_a_condition_of_bytes(backend):
    assert sw.fuse(torch.where)(tensor([2, 0], torch.uint8), tensor([5.0, 6.0]), 0.0).tolist() == [5, 0]


def test_running_statistics_that_need_a_gradient_get_it(backend):
    x, mean, variance = randn(3, 2), randn(2, grad=True), tensor([1.0, 4.0])
    (gradient,) = torch.autograd.grad(sw.fuse(F.batch_norm)(x, mean, variance).sum(), mean)
    assert_close(gradient, -3 / (variance + 1e-5).sqrt())


@pytest.mark.skipif(REAL_GPU, reason="a failed assertion leaves a real GPU unusable")
@pytest.mark.parametrize("width", [5, 40_000])
@pytest.mark.parametrize("beyond", [-1, 0, 2**32 + 1])
def test_a_gather_out_of_bounds_fails(backend, width, beyond):
    index = tensor([[0], [beyond or width], [1]])
    with pytest.raises(RuntimeError, match="index out of bounds"):
        sw.fuse(lambda x, index: x.exp().gather(1, index))(randn(3, width), index).cpu()
