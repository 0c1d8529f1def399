"""How much code a formula is for one element, in PTX instructions or what takes as long to compile."""

from collections.abc import Iterable

import torch

from ..formula.graph import Step
from ..formula.primitives import PRIMITIVES

_INSTRUCTIONS = {
    **dict.fromkeys(("pow", "pow_number", "root", "sin", "cos", "tan"), 120),
    **dict.fromkeys(("fmod", "remainder", "floor_divide", "logaddexp", "binary_cross_entropy", "atan2"), 70),
    **dict.fromkeys(
        ("div", "half_div", "reciprocal", "trunc_divide", "sqrt", "random16", "random32", "half_normal_cdf"), 12
    ),
    **dict.fromkeys(("sigmoid", "normal_cdf"), 30),
}
_LIBDEVICE_SIZE, _FP64_FACTOR = 20, 3


def code_size(steps: Iterable[Step]) -> int:
    return sum(map(_size, steps))


def _size(step: Step) -> int:
    is_libdevice = step.op in PRIMITIVES and "libdevice" in PRIMITIVES[step.op].triton
    size = _INSTRUCTIONS.get(step.op, _LIBDEVICE_SIZE if is_libdevice else int(step.op != "constant"))
    return size * _FP64_FACTOR if size > 1 and step.dtype in (torch.float64, torch.int64) else size
