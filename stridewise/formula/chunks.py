"""A call that reduces its last dimension, run on some of its rows at a time."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .call import Call, Spec
from .shapes import Shape, dense_strides
from .windows import Window

Chunk = tuple[Shape, Shape]  # where it starts in the call's shape, and its sizes


def has_separate_rows(call: Call) -> bool:
    """Whether each output has one number for each row, and a row can be computed without knowing which it is."""
    if call.reduced != (-1,) or 0 in call.shape or call.originals or any(any(x.strides[:-1]) for x in call.indices):
        return False
    windows = (spec.window(nth, call.shape) for spec in call.outputs for nth in spec.window_numbers)
    return all(window.sizes(call.shape) == call.statistics_shape for window in windows)


def chunks_of(shape: Shape, rows: int) -> list[Chunk]:
    """Boxes of nearly equal size, with at most so many rows. One dimension is cut, and those before it are unrolled."""
    *leading, width = shape
    cut = next((dim for dim in range(len(leading)) if math.prod(leading[dim + 1 :]) <= rows), None)
    if cut is None or math.prod(leading) <= rows:
        return [((0,) * len(shape), shape)]
    length, inner = leading[cut], leading[cut + 1 :]
    size = math.ceil(length / math.ceil(length / (rows // math.prod(inner))))
    return [
        ((*outer, first, *[0] * len(inner), 0), (*[1] * cut, min(size, length - first), *inner, width))
        for outer in itertools.product(*map(range, leading[:cut]))
        for first in range(0, length, size)
    ]


def windows_of(specs: Sequence[Spec], shape: Shape) -> list[tuple[int, Window]]:
    """Each with the index of its tensor."""
    return [(index, spec.window(nth, shape)) for index, spec in enumerate(specs) for nth in spec.window_numbers]


def part_of(tensor: Any, window: Window, chunk: Chunk) -> Any:
    """What a chunk sees through a window, as a view that broadcasts to it."""
    if not isinstance(tensor, Tensor) or not tensor.dim():
        return tensor
    (start, sizes), own = chunk, tensor.stride()
    strides = window.strides(own)
    offset = window.offset(own) + sum(first * stride for first, stride in zip(start, strides, strict=True))
    return tensor.as_strided(window.sizes(sizes), strides, tensor.storage_offset() + offset)


def call_for_a_chunk(call: Call, sizes: Shape) -> Call:
    """Each window of the call is a tensor of its own here, in the order of `windows_of`."""

    def specs(whole: Sequence[Spec]) -> tuple[Spec, ...]:
        shapes = [(whole[index], window.sizes(sizes)) for index, window in windows_of(whole, call.shape)]
        return tuple(Spec(shape, dense_strides(shape), spec.dtype) if spec.shape else spec for spec, shape in shapes)

    keys = [(index, nth) for index, spec in enumerate(call.inputs) for nth in spec.window_numbers]
    steps = [x._replace(detail=(keys.index(x.detail), 0)) if x.op == "input" else x for x in call.formula.steps]
    results = tuple((step,) for own in call.formula.results for step in own)
    saved = tuple(nth for nth, (index, _) in enumerate(windows_of(call.outputs, call.shape)) if index in call.saved)
    formula, indices = call.formula._replace(steps=tuple(steps), results=results), call.indices
    inputs, outputs = specs(call.inputs), specs(call.outputs)
    return Call(formula, sizes, inputs, outputs, call.device, call.reduced, indices, saved, call.hidden).prepared()
