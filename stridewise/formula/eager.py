"""A call evaluated with torch operations."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..torch_internals import view_base
from .call import Call, Operand, Spec
from .dtypes import number_dtype
from .graph import Formula, Number
from .primitives import PRIMITIVES
from .shapes import Shape
from .windows import Window


def evaluate(call: Call, operands: Sequence[Operand], traced: bool = False) -> tuple[Tensor, ...]:
    """Fresh outputs. `traced` keeps to differentiable operations that work on tensors without data."""
    outputs: list[Tensor] = []
    for spec, by_window in zip(call.outputs, _results(call, operands, traced), strict=True):
        if traced:
            output = _scattered(by_window, call, spec) if spec.windows else by_window[0]
            output = output.clone() if _aliases(output, [*operands, *outputs]) else output
        elif spec.windows or by_window[0].stride() != spec.strides or _aliases(by_window[0], [*operands, *outputs]):
            output = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=call.device)
            _write(output if spec.is_covered(call.shape) else output.zero_(), by_window, call, spec)
        else:
            output = by_window[0]
        outputs.append(output)
    return tuple(outputs)


def evaluate_into(call: Call, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
    for spec, output, by_window in zip(call.outputs, outputs, _results(call, operands, False), strict=True):
        # `data` has a version counter of its own, so the caller counts the write as for a kernel.
        _write(output.data, by_window, call, spec)


def _aliases(output: Tensor, others: Sequence[Operand]) -> bool:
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
    places = torch.cat([_through(window, indices, call.shape).reshape(-1) for window in spec.windows])
    values = torch.cat([nth.reshape(-1) for nth in by_window])
    return values.new_zeros(count).index_copy(0, places, values).view(spec.shape)


def _results(call: Call, operands: Sequence[Operand], traced: bool) -> list[list[Tensor]]:
    def read(place: int, nth: int) -> Operand:
        operand, windows = operands[place], call.inputs[place].windows
        return _through(windows[nth], operand, call.shape) if isinstance(operand, Tensor) and windows else operand

    values = _result_steps(call.formula, read, call.device, traced)
    if call.kernel == "softmax":
        (logits,) = values.values()
        return [[logits.softmax(call.dim).to(call.outputs[0].dtype)]]
    if call.kernel == "softmax_backward":
        y, g = (values[step] for (step,) in call.formula.results)
        return [[(y * (g - (y * g).sum(call.dim, keepdim=True))).to(call.outputs[0].dtype)]]
    return [
        [_fit(values[step], call, spec, nth) for nth, step in enumerate(steps)]
        for spec, steps in zip(call.outputs, call.formula.results, strict=True)
    ]


def _fit(value: Tensor, call: Call, spec: Spec, nth: int) -> Tensor:
    value = value.to(call.device)
    if value.shape != call.shape:
        value = value.expand(call.shape)
    if (shape := _sizes(spec.windows[nth], call.shape) if spec.windows else spec.shape) != call.shape:
        value = value.sum_to_size(shape)
    return value.to(spec.dtype)


def _result_steps(
    formula: Formula, read: Callable[[int, int], Operand], device: torch.device, traced: bool
) -> dict[int, Tensor]:
    steps = formula.steps
    last_use = {arg: index for index, step in enumerate(steps) for arg in step.args}
    last_use |= {step: len(steps) for result in formula.results for step in result}
    values: dict[int, Tensor] = {}
    for index, step in enumerate(steps):
        args = [values[arg] for arg in step.args]
        if step.op == "input":
            operand = read(*step.detail)
            value = operand if isinstance(operand, Tensor) else _host_tensor(operand)
        elif step.op == "constant":
            value = _host_tensor(step.number).to(step.dtype)
        elif step.op == "cast":
            value = args[0].to(step.dtype)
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
