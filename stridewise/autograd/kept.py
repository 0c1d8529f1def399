"""A backward from some of a node's results keeps what the others need, since autograd frees all that the node saved.

It may be from none of them: a later node that two results share also runs the nodes that only one of them reads.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import Call
from .derivatives import Flags, gradients

Kept = dict[int, tuple[Tensor, int]]  # by index in the pool of a call's inputs and outputs, each with its version


def unpack_and_keep(
    ctx: Any, call: Call, pool_indices: Sequence[int], seeds: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The tensors that were saved from these pool indices, or at least those that this backward reads."""
    seeded = tuple([seed is not None for seed in seeds])
    wanted, apart = ctx.needs_input_grad[:-1], getattr(ctx, "apart", {})
    read = set(pool_indices).intersection(gradients(call, wanted, seeded).operands)
    holders = {y: holder for y in call.branches if (holder := apart[y]() if y in apart else ctx) is not None}
    is_freed = hasattr(ctx, "kept")
    tensors = _unpacked(ctx, call, holders, read) if is_freed else None
    if tensors is None:
        try:
            tensors = dict(zip(pool_indices, ctx.saved_tensors, strict=True))
        except RuntimeError:  # they have been freed or overwritten
            if read:
                raise
            tensors = {}
    if not internals.keeps_graph():
        vars(ctx).setdefault("kept", {})
        for output, holder in holders.items():
            kept = vars(holder).setdefault("kept", {})
            if seeded[output]:
                kept.pop(output, None)
            elif not is_freed:
                kept[output] = _needed_by(output, call, wanted, tensors, holder is ctx)
    return tuple(map(tensors.get, pool_indices))


def _needed_by(output: int, call: Call, wanted: Flags, tensors: Mapping[int, Tensor], is_in_own_node: bool) -> Kept:
    needed = gradients(call, wanted, tuple(y == output for y in range(len(call.outputs)))).operands
    return {
        # An output refers to its node, and the two would keep each other alive.
        pool_index: (x.detach() if is_in_own_node and pool_index >= len(call.inputs) else x, internals.version(x))
        for pool_index, x in tensors.items()
        if pool_index in needed
    }


def _unpacked(
    ctx: Any, call: Call, holders: Mapping[int, Any], pool_indices: Collection[int]
) -> dict[int, Tensor] | None:
    """None if one of them is gone, or is an output without the history that a derivative of higher order needs."""
    kept: Kept = {
        pool_index: (x, version)
        for output, holder in holders.items()
        for pool_index, (x, version) in holder.kept.get(output, {}).items()
        if pool_index < len(call.inputs) or holder is not ctx or not torch.is_grad_enabled()
    }
    if not kept.keys() >= {*pool_indices}:
        return None
    for x, version in map(kept.__getitem__, pool_indices):
        if internals.version(x) != version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"[{x.type()} {list(x.shape)}] is at version {internals.version(x)}; expected version {version}"
            )
    return {pool_index: kept[pool_index][0] for pool_index in pool_indices}
