"""Gate functions: one launch each way, reading the gate blocks where they lie."""

from torch import Tensor

from ..formula.dtypes import DIMENSIONED, floating, promote
from ..fusion.builtin import builtin, run
from ..lowering.lower import Uses
from ..runtime.checks import check_tensors, dim_from_end
from .activations import ACTIVATIONS, activation_name


def _gates(name: str, operands: tuple[Tensor, ...], counts: tuple[int, ...], dim: int = -1) -> list[Tensor]:
    """The operands in one floating dtype, checked to hold these numbers of equal blocks."""
    sizes = [x.shape[dim] if x.dim() else -1 for x in operands]
    width = sizes[0] // counts[0]
    if width < 0 or sizes != [width * count for count in counts]:
        raise RuntimeError(
            f"{name}() needs sizes of {', '.join(f'{count} * H' for count in counts)} along dimension {dim}, "
            f"but got shapes {', '.join(str(tuple(x.shape)) for x in operands)}"
        )
    dtype = promote([(x.dtype, DIMENSIONED) for x in operands])
    return [
        x if x.dtype == dtype and dtype.is_floating_point else x.to(dtype if dtype.is_complex else floating(dtype))
        for x in operands
    ]


def _blocks(x: Tensor, count: int, dim: int = -1) -> list[Tensor]:
    # Not `chunk`, for which a tracer would have to fix the size.
    width = x.shape[dim] // count
    return [x.narrow(dim, block * width, width) for block in range(count)]


@builtin("lstm_gates", promoted=2, uses=Uses(is_one_operation=True))
def lstm_step(gates: Tensor, cell: Tensor, *biases: Tensor) -> tuple[Tensor, Tensor]:
    gates, cell = _gates("lstm_gates", (gates, cell), (4, 1))
    for bias in biases:
        gates = gates + bias.to(cell.dtype)
    input, forget, candidate, output = _blocks(gates, 4)
    cell = forget.sigmoid() * cell + input.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell.clone()  # one autograd node, as PyTorch's fused cell is


@builtin("gru_gates", promoted=3)
def gru_step(inputs: Tensor, hidden: Tensor, h: Tensor, *biases: Tensor) -> Tensor:
    inputs, hidden, h = _gates("gru_gates", (inputs, hidden, h), (3, 3, 1))
    if biases:
        inputs, hidden = inputs + biases[0].to(h.dtype), hidden + biases[1].to(h.dtype)
    input_reset, input_update, input_new = _blocks(inputs, 3)
    hidden_reset, hidden_update, hidden_new = _blocks(hidden, 3)
    new = (input_new + (input_reset + hidden_reset).sigmoid() * hidden_new).tanh()
    return new + (input_update + hidden_update).sigmoid() * (h - new)


@builtin("glu")
def _glu(x: Tensor, dim: int, activation: str) -> Tensor:
    value, gate = _blocks(_gates("glu", (x,), (2,), dim)[0], 2, dim)
    return value * ACTIVATIONS[activation](gate)


def lstm_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """An LSTM step's `(h, cell)`, from `(..., 4 * H)` gates in PyTorch's order: input, forget, cell, output.

    >>> sw.lstm_gates(torch.zeros(4), torch.ones(1))
    (tensor([0.2311]), tensor([0.5000]))
    """
    check_tensors("lstm_gates", gates=gates, cell=cell)
    h, cell = run(lstm_step, (gates, cell))
    return h, cell


def gru_gates(input_gates: Tensor, hidden_gates: Tensor, h: Tensor) -> Tensor:
    """A GRU step's `h`, from two sets of `(..., 3 * H)` gates in PyTorch's order: reset, update, new.

    >>> sw.gru_gates(torch.zeros(3), torch.zeros(3), torch.ones(1))
    tensor([0.5000])
    """
    check_tensors("gru_gates", input_gates=input_gates, hidden_gates=hidden_gates, h=h)
    return run(gru_step, (input_gates, hidden_gates, h))[0]


def glu(input: Tensor, dim: int = -1, activation: str = "sigmoid") -> Tensor:
    """The first half along `dim` times the activation of the second: `"silu"` is SwiGLU, `"gelu"` GeGLU.

    Some checkpoints keep the gate in the first half instead.

    >>> sw.glu(torch.tensor([2.0, 3.0, -1.0, 4.0]), activation="relu")
    tensor([ 0., 12.])
    """
    check_tensors("glu", input=input)
    if input.dim() == 0:
        raise RuntimeError("glu does not support 0-dimensional tensors")
    return run(_glu, (input,), (dim_from_end(dim, input.dim()), activation_name(activation)))[0]
