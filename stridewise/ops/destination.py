"""In-place calls and `out=`. Every check comes before the first write."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..autograd.derivatives import recording
from ..autograd.execution import bind_into, cached, remember, signature
from ..autograd.function import write_recorded
from ..backends import requested_backend
from ..formula.call import Call, Spec, common_device
from ..formula.dtypes import can_cast
from ..formula.symbols import overwrite
from ..formula.tracing import refuse
from ..kernels.runner import Writer
from .dispatch import Operator, is_symbolic, observer, run
from .operands import check_tensors, left_to_torch, normalized, unsupported
from .overlap import check_no_internal_overlap, is_same_memory, needs_copy, span


class _Binding(NamedTuple):
    call: Call
    write: Writer
    spans: tuple[int, ...]  # of the operands, then the target; 0 for what is not on the target's device


def run_in_place(operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Tensor:
    check_tensors(f"{operator.name}_", input=operands[0])
    return _write(operator, operands, options, operands[0], True)


def run_into(
    out: Tensor | None, operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...] = ()
) -> Tensor:
    if out is None:
        return run(operator, operands, options)[0]
    check_tensors(operator.name, out=out)
    return _write(operator, operands, options, out, False)


def _write(
    operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...], target: Tensor, in_place: bool
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _write_by_copy(operator, operands, options, target, in_place)
    layout = None if internals.is_intercepted() else signature((*operands, target))
    key = (operator, options, requested_backend(), torch.get_default_dtype(), in_place)
    binding: _Binding | None = cached((key, layout))
    if binding is None:
        if is_symbolic((*operands, target)):
            return overwrite(target, run(operator, operands, options)[0]) if in_place else refuse("`out=`")  # type: ignore[arg-type]
        operands = normalized(operator.name, operands, operator.to_float)
        if in_place and (observe := observer.get()) and not unsupported(operands):
            observe(f"{operator.name}_", operands, *_prepare(operator, operands, options, target, True))
            return target
        if internals.is_transformed() or left_to_torch((*operands, target)) or signature((*operands, target)) is None:
            return _write_by_copy(operator, operands, options, target, in_place)
        binding = cached((key, signature((*operands, target))))
    recorded = _check_autograd(operator.name, operands, target, in_place)
    if binding is None:
        call, writing = _prepare(operator, operands, options, target, in_place)
        spans = (span(x) if isinstance(x, Tensor) and x.device == target.device else 0 for x in (*operands, target))
        binding = _Binding(call, bind_into(writing, operands, target, requested_backend()), tuple(spans))
        remember((key, signature((*operands, target))), binding)

    start = target.data_ptr()
    near = [
        place
        for place, (x, size) in enumerate(zip(operands, binding.spans, strict=False))
        if size and x.data_ptr() < start + binding.spans[-1] and start < x.data_ptr() + size
    ]
    if racing := [place for place in near if operands[place] is not target and needs_copy(operands[place], target)]:
        return _write(operator, _cloned(operands, racing), options, target, in_place)
    if not recorded:
        binding.write((*operands, target))
        torch.autograd.graph.increment_version(target)
        return target
    saved = recording(binding.call, tuple(isinstance(x, Tensor) and x.requires_grad for x in operands)).saved
    originals = _cloned(
        operands, [place for place in near if place in saved and is_same_memory(operands[place], target)]
    )
    if any(isinstance(x, Tensor) and x.is_inference() for place, x in enumerate(originals) if place in saved):
        raise RuntimeError("Inference tensors cannot be saved for backward: clone the tensor first")
    write_recorded(binding.call, requested_backend(), binding.write, operands, originals)
    return target


def _cloned(operands: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(x.clone() if place in places else x for place, x in enumerate(operands))


def _prepare(
    operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...], target: Tensor, in_place: bool
) -> tuple[Call, Call]:
    """The call that autograd records and the one that writes, both into the target, which is resized to fit."""
    call = operator.prepare(operands, *options)
    (result,) = call.outputs
    check_no_internal_overlap(target)
    if _check_fit(operator.name, result.shape, result.dtype, operands, target, in_place):
        target.resize_(math.prod(result.shape)).as_strided_(result.shape, result.strides)

    def aimed(call: Call) -> Call:
        return dataclasses.replace(call, outputs=(Spec.of(target, call.outputs[0].blocks),), device=target.device)

    shortcut = operator.prepare_in_place if in_place else None
    return aimed(call), aimed(shortcut(operands, *options) if shortcut else call)


def _check_fit(
    name: str, shape: Sequence[int], dtype: torch.dtype, operands: Sequence[Any], target: Tensor, in_place: bool
) -> bool:
    """Raise if a result cannot go into the target. Returns whether the target must be resized."""
    if target.device != (device := common_device((*operands, target))):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {name}() writes to {target.device}, not {device}"
        )
    if not can_cast(dtype, target.dtype):
        raise RuntimeError(f"result type {dtype} can't be cast to the desired output type {target.dtype}")
    if target.shape == shape:
        return False
    if in_place or any(x is target for x in operands):
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(shape)}")
    if target.numel():
        warnings.warn(
            f"An output with one or more elements was resized since it had shape {list(target.shape)}, which does "
            f"not match the required output shape {list(shape)}.",
            stacklevel=6,
        )
    return True


def _check_autograd(name: str, operands: Sequence[Any], target: Tensor, in_place: bool) -> bool:
    """Raise what autograd would raise after the write. Returns whether the write must be recorded."""
    if target.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("Inplace update to inference tensor outside InferenceMode is not allowed.")
    if not _needs_recording(name, operands, target, in_place):
        return False
    if internals.is_protected_view(target):
        raise RuntimeError(
            f"{name}_(): this view cannot be modified inplace, since it was created in no_grad mode, by a function "
            "that returns multiple views (such as chunk or unbind), or inside a custom Function"
        )
    base = internals.view_base(target)
    if (base.is_leaf and base.requires_grad) or (target.is_leaf and target.requires_grad):
        what = "a leaf Variable" if base is target else "a view of a leaf Variable"
        raise RuntimeError(f"{what} that requires grad is being used in an in-place operation.")
    return True


def _needs_recording(name: str, operands: Sequence[Any], target: Tensor, in_place: bool) -> bool:
    """Raises for `out=`, which autograd cannot record."""
    needs_grad = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*operands, target))
    if needs_grad and not in_place:
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, but one of the "
            "arguments requires grad."
        )
    return needs_grad


def _write_by_copy(
    operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...], target: Tensor, in_place: bool
) -> Tensor:
    """For tracers, transforms and foreign tensors, which all understand `copy_`."""
    _needs_recording(operator.name, operands, target, in_place)
    if torch.is_grad_enabled():  # the backward may need the values that are about to go
        operands = tuple(x.clone() if x is target else x for x in operands)
    (result,) = run(operator, operands, options)
    if not target.is_nested and _check_fit(operator.name, result.shape, result.dtype, operands, target, in_place):
        target.resize_(result.shape)
    return target.copy_(result)
