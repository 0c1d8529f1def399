"""Bad input raises PyTorch's exception type, names the offending values, and writes nothing."""

import pytest
import torch

import stridewise as sw

from .helpers import DEVICE, assert_equal, randn, run_python, tensor


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


BAD_CALLS = [
    (lambda x: sw.add_(x, randn(5)), RuntimeError, r"\(4, 6\) and \(5,\)"),
    (lambda x: sw.add_(x[0], randn(4, 6)), RuntimeError, r"\[6\] doesn't match the broadcast shape \[4, 6\]"),
    (lambda x: sw.add(x[0], randn(4, 6), out=x[1:].expand(1, 3, 6).int()), RuntimeError, "can't be cast"),
    (lambda x: sw.add_(x, randn(4), axis=2), IndexError, r"\[0, 1\].*got 2"),
    (lambda x: sw.add_(x, randn(4), axis=-2), IndexError, "got -2"),
    (lambda x: sw.add_(x, randn(4), axis=0.0), TypeError, "axis must be an integer, not 0.0"),
    (lambda x: sw.add_(x, randn(6), axis=0), RuntimeError, r"\(4\).*\(6\)"),
    (lambda x: sw.add_(x[0], randn(6, 1), axis=0), RuntimeError, "doesn't match"),
    (lambda x: sw.mul_(x, "2"), TypeError, "not str"),
    (lambda x: sw.mul_(x, [1]), TypeError, "not list"),
    (lambda x: sw.mul_(2, x), TypeError, "must be Tensor, not int"),
    (lambda x: sw.mul_(x, 2**64), OverflowError, str(2**64)),
    (lambda x: sw.mul(x, x, out=[]), TypeError, "'out' must be Tensor"),
    (lambda x: sw.tanh(1.0), TypeError, "must be Tensor, not float"),
    (lambda x: sw.mul_(x, torch.ones(6, device="meta")), RuntimeError, "device.*meta"),
    (lambda x: sw.div_(x, 2, rounding_mode="round"), RuntimeError, "'round'"),
    (lambda x: sw.div_(x.view(torch.int32), 2), RuntimeError, "torch.float32 can't be cast.*torch.int32"),
    (lambda x: sw.sigmoid_(x.view(torch.int32)), RuntimeError, "can't be cast"),
    (lambda x: sw.add_(x.view(torch.int32), 1, alpha=0.5), RuntimeError, "alpha must not be a floating"),
    (lambda x: sw.add_(x.view(torch.int8), 1, alpha=300), RuntimeError, "300 cannot be converted to type torch.int8"),
    (lambda x: sw.add_(x, 1, alpha=True), RuntimeError, "Boolean alpha"),
    (lambda x: sw.add_(x, 1, alpha=x), TypeError, "alpha must be a number"),
    (lambda x: sw.sub_(x, x > 0), RuntimeError, "bool tensor"),
    (lambda x: sw.pow_(x.view(torch.int32), -1), RuntimeError, "negative integer powers"),
    (lambda x: sw.heaviside_(x, x.double()), RuntimeError, "torch.float32 and torch.float64"),
    (lambda x: sw.tanh_(x[0, :1].expand(3)), RuntimeError, r"more than one element.*strides \(0,\)"),
    (lambda x: sw.add_(x[1:], x[:-1]), RuntimeError, "offsets 0 and 6"),
    (lambda x: sw.add_(x, x[0]), RuntimeError, "single memory location"),
    (lambda x: sw.add(x[:-1], 1, out=x[1:]), RuntimeError, "single memory location"),
    (lambda x: sw.add(x, randn(2, 4, 6), out=x), RuntimeError, "doesn't match"),
    (lambda x: sw.add(randn(4, 6, grad=True), 1, out=x), RuntimeError, "automatic differentiation"),
    (lambda x: sw.tanh_(x.requires_grad_()), RuntimeError, "^a leaf Variable"),
    (lambda x: sw.tanh_(x.requires_grad_()[0]), RuntimeError, "a view of a leaf"),
    (lambda x: sw.mul_(x.chunk(2)[0], randn(6, grad=True)), RuntimeError, "multiple views"),
    (lambda x: sw.tanh_(in_inference_mode(x)), RuntimeError, "inference tensor"),
    (lambda x: sw.mul_(x.copy_(x.clone().requires_grad_()), in_inference_mode(x)), RuntimeError, "Inference tensors"),
    (lambda x: sw.activate_slices_(x, {0: "tanh"}, dim=2), IndexError, "got 2"),
    (lambda x: sw.activate_slices_(x[0, 0], {0: "tanh"}), IndexError, "out of range"),
    (lambda x: sw.activate_slices_(x, {0: "tanh", 6: "tanh"}), IndexError, "6 is out of range for 6"),
    (lambda x: sw.activate_slices_(x, {0: "tanh", -6: "relu"}), ValueError, "named twice"),
    (lambda x: sw.activate_slices_(x, {0: "tanh"}, chunks=4), RuntimeError, "size 6.*4 chunks"),
    (lambda x: sw.activate_slices_(x, {}, chunks=0), RuntimeError, "0 chunks"),
    (lambda x: sw.activate_slices_(x, {0: "tanh", 1: "swish"}), ValueError, "'swish'"),
    (lambda x: sw.activate_slices_(x, ["tanh"]), ValueError, "1 activations for 6"),
    (lambda x: sw.activate_slices_(x, "tanh"), TypeError, "'tanh'"),
    (lambda x: sw.lstm_gates(x, x), RuntimeError, r"4 \* H.*\(4, 6\)"),
    (lambda x: sw.gru_gates(x, x, x[:3, :2]), RuntimeError, "must match"),
    (lambda x: sw.glu(x[:3], 0), RuntimeError, r"\(3, 6\)"),
    (lambda x: sw.softmax(x, 2), IndexError, "got 2"),
    (lambda x: sw.softmax(x.long()), NotImplementedError, "torch.int64"),
    (lambda x: sw.softmax(x, mask=x > 0), TypeError, "torch.bool"),
    (lambda x: sw.softmax(x, mask=x.T), RuntimeError, r"\(6, 4\) does not broadcast"),
    (lambda x: sw.linear(x, x, randn(3), "tanh"), RuntimeError, r"\(3,\) does not broadcast"),
    (lambda x: sw.linear(x, x, randn(4).double(), "tanh"), RuntimeError, "same dtype"),
]


@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS)
def test_bad_call(backend, call, kind, message):
    x = randn(4, 6)
    before = x.clone()
    with pytest.raises(kind, match=message):
        call(x)
    assert_equal(x.detach(), before)


def test_a_warm_cache_skips_no_check(backend):
    x = randn(12)
    sw.add_(x[:8], randn(12)[4:])
    with pytest.raises(RuntimeError, match="single memory location"):
        sw.add_(x[:8], x[4:])
    with pytest.raises(RuntimeError, match="leaf"):
        sw.add_(randn(8, grad=True), x[4:])


@pytest.mark.sparse
def test_the_triton_backend_refuses_what_auto_leaves_to_pytorch():
    dense = tensor([[1.0, 0.0]])
    for x in (dense.to(torch.complex64), dense.to_sparse()):
        with pytest.raises(NotImplementedError, match="no kernel takes"):
            sw.mul(x, 2)
        with sw.backend("auto"):
            assert_equal(sw.mul(x, x).to_dense(), (x * x).to_dense())
            assert_equal(sw.div(x, 2).to_dense(), (x / 2).to_dense())
    with sw.backend("auto"):
        assert_equal(sw.add(dense, 1j, out=torch.empty(1, 2, dtype=torch.complex64, device=DEVICE)), dense + 1j)


@pytest.mark.no_kernels
def test_unknown_backends_and_devices_without_kernels():
    with pytest.raises(ValueError, match="'cuda'"), sw.backend("cuda"):
        pass
    assert "STRIDEWISE_BACKEND must be" in run_python("-c", "import stridewise", fails=True, STRIDEWISE_BACKEND="fast")
    code = "import torch, stridewise; stridewise.add(torch.ones(1), 1)"
    assert "cannot run tensors on cpu" in run_python(
        "-c", code, fails=True, STRIDEWISE_BACKEND="triton", TRITON_INTERPRET="0"
    )
