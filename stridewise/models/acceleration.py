"""Send a model's torch calls through our kernels, by a function mode."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .. import autograd, kernels, lowering, planning, sizes
from .. import torch_internals as internals
from ..backends import requested_backend, resolve
from ..formula.shapes import broadcast_shape, is_dense
from ..fusion.builtin import Builtin, run
from ..ops import activations, binary, gates, softmax
from ..planning import tuning
from ..runtime.checks import ARGUMENT_ERRORS
from ..runtime.operands import left_to_torch
from .report import Report, described


def _replacements() -> dict[Any, Callable[..., Tensor]]:
    ours: dict[str, Callable[..., Tensor]] = {"softmax": softmax.softmax}
    for module in (binary, activations):
        ours |= {name: f for name, f in vars(module).items() if getattr(f, "__module__", None) == module.__name__}
    aliases = {"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "arctan2": "atan2"}
    ours |= {alias + suffix: ours[name + suffix] for alias, name in aliases.items() for suffix in ("", "_")}
    table = {
        getattr(owner, name): function
        for name, function in ours.items()
        for owner in (torch, Tensor)
        if not name.startswith("_") and hasattr(owner, name)
    }
    # Other operators arrive as the methods above.
    for operator, name in {
        "sub": "sub",
        "truediv": "div",
        "pow": "pow",
        "floordiv": "floor_divide",
        "mod": "remainder",
    }.items():
        table[getattr(Tensor, f"__{operator}__")] = ours[name]
        table[getattr(Tensor, f"__i{operator}__")] = ours[f"{name}_"]
        table[getattr(Tensor, f"__r{operator}__")] = lambda a, b, function=ours[name]: function(b, a)
    reflected = Builtin("div", Tensor.__rtruediv__, autocasts=True)  # which autocast widens, unlike `div`
    table[Tensor.__rtruediv__] = lambda a, b: run(reflected, (a, b))[0]
    table[functional.softmax] = lambda input, dim, _stacklevel, dtype: softmax.softmax(input, dim, dtype)
    table[functional.glu] = gates.glu
    table[torch.special.expit] = activations.sigmoid
    return table


_REPLACEMENTS = _replacements()
_EXECUTING_LAYERS = tuple(f"{layer.__name__}." for layer in (lowering, autograd, kernels, planning, sizes))


@contextmanager
def accelerate() -> Iterator[Report]:
    """Run the torch calls that stridewise implements on its kernels, as a context manager or a decorator.

    Under the `auto` backend it takes only large GPU calls that broadcast, are strided or mix dtypes.

    >>> with sw.accelerate() as report:
    ...     y = torch.ones(4, 3) * torch.ones(3)
    >>> report.taken.total() + report.left.total()
    1
    """
    report = Report()
    if torch.compiler.is_dynamo_compiling():
        yield report
        return
    with _Mode(report):
        yield report


class _Mode(TorchFunctionMode):
    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (ours := _REPLACEMENTS.get(func)) is None:
            return func(*args, **kwargs)
        values = (*args, *kwargs.values())
        with internals.without_torch_functions():  # an outer mode need not see our own work
            try:
                reason = _reason_to_leave(values)
                if reason is None:
                    arguments = described(values)
                    result = ours(*args, **kwargs)
            except ARGUMENT_ERRORS as error:
                if _passed_the_checks(error):
                    raise
                # Nothing has been written, so PyTorch can accept or refuse the call itself.
                reason = f"stridewise raised {type(error).__name__}"
        if reason is None:
            self.report._took(func, ours, arguments, tuple(kwargs))
            return result
        self.report.left[func.__name__, reason] += 1
        return func(*args, **kwargs)


# After a graph break, Dynamo would compile the handler for one torch function and reuse that graph for others.
internals.never_compile_alone(_Mode.__torch_function__)


def _passed_the_checks(error: Exception) -> bool:
    """Whether it is a failure to plan, compile, allocate or launch. Arguments are checked above those layers."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, torch.OutOfMemoryError) or any(module.startswith(_EXECUTING_LAYERS) for module in modules)


def _reason_to_leave(values: tuple[Any, ...]) -> str | None:
    tensors = [x for x in values if isinstance(x, Tensor)]
    requested = requested_backend()
    if requested == "eager":
        return "the backend is eager"
    if requested == "auto" and not any(x.is_cuda for x in tensors):
        return "not on a GPU"
    if any(type(x) not in internals.ORDINARY_TYPES for x in tensors):
        return "a tensor subclass"
    if requested == "auto" and (reason := _no_gain(tensors)):
        return reason
    if internals.saved_tensor_hooks_active():
        # Checkpointing would recompute outside this mode, and match PyTorch's saved tensors with ours.
        return "saved-tensor hooks are active"
    chosen, why = resolve(requested, torch.device("cuda"))
    if reason := left_to_torch(values) or (why if chosen == "eager" else None):
        return reason
    from ..kernels.compiler import device_type  # imports Triton

    return None if any(x.is_cuda for x in tensors) or device_type() == "cpu" else "not on a GPU"


def _no_gain(tensors: list[Tensor]) -> str | None:
    """The rule: a large result, and a layout on which PyTorch does not vectorize."""
    itemsize = max([x.element_size() for x in tensors])
    if math.prod([x.numel() for x in tensors]) * itemsize < tuning.ACCELERATE_MIN_BYTES:
        return "too small"  # a bound that is cheaper than the broadcast shape
    first, *others = [x for x in tensors if x.dim() or x.is_cuda]
    alike = all(x.shape == first.shape and x.dtype == first.dtype and x.stride() == first.stride() for x in others)
    shape = first.shape if alike else broadcast_shape([x.shape for x in tensors])
    if math.prod(shape) * itemsize < tuning.ACCELERATE_MIN_BYTES:
        return "too small"
    return "dense, of one shape and dtype" if alike and is_dense(first.shape, first.stride()) else None
