"""A call evaluated with torch operations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import view_base
from . import edges
from .call import Call, Operand, Spec
from .dtypes import number_dtype
from .graph import Number, Step
from .primitives import CHECKS, PRIMITIVES
from .reductions import REDUCTIONS
from .shapes import Shape, broadcast_shape, row_shape
from .windows import Walk, Window


def evaluate(call: Call, operands: Sequence[Operand], traced: bool = False) -> tuple[Tensor, ...]:
    """Fresh outputs. `traced` keeps to differentiable operations that work on tensors without data."""
    if call.has_lookups:
        return _with_lookups(call, operands, traced)
    outputs: list[Tensor] = []
    for spec, by_window in zip(call.outputs, _results(call, operands, traced), strict=True):
        if traced:
            output = _scattered(by_window, call, spec) if spec.windows else by_window[0]
            output = output.clone() if _is_view_or_among(output, [*operands, *outputs]) else output
        elif spec.windows or by_window[0].stride() != spec.strides or _aliases(by_window[0], [*operands, *outputs]):
            output = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=call.device)
            _write(output if spec.is_covered(call.shape) else output.zero_(), by_window, call, spec)
        else:
            output = by_window[0]
        outputs.append(output)
    return tuple(outputs)


def _with_lookups(call: Call, operands: Sequence[Any], traced: bool) -> tuple[Tensor, ...]:
    outputs = list(evaluate(edges.without_lookups(call), edges.gathered(call, operands), traced))
    for nth, (shape, strides, dtype, _, _, lookup) in enumerate(call.outputs):
        if lookup:
            y = edges.scattered(outputs[nth], lookup.dim, operands[lookup.operand], shape[lookup.dim], lookup.op).to(
                dtype
            )
            outputs[nth] = y if traced or y.stride() == strides else y.new_empty_strided(shape, strides).copy_(y)
    return tuple(outputs)


def evaluate_into(call: Call, tensors: Sequence[Any]) -> tuple[Tensor, ...]:
    """`tensors` has the operands, and then an existing tensor for each output."""
    operands, outputs = tensors[: len(call.inputs)], tuple(tensors[len(call.inputs) :])
    for spec, output, by_window in zip(call.outputs, outputs, _results(call, operands, False), strict=True):
        # `data` has a version counter of its own, so the caller counts the write as for a kernel.
        _write(output.data, by_window, call, spec)
    return outputs


def _aliases(output: Tensor, others: Sequence[Operand]) -> bool:
    storage = output.untyped_storage()  # since inference mode does not keep track of views
    return view_base(output) is not output or any(
        isinstance(x, Tensor) and x.untyped_storage() is storage for x in others
    )


def _is_view_or_among(output: Tensor, others: Sequence[Operand]) -> bool:
    return view_base(output) is not output or any(output is other for other in others)


def _host_tensor(number: Number) -> Tensor:
    return torch.full((), number, dtype=number_dtype(number), device="cpu")


def _sizes(window: Window, shape: Shape) -> Shape:
    return shape if 0 in shape else window.sizes(shape)


def _through(window: Window, tensor: Tensor, shape: Shape) -> Tensor:
    """A window as a view. Not `as_strided`, which needs the tensor to have memory."""
    if 0 in shape:
        return tensor.reshape(-1)[:0].reshape(shape)
    reach = [1] * tensor.dim()
    for size, (dim, stride) in zip(shape, window.moves, strict=True):
        reach[dim] += (size - 1) * stride
    for dim, start in enumerate(window.start):
        tensor = tensor.narrow(dim, start, reach[dim])
    for size, (dim, stride) in zip(shape, window.moves, strict=True):
        if stride:  # peel this dimension of the call off, and put it last
            reach[dim] -= (size - 1) * stride
            tensor = tensor.unfold(dim, reach[dim], stride).transpose(dim, -1)
    return tensor.view(window.sizes(shape))


def _write(output: Tensor, by_window: Sequence[Tensor], call: Call, spec: Spec) -> None:
    for nth, value in enumerate(by_window):
        (_through(spec.windows[nth], output, call.shape) if spec.windows else output).copy_(value)


def _scattered(by_window: Sequence[Tensor], call: Call, spec: Spec) -> Tensor:
    count = math.prod(spec.shape)
    indices = torch.arange(count, device=call.device).view(spec.shape)
    written = torch.cat([_through(window, indices, call.shape).reshape(-1) for window in spec.windows])
    values = torch.cat([nth.reshape(-1) for nth in by_window])
    return values.new_zeros(count).index_copy(0, written, values).view(spec.shape)


def _results(call: Call, operands: Sequence[Operand], traced: bool) -> list[list[Tensor]]:
    def read(index: int, nth: int) -> Operand:
        operand, windows = operands[index], call.inputs[index].windows
        return _through(windows[nth], operand, call.shape) if isinstance(operand, Tensor) and windows else operand

    values = _result_steps(call, read, traced)
    return [
        [_fit(values[step], call, output, nth) for nth, step in enumerate(steps)]
        for output, steps in enumerate(call.formula.results)
    ]


def _fit(value: Tensor, call: Call, output: int, nth: int) -> Tensor:
    spec, value = call.outputs[output], value.to(call.device)
    whole = call.shape if (output, nth) in call.varying.outputs else call.statistics_shape
    if value.shape != whole:
        value = value.expand(whole)
    if (shape := _sizes(spec.windows[nth], call.shape) if spec.windows else spec.shape) != whole:
        value = value.sum_to_size(shape)
    return value.to(spec.dtype)


def _index(call: Call, walk: Walk, dtype: torch.dtype) -> Tensor:
    total = torch.full((), walk.offset, dtype=dtype, device=call.device)
    for inner, (size, stride) in enumerate(zip(call.shape[::-1], walk.strides[::-1], strict=True)):
        if stride:
            total = total + torch.arange(size, dtype=dtype, device=call.device).view(size, *[1] * inner) * stride
    return total


def _whole_rows(call: Call, x: Tensor) -> Tensor:
    return x.to(call.device).expand(broadcast_shape([x.shape, row_shape(call.shape, call.reduced)]))


def _over_rows(call: Call, op: str, args: Sequence[Tensor]) -> Tensor:
    function = PRIMITIVES[op].eager
    if op not in REDUCTIONS and len(call.reduced) == 1:
        return function(_whole_rows(call, args[0]), call.reduced[0])
    if op not in REDUCTIONS:  # a softmax takes only one dimension
        last = tuple(range(-len(call.reduced), 0))
        rows = _whole_rows(call, args[0]).movedim(call.reduced, last)
        return function(rows.flatten(last[0]), -1).reshape(rows.shape).movedim(last, call.reduced)
    if len(args) == 1 and call.reduced:
        return function(_whole_rows(call, args[0]), call.reduced, True)
    shape = broadcast_shape([row_shape(call.shape, call.reduced), *(x.shape for x in args)])
    pieces = torch.stack([x.to(call.device).expand(shape) for x in args])
    return function(pieces, (0, *call.reduced), True)[0]


def _result_steps(call: Call, read: Callable[[int, int], Operand], traced: bool) -> dict[int, Tensor]:
    formula, device = call.formula, call.device
    steps: dict[int, Step] = {}
    last_use = {step: len(formula.steps) for result in formula.results for step in result}
    for index, step in reversed(list(enumerate(formula.steps))):
        if index in last_use:
            if step.op in ("softmax", "log_softmax") or (step.op == "attach" and not traced):
                step = step._replace(args=step.args[:1])
            steps[index] = step
            for arg in step.args:
                last_use.setdefault(arg, index)
    values: dict[int, Tensor] = {}
    for index, step in reversed(steps.items()):
        args = [values[arg] for arg in step.args]
        if step.op == "input":
            operand = read(*step.detail)
            value = operand if isinstance(operand, Tensor) else _host_tensor(operand)
        elif step.op == "constant":
            value = _host_tensor(step.number).to(step.dtype)
        elif step.op == "cast":
            value = args[0].to(step.dtype)
        elif step.op == "index":
            value = _index(call, call.indices[step.detail[1]], step.dtype)
        elif step.op in (*REDUCTIONS, "softmax", "log_softmax"):
            value = _over_rows(call, step.op, args)
        elif step.op == ("checked_class" if traced else "attach"):
            value = args[-1]
        elif step.op in CHECKS and traced:
            value = args[0]
        elif step.op == "pow_number" and not traced:
            value = torch.pow(args[0], args[1].item())
        else:
            if not all(arg.is_cpu for arg in args):
                # A GPU would multiply by the reciprocal of a divisor that stayed on the CPU.
                args = [arg.to(device, non_blocking=True) for arg in args]
            value = PRIMITIVES[step.op].eager(*args)
        values[index] = value
        for arg in step.args:
            if last_use[arg] == index:
                values.pop(arg, None)
    return values
