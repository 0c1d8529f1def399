"""Run a call on the local shards of DTensors, where that needs no communication."""

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import torch_internals as internals
from ..autograd.function import apply
from ..cache import Section
from ..formula.call import Call, Spec, resized
from ..formula.shapes import strides_like
from .operands import left_to_torch, unsupported

_local_calls: Section[Call] = Section(2)


class NotLocal(Exception):
    """The operands are not DTensors placed to allow it."""


def are_shards(operands: Sequence[Any]) -> bool:
    """Whether they are DTensors of one mesh that are each split or replicated, with nothing watching."""
    distributed = sys.modules.get("torch.distributed.tensor")  # too slow to import for those who have not
    tensors: list[Any] = [x for x in operands if isinstance(x, Tensor)]
    kind = getattr(distributed, "DTensor", ())  # another thread may be importing it
    if distributed is None or not tensors or not all(isinstance(x, kind) for x in tensors):
        return False
    if internals.is_traced() or internals.is_transformed() or unsupported(operands):
        return False
    simple = all(type(p) in (distributed.Shard, distributed.Replicate) for x in tensors for p in x.placements)
    return simple and all(x.device_mesh == tensors[0].device_mesh for x in tensors)


def run_on_shards(backend: str, call: Call, operands: Sequence[Any]) -> list[Tensor]:
    if not are_shards(operands):
        raise NotLocal
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    sharded = [(x, spec) for x, spec in zip(operands, call.inputs, strict=True) if isinstance(x, DTensor)]
    mesh = sharded[0][0].device_mesh
    axes = [_split_axis(call, [(x.placements[d], spec) for x, spec in sharded]) for d in range(mesh.ndim)]

    def placements(spec: Spec, broadcast: Any) -> list[Any]:
        dims = [None if axis is None else _dim_along(axis, spec, call) for axis in axes]
        return [
            Replicate() if axis is None else broadcast if dim is None else Shard(dim)
            for axis, dim in zip(axes, dims, strict=True)
        ]

    def local(x: Any, spec: Spec) -> Any:
        if not isinstance(x, DTensor):
            return x
        wanted = placements(spec, Replicate())
        own = x if list(x.placements) == wanted else x.redistribute(mesh, wanted)
        # Each rank sums a broadcast operand's gradient over its own shard only.
        return own.to_local(grad_placements=placements(spec, Partial()))

    results = [placements(spec, None) for spec in call.outputs]
    shards = list(map(local, operands, call.inputs))
    if left_to_torch(shards):
        raise NotLocal
    key = (call, *axes, *(x.shape for x in shards if isinstance(x, Tensor)))
    local_call = _local_calls.find(key) or _local_calls.put(key, _local_call(call, axes, shards))
    return [
        DTensor.from_local(y, mesh, placed, shape=spec.shape, stride=spec.strides)  # type: ignore[arg-type]
        for y, spec, placed in zip(apply(local_call, shards, backend), call.outputs, results, strict=True)
    ]


def _split_axis(call: Call, placed: Sequence[tuple[Any, Spec]]) -> int | None:
    """The axis of the call that one dimension of the mesh splits, if any."""
    axes = set()
    for placement, spec in placed:
        if placement.is_shard():
            moves = spec.window(0, call.shape).moves
            axes.add(next((axis for axis, (dim, stride) in enumerate(moves) if stride and dim == placement.dim), -1))
    if len(axes) > 1 or -1 in axes or any(dim + len(call.shape) in axes for dim in call.reduced):
        raise NotLocal
    if any(walk.strides[axis] for walk in call.indices for axis in axes):
        raise NotLocal
    return axes.pop() if axes else None


def _dim_along(axis: int, spec: Spec, call: Call) -> int | None:
    """The dimension that an axis walks from end to end, or None if the tensor is broadcast along it."""
    moves = {spec.window(nth, call.shape).moves[axis] for nth in spec.window_numbers}
    dim, stride = moves.pop()
    if moves or (stride and spec.shape[dim] != call.shape[axis]):
        raise NotLocal
    return dim if stride else None


def _local_call(call: Call, axes: Sequence[int | None], shards: Sequence[Any]) -> Call:
    shape, outputs = call.shape, [spec.shape for spec in call.outputs]
    for axis in {axis for axis in axes if axis is not None}:
        dims = [_dim_along(axis, spec, call) for spec in call.inputs]
        size = next(x.shape[dim] for x, dim in zip(shards, dims, strict=True) if dim is not None)
        shape = resized(shape, axis, size)
        outputs = [
            resized(own, _dim_along(axis, spec, call) or 0, size)
            for own, spec in zip(outputs, call.outputs, strict=True)
        ]
    return dataclasses.replace(
        call,
        shape=shape,
        inputs=tuple(Spec.of(x, spec.windows) for x, spec in zip(shards, call.inputs, strict=True)),
        outputs=tuple(
            spec._replace(shape=own, strides=strides_like(own, spec.strides))
            for own, spec in zip(outputs, call.outputs, strict=True)
        ),
    )
