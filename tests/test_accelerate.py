import copy

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise.kernels import compiler

from .helpers import DEVICE, doubles, positive, randn, run_python, tensor, value_and_gradients


def everything(x, w):
    y = (x + w) * 2 - 1 / w + (3 - x) ** 2 + 2**w + x % w + torch.maximum(x, w).tanh() + torch.divide(x, w)
    y *= w
    y /= 3
    return functional.softmax(y, -1) + torch.sigmoid(y).softmax(dim=0) + functional.glu(y).sum()


def test_functions_methods_and_operators_are_taken(launches):
    inputs = doubles((3, 4), (4,))
    with sw.accelerate() as report:
        found = value_and_gradients(everything, inputs)
    assert_close(found, value_and_gradients(everything, inputs))
    assert not report.left and report.taken.total() == 24 < len(launches)
    assert "took 24 calls" in str(report)


def test_the_report_counts_bytes_saved():
    x, w = randn(64, 64, grad=True), randn(64, grad=True)
    with sw.accelerate() as report:
        x * w
    assert report.bytes_saved == pytest.approx(3 * x.nbytes, rel=0.02)


@pytest.mark.sparse
def test_calls_that_it_cannot_take_go_to_pytorch(launches):
    x = randn(3)
    with sw.accelerate() as report:
        assert (x * 1j).is_complex() and (x.to("meta") + 1).is_meta and (x.to_sparse() * 2).is_sparse
        with pytest.raises(RuntimeError, match="must match"):
            x + randn(4)
        with pytest.raises(TypeError):
            x / "a"
        with sw.backend("eager"):
            x + x
    assert not launches and not report.taken and ("mul", "no kernel takes complex numbers") in report.left


@pytest.mark.parametrize("error", [RuntimeError, TypeError, AssertionError, torch.OutOfMemoryError])
@pytest.mark.parametrize("stage", ["compile", "launch"])
@pytest.mark.parametrize("call", [torch.mul, torch.Tensor.mul_, lambda x, _: x.softmax(0)])
def test_a_kernel_that_fails_is_not_hidden(monkeypatch, launches, call, stage, error):
    def fail(*_):
        raise error("broken kernel")

    monkeypatch.setattr(compiler, "starter", fail if stage == "compile" else lambda *_: fail)
    x = randn(3)
    with sw.accelerate() as report, pytest.raises(error, match="broken kernel"):
        call(x, 2)
    assert not report.taken and not report.left


def test_spellings_that_only_pytorch_knows_go_to_it_and_a_write_happens_once():
    x = tensor([[2.0, 3.0]])
    with sw.accelerate() as report:
        with pytest.warns(UserWarning, match="Implicit dimension"):
            implicit = functional.softmax(x)
        assert x.softmax(1, float).dtype == torch.float64
        x **= np.array(2.0)
    assert_close(implicit, tensor([[2.0, 3.0]]).softmax(1))
    assert x.tolist() == [[4, 9]] and (report.taken.total(), report.left.total()) == (2, 1)


@pytest.mark.no_kernels
def test_cpu_calls_are_left_where_kernels_cannot_take_them():
    code = "import torch, stridewise as sw\nwith sw.accelerate() as report: torch.ones(2) * 2\nprint(report)"
    assert "left 1 x mul: not on a GPU" in run_python("-c", code, STRIDEWISE_BACKEND="triton", TRITON_INTERPRET="0")


def test_auto_leaves_small_and_cpu_calls(launches):
    with sw.backend("auto"), sw.accelerate() as report:
        assert (tensor([[2.0]]) * tensor([3.0])).item() == 6
    assert not launches and report.left == {("mul", "too small" if DEVICE == "cuda" else "not on a GPU"): 1}


def test_it_nests_decorates_and_ends_after_an_exception(launches):
    x = randn(3)

    @sw.accelerate()
    def fails():
        with sw.accelerate():
            x * 2
        x * 2
        raise KeyError

    for _ in range(2):
        with pytest.raises(KeyError):
            fails()
    x * 2
    assert len(launches) == 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_equal_shapes(reentrant):
    def block(x, w):
        return (x * w / (w + x)).tanh()

    inputs = doubles((4, 4), (4, 4))
    with sw.accelerate() as report:
        result = checkpoint(block, *inputs, use_reentrant=reentrant)
    result.sin().sum().backward()
    assert_close(tuple(x.grad for x in inputs), value_and_gradients(block, inputs)[1])
    assert reentrant or {reason for _, reason in report.left} == {"saved-tensor hooks are active"}


def test_autocast_dtypes_are_unchanged():
    inputs = positive(3, 4, dtype=torch.bfloat16), positive(4, dtype=torch.bfloat16)
    with torch.autocast(DEVICE, torch.bfloat16):
        with sw.accelerate():
            ours = everything(*inputs)
        assert_close(ours, everything(*inputs), rtol=2**-6, atol=0)


@pytest.mark.no_kernels
def test_compile_inside_and_outside():
    inputs = doubles((3, 4), (4,))
    with sw.accelerate():
        inside = torch.compile(everything, backend="aot_eager", fullgraph=True)(*inputs)

    def outside(*inputs):
        with sw.accelerate():
            return everything(*inputs)

    assert_close(
        [inside, torch.compile(outside, backend="aot_eager", fullgraph=True)(*inputs)], [everything(*inputs)] * 2
    )


@pytest.mark.thorough(sample=1)
@pytest.mark.parametrize("name", ["Bert", "Llama"])
def test_hugging_face_models_train_as_in_eager(name):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "vocab_size": 20,
    }
    config = getattr(transformers, f"{name}Config")(**sizes, attn_implementation="eager")
    model = getattr(transformers, "BertForMaskedLM" if name == "Bert" else "LlamaForCausalLM")(config).to(DEVICE).eval()
    ids = torch.randint(20, (2, 6), device=DEVICE)
    mask = (torch.arange(6, device=DEVICE) < tensor([[6], [4]])).long()

    def train(model):
        optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.05), []
        for _ in range(3):
            output = model(ids, attention_mask=mask, labels=ids)
            optimizer.zero_grad()
            output.loss.backward()
            optimizer.step()
            seen.append((output.loss, output.logits, [p.grad for p in model.parameters()]))
        return seen

    with sw.accelerate() as report:
        ours = train(copy.deepcopy(model))
    assert_close(ours, train(model), rtol=1e-4, atol=1e-5)
    assert ours[-1][0] < ours[0][0] and report.taken["softmax"] == 3 and report.taken["add"] > 3
    if name == "Bert":
        from examples.pretrained_bert import compared

        assert compared(model, {"input_ids": ids}).shape == (2, 6, 20)


@pytest.mark.no_kernels
def test_a_graph_break_does_not_mix_up_operations():
    def broken(x, y):
        with sw.accelerate():
            product = x * y
            print(end="")
            return product, x / y

    assert [y.item() for y in torch.compile(broken, backend="eager")(tensor([6.0]), tensor([3.0]))] == [18, 2]


def test_our_own_cell_checkpoints_inside_the_mode():
    cell, h = sw.nn.LSTMCell(3, 4, device=DEVICE), randn(2, 4, grad=True)
    x = randn(2, 3)
    with sw.accelerate():
        result = checkpoint(lambda h: cell(x, (h, h))[0], h, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.sum(), h) for y in (result, cell(x, (h, h))[0])))
