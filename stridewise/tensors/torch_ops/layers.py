"""Elementwise layers that also need shapes, on the tensors of a graph. Each takes the arguments of its namesake."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...formula.call import resized
from ...formula.graph import Value
from ...formula.shapes import dense_strides
from ..errors import Unknown
from ..graph import Meta, Traced
from .elementwise import clone, copy_into, emit, filled, like
from .fallback import require
from .joins import cat
from .norms import fit, reciprocal_root, require_dtypes
from .reductions import moments
from .rows import Rows
from .views import data, one_view, shared_format


def glu(input: Traced, dim: int = -1) -> Traced:
    shape = input.meta.shape
    require(input.meta.dtype.is_floating_point and -len(shape) <= dim < len(shape) and shape[dim] % 2 == 0)
    value, gate = (one_view(Tensor.narrow, input, dim, start, shape[dim] // 2) for start in (0, shape[dim] // 2))
    return emit("mul", value, emit("sigmoid", gate))


def prelu(input: Traced, weight: Traced) -> Traced:
    shape, count = input.meta.shape, weight.meta.shape
    require(input.meta.dtype.is_floating_point and weight.meta.dtype == input.meta.dtype)
    require(count in ((), (1,)) or count == shape[1:2])
    slope = one_view(Tensor.reshape, weight, (-1, *[1] * (len(shape) - 2)) if len(shape) > 1 else ())
    return emit("leaky_relu", input, slope)


def batch_norm(
    input: Traced,
    running_mean: Traced | None = None,
    running_var: Traced | None = None,
    weight: Traced | None = None,
    bias: Traced | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Traced:
    shape, _, dtype, device = input.meta
    parameters = (running_mean, running_var, weight, bias)
    require(len(shape) > 1 and fit(input, shape[1:2], *parameters) and (running_mean is None) == (running_var is None))
    require_dtypes(input, *parameters)
    require(isinstance(eps, (int, float)) and eps > 0)  # whether 0 is allowed depends on the release
    rows, x = Rows(input.graph, shape, device, (0, *range(2, len(shape)))), input.value.widen()
    require(rows.length > 1 if training else running_mean is not None)

    def by_channel(parameter: Any) -> Value:
        return rows.operand(parameter, dtype, rows.kept_shape)

    if training:
        variance, mean = moments(rows, x)
        unbiased = variance * rows.graph.number(rows.length / (rows.length - 1), x.dtype)
        for running, value in ((running_mean, mean), (running_var, unbiased)) if running_mean else ():
            kept, taken = (rows.graph.number(float(share), x.dtype) for share in (1 - momentum, momentum))
            moved = by_channel(running) * kept + value * taken  # `lerp` would turn an infinity into NaN
            copy_into(data(running), rows.reduced(moved.apply("detach"), running.meta.dtype))  # type: ignore[arg-type, union-attr]
    else:
        variance, mean = by_channel(running_var), by_channel(running_mean)
    factor = reciprocal_root(rows, variance, eps)
    result = (x - mean) * (factor * by_channel(weight) if weight else factor)
    return rows.elements(result + by_channel(bias) if bias else result, like(input, None, shared_format([input.meta])))


def pad(input: Traced, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Traced:
    value = 0 if value is None else value
    if mode != "constant":
        raise Unknown(f"padding in the mode {mode!r}")
    require(len(pad) % 2 == 0 and len(pad) <= 2 * len(input.meta.shape) and isinstance(value, (int, float)))
    result = input
    for dim, before, after in zip(range(-1, -len(pad), -1), pad[::2], pad[1::2], strict=False):
        length = result.meta.shape[dim] + min(before, 0) + min(after, 0)
        require(length > 0)
        result = one_view(Tensor.narrow, result, dim, max(-before, 0), length)
        shapes = [resized(result.meta.shape, dim, max(size, 0)) for size in (before, after)]
        first, last = (filled(input, value, Meta(own, dense_strides(own), *input.meta[2:])) for own in shapes)
        result = cat([first, result, last], dim) if before > 0 or after > 0 else result
    return clone(result, memory_format=shared_format([input.meta]) if max(pad, default=0) > 0 else None)


def constant_pad_nd(input: Traced, sizes: Sequence[int], value: Any = 0) -> Traced:
    return pad(input, sizes, "constant", value)


def softmin(softmax: Any, input: Traced, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Traced:
    return softmax(emit("neg", input), *args, dtype=dtype, **kwargs)  # type: ignore[no-any-return]
