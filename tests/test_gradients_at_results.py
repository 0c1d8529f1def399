"""A hook, `retain_grad` or `autograd.grad` at a result sees every path that the plain function's would."""

import functools
import operator
import weakref

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import stridewise as sw

from .helpers import assert_equal, check_derivatives, compiled, doubles, randn


def feeds_another(x, w):
    h = x * 3
    return h, h.tanh()


def a_chain(x, w):
    h = x * w
    g = h.sin()
    return g * h, h, g, w.exp()


def beside_an_equal_value(x, w):
    return x * 3, (x * 3).tanh()


def both_read_and_equal(x, w):
    h = x * 3
    return h, h * (x * 3).cos()


def with_its_clone(x, w):
    h = x.sin()
    return h, h.clone()


def a_view(x, w):
    h = x * w
    row = h[0]
    return row, row.exp() + h[1], row[1:]


def a_view_of_an_argument(x, w):
    flat = x.view(-1)
    return flat, flat.tanh()


def written_in_between(x, w):
    h = x + w
    before = h + 1
    h.add_(x)
    return h, before, h.sin()


def cast_to_its_own_dtype(x, w):
    h = x * w
    return h, h.to(h.dtype).cos()


def a_statistic(x, w):
    mean = x.mean(-1, keepdim=True)
    return mean, (x - mean).sum(0).sin(), (x * w).sum(0).cos()


def add_and_norm(x, w):
    total = x + w
    return functional.rms_norm(total, (4,)), total


def an_argument(x, w):
    x.mul_(2).add_(w)
    return x, x.tanh()


def an_argument_and_its_old_values(x, w):
    old, top = x + 1, x[0]
    x[1:].add_(w[1:])
    return x, x.exp() * old, top


def a_view_of_a_written_argument(x, w):
    row = x[0]
    row.add_(w[0])
    return row, row.sin(), x


def an_argument_into_another(x, w):
    x.add_(1)
    w.add_(x.sin())
    return x, w, (x + w).sum()


FUNCTIONS = [
    feeds_another,
    a_chain,
    beside_an_equal_value,
    both_read_and_equal,
    with_its_clone,
    a_view,
    a_view_of_an_argument,
    written_in_between,
    cast_to_its_own_dtype,
    a_statistic,
    add_and_norm,
    an_argument,
    an_argument_and_its_old_values,
    a_view_of_a_written_argument,
    an_argument_into_another,
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_hooks_change_the_same_paths(backend, function):
    leaves = doubles((3, 4), (3, 4))

    def outcome(function):
        results = function(*(x * 1 for x in leaves))
        assert all(y.grad_fn for y in results)  # without this, PyTorch crashes at a hook on a view of a written tensor
        hooks = [y.register_hook(functools.partial(torch.mul, other=nth + 2)) for nth, y in enumerate(results)]
        total = sum(y.square().sum() for y in results)
        first = torch.autograd.grad(total, [*leaves, *results], create_graph=True, materialize_grads=True)
        for hook in hooks:
            hook.remove()
        second = torch.autograd.grad(sum(g.square().sum() for g in first[:2]), leaves, materialize_grads=True)
        return results, first, second, len({y.untyped_storage() for y in results})

    assert_close(outcome(sw.fuse(function)), outcome(function))


@pytest.mark.parametrize("wrap", [sw.fuse, compiled])
def test_a_hook_that_zeroes_a_gradient_stops_it(fresh_dynamo, wrap):
    (x,) = doubles((4,))
    h, y = wrap(lambda x: (h := x * 3, h.tanh()))(x)
    h.register_hook(torch.zeros_like)
    y.sum().backward()
    assert not x.grad.any()


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize("function", [feeds_another, a_statistic, an_argument])
def test_every_derivative(function):
    check_derivatives(lambda x, w: sw.fuse(function)(x * 1, w), doubles((2, 4), (2, 4)))


@pytest.mark.parametrize("function", [feeds_another, an_argument])
def test_a_result_that_is_read_again_may_still_be_written(function):
    def gradient(function):
        h, y = function(x * 1, w)
        h.mul_(2)
        return torch.autograd.grad((h + y).sum(), x)

    x, w = doubles((3, 4), (3, 4))
    assert_close(gradient(sw.fuse(function)), gradient(function))


def cloned(x, w):
    total = x + w
    return functional.rms_norm(total, (4,)), total.clone()


ONE_LAUNCH = {
    "a clone": (cloned, True),
    "no gradient": (add_and_norm, False),
    "no gradient for an argument": (an_argument, False),
    "compared": (lambda x, w: (h := x * w, h > 1), True),
    "detached": (lambda x, w: (h := x * w, h.detach() * x), True),
    "views": (lambda x, w: (h := x * w, h[0], h.T), True),
    "a cell": (lambda x, w: sw.lstm_gates(x, w[:, :1]), True),
}


@pytest.mark.parametrize(("function", "grad"), ONE_LAUNCH.values(), ids=ONE_LAUNCH)
def test_what_needs_no_node_of_its_own_is_one_launch(launches, function, grad):
    sw.fuse(function)(randn(3, 4, grad=grad), randn(3, 4, grad=grad))
    assert len(launches) == 1


def test_the_values_are_the_same_with_a_gradient_and_without():
    fused, x = sw.fuse(feeds_another), randn(256, dtype=torch.bfloat16)
    without = fused(x, None)
    assert_equal(fused(x.requires_grad_(), None), without)


def test_explain_gives_the_line_and_the_remedy():
    text = str(sw.explain(sw.fuse(feeds_another), randn(4, grad=True), None))
    assert "`tanh` at" in text and "clone()" in text


def test_a_view_from_before_a_write_no_longer_passes_its_gradient_through_its_parent(backend):
    def function(x):
        square = (x + 1).view(2, 2)
        before = square.flatten()
        square.mul_(2)
        return square, square * 3, before, before * 5, square[0], before[1:]

    def gradients(function):
        results = function(x)
        return torch.autograd.grad(sum(y.sum() for y in results), (x, *results))

    x = randn(4, grad=True)
    assert_close(gradients(sw.fuse(function)), gradients(function))


# PyTorch differentiates these from their saved results, so a second derivative passes a result's hooks.
ENDINGS = {name: operator.methodcaller(name) for name in ("exp", "exp2", "expm1", "sqrt", "rsqrt", "reciprocal", "tan")}
ENDINGS |= {
    **{name: operator.methodcaller(name) for name in ("tanh", "sigmoid", "exp_", "sigmoid_", "std", "norm")},
    **{name: operator.methodcaller(name, 1) for name in ("softmax", "log_softmax", "logsumexp", "std")},
    **{f"norm {p}": operator.methodcaller("norm", p, 1) for p in (1, 2, 3, 0.5, -1, torch.inf)},
    **{f"{name} in place": functools.partial(getattr(functional, name), inplace=True) for name in ("elu", "celu")},
    "elu": lambda h: functional.elu(h - 1),
    "selu in place": lambda h: functional.selu(h - 1, inplace=True),
    "softmin": lambda h: functional.softmin(h, 0),
    "std_mean": lambda h: torch.std_mean(h, 0),
    "hypot": lambda h: h.hypot(h.sin()),
    "copysign": lambda h: h.square().copysign(h - 1),
    "a power": lambda h: (h ** h.cos(), 2**h, h**0.5, h**-1, 1 / h),
    "beside an equal value": lambda h: (h.exp(), h.exp().sin(), h.exp().clone()),
    "read again": lambda h: (y := h.exp(), y * h),
    "two softmaxes": lambda h: (h.softmax(1), (-h).log_softmax(1)),
    "a view": lambda h: (y := h.tanh(), y.T),
    "a part": lambda h: (h[1:].exp_(), h)[1],
    "a cat": lambda h: torch.cat((h, h.sin())).exp(),
}


def hooked_derivatives(function, x, order=3):
    results = function(x)
    results = results if isinstance(results, tuple) else (results,)
    for nth, y in enumerate(results):
        y.register_hook(functools.partial(torch.mul, other=nth + 2))
    total, derivatives = sum(y.sin().sum() for y in results), []
    for _ in range(order):
        derivatives += torch.autograd.grad(total, x, create_graph=True)
        total = derivatives[-1].sin().sum()
    return derivatives


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_higher_derivatives_pass_the_hooks_that_pytorchs_do(ending):
    def function(x):
        return ending(x.sin() * 0.4 + 0.9)

    (x,) = doubles((3, 4))
    assert_close(hooked_derivatives(sw.fuse(function), x, 2), hooked_derivatives(function, x, 2))
    with sw.backend("eager"):
        assert_close(hooked_derivatives(sw.fuse(function), x), hooked_derivatives(function, x))


def test_they_pass_the_hooks_of_a_written_argument_and_of_a_built_in():
    (x,) = doubles((3, 4))
    for ours, plain in [
        (lambda x: sw.fuse(torch.exp_)(x * 1), lambda x: torch.exp_(x * 1)),
        (lambda x: sw.pow(2.0, x), lambda x: 2.0**x),
        (lambda x: sw.pow_(x.sigmoid() * 1, x), lambda x: (x.sigmoid() * 1).pow_(x)),
    ]:
        assert_close(hooked_derivatives(ours, x, 2), hooked_derivatives(plain, x, 2))


@pytest.mark.parametrize("batched", [False, True])
def test_they_pass_hooks_under_torch_func(batched):
    def second(function):
        def total(x):
            y = (torch.vmap(function) if batched else function)(x)
            y.register_hook(lambda g: g * 3)
            return y.sum()

        return torch.func.grad(lambda x: torch.func.grad(total)(x).sum())(x)

    (x,) = doubles((3, 4))
    assert_close(second(sw.fuse(lambda x: (x * 2).exp())), second(lambda x: (x * 2).exp()))


def test_such_a_result_is_not_kept_and_may_be_written():
    (x,) = doubles((5,))
    y = sw.fuse(lambda x: (x * 2).exp())(x)
    memory, total = weakref.ref(y.untyped_storage()), y.mul_(3).sum()
    del y
    assert memory() is None
    (slope,) = torch.autograd.grad(total, x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 12 * (x * 2).exp())


@pytest.mark.parametrize("wrap", [sw.fuse, compiled])
@pytest.mark.parametrize("function", [lambda x: (x * 2).sin(), lambda x: x * x.square().sum().rsqrt()])
def test_a_second_derivative_that_avoids_a_result_calls_none_of_its_hooks(fresh_dynamo, wrap, function):
    def second(function):
        (y := function(x)).register_hook(lambda g: g * 3)
        return torch.autograd.grad(torch.autograd.grad(y.sum(), x, create_graph=True)[0].square().sum(), x)

    (x,) = doubles((300,))
    assert_close(second(wrap(function)), second(function))
