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

_SETTERS = ("__set__", "setattr", "requires_grad_", "detach_")  # of attributes, which stay set like any of Python's


def surely_written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """What a call is sure to write to. The version counters catch the rest, afterwards."""
    name = getattr(func, "__name__", "")
    by_operator = name.startswith("__i") and hasattr(Tensor, f"__{name[3:]}")
    by_name = (name.endswith("_") and not name.endswith("__")) or name in ("__setitem__", *_SETTERS)
    first = [*args, *kwargs.values()][:1] if by_operator or by_name or kwargs.get("inplace") else ()
    declared = [args[at] if at < len(args) else kwargs.get(key) for at, key in internals.written_arguments(func)]
    return [*{id(x): x for x in tensors_in((first, declared, kwargs.get("out")))}.values()]


class Journal:
    __slots__ = ("_allocated", "_nodes", "_undos", "_versions")

    def __init__(self) -> None:
        self._undos: dict[Any, Callable[[], Any]] = {}  # by what each restores, in the order of the first writes
        self._versions: list[tuple[Tensor, int]] = []
        self._nodes = 0  # that autograd had made before the first write, and has made for the copies since
        self._allocated: set[int] = set()  # the addresses of the function's own tensors, which have no past

    def call(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if internals.is_traced():  # the tracer would see the copies
            return func(*args, **kwargs)
        name, operands = getattr(func, "__name__", ""), tensors_in((args, kwargs))
        if name not in _SETTERS and (targets := surely_written(func, args, kwargs)):
            return self._write(targets, operands, lambda: func(*args, **kwargs))
        if name == "tolist":  # whose copy from a GPU would count as a recorded graph
            with torch.no_grad():
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        if name != "__get__" and (results := tensors_in(result)):
            with internals.without_torch_functions():
                if None not in (given := set(map(_address, operands))):
                    own = [x for x in map(internals.below_transforms, results) if _address(x) not in {*given, None, 0}]
                    # Borrowed memory, such as an array's, cannot be resized.
                    self._allocated |= {x.data_ptr() for x in map(Tensor.untyped_storage, own) if x.resizable()}
        return result

    def undo(self, error: BaseException) -> None:
        if not self._undos or isinstance(error, internals.RecomputationDone):
            return
        is_recorded = internals.autograd_nodes_made() != self._nodes
        with internals.without_torch_functions():
            for undo in reversed(self._undos.values()):
                try:
                    undo()
                except RuntimeError as failure:  # which must not hide the error, or stop the others
                    error.add_note(f"sw.fuse could not take back all of a write: {failure}")
            # A graph that was recorded since may hold values that are taken back. Its backward must see that they were.
            for x, version in reversed(self._versions):
                internals.set_version(x, internals.version(x) + 1 if is_recorded else version)

    def _write(self, targets: list[Tensor], operands: list[Tensor], write: Callable[[], Any]) -> Any:
        earlier = len(self._versions)
        self._note(targets, operands)
        try:
            return write()
        except Exception:
            with internals.without_torch_functions():  # a write that was refused must not spoil a graph
                self._versions[earlier:] = [
                    (x, old) for x, old in self._versions[earlier:] if internals.version(x) != old
                ]
            raise

    def _note(self, targets: list[Tensor], operands: list[Tensor]) -> None:
        before_copies = internals.autograd_nodes_made()
        if not self._undos:
            self._nodes = before_copies
        with internals.without_torch_functions():
            needs_grad = any(x.requires_grad for x in map(internals.below_transforms, operands))
            is_recorded = internals.is_in_forward_mode() or (needs_grad and torch.is_grad_enabled())
            for target in targets:
                x = internals.below_transforms(target)
                if (address := _address(internals.view_base(x))) is None or address in self._allocated:
                    continue
                with internals.unobserved():  # a selective checkpoint would expect the copies in its recomputation
                    self._note_tensor(x, is_recorded)
                    if x is target:  # a transform's wrapper would keep the new shape
                        self._keep(("layout", id(x)), _layout, x)
                if internals.is_differentiated_by_a_transform(target):
                    self._keep(("derivatives", id(target)), _derivatives, target)
        self._nodes += internals.autograd_nodes_made() - before_copies

    def _note_tensor(self, x: Tensor, is_recorded: bool) -> None:
        if not x.is_inference():
            self._versions.append((x, internals.version(x)))
            if (tangent := unpack_dual(x).tangent) is not None and _address(tangent) is not None:
                self._note_tensor(tangent, False)
            base = internals.view_base(x)
            if is_recorded and not (base.is_leaf and base.requires_grad):
                self._keep(("history", id(base)), _history, base)
        self._keep((*_place(x), x.dtype), _values, x)

    def _keep(self, key: Any, what: Callable[[Tensor], Callable[[], Any]], x: Tensor) -> None:
        if key not in self._undos:
            self._undos[key] = what(x)


def _address(x: Tensor) -> int | None:
    """Of its storage, if a kernel could write to it."""
    x = internals.below_transforms(x)
    if internals.hides_data(x) or unsupported((x,)) or internals.is_lazy_zeros(x):
        return None
    return x.untyped_storage().data_ptr()


def _place(x: Tensor) -> tuple[Any, ...]:
    return x.data_ptr(), x.shape, x.stride()


# Each of these gives a function that restores one side of a tensor.


def _values(x: Tensor) -> Callable[[], Any]:
    sizes = [size if stride else min(size, 1) for size, stride in zip(x.shape, x.stride(), strict=True)]
    alias = x.data.as_strided(sizes, x.stride())  # which has each element once, and a version counter of its own
    values = alias.clone()

    def restore() -> None:
        with internals.unobserved(), torch.inference_mode():  # in which any tensor may be written
            alias.copy_(values)

    return restore


def _layout(x: Tensor) -> Callable[[], Any]:
    alias = x.data

    def restore() -> None:
        if _place(x) != _place(alias):
            with internals.unobserved():
                x.data = alias

    return restore


def _history(base: Tensor) -> Callable[[], Any]:
    with torch.inference_mode(False):  # which enables gradients
        before, node, is_dual = base.clone(), base.grad_fn, unpack_dual(base).tangent is not None

    def restore() -> None:
        with internals.unobserved(), torch.inference_mode(False):
            if base.grad_fn is not node or is_dual != (unpack_dual(base).tangent is not None):
                # Detached, it passes nothing on to the writes. Autograd cannot detach one that retains its gradient.
                (base if base.retains_grad else base.detach_()).copy_(before)

    return restore


def _derivatives(x: Tensor) -> Callable[[], Any]:
    """Those that `torch.func` keeps, which only a write through its transforms can reach."""
    below, mode = internals.below_transforms(x), torch.is_grad_enabled()
    before, version = x.clone(), internals.version(below)

    def restore() -> None:
        if internals.version(below) != version:
            with torch.set_grad_enabled(mode):
                x.copy_(before)

    return restore
