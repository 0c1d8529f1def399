"""How an operation says that it cannot join a graph."""


class Unknown(Exception):
    """It cannot be part of a formula. `fuse` refuses it only if it depends on the function's arguments."""


class BadArguments(TypeError):
    """PyTorch's own error, as opposed to ours for a spelling that we lack."""
