"""A fused function runs on every call, so what it reads, keeps and changes is as for the plain function."""

import contextlib
import copy
import dataclasses
import functools
import gc
import io
import itertools
import pickle
import random
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F
from torch.testing import assert_close

import stridewise as sw
from stridewise import cache
from stridewise.fusion import tree

from .helpers import DEVICE, assert_equal, check_against_float64, randn, tensor

SCALE = 2.0


def scaled(x):
    return x * SCALE


@sw.fuse
def decorated(x):
    return x * SCALE


by_call = sw.fuse(scaled)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(4))
        self.register_buffer("shift", randn(2))
        self.gain = 2.0
        self.functions = [decorated, by_call, sw.fuse(self.plain)]

    def plain(self, x):
        return x * (1 + self.weight) * self.gain + self.shift.repeat_interleave(2)

    @sw.fuse
    def forward(self, x):
        return self.plain(x)


class Derived(Layer):
    def forward(self, x):
        return super().forward(x) + Layer.forward(self, x)


def test_changed_globals_and_captured_values_are_seen(monkeypatch):
    @dataclasses.dataclass
    class Config:
        gain: float

        @property
        def doubled(self):
            return 2 * self.gain

    config, table, array, weight, offset = Config(1.0), {"a": [1.0]}, np.ones(1), tensor(1.0), 0
    dispatched = functools.singledispatch(lambda x: x * config.gain)
    functions = [
        lambda x: decorated(x) + 1,
        lambda x: x * config.doubled,
        lambda x: x * getattr(config, "extra", 1),
        lambda x: x * table["a"][0],
        lambda x: x * array[0],
        lambda x: x * weight.item(),
        lambda x: x * weight,
        lambda x: x * float((weight * 2).sum()) / 2,
        lambda x: x * config.gain if weight * 2 > 3 else x,
        lambda x: dispatched(x),
        torch.enable_grad()(lambda x: x * config.gain),
        torch.autocast(DEVICE)(lambda x: x * config.gain),
        lambda x: x + offset - 1 if offset else x,
    ]
    fused, x = [sw.fuse(function) for function in functions], tensor([1.0])
    assert [f(x).item() for f in fused] == [3, 2, *[1] * 11]
    for value in (3.0, 4.0):
        monkeypatch.setitem(globals(), "SCALE", value)
        config.gain = config.extra = table["a"][0] = array[0] = offset = value
        weight.fill_(value)
        assert [f(x).item() for f in fused] == [value + 1, 2 * value, *[value] * 11]


@pytest.mark.parametrize(
    "draw",
    [
        random.random,
        lambda: float(torch.distributions.Beta(1.0, 1.0).sample()),
        lambda: torch.rand(1, device=DEVICE) * 2,
    ],
)
def test_each_call_draws_anew(draw):
    noisy, x = sw.fuse(lambda x: x * draw()), tensor([1.0])
    assert len({noisy(x).item() for _ in range(3)}) == 3


def test_numbers_and_objects_are_the_callers_own():
    seen, x, container = [], tensor([3.0]), [tensor([1.0])]

    @sw.fuse
    def function(x, s, items, y):
        seen.append((s, items, x is y, isinstance(x, torch.Tensor)))
        return x * s + items[0] if type(s) in (int, float) else x

    assert [function(x, s, container, x).item() for s in (2, 0.5, None)] == [7, 2.5, 3]
    assert [s for s, *_ in seen] == [2, 0.5, None]
    assert all(items is container and same and is_tensor for _, items, same, is_tensor in seen)


def test_a_change_by_another_thread_during_the_first_call_is_seen():
    state, x = {"scale": 1.0}, tensor([1.0])

    @sw.fuse
    def function(x):
        y = x * state["scale"]
        thread = threading.Thread(target=state.update, kwargs={"scale": 5.0})
        thread.start()
        thread.join()
        return y

    assert [function(x).item() for _ in range(2)] == [1, 5]


def test_tensors_that_are_not_arguments_are_inputs_with_gradients(launches):
    layer, x = Layer(), randn(3, 4, grad=True)
    ours, theirs = layer(x), layer.plain(x)
    assert_close(*((y, torch.autograd.grad(y.sin().sum(), (x, layer.weight))) for y in (ours, theirs)))
    assert len(launches) == 2
    layer.weight = torch.nn.Parameter(randn(3, 1))
    assert_close(layer(x), layer.plain(x))
    check_against_float64(sw.fuse(lambda x: x * torch.tensor(2.0)), lambda x: x * 2, [x])


def test_values_that_do_not_depend_on_the_arguments_can_do_anything(backend):
    class Rounded(torch.autograd.Function):
        forward = staticmethod(lambda ctx, w: (w * 4).round())
        backward = staticmethod(lambda ctx, g: g * 7)

    weight, steps, kept = randn(4, 4, grad=True), torch.tensor(3), {}

    def function(x):
        doubled = weight * 2
        row = doubled[0]
        early = x * row
        kept["shifted"] = weight + 1
        with torch.no_grad():
            frozen = doubled + weight
        table = torch.zeros(4, device=DEVICE)
        part = table[1:]
        table += torch.ones(steps + 1, device=DEVICE)
        return early + doubled.softmax(0) @ row + frozen + Rounded.apply(weight) + sw.softmax(-weight) + part[0], weight

    x, found = randn(4, 4, grad=True), []
    for f in (sw.fuse(function), sw.fuse(function), function):
        y, same = f(x)
        assert same is weight and type(kept["shifted"]) is torch.Tensor
        found.append((y, torch.autograd.grad(y.sin().sum() + kept["shifted"].square().sum(), (x, weight))))
    assert_close(found[:2], [found[2]] * 2)


def test_a_captured_tensor_may_be_written_before_or_after_it_is_read():
    count, x = tensor([0.0]), tensor([1.0])
    counting = sw.fuse(lambda x: x * count.add_(1))
    assert [counting(x).item() for _ in range(3)] == [1, 2, 3]
    for write in (lambda: count.add_(1), lambda: count.data[0].zero_(), lambda: sw.mul_(count, 2), lambda: x.add_(1)):
        wanted = x * (count + 1)
        assert_equal(sw.fuse(lambda y, write=write: (y * (count + 1), write())[0])(x), wanted)
    assert (count.item(), x.item()) == (0, 2)


@pytest.mark.parametrize("replace", [torch.Tensor.set_, torch.utils.swap_tensors])
def test_a_captured_tensor_may_be_given_other_storage_only_before_it_is_read(replace):
    state, x = tensor([1.0, 2.0]), tensor([1.0])
    assert sw.fuse(lambda x: (replace(state, tensor([3.0])), x * state)[1])(x).tolist() == [3]
    with pytest.raises(NotImplementedError, match="change of a tensor's storage"):
        sw.fuse(lambda x: (x * state, replace(state, tensor([4.0, 5.0])))[0])(x)


def test_a_lazy_module_may_take_its_shape_inside():
    layer, constant, x = torch.nn.LazyLinear(2, device=DEVICE), tensor([1.0, 2.0, 3.0]), tensor([2.0])
    assert_close(sw.fuse(lambda x: x * layer(constant))(x), x * layer(constant))


@pytest.mark.parametrize("function", [torch.sin, torch.sgn])  # the latter's gradient is zeros without memory
def test_a_gradient_that_does_not_depend_on_the_arguments_may_be_taken_inside(function):
    weight, x = tensor([1.0, 2.0]).requires_grad_(), tensor([3.0])

    def scaled(x):
        return x * torch.autograd.grad(function(weight).sum(), weight)[0].cumsum(0)

    assert_close(sw.fuse(scaled)(x), scaled(x))


def test_grad_mode_is_the_callers_or_the_functions_own(backend):
    def partly(x):
        frozen = x * 2
        with torch.enable_grad():
            return frozen, x * frozen

    x = tensor([3.0], grad=True)
    with torch.no_grad():
        plain, enabled = sw.fuse(scaled)(x), sw.fuse(torch.enable_grad()(scaled))(x)
        frozen, product = sw.fuse(partly)(x)
    assert not plain.requires_grad and not frozen.requires_grad
    assert [torch.autograd.grad(y, x)[0].item() for y in (enabled, product)] == [2, 6]


def test_an_error_that_the_function_catches_leaves_no_trace():
    @sw.fuse
    def function(x, bound):
        try:
            x = x.clamp(min=bound)
        except RuntimeError:
            x = x + 1
        try:
            return x.view(2, -1) * 3
        except RuntimeError:
            return x * 5

    x = tensor([1, 2, 9], torch.int8)
    assert [function(x, bound).tolist() for bound in (300, 2, 300)] == [[10, 15, 50], [10, 10, 45], [10, 15, 50]]


def test_a_stand_in_that_outlives_its_call_says_so():
    kept, x = [], tensor([1.0])

    @sw.fuse
    def function(x, fails=False):
        kept.extend([x, x * 2])
        return 1 / 0 if fails else kept[-1] + 1

    function(x)
    with pytest.raises(ZeroDivisionError):
        function(x, fails=True)
    assert function(x).item() == 3 and len(set(map(id, kept))) == 6
    uses = [lambda y: y * 2, lambda y: x + y, lambda y: y.shape, torch.sum, copy.deepcopy, sw.tanh, sw.tanh_, by_call]
    for stand_in in kept:
        for use in [*uses, lambda y: sw.fuse(lambda x: x * y)(x), lambda y: sw.fuse(lambda x: y)(x)]:
            with pytest.raises(RuntimeError, match="call has ended"):
                use(stand_in)
        assert "ended" in repr(stand_in)


def test_hooks_and_other_side_effects_happen_on_every_call():
    layers, shapes = torch.nn.Sequential(torch.nn.Softplus()), []
    layers[0].register_forward_hook(lambda module, inputs, output: shapes.append(output.shape))
    fused, x = sw.fuse(layers), randn(2)
    for change in (lambda: None, lambda: setattr(layers[0], "beta", 3), lambda: layers.append(torch.nn.Tanh())):
        change()
        assert_close(fused(x), layers(x))
    assert shapes == [(2,)] * 6


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_uses_its_own_attributes(duplicate):
    layer, x = Layer(), randn(4)
    wanted = layer(x)
    twin = duplicate(layer)
    twin.gain = 5.0
    assert_close([twin(x), twin.functions[2](x)], [twin.plain(x)] * 2)
    assert_equal([layer(x), twin.functions[1](x)], [wanted, 2 * x])
    assert twin.functions[0] is decorated and duplicate(Layer.forward) is Layer.forward


@pytest.mark.no_kernels
def test_dynamo_traces_fused_methods_and_attributes():
    layer, x = Layer(), randn(4)
    compiled = torch.compile(lambda x: layer(x) + layer.functions[2](x) + by_call(x), backend="eager", fullgraph=True)
    assert_close(compiled(x), 2 * layer.plain(x) + 2 * x)
    assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x), layer.plain(x))
    for module in (Derived(), torch.nn.Sequential(Derived())):
        assert_close(torch.compile(module, backend="eager", fullgraph=True)(x), module(x))
        assert_close(torch.export.export(module, (x,)).module()(x), module(x))
    assert_close(torch.compile(layer.forward, backend="eager", fullgraph=True)(x), layer.plain(x))
    assert_close(torch.compile(by_call, backend="eager", fullgraph=True)(x), 2 * x)


def test_nothing_keeps_a_module_or_a_tensor_alive():
    layer, x = Layer(), randn(3, 4)
    del layer.functions  # its cycle
    fused = sw.fuse(lambda x, model: model.plain(x)[1:].T)
    gc.disable()
    try:
        results = layer(x), fused(x, layer), sw.mul(x, layer.weight)
        references = [weakref.ref(value) for value in (layer, layer.weight, layer.shift, x, *results)]
        del layer, x, results
        assert [reference() for reference in references] == [None] * 7
    finally:
        gc.enable()


def test_new_sizes_and_numbers_compile_nothing_new(variants):
    def step(x, y, beta, count):
        a, b = torch.add(x, y, alpha=1 - beta**count).chunk(2, -1)
        return a.clamp(min=-beta) + F.softplus(b, beta=beta) / count + x.shape[0]

    for rows in range(3, 40):
        sw.fuse(step)(randn(rows, 16 * rows), randn(16 * rows), 1 / rows, rows)
    assert len(variants) == 1
    variants.clear()
    for gamma in [*range(100), *(n / 4 for n in range(100))]:
        sw.fuse(lambda x, gamma=gamma: x**gamma)(randn(8))
    assert len(variants) == 3


@pytest.mark.no_kernels
def test_a_new_shape_keeps_nothing_outside_its_budget(variants):
    def held_after(sizes):
        for size in sizes:
            x = torch.empty(2, size, device=DEVICE, requires_grad=True)
            sw.tanh(by_call(x)[0]).sum().backward()
        cache.FOR_ONE_SIZE.age(), cache.FOR_ONE_SIZE.age()
        gc.collect()
        return sys.getallocatedblocks()

    # A leak shows in every round. Python's own caches still grow in the first few.
    full, later, last = (held_after(range(start, start + 300)) for start in (1000, 1300, 1600))
    assert min(later - full, last - later) < 300, "a shape that is kept takes hundreds of blocks"


def test_threads_share_a_function_while_the_cache_evicts(monkeypatch):
    barrier, wrong = threading.Barrier(4), []

    @sw.fuse
    def function(x, number):
        y = x * number
        barrier.wait(60)
        return y[1:] + x[:-1] if number % 2 else y

    def work(number):
        with sw.backend("eager"):
            for size in range(2, 30):
                x = torch.full((size,), 1.0, device=DEVICE)
                wrong.append(function(x, number).tolist() != [number + number % 2] * (size - number % 2))

    monkeypatch.setattr(cache.FOR_ONE_SIZE, "kilobytes", 64)
    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 4 * 28


def test_a_function_without_tensor_arguments_is_fused_too(launches):
    a, b = randn(3), randn(3)
    assert_close(sw.fuse(lambda: a * b + a)(), a * b + a)
    assert len(launches) == 1


def test_what_was_stored_before_an_error_is_a_real_tensor():
    weight, kept = tensor([1.0]), []
    with pytest.raises(NotImplementedError):
        sw.fuse(lambda x: (kept.append(weight * 2), x.cumsum(0)))(weight + 1)
    assert kept[0].tolist() == [2]


def test_a_result_that_reads_no_values_follows_its_argument():
    zeros = sw.fuse(torch.zeros_like)
    assert zeros(torch.empty(2, device="meta")).is_meta
    assert_equal(zeros(randn(2, 3).T), torch.zeros(3, 2))


@pytest.mark.no_kernels
def test_a_compiled_helper_joins_the_recording():
    helper, x = torch.compile(lambda x: x.sin() * 2, backend="eager"), randn(3)
    with sw.backend("eager"):
        for _ in range(2):
            assert_close(sw.fuse(lambda x: helper(x + 1) * x)(x), (x + 1).sin() * 2 * x)


def test_a_value_that_was_needed_early_is_the_one_that_the_kernel_reads(backend):
    weight, kept = tensor([1.0, 2.0], grad=True), {}

    def function(x):
        scale = weight / 3
        later = scale + 1
        y = x * scale * later
        scale.register_hook(lambda g: g * 5)
        kept["stored"] = stored = later * 2
        return y + x * stored, stored

    found = []
    for f in (sw.fuse(function), sw.fuse(function), function):
        y, stored = f(tensor([3.0, 4.0]))
        assert stored is kept["stored"]
        found.append((y, torch.autograd.grad(y.sum(), (weight, stored))))
    assert_close(found[:2], [found[2]] * 2)
    assert sw.explain(sw.fuse(lambda x: x * (weight * 2).cumsum(0)), weight).forward_bytes
    traced = make_fx(sw.fuse(lambda x: x * (weight * 2).cumsum(0)))(weight + 1)
    assert_close(traced(weight * 3), weight * 3 * (weight * 2).cumsum(0))


@pytest.mark.parametrize("grad", [False, True])
def test_a_custom_function_may_take_a_computed_value_that_needs_no_gradient(grad):
    def function(x):
        return x * float(torch.distributions.Beta(torch.ones(()) * 2, 1.0).rsample())

    found = []
    for f in (sw.fuse(function), function):
        torch.manual_seed(0)
        with torch.set_grad_enabled(grad):
            found.append(f(tensor([1.0, 2.0])))
    assert_close(*found)


# For good, since torch 2.11 cannot import Inductor once an operator has been removed.
torch.library.define("stridewise_tests::relu", "(Tensor x) -> Tensor")
torch.library.impl("stridewise_tests::relu", "CompositeExplicitAutograd", lambda x: x * 100)


def test_another_librarys_operator_is_not_taken_for_pytorchs():
    relu, x = torch.ops.stridewise_tests.relu, tensor([-1.0])
    assert sw.fuse(lambda y: y + relu(x))(x * 2).item() == -102
    with pytest.raises(NotImplementedError, match="`relu`"):
        sw.fuse(relu)(x)


@pytest.mark.no_kernels
def test_a_repeated_call_builds_nothing_and_explain_keeps_nothing(monkeypatch):
    def calls():
        layer(x), sw.lstm_gates(x, x[:1]), sw.add_(x, 2, alpha=3), sw.fuse(lambda x: (1 - x) * x**2 / 3.0)(x)

    layer, x = Layer(), randn(4)
    with sw.backend("eager"):
        calls()
        monkeypatch.setattr(cache.Section, "put", lambda *_: pytest.fail("something new was cached"))
        calls()
        monkeypatch.undo()
        monkeypatch.setattr(tree.nodes, "put", lambda *_: pytest.fail("the tree grew"))
        sw.explain(calls)


def test_values_may_be_left_in_the_arguments_containers(backend):
    def step(state, history):
        state["x"] = state["x"] * 2
        history[0].append(state["x"] + len(str(history[1])))
        return state

    found = []
    for function in (sw.fuse(step), step):
        state, history = {"x": tensor([1.0, 2.0])}, ([], [tensor(3.0)])
        assert [function(state, history)["x"] is state["x"] for _ in range(2)] == [True] * 2
        found.append((state, history))
    assert_close(*found)


@dataclasses.dataclass
class Settings:
    activation: object = decorated


def test_a_fused_function_may_be_a_default():
    assert pickle.loads(pickle.dumps(Settings())).activation is Settings.activation is decorated


@pytest.mark.parametrize("name", ["gt", "ge", "lt", "le", "__rtruediv__", "__rsub__", "rsub"])
def test_the_order_of_operands_decides_the_strides(backend, name):
    function = getattr(torch, name, None) or getattr(torch.Tensor, name)
    for x, y in ((randn(2, 3), randn(3, 2).T), (randn(3, 2).T, randn(2, 3))):
        assert_close(sw.fuse(function)(x, y), function(x, y), check_stride=True)


def test_casts_and_views_do_not_count_towards_the_limit():
    def function(x, like):
        for _ in range(400):
            x = (x.float() * 1.001).to(tensor=like).clone()[...]
        return x

    with sw.backend("eager"):
        assert_close(sw.fuse(function)(x := randn(3), x), function(x, x))


@pytest.mark.no_kernels
def test_an_interrupt_anywhere_in_the_function_leaves_the_modes_as_they_were():
    @sw.fuse
    def function(x, countdown):
        def interrupt(frame, event, argument):
            if event in ("call", "return") and next(countdown, None) is None:
                raise KeyboardInterrupt

        sys.setprofile(interrupt)
        try:
            with torch.no_grad():
                y = x.sin() * 2
        finally:
            sys.setprofile(None)
        return x + y

    x = torch.ones(3, requires_grad=True)
    with sw.backend("eager"):
        function(x, itertools.count())
        for events in itertools.count():
            with contextlib.suppress(KeyboardInterrupt):
                function(x, iter(range(events)))
                break
            assert torch.is_grad_enabled() and not torch.overrides.has_torch_function((x,))
    assert events > 20
