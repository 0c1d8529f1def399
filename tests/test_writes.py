"""Writes inside `fuse`: to arguments, captured tensors and their views, in the plain function's order."""

import copy
import cProfile
import pstats

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from stridewise import cache
from stridewise.kernels import compiler

from .helpers import DEVICE, assert_equal, doubles, other_work, positive, randn, tensor, value_and_gradients


def in_order(x, y):
    before = x + 1
    x.mul_(2)
    return before + x


def swapped(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)


def assigned(x, y):
    x[0] = y[1] * 2
    x[:, 1:3] = 0.5
    x[-1, ::2] += y[0, :2]
    x[y > 1] = 3
    return x.sum(0)


def shifted(x, y):
    x[1:] = x[:-1] * y[1:]
    y.copy_(y.T + 1)
    return x[2], y


def through_views(x, y):
    x.T[1].sin_().mul_(y[0])
    x.view(-1).add_(1)
    y.chunk(2)[0].detach().zero_()
    return x * y


def normalized(x, y):
    x.div_(x.norm(dim=1, keepdim=True))
    y[:, :1].sub_(x.mean(1, keepdim=True))
    return F.leaky_relu(y, inplace=True)


def untracked(x, y):
    with torch.no_grad():
        scale = x.abs().amax()
        x.lerp_(y, 0.25)
    y.data.mul_(2)
    return x * y / scale


FUNCTIONS = [in_order, swapped, assigned, shifted, through_views, normalized, untracked]


def outcome(function, make, needs_grad):
    torch.manual_seed(0)
    leaves = doubles((4, 4), (4, 4))
    x, y = make(*(leaf * 1 if needs_grad else leaf.detach().clone() for leaf in leaves))
    results = function(x, y)
    results = [] if results is None else list(results) if isinstance(results, tuple) else [results]
    facts = [(z._version, z.requires_grad, z is x, z is y, z._base is x) for z in (x, y, *results[1:])]
    total = sum((z * z).sum() for z in (x, y, *results))
    return [x, y, results, torch.autograd.grad(total, leaves) if needs_grad else ()], facts


@pytest.mark.parametrize(
    ("function", "needs_grad"),  # the backward of the others raises in PyTorch, since they overwrite what it saved
    [(function, False) for function in FUNCTIONS] + [(f, True) for f in (in_order, swapped, assigned, untracked)],
)
def test_values_versions_and_gradients(backend, function, needs_grad):
    fused = sw.fuse(function)
    wanted = outcome(function, lambda x, y: (x, y), needs_grad)
    for _ in range(2):
        found = outcome(fused, lambda x, y: (x, y), needs_grad)
        assert_close(found[0], wanted[0])
        assert found[1] == wanted[1]


@pytest.mark.parametrize("function", FUNCTIONS[:2] + FUNCTIONS[-1:])
@pytest.mark.parametrize("make", [lambda x, y: (x, x), lambda x, y: (x, x.view(4, 4)), lambda x, y: (x.T, y)])
def test_arguments_that_share_memory(backend, function, make):
    fused = sw.fuse(function)
    outcome(fused, lambda x, y: (x, y), False)
    assert_close(outcome(fused, make, False)[0], outcome(function, make, False)[0])


def test_parts_of_one_buffer_are_written_in_one_launch(launches):
    flat = positive(2, 8)
    wanted = torch.stack([flat[0] * flat[1], flat[1] + 1])
    step = sw.fuse(lambda a, b: (a.mul_(b), b.add_(1)))
    assert other_work(lambda: step(*flat.unbind())) == []
    assert_equal(flat, wanted)
    assert len(launches) == 1


def test_a_write_to_a_slice_touches_nothing_else(launches):
    cache, key = torch.zeros(2, 1000, 8, device=DEVICE), randn(2, 8)

    @sw.fuse
    def store(cache, key, position):
        cache[:, position] = key * 2

    store(cache, key, 7)
    assert_equal(cache[:, 7], key * 2)
    assert cache.count_nonzero() == 16 and [launch.bytes for launch in launches] == [2 * key.nbytes]


def adamw(p, grad, state, lr):
    state["step"] += 1
    step = state["step"].item()
    p.mul_(1 - lr * 0.01)
    state["mean"].lerp_(grad, 0.1)
    state["square"].mul_(0.999).addcmul_(grad, grad, value=0.001)
    denominator = (state["square"].sqrt() / (1 - 0.999**step) ** 0.5).add_(1e-8)
    p.addcdiv_(state["mean"], denominator, value=-lr / (1 - 0.9**step))


def test_adamw_is_one_launch_at_the_floor_that_compiles_once(launches):
    ours, theirs = (torch.nn.Parameter(p.clone()) for p in [randn(50, 8)] * 2)
    optimizer = torch.optim.AdamW([theirs])
    state = {"step": torch.zeros(()), "mean": torch.zeros_like(ours), "square": torch.zeros_like(ours)}

    @sw.fuse
    @torch.no_grad()
    def step(p, lr):
        adamw(p, p.grad, state, lr)

    for lr in (0.1, 0.03, 0.02):
        ours.grad = theirs.grad = randn(50, 8)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        step(ours, lr)
        assert_close(ours, theirs)
    assert [launch.bytes for launch in launches] == [7 * ours.nbytes] * 3
    assert len({compiler.variant(launch, False) for launch in launches}) == 1 and ours._version == theirs._version


@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_pytorchs_own_optimizers(launches, name):
    ours = torch.nn.Linear(6, 5, device=DEVICE)
    theirs, options = (
        copy.deepcopy(ours),
        {"lr": 0.1, "foreach": False} | ({} if name == "AdamW" else {"momentum": 0.9}),
    )
    steps = [getattr(torch.optim, name)(model.parameters(), **options).step for model in (ours, theirs)]
    for _ in range(3):
        launches.clear()
        for p, q in zip(ours.parameters(), theirs.parameters(), strict=True):
            p.grad, q.grad = [randn(*p.shape)] * 2
        sw.fuse(steps[0])()
        steps[1]()
        assert_close(ours.state_dict(), theirs.state_dict())
    assert len(launches) == 2


@pytest.mark.thorough
@pytest.mark.no_kernels
@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_an_optimizer_of_many_parameters_takes_linear_time(name):
    def python_calls(count):
        ours, theirs = ([torch.nn.Parameter(p.clone()) for p in rows] for rows in [randn(count, 4)] * 2)
        steps = [getattr(torch.optim, name)(own, weight_decay=0.1, foreach=False).step for own in (ours, theirs)]
        for p, q in zip(ours, theirs, strict=True):
            p.grad, q.grad = [randn(4)] * 2
        cache.clear()
        with cProfile.Profile() as profile, sw.backend("eager"):
            for _ in range(2):
                sw.fuse(steps[0])()
        for _ in range(2):
            steps[1]()
        assert_close(ours, theirs)
        return pstats.Stats(profile).total_calls

    python_calls(1)
    assert python_calls(140) < 7.2 * python_calls(20)  # 140 have more operations than one value may


def test_an_optimizers_parameters_of_one_shape_share_a_kernel(launches):
    parameters = [randn(4, grad=True) for _ in range(5)]
    for p in parameters:
        p.grad = randn(4)
    sw.fuse(torch.optim.AdamW(parameters, foreach=False).step)()
    assert len(launches) == 5 and len({compiler.variant(launch, False) for launch in launches}) == 1


def test_a_write_through_numpy_comes_after_earlier_reads(backend):
    def function(x):
        y = x * scale
        scale.numpy()[...] = 5
        return y + scale

    scale = torch.tensor(2.0)
    assert sw.fuse(function)(tensor([1.0, 2.0])).tolist() == [7, 9]


@pytest.mark.parametrize(
    "write",
    [
        lambda b, x: b.untyped_storage().fill_(0),
        lambda b, x: torch.batch_norm(x, None, None, b, b.exp(), True, 0.1, 1e-5, False),
        lambda b, x: torch.native_batch_norm(x, None, None, b, b.exp(), True, 0.1, 1e-5),
        lambda b, x: torch.nn.functional.instance_norm(x, b, b.exp()),
        lambda b, x: torch.nn.functional.embedding(x.new_zeros(1).long(), b.view(2, 2), max_norm=0.1),
    ],
)
def test_a_hidden_write_comes_after_earlier_reads(write):
    def result(wrap):
        torch.manual_seed(0)
        buffer, batch = randn(4), randn(3, 4, 2)
        return wrap(lambda x: (x + buffer, write(buffer, batch))[0] * buffer)(randn(4))

    assert_close(result(sw.fuse), result(lambda function: function))


def test_what_needs_a_written_value_sees_it(backend):
    def function(x, buffer, kept):
        y = x * buffer
        buffer.mul_(2)
        scan = buffer.cumsum(0)
        buffer.add_(1)
        kept.append(buffer * 3)
        return y + scan + buffer

    found = []
    for wrap in (sw.fuse, lambda f: f):
        buffer, kept = tensor([1.0, 2.0]), []
        found.append((wrap(lambda x, b=buffer, k=kept: function(x, b, k))(tensor([3.0, 4.0])), buffer, kept))
    assert_close(*found)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: randn(3, grad=True), "a leaf Variable"),
        (lambda: randn(4, grad=True)[1:], "a view of a leaf Variable"),
        (lambda: (randn(6, grad=True) * 2).chunk(2)[0], "cannot be modified inplace"),
        (lambda: randn(1).expand(3), "more than one element"),
        (lambda: randn(3).long(), "can't be cast"),
        (lambda: randn(1), "broadcast shape"),
        (torch.inference_mode()(lambda: randn(3)), "inference tensor"),
    ],
)
def test_after_an_error_nothing_has_been_written(backend, make, message):
    x = randn(3)
    before = x.clone()
    with pytest.raises(RuntimeError, match=message):
        sw.fuse(lambda x, y: y.mul_(x.add_(1)))(x, make())
    assert_equal(x, before)
    assert x._version == 0


def test_a_backward_that_needed_the_old_values_raises_or_has_them(backend):
    leaf = positive(3, grad=True)
    x = leaf.exp()
    sw.fuse(lambda x: x.add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()
    x = leaf * 1
    assert_close(torch.autograd.grad(sw.fuse(lambda x: x.mul_(x))(x).sum(), leaf)[0], 2 * leaf)


def test_forward_mode_goes_on_inside_no_grad(backend):
    def function(x):
        with torch.no_grad():
            scale = x.exp()
        return x * scale

    (x,) = doubles((3,))
    assert_close(torch.func.jvp(sw.fuse(function), (x,), (x,)), torch.func.jvp(function, (x,), (x,)))
    assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (sw.fuse(function), function)))


def test_explain_writes_nothing():
    x = torch.ones(64)
    assert sw.explain(sw.fuse(lambda x: x.mul_(2).add_(1)), x).forward_bytes == 2 * x.nbytes
    assert (x == 1).all()


def straight_through(out, x):
    y = (x.round() - x).detach()
    y += x
    return y * x


def filled_in_parts(out, x):
    out[:1] = x[:1] * 2
    out[1:] = x[1:] * 3
    return out


def asking(out, x):
    out.add_(x)
    return out * (2 if out.requires_grad else 3)


@pytest.mark.parametrize("function", [straight_through, filled_in_parts, asking])
def test_a_write_gives_a_tensor_its_history(backend, function):
    x = tensor([1.2, 2.0, 3.0], grad=True)
    results = [f(torch.zeros(3, device=DEVICE), x) for f in (sw.fuse(function), function)]
    assert_close(*((y, torch.autograd.grad(y.sum(), x)) for y in results))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_is_no_alias(backend, mode):
    with mode():
        x = tensor([[1.0, 2.0]])
        copies = sw.fuse(lambda x: (x.detach().clone(), x[0].clone(), x.mul_(2))[:2])(x)
    assert [y.flatten().tolist() for y in copies] == [[1, 2]] * 2


def test_results_are_split_only_by_the_written_tensors_behind_them(launches):
    x, y = (leaf * 1 for leaf in doubles((3,), (3,)))
    sw.fuse(lambda x, y: (x + 1, y + 1, x.mul_(2)))(x, y)
    assert len(launches) == 2


def test_the_checks_come_first_where_pytorch_runs_the_function(backend):
    def function(x, w, leaf):
        x.detach().add_(w)
        leaf.mul_(2)

    x = torch.zeros(3, device=DEVICE)
    with pytest.raises(RuntimeError, match="a leaf Variable"):
        sw.fuse(function)(x, positive(3, grad=True), positive(3, grad=True))
    assert not x.any()


def two_writes(x, y):
    x.add_(1)
    return y.mul_(3)


def untracked_write(x, y):
    with torch.no_grad():
        x.add_(y)
    return y * 3


@pytest.mark.parametrize(
    "function",
    [two_writes, untracked_write, lambda x, y: y * x.detach().add_(1), lambda x, y: (x.add_(1), y - y.sum())[1]],
)
def test_a_backward_does_not_enter_the_graph_of_another_written_tensor(backend, function):
    def gradients(function):
        torch.manual_seed(0)
        a, b = doubles((3,), (3,))
        function(a.exp(), b * 1).square().sum().backward()  # the backward of `exp` would raise
        return a.grad, b.grad

    assert_close(gradients(sw.fuse(function)), gradients(function))


@pytest.mark.parametrize("function", [lambda x, y: x.copy_(y * 2) + 1, lambda x, y: y.add_(x.zero_())])
def test_an_overwritten_tensor_costs_nothing_without_gradients(launches, function):
    x, y = randn(8), randn(8)
    assert other_work(lambda: sw.fuse(function)(x, y)) == [] and len(launches) == 1


def test_a_new_tensor_takes_a_batched_part(backend):
    def function(x):
        out = torch.zeros_like(x.T)
        out[1:] = x.T[:-1] * 2
        return out * 3

    (x,) = doubles((4, 3, 2))
    assert_close(*(value_and_gradients(torch.vmap(f), [x]) for f in (sw.fuse(function), function)))
