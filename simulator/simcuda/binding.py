"""Builds the library in device/ against the installed torch, and loads it."""

import ctypes
import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

_SOURCES = Path(__file__).with_name("device")


class State(ctypes.Structure):
    """The library's counts and switches, in the order of device/state.h."""

    _fields_ = (
        ("allocated", ctypes.c_int64 * 2),  # bytes on each device
        ("peak", ctypes.c_int64 * 2),
        ("operators", ctypes.c_int64),  # of PyTorch's
        ("flops", ctypes.c_int64),  # of their matrix products
        ("syncs", ctypes.c_int64),  # waits for the device
        ("dry", ctypes.c_int64),
        ("capturing", ctypes.c_int64),
        ("sync_debug", ctypes.c_int64),
    )


def _torch_folder() -> Path:
    if "torch" in sys.modules:
        raise RuntimeError("import simcuda before torch, which looks for its devices once")
    spec = importlib.util.find_spec("torch")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    if folder is None or any((folder / f"lib/libtorch_{gpu}.so").exists() for gpu in ("cuda", "hip")):
        raise RuntimeError("simcuda needs a CPU build of torch 2.13. ptxsim runs on any build")
    return folder


def _built(torch: Path) -> Path:
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    digest = hashlib.sha256(sources + f"{torch}{importlib.metadata.version('torch')}".encode()).hexdigest()[:16]
    built = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", f"simcuda/{digest}.so")
    built.parent.mkdir(parents=True, exist_ok=True)
    with open(built.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            partial = built.with_suffix(".partial")
            compiling = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch}/include", str(_SOURCES / "device.cpp")]
            linking = [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run(["g++", *compiling, *linking, "-o", partial], check=True)
            partial.rename(built)
    return built


library = ctypes.CDLL(str(_built(_torch_folder())))
state = State.in_dll(library, "simcuda_state")
