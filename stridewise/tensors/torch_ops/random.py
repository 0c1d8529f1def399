"""Dropout and other draws. Each torch call that draws takes one seed from torch's generator."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from ... import torch_internals as internals
from ...formula import numbers
from ...formula.primitives import CHECKS
from ...formula.random import random_bits
from ..graph import RuntimeScalar, Traced
from .elementwise import is_probability, like

_BITS = 24  # of a uniform number, as many as fp32 holds


def new_seed(device: torch.device) -> Tensor:
    """A tensor, so that `manual_seed`, checkpointing and CUDA graphs all work."""
    with internals.without_torch_functions():
        return torch.randint(2**62, (), dtype=torch.int64, device=device)


def random_integers(input: Tensor, seed: Tensor, nth: int, is_coarse: bool) -> Tensor:
    """Any int32, laid out like the input. Coarse ones cost half as much, and take their low bits from a neighbour."""
    if internals.is_wrapper_subclass(input):  # which cannot meet an ordinary tensor
        return (torch.rand_like(input, dtype=torch.float64) * 2**32).long().int()
    index = torch.arange(input.numel(), device=input.device).view(input.shape)
    bits = random_bits(16 if is_coarse else 32, seed + nth, index)
    return torch.zeros_like(input, dtype=torch.int32) + bits.int()


def add_random_integers(input: Traced, seed: Traced, nth: RuntimeScalar, is_coarse: bool) -> Traced:
    graph, (shape, _, _, device) = input.graph, input.meta
    key = graph.operand(seed, shape, numbers.operand, torch.int64).value + graph.input(nth.input_index, torch.int64)
    bits = key.apply("random16" if is_coarse else "random32", graph.index(math.prod(shape), device))
    return Traced(graph, like(input, torch.int32), bits.to(torch.int32))


def scaled_where(input: Tensor, kept: Tensor, scale: float) -> Tensor:
    return input * kept * scale


def checked(p: Tensor) -> Tensor:
    """The same probabilities, if all lie between 0 and 1."""
    if internals.hides_data(p):  # as a fake tensor does
        return p.clone()
    return CHECKS["checked_chance"].eager(p.clone(), (p >= 0) & (p <= 1))


def add_checked(p: Traced) -> Traced:
    return Traced(p.graph, like(p, None), p.value.apply("checked_chance", is_probability(p)))


Draw = Callable[[Tensor, bool], Tensor]  # `random_integers`, with the recording's seed


def _uniform(draw: Draw, like: Tensor, dtype: torch.dtype) -> Tensor:
    """In [0, 1). As in PyTorch, a half is rounded from fp32, and is 0 where that gives 1."""

    def digits() -> Tensor:
        return draw(like, False) & (2**_BITS - 1)

    if dtype == torch.float64:
        return digits().double() * 2.0**-_BITS + digits().double() * 4.0**-_BITS
    uniform = digits().float() * 2.0**-_BITS
    return uniform if dtype == torch.float32 else torch.where((half := uniform.to(dtype)) == 1, 0, half)


def check_dropout(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")


def dropout(draw: Draw, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    check_dropout(p)
    if not training or p == 0:
        return input
    if not input.is_floating_point():
        raise RuntimeError(f"result type Float can't be cast to the desired output type {input.dtype}")
    lowest_kept = min(round(p * 2**32), 2**32 - 1) - 2**31
    kept, scale = draw(input, True) >= lowest_kept, 1 / (1 - p) if p < 1 else 0.0
    result = handle_torch_function(scaled_where, (input, kept), input, kept, scale)
    return input.copy_(result) if inplace else result  # type: ignore[no-any-return]


def rand_like(draw: Draw, input: Tensor, *, dtype: Any = None) -> Tensor:
    if not (dtype := dtype or input.dtype).is_floating_point:
        raise NotImplementedError(f"rand_like is not implemented for {dtype}")
    return _uniform(draw, input, dtype)


def events(draw: Draw, input: Tensor, p: Any) -> Tensor:
    """Bools like the input, each true with the probability `p`, a number or a tensor."""
    if isinstance(p, Tensor):
        if not p.is_floating_point():
            raise NotImplementedError(f"bernoulli is not implemented for probabilities of {p.dtype}")
        p = handle_torch_function(checked, (p,), p)
    elif not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    return _uniform(draw, input, torch.float32) < p  # type: ignore[no-any-return]


def bernoulli(draw: Draw, input: Tensor, p: Any = None) -> Tensor:
    return events(draw, input, input if p is None else p).to(input.dtype).contiguous()


def rrelu(
    draw: Draw, input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    if lower > upper:
        raise RuntimeError("Lower bound should be less than or equal to the upper bound")
    if not input.is_floating_point():
        raise NotImplementedError(f"rrelu is not implemented for {input.dtype}")
    slope = lower + (upper - lower) * _uniform(draw, input, input.dtype) if training else (lower + upper) / 2
    result = torch.where(input > 0, input, input * slope)
    return input.copy_(result) if inplace else result.contiguous()
