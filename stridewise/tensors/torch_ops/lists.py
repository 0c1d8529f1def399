"""A `_foreach_` call is its operation on each tensor of a list."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .spellings import spelling_of

_PREFIX = "_foreach_"
# PyTorch runs these as clamps, which take numbers and have in-place forms. Only their gradients differ, at ties.
_AS_CLAMPS = {"maximum": "clamp_min", "minimum": "clamp_max"}
_KEYWORDS = {"alpha": "alpha", "value": "value", "scalars": "value", "ord": "ord", "dtype": "dtype"}


class OnOneTensor(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def _counterpart(name: str) -> Any:
    base = name.removesuffix("_")
    name = _AS_CLAMPS.get(base, base) + name[len(base) :]
    return {"norm": torch.linalg.vector_norm, "pow": torch.pow}.get(name) or getattr(Tensor, name, None)


_NAMES = {getattr(torch, name): name.removeprefix(_PREFIX) for name in dir(torch) if name.startswith(_PREFIX)}
FOREACH = {func: name for func, name in _NAMES.items() if _counterpart(name) and spelling_of(_counterpart(name))}


def is_foreach(func: Any) -> bool:
    return func in _NAMES


def on_each(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], needs_gradient: bool, example: Callable[[Any], Any]
) -> list[OnOneTensor] | None:
    """The calls that mean the same, or None. `example` gives the tensor or number that an argument stands for."""
    name, function = FOREACH[func], _counterpart(FOREACH[func])
    if not kwargs.keys() <= _KEYWORDS.keys():
        return None
    kwargs = {_KEYWORDS[key]: x for key, x in kwargs.items()}
    if name.startswith("addc") and len(args) == 4:
        *args, kwargs["value"] = args
    given = [*args, *kwargs.values()]
    lengths = {len(x) for x in given if isinstance(x, (tuple, list))}
    has_a_table = any(isinstance(example(x), Tensor) and example(x).dim() for x in given if not _is_list(x))
    if len(lengths) != 1 or 0 in lengths or has_a_table or isinstance(example(kwargs.get("value")), Tensor):
        return None
    if needs_gradient and name.removesuffix("_") in _AS_CLAMPS:
        if name.endswith("_") or not (_is_list(args[1]) and isinstance(example(args[1][0]), Tensor)):
            return None
        function = getattr(torch, name)
    return [
        OnOneTensor(function, tuple(_nth(x, nth) for x in args), {key: _nth(x, nth) for key, x in kwargs.items()})
        for nth in range(lengths.pop())
    ]


def _is_list(x: Any) -> bool:
    return isinstance(x, (tuple, list))


def _nth(x: Any, nth: int) -> Any:
    return x[nth] if _is_list(x) else x
