"""Where the backend's view of one graph is not the whole story: state, later calls, and what Dynamo leaves out."""

import weakref

import pytest
import torch
from torch import nn
from torch import no_grad as frozen
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.dynamo import attention

from .helpers import DEVICE, REAL_GPU, assert_equal, compiled, doubles, randn, saved_by, value_and_gradients

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def symbolic_split_sizes(wrap):
    def function(x, n, m):
        q, k = layer(x).split([n, m], -1)
        return q @ q.T + 2 * (k @ k.T)

    layer, run = nn.Linear(6, 8, device=DEVICE), wrap(function)
    return [run(randn(3, 6), n, 8 - n) for n in (3, 4, 5)]


def a_buffer_that_the_next_call_updates(wrap):
    def function(x):
        mean.data.lerp_(x.detach().mean(0), 0.5)
        return (x - mean).square().sum()

    mean, x, run = randn(8), randn(4, 8, grad=True), wrap(function)
    return torch.autograd.grad(run(x) + run(x + 5), x)


def statistics_that_the_next_call_updates(wrap):
    norm, (x,) = nn.BatchNorm1d(8, device=DEVICE).double(), doubles((4, 8))
    run = wrap(lambda x: (norm(x) + (x - norm.running_mean).square()).sum())
    return torch.autograd.grad(run(x) + run(x + 5), x)


def statistics_inside_a_checkpoint(wrap):
    norm, (x,) = nn.BatchNorm1d(8, device=DEVICE).double(), doubles((4, 8))
    y = wrap(lambda x: checkpoint(norm, x, use_reentrant=False))(x)
    return torch.autograd.grad(y.sin().sum(), x), norm.state_dict()


def a_table_that_a_lookup_rescales(wrap):
    def function(w, b):
        table = w * 3
        return (table + b).sin(), F.embedding(torch.arange(3, device=DEVICE), table, max_norm=1.0)

    results = wrap(function)(randn(8, 8), b := randn(8, grad=True))
    return results, torch.autograd.grad(results[0].sum(), b)


def a_shape_that_changes_later(wrap):
    def function(x, mask):
        h = x * 2
        y = mask.expand_as(h) + 1
        h.t_().unsqueeze_(0)
        return y, h

    return wrap(function)(*doubles((4, 8), (8,)))


def a_written_tensor_with_gaps(wrap):
    return wrap(lambda x: x.new_empty_strided((2, 2), (4, 1)).copy_(x))(randn(2, 2)).stride()


def losses_that_a_detach_separates(wrap):
    def function(x, a, b):
        h = (x * a).tanh()
        return h.square().sum(), (h.detach() * b).sin().sum()

    weights = doubles((4,), (4,))
    return [torch.autograd.grad(y, w) for y, w in zip(wrap(function)(randn(4), *weights), weights, strict=True)]


def a_target_made_in_inference_mode(wrap):
    with torch.inference_mode():
        target = randn(4)
    x = randn(4, grad=True)
    return torch.autograd.grad(wrap(lambda x, t: (x - t).square().mean())(x, target), x)


def an_operation_that_autocast_narrows(wrap):
    run, results = wrap(nn.PReLU(device=DEVICE)), []
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(DEVICE, dtype):
            results.append(run(randn(4, 8)))
    return results


def tangents_made_inside(wrap):
    def function(x, w, b):
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x.detach(), x.detach() + 1)
            q, k = F.linear(dual, w, b).chunk(2, -1)
            return *forward_ad.unpack_dual(q @ k.T), *forward_ad.unpack_dual(dual.sin() * 2)

    return wrap(function)(*doubles((4, 8), (8, 8), (8,)))


def a_buffer_that_the_caller_updates(wrap):
    buffer, x = randn(8), randn(4, 8, grad=True)
    y = wrap(lambda x: (x * buffer.clone()).tanh().sum())(x)
    buffer.data.mul_(3)
    return torch.autograd.grad(y, x)


def a_step_of_the_optimizer_before_the_backward(wrap):
    p, x = randn(8, grad=True), randn(4, 8, grad=True)
    y, p.grad = wrap(lambda x: (x + p).tanh().sum())(x), randn(8)
    torch.optim.SGD([p], lr=1, fused=True).step()
    return torch.autograd.grad(y, (x, p))


def a_residual_that_the_caller_adds_in_place(wrap):
    (x,) = doubles((4, 8))
    h = x * 2
    h += wrap(lambda h: F.silu(h + 1) * (h.flip(0) - 1).chunk(2, -1)[0].sum())(h)
    (slope,) = torch.autograd.grad(h.sin().sum(), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), x)


def arguments_that_alias_only_in_the_second_call(wrap):
    def function(a, b):
        y = (a + 1).sin()
        b.mul_(2)
        return y * (a + 2)

    (x,), run, found = doubles((8,)), wrap(function), []
    for aliased in (False, True):
        h = x * 2
        found.append(torch.autograd.grad(run(h, h.view(8) if aliased else x * 3).sum(), x))
    return found


def logits_that_the_caller_scales(wrap):
    def function(x, w):
        logits = x @ w
        return F.cross_entropy(logits, torch.arange(4, device=DEVICE)), logits

    leaves = doubles((4, 8), (8, 300))
    loss, logits = wrap(function)(*leaves)
    logits /= 3
    slopes = torch.autograd.grad(loss + logits.sin().sum(), leaves, create_graph=True)
    return slopes, torch.autograd.grad(slopes[0].square().sum(), leaves)


def a_copy_that_is_a_view_with_the_real_strides(wrap):
    def function(a, b):
        q = a // b + 1
        q.T.contiguous().zero_()
        return q

    return wrap(function)(randn(8, 4).T, randn(8))


def a_view_with_the_real_strides_that_the_caller_writes(wrap):
    def function(a, b, x):
        q = a // b + 1
        return q.T.reshape(-1), (q + x).sin()

    flat, y = wrap(function)(randn(8, 4).T, randn(8), x := randn(8, grad=True))
    flat.zero_()
    return torch.autograd.grad(y.sum(), x)


def a_checkpoint_that_is_given_a_size(wrap):
    run = wrap(lambda x: checkpoint(torch.sin, x, use_reentrant=False).tanh().sum() / x.shape[0])
    return [torch.autograd.grad(run(x), x) for x in doubles((4, 3), (5, 3))]


def one_of_two_results_reshaped_in_place(wrap):
    def function(x):
        values, indices = (x * 2).max(0, keepdim=True)
        indices.squeeze_(0)
        return values + 1, indices

    return wrap(function)(randn(4, 3))


def a_nested_region(wrap):
    block = torch.compiler.nested_compile_region(lambda x, w: (x @ w).tanh() + x)
    leaves = doubles((4, 3), (3, 3))
    y = wrap(lambda x, w: block(block(x, w), w).sin())(*leaves)
    slopes = torch.autograd.grad(y.sum(), leaves, create_graph=True)
    return y, slopes, torch.autograd.grad(slopes[0].square().sum(), leaves)


def an_input_that_only_another_result_saves(wrap):
    def function(x, y):
        h = x.sin() * 2
        return h + 1, h * y, (y.sin() > 0) * h

    x, y = doubles((4,), (4,))
    first, _, third = wrap(function)(x, y)
    y.detach().mul_(2)
    return torch.autograd.grad(first.sum() + third.sum(), x)


def a_hook_on_a_result_that_gets_no_gradient(wrap):
    seen, (x,) = [], doubles((4,))
    first, second = wrap(lambda x: ((h := x.sin()) * 2, h.relu()))(x)
    second.register_hook(lambda g: seen.append(g * 2))
    return torch.autograd.grad(first.sum(), x), len(seen)


def a_masked_activation_with_two_readers(wrap):
    def function(x, z, w, mask):
        h, s = x.relu(), x.sigmoid()
        return h.masked_fill(mask, 0) @ w + h @ w + torch.where(mask, s, s + z) @ w

    leaves = [randn(*shape, grad=True) for shape in [(4, 8), (4, 8), (8, 8)]]
    return torch.autograd.grad(wrap(function)(*leaves, randn(4, 8) > 0).sum(), leaves)


def an_activation_that_is_also_cast_to_integers(wrap):
    x, w = randn(4, 8, grad=True), randn(8, 8)
    y = wrap(lambda x: (h := x.relu()) @ w + h.long().cumsum(0))(x)
    return y, torch.autograd.grad(y.sum(), x)


def a_guarded_root_of_a_half(wrap):
    def function(x, scale):
        y = x * scale
        return torch.where(y >= 1, (y - 1).sqrt(), 0)

    scale = (torch.rand(4096) + 0.5).to(DEVICE, torch.bfloat16)
    return wrap(function)(1 / scale, scale)


def a_half_beside_its_whole_part(wrap):
    return wrap(lambda x: (y := x.cos(), y.floor(), y.frac()))(torch.full((2,), 0.01, device=DEVICE).half())


def a_compensated_sum_of_halves(wrap):
    def step(p, c, u):
        y = u + c
        s = p + y
        c.copy_(y - (s - p))
        p.copy_(s)

    run, (p, c, u) = wrap(step), (torch.full((2,), x, device=DEVICE).bfloat16() for x in (1, 0, 2**-13))
    for _ in range(64):
        run(p, c, u)
    return p.float()


def a_hook_on_a_result_that_feeds_another(wrap):
    x = randn(4, grad=True)
    h, y = wrap(lambda x: (h := x * 3, h.tanh()))(x)
    h.register_hook(torch.zeros_like)
    return torch.autograd.grad(y.sum(), x)


def two_losses_and_their_mean(wrap):
    def function(x, y):
        a, b = (x * 2).sin().sum(), (y * 2).cos().sum()
        return a, b, (a + b).mean().detach()

    leaves = doubles((4,), (4,))
    return [torch.autograd.grad(y, x) for y, x in zip(wrap(function)(*leaves), leaves, strict=False)]


def a_backward_for_each_row(wrap):
    x = randn(3, 4, grad=True)
    return [torch.autograd.grad(row.sum(), x) for row in wrap(lambda x: (x + 1).unbind())(x)]


def two_heads_on_one_value(wrap):
    def function(x, z, w):
        h = x + 1
        return h.sin(), (h + z @ w).cos()

    x, z, w = doubles((4, 4), (4, 4), (4, 4))
    first, second = wrap(function)(x + 2, z, w)
    return torch.autograd.grad(first.sum(), (x, w), materialize_grads=True), torch.autograd.grad(second.sum(), (x, w))


def a_hook_among_symbolic_sizes(wrap):
    def function(x):
        h = checkpoint(torch.sin, x, use_reentrant=False) * 3
        h.register_hook(lambda g: g * 2)
        return h.cos()

    run = wrap(function)
    return [torch.autograd.grad(run(x).sum(), x) for x in doubles((4,), (5,))]


SCENARIOS = [symbolic_split_sizes, a_buffer_that_the_next_call_updates, statistics_that_the_next_call_updates]
SCENARIOS += [statistics_inside_a_checkpoint, a_table_that_a_lookup_rescales, a_shape_that_changes_later]
SCENARIOS += [a_written_tensor_with_gaps, losses_that_a_detach_separates, a_target_made_in_inference_mode]
SCENARIOS += [an_operation_that_autocast_narrows, tangents_made_inside, a_buffer_that_the_caller_updates]
SCENARIOS += [a_step_of_the_optimizer_before_the_backward, a_residual_that_the_caller_adds_in_place]
SCENARIOS += [arguments_that_alias_only_in_the_second_call, logits_that_the_caller_scales]
SCENARIOS += [a_copy_that_is_a_view_with_the_real_strides, a_view_with_the_real_strides_that_the_caller_writes]
SCENARIOS += [a_checkpoint_that_is_given_a_size, one_of_two_results_reshaped_in_place, a_nested_region]
SCENARIOS += [an_input_that_only_another_result_saves, a_hook_on_a_result_that_gets_no_gradient]
SCENARIOS += [a_masked_activation_with_two_readers, an_activation_that_is_also_cast_to_integers]
SCENARIOS += [a_guarded_root_of_a_half, a_half_beside_its_whole_part, a_compensated_sum_of_halves]
SCENARIOS += [a_hook_on_a_result_that_feeds_another, two_losses_and_their_mean, a_backward_for_each_row]
SCENARIOS += [two_heads_on_one_value, a_hook_among_symbolic_sizes]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_like_the_uncompiled_function(scenario):
    assert_close(*((torch.manual_seed(0), scenario(wrap))[1] for wrap in (compiled, lambda function: function)))


def test_a_copy_is_stored_by_the_regions_kernel_and_only_where_pytorch_saves_none(launches):
    x = randn(64, grad=True)
    for function, is_copied in [(lambda x: (x + 1).sin(), True), (lambda x: x.sin() + 1, False)]:
        run = compiled(function)
        run(x), launches.clear()
        (saved,) = saved_by(run, x)
        assert (saved.data_ptr() != x.data_ptr()) == is_copied and len(launches) == 1
        assert "Clone" not in type(saved.grad_fn).__name__


def test_a_result_that_is_dropped_frees_what_only_its_backward_reads():
    def function(x, w):
        h = (x @ w).sin()
        return h * 2, h.cos()

    def note(x):
        memory.append(weakref.ref(x.untyped_storage()))
        return x

    memory, run = [], compiled(function)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        kept, dropped = run(randn(4, 8, grad=True), randn(8, 8))
    del dropped
    kept.sum().backward()
    assert memory and all(storage() is None for storage in memory)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(512, 512, device=DEVICE)

    def forward(self, h):
        h += self.layer((h + 1).sin())
        return h


def test_a_write_in_place_across_the_cuts_that_ddp_makes():
    model, x = nn.Sequential(nn.Linear(8, 512, device=DEVICE), Residual(), Residual(), Residual()), randn(2, 8)
    wanted = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        parallel = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        with parallel.no_sync():
            compiled(parallel)(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_close([p.grad for p in model.parameters()], list(wanted), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("requested", ["triton", "eager"])
def test_work_runs_on_the_stream_of_its_block(requested):
    def function(x, fails):
        h = (x + 1).sin()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = note_stream(h.cos() * 2, fails)
        torch.cuda.current_stream().wait_stream(side)
        return note_stream(y * h, False)

    side, main, x = torch.cuda.Stream(), torch.cuda.current_stream(), randn(64)
    STREAMS.clear()
    with sw.backend(requested):
        assert_close(compiled(function, fullgraph=True)(x, False), function(x, False))
        assert [side, main] * 2 == STREAMS
        with pytest.raises(ValueError, match="on purpose"):
            compiled(function, fullgraph=True)(x, True)
    assert torch.cuda.current_stream() == main


STREAMS = []


@torch.library.custom_op("stridewise_tests::note_stream", mutates_args=())
def note_stream(x: torch.Tensor, fails: bool) -> torch.Tensor:
    STREAMS.append(torch.cuda.current_stream())
    if fails:
        raise ValueError("on purpose")
    return x.clone()


note_stream.register_fake(lambda x, fails: torch.empty_like(x))


def attention_layers(length):
    mask = create_block_mask(lambda b, h, row, column: row >= column, None, None, length, length, device=DEVICE)
    slopes = randn(2)

    def layers(x):
        for _ in range(2):
            x = flex_attention(x * 2, x, x, lambda score, b, h, row, column: score + slopes[h], mask).sin()
        return x

    return layers


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_goes_to_inductor_once_for_equal_layers(monkeypatch):
    layers, x, graphs, compile = attention_layers(128), randn(1, 2, 128, 16), [], torch.compile
    wanted, run = layers(x), compiled(layers, fullgraph=True)
    monkeypatch.setattr(attention, "_compiled", {})
    monkeypatch.setattr(torch, "compile", lambda f, **_: compile(f, backend=lambda gm, _: graphs.append(gm) or gm))
    assert_close(run(x), wanted)
    assert ["flex_attention" in graph.code for graph in graphs] == [True]


@pytest.mark.skipif(not REAL_GPU, reason="the simulator lacks the instructions of Inductor's products")
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_stores_no_scores():
    layers, x = attention_layers(4096), randn(1, 2, 4096, 16, grad=True)
    wanted, run = value_and_gradients(layers, [x]), compiled(layers)
    value_and_gradients(run, [x])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert_close(value_and_gradients(run, [x]), wanted, rtol=1e-2, atol=1e-2)
    assert torch.cuda.max_memory_allocated() - before < 4096**2 * 4


def two_results(x):
    h = F.dropout(x)
    return F.dropout(h), h


def with_a_mask(x):
    mask = F.dropout(torch.ones_like(x))
    return (F.dropout(x * mask) + x * mask,)


@pytest.mark.parametrize("function", [two_results, with_a_mask])
def test_masks_agree_where_the_regions_without_gradients_differ(function):
    x = torch.ones(64, device=DEVICE, requires_grad=True)
    y = checkpoint(compiled(function), x, use_reentrant=True)[0]
    y.sum().backward()
    assert_equal(x.grad, y.detach())


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3


class UnderAnotherName(Cube):
    @staticmethod
    def backward(ctx, g):
        with frozen():
            return 3 * ctx.saved_tensors[0] ** 2 * g


class AsAStatement(Cube):
    @staticmethod
    def backward(ctx, g):
        torch.set_grad_enabled(False)
        slope = 3 * ctx.saved_tensors[0] ** 2
        torch.set_grad_enabled(True)
        return slope * g


constant_slope = torch.no_grad()(lambda x: 3 * x**2)


class InAWrapper(Cube):
    @staticmethod
    def backward(ctx, g):
        return constant_slope(*ctx.saved_tensors) * g


class AsksItsSeed(Cube):
    @staticmethod
    def backward(ctx, g):
        slope = 3 * ctx.saved_tensors[0] ** 2
        return slope * g if g.requires_grad else slope.detach() * g


class WithoutSource(Cube):
    backward = staticmethod(eval("lambda ctx, g: 3 * ctx.saved_tensors[0] ** 2 * g"))


@pytest.mark.parametrize("kind", [UnderAnotherName, AsAStatement, InAWrapper, AsksItsSeed, WithoutSource])
def test_a_backward_whose_grad_mode_is_not_known_refuses_a_second_derivative(kind):
    (x,) = doubles((4,))
    y = compiled(lambda x: kind.apply(x) * 2, fullgraph=True)(x).sum()
    assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], 6 * x * x)
    with pytest.raises(RuntimeError, match="may depend on the grad mode"):
        torch.autograd.grad(y, x, create_graph=True)


@pytest.mark.parametrize(
    "last",
    [torch.tanh, torch.sigmoid, torch.exp, torch.rsqrt, torch.reciprocal, torch.sin, torch.Tensor.exp_]
    + [lambda x, name=name: getattr(x, name)(-1) for name in ("softmax", "logsumexp", "std", "amax")]
    + [lambda x: torch.std_mean(x, -1)[0], lambda x: x.softmax(-1).tanh()],
)
def test_a_second_derivative_meets_the_hook_of_a_result_that_pytorch_saves(last):
    def function(x, w):
        return last(x * w + 1)

    def second_derivative(function):
        y = function(x, w)
        y.register_hook(lambda g: g * 3)
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), (x, w))

    x, w = doubles((3, 4), (4,))
    assert_close(second_derivative(compiled(function)), second_derivative(function))


def test_a_region_takes_only_some_results_of_an_unbind(launches):
    def function(x):
        first, second, third = x.unbind()
        return (first.sin() * second) @ third

    (x,) = doubles((3, 4))
    assert_close(value_and_gradients(compiled(function), [x]), value_and_gradients(function, [x]))
    assert launches
