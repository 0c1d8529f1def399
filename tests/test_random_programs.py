"""Random programs beside the plain function: values, layouts, aliasing, and two derivatives in both modes."""

import contextlib
import functools

import pytest
import torch
from torch.testing import assert_close

import stridewise as sw
from stridewise import cache
from stridewise.fusion import schedules

from .helpers import DEVICE, assert_equal
from .random_programs import activation_line, any_line, half_line, random_program, writable


def layouts(outputs, inputs):
    memory = [x.untyped_storage() for x in (*inputs, *outputs)]
    return [
        (
            y.shape,
            [stride for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1 and y.numel()],
            [y is x for x in (*inputs, *outputs)],
            [y.untyped_storage() is other for other in memory],
        )
        for y in outputs
    ]


def gradients(values, inputs):
    """Zeros for an input that needs none."""
    total = sum((y * (1 + torch.arange(y.numel(), device=DEVICE) % 5).view(y.shape)).sin().sum() for y in values)
    if not total.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    trained = [x for x in inputs if x.requires_grad]
    found = iter(torch.autograd.grad(total, trained, create_graph=True, materialize_grads=True))
    return [next(found) if x.requires_grad else torch.zeros_like(x) for x in inputs]


def batched(function, inputs):
    """None if it raises: a program drawn for one input may have a view or a class that the batch does not allow."""
    try:
        return torch.vmap(function, -1)(*(torch.stack([x, 2 * x]).movedim(0, -1) for x in inputs))
    except (RuntimeError, IndexError):
        return None


@contextlib.contextmanager
def program(seed, *kind):
    source, plain, inputs = random_program(seed, DEVICE, *kind)
    try:
        yield source, plain, inputs
    except Exception as error:
        error.add_note(f"seed {seed}, inputs {[(tuple(x.shape), x.stride()) for x in inputs]}\n{source}")
        raise


def check(seed, transforms, make_line=any_line):
    found = []
    with program(seed, make_line) as (source, plain, inputs):
        for function in (sw.fuse(plain), plain):
            outputs = function(*(arguments := writable(inputs)))
            first = gradients(outputs, [*inputs, *arguments, *outputs])
            second = gradients(first[: len(inputs)], inputs)
            found.append([layouts(outputs, arguments), outputs, arguments, first, second])
            if transforms and "add_" not in source:
                found[-1].append(torch.func.jvp(function, tuple(inputs), tuple(x.cos() for x in inputs)))
                found[-1].append(batched(function, inputs))
        assert found[0][0] == found[1][0]
        assert_close(found[0][1:], found[1][1:])


def seeds(request, first, count, step=1):
    return range(first, first + count * request.config.getoption("--programs"), step)


@pytest.mark.thorough(sample=1)
@pytest.mark.no_kernels
@pytest.mark.parametrize("batch", range(4))
def test_in_torch_operations(batch, request):
    with sw.backend("eager"):
        for seed in seeds(request, 1000 + batch, 300, 4):
            check(seed, transforms=True)


@pytest.mark.parametrize("batch", range(4))
def test_in_kernels(batch, request):
    for seed in seeds(request, batch, 24, 4):
        check(seed, transforms=False)


@pytest.mark.no_kernels
def test_with_results_saved_as_the_compiled_backend_saves_them(monkeypatch, request):
    lower = schedules.lower
    monkeypatch.setattr(schedules, "lower", lambda *args, saves_activations, uses: lower(*args, True, uses))
    request.addfinalizer(cache.clear)
    cache.clear()
    with sw.backend("eager"):
        for seed in seeds(request, 0, 100):
            check(seed, False, activation_line)


@pytest.mark.no_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_before_a_jump_are_pytorchs(dtype, request):
    def jumps(function, *inputs):
        return [(y * 512).floor() for y in function(*inputs)]

    with sw.backend("eager"):
        for seed in seeds(request, 0, 50):
            with program(seed, half_line, dtype) as (_, plain, inputs):
                function = functools.partial(jumps, plain)
                assert_equal(sw.fuse(function)(*writable(inputs)), function(*writable(inputs)))
