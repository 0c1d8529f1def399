"""Elementwise operations, casts and writes on the tensors of a graph, with PyTorch's shapes, strides and errors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...formula import numbers
from ...formula.call import CPU, common_device
from ...formula.dtypes import HALVES, SUPPORTED, can_cast, kind_of, promote
from ...formula.graph import PREDICATES, Step, Value
from ...formula.operations import OPERATIONS, operate, result_dtype, select
from ...formula.shapes import Shape, broadcast_shape, dense_strides, result_strides, strides_like
from ...runtime.schedule import take_views
from ..errors import Unknown
from ..graph import BakedScalar, Meta, PendingWrite, RuntimeScalar, TorchOperation, Traced, same_elements


def emit(name: str, *operands: Any) -> Traced:
    """Apply an entry of `OPERATIONS`, or "where", to tensors and numbers."""
    if name != "where" and OPERATIONS[name].autocasts_together:
        operands = _widened_together(operands)
    metas: list[Meta | None] = []
    kinds = []
    for x in operands:
        if type(x) is Traced or type(x) is RuntimeScalar:
            graph = x.graph
            kinds.append(x.kind)
        elif isinstance(x, (int, float, BakedScalar)):
            kinds.append(kind_of(x.number if isinstance(x, BakedScalar) else x))
        else:
            raise Unknown(f"an operand of type {type(x).__name__}")
        metas.append(x.meta if type(x) is Traced else None)
    device, layouts = common_device(metas), [meta[:2] if meta else ((), ()) for meta in metas]
    shape = broadcast_shape([own_shape for own_shape, _ in layouts])
    rules: list[numbers.Rule]
    if name == "where":
        dtype, rules = promote(kinds[1:]), [numbers.operand, numbers.branch, numbers.branch]
    else:
        dtype = result_dtype(name, kinds, autocast=device.type == "cuda" and "cuda" in graph.autocast)
        rules = [numbers.operand, *OPERATIONS[name].number_rules, *[numbers.operand] * len(kinds)][: len(kinds)]
    if dtype in HALVES and name != "where":
        operands = tuple(_promoted(x, dtype) for x in operands)
    values = [graph.operand(x, shape, rule, dtype) for x, rule in zip(operands, rules, strict=True)]
    result = select(dtype, *values) if name == "where" else operate(name, dtype, *values)
    # PyTorch's power of a number is row-major.
    strides = dense_strides(shape) if name == "pow" and metas[0] is None else result_strides(shape, layouts)
    return Traced(graph, Meta(shape, strides, torch.bool if name in PREDICATES else dtype, device), result)


def _promoted(x: Any, half: torch.dtype) -> Any:
    """PyTorch converts a tensor to the half, so it is rounded where any computed half is. A CPU's scalar stays wide."""
    if type(x) is not Traced or x.meta.dtype in (half, torch.bool) or (x.meta.device == CPU and not x.meta.shape):
        return x
    return Traced(x.graph, like(x, half), x.value.to(torch.float32))


def _widened_together(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Under GPU autocast one fp32 tensor makes the halves fp32, even if it has no dimensions."""
    on_gpu = [x for x in operands if type(x) is Traced and x.meta.device.type == "cuda"]
    if not any(x.meta.dtype == torch.float32 and "cuda" in x.graph.autocast for x in on_gpu):
        return operands
    return tuple(cast(x, torch.float32) if x in on_gpu and x.meta.dtype in HALVES else x for x in operands)


def is_probability(x: Traced) -> Value:
    """As a comparison of tensors, so that a half is rounded as in PyTorch and raises no false alarm."""
    return emit("and", emit("ge", x, 0), emit("le", x, 1)).value


def like(input: Traced, dtype: torch.dtype | None, memory_format: torch.memory_format | None = None) -> Meta:
    """Of a new tensor that is laid out as `empty_like` would."""
    shape, strides, own_dtype, device = input.meta
    if dtype not in (None, *SUPPORTED):
        raise Unknown(f"a cast to {dtype}")
    if memory_format in (None, torch.preserve_format):
        return Meta(shape, strides_like(shape, strides), dtype or own_dtype, device)
    return Meta(shape, strides_in(shape, memory_format), dtype or own_dtype, device)


def strides_in(shape: Shape, memory_format: torch.memory_format | None) -> Shape:
    if memory_format == torch.contiguous_format:
        return dense_strides(shape)
    rank = 4 if memory_format == torch.channels_last else 5
    if len(shape) != rank:
        raise RuntimeError(f"required rank {rank} tensor to use {str(memory_format).removeprefix('torch.')} format")
    return dense_strides(shape, [1, *range(rank - 1, 1, -1), 0])


def clone(input: Traced, *, memory_format: torch.memory_format | None = None) -> Traced:
    return Traced(input.graph, like(input, None, memory_format), input.value)


def cast(input: Traced, dtype: torch.dtype) -> Traced:
    """An explicit cast starts from the value that PyTorch would hold, so a computed half is rounded first."""
    if dtype != input.meta.dtype:
        return Traced(input.graph, like(input, dtype), input.rounded.to(dtype))
    root = input.root  # PyTorch returns the tensor itself
    for written in root.written:
        _hold(written.value, written.value.rounded)
    _hold(root, root.rounded)
    return input


def filled(input: Traced, fill_value: Any, meta: Meta) -> Traced:
    if not isinstance(fill_value, (RuntimeScalar, int, float)):
        raise Unknown("a fill value that is not a number")
    value = input.graph.operand(fill_value, (), numbers.stored, meta.dtype).value
    return Traced(input.graph, meta, value.to(meta.dtype))


def overwrite(target: Traced, result: Traced) -> Traced:
    """The end of an in-place operation."""
    if not can_cast(result.meta.dtype, target.meta.dtype):
        raise RuntimeError(
            f"result type {result.meta.dtype} can't be cast to the desired output type {target.meta.dtype}"
        )
    return copy_into(target, result)


def fill(input: Traced, value: Any) -> Traced:
    shape, _, dtype, _ = input.meta
    if not isinstance(value, Traced):
        return filled(input, value, like(input, None))
    if value.meta.shape:
        raise RuntimeError(f"fill_ only supports 0-dimension value tensor but got {len(value.meta.shape)} dimensions")
    value = value if value.meta.dtype == dtype else cast(value, dtype)
    return Traced(input.graph, like(input, None), input.graph.operand(value, shape, numbers.operand, dtype).value)


def refilled(input: Traced, value: Any) -> Traced:
    """`torch.fill`, whose result keeps the input's history."""
    result = fill(input, value)
    return Traced(input.graph, result.meta, input.graph.replacing(input.value, result.value))


def masked_fill(input: Traced, mask: Traced, value: Any) -> Traced:
    if mask.meta.dtype != torch.bool:
        raise RuntimeError(f"masked_fill only supports boolean masks, but got dtype {mask.meta.dtype}")
    return clone(emit("where", mask, fill(input, value), input), memory_format=torch.contiguous_format)


def copy_into(target: Traced, src: Traced, non_blocking: bool = False) -> Traced:
    if not isinstance(src, Traced):
        src = fill(target, src)
    graph, root, (shape, _, dtype, device) = target.graph, target.root, target.meta
    if common_device([target.meta, src.meta]) != device:
        raise Unknown("a copy to another device")
    if (written := broadcast_shape([shape, src.meta.shape])) != shape:
        raise RuntimeError(f"output with shape {list(shape)} doesn't match the broadcast shape {list(written)}")
    value = graph.operand(src if src.meta.dtype == dtype else cast(src, dtype), shape, numbers.operand, dtype).value
    is_tracked = graph.grad and all(view.is_tracked for view in target.views)
    if graph.grad and not is_tracked:
        graph.behind_aliases |= graph.history(value.index)
    views = tuple(view._replace(is_tracked=True) for view in target.views)
    if dtype.is_floating_point and not is_tracked:  # autograd goes on seeing the old values
        value = value.widen().apply("detach").apply("attach", root.through(views).widen())
    meta = Meta(shape, dense_strides(shape) if views else root.meta.strides, dtype, device)
    new = Traced(graph, meta, graph.replacing(root.current, value))
    if any(view.strided for view in views):
        write = functools.partial(_write_through, [view.take for view in target.views if view.is_tracked])
        operands = root.as_stored(), Traced(graph, meta, value).as_stored()
        value = graph.add(
            Step("torch", (), dtype, TorchOperation(write, operands, root.meta, "writes to part of a tensor"))
        )
    else:
        value = new.current
    if root.is_input:
        _note_write(root, PendingWrite(target.views, new, is_tracked, all(view.is_counted for view in views)))
    _hold(root, value)
    graph.written.append(root)
    root.writes += all(view.is_counted for view in views)
    return target


def _note_write(root: Traced, write: PendingWrite) -> None:
    """It replaces the last ones, as far as it covers them."""
    earlier, is_whole = list(root.written), same_elements(write.views, ())
    while earlier and (is_whole or same_elements(earlier[-1].views, write.views)):
        last = earlier.pop()
        write = write._replace(is_tracked=write.is_tracked or last.is_tracked, versions=write.versions + last.versions)
    views = tuple(view for view in write.views if view.is_tracked)
    root.written = (*earlier, write._replace(views=views))


def _hold(root: Traced, value: Any) -> None:
    root.current = value
    root.graph.hold(value, root.meta)


def _write_through(views: Sequence[Callable[[Tensor], Tensor]], root: Tensor, value: Tensor) -> Tensor:
    if internals.is_transformed():  # `vmap` may have batched the value, but not a root that is a constant to us
        root = root.where(value.new_ones((), dtype=torch.bool), root)
    root = root.clone()
    take_views(views, root).copy_(value)
    return root
