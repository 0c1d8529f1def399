"""`torch.compile(backend="stridewise")`: results, gradients, writes and aliases beside the uncompiled function's."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import stridewise as sw
from stridewise.kernels import compiler
from stridewise.planning import tuning
from stridewise.runtime.operands import tensors_in

from .helpers import DEVICE, assert_equal, compiled, other_work, randn, run_python, saved_bytes
from .random_models import Cube

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def doubles(*shapes):
    return [randn(*shape, dtype=torch.float64, grad=True) for shape in shapes]


def observed(function, leaves, order):
    """The results, the arguments afterwards, which of those share memory, and the gradients up to an order."""
    arguments = [x.clone() if torch.is_tensor(x) else x for x in leaves]
    tensors = [*tensors_in(function(*arguments)), *tensors_in(arguments)]
    shared = [[a.untyped_storage() is b.untyped_storage() for a in tensors] for b in tensors]
    found, last = [tensors, shared, [(x.stride(), x.requires_grad) for x in tensors]], tensors
    for _ in range(order):
        total = sum(y.sin().sum() for y in last if y.requires_grad)
        last = torch.autograd.grad(
            total, [x for x in tensors_in(leaves) if x.requires_grad], create_graph=True, materialize_grads=True
        )
        found.append(last)
    return found


def check(function, *leaves, order=2, **options):
    assert_close(observed(compiled(function, **options), leaves, order), observed(function, leaves, order))


def block(x, w, b):
    h = x + F.linear(x, w, b).tanh()
    normed = F.layer_norm(h, (8,), b, b)
    return F.silu(normed @ w) * (normed @ w.T) + h


def with_a_break(x, w, b):
    h = F.linear(x, w, b).sigmoid() * x
    torch._dynamo.graph_break()
    h += x
    return (h * b).softmax(-1)


def in_place_on_new_tensors(x, w, b):
    h = F.linear(x, w, b)
    h += x
    h.mul_(2)
    return F.relu(h, inplace=True) @ w


def write_after_a_read(x, w, b):
    y = (x + 1).sin()
    x.mul_(3)
    return y + x


def write_through_a_view(x, w, b):
    h = x * 2 + b
    part, before = h[0], (h + 1).cos() @ w
    part.add_(1)
    h[1, 2] = 5.0
    return before + h.exp()


def write_without_grad(x, w, b):
    h = x * b
    with torch.no_grad():
        h.add_(1)
        scale = (h * h).mean()
    return h.sin() * scale


def write_by_position(x, w, b):
    h = x * b
    y = (h + 1).sin()
    F.dropout1d(h, 1.0, True, True)
    return y + h


def write_into_out(x, w, b):
    h = x.detach() * 2
    y = h + b
    torch.mm(x.detach(), w.detach(), out=h)
    return y.exp() * h


def returns_aliases(x, w, b):
    h = (x * b).exp()
    return h, h.T, h[1:], h.contiguous(), x, x.view(-1), (x * b).exp(), F.dropout(x, 0.5, False)


def in_pieces(x, w, b):
    q, k = F.linear(x, w, b).view(2, 2, 8).chunk(2, -1)
    return (q @ k.mT).tanh()


def one_piece_unused(x, w, b):
    pieces = torch.addmm(b, x, w).split(2, 1)
    return pieces[0] @ pieces[2].T * pieces[3].sum()


def many_readers(x, w, b):
    h = (x * b).sin().view(2, 2, 8)
    return sum((h @ (w * n)).cos() for n in range(6))


def unknown_operations(x, w, b):
    values, indices = (x * b).max(1)
    spectrum = torch.fft.rfft(x + 1) * 2
    return values + spectrum.abs().sum(1).cumsum(0), w[indices] * 2, (x > 0).sum(), x[:0] * 2, x.type_as(indices)


def our_own_functions(x, w, b):
    h = sw.div(sw.linear(x, w, b, "gelu"), b * b + 1)
    return sw.softmax(sw.fuse(lambda a: a * a.sigmoid())(sw.rms_norm(h, (8,))), scale=0.5)


def under_torch_func(x, w, b):
    energy = lambda row: (F.linear(row, w, b).tanh() * row).sum()  # noqa: E731
    return torch.func.vmap(torch.func.grad(energy))(x * 2).sin()


def checkpointed(x, w, b):
    return checkpoint(lambda h: block(h, w, b), x * 2, use_reentrant=False) + x


PROGRAMS = [block, with_a_break, in_place_on_new_tensors, write_after_a_read, write_through_a_view, write_without_grad]
PROGRAMS += [write_by_position, write_into_out, returns_aliases, in_pieces, one_piece_unused, many_readers]
PROGRAMS += [unknown_operations, our_own_functions, under_torch_func, checkpointed]


@pytest.mark.parametrize("function", PROGRAMS)
def test_like_the_uncompiled_function(launches, function):
    check(function, *doubles((4, 8), (8, 8), (8,)))
    assert launches


def test_derivatives_of_any_order():
    check(lambda x, w, b: F.linear(F.linear(x, w, b).tanh(), w, b).exp() * x, *doubles((4, 8), (8, 8), (8,)), order=3)


def test_the_gradient_at_a_returned_value_includes_every_path():
    def function(x):
        h = x * 2
        return h, (h + 1).sin() * h

    (x,) = doubles((5,))
    assert_close(*(torch.autograd.grad(y.sum(), h) for h, y in (compiled(function)(x), function(x))))


def test_losses_that_share_only_a_mask_have_separate_backwards():
    def function(a, b, labels):
        mask = (labels > 0).double() * 2
        return (a * a * mask).sum(), (b * b * mask).sum()

    inputs = [*doubles((5,), (5,)), randn(5)]
    assert_close(
        *(
            [torch.autograd.grad(y, x) for y, x in zip(f(*inputs), inputs, strict=False)]
            for f in (compiled(function), function)
        )
    )


@pytest.mark.parametrize("which", [0, 1, 2])
def test_the_caller_may_overwrite_what_eager_lets_it(which):
    def function(x, r):
        h = x + r
        wide = h.double()
        return h, (wide * wide.square().mean(-1, keepdim=True).rsqrt()).float(), x.softmax(-1).clone()

    def gradients(run):
        results = run(*leaves)
        results[which].mul_(2)
        return torch.autograd.grad(sum(y.sin().sum() for y in results), leaves)

    leaves = [randn(4, 8, grad=True), randn(4, 8, grad=True)]
    assert_close(gradients(compiled(function)), gradients(function))


def test_running_statistics_are_read_before_they_change():
    def gradient(wrap):
        norm = nn.BatchNorm1d(8).to(DEVICE)
        result = wrap(lambda x: (x - norm.running_mean).square() * norm(x).relu_())(x)
        return result, norm.running_mean, torch.autograd.grad(result.sum(), x)

    x = randn(4, 8, grad=True)
    assert_close(gradient(compiled), gradient(lambda f: f))


def test_a_hook_on_an_intermediate_sees_its_whole_gradient():
    def function(x, w, b):
        h = (x * b).sin()
        h.register_hook(lambda g: g * g)
        return (h @ w).tanh() + h

    check(function, *doubles((4, 8), (8, 8), (8,)), order=1)


def test_inference_mode(launches):
    inputs = doubles((4, 8), (8, 8), (8,))
    with torch.inference_mode():
        assert_close(*(run(*inputs) for run in (compiled(block), block)))
        assert_close(*(run(inputs[0].clone(), 0, 0) for run in (compiled(write_after_a_read), write_after_a_read)))
    assert launches


def test_sizes_and_floats_are_numbers(launches):
    def function(x, w, scale, power):
        h = (x @ w * scale + x.shape[0]).view(x.shape[0], 2, -1)
        return (F.layer_norm(h, h.shape[-1:]) / h.size(0)).flatten(1)[: x.shape[0] - 1] ** power

    run, (w,) = compiled(function, dynamic=True), doubles((8, 8))
    for rows, scale, power in [(5, 0.5, 2), (7, 0.25, 3), (9, -3.0, 3)]:
        leaves = (*doubles((rows, 8)), w, scale, power)
        assert_close(observed(run, leaves, 1), observed(function, leaves, 1))
    assert launches


def test_layers_and_lengths_share_their_kernels(launches):
    layers = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(32, 32), nn.GELU(), nn.LayerNorm(32))))
    run, variants = compiled(layers.to(DEVICE)), []
    for length in (80, 96, 112):
        launches.clear()
        run(randn(length, 32))
        variants.append({compiler.variant(launch, True) for launch in launches})
        assert len(launches) == 4
    assert len(variants[0]) == 1 and variants[1] == variants[2]


@pytest.mark.parametrize("inside", [False, True])
def test_autocast(launches, inside):
    def function(x):
        with torch.autocast(DEVICE, torch.bfloat16) if inside else torch.enable_grad():
            h = F.gelu(layer(x))
            q, k = layer(h).chunk(2, -1)
            return h, F.layer_norm(layer(h) + x, (8,)), q @ k.T

    def results(run):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=not inside):
            found = run(x)
        return *found, *torch.autograd.grad(sum(y.float().sum() for y in found), [x, *layer.parameters()])

    layer, x = nn.Linear(8, 8).to(DEVICE), randn(4, 8, grad=True)
    for got, wanted in zip(results(compiled(function)), results(function), strict=True):
        assert got.dtype == wanted.dtype and (got - wanted).float().norm() <= 2**-6 * wanted.float().norm()
    assert launches


def save_products(*_, **__):
    return CheckpointPolicy.PREFER_RECOMPUTE


def dropped(x):
    return F.dropout(x * 3, 0.5) * 2


CHECKPOINTS = {
    "none": lambda x: compiled(dropped)(x),
    "inside": lambda x: compiled(lambda x: checkpoint(dropped, x, use_reentrant=False))(x),
    "inside, reentrant": lambda x: compiled(lambda x: checkpoint(dropped, x, use_reentrant=True))(x),
    "inside, selective": lambda x: compiled(
        lambda x: checkpoint(dropped, x, use_reentrant=False, context_fn=selective)
    )(x),
    "outside": lambda x: checkpoint(compiled(dropped), x, use_reentrant=False),
    "outside, reentrant": lambda x: checkpoint(compiled(dropped), x, use_reentrant=True),
}


def selective():
    return create_selective_checkpoint_contexts(save_products)


@pytest.mark.parametrize("forward", ["triton", "auto", "eager"])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_dropouts_gradient_has_the_forwards_mask(name, forward):
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    with sw.backend(forward):
        y = CHECKPOINTS[name](x)
    thread = threading.Thread(target=y.sum().backward)  # outside every `sw.backend` block, as on a GPU
    thread.start()
    thread.join()
    assert_equal(x.grad, y.detach())
    assert set(y.tolist()) == {0, 12}


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, g):
        return ctx.saved_tensors[0] * g


class PartlyConstant(Cube):
    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        with torch.no_grad():
            slope = 3 * x
        return slope * x * g


class WithAFastPath(Cube):
    @staticmethod
    def backward(ctx, g):
        (x,) = ctx.saved_tensors
        return 3 * x * x * g if torch.is_grad_enabled() else (3 * x * x * g).detach()


@pytest.mark.parametrize("requested", ["triton", "eager"])
@pytest.mark.parametrize("kind", [Cube, Exp, PartlyConstant])
def test_a_users_function_keeps_its_second_derivative(kind, requested):
    with sw.backend(requested):
        check(lambda x: kind.apply(x.sin()) + x, *doubles((5,)), fullgraph=True)


def test_a_backward_that_was_traced_for_one_mode_refuses_the_other():
    (x,) = doubles((5,))
    y = compiled(lambda x: WithAFastPath.apply(x) * 2)(x).sum()
    assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], 6 * x * x)
    with pytest.raises(RuntimeError, match=r"depend on the grad mode, at .*test_backend\.py"):
        torch.autograd.grad(y, x, create_graph=True)


def test_a_users_function_notices_an_overwritten_tensor():
    y = compiled(lambda x: Exp.apply(x))(*doubles((5,)))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.add_(1).sum().backward()


def test_biases_and_gradients_are_summed_in_our_kernels():
    def function(x, w, b, c):
        h = (x * 2).sin()
        q, k = F.linear(h, w, c).chunk(2, -1)
        return F.linear(h, w.T.detach(), b).tanh(), q @ k.T

    leaves = doubles((4, 8), (8, 8), (8,), (8,))
    results = compiled(function)(*leaves)
    seeds = [torch.ones_like(y) for y in results]
    assert set(other_work(lambda: torch.autograd.grad(results, leaves, seeds))) == {"aten.mm.default"}


@pytest.mark.parametrize("order", [0, 2])
def test_an_activation_is_saved_once(order):
    def derivative(run):
        y = run(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y[:, 0].sum(), x, create_graph=True)

    network = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)).to(DEVICE)
    x = randn(32, 8, grad=True)
    assert saved_bytes(lambda: derivative(compiled(network))) <= saved_bytes(lambda: derivative(network))


def test_it_follows_the_backend_on_each_call(launches):
    run, x = compiled(lambda x: x.sin() * 2), randn(64)
    for requested, count in [("eager", 0), ("triton", 1), ("auto", int(DEVICE == "cuda")), ("triton", 1)]:
        launches.clear()
        with sw.backend(requested):
            y = run(x)
        assert len(launches) == count
        assert count or torch.equal(y, x.sin() * 2)


def test_auto_leaves_a_lone_operation_only_if_it_is_small():
    with sw.backend("auto"):
        small, large = (
            str(sw.explain(compiled(lambda x: x.sin()), torch.empty(size, device="meta")))
            for size in (64, tuning.ACCELERATE_MIN_BYTES)
        )
    assert "because it is a lone operation on a small tensor" in small and "1 x sin at" in large


def test_a_failure_of_ours_is_not_hidden(launches, monkeypatch):
    monkeypatch.setattr(compiler, "starter", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compiled(lambda x: x.sin() * 2)(randn(4))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_inductors_modes_change_nothing(launches, mode):
    x = randn(4)
    assert_close(compiled(lambda x: x.sin() * 2, mode=mode)(x), x.sin() * 2)
    assert len(launches) == 1


@pytest.mark.parametrize("settings", [{"mode": "fastest"}, {"options": {"triton.cudagraphs": True}}])
def test_other_settings_are_refused(settings):
    with pytest.raises(Exception, match=f"takes .*`{next(iter(settings))}`"):
        compiled(lambda x: x * 2, **settings)(randn(4))


@pytest.mark.thorough(sample=1)
@pytest.mark.no_kernels
@pytest.mark.parametrize("first", ["", "torch.compiler.list_backends();"])
def test_the_name_is_known_after_the_import_which_loads_no_compiler(first):
    code = f"""import sys, torch; {first} import stridewise
assert {bool(first)} or not {{"torch._dynamo", "triton"}} & set(sys.modules)
print(torch.compile(lambda x: x * 2 + 1, backend="stridewise")(torch.ones(1)))"""
    assert "tensor([3.])" in run_python("-c", code, CUDA_VISIBLE_DEVICES="")
