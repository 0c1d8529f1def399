"""Recurrent cells: PyTorch's parameters and matrix products, with our gates."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_internals as internals
from ..fusion.builtin import run
from ..ops.gates import gru_step, lstm_step


def _state(cell: torch.nn.RNNCellBase, input: Tensor, state: Tensor | None) -> Tensor:
    """The given state, checked as PyTorch checks it, or zeros."""
    name = type(cell).__name__
    for what, tensor in (("input", input), ("hidden", state)):
        if tensor is not None and tensor.dim() not in (1, 2):
            raise ValueError(f"{name}: Expected {what} to be 1D or 2D, got {tensor.dim()}D instead")
    if input.shape[-1] != cell.input_size:
        raise RuntimeError(
            f"{name}: input has inconsistent input_size: got {input.shape[-1]} expected {cell.input_size}"
        )
    shape = (*input.shape[:-1], cell.hidden_size)
    if state is not None and state.shape != shape:
        raise RuntimeError(f"{name}: the hidden state has shape {tuple(state.shape)}, but the input needs {shape}")
    return input.new_zeros(shape) if state is None else state


def _can_accumulate(gates: Tensor, h: Tensor) -> bool:
    if (
        torch.compiler.is_compiling()
        or internals.is_transformed()
        or internals.is_traced()
        or type(gates) is not Tensor
    ):
        return False
    return gates.dim() == 2 and gates.dtype == h.dtype and not torch.is_autocast_enabled("cuda" if h.is_cuda else "cpu")


def _like_gates(state: Tensor, gates: Tensor) -> Tensor:
    # GPU autocast runs PyTorch's cells wholly in the low precision.
    return state.to(gates.dtype) if gates.is_cuda and torch.is_autocast_enabled("cuda") else state


def _biases(cell: torch.nn.RNNCellBase) -> tuple[Tensor, ...]:
    """Added in the gates' kernel, so that its backward sums their gradients too."""
    return (cell.bias_ih, cell.bias_hh) if cell.bias else ()


class LSTMCell(torch.nn.LSTMCell):
    """`torch.nn.LSTMCell` on `lstm_gates`.

    >>> h, cell = sw.nn.LSTMCell(3, 5)(torch.ones(2, 3))
    >>> h.shape
    torch.Size([2, 5])
    """

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        h, cell = (_state(self, input, state) for state in ((None, None) if hx is None else hx))
        gates = functional.linear(input, self.weight_ih)
        if _can_accumulate(gates, h):
            gates.addmm_(h, self.weight_hh.T)  # the matrix product adds, which saves a pass over the gates
        else:
            gates = gates + functional.linear(h, self.weight_hh)
        h, cell = run(lstm_step, (gates, _like_gates(cell, gates), *_biases(self)))
        return h, cell


class GRUCell(torch.nn.GRUCell):
    """`torch.nn.GRUCell` on `gru_gates`.

    >>> sw.nn.GRUCell(3, 5)(torch.ones(2, 3)).shape
    torch.Size([2, 5])
    """

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        h = _state(self, input, hx)
        gates = functional.linear(input, self.weight_ih), functional.linear(h, self.weight_hh)
        return run(gru_step, (*gates, _like_gates(h, gates[0]), *_biases(self)))[0]
