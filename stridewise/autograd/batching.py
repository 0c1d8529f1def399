"""`vmap` of a call is the same call with one more leading dimension."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..formula.call import Call, Lookup, Spec
from ..formula.shapes import dense_strides
from ..formula.windows import Move, Walk, Window


def batched(call: Call, operands: Sequence[Any], dims: Sequence[int | None], size: int) -> tuple[Call, list[Any]]:
    """The call over a batch, and its operands. An output may have ones between the batch and its own shape."""

    def padded(spec: Spec) -> tuple[int, ...]:
        return (size, *[1] * (0 if spec.windows else len(call.shape) - len(spec.shape)), *spec.shape)

    def windows(spec: Spec, has_batch: bool) -> tuple[Window, ...]:
        if not has_batch:
            return tuple(Window(start, (Move(), *moves)) for start, moves in spec.windows)
        return tuple(
            Window((0, *start), (Move(0, 1), *(Move(dim + 1, stride) for dim, stride in moves)))
            for start, moves in spec.windows
        )

    def lookup(spec: Spec, has_batch: bool) -> Lookup | None:
        return spec.lookup and spec.lookup._replace(dim=spec.lookup.dim + has_batch)

    def batched_output(spec: Spec) -> Spec:
        strides = dense_strides(padded(spec))[: -len(spec.shape) or None] + spec.strides
        strides = (max(1, math.prod(spec.shape)), *strides[1:])
        return Spec(padded(spec), strides, spec.dtype, windows(spec, True), lookup=lookup(spec, True))

    moved, inputs = [], []
    for operand, dim, spec in zip(operands, dims, call.inputs, strict=True):
        moved.append(operand if dim is None else operand.movedim(dim, 0).reshape(padded(spec)).to(call.device))
        inputs.append(Spec.of(moved[-1], windows(spec, dim is not None))._replace(lookup=lookup(spec, dim is not None)))
    outputs = tuple(map(batched_output, call.outputs))
    shape, indices = (size, *call.shape), tuple(Walk(offset, (0, *strides)) for offset, strides in call.indices)
    return dataclasses.replace(call, shape=shape, inputs=tuple(inputs), outputs=outputs, indices=indices), moved
