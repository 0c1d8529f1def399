"""The drop-ins with reductions. tests/test_conformance.py runs PyTorch's own inputs through them."""

import copy
import inspect
import pickle

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from stridewise.models.explanation import planned_calls

from .helpers import DEVICE, INF, assert_equal, assert_rounded, other_work, positive, randn, saved_by, tensor


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
def test_the_norms_have_pytorchs_signatures(name):
    ours, theirs = (inspect.signature(getattr(library, name)).parameters.values() for library in (sw, F))
    assert [(p.name, p.default) for p in ours] == [(p.name, p.default) for p in theirs]


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm"])
@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False, "eps": 0.1}])
def test_the_modules_share_pytorchs_state(launches, name, options):
    ours, theirs = (getattr(library.nn, name)((3, 4), device=DEVICE, **options) for library in (sw, torch))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = randn(5, 3, 4)
    for module in (ours, copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(module(x), theirs(x))
    assert len(launches) == 3 and isinstance(ours, type(theirs))


def test_layer_norm_does_not_cancel(backend):
    y = sw.layer_norm(tensor([10000.0, 10001, 10002]), (3,), eps=0)
    assert_close(y, tensor([-1.224745, 0, 1.224745]))


def test_rms_norm_keeps_channels_last(backend):
    x = randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    assert sw.rms_norm(x, (5,)).stride() == F.rms_norm(x, (5,)).stride() == x.stride()


def test_a_zero_weight_keeps_its_gradient(backend):
    x, weight = tensor([3.0, 4], grad=True), tensor([0.0, 2], grad=True)
    sw.rms_norm(x, [2], weight, eps=0).sum().backward()
    assert_close((x.grad, weight.grad), (tensor([-0.271529, 0.203647]), tensor([0.848528, 1.131371])))


def test_log_softmax_of_large_logits(backend):
    assert_close(sw.log_softmax(tensor([1e8, 1e8])), tensor([-0.693147] * 2))
    assert_close(sw.cross_entropy(tensor([1e8, 1e8]), tensor(0), label_smoothing=0.5), tensor(0.693147))


@pytest.mark.parametrize(
    "function",
    [
        sw.softmax,
        sw.log_softmax,
        lambda x: sw.softmax(x, scale=0.125),
        lambda x: sw.softmax(x, scale=2, mask=x[0].detach()),
        sw.fuse(lambda x: (x / 0.7).log_softmax(-1)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_softmax_saves_only_its_result(backend, function, dtype):
    x = randn(2, 600, dtype=dtype, grad=True)
    (saved,) = saved_by(function, x)
    assert_equal(saved, function(x))


def test_every_target_ignored(backend):
    x, target = randn(3, 4, grad=True), tensor([-100] * 3)
    mean, total = (sw.cross_entropy(x, target, reduction=reduction) for reduction in ("mean", "sum"))
    assert mean.isnan() and total == 0
    assert_equal(torch.autograd.grad([mean, total], x)[0], torch.zeros_like(x))


def test_weights_with_smoothing(backend):
    x = tensor([[1.0, 2], [3, 5]], grad=True)
    loss = sw.cross_entropy(x, tensor([-100, 0]), tensor([1.0, 3]), label_smoothing=0.2)
    loss.backward()
    assert_close((loss, x.grad), (tensor(1.952314), tensor([[0, 0], [-0.756956, 0.756956]])))


@pytest.mark.parametrize("classes", [4, 5001])
@pytest.mark.parametrize("function", [sw.cross_entropy, sw.fuse(F.nll_loss)], ids=["cross_entropy", "nll_loss"])
def test_a_class_out_of_range(function, classes):
    x, target = randn(5, classes), tensor([1, classes, -1, 2**40 + 1, -100])
    assert function(x, target, reduction="none").isnan().tolist() == [False, True, True, True, False]
    with sw.backend("eager"), pytest.raises(IndexError, match=f"Target {classes} is out of bounds"):
        function(x, target)
    (gradient,) = torch.autograd.grad(function(x.requires_grad_(), target, reduction="sum"), x)
    assert gradient.isnan().sum(1).tolist() == [0, classes, classes, classes, 0]


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "ignore_index": 7, "reduction": "sum"}])
def test_unaligned_logits_are_read_once_each_way_and_left_alone(launches, options):
    x, target = randn(4, 9001, dtype=torch.bfloat16, grad=True), tensor([0, 7, 9000, 3])
    weight, before = positive(9001, dtype=x.dtype) if options else None, x.detach().clone()
    x.data[1, 5] = before[1, 5] = 0 if options else -INF
    found = []

    def step():
        found.extend([loss := sw.cross_entropy(x, target, weight, **options), *torch.autograd.grad(loss, x, seed)])

    seed = tensor(1.0, x.dtype)
    assert other_work(step) == [] and len(launches) == 4
    assert [launch.access_bytes for launch in (launches[0], launches[-1])] == [16, 16]
    assert_equal(x.detach(), before)
    exact = before.double().requires_grad_()
    wanted = F.cross_entropy(exact, target, weight.double() if options else None, **options)
    assert_rounded(found[0], wanted)
    terms = exact.detach().softmax(1) + 1 / 9001
    assert_rounded(found[1], torch.autograd.grad(wanted, exact)[0], terms, roundings=32)


def test_cross_entropy_allocates_only_the_gradient():
    x, target = (
        torch.empty(4096, 50257, dtype=torch.bfloat16, device="meta"),
        torch.empty(4096, dtype=int, device="meta"),
    )
    for function in (sw.cross_entropy, sw.fuse(lambda x, target: F.cross_entropy(x.float(), target))):
        calls = planned_calls(function, [x, target], {})
        assert sum(call.forward.bytes + call.backward.bytes for call in calls) < 3.001 * x.nbytes


def test_the_cpus_autocast_widens_the_loss(backend):
    x, target = torch.randn(3, 4, dtype=torch.bfloat16).to(DEVICE), tensor([0, 1, 2])
    for enabled in (False, True, False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            assert sw.cross_entropy(x, target).dtype == F.cross_entropy(x, target).dtype


@pytest.mark.parametrize(
    "call",
    [
        lambda m, x: m.layer_norm(x, (3,)),
        lambda m, x: m.layer_norm(x, 4),
        lambda m, x: m.layer_norm(x, (4,), x[:, 0]),
        lambda m, x: m.layer_norm(x, (4,), eps=None),
        lambda m, x: m.cross_entropy(x, x, reduction=None),
        lambda m, x: m.cross_entropy(x, x, ignore_index=None),
        lambda m, x: m.rms_norm(x, ()),
        lambda m, x: m.rms_norm(x.long(), (4,)),
        lambda m, x: m.log_softmax(x, 2),
        lambda m, x: m.cross_entropy(x, x[0].long()),
        lambda m, x: m.cross_entropy(x, x[:, 0]),
        lambda m, x: m.cross_entropy(x, x, reduction="most"),
        lambda m, x: m.cross_entropy(x, x, label_smoothing=2.0),
        lambda m, x: m.cross_entropy(x, x[:, 0].long(), x[:, 0]),
        lambda m, x: m.cross_entropy(x, x[:, 0].long(), [1.0] * 4),
    ],
)
def test_errors_are_pytorchs(call):
    with pytest.raises((RuntimeError, TypeError, ValueError, IndexError)) as theirs:
        call(F, torch.ones(3, 4))
    with pytest.raises(theirs.type):
        call(sw, torch.ones(3, 4, device=DEVICE))
