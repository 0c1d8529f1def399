"""Writes to a graph's inputs and `_foreach_` calls, as in optimizers, clipping and moving averages."""

import copy
import functools

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw

from .helpers import DEVICE, compiled, randn

pytestmark = [pytest.mark.usefixtures("fresh_dynamo"), pytest.mark.filterwarnings("ignore:.*capturable")]


def odd_parameters():
    """Also an empty, a 0-dim and a transposed one, and one that gets no gradient."""
    tensors = [randn(6, 5), randn(6, 5), randn(7), randn(0, 3), randn(), randn(4, 3).T, randn(2)]
    return nn.ParameterList(tensors)


def give_gradients(parameters, seed):
    torch.manual_seed(seed)
    for p in list(parameters)[:-1]:
        p.grad = torch.randn_like(p)


OPTIMIZERS = {
    "AdamW": lambda p, **kw: optim.AdamW(p, 0.1, **kw),
    "amsgrad": lambda p, **kw: optim.Adam(p, 0.1, weight_decay=0.1, amsgrad=True, maximize=True, **kw),
    "SGD": lambda p, **kw: optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1, nesterov=True, **kw),
    "RMSprop": lambda p, **kw: optim.RMSprop(p, 0.1, momentum=0.5, centered=True, **kw),
    "Adadelta": lambda p, **kw: optim.Adadelta(p, 0.1, **kw),
    "NAdam": lambda p, **kw: optim.NAdam(p, 0.1, **kw),
}


@pytest.mark.thorough(sample=3)
@pytest.mark.parametrize(
    ("name", "foreach", "wrap"),
    [*((name, True, compiled) for name in OPTIMIZERS), ("AdamW", False, compiled), ("AdamW", True, sw.fuse)],
)
def test_an_optimizer_follows_its_eager_twin(launches, name, foreach, wrap):
    ours = odd_parameters()
    theirs = copy.deepcopy(ours)
    for parameters, wrapped in ((ours, wrap), (theirs, lambda step: step)):
        optimizer = OPTIMIZERS[name](parameters, foreach=foreach)
        step = wrapped(optimizer.step)
        for seed in range(3):
            give_gradients(parameters, seed)
            step()
    assert_close(list(ours), list(theirs), rtol=1e-4, atol=1e-5)
    assert launches


@pytest.mark.parametrize("wrap", [compiled, sw.fuse])
def test_a_step_is_one_pass_over_each_parameter(launches, wrap):
    parameters = nn.ParameterList([randn(8, 16), randn(8, 16), randn(32), randn(1)])
    step = wrap(optim.AdamW(parameters, foreach=True).step)
    for seed in range(2):
        give_gradients(parameters, seed)
        launches.clear()
        step()
    # It reads the weight, its gradient and two moments, and writes three of those.
    assert 7 <= sum(launch.bytes for launch in launches) / (4 * (2 * 8 * 16 + 32)) < 7.1 and len(launches) <= 3


def test_a_moving_average_is_one_pass_and_stores_nothing_else(launches):
    averages, weights = [randn(64), randn(3, 8)], [randn(64, grad=True), randn(3, 8, grad=True)]
    wanted = [a.lerp(w.detach(), 0.1) for a, w in zip(averages, weights, strict=True)]
    compiled(torch.no_grad(lambda: torch._foreach_lerp_(averages, weights, 0.1)))()
    assert_close(averages, wanted)
    assert sum(launch.bytes for launch in launches) <= 3 * 4 * (64 + 24) and averages[0]._version


def test_a_lone_foreach_call_stays_pytorchs(launches):
    tensors = [randn(8), randn(4)]
    wanted = [x * 2 for x in tensors]
    compiled(lambda: torch._foreach_mul_(tensors, 2))()
    assert_close(tensors, wanted)
    assert not launches


def test_clipping_with_mixed_dtypes_and_a_missing_gradient():
    def clipped(wrap):
        torch.manual_seed(0)
        parameters = nn.ParameterList([randn(9, 4), randn(5, dtype=torch.float64), randn(3), randn(2)])
        give_gradients(parameters, 1)
        total = wrap(lambda: nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True))()
        return total, [p.grad for p in parameters]

    assert_close(clipped(compiled), clipped(lambda f: f))


def reads_before_and_after(a, b, c):
    before = (a + 1).sin()
    a.mul_(b).add_(1)
    between = a.cumsum(0)
    a.sub_(c)
    b.copy_(a * before)
    return before, between, a + b, a


def through_views(a, b, c):
    top, flat = a[0], a.view(-1)
    top.add_(b[1])
    flat.mul_(2)
    b[:, 1] = c[:, 0] * 3
    b[0] = 5
    a.T.div_(c.T.abs() + 1)
    return top * 1, flat, b.sum()


def swapped(a, b, c):
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    c += a - b


def with_lists(a, b, c):
    products = torch._foreach_mul([a, b], [b, c])
    torch._foreach_add_([a, c], products, alpha=0.5)
    torch._foreach_maximum_([b, b], [a, c])
    torch._foreach_addcdiv_([a], [b], torch._foreach_exp([c]), [0.3])
    return torch._foreach_pow(2.0, [a, b]), torch._foreach_norm([a, c])


def with_a_scaled_product(a, b, c):
    a.addcmul_(b, c, value=0.3)
    b.addcdiv_(a, c.exp(), value=-2)


ALIASINGS = {
    "apart": lambda x: (x[0].clone(), x[1].clone(), x[2].clone()),
    "one buffer": lambda x: (x[0], x[1], x[2]),
    "twice": lambda x: (x[0], x[1], x[0].view(3, 3)),
}


@pytest.mark.parametrize(
    "function", [reads_before_and_after, through_views, swapped, with_lists, with_a_scaled_product]
)
def test_writes_keep_their_order_however_the_inputs_alias_on_a_later_call(launches, function):
    ours, start = compiled(function), randn(3, 3, 3, dtype=torch.float64)
    for name, arguments in ALIASINGS.items():
        if name != "twice" or function is not through_views:  # for which PyTorch itself refuses the overlap
            mine, theirs = arguments(start.clone()), arguments(start.clone())
            assert_close((ours(*mine), mine), (function(*theirs), theirs))
    assert launches


def test_lists_under_fuse_have_gradients():
    def function(a, b):
        larger = torch._foreach_maximum(torch._foreach_mul([a, b], 2.0), [b, a * 2])
        return sum(torch._foreach_norm(torch._foreach_lerp(larger, [a, a], 0.25), 3))

    a = randn(5, dtype=torch.float64, grad=True)
    b = torch.cat([a[:2], randn(3, dtype=torch.float64)]).detach().requires_grad_()  # with ties
    assert_close(*((y, torch.autograd.grad(y, (a, b))) for y in (sw.fuse(function)(a, b), function(a, b))))


def test_a_scaled_product_in_place_has_its_gradient():
    def function(x, w):
        return (x * 2).addcmul_(x, w, value=0.3).sin().sum()

    x, w = randn(5, grad=True), randn(5, grad=True)
    assert_close(*(torch.autograd.grad(f(x, w), (x, w)) for f in (compiled(function), function)))


def test_a_buffer_is_updated_beside_a_backward_that_reads_its_old_values():
    def function(x, average):
        y = (x * average.clone()).sin()
        average.mul_(0.9).add_(y.detach().mean(0), alpha=0.1)
        return (y * average).sum()

    def outcome(function):
        own = average.clone()
        return torch.autograd.grad(function(x, own), x), own

    x, average = randn(4, 6, grad=True), randn(6)
    assert_close(outcome(compiled(function)), outcome(function))


def test_a_backward_notices_an_update():
    weight = nn.Parameter(torch.ones(4, device=DEVICE))
    loss = weight.square().sum()
    compiled(torch.no_grad(lambda: weight.mul_(2).add_(1)))()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Residual(nn.Module):
    """One norm is used twice, one's result is dropped, and the statistics are read in between."""

    def __init__(self, **settings):
        super().__init__()
        self.first, self.second = (nn.BatchNorm2d(4, **settings) for _ in range(2))

    def forward(self, x):
        before = self.first.running_mean * 2
        h = self.first(x).relu_()
        after = self.first.running_var.sqrt()
        h = self.first(h.cumsum(0) + before[:, None, None])
        h += x
        self.second(h).sin()
        return h.relu() * after[:, None, None]


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("settings", [{}, {"momentum": 0.3}, {"affine": False}], ids=str)
def test_a_batch_norm_in_training_joins_its_region(launches, settings, layout):
    def steps(model, wrap):
        run = wrap(model)
        for x in batches:
            (slope,) = torch.autograd.grad((run(x) + run(2 * x)).sin().sum(), x, create_graph=True)
            yield slope, torch.autograd.grad(slope.square().sum(), x), copy.deepcopy(model.state_dict())

    model = Residual(**settings).to(DEVICE, torch.float64)
    batches = [randn(n, 4, 3, 3).double().contiguous(memory_format=layout).requires_grad_() for n in (5, 6)]
    assert_close(list(steps(copy.deepcopy(model), compiled)), list(steps(model, lambda model: model)))
    assert any(step.op == "centre" for launch in launches for step in launch.formula.steps)


def test_running_statistics_may_share_memory_with_another_input():
    def step(x, mean, variance, twin):
        return nn.functional.batch_norm(x, mean, variance, training=True).relu() + twin

    x, ours, found = randn(6, 4), compiled(step), []
    for function in (ours, step):
        for is_shared in (False, True):
            mean, variance = torch.zeros(2, 4, device=DEVICE)
            found.append((function(x, mean, variance, mean.view(4) if is_shared else x[0].clone()), mean, variance))
    assert_close(found[:2], found[2:])


class Averaging(nn.Linear):
    def forward(self, x):
        self.bias.data.lerp_(x.detach().mean(0), 0.1)
        return (x * 2).sin() @ self.weight


@pytest.mark.parametrize("wrap", [compiled, sw.fuse])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()), lambda: Averaging(4, 4)])
def test_a_checkpoint_updates_its_state_as_often_as_eager(make, reentrant, wrap):
    def state_and_gradient(model, wrap):
        run = wrap(model)
        for call in (run, functools.partial(checkpoint, run, use_reentrant=reentrant)):
            x.grad = None
            call(x).square().sum().backward()
        return model.state_dict(), x.grad

    model, x = make().to(DEVICE), randn(6, 4, grad=True)
    assert_close(state_and_gradient(copy.deepcopy(model), wrap), state_and_gradient(model, lambda model: model))


@pytest.mark.parametrize("wrap", [compiled, sw.fuse])
@pytest.mark.parametrize("is_inference", [False, True])
def test_running_statistics_may_be_infinite_or_inference_tensors(wrap, is_inference):
    def step(x, mean, variance):
        return nn.functional.batch_norm(x, mean, variance, training=True).relu()

    x, found = randn(6, 2), []
    for function in (wrap(step), step):
        with torch.inference_mode(is_inference):
            statistics = torch.zeros(2, device=DEVICE), torch.tensor([1, torch.inf], device=DEVICE)
        found.append((function(x, *statistics), statistics))
    assert_close(*found)
