"""Gate functions: one launch each way, reading the gate blocks where they lie."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formula.call import Call, common_device, map_call
from ..formula.dtypes import DIMENSIONED, floating, promote
from ..formula.operations import Term
from ..formula.symbols import Symbol
from ..formula.tracing import Trace
from ..torch_internals import symbolic_run
from .activations import ACTIVATIONS, activation_name
from .dispatch import Operator, run
from .elementwise import widened
from .operands import check_tensors, dim_from_end


def _gate_operator(name: str, blocks: tuple[int, ...], function: Callable[..., Sequence[Tensor]]) -> Operator:
    """`function` takes every block of every operand, and then the options after `dim`."""

    def checked_dtype(operands: tuple[Tensor, ...], dim: int) -> torch.dtype:
        sizes = [x.shape[dim] if x.dim() else -1 for x in operands]
        width = sizes[0] // blocks[0]
        if width < 0 or sizes != [width * count for count in blocks]:
            raise RuntimeError(
                f"{name}() needs sizes of {', '.join(f'{count} * H' for count in blocks)} along dimension {dim}, "
                f"but got shapes {', '.join(str(tuple(x.shape)) for x in operands)}"
            )
        dtype = promote([(x.dtype, DIMENSIONED) for x in operands])
        return dtype if dtype.is_complex else floating(dtype)

    def prepare(operands: tuple[Tensor, ...], dim: int, *options: Any) -> Call:
        dtype, trace = checked_dtype(operands, dim), Trace(len(operands), common_device(operands))
        with symbolic_run():
            symbols = [
                Symbol.of(trace, Term(trace.graph.input(place, x.dtype, block), x.dtype, DIMENSIONED).to(dtype))
                for place, x in enumerate(operands)
                for block in range(blocks[place])
            ]
            results: Any = function(*symbols, *options)
        return map_call(trace.graph.finish([{0: y.term.rounded} for y in results]), operands, blocks, dim)

    def plain(operands: tuple[Tensor, ...], dim: int, *options: Any) -> Sequence[Tensor]:
        dtype = checked_dtype(operands, dim)
        width = operands[0].shape[dim] // blocks[0]
        parts = [
            widened(x.to(dtype)).narrow(dim, block * width, width)
            for x, count in zip(operands, blocks, strict=True)
            for block in range(count)
        ]
        return [y.to(dtype) for y in function(*parts, *options)]

    return Operator(name, prepare, plain, along_dim=True)


def _lstm(input: Tensor, forget: Tensor, candidate: Tensor, output: Tensor, cell: Tensor) -> Sequence[Tensor]:
    cell = forget.sigmoid() * cell + input.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell


def _gru(*blocks: Tensor) -> Sequence[Tensor]:
    input_reset, input_update, input_new, hidden_reset, hidden_update, hidden_new, h = blocks
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return (new + (input_update + hidden_update).sigmoid() * (h - new),)


_LSTM = _gate_operator("lstm_gates", (4, 1), _lstm)
_GRU = _gate_operator("gru_gates", (3, 3, 1), _gru)
_GLU = _gate_operator("glu", (2,), lambda value, gate, activation: (value * ACTIVATIONS[activation](gate),))


def lstm_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM step's `(h, cell)`, from `(..., 4 * H)` gates in PyTorch's order: input, forget, cell, output.

    >>> sw.lstm_gates(torch.zeros(4), torch.ones(1))
    (tensor([0.2311]), tensor([0.5000]))
    """
    check_tensors("lstm_gates", gates=gates, cell=cell)
    h, cell = run(_LSTM, (gates, cell), (-1,))
    return h, cell


def gru_gates(input_gates: Tensor, hidden_gates: Tensor, h: Tensor) -> Tensor:
    """A GRU step's `h`, from two sets of `(..., 3 * H)` gates in PyTorch's order: reset, update, new.

    >>> sw.gru_gates(torch.zeros(3), torch.zeros(3), torch.ones(1))
    tensor([0.5000])
    """
    check_tensors("gru_gates", input_gates=input_gates, hidden_gates=hidden_gates, h=h)
    return run(_GRU, (input_gates, hidden_gates, h), (-1,))[0]


def glu(input: Tensor, dim: int = -1, activation: str = "sigmoid") -> Tensor:
    """The first half along `dim` times the activation of the second: `"silu"` is SwiGLU, `"gelu"` GeGLU.

    Some checkpoints keep the gate in the first half instead.

    >>> sw.glu(torch.tensor([2.0, 3.0, -1.0, 4.0]), activation="relu")
    tensor([ 0., 12.])
    """
    check_tensors("glu", input=input)
    if input.dim() == 0:
        raise RuntimeError("glu does not support 0-dimensional tensors")
    return run(_GLU, (input,), (dim_from_end(dim, input.dim()), activation_name(activation)))[0]
