"""With one seed a compiled function draws what the uncompiled one draws, and leaves the generator as that does."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw

from .helpers import DEVICE, FLOATS, assert_equal, compiled, other_work, randn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def seeded(function, x):
    torch.manual_seed(1)
    y = function(x)
    return y, torch.autograd.grad(y.sin().sum(), x), torch.rand(4, device=DEVICE)


def check(function, **options):
    x = randn(16, 8, grad=True)
    assert_close(seeded(compiled(function, **options), x), seeded(function, x))


def every_kind(x):
    h = F.dropout(x.sin() * 2, 0.3) + torch.rand_like(x) * x
    h = F.rrelu(h, training=True) * torch.bernoulli(x.detach().sigmoid())
    return torch.dropout(h.T + 1, 0.5, True).T * torch.empty_like(x).bernoulli_(0.7)


def in_place(x):
    return F.dropout(x * 2, inplace=True).sin() + F.dropout1d(x + 1)


def unused(x):
    F.dropout(x * 2)
    return F.dropout(x.cos() * 3)


def at_rest(x):
    return F.dropout(F.dropout(x * 2, training=False), 0.0).sin()


@pytest.mark.parametrize("function", [every_kind, in_place, unused, at_rest])
def test_the_draws_are_pytorchs(launches, function):
    check(function)
    assert len(launches) == 2 if function is at_rest else launches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_region_applies_pytorchs_mask_and_sums_the_bias_gradient(launches, dtype):
    def function(x):
        return F.dropout(torch.addmm(bias, x, weight).view(4, 4, 8), 0.1).view(16, 8) + x

    x, weight, bias = (randn(*shape, dtype=dtype, grad=True) for shape in [(16, 8), (8, 8), (8,)])
    got, wanted = ((torch.manual_seed(1), run(x))[1] for run in (compiled(function), function))
    assert len(launches) == 1 and torch.equal(got == x, wanted == x)
    assert_close(got, wanted, rtol=0, atol=16 * torch.finfo(dtype).eps)
    seed = torch.ones_like(x)
    assert not other_work(lambda: torch.autograd.grad(got, bias, seed, retain_graph=True))
    assert_close(*(torch.autograd.grad(y, bias, seed) for y in (got, wanted)))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_mask_that_a_region_applies_is_pytorchs_for_any_layout(dtype):
    def function(x):
        return F.dropout(x, 0.1).abs(), F.dropout(x.T, 0.3).abs(), F.dropout(x[1:, ::3], 0.7).abs()

    x = randn(40, 33, dtype=dtype)
    got, wanted = ((torch.manual_seed(1), run(x))[1] for run in (compiled(function), function))
    assert_close(got, wanted, rtol=torch.finfo(dtype).eps * (DEVICE == "cuda") * 2, atol=0, check_stride=True)


def test_a_rate_that_changes():
    def function(x, p):
        return F.dropout(x * 2, p).sin() + x

    run, x = compiled(function), randn(64, grad=True)
    for p in (0.25, 0.0, 0.5, 1.0):
        assert_close(*(seeded(lambda x, f=f, p=p: f(x, p), x) for f in (run, function)))


class Reversible(torch.autograd.Function):
    """As in Reformer, its backward restores the generator and runs the block again."""

    @staticmethod
    def forward(ctx, x, block):
        ctx.save_for_backward(x)
        ctx.block = block
        return block(x)

    @staticmethod
    def backward(ctx, g):
        torch.manual_seed(1)
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return *torch.autograd.grad(ctx.block(x), x, g), None


def dropped(x):
    return F.dropout(x * 3) * 2


@pytest.mark.parametrize("block", [dropped, sw.fuse(dropped)])
def test_an_uncompiled_recomputation_finds_the_same_mask(block):
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    torch.manual_seed(1)
    y = compiled(lambda x: Reversible.apply(x, block))(x)
    assert_equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_a_reentrant_checkpoint_past_the_limit_on_recompiling():
    run = compiled(dropped, dynamic=False)
    with torch._dynamo.config.patch(recompile_limit=3):
        for length in (64, 65, 66):
            x = torch.ones(length, device=DEVICE, requires_grad=True)
            y = checkpoint(run, x, use_reentrant=True)
            y.sum().backward()
            assert_equal(x.grad, y.detach())


@sw.fuse
def twice(x):
    return F.dropout(x * 2) + torch.rand_like(x) * x


@sw.fuse
def with_a_break(x):
    h = F.dropout(x)
    torch._dynamo.graph_break()
    return F.dropout(h + 1)


def among_pytorchs(x):
    return twice(F.dropout(twice(x).sin())) + twice(x)


def nested(x):
    return sw.fuse(lambda pair: twice(pair[0]) * F.dropout(pair[1] + 1, inplace=True))((x, x.cos()))


def of_a_tensor_that_is_no_argument(x):
    other = x.cos()
    return sw.fuse(lambda x: F.dropout(x) * F.dropout(other.type_as(x)))(x)


@sw.fuse
def of_every_kind(x):
    return every_kind(x)


def not_used(x):
    twice(x)
    return F.dropout(x)


def checkpointed(x):
    return checkpoint(lambda h: twice(h) + twice(x), x.sin(), use_reentrant=False)


@pytest.mark.parametrize(
    "function",
    [
        twice,
        with_a_break,
        among_pytorchs,
        nested,
        of_a_tensor_that_is_no_argument,
        not_used,
        checkpointed,
        of_every_kind,
    ],
)
def test_an_explicit_fuse_keeps_its_own_mask(backend, function):
    check(function, fullgraph=function is not with_a_break)


@pytest.mark.parametrize("has_a_hook", [False, True])
def test_a_fused_module_keeps_its_mask(has_a_hook):
    module = nn.Sequential(nn.Tanh(), nn.Dropout())
    if has_a_hook:  # so that it is not fused
        module[0].register_forward_hook(lambda module, args, y: y * 2)
    check(sw.fuse(module), fullgraph=True)


def test_an_explicit_fuses_draw_joins_its_neighbours(launches):
    compiled(lambda x: twice(x.sin()) + 1)(randn(64))
    assert len(launches) == 1
