"""A formula mapped over a shape: the unit that is run, planned and differentiated."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .dtypes import number_dtype
from .graph import Formula, Number
from .shapes import Shape, broadcast_shape, result_strides

Operand = Tensor | Number


class Spec(NamedTuple):
    """A tensor without its data. A number is a spec of no dimensions."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    blocks: int = 1  # equal parts along the call's `dim`, which the formula sees as separate values

    @classmethod
    def of(cls, operand: Operand, blocks: int = 1) -> "Spec":
        if isinstance(operand, Tensor):
            return cls(tuple(operand.shape), operand.stride(), operand.dtype, blocks)
        return cls((), (), number_dtype(operand))

    def block_shape(self, dim: int) -> Shape:
        return self.shape if self.blocks == 1 else resized(self.shape, dim, self.shape[dim] // self.blocks)


@dataclass(eq=False)
class Call:
    """Inputs broadcast to `shape`. An output smaller than `shape` is summed over what it lacks."""

    formula: Formula
    shape: Shape
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    device: torch.device
    dim: int = -1  # of the blocks or the softmax, counted from the end
    # "softmax" normalizes the formula's result. "softmax_backward" takes two, y and g, to y * (g - sum(y * g)).
    kernel: Literal["map", "softmax", "softmax_backward"] = "map"
    saves_outputs: bool = False  # the backward reads activations from the outputs instead of recomputing them
    derivatives: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)


def resized(shape: Shape, dim: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[dim] = size
    return tuple(sizes)


def common_device(operands: Sequence[Any]) -> torch.device:
    """The device of a call. A 0-dim CPU tensor goes with any device."""
    device = None
    for operand in operands:
        if isinstance(operand, Tensor) and not (operand.is_cpu and operand.dim() == 0):
            if device is not None and operand.device != device:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{device} and {operand.device}!"
                )
            device = operand.device
    return torch.device("cpu") if device is None else device


def map_call(
    formula: Formula,
    operands: Sequence[Operand],
    blocks: Sequence[int] | None = None,
    dim: int = -1,
    saves_outputs: bool = False,
) -> Call:
    """Map a formula over its operands' broadcast shape, into outputs laid out as PyTorch would."""
    inputs = tuple(map(Spec.of, operands, blocks or [1] * len(operands)))
    layouts = [(spec.block_shape(dim), spec.strides) for spec in inputs]
    shape = broadcast_shape([own_shape for own_shape, _ in layouts])
    outputs = []
    for result in formula.results:
        dtype, count = formula.steps[result[0][1]].dtype, len(result)
        if count == 1:
            outputs.append(Spec(shape, result_strides(shape, layouts), dtype))
        else:
            whole = resized(shape, dim, shape[dim] * count)
            outputs.append(Spec(whole, result_strides(whole, [spec[:2] for spec in inputs]), dtype, count))
    return Call(formula, shape, inputs, tuple(outputs), common_device(operands), dim, saves_outputs=saves_outputs)
