"""Operators that PyTorch has only for CUDA, written with those that it has everywhere."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_aten = torch.library.Library("aten", "IMPL")


def _widened(x: Tensor, bias: Tensor | None = None) -> Tensor:
    """CUDA's cells compute in at least fp32, and round only their results."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return x if bias is None else x + bias


def _lstm_cell(
    inner: Tensor, hidden: Tensor, cell: Tensor, inner_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    gates = _widened(_widened(_widened(inner) + hidden, inner_bias), hidden_bias)
    i, f, g, o = gates.chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return (o.sigmoid() * cell.tanh()).to(inner.dtype), cell.to(inner.dtype), gates


def _gru_cell(
    inner: Tensor, hidden: Tensor, state: Tensor, inner_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, ...]:
    (r, z, n), (hr, hz, hn) = _widened(inner, inner_bias).chunk(3, 1), _widened(hidden, hidden_bias).chunk(3, 1)
    new = (n + (r + hr).sigmoid() * hn).tanh()
    return (new + (z + hz).sigmoid() * (state - new)).to(inner.dtype), inner


def _mm(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    return (a.float() @ b.float()).to(dtype)


def _addmm(c: Tensor, a: Tensor, b: Tensor, dtype: torch.dtype, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(c.float(), a.float(), b.float(), beta=beta, alpha=alpha).to(dtype)


_PRODUCTS: dict[str, Callable[..., Tensor]] = {"mm": _mm, "bmm": _mm, "addmm": _addmm}


def install() -> None:
    with warnings.catch_warnings(action="ignore"):
        for key in ("CUDA", "AutogradCUDA"):
            _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
            _aten.impl("_thnn_fused_gru_cell", _gru_cell, key)
        # Given to the CPU, these then reach the device like any other, with no temporaries on it.
        for name, product in _PRODUCTS.items():
            for key in ("CPU", "Meta"):
                _aten.impl(f"{name}.dtype", product, key, allow_override=True)
                _aten.impl(f"{name}.dtype_out", _with_out(product), key, allow_override=True)


def _with_out(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def written(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = product(*args, **kwargs)
        return out.resize_(result.shape).copy_(result)

    return written
