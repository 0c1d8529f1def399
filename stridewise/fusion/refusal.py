"""The error for what `fuse` does not know, with the user's line."""

import inspect
import linecache
import sys
from types import FrameType
from typing import NoReturn

from torch import is_inference_mode_enabled
from torch.autograd import Function

_LIBRARIES = ("torch", "stridewise")
_ADVICE = (
    "Move this step out of the fused function: pass its result in as an argument, or fuse the parts before and after "
    "it separately. docs/fusion.md lists the operations that fuse."
)


def refuse(what: str, frame: FrameType | None = None) -> NoReturn:
    path, line = users_line(frame)
    source = linecache.getline(path, line).strip()
    # Not a TypeError, which Python's operators would replace with their own message.
    raise NotImplementedError(
        f'sw.fuse cannot fuse {what}\n  File "{path}", line {line}\n    {source}\n{_ADVICE}'
    ) from None


def refuse_without_grad() -> NoReturn:
    """For a block that turned autograd off. A custom backward would silently be lost."""
    if running := custom_function():
        refuse(f"the custom `autograd.Function` `{running[0].__name__}`", running[1].f_back)
    refuse(
        "an `inference_mode` block: use `no_grad`" if is_inference_mode_enabled() else "a custom `autograd.Function`"
    )


def custom_function() -> tuple[type, FrameType] | None:
    """The one whose `forward` the fused function is inside, if any, and that frame. `apply` may have no frame."""
    forwards, kinds = {}, [Function]
    for kind in kinds:
        kinds += kind.__subclasses__()
        forwards[getattr(inspect.unwrap(vars(kind).get("forward", object)), "__code__", None)] = kind
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != f"{__package__}.running":
        if frame.f_code in forwards:
            return forwards[frame.f_code], frame
        frame = frame.f_back
    return None


def users_line(frame: FrameType | None = None) -> tuple[str, int]:
    """The innermost file and line that are not PyTorch's or ours."""
    frame = frame or sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
