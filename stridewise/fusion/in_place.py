"""A built-in in place or with `out=`: its schedule, with one write. Every check comes before that."""

import dataclasses
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..autograd.signatures import Bindings, bindable_signature
from ..backends import requested_backend
from ..formula.call import Call, Spec, common_device
from ..formula.dtypes import can_cast
from ..formula.graph import subset
from ..runtime import executor
from ..runtime.checks import check_tensors
from ..runtime.operands import autocast_dtypes, normalized
from ..runtime.overlap import check_no_internal_overlap, needs_copy
from ..runtime.schedule import Schedule, ScheduledWrite
from ..runtime.stages import Bound, Outputs
from ..runtime.writes import StoreIn, check_writable
from .builtin import Builtin, Recorded, is_being_recorded, recorded, run
from .refusal import refuse
from .stand_ins import StandIn


class WriteRequest(NamedTuple):
    builtin: Builtin
    options: tuple[Any, ...]
    in_place: bool
    # Takes the target alone, and computes only the views of it that change, so that the rest is not touched.
    changed_parts: Builtin | None = None


_bound: Bindings[tuple[Recorded, Bound]] = Bindings()


def run_in_place(
    builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...] = (), changed_parts: Builtin | None = None
) -> Tensor:
    check_tensors(f"{builtin.name}_", input=operands[0])
    return _write(WriteRequest(builtin, options, True, changed_parts), operands, operands[0])


def run_into(out: Tensor | None, builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Tensor:
    if out is None:
        return run(builtin, operands, options)[0]
    check_tensors(builtin.name, out=out)
    return _write(WriteRequest(builtin, options, False), operands, out)


def _write(request: WriteRequest, operands: tuple[Any, ...], target: Tensor) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _write_by_copy(request, operands, target)
    autocast = internals.is_any_autocast_enabled() and autocast_dtypes()
    is_target = tuple([x is target for x in operands])
    key = request, is_target, requested_backend(), torch.get_default_dtype(), torch.is_grad_enabled(), autocast
    found = None if internals.is_intercepted() else _bound.find(key, _distinct(operands, target))
    if found is None:
        operands = normalized(name := request.builtin.name, operands)
        if is_being_recorded((*operands, target)):
            return _write_by_copy(request, operands, target, is_recorded=True)
        if (signatures := bindable_signature(_distinct(operands, target))) is None:
            if not (request.in_place and executor.takes(operands, writes=True)):
                return _write_by_copy(request, operands, target)
            out_of_place, schedule = _schedule(request, operands, target)
            return executor.run(f"{name}_", schedule, _inputs(out_of_place, operands, target), tuple)[0]
        check_writable(target, _needs_grad(name, operands, target, request.in_place))
        if not request.in_place:  # first, since resizing changes the signature
            _schedule(request, operands, target)
            signatures = bindable_signature(_distinct(operands, target)) or ()
        found = _bound.find_or_bind(key, signatures, lambda: _bind(request, operands, target))
    out_of_place, bound = found
    bound(_inputs(out_of_place, operands, target))
    return target


def _inputs(out_of_place: Recorded, operands: tuple[Any, ...], target: Tensor) -> tuple[Any, ...]:
    return *out_of_place.checked(operands), *out_of_place.schedule.numbers, target


def _distinct(operands: tuple[Any, ...], target: Tensor) -> tuple[Any, ...]:
    return *[x for x in operands if x is not target], target


def _bind(request: WriteRequest, operands: tuple[Any, ...], target: Tensor) -> tuple[Recorded, Bound]:
    (out_of_place, schedule), count = _schedule(request, operands, target), len(operands)

    def without_overlaps(inputs: tuple[Any, ...]) -> Outputs:
        target = inputs[-1]
        return [_write(request, tuple(x.clone() if needs_copy(x, target) else x for x in inputs[:count]), target)]

    bound = executor.bind(schedule, _inputs(out_of_place, operands, target), requested_backend(), without_overlaps)
    return out_of_place, bound


def _schedule(request: WriteRequest, operands: tuple[Any, ...], target: Tensor) -> tuple[Recorded, Schedule]:
    """The built-in as it is, and a schedule for its inputs followed by the target, which is resized to fit."""
    out_of_place = recorded(request.builtin, operands, request.options)
    inputs, call = _inputs(out_of_place, operands, target), out_of_place.only_call
    (result,) = call.outputs
    check_no_internal_overlap(target)
    if _check_fit(request.builtin.name, result.shape, result.dtype, operands, target, request.in_place):
        target.resize_(math.prod(result.shape)).as_strided_(result.shape, result.strides)
    call = dataclasses.replace(call, outputs=(Spec.of(target, result.windows),), device=target.device)
    call = dataclasses.replace(call, saved=(0,)) if call.with_handles else call  # as PyTorch's is, whatever follows
    launched = (
        _writing_back(call, recorded(request.changed_parts, (target,), request.options).only_call)
        if request.changed_parts
        else call
    )
    written = next(index for index, x in enumerate(inputs) if x is target)
    indices = tuple(written if x is target else index for index, x in enumerate(inputs))
    tensors = tuple(index for index in dict.fromkeys(indices) if isinstance(inputs[index], Tensor))
    writes = (ScheduledWrite(written, (), is_tracked=True, needs_grad=True, versions=1),)
    output = range(len(inputs), len(inputs) + 1)
    stage = StoreIn(indices, output, writes, launched, (0,), differentiated=call)
    return out_of_place, Schedule(len(inputs), tensors, (), (stage,), output.stop, tuple(output), writes)


def _writing_back(call: Call, changes: Call) -> Call:
    """The call that sends each of these results back to the window that it was computed from."""
    (source,) = changes.inputs
    windows = tuple(source.windows[subset(changes.formula, [y]).inputs[0][1]] for y in range(len(changes.outputs)))
    formula = changes.formula._replace(results=(sum(changes.formula.results, ()),))
    inputs, outputs = (source, *call.inputs[1:]), (call.outputs[0]._replace(windows=windows),)
    return dataclasses.replace(changes, formula=formula, inputs=inputs, outputs=outputs)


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
            stacklevel=7,
        )
    return True


def _needs_grad(name: str, operands: Sequence[Any], target: Tensor, in_place: bool) -> bool:
    """Raises for `out=`, which autograd cannot record."""
    needs_grad = torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (*operands, target))
    if needs_grad and not in_place:
        raise RuntimeError(
            f"{name}(): functions with out=... arguments don't support automatic differentiation, but one of the "
            "arguments requires grad."
        )
    return needs_grad


def _write_by_copy(
    request: WriteRequest, operands: tuple[Any, ...], target: Tensor, is_recorded: bool = False
) -> Tensor:
    """For recordings, tracers, transforms and foreign tensors, which all understand `copy_`."""
    name, in_place = request.builtin.name, request.in_place
    if is_recorded and not in_place and any(type(x) is StandIn for x in (*operands, target)):
        refuse("`out=`")
    if not is_recorded and torch.is_grad_enabled():  # the backward may need the values that are about to go
        _needs_grad(name, operands, target, in_place)
        operands = tuple(x.clone() if x is target else x for x in operands)
    (result,) = run(request.builtin, operands, request.options)
    if not target.is_nested and _check_fit(name, result.shape, result.dtype, operands, target, in_place):
        target.resize_(result.shape)
    return target.copy_(result)
