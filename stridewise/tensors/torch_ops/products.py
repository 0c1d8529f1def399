"""A product with a weight matrix. PyTorch computes it, whole or as part of a head (formula/heads.py)."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ...formula.call import common_device
from ...formula.graph import Step
from ...formula.heads import product
from ...formula.shapes import dense_strides
from ..errors import Unknown
from ..graph import Meta, TorchOperation, Traced
from . import views
from .elementwise import cast, emit
from .fallback import autocast, probe


def linear(input: Traced, weight: Traced, bias: Traced | None = None) -> Traced:
    return _product(functional.linear, input, weight, bias)


def matmul(input: Traced, other: Traced) -> Traced:
    _check_ranks(input, other)
    weight: Any = views.view(torch.Tensor.t, other)
    return _product(lambda x, weight: x @ weight.T, input, weight, None)


def mm(input: Traced, mat2: Traced) -> Traced:
    if len(input.meta.shape) != 2:
        raise RuntimeError("self must be a matrix")
    return matmul(input, mat2)


def _check_ranks(input: Traced, weight: Traced) -> None:
    if len(weight.meta.shape) != 2 or not input.meta.shape:
        raise Unknown("a product whose second factor is not a matrix")


def _product(torchs: Callable[..., Any], input: Traced, weight: Traced, bias: Traced | None) -> Traced:
    _check_ranks(input, weight)
    graph, given = input.graph, [x for x in (input, weight, bias) if x is not None]
    device = common_device([x.meta for x in given])
    if device.type in graph.autocast:
        given = [autocast(x, graph.autocast[device.type]) for x in given]
    (*rows, depth), (width, own_depth), dtype = input.meta.shape, weight.meta.shape, given[0].meta.dtype
    if depth != own_depth or given[1].meta.dtype != dtype:
        torchs(*(probe(x.meta) for x in given))  # which raises
    if not dtype.is_floating_point or (bias and (bias.meta.shape, given[2].meta.dtype) != ((width,), dtype)):
        raise Unknown("a product of integers, or with a bias that is not a row of its dtype")
    meta = Meta((*rows, width), dense_strides((*rows, width)), dtype, device)
    computed = TorchOperation(product, tuple(x.as_stored() for x in given), meta, "is a matrix product")
    result = Traced(graph, meta, graph.add(Step("torch", (), dtype, computed)))
    return with_bias_gradient(result, given[2]) if bias else result


def with_bias_gradient(biased: Traced, bias: Traced) -> Traced:
    """The values of `biased`, with the gradient of `biased + bias`."""
    total = emit("add", biased, cast(bias, biased.meta.dtype))
    return Traced(biased.graph, biased.meta, biased.value.widen().apply("attach", total.value))
