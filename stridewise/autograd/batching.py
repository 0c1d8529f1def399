"""`vmap` of a call is the same call with one more leading dimension."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..formula.call import Call, Spec
from ..formula.shapes import dense_strides


def batched(call: Call, operands: Sequence[Any], dims: Sequence[int | None], size: int) -> tuple[Call, list[Any]]:
    """The call over a batch, and its operands. Each output has ones between the batch and its own shape."""

    def padded(spec: Spec) -> tuple[int, ...]:
        return (size, *[1] * (len(call.shape) - len(spec.shape)), *spec.shape)

    def batched_output(spec: Spec) -> Spec:
        strides = dense_strides(padded(spec))[: -len(spec.shape) or None] + spec.strides
        return spec._replace(shape=padded(spec), strides=(max(1, math.prod(spec.shape)), *strides[1:]))

    moved = [
        operand if dim is None else operand.movedim(dim, 0).reshape(padded(spec)).to(call.device)
        for operand, dim, spec in zip(operands, dims, call.inputs, strict=True)
    ]
    inputs = tuple(Spec.of(operand, spec.blocks) for operand, spec in zip(moved, call.inputs, strict=True))
    outputs = tuple(map(batched_output, call.outputs))
    return dataclasses.replace(call, shape=(size, *call.shape), inputs=inputs, outputs=outputs), moved
