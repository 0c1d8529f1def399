class Fault(Exception):
    """The launch would fault, or read or write memory that is not its own, on a GPU."""


class DeviceAssert(RuntimeError):
    """A `tl.device_assert` failed. A GPU reports it at a later wait, and is then of no use to the process."""


class Unsupported(Exception):
    """The kernel reached an instruction that the simulator does not model."""
