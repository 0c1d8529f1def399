"""Recurrent cells: PyTorch's parameters and matrix products, with our gates."""

import torch
from torch import Tensor
from torch.nn import functional

from .. import torch_internals as internals
from ..formula.dtypes import HALVES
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


def _gives_halves(input: Tensor) -> bool:
    return input.dtype in HALVES or torch.is_autocast_enabled("cuda" if input.is_cuda else "cpu")


def _can_accumulate(input: Tensor, h: Tensor) -> bool:
    """Whether the second product may add to the first. Halves would be rounded before the biases are added."""
    if torch.compiler.is_compiling() or internals.is_transformed() or internals.is_traced():
        return False
    return type(input) is Tensor and input.dim() == 2 and input.dtype == h.dtype and not _gives_halves(input)


def _products(cell: torch.nn.RNNCellBase, input: Tensor, h: Tensor) -> tuple[Tensor, ...]:
    """Both, and the biases that remain to be added. Halves are rounded where PyTorch's cell rounds them."""
    if _gives_halves(input) and not input.is_cuda:
        return functional.linear(input, cell.weight_ih, cell.bias_ih), functional.linear(
            h, cell.weight_hh, cell.bias_hh
        )
    return functional.linear(input, cell.weight_ih), functional.linear(h, cell.weight_hh), *_biases(cell)


def _like_gates(state: Tensor, gates: Tensor) -> Tensor:
    # GPU autocast runs PyTorch's cells wholly in the low precision.
    return state.to(gates.dtype) if gates.is_cuda and torch.is_autocast_enabled("cuda") else state


def _biases(cell: torch.nn.RNNCellBase) -> tuple[Tensor, ...]:
    """Added in the gates' kernel, as PyTorch does on a GPU, so that its backward sums their gradients too."""
    return (cell.bias_ih, cell.bias_hh) if cell.bias else ()


class LSTMCell(torch.nn.LSTMCell):
    """`torch.nn.LSTMCell` on `lstm_gates`.

    >>> h, cell = sw.nn.LSTMCell(3, 5)(torch.ones(2, 3))
    >>> h.shape
    torch.Size([2, 5])
    """

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        h, cell = (_state(self, input, state) for state in ((None, None) if hx is None else hx))
        if _can_accumulate(input, h):  # which saves keeping a second set of gates
            gates, *others = functional.linear(input, self.weight_ih).addmm_(h, self.weight_hh.T), *_biases(self)
        else:
            gates, *others = _products(self, input, h)
        h, cell = run(lstm_step, (gates, _like_gates(cell, gates), *others))
        return h, cell


class GRUCell(torch.nn.GRUCell):
    """`torch.nn.GRUCell` on `gru_gates`.

    >>> sw.nn.GRUCell(3, 5)(torch.ones(2, 3)).shape
    torch.Size([2, 5])
    """

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        h = _state(self, input, hx)
        inputs, hidden, *biases = _products(self, input, h)
        return run(gru_step, (inputs, hidden, _like_gates(h, inputs), *biases))[0]
