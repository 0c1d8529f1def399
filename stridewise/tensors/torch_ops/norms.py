"""The normalization layers on the tensors of a graph. Each takes the arguments of its namesake."""

import math
from typing import Any

import torch

from ...formula.dtypes import HALVES, compute_dtype
from ...formula.graph import Value
from ...formula.shapes import Shape
from ..graph import Traced
from .elementwise import like
from .fallback import require
from .reductions import moments
from .rows import Rows
from .views import shared_format


def rms_norm(input: Traced, normalized_shape: Any, weight: Traced | None = None, eps: float | None = None) -> Traced:
    rows, x = _trailing_rows(input, normalized_shape, weight), input.value.widen()
    scaled = x * reciprocal_root(rows, rows.mean(x * x), torch.finfo(x.dtype).eps if eps is None else eps)
    return rows.elements(_affine(rows, scaled, weight, None), like(input, None, shared_format([input.meta])))


def layer_norm(
    input: Traced,
    normalized_shape: Any,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Traced:
    rows = _trailing_rows(input, normalized_shape, weight, bias)
    require_dtypes(input, weight, bias)
    result = _affine(rows, _standardized(rows, input, eps), weight, bias)
    return rows.elements(result, like(input, None, torch.contiguous_format))


def group_norm(
    input: Traced,
    num_groups: int,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Traced:
    shape, _, _, device = input.meta
    require(len(shape) >= 2 and type(num_groups) is int and 0 < num_groups < math.prod(shape))
    require(shape[1] % num_groups == 0 and fit(input, shape[1:2], weight, bias))
    require_dtypes(input, weight, bias)
    channels = (num_groups, shape[1] // num_groups)
    rows = Rows(input.graph, (shape[0], *channels, math.prod(shape[2:])), device, (2, 3))
    result = _affine(rows, _standardized(rows, input, eps), weight, bias, (*channels, 1))
    layout = shared_format([input.meta]) if device.type == "cpu" else torch.contiguous_format  # as in PyTorch
    return rows.elements(result, like(input, None, layout))


def _trailing_rows(input: Traced, normalized_shape: Any, *parameters: Traced | None) -> Rows:
    shape = input.meta.shape
    require(isinstance(normalized_shape, (tuple, list)) and len(normalized_shape) > 0)
    row_shape = shape[-len(normalized_shape) :]
    require(row_shape == tuple(normalized_shape) and fit(input, row_shape, *parameters))
    return Rows(input.graph, shape, input.meta.device, range(-len(row_shape), 0))


def fit(input: Traced, shape: Shape, *parameters: Traced | None) -> bool:
    """Whether the input is floating, and each parameter is absent or has this shape, on the input's device."""
    given = [x for x in parameters if x is not None]
    alike = all(isinstance(x, Traced) and x.meta.shape == shape and x.meta.device == input.meta.device for x in given)
    return alike and input.meta.dtype.is_floating_point


def require_dtypes(input: Traced, *parameters: Traced | None) -> None:
    """A half may have fp32 parameters."""
    dtypes, dtype = {x.meta.dtype for x in parameters if x is not None}, input.meta.dtype
    require(dtypes <= {dtype} or (dtype in HALVES and dtypes == {compute_dtype(dtype)}))


def reciprocal_root(rows: Rows, square: Value, eps: Any) -> Value:
    require(isinstance(eps, (int, float)))
    return (square + rows.graph.number(float(eps), square.dtype)).apply("rsqrt")


def _standardized(rows: Rows, input: Traced, eps: Any) -> Value:
    x = input.value.widen()
    variance, centre = moments(rows, x)
    return (x - centre) * reciprocal_root(rows, variance, eps)


def _affine(rows: Rows, x: Value, weight: Traced | None, bias: Traced | None, shape: Shape | None = None) -> Value:
    scale, shift = (parameter and rows.operand(parameter, x.dtype, shape) for parameter in (weight, bias))
    if scale and shift:
        return x.apply("fma", scale, shift)
    return x * scale if scale else x + shift if shift else x
