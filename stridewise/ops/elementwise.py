"""Turn an entry of the operations table into an operator, given the torch function of the same meaning."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formula.call import Call, common_device, map_call
from ..formula.dtypes import HALVES, SUPPORTED, compute_dtype, kind_of
from ..formula.graph import Graph
from ..formula.operations import input_terms, operate, result_dtype
from ..formula.primitives import needs_only_result
from ..formula.shapes import dense_strides
from .dispatch import Operator


def elementwise(operation: str, function: Callable[..., Tensor], numbers: bool = True) -> Operator:
    """`numbers` says whether the torch function takes a Python number on either side."""

    def prepare(operands: tuple[Any, ...], autocast: bool = False) -> Call:
        graph = Graph()
        result = operate(operation, *input_terms(graph, operands), autocast=autocast)
        call = map_call(graph.finish([{0: result.rounded}]), operands, saves_outputs=needs_only_result(operation))
        if operation == "pow" and not isinstance(operands[0], Tensor):  # PyTorch's result is row-major here
            call.outputs = (call.outputs[0]._replace(strides=dense_strides(call.shape)),)
        return call

    def plain(operands: tuple[Any, ...], autocast: bool = False) -> Sequence[Tensor]:
        if not all(x.dtype in SUPPORTED if isinstance(x, Tensor) else not isinstance(x, complex) for x in operands):
            return (function(*operands),)
        dtype = result_dtype(operation, [kind_of(x) for x in operands], autocast)
        if dtype in HALVES:
            operands = tuple(x.float() if isinstance(x, Tensor) else x for x in operands)
        elif operation == "heaviside":  # which does not promote
            operands = tuple(x.to(dtype) if isinstance(x, Tensor) else x for x in operands)
        if not numbers:
            operands = tuple(as_tensor(x, compute_dtype(dtype), common_device(operands)) for x in operands)
        result = function(*operands)
        return (result if result.dtype == dtype else result.to(dtype),)

    return Operator(operation.removesuffix("_scaled"), prepare, plain, operation=operation)


def as_tensor(operand: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    # A product rather than `torch.full`, which would make Dynamo recompile for each new number.
    return (torch.ones((), dtype=dtype, device=device) * operand).to(dtype)


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALVES else tensor
