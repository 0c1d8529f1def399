"""ptxsim's driver, for tensors on the simulated devices."""

from functools import partial
from typing import Any

import torch
import triton
from torch.utils._pytree import tree_map_only
from triton.backends.nvidia.driver import CudaDriver

from ptxsim import Fault, driver, launcher

from .binding import library, state
from .graphs import CUDAGraph


class Launcher(launcher.Launcher):
    def __call__(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        def checked(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cuda:
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            if tensor.device.index != library.simcuda_device():
                raise Fault(f"a kernel on cuda:{library.simcuda_device()} was given a tensor on {tensor.device}")
            return tensor.detach() if state.capturing else tensor

        if stream != library.simcuda_stream(library.simcuda_device()):
            raise Fault("a kernel was launched on another stream than the current one")
        launch = partial(super().__call__, x, y, z, stream, *rest[:5], *tree_map_only(torch.Tensor, checked, rest[5:]))
        if CUDAGraph.capturing:
            CUDAGraph.capturing.add(launch)
        else:
            launch()


class Driver(driver.Driver, CudaDriver):  # Inductor replaces a driver of any other class
    launcher_cls = Launcher
    get_current_device = staticmethod(library.simcuda_device)
    get_current_stream = staticmethod(library.simcuda_stream)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", library.simcuda_device())

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> None:
        return None

    def clear_cache(self, cache: None) -> None:
        pass
