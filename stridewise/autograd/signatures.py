"""What a binding assumes of its operands, and how a call finds the binding that fits them."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor
from torch.nn import Parameter

from .. import torch_internals as internals
from ..cache import Section
from ..formula.dtypes import SUPPORTED
from ..kernels.runner import picker

V = TypeVar("V")

_SUPPORTED = frozenset(SUPPORTED)


def signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """None if one of them needs a closer look."""
    parts: tuple[Any, ...] = ()
    try:
        for x in operands:
            kind = type(x)
            if kind is Tensor or kind is Parameter:
                address, dtype = x.data_ptr(), x.dtype
                if x.is_neg() or dtype not in _SUPPORTED or (not address and x.numel()):
                    return None
                grad = x.requires_grad or -x.is_inference()  # 1, or -1 for an inference tensor, or else 0
                parts += (x.shape, x.stride(), dtype, x.device, address & 15, grad)
            elif kind is float or x is None or kind is bool or (kind is int and -(2**63) <= x < 2**63):
                parts += (kind,)
            else:
                return None
    except RuntimeError:  # sparse, nested and wrapped tensors have no address or no strides
        return None
    return parts


def bindable_signature(operands: Sequence[Any]) -> tuple[Any, ...] | None:
    """Also None under a transform or a tracer. A mode that only watches is no obstacle."""
    if not internals.is_intercepted():
        return signature(operands)
    with internals.without_torch_functions():
        return None if internals.is_transformed() or internals.is_traced() else signature(operands)


class Bindings(Generic[V]):
    """By a key and a signature. A key that keeps meeting one signature skips building it, and checks in C++."""

    def __init__(self) -> None:
        self._all: Section[list[Any]] = Section(1)  # each with its quick check, once it has been found again
        self._latest: Section[list[Any]] = Section(0)

    def find(self, key: Hashable, operands: tuple[Any, ...]) -> V | None:
        """Only while no mode or transform is active."""
        if entry := self._latest.find(key):
            value, (kinds, pick_tensors, are_alike) = entry
            if tuple(map(type, operands)) == kinds and are_alike(*(tensors := pick_tensors(operands))):
                for x in tensors:
                    if (address := x.data_ptr()) & 15 or not address:
                        break
                else:
                    return value  # type: ignore[no-any-return]
        if (entry := self._all.find((key, signature(operands)))) is None:
            return None
        if entry[1] is None:
            entry[1] = _quick_check(operands)
        if entry[1]:
            self._latest[key] = entry
        return entry[0]  # type: ignore[no-any-return]

    def find_or_bind(self, key: Hashable, signatures: tuple[Any, ...], bind: Callable[[], V]) -> V:
        entry = self._all.find((key, signatures)) or self._all.put((key, signatures), [bind(), None])
        return entry[0]  # type: ignore[no-any-return]


def _quick_check(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Empty where it would not say all that the signature does."""
    kinds, pick = tuple(map(type, operands)), picker([nth for nth, x in enumerate(operands) if isinstance(x, Tensor)])
    if int in kinds or any(x.data_ptr() & 15 for x in pick(operands)):
        return ()
    return kinds, pick, internals.tensor_checker(pick(operands))
