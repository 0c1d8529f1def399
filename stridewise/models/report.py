"""The tally of what `accelerate` took and left, priced in bytes only when it is read."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..runtime.operands import unboxed
from .explanation import step_cost

_MAX_PRICED = 4096  # distinct signatures that a report keeps


class Report:
    """What `accelerate` did. Print it, or read `taken`, `left` and `bytes_saved`."""

    def __init__(self) -> None:
        self.taken: Counter[str] = Counter()  # by function
        self.left: Counter[tuple[str, str]] = Counter()  # by function and reason
        self._signatures: Counter[Any] = Counter()

    @property
    def bytes_saved(self) -> int:
        """Counted, not measured: eager's traffic less the kernels', with the backward of each call that has one."""
        with torch.inference_mode(False), torch.enable_grad(), internals.without_torch_functions():
            return sum(count * _bytes_saved(*signature) for signature, count in self._signatures.items())

    def __repr__(self) -> str:
        lines = [f"took {self.taken.total()} calls, saving {self.bytes_saved:,} bytes; left {self.left.total()}"]
        lines += [f"  took {count} x {name}" for name, count in self.taken.most_common()]
        lines += [f"  left {count} x {name}: {reason}" for (name, reason), count in self.left.most_common()]
        return "\n".join(lines)

    def _took(self, func: Any, ours: Any, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> None:
        self.taken[func.__name__] += 1
        signature = (func, ours, arguments, keywords)
        if len(self._signatures) < _MAX_PRICED or signature in self._signatures:
            self._signatures[signature] += 1


def described(values: Sequence[Any]) -> tuple[Any, ...]:
    """A call's arguments, as far as its traffic depends on them."""
    grad = torch.is_grad_enabled()
    return tuple(
        (x.shape, x.stride(), x.dtype, x.requires_grad and grad)
        if isinstance(x, Tensor)
        else 2.5
        if isinstance(x, float)
        else x
        for x in map(unboxed, values)
    )


def _bytes_saved(func: Any, replacement: Any, arguments: tuple[Any, ...], keywords: tuple[str, ...]) -> int:
    def step(function: Callable[..., Any], *values: Any) -> Any:
        values = tuple(x.clone() if isinstance(x, Tensor) else x for x in values)  # a leaf could not be written
        positional = len(values) - len(keywords)
        return function(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))

    values = [
        torch.empty_strided(x[0], x[1], dtype=x[2], device="meta", requires_grad=x[3]) if isinstance(x, tuple) else x
        for x in arguments
    ]
    try:
        return step_cost(step, (func, *values), {}).bytes - step_cost(step, (replacement, *values), {}).bytes
    except RuntimeError:  # PyTorch has no derivative to compare with
        return 0
