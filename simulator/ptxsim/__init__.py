"""Run compiled Triton kernels on CPU tensors, by executing their PTX. See simulator/README.md."""

from .driver import install
from .errors import DeviceAssert, Fault, Unsupported
from .launcher import launch_count, record, skip_kernels
from .memory import Launch

__all__ = ["DeviceAssert", "Fault", "Launch", "Unsupported", "install", "launch_count", "record", "skip_kernels"]


def pytest_configure() -> None:
    """`pytest -p ptxsim` installs the simulator before any test module is imported."""
    install()


def pytest_report_header() -> str:
    return "ptxsim: Triton launches run as compiled PTX on the CPU"
