"""PyTorch's own OpInfo inputs: values, dtypes, strides, gradients and exception types.

By default a fixed sample runs. `--full-conformance` runs them all, and `-rP` shows each count.
"""

import zlib

import pytest
import torch
from torch.testing import assert_close

import stridewise as sw
from stridewise.formula.dtypes import HALVES, SUPPORTED
from stridewise.runtime.operands import tensors_in

from .helpers import DEVICE, randn, with_gaps
from .known import COMPUTING

pytest.importorskip("expecttest")
from torch.testing._internal.common_methods_invocations import op_db

NAMES = {name: name for name in sw.__all__ if name not in ("linear", "glu", "softmax", "log_softmax")} | {
    "nn.functional.glu": "glu"
}
OPS = [op for op in op_db if op.name in NAMES]
FUSED = [
    op
    for op in op_db
    if op.name.removeprefix("nn.functional.") in COMPUTING - {"empty_like"}
    and op not in OPS
    and op.variant_test_name not in ("nuc", "reflect", "replicate", "replicate_negative", "circular")
]
LOOKUPS = ("index_select", "gather", "take_along_dim", "nn.functional.embedding", "__getitem__", "index_put")
LOOKUPS += ("index_add", "index_reduce", "scatter_add", "scatter_reduce", "flip", "roll")
FUSED += [op for op in op_db if op.name in LOOKUPS and op.variant_test_name != "prod"]
SAMPLED_DTYPES = (torch.float32, torch.bfloat16, torch.int32, torch.bool)
ONE_IN = 40
FULL = pytest.mark.sweep("--full-conformance")
REFUSED = ("a matrix norm", "`where` of a condition alone", "that requires grad", "a move to")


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
        if op.name in ("remainder", "fmod") and native.dtype in HALVES:  # which round their operands first
            exact_args = [x if torch.is_tensor(x) else torch.tensor(x).to(native.dtype).item() for x in exact_args]
        if op.name == "remainder" and not torch.is_tensor(args[0]):  # PyTorch has no gradient for this spelling
            exact_args[0] = torch.tensor(args[0], dtype=torch.result_type(*exact_args))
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
        seed = randn(*got.shape, dtype=got.dtype)
        leaves, exact_leaves = (
            [x for x in group if torch.is_tensor(x) and x.requires_grad] for group in (args, exact_args)
        )
        gradients, seed = torch.autograd.grad(got, leaves, seed), seed.to(exact)
        expected = torch.autograd.grad(exact, exact_leaves, seed)
        slacks = gradient_slacks(op, exact_args, sample.kwargs, exact.detach(), seed, got.dtype)
        for found, wanted, slack in zip(gradients, expected, slacks, strict=True):
            found, wanted = found.cpu(), wanted.to(found.dtype)
            assert_close(torch.where((found - wanted).abs() <= slack, wanted, found), wanted, equal_nan=True)
    return True


def gradient_slacks(op, args, kwargs, result, seed, dtype):
    """For each gradient, by element, the error of terms that cancel: both sides round those, in their own order."""
    leaves = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    if dtype in HALVES and op.name in ("sigmoid", "tanh"):
        return [2 * torch.finfo(dtype).eps * seed.abs()]  # as in PyTorch, their backward reads the rounded result
    if len(leaves) < 2 or leaves[0].shape == leaves[1].shape:
        return [0] * len(leaves)
    whole = [x.detach().expand(result.shape).requires_grad_() for x in leaves]
    terms = torch.autograd.grad(op(*whole, **kwargs), whole, seed)
    sums = [term.abs().sum_to_size(x.shape).nan_to_num(0, 0, 0) for term, x in zip(terms, leaves, strict=True)]
    return [4 * torch.finfo(result.dtype).eps * total for total in sums]


def with_dtypes(ops):
    """Each operation with each dtype that PyTorch takes for it."""
    cases = [
        pytest.param(op, dtype, id=f"{op.full_name}-{dtype}", marks=() if dtype in SAMPLED_DTYPES else FULL)
        for op in ops
        for dtype in SUPPORTED
        if op.supports_dtype(dtype, "cpu") and op.supports_dtype(dtype, DEVICE)
    ]
    return pytest.mark.parametrize(("op", "dtype"), cases)


@pytest.fixture
def full(request):
    return request.config.getoption("--full-conformance")


def takes_kernels(sample):
    values = (sample.input, *sample.args, *sample.kwargs.values())
    if DEVICE == "cuda" and not any(x.is_cuda for x in tensors_in(values)):  # numbers alone give a result on the CPU
        return False
    return all(
        x.dtype in SUPPORTED
        if torch.is_tensor(x)
        else not isinstance(x, complex) and x not in (torch.complex64, torch.complex128)
        for x in values
    )


@pytest.mark.thorough(sample=35)
@with_dtypes(OPS)
def test_samples_and_references(full, op, dtype):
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


def inputs_of(op, dtype, full):
    grad = dtype.is_floating_point and op.supports_autograd
    try:
        samples = list((op.reference_inputs if full else op.sample_inputs)(DEVICE, dtype, requires_grad=grad))
    except ValueError:  # a few of these include integers, and cannot be made to require grad
        samples = [*op.sample_inputs(DEVICE, dtype, requires_grad=grad), *op.reference_inputs(DEVICE, dtype)]
    return list(filter(takes_kernels, samples))


def fused(op):
    """Our drop-in if there is one, and otherwise PyTorch's function, fused."""
    return getattr(sw, op.name.removeprefix("nn.functional."), None) or sw.fuse(op.op)


def as_double(x):
    if torch.is_tensor(x):
        return with_gaps(x.double()).requires_grad_(x.requires_grad) if x.is_floating_point() else x
    return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x


def results_and_gradients(function, args, kwargs, seeds):
    results = tensors_in(function(*args, **kwargs))
    seeds += [randn(*y.shape, dtype=y.dtype) for y in results[len(seeds) :]]
    pairs = [(y, seed.to(y.dtype)) for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
    leaves = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
    return results, torch.autograd.grad(
        [y for y, _ in pairs], leaves, [g for _, g in pairs], allow_unused=True
    ) if pairs else ()


def stays_with_pytorch(op, args, kwargs):
    if op.name in ("__getitem__", "index_put"):
        parts = args[1] if type(args[1]) is tuple else (args[1],)
        indices = [x for x in parts if isinstance(x, (torch.Tensor, list, tuple, bool))]
        is_one_index = len(indices) == 1 and torch.is_tensor(indices[0]) and indices[0].dtype == torch.int64
        return not is_one_index or not kwargs.get("accumulate", op.name == "__getitem__")
    return any(kwargs.get(name) for name in ("max_norm", "scale_grad_by_freq", "sparse"))


def check_fused(op, sample):
    args, kwargs, seeds = [detached(x) for x in (sample.input, *sample.args)], sample.kwargs, []
    if "weight" in kwargs and op.name.endswith(("loss", "entropy")) and kwargs["weight"] is not None:
        kwargs = kwargs | {"weight": kwargs["weight"].detach()}
    try:
        ours = results_and_gradients(fused(op), args, kwargs, seeds)
    except NotImplementedError as error:
        if any(refused in str(error) for refused in REFUSED) or stays_with_pytorch(op, args, kwargs):
            return True
        raise
    native = results_and_gradients(op, args, kwargs, seeds)
    if op.name.endswith("rms_norm") and kwargs.get("eps") is None:  # whose default depends on the dtype
        kwargs = kwargs | {"eps": torch.finfo(torch.promote_types(args[0].dtype, torch.float32)).eps}
    exact = results_and_gradients(op, [*map(as_double, args)], {k: as_double(x) for k, x in kwargs.items()}, seeds)
    if op.name.endswith("norm") and args[0].numel() and any(gradient is None for gradient in native[1]):
        assert not ours[1][0].any()  # order 0, where we give zeros
        ours = ours[0], native[1]
    assert [gradient is None for gradient in ours[1]] == [gradient is None for gradient in native[1]]
    for got, wanted in zip(ours[0], native[0], strict=True):
        assert (got.dtype, got.shape, got.requires_grad) == (wanted.dtype, wanted.shape, wanted.requires_grad)
        strides = zip(got.shape, got.stride(), wanted.stride(), strict=True)
        assert not got.numel() or all(n == 1 or s == t for n, s, t in strides)
    for got, theirs, wanted in zip(*map(tensors_in, (ours, native, exact)), strict=True):
        if got.is_floating_point() and got.numel():
            # Where terms cancel, as close to float64 as PyTorch's own result is, within a factor.
            slack = 4 * (theirs - wanted).abs().nan_to_num(0, 0, 0).max()
            got = torch.where(((got - wanted).abs() <= slack) | (got == theirs), wanted.to(got.dtype), got)
        assert_close(got, wanted.to(got.dtype), equal_nan=True)
    return True


@pytest.mark.thorough(sample=131)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore:Mismatch dtype")
@with_dtypes(FUSED)
def test_inside_fuse(full, op, dtype):
    samples, choice = inputs_of(op, dtype, full), zlib.crc32(op.full_name.encode())
    with sw.backend("eager"):  # which is quick, and shares all but the kernels
        assert all(check_fused(op, sample) for sample in samples[:: 1 if full else 1 + len(samples) // 8])
    if full or dtype == SAMPLED_DTYPES[choice % 2] or not op.supports_dtype(torch.float32, "cpu"):
        assert all(check_fused(op, sample) for sample in (samples if full else [samples[choice % len(samples)]]))
    print(f"inputs passed: {len(samples)}")


@pytest.mark.thorough(sample=15)
@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize("op", [op for op in FUSED if op.error_inputs_func], ids=lambda op: op.full_name)
def test_errors_inside_fuse(op):
    for error in op.error_inputs(DEVICE):
        sample = error.sample_input
        if error.error_type is Exception:
            continue  # we take a number on either side
        with pytest.raises(NotImplementedError if "out" in sample.kwargs else error.error_type):
            fused(op)(sample.input, *sample.args, **sample.kwargs)
