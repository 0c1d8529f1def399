"""A backward from some of a node's results keeps what the others need, since autograd frees all that the node saved.

It may be from none of them: a later node that two results share also runs the nodes that only one of them reads.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import Call
from .derivatives import Flags, gradients


class Kept(NamedTuple):
    """Places count a call's inputs and then its outputs."""

    waiting: frozenset[int]  # the outputs that have had no backward yet
    tensors: Mapping[int, tuple[Tensor, int]]  # by place, each with its version

    @classmethod
    def of(cls, call: Call, saved: Mapping[int, Tensor]) -> "Kept":
        # An output refers to its node, and the two would keep each other alive.
        tensors = {place: x if place < len(call.inputs) else x.detach() for place, x in saved.items()}
        return cls(frozenset(call.branches), {place: (x, internals.version(x)) for place, x in tensors.items()})

    def after(self, call: Call, wanted: Flags, seeded: Flags) -> "Kept":
        """What is still needed after a backward from these outputs."""
        waiting = frozenset(output for output in self.waiting if not seeded[output])
        needed = gradients(call, wanted, tuple(output in waiting for output in range(len(seeded)))).operands
        return Kept(waiting, {place: kept for place, kept in self.tensors.items() if place in needed})

    def unpacked(self, call: Call, places: Collection[int]) -> dict[int, Tensor] | None:
        """None if one of them is gone, or is an output whose history a derivative of higher order would need."""
        if any(p not in self.tensors or (p >= len(call.inputs) and torch.is_grad_enabled()) for p in places):
            return None
        for x, version in map(self.tensors.__getitem__, places):
            if internals.version(x) != version:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"[{x.type()} {list(x.shape)}] is at version {internals.version(x)}; expected version {version}"
                )
        return {place: self.tensors[place][0] for place in places}


def unpack_and_keep(ctx: Any, call: Call, places: Sequence[int], seeded: Flags) -> list[Tensor | None]:
    """The tensors that were saved from these places, or at least those that this backward reads."""
    wanted, kept = ctx.needs_input_grad[:-1], getattr(ctx, "kept", None)
    read = set(places).intersection(gradients(call, wanted, seeded).operands)
    tensors = kept and kept.unpacked(call, read)
    if tensors is None:
        try:
            tensors = dict(zip(places, ctx.saved_tensors, strict=True))
        except RuntimeError:  # they have been freed or overwritten
            if read:
                raise
            tensors = {}
    if not internals.keeps_graph():
        ctx.kept = (kept or Kept.of(call, tensors)).after(call, wanted, seeded)
    return [tensors.get(place) for place in places]
