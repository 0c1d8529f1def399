"""In-place calls and `out=`. Every check comes before the first write."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..autograd.derivatives import saving
from ..autograd.execution import bind_into, signature
from ..autograd.function import write_differentiably
from ..backends import requested_backend
from ..cache import Section
from ..formula.call import Call, Spec, common_device
from ..formula.dtypes import can_cast
from ..formula.graph import subset
from ..kernels.runner import Writer
from ..runtime.checks import check_tensors, check_writable
from ..runtime.observer import Observation, observer
from ..runtime.operands import autocasts, left_to_torch, normalized, unsupported
from ..runtime.overlap import check_no_internal_overlap, is_same_memory, needs_copy, span
from .builtin import Builtin, Recorded, is_being_recorded, recorded, run
from .refusal import refuse
from .stand_ins import StandIn


class _Write(NamedTuple):
    builtin: Builtin
    options: tuple[Any, ...]
    in_place: bool
    # Takes the target alone, and returns new values for some of its views. It is run where the rest would not change.
    shortcut: Builtin | None = None


class _Binding(NamedTuple):
    recorded: Recorded
    call: Call
    write: Writer
    spans: tuple[int, ...]  # of the operands, then the target; 0 for what is not on the target's device


_bindings: Section[_Binding] = Section(16)


def run_in_place(
    builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...] = (), shortcut: Builtin | None = None
) -> Tensor:
    check_tensors(f"{builtin.name}_", input=operands[0])
    return _write(_Write(builtin, options, True, shortcut), operands, operands[0])


def run_into(out: Tensor | None, builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Tensor:
    if out is None:
        return run(builtin, operands, options)[0]
    check_tensors(builtin.name, out=out)
    return _write(_Write(builtin, options, False), operands, out)


def _write(what: _Write, operands: tuple[Any, ...], target: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _write_by_copy(what, operands, target)
    name, signatures = what.builtin.name, None if internals.is_intercepted() else signature((*operands, target))
    key = (
        what,
        requested_backend(),
        torch.get_default_dtype(),
        internals.is_any_autocast_enabled() and autocasts(*operands),
    )
    binding = _bindings.get((key, signatures))
    if binding is None:
        operands = normalized(name, operands)
        if is_being_recorded((*operands, target)):
            return _write_in_a_recording(what, operands, target)
        if what.in_place and (observe := observer.get()) and not unsupported(operands):
            found, call, writing = _prepare(what, operands, target)
            observe(Observation(f"{name}_", found.inputs(operands), call, in_place=writing))
            return target
        if internals.is_transformed() or left_to_torch((*operands, target)) or signature((*operands, target)) is None:
            return _write_by_copy(what, operands, target)
        binding = _bindings.get((key, signature((*operands, target))))
    needs_grad = _check_autograd(name, operands, target, what.in_place)
    if binding is None:
        found, call, writing = _prepare(what, operands, target)
        spans = (span(x) if isinstance(x, Tensor) and x.device == target.device else 0 for x in (*operands, target))
        write = bind_into(writing, found.inputs(operands), [target], requested_backend())
        binding = _bindings.put((key, signature((*operands, target))), _Binding(found, call, write, tuple(spans)))

    start = target.data_ptr()
    near = [
        place
        for place, (x, size) in enumerate(zip(operands, binding.spans, strict=False))
        if size and x.data_ptr() < start + binding.spans[-1] and start < x.data_ptr() + size
    ]
    if racing := [place for place in near if operands[place] is not target and needs_copy(operands[place], target)]:
        return _write(what, _cloned(operands, racing), target)
    if binding.recorded.constants or binding.recorded.rules:
        operands = binding.recorded.inputs(operands)
    if not needs_grad:
        binding.write((*operands, target))
        torch.autograd.graph.increment_version(target)
        return target
    saved = saving(binding.call, tuple(isinstance(x, Tensor) and x.requires_grad for x in operands)).saved
    originals = _cloned(
        operands, [place for place in near if place in saved and is_same_memory(operands[place], target)]
    )
    if any(isinstance(x, Tensor) and x.is_inference() for place, x in enumerate(originals) if place in saved):
        raise RuntimeError("Inference tensors cannot be saved for backward: clone the tensor first")
    write_differentiably(binding.call, requested_backend(), binding.write, operands, originals)
    return target


def _cloned(operands: Sequence[Any], places: Sequence[int]) -> tuple[Any, ...]:
    return tuple(x.clone() if place in places else x for place, x in enumerate(operands))


def _prepare(what: _Write, operands: tuple[Any, ...], target: Tensor) -> tuple[Recorded, Call, Call]:
    """Also the call that autograd records and the one that writes, both into the target, which is resized to fit."""
    found = recorded(what.builtin, operands, what.options)
    found.inputs(operands)  # checks the numbers
    call = _only_call(found)
    (result,) = call.outputs
    check_no_internal_overlap(target)
    if _check_fit(what.builtin.name, result.shape, result.dtype, operands, target, what.in_place):
        target.resize_(math.prod(result.shape)).as_strided_(result.shape, result.strides)
    call = dataclasses.replace(call, outputs=(Spec.of(target, result.windows),), device=target.device)
    if what.shortcut is None:
        return found, call, call
    changes = _only_call(recorded(what.shortcut, operands[:1], what.options))
    (source,) = changes.inputs
    # Each result goes back to the window that it was computed from.
    windows = tuple(source.windows[subset(changes.formula, [y]).inputs[0][1]] for y in range(len(changes.outputs)))
    formula = changes.formula._replace(results=(sum(changes.formula.results, ()),))
    inputs, outputs = (source, *call.inputs[1:]), (Spec.of(target, windows),)
    return found, call, dataclasses.replace(changes, formula=formula, inputs=inputs, outputs=outputs)


def _only_call(found: Recorded) -> Call:
    ((call, operands, _),) = found.schedule.stages
    assert isinstance(call, Call) and operands == found.schedule.used == tuple(range(len(operands)))
    return call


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
    needs_grad = _needs_grad(name, operands, target, in_place)
    check_writable(f"{name}_", target, needs_grad)
    return needs_grad


def _needs_grad(name: str, operands: Sequence[Any], target: Tensor, in_place: bool) -> bool:
    """Raises for `out=`, which autograd cannot record."""
    needs_grad = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*operands, target))
    if needs_grad and not in_place:
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, but one of the "
            "arguments requires grad."
        )
    return needs_grad


def _write_in_a_recording(what: _Write, operands: tuple[Any, ...], target: Tensor) -> Tensor:
    if not what.in_place and any(type(x) is StandIn for x in (*operands, target)):
        refuse("`out=`")
    (result,) = run(what.builtin, operands, what.options)
    if _check_fit(what.builtin.name, result.shape, result.dtype, operands, target, what.in_place):
        target.resize_(result.shape)
    return target.copy_(result)


def _write_by_copy(what: _Write, operands: tuple[Any, ...], target: Tensor) -> Tensor:
    """For tracers, transforms and foreign tensors, which all understand `copy_`."""
    name, in_place = what.builtin.name, what.in_place
    _needs_grad(name, operands, target, in_place)
    if torch.is_grad_enabled():  # the backward may need the values that are about to go
        operands = tuple(x.clone() if x is target else x for x in operands)
    (result,) = run(what.builtin, operands, what.options)
    if not target.is_nested and _check_fit(name, result.shape, result.dtype, operands, target, in_place):
        target.resize_(result.shape)
    return target.copy_(result)
