"""Every way that PyTorch runs a function, on one call of each kind, beside its plain twin."""

import contextlib
import itertools
import threading

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from torch import func
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stridewise as sw
from stridewise import cache

from .helpers import DEVICE, assert_equal, doubles, positive, randn, value_and_gradients
from .twins import TWINS, each_twin


def loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


TRANSFORMS = {
    "vmap": lambda f, x, w: func.vmap(f, (2, None))(torch.stack([x, 2 * x], 2), w),
    "vmap of the small operand": lambda f, x, w: func.vmap(f, (None, 0))(x, torch.stack([w, 2 * w])),
    "per-sample gradients": lambda f, x, w: func.vmap(func.grad(loss(f), 1), (0, None))(torch.stack([x, 2 * x]), w),
    "jacrev": lambda f, x, w: func.jacrev(f, (0, 1))(x, w),
    "jacfwd": lambda f, x, w: func.jacfwd(f, (0, 1))(x, w),
    "hessian": lambda f, x, w: func.hessian(loss(f), 1)(x, w),
    "jacfwd twice": lambda f, x, w: func.jacfwd(func.jacfwd(f, 1), 1)(x, w),
    "jacrev of jacfwd": lambda f, x, w: func.jacrev(func.jacfwd(f, 1), 1)(x, w),
    "vjp": lambda f, x, w: func.vjp(loss(f), x, w)[1](x[0, 0]),
    "linearize": lambda f, x, w: func.linearize(f, x.detach(), w.detach())[1](x, w),
    "functionalize": lambda f, x, w: func.functionalize(f)(x, w),
    "make_fx": lambda f, x, w: make_fx(lambda x, w: value_and_gradients(f, (x, w)))(x, w)(x * 2, w),
    "vectorized jacobian": lambda f, x, w: torch.autograd.functional.jacobian(f, (x, w), vectorize=True),
}


@pytest.mark.thorough(sample=47)
@pytest.mark.parametrize(
    ("transform", "twin"),
    # PyTorch's own in-place operations fail in the one that is left out.
    [case for case in itertools.product(TRANSFORMS, TWINS) if case != ("jacfwd twice", "in place")],
)
def test_transforms(launches, transform, twin):
    inputs, (ours, theirs) = doubles((3, 4), (4,)), TWINS[twin]
    assert_close(TRANSFORMS[transform](ours, *inputs), TRANSFORMS[transform](theirs, *inputs))
    assert launches or transform in ("functionalize", "make_fx")


@each_twin
@pytest.mark.no_kernels
def test_compile_has_no_break_and_takes_dynamic_shapes(ours, theirs):
    torch._dynamo.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, backend=counter, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        inputs = doubles((rows, 4), (4,))
        assert_close(value_and_gradients(compiled, inputs), value_and_gradients(theirs, inputs))
    assert counter.frame_count == 1


@each_twin
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.no_kernels
def test_export(ours, theirs, strict):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return ours(x, w)

    shapes = ({0: torch.export.Dim.DYNAMIC}, None)
    program = torch.export.export(Model(), (positive(3, 4), positive(4)), dynamic_shapes=shapes, strict=strict)
    inputs = positive(5, 4), positive(4)
    assert_close(program.module()(*inputs), theirs(*inputs))


@pytest.mark.thorough
def test_only_division_is_opaque_to_inductor_and_it_stays_exact():
    def function(x, w):
        with sw.backend("triton"):
            return sw.div(sw.maximum(sw.mul(x, w), 0.5), 100)

    x, w = torch.arange(1.0, 200, device=DEVICE, requires_grad=True), torch.ones(1, device=DEVICE)
    counter = torch._dynamo.testing.CompileCounterWithBackend("inductor")
    result = torch.compile(function, backend=counter, fullgraph=True)(x, w)
    assert_equal(result, (x.double() / 100).float())
    assert_close(torch.autograd.grad(result.sum(), x)[0], torch.full_like(x, 0.01))
    assert [str(n.target) for n in counter.graphs[0].graph.nodes if "stridewise" in str(n.target)] == [
        "stridewise.div.default"
    ]


def test_transforms_and_backward_inside_a_compiled_function():
    ours, theirs = TWINS["binary"]
    inputs = doubles((3, 4), (4,))
    compiled = torch.compile(func.grad(loss(ours)), backend="aot_eager", fullgraph=True)
    assert_close(compiled(*inputs), func.grad(loss(theirs))(*inputs))
    total = loss(ours)(*inputs)
    torch.compile(lambda: total.backward(), backend="eager")()
    assert_close(inputs[0].grad, func.grad(loss(theirs))(*inputs))


@each_twin
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_on_another_backend(ours, theirs, reentrant):
    inputs = doubles((4, 4), (4,))
    result = checkpoint(ours, *inputs, use_reentrant=reentrant)
    with sw.backend("eager"):
        result.sin().sum().backward()
    assert_close(tuple(x.grad for x in inputs), value_and_gradients(theirs, inputs)[1])


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


CONTEXTS = {
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "saved-tensor hooks": lambda: torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.detach().cpu().numpy().copy(), lambda x: torch.from_numpy(x).to(DEVICE)
    ),
    "deterministic": deterministic,
    "default device": lambda: torch.device("meta"),
}


@each_twin
@pytest.mark.parametrize("context", CONTEXTS)
def test_contexts(launches, context, ours, theirs):
    inputs = [torch.nn.Parameter(x) for x in doubles((3, 4), (4,))]
    with CONTEXTS[context]():
        found = value_and_gradients(ours, inputs)
    assert_close(found, value_and_gradients(theirs, inputs))
    assert len(launches) >= 2 and type(found[0]) is torch.Tensor


@each_twin
def test_inference_mode_and_tensors_without_data(ours, theirs):
    x, w = doubles((3, 4), (4,))
    wanted = theirs(x, w)
    with torch.inference_mode():
        assert_close(ours(x.clone(), w), wanted)
    with FakeTensorMode() as mode:
        fake = value_and_gradients(ours, [mode.from_tensor(x), mode.from_tensor(w)])
    meta = value_and_gradients(ours, [x.to("meta"), w.to("meta")])
    for result, gradients in (fake, meta):
        assert (result.shape, result.dtype, gradients[1].shape) == (wanted.shape, wanted.dtype, w.shape)


@each_twin
def test_subclasses_keep_their_type_and_overriding_ones_see_torch_calls(launches, ours, theirs):
    class Tagged(torch.Tensor):
        pass

    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs)

    x, w = doubles((3, 4), (4,))
    for kind in (Tagged, Logged):
        launches.clear()
        result = ours(x.as_subclass(kind), w.as_subclass(kind))
        assert type(result) is kind and bool(launches) == (kind is Tagged)
        assert_close(
            torch.autograd.grad(result.sin().sum(), (x, w)),
            value_and_gradients(theirs, (x, w))[1],
            allow_subclasses=True,
        )


def test_threads_with_cold_caches():
    x, w = randn(7, 33, grad=True), randn(33, grad=True)
    barrier, found = threading.Barrier(4), []
    function = sw.fuse(lambda x, w: x * w - 0.125)

    def work():
        barrier.wait()
        with sw.backend("triton"):
            found.append(value_and_gradients(lambda x, w: sw.fmax(function(x, w), w), (x, w)))

    cache.clear()
    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(found, [value_and_gradients(lambda x, w: torch.fmax(x * w - 0.125, w), (x, w))] * 4)


@pytest.mark.no_kernels
def test_compile_takes_numpy_scalars_symbolic_dims_and_any_layout():
    def function(n, x, dim):
        slices = sw.activate_slices(x, {0: "tanh"}, 1, x.shape[1] // 2)
        return (
            sw.add(n, np.int64(2)),
            sw.heaviside(n, 0.5),
            sw.softmax(x, dim),
            sw.mul(x, x[:, 0, 0], axis=dim - dim),
            slices,
        )

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    n, x = torch.tensor([2**24 + 1, 0], device=DEVICE), randn(3, 5, 4).transpose(1, 2)
    for dim in (0, 1):
        assert_close(compiled(n, x, dim), function(n, x, dim))
    assert compiled(n, x, 0)[-1].stride() == x.stride()


def test_an_exported_division_has_every_derivative():
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return sw.div(x, w)

    inputs = doubles((3, 4), (4,))
    exported = torch.export.export(Model(), tuple(inputs)).module()
    assert "stridewise.div" in exported.code
    assert_close(value_and_gradients(exported, inputs), value_and_gradients(torch.div, inputs))
    for transform in ("jacfwd", "hessian"):
        assert_close(TRANSFORMS[transform](exported, *inputs), TRANSFORMS[transform](torch.div, *inputs))


@pytest.mark.no_kernels
@pytest.mark.parametrize("strict", [False, True])
def test_checks_of_numbers_and_writes_pin_no_size_of_an_export(strict):
    @sw.fuse
    def accumulate(x, y):
        total = x * 2
        total += y
        return total

    class Model(torch.nn.Module):
        def forward(self, x):
            kept = x > 1
            return sw.add(x, x, alpha=x.shape[0]), sw.pow(x / 2, x.shape[0]), accumulate(x[kept], (x + 1)[kept])

    shapes = ({0: torch.export.Dim("rows", min=4, max=4096)},)
    program, x = torch.export.export(Model(), (positive(5),), dynamic_shapes=shapes, strict=strict), positive(200)
    assert_close(program.module()(x), (x + 200 * x, (x / 2) ** 200, (3 * x + 1)[x > 1]))
