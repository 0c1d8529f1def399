"""Reductions inside `fuse`: what shares a launch, rows of every length and layout, edges, and what is saved."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from bench.cases import add_and_norm, rotary
from stridewise.kernels import compiler
from stridewise.models.explanation import planned_calls
from stridewise.planning import row_choice
from stridewise.planning.tuning import TABLE

from .helpers import (
    DEVICE,
    INF,
    NAN,
    assert_equal,
    check_against_float64,
    check_derivatives,
    doubles,
    other_work,
    positive,
    randn,
    saved_by,
    tensor,
)


def check(function, *inputs):
    """Beside the plain function in float64, for operations that `Terms` does not know."""
    found = []
    for f in (sw.fuse(function), function):
        outputs = f(*inputs)
        outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
        total = sum((y * torch.arange(y.numel(), device=DEVICE).cos().view(y.shape)).sum() for y in outputs)
        leaves = [x for x in inputs if x.requires_grad]
        found.append((outputs, torch.autograd.grad(total, leaves) if leaves else ()))
    assert_close(*found, equal_nan=True, rtol=1e-10, atol=1e-10)


def standardized(x, weight, dims):
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + 0.01).rsqrt() * weight


def norm_then_rotary(q, weight, cos):
    q = F.rms_norm(q, q.shape[-1:], weight)
    return rotary(q, q, cos, cos)[0]


ONE_LAUNCH = {
    "before and after": (lambda x, w: ((x * w).exp().sum(-1) + 1).log(), [(5, 7), (7,)]),
    "several": (lambda x, y: (x.amin(0), (x * y).sum(0), *torch.var_mean(y, 0)), [(5, 7), (5, 7)]),
    "apart": (lambda x: x.std((0, 2), keepdim=True), [(3, 4, 5)]),
    "all": (lambda x, y: (x - y).square().mean().sqrt(), [(3, 4), (4,)]),
    "made by a view": (lambda x: x.unflatten(1, (2, 3)).softmax(-1).flatten(1), [(5, 6)]),
    "statistics too": (lambda x: (x - (mean := x.mean(1, keepdim=True)), mean.clone(), x.amax(1)), [(5, 7)]),
    "beside an elementwise result": (lambda x: (x.exp(), x.sum(0)), [(5, 7)]),
    "of a cat": (lambda x, y: torch.cat([x, y], 1).log_softmax(1), [(5, 4), (5, 4)]),
    "of a stack": (lambda x, y: torch.stack([x, y]).logsumexp(0), [(5, 4), (5, 4)]),
    "under a chunk": (lambda x: torch.mul(*F.normalize(x).chunk(2, 1)), [(5, 8)]),
    "under a cat": (norm_then_rotary, [(2, 3, 5, 8), (8,), (1, 5, 8)]),
    "of a broadcast": (lambda x, w: x.expand(4, 6).sum(0) * w.expand(4, 6).amax(0), [(6,), (1,)]),
    "with a scale for each row": (lambda x, a: (x * a).softmax(1), [(5, 7), (5, 1)]),
}


@pytest.mark.parametrize(("function", "shapes"), ONE_LAUNCH.values(), ids=ONE_LAUNCH)
def test_one_launch_each_way(launches, function, shapes):
    inputs = doubles(*shapes)
    check(function, *inputs)
    (call,) = planned_calls(sw.fuse(function), inputs, {})
    assert len(call.forward.launches) == 1 and launches
    assert sum(len(launch.passes) > 0 for launch in call.backward.launches) <= 1
    assert other_work(lambda: sw.fuse(function)(*inputs)) == []
    with sw.backend("eager"):
        check_derivatives(sw.fuse(function), inputs)


SPLIT = {
    "two sets of dimensions": lambda x: x.softmax(0).softmax(1).softmax(0),
    "a sum of rows' sums": lambda x: (x.log_softmax(1) * x).sum(),
    "repeated further": lambda x: x * x[0].softmax(0),
    "part of a row": lambda x: x.softmax(1)[:, 1:] * 2,
    "around a stored view": lambda x: (x - x.mean(1, keepdim=True)).T.flatten()[1:33].view(4, 8).sum(1).softmax(0),
    "classes in pieces": lambda x: F.cross_entropy(torch.cat([x, -x], 1), x.argmax(1) + 3),
}


@pytest.mark.parametrize("function", SPLIT.values(), ids=SPLIT)
def test_other_combinations_are_split(backend, function):
    (x,) = doubles((6, 6))
    check(function, x)
    assert "split off, because" in str(sw.explain(sw.fuse(function), x))


@pytest.fixture
def small_gpu(monkeypatch, launches):
    """On which rows of a few thousand elements are walked and shared as long ones are on a large GPU."""
    monkeypatch.setattr(compiler, "multiprocessors", lambda device: 8)
    monkeypatch.setattr(row_choice, "_REGISTER_BYTES", 1 << 14)
    monkeypatch.setattr(row_choice, "_SHARED_ELEMENTS", 4096)
    for kind in ("walked", "rewalked", "held_summed"):
        monkeypatch.setitem(TABLE, kind, TABLE[kind]._replace(warps=2, vectors=2, waves=1))
    return launches


def features(launches):
    found = set()
    for tiling in (launch.tiling for launch in launches if launch.passes):
        has = {"walked": tiling.walks, "held": not tiling.walks, "shared": tiling.shares_rows}
        has |= {"peeled": tiling.peeled is not None}
        has |= {"both sides": len(tiling.reduces) == 2, "summed": tiling.kind == "held_summed" and tiling.loops}
        found |= {*filter(has.get, has)}
    return found


@pytest.mark.thorough(sample=4)
@pytest.mark.parametrize(
    ("shape", "dims", "weight", "dtype", "wanted"),
    [
        ((700, 3), (1,), (3,), torch.float32, {"held"}),
        ((36, 1000), (1,), (1000,), torch.bfloat16, {"held", "summed"}),
        ((2, 40, 130), (2,), (2, 1, 130), torch.float32, {"held", "summed"}),
        ((170, 197), (1,), (170, 1), torch.bfloat16, {"held", "peeled"}),
        ((3, 43, 263), (2,), (3, 1, 263), torch.float16, {"held", "peeled"}),
        ((61, 551), (1,), (61, 1), torch.float32, {"held", "peeled"}),
        ((2, 13, 150), (1,), (13, 1), torch.float16, {"held"}),
        ((4, 4400), (1,), (4400,), torch.bfloat16, {"walked"}),
        ((5, 4099), (1,), (5, 1), torch.bfloat16, {"walked", "peeled"}),
        ((150, 130), (0,), (130,), torch.float32, {"walked"}),
        ((2, 3, 4, 300), (2, 3), (3, 4, 1), torch.bfloat16, {"held", "both sides"}),
        ((9, 4, 600), (0, 2), (4, 1), torch.float32, {"walked", "both sides"}),
        ((2, 9001), (1,), (1,), torch.float32, {"shared", "peeled"}),
        ((1500, 6), (0,), (6,), torch.float64, {"shared"}),
        ((90, 100), (0, 1), (100,), torch.float32, {"shared"}),
    ],
)
def test_rows_of_every_length(small_gpu, shape, dims, weight, dtype, wanted):
    inputs = [randn(*shape, dtype=dtype, grad=True), positive(*weight, dtype=dtype, grad=True)]

    def function(x, weight):
        return standardized(x, weight, dims)

    def exact(x, weight):  # halves would take the GPU's approximate division
        return function(x.to(wide := torch.promote_types(dtype, torch.float32)), weight.to(wide)).to(dtype)

    first = check_against_float64(sw.fuse(exact), function, inputs)
    assert wanted <= features(small_gpu)
    assert_equal(sw.fuse(exact)(*inputs), first[0][0])


@pytest.mark.thorough(sample=2)
@pytest.mark.parametrize(
    ("shape", "dim"), [((6, 7), 1), ((170, 197), 1), ((6, 4099), 1), ((6, 900), 0), ((2, 9000), 1), ((2000, 5), 0)]
)
def test_every_kind_of_reduction_in_every_tiling(small_gpu, shape, dim):
    def function(x, n):
        return x.logsumexp(dim), *x.max(dim), x.amin(dim), n.sum(dim), n.amax(dim), (x > 2).any(dim), (x > -2).all(dim)

    check(
        function,
        (randn(*shape, dtype=torch.float64) * 4).round().div(4).requires_grad_(),
        randn(*shape).mul(2**40).long(),
    )


@pytest.mark.parametrize("length", [5, 4099, 9000])
@pytest.mark.parametrize("name", ["logsumexp", "log_softmax", "amax", "sum"])
def test_infinities_and_nan(small_gpu, name, length):
    x = torch.full((6 if length < 9000 else 3, length), -INF, dtype=torch.float64, device=DEVICE)
    x[0, -2:], x[1, 2], x[3:, 0] = 0, INF, 1
    x[3:4, -1], x[4:5, 1] = NAN, torch.finfo(x.dtype).min
    check(lambda x: getattr(x, name)(1), x.requires_grad_())


def test_ties_share_the_gradient_as_in_pytorch(backend):
    x = tensor([[1.0, 3, 3, 0], [2, 2, 2, 3], [NAN, 1, NAN, 0]], torch.float64, grad=True)
    check(lambda x: (x.amax(1), x.min(1).values, x.max(), x[:2].max(), x[:2].norm(INF, 1), x.argmax(1)), x)
    check(lambda x: torch.cat([x[:2], x[:2] * 1], 1).amax(1), x)


def test_norms_and_deviations_are_flat_at_zero(backend):
    x = tensor([[0.0, 0, 0], [2, 2, 2], [0, 1, -2]], torch.float64, grad=True)
    check(lambda x: (x.std(1), *(x.norm(p, 1) for p in (2, 1, 0.5, 3))), x)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (3, 1)])
def test_empty_and_single_rows(backend, shape):
    (x,), (b,) = doubles(shape), doubles(shape[:1])
    check(lambda x, b: (x.sum(1) + b, x.mean(1), x.var(1), x.softmax(1), x.logsumexp(1), x.any(1)), x, b)


def test_a_variance_is_taken_about_the_mean(backend):
    x = tensor([10000.0, 10001, 10002])
    assert_close(sw.fuse(lambda x: x.var(correction=0))(x), tensor(2 / 3))


ROWS = {  # by the tiling that they get
    "held": ((6, 7), 1),
    "held and peeled": ((170, 197), 1),
    "held on both sides": ((2, 4, 300), (1, 2)),
    "walked and peeled": ((5, 4099), 1),
    "walked across": ((150, 130), 0),
    "walked on both sides": ((9, 4, 600), (0, 2)),
    "shared and peeled": ((2, 9001), 1),
    "shared across": ((2000, 5), 0),
}


@pytest.mark.parametrize(("shape", "dims"), ROWS.values(), ids=ROWS)
def test_equal_values_have_exactly_their_mean(small_gpu, backend, shape, dims):
    kept = torch.empty(shape).sum(dims, keepdim=True).shape
    values = tensor([3e38, 1000.1, -0.1, 1e30, 1e-42])[torch.arange(kept.numel()) % 5].view(kept)
    variance, mean = sw.fuse(lambda x: torch.var_mean(x, dims, keepdim=True))(values.expand(shape).contiguous())
    assert_equal((variance, mean), (torch.zeros_like(values), values))


@pytest.mark.parametrize(("shape", "dims"), ROWS.values(), ids=ROWS)
def test_a_mean_and_a_variance_take_one_pass(small_gpu, shape, dims):
    x = randn(*shape) + torch.linspace(0, 20, torch.Size(shape).numel(), device=DEVICE).view(shape)
    x.view(-1)[0] = 1e4
    found = sw.fuse(lambda x: torch.var_mean(x, dims))(x)
    assert_close(found, [y.float() for y in torch.var_mean(x.double(), dims)], rtol=2e-6, atol=0)
    assert len(small_gpu[0].passes) == 1 and len(small_gpu) <= 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.layer_norm(x, (768,)),
        lambda x: F.group_norm(x.view(2, 6, 128), 2),
        lambda x: F.batch_norm(x.T, None, None, training=True),
        lambda x: torch.cat([x, x, x], 1).std(1),
        lambda x: torch.stack([x] * 7).std(0),
    ],
    ids=["layer_norm", "group_norm", "batch_norm", "pieces", "single elements"],
)
def test_equal_values_are_normalized_to_zero(backend, function):
    assert not sw.fuse(function)(tensor([[1000.1] * 768, [0.1] * 768])).any()


def test_halves_are_summed_in_fp32_and_integers_in_int64(backend):
    assert sw.fuse(torch.sum)(torch.ones(3000, dtype=torch.bfloat16, device=DEVICE)) == 3008
    assert sw.fuse(torch.sum)(torch.full((3,), 2**31 - 1, dtype=torch.int32, device=DEVICE)) == 3 * (2**31 - 1)
    assert sw.fuse(lambda x: x.sum(dtype=torch.int8))(tensor([100, 100])) == -56


def test_the_cast_is_where_the_function_puts_it(backend):
    x, weight = tensor([3, 4], torch.bfloat16), tensor([3, 3], torch.bfloat16)
    assert sw.fuse(lambda x, w: F.rms_norm(x.float(), (2,), eps=0.0).to(x.dtype) * w)(x, weight)[1] == 3.40625
    assert sw.rms_norm(x, (2,), weight, eps=0.0)[1] == 3.390625


@pytest.mark.parametrize("width", [8, 512])
def test_add_and_norm_saves_the_sum_and_writes_one_gradient_for_both(backend, width):
    inputs = [randn(*shape, dtype=torch.bfloat16, grad=True) for shape in [(3, width), (3, width), (width,)]]

    @sw.fuse
    def fused(*inputs):
        normed, total = add_and_norm(*inputs)
        return normed, total.clone()

    large = [x for x in saved_by(fused, *inputs) if x.numel() > width]
    assert len(large) == 1 and large[0].equal(inputs[0] + inputs[1])
    (call,) = planned_calls(fused, inputs, {})
    assert sum(port.is_output for port in call.backward.launches[0].space.ports) == 2


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, w: (F.layer_norm(total := x + y, w.shape, w, w), total.clone()),
        lambda x, y, w: ((p := (x * w + y).softmax(-1)).clone(), p * y),
        lambda x, y, w: (x * y).log_softmax(-1) * w,
    ],
)
def test_derivatives_of_any_order_pass_through_what_is_saved(function):
    inputs = doubles((2, 512), (2, 512), (512,))
    with sw.backend("eager"):
        check_derivatives(sw.fuse(function), inputs)
    found = []
    for f in (sw.fuse(function), function):
        values = f(*inputs)
        for _ in range(3):
            values = torch.autograd.grad(sum(y.sin().mean() for y in values), inputs, create_graph=True)
        found.append(values)
    assert_close(*found)


def test_results_that_are_not_saved_may_be_written(backend):
    x = randn(3, 600, grad=True)
    for function in (lambda x: x.norm(dim=1), lambda x: F.layer_norm(x, (600,)), lambda x: x.softmax(1).bfloat16()):
        (got,), (wanted,) = (
            torch.autograd.grad(y.mul_(2)[0].sum(), x) for y in (sw.fuse(function)(x), function(x).clone())
        )
        assert_close(got, wanted)


def test_new_lengths_and_numbers_compile_nothing(launches):
    for width, eps in ((520, 1e-5), (1000, 1e-6), (776, 0.5)):
        sw.layer_norm(randn(4, width), (width,), eps=eps)
    assert len({compiler.variant(launch, False) for launch in launches}) == 1


def test_errors_are_pytorchs(backend):
    for function, error in [
        (lambda x: x.sum(2), IndexError),
        (lambda x: x.sum((0, 0)), RuntimeError),
        (lambda x: x.long().mean(), RuntimeError),
        (lambda x: x[:0].amax(0), IndexError),
        (lambda x: F.group_norm(x, 3), RuntimeError),
    ]:
        with pytest.raises(error) as theirs:
            function(torch.ones(3, 4))
        with pytest.raises(error) as ours:
            sw.fuse(function)(randn(3, 4))
        assert str(ours.value) == str(theirs.value)


def test_a_row_on_the_cpu_is_not_reduced_by_a_gpus_call():
    with FakeTensorMode():
        x, w = torch.empty(4, device="cuda"), torch.empty(4)
    assert [call.shape for call in planned_calls(sw.fuse(lambda x, w: x * w.sum()), [x, w], {})] == [(1,), (4,)]


def test_passes_whose_tensors_lie_in_different_orders(small_gpu):
    x, y, z = doubles((300, 20), (300, 20), (20, 300))
    check(lambda x, y, z: ((z.T - z.T.mean(0)) * x * y).sum(0), x, y, z)
    assert {"shared", "held"} <= features(small_gpu)


def test_a_half_copy_among_the_results_rounds_nothing_else(backend):
    x, a, b = randn(4, 64) + 1000, randn(4, 64, dtype=torch.bfloat16) + 100, randn(4, 64, dtype=torch.bfloat16)
    for function, inputs in [
        (lambda x: (x.var(-1), x.bfloat16()), [x]),
        (lambda x: (x.T.argmax(0), x.T.half()), [x]),
        (lambda x, y: ((total := x + y).var(-1), total.bfloat16()), [x, x]),
        (lambda a, b: ((a.float() + b.float()).var(-1), a + b), [a, b]),
    ]:
        assert_close(sw.fuse(function)(*inputs), function(*inputs), rtol=1e-4, atol=0)


def test_a_number_is_no_reason_to_save_the_inputs(backend):
    fused = sw.fuse(lambda x, y: (F.rms_norm(total := x + y * 0.5, (8,)), total.clone()))
    assert len(saved_by(fused, *(randn(3, 8, dtype=torch.bfloat16, grad=True) for _ in range(2)))) == 1


def test_none_is_not_the_default(backend):
    check(lambda x: (F.normalize(x, dim=None), x.norm(None), x.var(None, correction=None)), *doubles((2, 3)))
