"""The backend takes autocast's casts, and leaves a region that would cost more than PyTorch's operations."""

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import stridewise as sw
from stridewise.autograd import spare_seeds

from .helpers import DEVICE, compiled, doubles, other_work, randn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

narrowed = torch.autocast(DEVICE, torch.bfloat16)


def projections(x, scale, *weights):
    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * scale
    return [F.linear(normed, w) for w in weights]


def of_an_input(x, scale, *weights):
    return [x @ w for w in weights]


def beside_a_wide_reader(x, scale, *weights):
    h = (x * scale).sin()
    first = h.T.T @ weights[0]
    with torch.autocast(DEVICE, enabled=False):
        wide = h.cumsum(0) @ weights[1]
    h += 1
    return [first, wide, F.linear(h, weights[2]), h]


@pytest.mark.parametrize("count", [3, 6])
@pytest.mark.parametrize("function", [projections, of_an_input, beside_a_wide_reader])
def test_casts_give_eagers_results_and_add_gradients_in_fp32(function, count):
    def outcome(function):
        with narrowed:
            results = function(leaves[0] * 1, *leaves[1:])
        seeds = [torch.full_like(y, 1 / 3) for y in results]
        return results, torch.autograd.grad(results, leaves, seeds, materialize_grads=True)

    leaves = [randn(16, 8, grad=True), randn(8, grad=True), *(randn(8, 8, grad=True) for _ in range(count))]
    assert_close(outcome(compiled(function)), outcome(function), rtol=1e-5, atol=1e-5)


def test_a_region_stores_only_the_half_and_only_once(launches):
    x, weights = randn(64, 32, grad=True), [randn(32, 32, grad=True) for _ in range(3)]
    with narrowed:
        compiled(projections)(x, 2.0, *weights)
    (launch,) = launches
    assert launch.bytes == x.numel() * (4 + 2)


def explained(function, *inputs):
    with sw.backend("auto"):
        return sw.explain(compiled(function), *inputs)


def large(*shape):
    return torch.empty(shape or (4096, 4096), device="meta", requires_grad=True)


def test_a_region_that_would_save_far_more_is_left():
    explanation = explained(lambda *xs: sum(x.cumsum(0) for x in xs).sin().cumsum(0), *(large() for _ in range(5)))
    assert "it would save more for the backward" in str(explanation) and not explanation.forward_bytes
    assert explanation.compiled_peak_bytes <= explanation.eager_peak_bytes * 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.exp(),
        lambda x, y: (x + y).sqrt(),
        lambda x, y: x.softmax(0),
        lambda x, y: x[:, :7].exp(),
        lambda x, y: torch.cat([x, y]),
        lambda x, y: x.sum(0).sin(),
        lambda x, y: (x.mean(0) + y.mean(1)).exp(),
        lambda x, y: F.linear(x, y, y[0]).relu(),
    ],
)
def test_no_graph_clearly_moves_more_than_it_did(function):
    explanation = explained(function, large(), large())
    assert explanation.compiled_bytes <= 1.1 * explanation.eager_bytes


@pytest.mark.gpu
def test_a_region_that_is_left_gives_the_same_results(launches):
    def function(x, w, b, *others):
        return sum((y.cumsum(0) for y in others), F.linear(x, w, b)).sin().cumsum(0).sum()

    leaves = [randn(8, 8, grad=True), randn(8, 8, grad=True), randn(8, grad=True)]
    leaves += [randn(8, 8, grad=True) for _ in range(4)]
    with sw.backend("auto"):
        assert_close(*(torch.autograd.grad(f(*leaves), leaves) for f in (compiled(function), function)))
    assert not launches


def gated(x, w):
    return F.linear(F.silu(x @ w) * (x @ w.T), w)


def with_a_residual(x, w):
    h = (x @ w).sin() + x @ w.T
    return F.linear(h, w) + (h @ w).tanh()


def normed(x, w):
    return F.layer_norm(x @ w, (16,), w[0], w[1]) @ w


def also_as_the_bias(x, w):
    h = (x @ w).sin()
    return F.linear(h, w, h) * (x @ w)


@pytest.mark.parametrize("function", [gated, with_a_residual, normed, also_as_the_bias])
def test_a_gradient_may_go_over_the_one_that_a_product_has_just_made(monkeypatch, launches, function):
    monkeypatch.setattr(spare_seeds, "MIN_SPARE_BYTES", 0)
    leaves, seed = [randn(rows, 16, dtype=torch.float64, grad=True) for rows in (40, 16)], randn(40, 16).double()
    given, y = seed.clone(), compiled(function)(*leaves)
    wanted = torch.autograd.grad(function(*leaves), leaves, seed)
    for _ in range(2):
        assert_close(torch.autograd.grad(y, leaves, given, retain_graph=True), wanted)
    assert torch.equal(given, seed)
    assert function is not gated or any(step.op == "after_loads" for step in launches[-1].formula.steps)


@pytest.mark.parametrize("function", [lambda x, w: (x @ w).tanh() @ w, lambda x, w: F.silu(x @ w) * (x @ w.T) @ w])
def test_a_second_derivative_adds_no_gradients_of_saved_tensors_apart(function):
    def step(function):
        y = function(x, w)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(y.sum() + slope.square().sum(), w)

    class Additions(TorchDispatchMode):
        count = 0
        ignore_compile_internals = classmethod(lambda cls: True)

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += func.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_) and args[0].shape == x.shape
            return func(*args, **kwargs or {})

    x, w, ours = (
        randn(40, 8, dtype=torch.float64, grad=True),
        randn(8, 8, dtype=torch.float64, grad=True),
        compiled(function),
    )
    assert_close(step(ours), step(function))
    with Additions() as additions:
        step(ours)
    assert additions.count <= 2  # where two matrix products meet


def test_a_batch_norm_and_its_activation_take_three_passes_and_five():
    with torch.device("meta"):
        block = torch.nn.Sequential(torch.nn.BatchNorm2d(64), torch.nn.ReLU(inplace=True))
    explanation = explained(lambda x: block(x).cumsum(0), x := large(96, 64, 56, 56))
    assert explanation.forward_bytes / x.nbytes == pytest.approx(3, abs=0.05)
    assert explanation.backward_bytes / x.nbytes == pytest.approx(5, abs=0.05)


def test_a_capped_softmax_is_not_read_beside_its_scores():
    scores, mask = large(4, 32, 512, 512), large(4, 1, 512, 512).detach()
    explanation = sw.explain(sw.fuse(lambda x, mask: (50 * (x / 50).tanh() + mask).softmax(-1)), scores, mask)
    assert explanation.backward_bytes < 3.1 * scores.nbytes


def sliced(x, w, b):
    packed = F.linear(x, w)
    return packed[..., :16].sin(), packed[..., 16:20].cos(), packed[:, :, 20:].cumsum(0)


def by_heads(x, w, b):
    q, k, v = F.linear(x, w, b).view(*x.shape[:2], 2, 12).transpose(1, 2).chunk(3, -1)
    return q.sin(), k.cos(), v.cumsum(0)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("function", [sliced, by_heads])
def test_the_gradients_of_a_packed_projection_are_joined_in_one_pass(function, dynamic):
    def gradients(results):
        loss = sum(y.square().sum() for y in results)
        return torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)

    x, w, b = doubles((3, 5, 8), (24, 8), (24,))
    leaves = x, torch.nn.Parameter(w), torch.nn.Parameter(b)
    ours = compiled(function, dynamic=dynamic)
    assert_close(*((first := gradients(f(*leaves)), gradients(first)) for f in (ours, function)))
    results = ours(*leaves)
    work = other_work(lambda: torch.autograd.grad(results, leaves, results, allow_unused=True))
    assert not [name for name in work if name.split(".")[1] in ("add", "slice_backward", "sum", "clone")]
