"""What may be an operand, and which operands the formula engine can take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .. import torch_internals as internals
from ..formula.dtypes import SUPPORTED

Scalar = bool | int | float | complex | np.generic


def unboxed(operand: Any) -> Any:
    """A NumPy scalar as a Python one. Dynamo presents it as an array."""
    if isinstance(operand, np.ndarray) and operand.ndim == 0:
        return torch.as_tensor(operand).item()
    return operand.item() if isinstance(operand, np.generic) else operand


def tensors_in(tree: Any) -> list[Tensor]:
    """Those in nested tuples, lists and dicts."""
    if isinstance(tree, (tuple, list, dict)):
        return [x for item in (tree.values() if isinstance(tree, dict) else tree) for x in tensors_in(item)]
    return [tree] if isinstance(tree, Tensor) else []


def normalized(name: str, operands: Sequence[Any], takes_none: bool = False) -> tuple[Any, ...]:
    """Tensors and plain Python numbers."""
    result = []
    for operand in map(unboxed, operands):
        if isinstance(operand, Tensor):
            operand = internals.unwrap_if_transform_ended(operand)
        elif isinstance(operand, (float, np.floating)):
            operand = float(operand)
        elif isinstance(operand, int) and not isinstance(operand, bool):
            if not -(2**63) <= (operand := int(operand)) < 2**64:
                raise OverflowError(f"{name}(): the integer {operand} does not fit in 64 bits")
        elif not isinstance(operand, (bool, complex, torch.SymInt, torch.SymFloat)) and not (
            takes_none and operand is None
        ):
            raise TypeError(f"{name}() takes tensors and numbers, not {type(operand).__name__}")
        result.append(operand)
    return tuple(result)


def left_to_torch(operands: Sequence[Any]) -> str | None:
    """Why PyTorch's own functions must run this call, if they must."""
    for x in operands:
        if isinstance(x, Tensor) and internals.overrides_functions(x):
            return f"{type(x).__name__} defines its own torch functions"
        if isinstance(x, Tensor) and internals.hides_data(x):
            return "a tensor has no data of its own"
    return "the call is being traced" if internals.is_traced() else unsupported(operands)


def unsupported(operands: Sequence[Any]) -> str | None:
    """What the kernels lack for these operands, if anything."""
    for x in operands:
        if isinstance(x, complex) or (isinstance(x, Tensor) and x.dtype not in SUPPORTED):
            return f"no kernel takes {getattr(x, 'dtype', 'complex numbers')}"
        if isinstance(x, Tensor) and (x.layout != torch.strided or x.is_nested):
            return f"no kernel takes {'nested tensors' if x.is_nested else x.layout}"
        if is_lazy(x):
            return "a lazy module's tensor has no shape yet"
    return None


def has_symbolic_sizes(operands: Sequence[Any]) -> bool:
    """Whether a tracer stands in for a size or a number, which a recording would have to fix."""
    if not internals.is_traced():
        return False
    sizes = (size for x in operands for size in (x.shape if isinstance(x, Tensor) else (x,)))
    return torch.jit.is_tracing() or any(isinstance(size, (torch.SymInt, torch.SymFloat)) for size in sizes)


def autocasts(*operands: Any) -> bool:
    """Whether GPU autocast applies to a call. The CPU's widens none of our elementwise operations."""
    return torch.is_autocast_enabled("cuda") and any(
        isinstance(x, Tensor) and x.device.type == "cuda" for x in operands
    )


def autocast_dtypes() -> tuple[tuple[str, torch.dtype], ...]:
    """By each type of device for which autocast is on."""
    return tuple([(x, torch.get_autocast_dtype(x)) for x in ("cuda", "cpu") if torch.is_autocast_enabled(x)])
