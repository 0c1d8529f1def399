"""The losses that compare two tensors element by element. Each takes the arguments of its namesake."""

from collections.abc import Callable
from typing import Any

import torch

from ...formula import activations
from ...formula.dtypes import promote
from ...formula.graph import Value
from ...formula.shapes import broadcasts_to, result_strides
from ..graph import Meta, Traced
from .elementwise import cast, is_probability
from .fallback import require
from .rows import Rows


def _loss(each: Callable[..., Value], reduction: str, input: Traced, target: Traced, *others: Traced | None) -> Traced:
    """`each` takes a way to pass numbers, and then the tensors' values. The others broadcast to the input."""
    shape, _, _, device = input.meta
    require(isinstance(target, Traced) and target.meta.shape == shape and reduction in ("none", "sum", "mean"))
    given = [x for x in (input, target, *others) if x is not None]
    require(
        all(isinstance(x, Traced) and broadcasts_to(x.meta.shape, shape) and x.meta.device == device for x in given)
    )
    dtype, rows = promote([input.kind, target.kind]), Rows(input.graph, shape, device, range(len(shape)))
    require(all(x.meta.dtype.is_floating_point for x in given) and all(x.meta.dtype == dtype for x in given[2:]))
    x, *values = (tensor and rows.operand(tensor, dtype) for tensor in (input, target, *others))
    losses = each(lambda number: _number(rows, number, x.dtype), x, *values)  # type: ignore[union-attr]
    if reduction == "none":
        return rows.elements(losses, Meta(shape, result_strides(shape, [x.meta[:2] for x in given[:2]]), dtype, device))
    return rows.reduced(rows.mean(losses) if reduction == "mean" else rows.reduce("sum", losses), dtype)


def _number(rows: Rows, number: Any, dtype: torch.dtype) -> Value:
    require(isinstance(number, (int, float)) and number > 0)
    return rows.graph.number(number * 1.0, dtype)


def mse_loss(input: Traced, target: Traced, *, reduction: str = "mean", weight: Any = None) -> Traced:
    require(weight is None)
    return _loss(lambda _, x, y: (x - y) * (x - y), reduction, input, target)


def l1_loss(input: Traced, target: Traced, *, reduction: str = "mean", weight: Any = None) -> Traced:
    require(weight is None)
    return _loss(lambda _, x, y: (x - y).apply("abs"), reduction, input, target)


def _huber(gap: Value, width: Value, square_scale: Value, slope: Value) -> Value:
    near = (distance := gap.apply("abs")) < width
    return near.where(0.5 * near.where(gap, 0) * near.where(gap, 0) * square_scale, (distance - 0.5 * width) * slope)


def smooth_l1_loss(input: Traced, target: Traced, *, reduction: str = "mean", beta: float = 1.0) -> Traced:
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    return _loss(lambda n, x, y: _huber(x - y, n(beta), 1 / n(beta), n(1)), reduction, input, target)


def huber_loss(
    input: Traced, target: Traced, *, reduction: str = "mean", delta: float = 1.0, weight: Any = None
) -> Traced:
    require(weight is None)
    losses = _loss(lambda n, x, y: _huber(x - y, n(delta), n(1), n(delta)), reduction, input, target)
    return losses if losses.meta.dtype == input.meta.dtype else cast(losses, input.meta.dtype)


def kl_div(input: Traced, target: Traced, *, reduction: str = "mean", log_target: bool = False) -> Traced:
    count = input.meta.shape[0] if reduction == "batchmean" and input.meta.shape else 1

    def each(number: Callable[[Any], Value], x: Value, y: Value) -> Value:
        losses = y.apply("exp") * (y - x) if log_target else y.apply("xlogy", y) - y * x
        return losses * (1 / number(count)) if reduction == "batchmean" else losses

    return _loss(each, "sum" if reduction == "batchmean" else reduction, input, target)


def binary_cross_entropy(
    input: Traced, target: Traced, weight: Traced | None = None, *, reduction: str = "mean"
) -> Traced:
    def each(_: Any, x: Value, y: Value, scale: Value | None) -> Value:
        losses = x.apply("binary_cross_entropy", y)
        losses = losses.apply("checked_input", is_probability(input)).apply("checked_target", is_probability(target))
        return losses * scale if scale else losses

    if input.meta.device.type == "cuda" and "cuda" in input.graph.autocast:
        raise RuntimeError("binary_cross_entropy is unsafe to autocast: use binary_cross_entropy_with_logits")
    require(isinstance(target, Traced) and target.meta.dtype == input.meta.dtype)
    return _loss(each, reduction, input, target, weight)


def binary_cross_entropy_with_logits(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Traced | None = None,
) -> Traced:
    def each(_: Any, x: Value, y: Value, scale: Value | None, positives: Value | None) -> Value:
        log_sigmoid = activations.log_sigmoid(x.dtype, x)
        losses = (1 - y) * x - (log_sigmoid * ((positives - 1) * y + 1) if positives else log_sigmoid)
        return losses * scale if scale else losses

    require(isinstance(target, Traced) and target.meta.dtype == input.meta.dtype)
    return _loss(each, reduction, input, target, weight, pos_weight)
