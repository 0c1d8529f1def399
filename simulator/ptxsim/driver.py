"""A Triton driver that compiles for an NVIDIA GPU and runs the PTX on CPU tensors."""

import os
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from .launcher import Launcher

# Bytes of shared memory for a block, and multiprocessors: a T4, A100, RTX 3090, RTX 4090 and H100.
GPUS = {75: (65536, 40), 80: (166912, 108), 86: (101376, 82), 89: (101376, 128), 90: (232448, 132)}
ARCH = int(os.environ.get("PTXSIM_ARCH", "90"))


def install(arch: int | None = None) -> None:
    """Send every Triton launch of this process to the simulator."""
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise RuntimeError("ptxsim runs compiled kernels: unset TRITON_INTERPRET")
    triton.runtime.driver.set_active(Driver(arch or ARCH))


class Driver:
    launcher_cls = Launcher

    def __init__(self, arch: int) -> None:
        self.target = GPUTarget("cuda", arch, 32)
        shared, count = GPUS[arch]
        properties = {"max_shared_mem": shared, "multiprocessor_count": count, "max_num_regs": 65536, "warpSize": 32}
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (1, 1, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: properties,
        )

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")
