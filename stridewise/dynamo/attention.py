"""`flex_attention` stores all of its scores unless Inductor compiles it. So Inductor gets that one node."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from .. import torch_internals as internals
from .allowance import with_own_code

_compiled: dict[Any, Callable[..., Any] | None] = {}  # so that equal layers share one. None if Inductor has refused it


def flex_attention(*args: Any, used: tuple[int, ...]) -> Any:
    """Takes the arguments of Dynamo's node, and the positions of those of its results that are used."""
    query, key, value, score_mod, (*blocks, mask_mod), scale, options, score_operands, mask_operands = args
    if not (internals.is_traced() or internals.is_transformed()):
        heads = [(x.shape[-3], x.shape[-1]) for x in (query, key, value)]
        name = _text(score_mod), _text(mask_mod), scale, repr(options), used, query.device, query.dtype, *heads
        if name not in _compiled:
            _compiled[name] = _compile(score_mod.forward, mask_mod.forward, scale, options, used)
        try:
            if attend := _compiled[name]:
                return attend(query, key, value, tuple(blocks), score_operands, mask_operands)
        except internals.backend_failure() as error:
            _compiled[name] = None
            warnings.warn(f"flex_attention will store all of its scores, since Inductor failed: {error}", stacklevel=1)
    return torch.ops.higher_order.flex_attention(*args)


def _text(body: GraphModule) -> Any:
    """Or the graph itself, if it holds constants."""
    return body if any(body.children()) or any(True for _ in body.buffers()) else body.code


def _compile(
    score_mod: Callable[..., Tensor], mask_mod: Callable[..., Tensor], scale: float, options: Any, used: tuple[int, ...]
) -> Callable[..., Any]:
    def attend(query: Tensor, key: Tensor, value: Tensor, blocks: Any, for_scores: Any, for_masks: Any) -> Any:
        def score(score: Tensor, batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            return score_mod(score, batch, head, row, column, *for_scores)

        def mask(batch: Tensor, head: Tensor, row: Tensor, column: Tensor) -> Tensor:
            return mask_mod(batch, head, row, column, *for_masks)

        for x in (query, key, value):  # Inductor's kernels need the heads and their widths to be constants
            internals.mark_static(x, [-3, -1])
        results = torch.ops.higher_order.flex_attention(query, key, value, score, (*blocks, mask), scale, options)
        return [results[position] if position in used else None for position in range(len(results))]

    return torch.compile(with_own_code(attend))
