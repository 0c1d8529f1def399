"""Run a call on the local shards of DTensors, where that needs no communication."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import Call
from .operands import unsupported


def run_on_shards(
    run: Callable[[tuple[Any, ...]], Sequence[Tensor]],
    prepare: Callable[[], Call],
    operands: Sequence[Any],
    whole_dim: int | None,
) -> list[Tensor] | None:
    """The outputs as DTensors, or None if the operands are not DTensors placed to allow it."""
    distributed = sys.modules.get("torch.distributed.tensor")  # too slow to import for those who have not
    tensors = [x for x in operands if isinstance(x, Tensor)]
    if distributed is None or not tensors or not all(isinstance(x, distributed.DTensor) for x in tensors):
        return None
    sharded: list[Any] = tensors
    mesh = sharded[0].device_mesh
    if any(x.device_mesh != mesh for x in sharded) or internals.is_traced() or internals.is_transformed():
        return None
    if unsupported(operands) or any(
        type(p) not in (distributed.Shard, distributed.Replicate) for x in sharded for p in x.placements
    ):
        return None
    call = prepare()
    split: list[int | None] = []  # for each mesh dimension, the tensor dimension that it splits, from the end
    for mesh_dim in range(mesh.ndim):
        pieces = [(x, x.placements[mesh_dim].dim - x.dim()) for x in sharded if x.placements[mesh_dim].is_shard()]
        dims = {dim for _, dim in pieces}
        if len(dims) > 1 or whole_dim in dims or any(x.shape[dim] != call.shape[dim] for x, dim in pieces):
            return None
        split.append(dims.pop() if dims else None)

    def placements(shape: Sequence[int], broadcast: Any) -> list[Any]:
        return [
            distributed.Replicate()
            if dim is None
            else distributed.Shard(len(shape) + dim)
            if -dim <= len(shape) and shape[dim] == call.shape[dim]
            else broadcast
            for dim in split
        ]

    def local(x: Any) -> Any:
        if not isinstance(x, distributed.DTensor):
            return x
        wanted = placements(x.shape, distributed.Replicate())
        own = x if list(x.placements) == wanted else x.redistribute(mesh, wanted)
        # Each rank sums a broadcast operand's gradient over its own shard only.
        return own.to_local(grad_placements=placements(x.shape, distributed.Partial()))

    return [
        distributed.DTensor.from_local(y, mesh, placements(spec.shape, None), shape=spec.shape, stride=spec.strides)
        for y, spec in zip(run(tuple(map(local, operands))), call.outputs, strict=True)
    ]
