"""Views, `cat` and `stack` in fused functions: their launches, their splits, and their errors."""

import re

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from bench.cases import lstm
from stridewise.models.explanation import planned_calls

from .helpers import (
    DEVICE,
    assert_equal,
    check_against_float64,
    check_derivatives,
    doubles,
    other_work,
    positive,
    randn,
    tensor,
)


def rotate_half(x):
    x1, x2 = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    return torch.cat((-x2, x1), dim=-1)


def rotate_pairs(x):
    return torch.stack((-x[..., 1::2], x[..., 0::2]), dim=-1).flatten(-2)


def halves(q, cos, sin):
    return q * cos.unsqueeze(1) + rotate_half(q) * sin.unsqueeze(1)


def partial(q, cos, sin):
    width = cos.shape[-1]
    return torch.cat([halves(q[..., :width], cos, sin), q[..., width:]], dim=-1)


def interleaved(q, cos, sin):
    cos, sin = (x[:, None, :, : x.shape[-1] // 2].repeat_interleave(2, dim=-1) for x in (cos, sin))
    width = cos.shape[-1]
    rotated, passed = q[..., :width], q[..., width:]
    return torch.cat([rotated * cos + rotate_pairs(rotated) * sin, passed], dim=-1)


def deinterleaved(q, cos, sin):
    b, h, s, d = q.shape
    return halves(q.view(b, h, s, d // 2, 2).transpose(4, 3).reshape(b, h, s, d), cos, sin)


def swiglu(both):
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


ROTARIES = [(halves, 32), (partial, 8), (partial, 32), (interleaved, 32), (interleaved, 16), (deinterleaved, 32)]


@pytest.mark.parametrize(("function", "width"), ROTARIES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_rotary_is_one_launch_each_way_and_nothing_else(launches, function, width, dtype):
    q = randn(2, 5, 3, 32, dtype=dtype).transpose(1, 2).requires_grad_()
    inputs = q, randn(1, 5, width, dtype=dtype), randn(1, 5, width, dtype=dtype)
    check_against_float64(sw.fuse(function), function, inputs)
    assert len(launches) == 2
    seed = torch.ones_like(q)
    assert not other_work(lambda: torch.autograd.grad(sw.fuse(function)(*inputs), q, seed))


@pytest.mark.no_kernels
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "cohere", "glm", "phi3"])
def test_transformers_rotaries_as_they_are_written(family):
    rotary = pytest.importorskip(f"transformers.models.{family}.modeling_{family}").apply_rotary_pos_emb
    width = 32 if family in ("llama", "cohere") else 8
    inputs = [randn(2, heads, 5, 32, grad=True) for heads in (4, 2)] + [randn(2, 5, width), randn(2, 5, width)]
    with sw.backend("eager"):
        check_against_float64(sw.fuse(rotary), lambda *xs: rotary(*xs), inputs, roundings=64)
        assert str(sw.explain(sw.fuse(rotary), *inputs)).count("kernel map") == 2


@pytest.mark.parametrize(("heads", "calls"), [((8, 2), 1), ((2, 6), 1), ((3, 1), 1), ((6, 4), 2), ((16, 2), 2)])
@pytest.mark.parametrize(("function", "width"), [(halves, 32), (partial, 16), (interleaved, 32)])
def test_queries_and_fewer_keys_share_a_launch_that_reads_the_angles_once(launches, function, width, heads, calls):
    def both(q, k, cos, sin):
        return function(q, cos, sin), function(k, cos, sin)

    q, k = (randn(2, 5, count, 32).transpose(1, 2).requires_grad_() for count in heads)
    cos, sin = randn(1, 5, width), randn(1, 5, width)
    check_against_float64(sw.fuse(both), both, (q, k, cos, sin))
    assert len(launches) == calls + 2  # each has a backward of its own
    assert sum(launch.bytes for launch in launches) <= 4 * (q.nbytes + k.nbytes) + 2 * (calls + 2) * cos.nbytes
    check_against_float64(sw.fuse(both), both, (q, k, cos.requires_grad_(), sin.requires_grad_()))
    assert torch.autograd.grad(sw.fuse(both)(q, k, cos, sin)[1].sum(), q, allow_unused=True) == (None,)


def test_other_results_of_different_shapes_have_backwards_of_their_own():
    x, y, w = randn(4, 3, grad=True), randn(2, 3, grad=True), randn(3, grad=True)
    for result in sw.fuse(lambda x, y, w: (x * w, y * w))(x, y, w):
        result.sum().backward()
    assert_close(w.grad, x.sum(0) + y.sum(0))


def test_a_partial_rotary_passes_the_rest_through(backend):
    q = tensor([1.0, 2, 3, 4, 5, 6]).view(1, 1, 1, 6)
    rotated = sw.fuse(partial)(q, torch.zeros(1, 1, 4, device=DEVICE), torch.ones(1, 1, 4, device=DEVICE))
    assert rotated.flatten().tolist() == [-3, -4, 1, 2, 5, 6]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("count", [2, 4])
def test_interleaved_windows_share_wide_accesses(launches, dtype, count):
    def reverse(x):
        return torch.stack([x[:, place::count] + place for place in reversed(range(count))], -1)

    x = torch.randint(-100, 100, (5, 65), device=DEVICE).to(dtype)
    for view in (x[:, :64].contiguous(), x[:, 1:], x[:1, :1].expand(5, 64)):
        assert_equal(sw.fuse(reverse)(view), reverse(view))
    assert launches[0].access_bytes == (16 if count * dtype.itemsize <= 8 else 8)


def test_operands_that_rows_share_are_loaded_once_for_several(launches):
    inputs = randn(2, 6, 130, 64, grad=True), randn(1, 130, 64), randn(1, 130, 64)
    check_against_float64(sw.fuse(halves), halves, inputs)
    assert [launch.tiling.kind for launch in launches] == ["repeat", "repeat"]


def test_the_chunks_of_a_condition_get_their_sums_from_one_more_launch(launches):
    def gated(x, condition):
        shift, scale, gate = condition.unsqueeze(1).chunk(3, -1)
        return gate * (x * (1 + scale) + shift)

    check_against_float64(sw.fuse(gated), gated, [randn(2, 700, 32, grad=True), randn(2, 96, grad=True)])
    assert [launch.tiling.kind for launch in launches][1:] == ["sum_across", "finish"]


ONE_LAUNCH = {
    "gated": (swiglu, [(3, 8)]),
    "difference": (lambda u: u[1:] - u[:-1] ** 2, [(7,)]),
    "symmetric": (lambda a: (a + a.T).sin(), [(4, 4)]),
    "pairs": (lambda x: (x[:, None] - x[None]).square(), [(4, 3)]),
    "laplacian": (lambda u: u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] * u[1:-1, :-2] - 4 * u[1:-1, 1:-1], [(5, 6)]),
    "part": (lambda x: x[1, ::2].exp(), [(3, 6)]),
    "of an intermediate": (lambda x, w: (x * w).tanh().reshape(3, 2, 4).permute(2, 0, 1)[1:] * 2, [(6, 4), (4,)]),
    "sizes": (lambda x, y: x.view_as(y) * y.size(-1) / len(x) + x.numel() * x.ndim * y.dim(), [(2, 6), (3, 4)]),
    "as forms": (lambda x, y: x.expand_as(y).type_as(y) * y.reshape_as(y.mT).mT, [(3,), (3, 3)]),
    "stack": (lambda x, y: torch.stack([x * y, x + y, *y.unbind(0)[:1][0].expand(1, 2, 3)], 1), [(2, 3), (2, 3)]),
}


@pytest.mark.thorough(sample=3)
@pytest.mark.parametrize("name", ONE_LAUNCH)
def test_one_launch_forward_and_every_derivative(launches, name):
    function, shapes = ONE_LAUNCH[name]
    inputs = doubles(*shapes)
    assert_close(sw.fuse(function)(*inputs), function(*inputs))
    assert len(launches) == 1
    check_derivatives(sw.fuse(function), inputs)


def written_through_a_view(x):
    y = x * 2
    row = y[1]
    y[:, ::2].add_(x[:, 1::2].sin())
    return y, row * x[0]


SPLITS = {
    "shapes": (lambda x: (x.exp(), x[0] * 2), "another shape"),
    "uneven cat": (lambda x: torch.cat([x.flatten()[1:] * 2, x[0, :1]]).sin(), "`cat` .* equal pieces"),
    "order": (lambda x: (x * x).T.flatten()[3:12].sin(), "`T` .* no window follows"),
    "many views": (lambda x: sum(a * a for a in x.flatten()) * x, "too long to compile"),
    "write": (written_through_a_view, "`add_` .* part of a tensor"),
}


@pytest.mark.parametrize("name", SPLITS)
def test_what_does_not_fit_is_split_and_explained(name):
    (function, reason), inputs = SPLITS[name], doubles((7, 10))
    with sw.backend("eager"):
        check_derivatives(sw.fuse(function), inputs)
    if name != "many views":  # which takes long to compile
        check_against_float64(sw.fuse(function), function, inputs)
    (line,) = [line for line in str(sw.explain(sw.fuse(function), *inputs)).splitlines() if re.search(reason, line)]
    assert f"{__file__}:" in line


@pytest.mark.no_kernels
def test_long_chains_and_many_tensors_are_split_without_recursion():
    def smooth(u):
        for _ in range(150):
            u = (u[1:] + u[:-1]) * 0.5
        return u

    def shuffle(x):
        for _ in range(240):
            x = x.reshape(3, 5).T.flatten()[:]
        return x * 2

    many = doubles(*[(3,)] * 200)
    with sw.backend("eager"):
        check_against_float64(sw.fuse(smooth), smooth, doubles((160,)))
        check_against_float64(sw.fuse(shuffle), shuffle, doubles((15,)))
        for function in (lambda *xs: sum(xs), lambda *xs: [x * 2 for x in xs], lambda *xs: torch.stack(xs) * 2):
            check_against_float64(sw.fuse(function), function, many)


def test_results_alias_as_the_plain_functions_do(backend):
    def function(x):
        y = x * 2
        return x, x[1:], x.T.contiguous(), x.detach(), y, y, y.T, y.clone(), x.float(), x.reshape(-1)

    x = randn(3, 4, grad=True)
    same, rows, copied, detached, y, again, transposed, cloned, cast, flat = sw.fuse(function)(x)
    assert same is x and cast is x and again is y and not detached.requires_grad
    assert rows._base is x and flat._base is x and transposed._base is y and detached.data_ptr() == x.data_ptr()
    assert copied.data_ptr() != x.data_ptr() and cloned.data_ptr() != y.data_ptr()
    transposed.add_(1).relu_()
    assert_equal(y, (2 * x + 1).relu())
    assert_equal(torch.autograd.grad(y.sum(), x)[0], 2.0 * (y > 0))


def test_cat_promotes_and_keeps_a_shared_memory_format(backend):
    a, b = (randn(2, 4, 3, 3).contiguous(memory_format=torch.channels_last) for _ in range(2))
    for function in (
        lambda a, b: torch.cat([a, b * 2], 1),
        lambda a, b: torch.concat([a.half(), b.contiguous(), (a > 0)], axis=0),
        lambda a, b: torch.cat([a.flatten()[:0], b]),
        lambda a, b: (
            a.contiguous().to(memory_format=torch.channels_last) * b.clone(memory_format=torch.contiguous_format)
        ),
    ):
        assert_close(sw.fuse(function)(a, b), function(a, b), check_stride=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.view(5, 2),
        lambda x: x.T.view(-1),
        lambda x: (x.T * 2).view(-1),
        lambda x: x[3],
        lambda x: x[0, 0, 0],
        lambda x: x[::-1],
        lambda x: x.expand(2, 4),
        lambda x: x.permute(0, 0),
        lambda x: x.narrow(1, 2, 3),
        lambda x: x.split([1, 1]),
        lambda x: x.unflatten(1, (3, -1)),
        lambda x: x.size(2),
        lambda x: len(x[0, 0]),
        lambda x: x.repeat_interleave(-1, 0),
        lambda x: x + x.T,
        lambda x: torch.cat([x, x.T]),
        lambda x: torch.cat([x, x[0]]),
        lambda x: torch.cat([x, x], 2),
        lambda x: torch.cat([x[0, 0], x[0, 0]]),
        lambda x: torch.stack([x, x[1:]]),
        lambda x: torch.stack([x, x], 3),
    ],
)
def test_bad_shapes_raise_pytorchs_errors(function):
    x = positive(3, 4)
    with pytest.raises((RuntimeError, IndexError, ValueError, TypeError)) as theirs:
        function(x)
    for _ in range(2):
        with pytest.raises(theirs.type, match=re.escape(str(theirs.value))) as ours:
            sw.fuse(function)(x)
        assert ours.type is theirs.type


def test_builtins_compose_into_one_launch(launches):
    def step(x, bias, cell):
        h, cell = sw.lstm_gates(x + bias, cell)
        return sw.activate_slices(sw.glu(torch.cat([h, cell], -1), activation="silu"), ["tanh", None, "relu"] * 2) + 1

    def plain(x, bias, cell):
        h, cell = lstm(x + bias, cell)
        a, b, c = (h * F.silu(cell)).view(5, 2, 3).unbind(-1)
        return torch.stack([a.tanh(), b, c.relu()], -1).flatten(1) + 1

    check_against_float64(sw.fuse(step), plain, doubles((5, 24), (24,), (5, 6)))
    assert len(launches) == 2


def test_elements_of_a_cpu_tensor_are_passed_by_value_beside_a_gpus():
    def denoise(x, schedule, scale):
        return x * schedule[3].sqrt() + (1 - schedule)[2] * scale.to(x)

    schedule, scale = torch.rand(10, requires_grad=True), torch.tensor(2.0)
    (call,) = planned_calls(
        lambda *xs: sw.fuse(denoise)(torch.empty(64, device="cuda:0"), *xs), (schedule.detach(), scale), {}
    )
    (launch,) = call.forward.launches
    assert (len(launch.space.ports), len(launch.scalars)) == (2, 4)
    if DEVICE == "cuda":
        check_against_float64(sw.fuse(denoise), denoise, [randn(64, grad=True), schedule, scale])


@pytest.mark.parametrize("name", ["uneven cat", "write"])
def test_a_result_of_a_split_can_be_written_before_its_backward(backend, name):
    def function(x):
        y = torch.cat([x[:1] * 2, x[1:]]) if name == "uneven cat" else x * 2
        if name == "write":
            y[:1].mul_(3)
        return y, y[1:].exp()

    x, found = randn(50, grad=True), []
    for f in (sw.fuse(function), function):
        y, z = f(x)
        found.append(torch.autograd.grad(y.add_(1).sum() + z.sum(), x))
    assert_close(*found)


@pytest.mark.parametrize("dims", [None, -1])
def test_a_roll_has_pytorchs_strides(dims):
    x = randn(2, 3, 4, 5).cpu().contiguous(memory_format=torch.channels_last)
    with sw.backend("eager"):
        torch.testing.assert_close(sw.fuse(torch.roll)(x, 1, dims), x.roll(1, dims), check_stride=True)
