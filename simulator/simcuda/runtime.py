"""Makes `torch.cuda` and Triton use the simulated devices."""

import copy
import os
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch._functorch.config
import triton

from ptxsim import driver

from .binding import library, state
from .graphs import CUDAGraph
from .streams import Event, Stream
from .triton_driver import Driver

_SHARED, _MULTIPROCESSORS = driver.GPUS[driver.ARCH]
GPU = SimpleNamespace(
    name="Simulated GPU (its times mean nothing)",
    major=driver.ARCH // 10,
    minor=driver.ARCH % 10,
    total_memory=80 << 30,
    multi_processor_count=_MULTIPROCESSORS,
    memory_clock_rate=2619000,
    memory_bus_width=5120,
    clock_rate=1980000,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=_SHARED,
    shared_memory_per_multiprocessor=_SHARED + 1024,
    gcnArchName="",
    uuid="simulated",
    is_integrated=False,
)


def _exchange_device(device: int) -> int:
    old = library.simcuda_device()
    if device >= len(state.peak):
        raise RuntimeError("CUDA error: invalid device ordinal")
    if device >= 0:
        library.simcuda_set_device(device)
    return old if device >= 0 else -1


def _set_stream(stream_id: int, device_index: int, device_type: int) -> None:
    library.simcuda_set_device(device_index)
    library.simcuda_set_stream(device_index, stream_id)


def _memory_stats(device: int) -> dict[str, Any]:
    sizes = {"all": {"current": state.allocated[device], "peak": state.peak[device]}}
    return {"allocated_bytes": sizes, "reserved_bytes": sizes}


def _free_and_total_bytes(device: int) -> tuple[int, int]:
    return GPU.total_memory - state.allocated[device], GPU.total_memory


def _empty_strided(sizes: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cuda")


def _new_storage(kind: type, *args: Any, **options: Any) -> Any:
    if torch.device(options.get("device") or "cpu").type == "cuda":
        return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=options["device"]).untyped_storage()
    return torch._C.StorageBase.__new__(kind, *args, **options)


def _convolution_format(image: torch.Tensor, weight: torch.Tensor, _backend: Any) -> torch.memory_format:
    """As cuDNN and the CPU choose it. Fake tensors would otherwise expect a GPU without cuDNN."""
    formats = map(torch._prims_common.suggest_memory_format, (image, weight))
    return next((own for own in formats if own != torch.contiguous_format), torch.contiguous_format)


def _nothing(*_: Any, **__: Any) -> None:
    pass


def install() -> None:
    _add_bindings()
    _replace_cuda_classes()
    torch.version.cuda = "13.0"
    torch._functorch.config.graphsafe_rng_functionalization = False  # which needs CUDA's own generator
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER="0")
    triton.runtime.driver.set_active(Driver(driver.ARCH))


def _add_bindings() -> None:
    """The functions of `torch._C` that only a CUDA build has, or that it has in another form."""
    kind = 1  # c10::DeviceType::CUDA
    # Dynamo hashes these, and a ctypes function has no hash: hence the lambdas.
    bindings = {
        "getDeviceCount": lambda: len(state.peak),
        "getDevice": lambda: library.simcuda_device(),
        "setDevice": _exchange_device,
        "getCurrentRawStream": lambda device: library.simcuda_stream(device),
        "getCurrentStream": lambda device: (library.simcuda_stream(device), device, kind),
        "getDefaultStream": lambda device: (0, device, kind),
        "setStream": _set_stream,
        "synchronize": lambda: torch.accelerator.synchronize(),
        "memoryStats": _memory_stats,
        "resetPeakMemoryStats": lambda device: state.peak.__setitem__(device, state.allocated[device]),
        "set_sync_debug_mode": partial(setattr, state, "sync_debug"),
        "get_sync_debug_mode": lambda: state.sync_debug,
        "isInBadFork": lambda: False,
        "getArchFlags": lambda: f"sm_{driver.ARCH}",
        **dict.fromkeys(
            ("init", "emptyCache", "sleep", "resetAccumulatedMemoryStats", "clearCublasWorkspaces"), _nothing
        ),
    }
    for name, function in bindings.items():
        setattr(torch._C, f"_cuda_{name}", function)
    torch._C._host_emptyCache = _nothing
    torch._C._conv_determine_backend_memory_format = _convolution_format
    torch._C._dynamo.guards._empty_strided_cuda = _empty_strided
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)


def _replace_cuda_classes() -> None:
    cuda = torch.cuda
    cuda._cudart = SimpleNamespace(cudaMemGetInfo=_free_and_total_bytes)
    cuda._exchange_device, cuda._maybe_exchange_device = _exchange_device, lambda device: _exchange_device(device)
    cuda._get_device_properties = lambda _: copy.copy(GPU)
    cuda._raw_device_count_nvml = lambda: -1
    cuda.default_generators = tuple(torch.ops.simcuda.default_generator(i) for i in range(len(state.peak)))
    cuda.Stream, cuda.Event, cuda.CUDAGraph = Stream, Event, CUDAGraph
    cuda.graphs.CUDAGraph = CUDAGraph
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(state.capturing)
    cuda.graphs._graph_pool_handle = lambda: (0, 1)
    cuda._queued_calls.clear()
