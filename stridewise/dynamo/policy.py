"""Whether a region runs as kernels or in PyTorch. That is decided once for each run of a graph."""

from contextvars import ContextVar
from typing import NamedTuple

import torch

from .. import torch_internals as internals
from ..backends import requested_backend, resolve
from ..runtime.dry_run import current_dry_run


class Policy(NamedTuple):
    requested: str  # the backend, which decides whether there are regions
    assumes_a_gpu: bool  # as `explain` does
    settings: tuple[str, torch.dtype]  # the real backend and the default dtype, on which a region's binding depends

    @staticmethod
    def now() -> "Policy":
        settings = requested_backend(), torch.get_default_dtype()
        if current_dry_run():
            return Policy(requested_backend(), True, settings)
        # Checkpointing recomputes outside the caller's `sw.backend` block, and needs the same saved tensors.
        in_a_function = not internals.is_forward_grad_enabled() and not torch.is_inference_mode_enabled()
        may_run_twice = in_a_function or internals.saved_tensor_hooks_active() or internals.is_in_a_backward()
        return Policy("triton" if may_run_twice else requested_backend(), False, settings)

    def reason_to_leave(self, device: torch.device, is_trivial: bool = False) -> str | None:
        """Why PyTorch runs a region on this device, if it does."""
        if self.requested == "eager":
            return "the backend is eager"
        if self.requested == "auto" and is_trivial:
            return "it is a lone operation on a small tensor"
        if self.assumes_a_gpu:
            return None
        if (self.requested == "auto" and device.type != "cuda") or resolve("auto", torch.device("cuda"))[0] == "eager":
            return "not on a GPU, or without Triton"
        from ..kernels.compiler import device_type  # imports Triton

        return None if device.type == device_type() else "no kernel runs on its device"


# That of the graph that is running. A checkpoint inside it keeps this for its recomputation.
running_policy: ContextVar[Policy | None] = ContextVar("stridewise_policy", default=None)


def current_policy() -> Policy:
    """The backward of a user's `Function` runs after its graph, and decides for itself."""
    return running_policy.get() or Policy.now()
