"""The tensors that a recorded function is given, and gets from each operation. They hold no values."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled

from .. import torch_internals as internals
from ..runtime.checks import dim_from_end
from ..runtime.operands import tensors_in
from ..tensors.graph import Meta
from ..tensors.torch_ops.spellings import spelling_of
from ..torch_internals import is_any_autocast_enabled, is_forward_grad_enabled
from .refusal import refuse
from .tree import nodes


class StandIn(Tensor):
    """Making one is slow, so a recording keeps them from call to call, and asks its own path what they stand for."""

    recording: Any
    slot: int

    @staticmethod
    def make(recording: Any, slot: int) -> "StandIn":
        with internals.unobserved(), torch.inference_mode(False):
            # C++ sees no dimensions, so that PyTorch's argument parser takes it for a scalar too.
            stand_in: StandIn = internals.tensor_without_storage(StandIn, ())
        vars(stand_in).update(recording=recording, slot=slot)
        return stand_in

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only where the recording's mode is not active."""
        first = next(x for x in tensors_in((args, kwargs)) if type(x) is StandIn)
        return first.recording.__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for x in tensors_in((args, kwargs)):
            if type(x) is StandIn:
                x.recording.check_running()
        refuse(f"`{func}`, called from C++ or inside a `torch.func` transform")

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):  # it is being swapped with a real tensor
            super().__setattr__(name, value)
        else:  # which a later call would otherwise see
            self.recording.__torch_function__(setattr, (), (self, name, value))

    def __repr__(self) -> str:  # type: ignore[override]
        if self.recording is ENDED:
            return "<stand-in of a fused call that has ended>"
        return f"<stand-in for a {self.dtype} tensor of shape {tuple(self.shape)}>"


class _Ended:
    """The recording of a stand-in that something kept."""

    node = None

    def meta(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            "this tensor is a stand-in that was kept from inside a fused function, and that call has ended. It never "
            "had values: return it from the function instead"
        )

    __torch_function__ = check_running = meta


ENDED = _Ended()


def _along(sizes: tuple[int, ...], dim: int | None) -> Any:
    return sizes if dim is None else sizes[dim_from_end(dim, len(sizes))]


def _length(meta: Meta) -> int:
    if not meta.shape:
        raise TypeError("len() of a 0-d tensor")
    return meta.shape[0]


def _is_contiguous(meta: Meta, memory_format: torch.memory_format = torch.contiguous_format) -> bool:
    with internals.unobserved():
        return torch.empty_strided(*meta[:2], device="meta").is_contiguous(memory_format=memory_format)


_PROPERTIES: dict[str, Callable[[Meta], Any]] = {
    "shape": lambda meta: torch.Size(meta.shape),
    "ndim": lambda meta: len(meta.shape),
    "dtype": lambda meta: meta.dtype,
    "itemsize": lambda meta: meta.dtype.itemsize,
    "device": lambda meta: meta.device,
    "is_cuda": lambda meta: meta.device.type == "cuda",
    "is_cpu": lambda meta: meta.device.type == "cpu",
    "is_meta": lambda meta: meta.device.type == "meta",
    "layout": lambda meta: torch.strided,
    "is_sparse": lambda meta: False,
    "is_nested": lambda meta: False,
}
_METHODS: dict[str, Any] = {
    "size": lambda meta, dim=None: _along(torch.Size(meta.shape), dim),
    "stride": lambda meta, dim=None: _along(meta.strides, dim),
    **dict.fromkeys(("dim", "ndimension"), _PROPERTIES["ndim"]),
    **dict.fromkeys(("numel", "nelement"), lambda meta: math.prod(meta.shape)),
    "__len__": _length,
    "element_size": _PROPERTIES["itemsize"],
    "is_contiguous": _is_contiguous,
    "is_floating_point": lambda meta: meta.dtype.is_floating_point,
    "is_complex": lambda meta: False,
}
# What a function may ask of any tensor, since the answer does not need its values.
METADATA = _PROPERTIES | _METHODS


def _reader(read: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: read(self.recording.meta(self.slot), *args, **kwargs)


def _operator(func: Callable[..., Any]) -> Callable[..., Any]:
    """A known step of arithmetic, without PyTorch's argument parser or the general case of `Recording`."""
    passes_floats = not spelling_of(func).constants  # type: ignore[union-attr]

    def method(self: StandIn, other: Any) -> Any:
        recording, kind = self.recording, type(other)
        patterns: tuple[Any, Any]
        if kind is StandIn and other.recording is recording:
            patterns = self.slot, other.slot
        elif kind is float and passes_floats:
            patterns = self.slot, float
        elif kind is int or kind is float:
            return recording.__torch_function__(func, (), (self, other))
        else:
            return func(self, other)
        # The key of a `TorchCall` without autocast.
        node = _known_node((recording.node, func, is_grad_enabled(), is_forward_grad_enabled(), (), patterns, ()))
        if (
            node is None
            or node.rules
            or is_any_autocast_enabled()
            or not 0 < node.slot_count <= len(recording.stand_ins)
        ):
            return recording.__torch_function__(func, (), (self, other))
        if kind is float:
            recording.inputs.append(other)
        recording.node = node
        return recording.stand_ins[node.result]

    internals.never_compile_alone(method)
    return method


_known_node = nodes.find
for _name, _read in METADATA.items():
    setattr(StandIn, _name, property(_reader(_read)) if _name in _PROPERTIES else _reader(_read))
for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _spelling in (f"__{_name}__", f"__r{_name}__"):
        setattr(StandIn, _spelling, _operator(getattr(Tensor, _spelling)))
