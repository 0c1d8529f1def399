"""The writes that PyTorch makes for a fused function, noted so that an error can take them back.

A kernel's writes come last, and need none of this. PyTorch's come earlier if Python needs their values.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .. import torch_internals as internals
from .operands import tensors_in, unsupported

_SETTERS = ("__set__", "setattr", "requires_grad_")  # of attributes, which stay set like any of Python's


def surely_written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What a call is sure to write to. The version counters catch the rest, afterwards."""
    name = getattr(func, "__name__", "")
    by_operator = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    by_name = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", *_SETTERS)
    first = [*args, *kwargs.values()][:1] if by_operator or by_name or kwargs.get("inplace") else ()
    return tensors_in((first, kwargs.get("out")))


class Journal:
    __slots__ = ("_allocated", "_nodes", "_undos", "_versions")

    def __init__(self) -> None:
        self._undos: dict[Any, Callable[[], Any]] = {}  # by what each restores, in the order of the first writes
        self._versions: list[tuple[Tensor, int]] = []
        self._nodes = 0  # that autograd had made before the first write
        self._allocated: set[int] = set()  # the addresses of the function's own tensors, which have no past

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if internals.is_traced():  # the tracer would see the copies
            return func(*args, **kwargs)
        name, operands = getattr(func, "__name__", ""), tensors_in((args, kwargs))
        if name not in _SETTERS and (targets := surely_written(func, args, kwargs)):
            with internals.without_torch_functions(), internals.without_transforms():
                self._note(name, targets, operands)
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if name != "__get__" and (results := tensors_in(result)):
            with internals.without_torch_functions():
                if None not in (given := set(map(_address, operands))):
                    own = [x for x in map(internals.below_transforms, results) if _address(x) not in {*given, None}]
                    # Borrowed memory, such as an array's, cannot be resized.
                    self._allocated |= {x.data_ptr() for x in map(Tensor.untyped_storage, own) if x.resizable()}
        return result

    def undo(self, error: Exception) -> None:
        if not self._undos or isinstance(error, internals.RecomputationDone):
            return
        # A graph that was recorded since may hold values that are taken back. Its backward must see that they were.
        versions = self._versions if internals.autograd_nodes_made() == self._nodes else []
        with internals.without_torch_functions(), internals.without_transforms():
            for undo in reversed(self._undos.values()):
                undo()
            for x, version in reversed(versions):
                internals.set_version(x, version)

    def _note(self, name: str, targets: list[Tensor], operands: list[Tensor]) -> None:
        if not self._undos:
            self._nodes = internals.autograd_nodes_made()
        needs_grad = any(x.requires_grad for x in map(internals.below_transforms, operands))
        is_recorded = internals.is_transformed() or (needs_grad and torch.is_grad_enabled())
        for x in map(internals.below_transforms, targets):
            if (address := _address(x)) is None or address in self._allocated:
                continue
            if not x.is_inference():
                self._versions.append((x, internals.version(x)))
                if (tangent := unpack_dual(x).tangent) is not None:
                    self._note(name, [tangent], [])
            base = internals.view_base(x)
            if is_recorded and not (x.is_inference() or (base.is_leaf and base.requires_grad)):
                self._keep(("history", id(base)), _history, base)
            if internals.changes_metadata(name):
                self._keep(("layout", id(x)), _layout, x)
            else:
                self._keep((x.data_ptr(), x.shape, x.stride(), x.dtype), _values, x)

    def _keep(self, key: Any, what: Callable[[Tensor], Callable[[], Any]], x: Tensor) -> None:
        if key not in self._undos:
            self._undos[key] = what(x)


def _address(x: Tensor) -> int | None:
    """Of its storage, if a kernel could write to it."""
    x = internals.below_transforms(x)
    return None if internals.hides_data(x) or unsupported((x,)) else x.untyped_storage().data_ptr()


# Each of these gives a function that restores one side of a tensor.


def _values(x: Tensor) -> Callable[[], Any]:
    sizes = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    alias = x.detach().as_strided(sizes, x.stride())  # which has each element once
    values = alias.clone()
    return torch.inference_mode()(lambda: alias.copy_(values))  # in which any tensor may be written


def _layout(x: Tensor) -> Callable[[], Any]:
    alias = x.detach()
    return lambda: setattr(x, "data", alias)


def _history(base: Tensor) -> Callable[[], Any]:
    with torch.inference_mode(False):  # which enables gradients
        before = base.clone()

    @torch.inference_mode(False)
    def restore() -> None:
        # Detached first, it passes nothing on to the writes. Autograd cannot detach a tensor that retains its gradient.
        (base if base.retains_grad else base.detach_()).copy_(before)

    return restore
