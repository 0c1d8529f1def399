"""Dropout and other draws. A recording takes one seed from torch's generator, and numbers its draws."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from .. import torch_internals as internals
from ..formula import numbers
from ..formula.random import random_bits
from .elementwise import like
from .tensor_graph import Passed, Traced

_BITS = {True: (16, 16), False: (32, 24)}  # drawn and kept


def new_seed(device: torch.device) -> Tensor:
    """A tensor, so that `manual_seed`, checkpointing and CUDA graphs all work."""
    with internals.without_torch_functions():
        return torch.randint(2**62, (), dtype=torch.int64, device=device)


def random_integers(input: Tensor, seed: Tensor, nth: int, is_coarse: bool) -> Tensor:
    """Of 24 bits, or 16 if they are coarse, as int32 laid out like the input."""
    drawn, kept = _BITS[is_coarse]
    if internals.is_wrapper_subclass(input):  # which cannot meet an ordinary tensor
        return (torch.rand_like(input, dtype=torch.float32) * 2**kept).int()
    index = torch.arange(input.numel(), device=input.device).view(input.shape)
    return torch.zeros_like(input, dtype=torch.int32) + (random_bits(drawn, seed + nth, index) >> drawn - kept).int()


def add_random_integers(input: Traced, seed: Traced, nth: Passed, is_coarse: bool) -> Traced:
    graph, (shape, _, _, device), (drawn, kept) = input.graph, input.meta, _BITS[is_coarse]
    key = graph.operand(seed, shape, numbers.operand, torch.int64).value + graph.input(nth.place, torch.int64)
    bits = key.apply(f"random{drawn}", graph.index(math.prod(shape), device))
    return Traced(
        graph, like(input, torch.int32), (bits.apply("rshift", drawn - kept) if kept < drawn else bits).to(torch.int32)
    )


def scaled_where(input: Tensor, kept: Tensor, scale: float) -> Tensor:
    return input * kept * scale


Draw = Callable[[Tensor, bool], Tensor]  # `random_integers`, with the recording's seed


def _uniform(draw: Draw, like: Tensor, dtype: torch.dtype) -> Tensor:
    """In [0, 1), with no more bits than the dtype holds, since rounding could give 1."""
    if dtype == torch.float64:
        return draw(like, False).double() * 2.0**-24 + draw(like, False).double() * 2.0**-48
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    return (draw(like, False) >> 24 - bits).to(dtype) * 2.0**-bits


def dropout(draw: Draw, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    if not training or p == 0:
        return input
    if not input.is_floating_point():
        raise RuntimeError(f"result type Float can't be cast to the desired output type {input.dtype}")
    kept, scale = draw(input, True) >= round(p * 2**16), 1 / (1 - p) if p < 1 else 0.0
    result = handle_torch_function(scaled_where, (input, kept), input, kept, scale)
    return input.copy_(result) if inplace else result  # type: ignore[no-any-return]


def rand_like(draw: Draw, input: Tensor, *, dtype: Any = None) -> Tensor:
    if not (dtype := dtype or input.dtype).is_floating_point:
        raise NotImplementedError(f"rand_like is not implemented for {dtype}")
    return _uniform(draw, input, dtype)


def bernoulli(draw: Draw, input: Tensor, p: Any = None) -> Tensor:
    if isinstance(p, (int, float)) and not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return (_uniform(draw, input, torch.float32) < (input if p is None else p)).to(input.dtype)


def rrelu(
    draw: Draw, input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if lower > upper:
        raise RuntimeError("Lower bound should be less than or equal to the upper bound")
    slope = lower + (upper - lower) * _uniform(draw, input, input.dtype) if training else (lower + upper) / 2
    result = torch.where(input > 0, input, input * slope)
    return input.copy_(result) if inplace else result
