"""The dense layer: PyTorch's matrix product, then the bias and the activation in one kernel."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from ..formula.call import Call, map_call
from ..formula.graph import Graph
from ..formula.operations import input_terms, operate
from ..formula.primitives import needs_only_result
from .activations import ACTIVATIONS, activation_name
from .dispatch import Operator, run
from .elementwise import widened
from .operands import check_broadcasts_to, check_tensors


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """`activation(input @ weight.T + bias)`. Without an activation it is `torch.nn.functional.linear`.

    >>> sw.linear(torch.ones(1, 3), torch.ones(2, 3), torch.tensor([-5.0, 1.0]), "relu")
    tensor([[0., 4.]])
    """
    if activation is None:
        return functional.linear(input, weight, bias)
    name, product = activation_name(activation), functional.linear(input, weight)
    if bias is None:
        return run(_EPILOGUE, (product,), (name,))[0]
    check_tensors("linear", bias=bias)
    autocast = not product.is_meta and torch.is_autocast_enabled(product.device.type)
    if bias.dtype != weight.dtype and not autocast:
        raise RuntimeError(
            f"linear(): bias and weight must have the same dtype, but got {bias.dtype} and {weight.dtype}"
        )
    check_broadcasts_to("bias", bias.shape, product.shape)
    return run(_EPILOGUE, (product, bias), (name,))[0]


def _prepare(operands: tuple[Tensor, ...], activation: str) -> Call:
    graph = Graph()
    product, *bias = input_terms(graph, operands)
    total = operate("add", product, *bias) if bias else product
    if product.dtype.is_floating_point:
        total = total._replace(value=total.value.to(product.value.widen().dtype), dtype=product.dtype)
    formula = graph.finish([{0: operate(activation, total).rounded}])
    return map_call(formula, operands, saves_outputs=needs_only_result(activation))


def _plain(operands: tuple[Tensor, ...], activation: str) -> Sequence[Tensor]:
    product, *bias = operands
    result = ACTIVATIONS[activation](widened(product) + bias[0] if bias else widened(product))
    return (result.to(product.dtype) if product.is_floating_point() else result,)


_EPILOGUE = Operator("linear", _prepare, _plain)
