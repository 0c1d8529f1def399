"""A new size repeats the arithmetic of an earlier one, and must give all that planning it afresh would."""

import collections
import functools
import math
import random
import tracemalloc

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from stridewise import cache
from stridewise.fusion import builtin, recording, schedules
from stridewise.kernels import compiler, fitting
from stridewise.sizes import gcd, opaque, replayed, replays

from .helpers import DEVICE, compiled, doubles, positive, value_and_gradients


def gated(x, w):
    gate, up = F.rms_norm(x + 1, w.shape, w).chunk(2, -1)
    return F.silu(gate) * up


def rotary(x, w):
    heads = (x * w).view(x.shape[0], -1, 8).transpose(0, 1)
    return heads * 2 + torch.cat([-heads[..., 4:], heads[..., :4]], -1)


FUNCTIONS = {  # of rows of 16, and one more row
    "gated": gated,
    "rotary": rotary,
    "mean over the rows": lambda x, w: (x * w).var(0) + x.mean(),
    "softmax along the rows": lambda x, w: (x * w).softmax(0),
    "shifted": lambda x, w: (x[1:] - x[:-1]) * w,
    "flattened": lambda x, w: (x + w).view(x.shape[0] * x.shape[1]).sin(),
    "reshaped like another": lambda x, w: (
        (x.flatten().cumsum(0) if torch.compiler.is_compiling() else x).view(x.size()) * w
    ),
    "square": lambda x, w: (x[:, :1] * x[:, 1]).softmax(-1) * w[0],
}
# Their sizes or their number of results change in steps.
IRREGULAR = {
    "cut short": lambda x, w: x[:9] * w,
    "halves": lambda x, w: torch.cat([part.sum(0) * w for part in x.chunk(2)]),
    "pieces": lambda x, w: sum(part.amax(0) for part in (x * w).split(12)),
    "grown": lambda x, w: torch.cat([x, w[None] * 2]).exp(),
    "strided": lambda x, w: x[::3].T.flatten()[2:] * w[0],
    "by its length": lambda x, w: x * w if len(x) % 3 else (x / len(x)) + w,
    "written": lambda x, w: (x * w)[-1].add_(1),
}


@pytest.fixture
def work(monkeypatch):
    """Counts of what a new size should not need."""
    counts = collections.Counter()

    def counted(name, function, *args, **kwargs):
        counts[name] += 1
        return function(*args, **kwargs)

    for module, name in [(fitting, "plan"), (schedules, "lower"), (recording, "Builder")]:
        monkeypatch.setattr(module, name, functools.partial(counted, name, getattr(module, name)))
    cache.clear()
    yield counts
    cache.clear()


@pytest.fixture
def arguments(monkeypatch):
    """The kernel, grid and arguments of each launch. None is run."""
    made = []

    def note(variant, programs, geometry, pointers, scalars):
        made.append((variant, programs, geometry, [(x.shape, x.stride(), x.dtype) for x in pointers], scalars))

    def starter(launch, device):
        return functools.partial(note, compiler.variant(launch, False), launch.tiling.programs, launch.geometry)

    monkeypatch.setattr(compiler, "starter", starter)
    cache.clear()
    yield made
    cache.clear()


def step(function, rows, width=16, dtype=torch.float32):
    x, w = (torch.empty(shape, dtype=dtype, device=DEVICE, requires_grad=True) for shape in ((rows, width), (width,)))
    torch.autograd.grad(y := function(x, w), (x, w), torch.empty_like(y))


@pytest.mark.thorough(sample=10)
@pytest.mark.parametrize("name", FUNCTIONS | IRREGULAR)
def test_values_and_gradients_at_changing_sizes(backend, name):
    plain = (FUNCTIONS | IRREGULAR)[name]
    fused = sw.fuse(plain)
    for rows in (20, 24, 16, 8, 9, 2, 33, 3, 12, 13, 32):
        inputs = doubles((rows, 16), (16,))
        assert_close(value_and_gradients(fused, inputs), value_and_gradients(plain, inputs))


@pytest.mark.thorough(sample=3)
@pytest.mark.no_kernels
@pytest.mark.parametrize("name", FUNCTIONS | {"both sides": None})
def test_a_replay_launches_what_a_fresh_plan_would(arguments, name):
    rng, function = random.Random(0), sw.fuse(FUNCTIONS.get(name, lambda x, w: F.layer_norm(x * w, w.shape) + x))
    largest = 9 if name == "square" else 14
    widths = [16] * 40 if name in FUNCTIONS else [rng.choice([8, 77, 200, 768, 1001]) for _ in range(40)]
    sizes = [(1 + math.ceil(2 ** rng.uniform(0, largest)), width) for width in widths]
    for size in sizes:
        step(function, *size, torch.bfloat16)
    by_replays = list(arguments)
    arguments.clear()
    for size in sizes:
        cache.clear()
        step(function, *size, torch.bfloat16)
    assert by_replays == arguments


@pytest.mark.no_kernels
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("wrap", [sw.fuse, functools.partial(compiled, dynamic=True)], ids=["fuse", "backend"])
def test_most_new_lengths_are_not_lowered_or_planned(fresh_dynamo, arguments, work, wrap, name):
    function = wrap(FUNCTIONS[name])
    for rows in range(300, 340):
        step(function, rows)
    work.clear()
    for rows in range(340, 400):
        step(function, rows)
    assert arguments and work["lower"] == work["Builder"] == 0 and work["plan"] <= 12


@pytest.mark.no_kernels
def test_a_second_pass_over_many_lengths_plans_nothing_and_memory_is_bounded(monkeypatch, work):
    def starter(launch, device):
        return functools.partial(lambda *_: None, launch.geometry)

    monkeypatch.setattr(compiler, "starter", starter)
    monkeypatch.setattr(cache.FOR_ONE_SIZE, "kilobytes", 1 << 11)  # which holds under a hundred lengths
    function, held = sw.fuse(gated), []
    for rows in range(1, 1001):
        step(function, rows)
    work.clear()
    tracemalloc.start()
    try:
        for rows in range(1, 1001):
            step(function, rows)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert not work and max(held) < 2 * cache.FOR_ONE_SIZE.kilobytes * 1024


def test_a_size_that_a_view_refuses_raises_at_its_line(backend):
    function = sw.fuse(lambda x: x.view(-1, 4)[2] * 2)
    for length in (16, 20, 24):
        assert function(positive(length)).shape == (4,)
    with pytest.raises(RuntimeError, match="invalid for input of size 18"):
        function(positive(18))
    with pytest.raises(IndexError, match="out of bounds"):
        function(positive(8))


@pytest.mark.parametrize("mode", [torch.enable_grad, lambda: torch.device(DEVICE)], ids=["plain", "under a mode"])
def test_a_static_graph_opens_no_recording_after_its_first_call(fresh_dynamo, monkeypatch, mode):
    layer, x = torch.nn.Linear(16, 48, device=DEVICE), positive(4, 16)

    @compiled
    def model(x):
        query, key, value = layer(x.sin() * 2).chunk(3, -1)
        return (query @ key.T @ value).tanh().sum()

    with mode():
        model(x).backward()
        monkeypatch.setattr(builtin, "begin", lambda *_: pytest.fail("a recording was opened"))
        model(x).backward()


@pytest.mark.no_kernels
class TestReplays:
    def test_arithmetic_comparisons_and_opaque_calls_follow_the_sizes(self):
        def function(shape):
            calls.append(shape)
            rows, width = shape
            tile = 1 << (rows - 1).bit_length() if rows < 100 else 128
            return [-(-rows // tile), gcd(rows * width, 16), {"mean": 1 / rows}, opaque(divmod, rows, 7)]

        key, calls, shapes = object(), [], [(rows, 6) for rows in range(14, 200)]
        found = [replayed(key, function, shape) for shape in shapes]
        assert len(calls) <= len(shapes) // 20 and found == list(map(function, shapes))

    def test_a_function_that_pins_its_size_stays_right_and_stops_being_traced(self):
        def function(size):
            kinds.append(type(size))
            return sum(range(size))

        key, kinds = object(), []
        assert all(replayed(key, function, n) == n * (n - 1) // 2 for n in range(2, 100))
        assert set(kinds[-50:]) == {int}

    def test_a_symbolic_size_inside_an_unknown_object_cannot_be_used(self):
        key = object()
        for size in (5, 6):
            leaked = replayed(key, lambda size: lambda: size + 1, size)
        with pytest.raises(RuntimeError, match="kept after its trace"):
            leaked() * 2

    def test_code_that_cannot_take_symbolic_sizes_runs_plainly(self, monkeypatch):
        monkeypatch.setattr(replays, "TRACING_ERRORS", (Exception,))
        key = object()
        assert [replayed(key, lambda size: size ^ 1, n) for n in (4, 6, 9)] == [5, 7, 8]


@pytest.mark.no_kernels
def test_the_cache_drops_what_has_not_been_used_for_longest():
    section = cache.Section(1, cache.Budget(10))
    section.put("used", 1), section.put("unused", 2)
    for number in range(30):
        assert section.put(number, number) == number and section.find("used") == 1
    assert section.find("unused") is None and section.find(29) == 29


CHANGES = {
    "strides": lambda x: x.T.contiguous().T,
    "address": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "dtype": torch.Tensor.double,
    "shape": lambda x: x[:3],
    "lazy negation": torch._neg_view,
    "number": lambda x: 2.5,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_repeated_signature_does_not_hide_a_change(name):
    x, other, seed = positive(8, 16, grad=True), positive(8, 16), positive(8, 16)
    for _ in range(3):
        torch.autograd.grad(sw.mul(x, other), x, seed)
    changed = CHANGES[name](other)
    if name == "shape":
        with pytest.raises(RuntimeError, match="must match the size"):
            sw.mul(x, changed)
        return
    assert_close(sw.mul(x, changed), x * changed)
    if name != "number":
        assert_close(torch.autograd.grad(sw.mul(x, other), x, changed)[0], (changed * other).float())


def test_a_number_of_parts_that_changes_with_the_size_is_not_carried_over(backend):
    def first(x):
        counts.append(len(parts := x.split(12)))
        return parts[0]

    counts, lengths = [], [20, 22, 30, 32, 34, 21, 50, 52, 54, 33]
    for length in lengths:
        sw.fuse(first)(positive(length))
    assert counts == [math.ceil(length / 12) for length in lengths]


def test_a_reshape_that_copies_at_some_sizes_and_is_a_view_at_others(backend):
    def function(x, looks):
        state[: x.shape[0], : x.shape[1]].reshape(-1).add_(1)
        return x * 2 + (state.cumsum(0)[-1, 0].item() if looks else 0)

    state, fused = torch.zeros(9, 8, device=DEVICE), sw.fuse(function)
    for shape in ((2, 5), (3, 8), (4, 8)):
        fused(positive(*shape), False)
    state.zero_()
    assert (fused(torch.ones(6, 8, device=DEVICE), True) == 8).all()


def test_a_route_that_is_not_taken_raises_nothing(backend):
    function = sw.fuse(lambda x, y: y[:: x.shape[0]] * 2 if x.numel() else y + 1)
    assert [len(function(positive(size), positive(20))) for size in (4, 5, 6, 0)] == [5, 4, 4, 20]


def test_a_number_and_a_tensor_without_dimensions_do_not_share_a_derivative(backend):
    function, two = sw.fuse(lambda x, scale: (x * scale).sin()), torch.tensor(2.0, dtype=torch.float64, device=DEVICE)
    for scale, start in ((two, 0), (two, 1), (2.0, 0)):
        x = doubles((4,))[0].detach()[start : start + 3].requires_grad_()
        (slope,) = torch.autograd.grad(function(x, scale).sum(), x, create_graph=True)
        assert_close(torch.autograd.grad(slope.sum(), x)[0], -4 * (2 * x).sin())
