"""Draws inside `fuse`: their rates and independence, and that a backward draws the same again."""

import math

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.formula.random import random_bits

from .helpers import DEVICE, assert_equal, check_derivatives, doubles, positive, saved_by, tensor

dropout = sw.fuse(F.dropout)


def seeded(function, *inputs):
    torch.manual_seed(5)
    return function(*inputs)


def is_rate(events, rate):
    return abs(events.double().mean() - rate) < 4.5 * math.sqrt(rate * (1 - rate) / events.numel())


def test_the_generator_is_philox():
    """The known answer for a zero key and counter, from Random123's test vectors."""
    words = random_bits(32, torch.tensor(0), torch.arange(4))
    assert words.tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_the_rate_and_independence(p):
    x, twice = torch.ones(400, 500, device=DEVICE), sw.fuse(lambda x: (F.dropout(x, p), F.dropout(x, p)))
    with sw.backend("auto"):
        (a, b), (c, _) = twice(x), twice(x)
    assert_close(a.unique(), tensor([0, 1 / (1 - p)]))
    a, b, c = a == 0, b == 0, c == 0
    assert is_rate(a, p) and is_rate(a & b, p * p) and is_rate(a & c, p * p)
    for gap in (1, 2, 4, 8, 500):
        first, second = a.flatten()[: 200000 // (2 * gap) * 2 * gap].view(-1, 2, gap).unbind(1)
        assert is_rate(first & second, p * p)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.dropout(x, 0.4),
        lambda x: F.dropout(x, 0.4).T[1:] * 2,
        lambda x: F.dropout(x, 0.4).softmax(1),
        lambda x: torch.rand_like(x) + torch.rand_like(x, dtype=torch.float32) + torch.rand_like(x.bfloat16()),
        lambda x: x * torch.bernoulli(x / 2) + F.rrelu(-x, training=True),
    ],
)
def test_every_backend_and_layout_draws_the_same(function):
    x, fused = positive(13, 24, dtype=torch.float64), sw.fuse(function)
    with sw.backend("eager"):
        wanted = seeded(fused, x)
    assert_close(seeded(fused, x), wanted)
    assert_close(seeded(fused, x.T.contiguous().T), wanted)
    assert not torch.equal(fused(x), wanted)


def test_no_mask_is_saved_and_the_backward_draws_it_again(backend):
    x = positive(16, 24, grad=True)
    assert saved_by(dropout, x) == []
    y, seed = dropout(x), positive(24, 16).T
    assert_equal(torch.autograd.grad(y, x, seed)[0], (y != 0) * seed * 2)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    x, fused = positive(50, grad=True), sw.fuse(lambda x: F.dropout(x * x, 0.5) * x)
    y = checkpoint(fused, x, use_reentrant=reentrant)
    torch.rand(3, device=DEVICE)
    y.sum().backward()
    assert_close(x.grad, 3 * y / x)


def test_derivatives_of_any_order():
    fused = sw.fuse(lambda x, w: F.layer_norm(F.dropout(x.sin(), 0.3) + x, w.shape, w))
    with sw.backend("eager"):
        inputs = doubles((3, 5), (5,))
        assert torch.autograd.gradgradcheck(lambda *t: seeded(fused, *t), inputs, check_fwd_over_rev=True)
        check_derivatives(sw.fuse(lambda x, w: F.dropout(x, 0.3, False) * w), inputs)


def test_vmap_follows_its_randomness(backend):
    x = torch.ones(2, 64, device=DEVICE)
    assert torch.equal(*torch.vmap(dropout, randomness="same")(x))
    assert not torch.equal(*torch.vmap(dropout, randomness="different")(x))


def test_edges(backend, launches):
    x = positive(40)
    assert dropout(x, 0.5, False) is x and dropout(x, 0.0) is x and sw.fuse(torch.nn.Dropout2d().eval())(x) is x
    assert not launches
    assert_equal(dropout(x, 1.0), torch.zeros_like(x))
    assert dropout(x, inplace=True) is x and 0 < x.count_nonzero() < 40
    with pytest.raises(ValueError, match="between 0 and 1"):
        dropout(x, 1.5)


def test_uniform_halves_are_rounded_as_pytorchs_are():
    with sw.backend("auto"):
        u = sw.fuse(torch.rand_like)(torch.empty(100000, dtype=torch.bfloat16, device=DEVICE))
    assert u.max() == 1 - 2**-8 and is_rate(u < 0.25, 0.25) and is_rate(u == 0, 2**-9)
    assert is_rate((u > 0) & (u < 2**-8), 2**-8)


@pytest.mark.parametrize("p", [5e-6, 0.999995])
def test_rates_below_one_in_65536(p):
    x = torch.ones(1 << 18)
    with sw.backend("eager"):  # on the CPU, where millions of draws are quick. Every backend draws the same
        dropped = torch.cat([dropout(x, p) == 0 for _ in range(24)])
    assert is_rate(dropped, p)


def test_a_seed_set_between_two_draws_counts(backend):
    @sw.fuse
    def twice(x, seed):
        torch.manual_seed(1)
        first = F.dropout(x)
        torch.manual_seed(seed)
        return first, F.dropout(x)

    x = positive(200)
    assert torch.equal(*twice(x, 1)) and not torch.equal(*twice(x, 2))


def test_draws_have_pytorchs_strides(backend):
    x = positive(4, 6).T / 2
    for function in (F.dropout, torch.rand_like, torch.bernoulli, lambda x: F.rrelu(x, training=True), F.rrelu):
        assert sw.fuse(function)(x).stride() == function(x).stride()


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    x, graph = torch.ones(1000, device=DEVICE), torch.cuda.CUDAGraph()
    dropout(x)
    with torch.cuda.graph(graph):
        y = dropout(x)
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(y.clone())
    assert not torch.equal(*masks)
