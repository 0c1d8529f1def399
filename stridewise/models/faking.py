"""Run a user's function on fake tensors, although it holds real ones."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .. import torch_internals as internals
from ..fusion.refusal import users_line
from ..runtime.dry_run import DryRun, dry_running
from ..runtime.operands import autocast_dtypes, tensors_in
from .structure import is_lazy


def run_dry(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[DryRun, Any]:
    modules = [x for given in (function, *args, *kwargs.values()) for x in _modules_near(given)]
    if any(map(is_lazy, modules)):
        raise RuntimeError("explain() cannot run a lazy module before its first call, which makes its weights")
    tables = [
        (table, dict(table)) for x in modules for inner in x.modules() for table in internals.attribute_tables(inner)
    ]
    mode = internals.FakeTensorMode(allow_non_fake_inputs=True)
    args, kwargs = internals.tree_map_only(Tensor, mode.from_tensor, (tuple(args), kwargs))
    dry_run = DryRun(faking := _FakeCaptured(mode))
    try:
        with dry_running(dry_run), mode, faking:
            return dry_run, function(*args, **kwargs)
    except internals.NEEDS_VALUES as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        raise RuntimeError(
            "explain() runs without data, but the code at {}:{} needs a tensor's values. ".format(*users_line(frame))
            + "Such a line also breaks a compiled graph. Explain the parts before and after it separately"
        ) from error
    finally:
        for table, before in tables:  # a `forward` may have kept a result
            for name in [
                name for name, x in table.items() if any(type(y) is internals.FakeTensor for y in tensors_in(x))
            ]:
                table.update({name: before[name]}) if name in before else table.pop(name)
        for leaf, gradient in faking.leaves.values():  # a user's `Function` gets the real one, and so its backward
            leaf.grad = gradient


def _modules_near(given: Any) -> list[nn.Module]:
    """Those that it is, is bound to, or names as a function."""
    given = inspect.unwrap(given) if inspect.isfunction(given) else given
    found = [given]
    if inspect.isfunction(given):
        with contextlib.suppress(ValueError):  # for a variable that has no value yet
            names = inspect.getclosurevars(given)
            found = [*names.nonlocals.values(), *names.globals.values()]
    return [x for x in (x.__self__ if inspect.ismethod(x) else x for x in found) if isinstance(x, nn.Module)]


class _FakeCaptured(TorchFunctionMode):
    """Keeps a module's own buffers and parameters from being written."""

    def __init__(self, mode: internals.FakeTensorMode) -> None:
        super().__init__()
        self.mode = mode
        self.leaves: dict[int, tuple[Tensor, Tensor | None]] = {}  # the real ones, with their gradients

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        with internals.without_torch_functions():
            for x in tensors_in((args, kwargs)):
                if type(x) in internals.ORDINARY_TYPES and x.is_leaf and x.requires_grad:
                    self.leaves.setdefault(id(x), (x, x.grad))
        args, kwargs = internals.as_fake((args, kwargs or {}), self.mode)
        if func is torch.nn.functional.scaled_dot_product_attention:
            return _Attention.apply(*args[:3], *(kwargs[name] for name in ("query", "key", "value")[len(args) :]))
        return func(*args, **kwargs)


internals.never_compile_alone(_FakeCaptured.__torch_function__)


class _Attention(torch.autograd.Function):
    """In place of `scaled_dot_product_attention`, which is one kernel on a GPU and can be many operations elsewhere."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        shape = (*query.shape[:-1], value.shape[-1])
        dtype = dict(autocast_dtypes()).get(query.device.type, query.dtype)
        result = torch.empty_like(query, dtype=dtype) if shape == query.shape else query.new_empty(shape, dtype=dtype)
        ctx.save_for_backward(query, key, value, result)
        return result

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:3]))
