"""A formula mapped over a shape: the unit that is run, planned and differentiated."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .dtypes import number_dtype
from .graph import Formula, Number
from .shapes import Shape
from .windows import Window

Operand = Tensor | Number
CPU = torch.device("cpu")


class Spec(NamedTuple):
    """A tensor without its data. A number is a spec of no dimensions."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    # The parts that the formula sees as separate values. They never overlap. With none, the whole tensor is broadcast.
    windows: tuple[Window, ...] = ()

    @classmethod
    def of(cls, operand: Operand, windows: tuple[Window, ...] = ()) -> "Spec":
        if isinstance(operand, Tensor):
            return cls(tuple(operand.shape), operand.stride(), operand.dtype, windows)
        return cls((), (), number_dtype(operand))

    @property
    def window_numbers(self) -> range:
        return range(len(self.windows) or 1)

    def window(self, nth: int, shape: Shape) -> Window:
        return self.windows[nth] if self.windows else Window.broadcasting(self.shape, shape)

    def is_covered(self, shape: Shape) -> bool:
        """Whether a call of this shape reaches every element."""
        reached = sum(math.prod(window.sizes(shape)) for window in self.windows)
        return not self.windows or (0 not in shape and reached == math.prod(self.shape))


@dataclass(frozen=True, eq=False)
class Call:
    """An output is summed over the dimensions of `shape` along which it is broadcast, and is 0 outside its windows."""

    formula: Formula
    shape: Shape
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    device: torch.device
    dim: int = -1  # of the softmax, counted from the end
    # "softmax" normalizes the formula's result. "softmax_backward" takes two, y and g, to y * (g - sum(y * g)).
    kernel: Literal["map", "softmax", "softmax_backward"] = "map"
    saves_outputs: bool = False  # the backward reads activations from the outputs instead of recomputing them


def resized(shape: Shape, dim: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[dim] = size
    return tuple(sizes)


def common_device(operands: Sequence[Any]) -> torch.device:
    """The device of a call on anything that has a device and a shape. A 0-dim CPU tensor goes with any device."""
    device = None
    for operand in operands:
        if hasattr(operand, "device") and (operand.device.type != "cpu" or len(operand.shape)):
            if device is not None and operand.device != device:
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"{device} and {operand.device}!"
                )
            device = operand.device
    return CPU if device is None else device
