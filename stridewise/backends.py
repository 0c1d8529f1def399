"""Which backend the caller asked for, and which one that gives on a device."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from . import torch_internals as internals

_NAMES = ("auto", "triton", "eager")


def _checked(name: str, source: str) -> str:
    if name not in _NAMES:
        raise ValueError(f"{source} must be 'auto', 'triton' or 'eager', not {name!r}")
    return name


_default = _checked(os.environ.get("STRIDEWISE_BACKEND") or "auto", "STRIDEWISE_BACKEND")
_requested = ContextVar("stridewise_backend", default=_default)
requested_backend = _requested.get


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose the backend for this thread, as a context manager or a decorator.

    `"auto"` runs kernels on GPU tensors and torch operations elsewhere, `"triton"` runs kernels or
    raises, and `"eager"` runs torch operations. The default is `STRIDEWISE_BACKEND`, or `"auto"`.

    >>> with sw.backend("eager"):
    ...     sw.add(torch.ones(2), 1)
    tensor([2., 2.])
    """
    _checked(name, "the backend")
    if torch.compiler.is_dynamo_compiling():
        yield
        return
    token = _requested.set(name)
    try:
        yield
    finally:
        _requested.reset(token)


def may_be_recomputed() -> bool:
    """Whether this may be the first or the second run of a checkpoint, of either kind."""
    in_a_function = not internals.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
    return in_a_function or internals.saved_tensor_hooks_active() or internals.is_in_a_backward()


def resolve(requested: str, device: torch.device) -> tuple[str, str]:
    """The backend that runs a call on this device, "triton" or "eager", and the reason."""
    if requested == "eager":
        return "eager", "it was requested"
    if requested == "auto" and device.type != "cuda":
        return "eager", f"the tensors are on {device}, not on a GPU"
    if not sys.modules.get("triton") and importlib.util.find_spec("triton") is None:
        if requested == "triton":
            raise RuntimeError("the triton backend was requested, but Triton is not installed")
        return "eager", "Triton is not installed"
    return "triton", "it was requested" if requested == "triton" else f"the tensors are on {device}"
