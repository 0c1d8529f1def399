"""Which regions are ours on this call."""

import torch

from .. import torch_internals as internals
from ..backends import requested_backend, resolve
from ..runtime.observer import observer


def reason_to_leave(device: torch.device, is_trivial: bool = False) -> str | None:
    """Why PyTorch runs a region on this device, if it does. `explain` assumes that every device is a GPU."""
    is_explaining = observer.get() is not None
    requested = requested_backend() if is_explaining or not _may_run_twice() else "triton"
    if requested == "eager":
        return "the backend is eager"
    if requested == "auto" and is_trivial:
        return "it is a lone operation on a small tensor"
    if is_explaining:
        return None
    if (requested == "auto" and device.type != "cuda") or resolve("auto", torch.device("cuda"))[0] == "eager":
        return "not on a GPU, or without Triton"
    from ..kernels.compiler import device_type  # imports Triton

    return None if device.type == device_type() else "no kernel runs on its device"


def _may_run_twice() -> bool:
    """Checkpointing recomputes outside the caller's `sw.backend` block, and needs the same saved tensors."""
    in_a_function = not internals.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
    return in_a_function or internals.saved_tensor_hooks_active() or internals.is_in_a_backward()
