"""The classification losses on the tensors of a graph. Each takes the arguments of its namesake."""

import math

import torch

from ...formula import reductions
from ...formula.dtypes import DIMENSIONED, compute_dtype, promote
from ...formula.graph import Value
from ..graph import Traced
from .fallback import require
from .norms import fit
from .reductions import exp_for, rows_along
from .rows import Rows


def nll_loss(
    input: Traced, target: Traced, weight: Traced | None = None, *, ignore_index: int = -100, reduction: str = "mean"
) -> Traced:
    rows, dtype = _classes(input, target, weight), input.meta.dtype
    position, counts, share = _targets(rows, input, target, weight, ignore_index)
    x = input.value.widen()
    # A row without a class passes the NaN of its weight to the gradient of every element.
    reached = rows.index().equals(position) | (counts & (position < 0))
    picked = rows.pick(x, position).apply("attach", rows.reduce("sum", reached.where(x, 0)))
    return _reduced(rows, counts.where(-picked * share, 0), share, dtype, reduction)


def cross_entropy(
    input: Traced,
    target: Traced,
    weight: Traced | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Traced:
    rows, dtype = _classes(input, target, weight), input.meta.dtype
    require(type(ignore_index) is int and isinstance(label_smoothing, (int, float)) and 0 <= label_smoothing <= 1)
    has_probabilities = target.meta.shape == input.meta.shape
    if has_probabilities:
        require(target.meta.dtype.is_floating_point and ignore_index < 0)
        dtype = promote([(x.meta.dtype, DIMENSIONED) for x in (input, target, weight) if x is not None])
    x = input.value.to(compute_dtype(dtype))
    peak, _, total = reductions.exponentials(x, exp_for(dtype), rows.reduce)
    log_total = reductions.normalizer(total).apply("log")
    kept, spread = (rows.graph.number(n * 1.0, x.dtype) for n in (1 - label_smoothing, label_smoothing / rows.length))

    def expected_loss(shares: Value) -> Value:
        shares = shares if weight is None else shares * _by_class(rows, weight, dtype)
        # The logarithm stays outside the sums, so that the backward needs no reduction of its own.
        return rows.reduce("sum", shares * (peak - x)) + rows.reduce("sum", shares) * log_total

    if has_probabilities:
        shares = rows.operand(target, dtype)
        return _reduced(
            rows, expected_loss(shares * kept + spread if label_smoothing else shares), None, dtype, reduction
        )
    position, counts, share = _targets(rows, input, target, weight, ignore_index)
    losses = (log_total + (peak - rows.pick(x, position))) * share
    if label_smoothing:
        losses = losses * kept + expected_loss(spread)
    return _reduced(rows, counts.where(losses, 0), share, dtype, reduction)


def _classes(input: Traced, target: Traced, weight: Traced | None) -> Rows:
    shape, _, dtype, device = input.meta
    require(dtype.is_floating_point and len(shape) > 0 and isinstance(target, Traced) and target.meta.device == device)
    rows = rows_along(input, min(1, len(shape) - 1))
    require(fit(input, (rows.length,), weight))
    return rows


def _by_class(rows: Rows, weight: Traced, dtype: torch.dtype) -> Value:
    return rows.operand(weight, dtype, (rows.length, *[1] * (len(rows.shape) - 2)))


def _targets(
    rows: Rows, input: Traced, target: Traced, weight: Traced | None, ignore_index: int
) -> tuple[Value, Value, Value]:
    """Each row's class or -1, whether the row counts, and its weight: 0 if it does not, and NaN if it has no class."""
    dtype, graph = input.meta.dtype, rows.graph
    require(target.meta.shape == rows.reduced_shape and type(ignore_index) is int)
    require(target.meta.dtype == torch.int64 or (target.meta.dtype == torch.uint8 and len(rows.shape) <= 2))
    require(weight is None or weight.meta.dtype == dtype)
    wanted = rows.operand(target, torch.int64, rows.kept_shape)
    counts = wanted.apply("ne", graph.number(ignore_index, torch.int64))
    exists = (wanted >= 0) & (wanted < graph.number(rows.length, torch.int64))
    wanted = counts.where(exists, True).apply("checked_class", wanted)
    position = (counts & exists).where(wanted, -1).to(rows.index().dtype)
    share = (
        graph.constant(1, compute_dtype(dtype))
        if weight is None
        else rows.pick(_by_class(rows, weight, dtype), position)
    )
    return position, counts, counts.where(exists.where(share, math.nan), 0)


def _reduced(rows: Rows, losses: Value, shares: Value | None, dtype: torch.dtype, reduction: str) -> Traced:
    """A mean is over the rows' weights, if they have any."""
    require(reduction in ("none", "sum", "mean"))
    by_row = rows.reduced(losses, dtype)
    if reduction == "none":
        return by_row
    batch = rows_along(by_row, None)
    if reduction == "mean" and shares is None:
        return batch.reduced(batch.mean(by_row.value), dtype)
    total = batch.reduce("sum", by_row.value)
    if reduction == "mean" and shares is not None:
        total = total / batch.reduce("sum", rows.statistic(shares))
    return batch.reduced(total, dtype)
