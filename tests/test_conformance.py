"""PyTorch's own OpInfo inputs: values, dtypes, strides, gradients and exception types.

By default a fixed sample runs. `--full-conformance` runs them all, and `-rP` shows each count.
"""

import zlib

import pytest
import torch
from torch.testing import assert_close

import stridewise as sw
from stridewise.formula.dtypes import HALVES, SUPPORTED

from .helpers import DEVICE, randn

pytest.importorskip("expecttest")
from torch.testing._internal.common_methods_invocations import op_db

NAMES = {name: name for name in sw.__all__ if name not in ("linear", "glu")} | {"nn.functional.glu": "glu"}
OPS = [op for op in op_db if op.name in NAMES]
SAMPLED_DTYPES = (torch.float32, torch.bfloat16, torch.int32, torch.bool)
ONE_IN = 40


def detached(value):
    return value.detach().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value


def on_cpu(value, widen=False):
    if not torch.is_tensor(value):
        return value
    dtype = torch.float32 if widen and value.dtype in HALVES else value.dtype
    storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage().cpu()).to(dtype)
    return storage.as_strided(value.shape, value.stride(), value.storage_offset()).requires_grad_(value.requires_grad)


def check_sample(op, sample):
    ours, args = getattr(sw, NAMES[op.name]), [detached(x) for x in (sample.input, *sample.args)]
    try:
        native = op(*args, **sample.kwargs)
        # Halves are compared with PyTorch's fp32 result, rounded once.
        exact_args = [on_cpu(x, widen=native.dtype in HALVES and "dtype" not in sample.kwargs) for x in args]
        exact = op(*exact_args, **sample.kwargs)
    except RuntimeError as error:
        if "ZeroDivisionError" in str(error):
            return ours(*args, **sample.kwargs) is not None
        with pytest.raises(RuntimeError):
            ours(*args, **sample.kwargs)
        return True
    got = ours(*args, **sample.kwargs)
    assert (got.dtype, got.shape) == (native.dtype, native.shape)
    assert not got.numel() or all(
        n == 1 or s == t for n, s, t in zip(got.shape, got.stride(), native.stride(), strict=True)
    )
    assert_close(got.cpu(), exact.to(got.dtype), equal_nan=True)
    if got.requires_grad and op.supports_autograd:
        seed = randn(*got.shape, dtype=got.dtype)  # ones would make softmax's gradient zero
        leaves, exact_leaves = (
            [x for x in group if torch.is_tensor(x) and x.requires_grad] for group in (args, exact_args)
        )
        gradients = torch.autograd.grad(got, leaves, seed)
        for found, wanted in zip(gradients, torch.autograd.grad(exact, exact_leaves, seed.to(exact)), strict=True):
            # As in PyTorch, these three read their rounded result in the backward.
            slack = (
                {"atol": 2 * torch.finfo(got.dtype).eps, "rtol": 0.02}
                if got.dtype in HALVES and op.name in ("sigmoid", "tanh", "softmax")
                else {}
            )
            assert_close(found.cpu(), wanted.to(found.dtype), equal_nan=True, **slack)
    return True


def takes_kernels(sample):
    values = (sample.input, *sample.args, *sample.kwargs.values())
    return all(
        x.dtype in SUPPORTED
        if torch.is_tensor(x)
        else not isinstance(x, complex) and x not in (torch.complex64, torch.complex128)
        for x in values
    )


@pytest.mark.parametrize("dtype", SUPPORTED, ids=str)
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_samples_and_references(request, op, dtype):
    full = request.config.getoption("--full-conformance")
    if (
        not op.supports_dtype(dtype, "cpu")
        or not op.supports_dtype(dtype, DEVICE)
        or not (full or dtype in SAMPLED_DTYPES)
    ):
        pytest.skip("not in the fixed sample, or not a dtype that PyTorch takes")
    grad = dtype.is_floating_point and op.supports_autograd
    samples = [s for s in op.reference_inputs(DEVICE, dtype, requires_grad=grad) if takes_kernels(s)]
    if not full:
        small = [s for s in samples if not torch.is_tensor(s.input) or s.input.numel() < 20000]
        samples = small[zlib.crc32(f"{op.full_name}{dtype}".encode()) % min(ONE_IN, len(small)) :: ONE_IN]
    assert all(check_sample(op, sample) for sample in samples)
    print(f"inputs passed: {len(samples)}")


@pytest.mark.parametrize("op", [op for op in OPS if op.error_inputs_func], ids=lambda op: op.full_name)
def test_errors(op):
    count = 0
    for error in op.error_inputs(DEVICE):
        sample = error.sample_input
        args = (sample.input, *sample.args)
        if not all(map(torch.is_tensor, args)) and not issubclass(error.error_type, RuntimeError):
            continue  # we take a number on either side
        with pytest.raises(error.error_type):
            getattr(sw, NAMES[op.name])(*args, **sample.kwargs)
        count += 1
    print(f"inputs passed: {count}")
