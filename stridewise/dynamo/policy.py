"""Whether a region runs as kernels or in PyTorch. That is decided once for each run of a graph."""

from contextvars import ContextVar
from typing import NamedTuple

import torch

from .. import torch_internals as internals
from ..backends import may_be_recomputed, requested_backend, resolve


class Policy(NamedTuple):
    requested: str  # the backend, which decides whether there are regions
    weighs_costs: bool  # and leaves a region that would cost more than PyTorch's operations
    assumes_a_gpu: bool  # as a run on fake tensors does
    settings: tuple[str, torch.dtype]  # the real backend and the default dtype, on which a region's binding depends

    @staticmethod
    def now() -> "Policy":
        requested, is_fake = requested_backend(), internals.is_intercepted() and internals.is_traced()
        # Checkpointing recomputes outside the caller's `sw.backend` block, and needs the same saved tensors.
        may_run_twice = may_be_recomputed()
        weighs_costs, settings = may_run_twice or requested == "auto", (requested, torch.get_default_dtype())
        return Policy("triton" if may_run_twice else requested, weighs_costs, is_fake, settings)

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
