"""Losses over a vocabulary: the plain function's results, without its logits."""

import functools

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.autograd import heads
from stridewise.runtime.operands import tensors_in

from . import vocabulary_losses as losses
from .helpers import DEVICE, assert_equal, check_derivatives, compiled, randn

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

WIDTH, CLASSES = 6, 37
each_way_in = pytest.mark.parametrize("wrap", [sw.fuse, compiled])


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(heads, "CHUNK_ROWS", 5)
    monkeypatch.setattr(heads, "FORCED_ROWS", 8)


@pytest.fixture(params=["whole", "in chunks"])
def either_way(request):
    if request.param == "in chunks":
        request.getfixturevalue("small_chunks")
    return request.param


class Products(TorchDispatchMode):
    """The multiplications in matrix products, and the most elements that a new tensor has."""

    def __init__(self):
        super().__init__()
        self.work = self.largest = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            a, b = tensors_in(args)[-2:]
            self.work += a.numel() * b.shape[1]
        self.largest = max([self.largest, *(x.numel() for x in tensors_in(result) if x.is_floating_point())])
        return result


def inputs(dtype=torch.float64, batch=4, length=7, classes=CLASSES):
    h, w, b = (
        randn(*shape, dtype=dtype, grad=True) for shape in [(batch, length, WIDTH), (classes, WIDTH), (classes,)]
    )
    return h, w, b, torch.randint(classes, (batch, length), device=DEVICE)


def outcome(function, given, order=1):
    """With an incoming gradient that varies."""
    results, leaves = tensors_in(function(*given)), [x for x in given if x.requires_grad]
    found = last = results
    for nth in range(order):
        total = sum((y.float() * 3 if y.element_size() < 4 else y * 3).sin().sum() for y in last if y.requires_grad)
        last = torch.autograd.grad(total, leaves, create_graph=nth + 1 < order, materialize_grads=True)
        found = [*found, *last]
    return found


@pytest.mark.thorough(sample=17)
@each_way_in
@pytest.mark.parametrize("loss", losses.LOSSES)
def test_results_and_gradients_without_a_second_tensor_of_logits(either_way, wrap, loss):
    given, ours = inputs(), wrap(loss)
    wanted = outcome(loss, given)
    assert_close(outcome(ours, given), wanted)
    if either_way == "in chunks":
        with Products() as seen:
            outcome(ours, given)
        assert seen.largest <= CLASSES * WIDTH


@pytest.mark.parametrize("loss", [losses.shifted, losses.dpo, losses.between_two_trained_heads, losses.tied])
def test_second_derivatives(either_way, loss):
    given = inputs()
    assert_close(outcome(sw.fuse(loss), given, order=2), outcome(loss, given, order=2))


def test_every_kind_of_derivative(small_chunks):
    *leaves, tokens = inputs(batch=2, length=5, classes=7)
    check_derivatives(lambda *leaves: sw.fuse(losses.shifted)(*leaves, tokens), leaves)


def test_a_second_derivative_passes_the_hook_of_a_returned_normalizer(either_way):
    def hooked(function, *given):
        (y := function(*given)).register_hook(lambda g: g * 3)
        return y

    given, loss = inputs(), losses.the_normalizer
    assert_close(*(outcome(functools.partial(hooked, f), given, order=2) for f in (sw.fuse(loss), loss)))


@pytest.mark.parametrize(
    ("loss", "count"),
    [(losses.cross_entropy, 3), (losses.grpo, 3), (losses.for_each_token, 4), (losses.reshaped_for_one_term, 4)],
)
def test_a_sum_of_rows_takes_three_products_and_others_four(small_chunks, loss, count):
    given = inputs()
    with Products() as seen:
        outcome(sw.fuse(loss), given)
    assert seen.work == count * given[0].numel() * CLASSES


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.dpo])
def test_a_graph_that_is_kept_gives_the_same_bits_again(either_way, loss):
    given = inputs(torch.float32)
    value = sw.fuse(loss)(*given)
    first, second, third = (torch.autograd.grad(value, given[:2], retain_graph=nth < 2) for nth in range(3))
    assert_equal((first, first), (second, third))
    assert_equal(first, torch.autograd.grad(sw.fuse(loss)(*given), given[:2]))


def test_whole_logits_are_overwritten_by_their_gradient_unless_a_hook_may_hold_them():
    given, held = inputs(torch.float32, classes=300), []
    loss = sw.fuse(losses.cross_entropy)(*given)
    with Products() as seen:
        new = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                torch, "empty", lambda *args, make=torch.empty, **kwargs: new.append(args) or make(*args, **kwargs)
            )
            loss.backward()
    assert not any(300 in tuple(shape) for shape, *_ in new if not isinstance(shape, int)) and seen.work
    with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x):
        sw.fuse(losses.cross_entropy)(*given).backward()
    assert_close(next(x for x in held if x.shape[-1:] == (300,)).view(4, 7, 300), F.linear(*given[:2]))


@each_way_in
@pytest.mark.parametrize("trained", range(3))
def test_one_trained_operand_under_autocast(either_way, wrap, trained):
    given = [x.detach().requires_grad_(nth == trained) for nth, x in enumerate(inputs(torch.float32))]
    narrowed = torch.autocast(DEVICE, torch.bfloat16)
    ours, theirs = (outcome(narrowed(f), given) for f in (wrap(losses.shifted), losses.shifted))
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    assert all((a - b).norm() < 0.02 * b.norm() for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.for_each_token])
def test_a_weights_gradient_is_rounded_once(monkeypatch, small_chunks, loss):
    monkeypatch.setattr(heads, "CHUNK_ROWS", 2)
    h, w, b, _ = (x.detach() for x in inputs(torch.bfloat16, 1, 1, classes=4))
    # A bf16 sum of equal terms stops growing at 256 of them.
    many, tokens = h.expand(1, 1024, WIDTH), torch.zeros(1, 1024, dtype=torch.long, device=DEVICE)
    with sw.backend("eager"), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):  # which forces chunks
        gradients = [
            torch.autograd.grad(sw.fuse(loss)(x, w.requires_grad_(), b, tokens[:, : x.shape[1]]).mean(), w)
            for x in (many, h)
        ]
    assert_close(*gradients, rtol=2**-7, atol=0)


def test_a_loss_scale_saves_fp16_from_underflow(small_chunks):
    h, w, b, tokens = inputs(torch.float16)
    given = h, (w.detach() * 1e-5).requires_grad_(), b, tokens
    ours, theirs = (
        torch.autograd.grad(f(*given) * 65536, h)[0] for f in (sw.fuse(losses.cross_entropy), losses.cross_entropy)
    )
    assert_close(ours, theirs, rtol=2e-3, atol=1e-4)
    assert ours.count_nonzero() == ours.numel()


@pytest.mark.parametrize("ignored", [2, 4])
def test_ignored_chunks(either_way, ignored):
    given = inputs()
    given[3][:ignored] = -100
    results = [f(*given) for f in (sw.fuse(losses.cross_entropy), losses.cross_entropy)]
    assert_close(*((y, torch.autograd.grad(y, given[:2])) for y in results), equal_nan=True)


@each_way_in
@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint_whose_second_run_is_outside_the_backends_block(either_way, wrap, reentrant):
    given = inputs()
    wanted = torch.autograd.grad(losses.shifted(*given), given[:3])
    loss = checkpoint(wrap(losses.shifted), *given, use_reentrant=reentrant)
    with sw.backend("auto"):
        loss.backward()
    assert_close(tuple(x.grad for x in given[:3]), wanted)


@each_way_in
def test_logits_that_the_caller_sees_are_stored_and_stay(small_chunks, wrap):
    def function(h, w, b, t):
        logits = F.linear(h, w, b)
        return F.cross_entropy(logits.flatten(0, 1), t.flatten()), logits

    given = inputs()
    assert_close(outcome(wrap(function), given), outcome(function, given))


def test_two_heads_have_a_backward_each(either_way):
    def function(first, second):
        return losses.cross_entropy(*first), losses.cross_entropy(*second)

    for wrap in (sw.fuse, compiled):
        both = inputs(), inputs()
        ours = wrap(function)(*((h.sin(), w, b, t) for h, w, b, t in both))
        for loss, (h, w, b, t) in zip(ours, both, strict=True):
            wanted = torch.autograd.grad(losses.cross_entropy(h.sin(), w, b, t), (h, w))
            loss.backward()
            assert_close((h.grad, w.grad), wanted)


@pytest.mark.parametrize("detaches", [False, True])
def test_a_head_that_the_backward_does_not_reach_gets_no_gradient(either_way, detaches):
    def function(h, w, other_h, other_w):
        own, other = F.linear(h, w).log_softmax(-1), F.linear(other_h, other_w).log_softmax(-1)
        gap = (own.exp() * (own - other)).sum(-1).mean()
        return own[..., :].square().sum(-1).mean(), gap.detach() if detaches else gap

    leaves = [*inputs()[:2], *inputs()[:2]]
    assert_close(
        *(torch.autograd.grad(f(*leaves)[0], leaves, allow_unused=True) for f in (sw.fuse(function), function))
    )


def test_hidden_states_without_features(either_way):
    h, w, b, tokens = inputs()
    given = h[..., :0], w[:, :0], b, tokens
    assert_close(outcome(sw.fuse(losses.shifted), given, order=2), outcome(losses.shifted, given, order=2))
    assert_close(outcome(sw.fuse(losses.shifted), given), outcome(losses.shifted, given))


def test_the_bias_may_be_overwritten_before_the_backward(small_chunks):
    given = inputs()
    wanted = torch.autograd.grad(losses.for_each_token(*given).sum(), given[:3])
    loss = compiled(losses.for_each_token)(*given).sum()
    given[2].data.mul_(3)
    assert_close(torch.autograd.grad(loss, given[:3]), wanted)


@each_way_in
def test_new_lengths(small_chunks, wrap):
    ours = wrap(losses.shifted)
    for batch, length in [(2, 2), (3, 9), (2, 12), (6, 3), (1, 17)]:
        given = inputs(batch=batch, length=length)
        assert_close(outcome(ours, given), outcome(losses.shifted, given))


@pytest.mark.gpu
@pytest.mark.parametrize("loss", [losses.cross_entropy, losses.for_each_token])
def test_peak_memory_at_the_released_sizes(loss):
    given = inputs(torch.float32, batch=1, length=heads.FORCED_ROWS, classes=256)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    got = outcome(sw.fuse(loss), given)
    assert torch.cuda.max_memory_allocated() - before < heads.FORCED_ROWS * 256 * 4 / 4
    assert_close(got, outcome(loss, given), rtol=1e-3, atol=2e-2)


def test_explain_counts_a_head_that_would_not_fit():
    with torch.device("meta"):
        h, w = (torch.empty(rows, 2048, dtype=torch.bfloat16, requires_grad=True) for rows in (32768, 128256))
        tokens = torch.zeros(1, 32768, dtype=torch.long)
    with sw.backend("auto"):
        explanation = sw.explain(compiled(losses.cross_entropy), h[None], w, None, tokens)
    assert explanation.eager_peak_bytes > 20 * explanation.compiled_peak_bytes and explanation.forward_bytes


@pytest.mark.parametrize("shape", [(6,), (9, 6), (0, 6)])
@pytest.mark.parametrize("extra", [(), (3,)])
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "label_smoothing": 0.2, "ignore_index": 1}])
def test_linear_cross_entropy(small_chunks, shape, extra, options):
    def plain(h, w, b, t):
        logits = F.linear(h, w.flatten(0, -2), b.flatten()).unflatten(-1, w.shape[:-1])
        return F.cross_entropy(logits, t, weights, **options)

    def ours(h, w, b, t):
        return sw.linear_cross_entropy(h, w, t, linear_bias=b, weight=weights, **options)

    leaves = [randn(*x, dtype=torch.float64, grad=True) for x in (shape, (5, *extra, 6), (5, *extra))]
    given = *leaves, torch.randint(5, (*shape[:-1], *extra), device=DEVICE)
    weights = randn(5, dtype=torch.float64).exp()
    if extra and len(shape) == 1:
        with pytest.raises(RuntimeError, match="requires batched input"):
            ours(*given)
    else:
        assert_close(outcome(ours, given), outcome(plain, given), equal_nan=True)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"input": (2, 3, 6)}, "dimensionality 1 or 2"),
        ({"linear_weight": (5, 7)}, "in_features"),
        ({"linear_weight": (6,)}, "at least 2"),
        ({"linear_bias": (4,)}, "expected linear_bias shape"),
        ({"weight": (4,)}, "weight tensor should be defined"),
        ({"input": (4, 6)}, "batch_size"),
        ({"input": torch.float64}, "same dtype"),
        ({"linear_bias": torch.float64}, "same dtype"),
        ({"target": torch.float32}, "Long"),
    ],
)
def test_linear_cross_entropy_refuses_what_pytorch_does(launches, changed, message):
    given = {"input": randn(3, 6), "linear_weight": randn(5, 6), "linear_bias": randn(5), "weight": randn(5)}
    given["target"] = torch.zeros(3, dtype=torch.long, device=DEVICE)
    given |= {name: randn(*x) if isinstance(x, tuple) else given[name].to(x) for name, x in changed.items()}
    with pytest.raises((RuntimeError, ValueError), match=message):
        sw.linear_cross_entropy(**given)
    assert not launches


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int32, torch.bool])
def test_one_element_from_each_row(launches, dim, dtype):
    def function(x, index):
        return x.gather(dim, index), torch.take_along_dim(x, index[:1] - 9, dim)

    x = (randn(3, 4, 5) * 3).to(dtype).requires_grad_(dtype.is_floating_point)
    index = torch.randint_like(x.detach().float().amax(dim, keepdim=True), 3).long()
    assert_close(*(outcome(f, (x, index), order=x.requires_grad) for f in (sw.fuse(function), function)))
    assert len(launches) == 1 + x.requires_grad
