"""Seeded random layouts above 32,768 elements, where tests begin the special tilings. `--layouts N` runs N of each."""

import math
import random

import pytest
import torch

import stridewise as sw
from stridewise.kernels import compiler
from stridewise.models import explanation
from stridewise.runtime import traffic

from .helpers import assert_equal, check_against_float64, positive

SIZES = [2, 3, 4, 7, 8, 12, 16, 33, 49, 64, 67, 96, 128, 197, 256, 264, 501, 1000, 1024, 2051]
MAPS = ["map", "folded_broadcast", "transpose"]
FEATURES = [*MAPS, "repeat", "sum_across", "sum_along", "ragged", "peeled", "shifted", "deep", "prefetch"]
DTYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, torch.float32, torch.float64]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("--layouts")))


def view(chance, shape, dtype):
    """Mostly dense and aligned, as real tensors are, since only those reach the wide paths."""
    order, step = list(range(len(shape))), 2 if chance.random() < 0.05 else 1
    if chance.random() < 0.2:
        chance.shuffle(order)
    strides, padded = [0] * len(shape), chance.random() < 0.15
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim] + padded * chance.choice([0, 1, 8])
    offset = chance.choice([1, 4, 8]) if chance.random() < 0.15 else 0
    return torch.empty(offset + step, dtype=dtype, device="meta").as_strided(shape, strides, offset)


def operands(chance):
    """A tensor of the whole shape, and one or two that broadcast to it."""
    shape = []
    while not 32768 < math.prod(shape) < 60000:
        shape = chance.choices(SIZES, k=chance.randint(2, 4))
    dtype = chance.choice(DTYPES)
    others = [[chance.choice([size, 1]) for size in shape] for _ in range(chance.randint(1, 2))]
    return [
        view(chance, own, torch.float32 if dtype.itemsize == 2 and chance.random() < 0.1 else dtype)
        for own in [shape, *others]
    ]


def expression(x, scale, shift=None):
    return x * scale if shift is None else x * scale - shift * x


fused = sw.fuse(expression)


def features(launch):
    tiling = launch.tiling
    has = {"ragged": tiling.limit and tiling.y_axis, "peeled": tiling.peeled is not None, "deep": tiling.depth > 1}
    has |= {"shifted": tiling.shifted is not None, "prefetch": tiling.stages(launch.space) > 1}
    return {tiling.kind, *filter(has.get, has)}


def filled(x):
    return positive(*x._base.shape, dtype=x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


def drawn(feature, seed, function):
    """The first operands for which the planner gives `function` a launch with this feature."""
    chance = random.Random(f"{feature} {seed}")
    for _ in range(5000):
        inputs = operands(chance)
        (call,) = explanation.planned_calls(function, inputs, {})
        if any(feature in features(launch) for plan in (call.forward, call.backward) for launch in plan.launches):
            return [filled(x) for x in inputs]
    pytest.fail(f"no layout is {feature}")


@pytest.mark.thorough(sample=11)
@pytest.mark.parametrize("feature", FEATURES)
def test_values_and_gradients(monkeypatch, launches, feature, seed):
    # On a small GPU, tensors of this size are summed in loops as long as those of real ones on a large GPU.
    multiprocessors = 4 if seed % 2 else 132
    monkeypatch.setattr(traffic, "H100_MULTIPROCESSORS", multiprocessors)
    monkeypatch.setattr(compiler, "multiprocessors", lambda device: multiprocessors)
    inputs = [x.detach().requires_grad_() for x in drawn(feature, seed, fused)]
    (output,), _ = check_against_float64(fused, expression, inputs)
    if not output.is_contiguous():  # the plan that `drawn` saw takes a gradient laid out as the output is
        check_against_float64(fused, expression, inputs, keep_layout=True)
    assert any(feature in features(launch) for launch in launches)


@pytest.mark.parametrize("feature", MAPS)
def test_in_place_touches_only_its_view(feature, seed):
    target, other = drawn(feature, seed, lambda target, other, *_: sw.mul_(target, other))[:2]
    wanted = target._base.clone()
    wanted.as_strided(target.shape, target.stride(), target.storage_offset()).mul_(other)
    assert_equal(sw.mul_(target, other)._base, wanted)
