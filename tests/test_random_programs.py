"""Random programs beside the plain function: values, layouts, aliasing, and two derivatives in both modes."""

import pytest
import torch
from torch.testing import assert_close

import stridewise as sw

from .helpers import DEVICE
from .random_programs import random_program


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
    total = sum((y * (1 + torch.arange(y.numel(), device=DEVICE) % 5).view(y.shape)).sin().sum() for y in values)
    if not total.requires_grad:
        return [torch.zeros_like(x) for x in inputs]
    return torch.autograd.grad(total, inputs, create_graph=True, allow_unused=True, materialize_grads=True)


def batched(function, inputs):
    """None if it raises: a program drawn for one input may have a view or a class that the batch does not allow."""
    try:
        return torch.vmap(function, -1)(*(torch.stack([x, 2 * x]).movedim(0, -1) for x in inputs))
    except (RuntimeError, IndexError):
        return None


def check(seed, transforms):
    source, plain, inputs = random_program(seed, DEVICE)
    found = []
    try:
        for function in (sw.fuse(plain), plain):
            outputs = function(*inputs)
            first = gradients(outputs, inputs)
            found.append([layouts(outputs, inputs), outputs, first, gradients(first, inputs)])
            if transforms and "add_" not in source:
                found[-1].append(torch.func.jvp(function, tuple(inputs), tuple(x.cos() for x in inputs)))
                found[-1].append(batched(function, inputs))
        assert found[0][0] == found[1][0]
        assert_close(found[0][1:], found[1][1:])
    except Exception as error:
        error.add_note(f"seed {seed}, inputs {[(tuple(x.shape), x.stride()) for x in inputs]}\n{source}")
        raise


@pytest.mark.no_kernels
@pytest.mark.parametrize("batch", range(4))
def test_in_torch_operations(batch, request):
    with sw.backend("eager"):
        for seed in range(1000 + batch, 1000 + 400 * request.config.getoption("--programs"), 4):
            check(seed, transforms=True)


@pytest.mark.parametrize("batch", range(4))
def test_in_kernels(batch, request):
    for seed in range(batch, 24 * request.config.getoption("--programs"), 4):
        check(seed, transforms=False)
