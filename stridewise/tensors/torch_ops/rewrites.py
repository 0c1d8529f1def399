"""Torch calls that a recording replaces by other torch calls, which it then records."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import random
from .lists import FOREACH, on_each
from .random import Draw
from .views import is_basic


def _assign(draw: Draw, target: Tensor, index: Any, value: Any) -> Any:
    if isinstance(index, Tensor) and index.dtype == torch.bool and index.shape == target.shape[: index.dim()]:
        if isinstance(value, Tensor) and value.dim():
            return NotImplemented
        target.masked_fill_(index[(..., *[None] * (target.dim() - index.dim()))], value)
    elif not all(map(is_basic, index if type(index) is tuple else (index,))):
        return NotImplemented
    elif not isinstance(value, Tensor):
        target[index].fill_(value)
    else:
        part = target[index]
        while value.dim() > part.dim() and len(value) == 1:
            value = value[0]
        part.copy_(value)
    return None


def _on_each(func: Any, draw: Draw, *args: Any, **kwargs: Any) -> Any:
    if (calls := on_each(func, args, kwargs, torch.is_grad_enabled(), lambda x: x)) is None:
        return NotImplemented
    results = tuple([function(*args, **kwargs) for function, args, kwargs in calls])
    return args[0] if func.__name__.endswith("_") else results


def _at_rest(draw: Draw, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """The other kinds of dropout, where they do nothing."""
    random.check_dropout(p)
    return NotImplemented if training and p else input


def _without_defaults(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of a factory's keywords. With others, such as a generator, PyTorch must draw."""

    def call(*args: Any, **kwargs: Any) -> Any:
        kwargs = {name: x for name, x in kwargs.items() if x is not None and x is not False}
        if kwargs.get("device") == args[1].device:
            del kwargs["device"]
        return function(*args, **kwargs) if kwargs.keys() <= {"dtype", "p"} else NotImplemented

    return call


# Each takes a way to draw random numbers, and then the call's own arguments. It may return `NotImplemented`.
DRAWS: dict[Any, Callable[..., Any]] = {
    functional.dropout: random.dropout,
    torch.dropout: lambda draw, input, p, train: random.dropout(draw, input, p, train),
    torch.dropout_: lambda draw, input, p, train: random.dropout(draw, input, p, train, True),
    **dict.fromkeys((functional.dropout1d, functional.dropout2d, functional.dropout3d), _at_rest),
    **dict.fromkeys((functional.alpha_dropout, functional.feature_alpha_dropout), _at_rest),
    **dict.fromkeys((functional.rrelu, torch.rrelu), random.rrelu),
    torch.rand_like: _without_defaults(random.rand_like),
    **dict.fromkeys((torch.bernoulli, Tensor.bernoulli), _without_defaults(random.bernoulli)),
    Tensor.bernoulli_: _without_defaults(lambda draw, input, p=0.5: input.copy_(random.events(draw, input, p))),
}
REWRITES = DRAWS | {Tensor.__setitem__: _assign} | {func: partial(_on_each, func) for func in FOREACH}


def _to_like(input: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    other = args[0] if args else kwargs.pop("other", kwargs.pop("tensor", None))
    if isinstance(other, Tensor):
        args = (other.device, other.dtype, *args[1:])
    return Tensor.to, (input, *args), kwargs


def _shaped_like(func: Any) -> Callable[..., tuple[Any, ...]]:
    return lambda input, other: (func, (input, other.shape), {})


def _made_like(func: Any) -> Callable[..., tuple[Any, ...]]:
    return lambda like, *args, **kwargs: (func, (torch.empty(0, dtype=like.dtype, device=like.device), *args), kwargs)


# Each gives the same call as a function, arguments and keywords, without the tensor whose values do not matter.
READS_ONLY_METADATA: dict[Any, Callable[..., tuple[Any, ...]]] = {
    **dict.fromkeys((Tensor.to, Tensor.type_as), _to_like),
    **{getattr(Tensor, f"{name}_as"): _shaped_like(getattr(Tensor, name)) for name in ("view", "reshape", "expand")},
    **{
        func: _made_like(func)
        for func in (Tensor.new_tensor, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.new_empty)
    },
}
