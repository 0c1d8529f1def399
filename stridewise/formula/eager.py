"""A call evaluated with torch operations."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..torch_internals import view_base
from .call import Call, Operand, Spec, common_device
from .dtypes import number_dtype
from .graph import Formula, Number
from .primitives import PRIMITIVES


def evaluate(call: Call, operands: Sequence[Operand], traced: bool = False) -> tuple[Tensor, ...]:
    """Fresh outputs. `traced` keeps to operations that work on tensors without data."""
    outputs: list[Tensor] = []
    for spec, blocks in zip(call.outputs, _results(call, operands, traced), strict=True):
        parts = list(blocks.values())
        output = parts[0] if spec.blocks == 1 else torch.cat(parts, call.dim)
        if traced:
            output = output.clone() if _aliases(output, [*operands, *outputs]) else output
        elif output.stride() != spec.strides or _aliases(output, [*operands, *outputs]):
            output = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=call.device).copy_(output)
        outputs.append(output)
    return tuple(outputs)


def evaluate_into(call: Call, operands: Sequence[Operand], outputs: Sequence[Tensor]) -> None:
    for spec, output, blocks in zip(call.outputs, outputs, _results(call, operands, False), strict=True):
        for block, value in blocks.items():
            # `data` has a version counter of its own, so the caller counts the write as for a kernel.
            _block(output.data, spec, call.dim, block).copy_(value)


def evaluate_formula(formula: Formula, operands: Sequence[Operand]) -> list[Tensor]:
    """A formula without blocks or sums, reading no sizes, so that symbolic ones stay symbolic."""
    values = _result_steps(formula, lambda place, block: operands[place], common_device(operands), True)
    return [values[step] for ((_, step),) in formula.results]


def _aliases(output: Tensor, others: Sequence[Operand]) -> bool:
    return view_base(output) is not output or any(output is other for other in others)


def _host_tensor(number: Number) -> Tensor:
    return torch.full((), number, dtype=number_dtype(number), device="cpu")


def _block(tensor: Tensor, spec: Spec, dim: int, block: int) -> Tensor:
    if spec.blocks == 1:
        return tensor
    size = spec.shape[dim] // spec.blocks
    return tensor.narrow(dim, block * size, size)


def _results(call: Call, operands: Sequence[Operand], traced: bool) -> list[dict[int, Tensor]]:
    def read(place: int, block: int) -> Operand:
        operand = operands[place]
        return _block(operand, call.inputs[place], call.dim, block) if isinstance(operand, Tensor) else operand

    values = _result_steps(call.formula, read, call.device, traced)
    if call.kernel == "softmax":
        (logits,) = values.values()
        return [{0: logits.softmax(call.dim).to(call.outputs[0].dtype)}]
    if call.kernel == "softmax_backward":
        y, g = (values[blocks[0][1]] for blocks in call.formula.results)
        return [{0: (y * (g - (y * g).sum(call.dim, keepdim=True))).to(call.outputs[0].dtype)}]
    return [
        {block: _fit(values[step], call, spec) for block, step in blocks}
        for spec, blocks in zip(call.outputs, call.formula.results, strict=True)
    ]


def _fit(value: Tensor, call: Call, spec: Spec) -> Tensor:
    value = value.to(call.device)
    if value.shape != call.shape:
        value = value.expand(call.shape)
    if (shape := spec.block_shape(call.dim)) != call.shape:
        value = value.sum_to_size(shape)
    return value.to(spec.dtype)


def _result_steps(
    formula: Formula, read: Callable[[int, int], Operand], device: torch.device, traced: bool
) -> dict[int, Tensor]:
    steps = formula.steps
    last_use = {arg: index for index, step in enumerate(steps) for arg in step.args}
    last_use |= {step: len(steps) for blocks in formula.results for _, step in blocks}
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
