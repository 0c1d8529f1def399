import os
import subprocess
import sys
import traceback
from pathlib import Path

import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import stridewise as sw
from stridewise.runtime.operands import tensors_in

from .terms import Terms

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# What runs the kernels. Where none of the three does, ptxsim runs them compiled on CPU tensors.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
SIMULATED_GPU = "simcuda" in sys.modules
REAL_GPU = DEVICE == "cuda" and not SIMULATED_GPU
SIMULATED = not (INTERPRETED or REAL_GPU)  # by ptxsim, on either kind of tensor
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INF, NAN = float("inf"), float("nan")


def tensor(data, dtype=None, grad=False):
    return torch.tensor(data, dtype=dtype, device=DEVICE, requires_grad=grad)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE, dtype).requires_grad_(grad)


def positive(*shape, dtype=torch.float32, grad=False):
    return (torch.rand(shape, dtype=torch.float64) + 0.5).to(DEVICE, dtype).requires_grad_(grad)


def doubles(*shapes):
    return [positive(*shape, dtype=torch.float64, grad=True) for shape in shapes]


def with_gaps(x):
    """A copy that PyTorch's scalar CPU code reads. Its vectorized code disagrees about gradients at NaN and -0.0."""
    return torch.stack([x.detach()] * 2, -1)[..., 0]


def compiled(function, **options):
    return torch.compile(function, backend="stridewise", **options)


def assert_equal(got, wanted):
    assert_close(got, wanted, rtol=0, atol=0, equal_nan=True, check_device=False)


def bits(x):
    return x.detach().cpu().contiguous().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def assert_same_bits(got, wanted):
    """Equal, with the signs of zeros too. Any NaN matches any other."""
    assert_equal(got, wanted)
    assert_equal(bits(got.masked_fill(got.isnan(), 0)), bits(wanted.masked_fill(wanted.isnan(), 0)))


def assert_rounded(got, exact, terms=None, roundings=4):
    """Each element is within one rounding to `got`'s dtype, plus a few in the compute type at the scale of `terms`.

    `terms` is, for each element, the size of what was added up to give it. By default that is the element itself.
    """
    assert got.shape == exact.shape
    own, compute = torch.finfo(got.dtype), torch.finfo(torch.promote_types(got.dtype, torch.float32))
    got, exact = got.detach().double(), exact.detach()
    terms = exact.abs() if terms is None else terms
    bound = (own.eps * exact.abs() + roundings * compute.eps * terms).nan_to_num(0, 0, 0) + own.tiny * own.eps
    wrong = ~((got == exact) | ((got - exact).abs() <= bound) | (got.isnan() & exact.isnan()))
    assert not wrong.any(), (
        f"{int(wrong.sum())} of {wrong.numel()} elements are off, first at {wrong.nonzero()[0].tolist()}: "
        f"{got[wrong][0]} is not within {bound[wrong][0]} of {exact[wrong][0]}"
    )


def value_and_gradients(function, inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), inputs)


def check_against_float64(ours, reference, inputs, roundings=16, keep_layout=False):
    """Outputs, and the gradients of the inputs that require one. Returns both.

    Incoming gradients are contiguous, or with `keep_layout` laid out as the outputs are.
    """
    exact = [
        x.detach().double().requires_grad_(x.requires_grad) if torch.is_tensor(x) and x.is_floating_point() else x
        for x in inputs
    ]
    leaves, exact_leaves = ([x for x in tensors_in(group) if x.requires_grad] for group in (inputs, exact))
    outputs = tensors_in(ours(*inputs))
    seeds = [positive(*y.shape, dtype=y.dtype) for y in outputs]
    if keep_layout:
        seeds = [torch.empty_like(y).copy_(seed) for y, seed in zip(outputs, seeds, strict=True)]
    gradients = torch.autograd.grad(outputs, leaves, seeds) if leaves else ()
    with sw.backend("eager"), Terms() as terms:  # which cannot follow a kernel
        wanted = tensors_in(reference(*exact))
        wanted += torch.autograd.grad(wanted, exact_leaves, [g.double() for g in seeds]) if leaves else ()
    for got, value in zip([*outputs, *gradients], wanted, strict=True):
        assert_rounded(got, value.double(), terms.of(value), roundings)
    return outputs, gradients


def check_derivatives(function, inputs):
    """First and second order, in reverse and forward mode, batched too."""
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **options)


def saved_by(function, *inputs):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*inputs)
    return [x for x in saved if x.dim()]


def saved_bytes(function):
    """The size of the memory that a call keeps for its backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()) or x, lambda x: x):
        function()
    return sum(storage.nbytes() for storage in set(saved))


def other_work(function):
    """The torch operations of a call that move data."""

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            # The interpreter rounds to bf16 in torch.
            in_kernel = any("interpreter" in frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
            if not (func.is_view or "empty" in str(func) or "_unsafe_view" in str(func) or in_kernel):
                names.append(str(func))
            return result

    names = []
    with Watch():
        function()
    return names


def run_python(*arguments, fails=False, cwd=ROOT, **environment):
    """The output of a fresh interpreter, whose kernels run on the real or simulated GPU, or else interpreted."""
    environment = {
        **os.environ,
        "TRITON_INTERPRET": "0" if DEVICE == "cuda" else "1",
        "PYTHONPATH": str(ROOT),
        **environment,
    }
    if SIMULATED_GPU:
        environment = sys.modules["simcuda"].child_environment(environment)
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=500
    )
    assert bool(done.returncode) == fails, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout + done.stderr
