"""What an operation leaves to PyTorch: empty tensors, odd arguments, and the wording of errors."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from ... import torch_internals as internals
from ...formula.call import common_device
from ...formula.dtypes import HALVES, SUPPORTED
from ...formula.graph import Step
from ..errors import BadArguments, Unknown
from ..graph import Meta, TorchOperation, Traced
from .elementwise import cast

_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}
_NARROWED_BY_AUTOCAST = ("prelu",)  # it widens the other operators that it has a rule for


class _Declined(Exception):
    pass


def require(condition: bool) -> None:
    if not condition:
        raise _Declined


def ours_or_torchs(define: Callable[..., Any], autocast_as: str, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`define` builds the call of `func`. `autocast_as` names the ATen operator whose autocast it follows."""
    defaults = {name: parameter.default for name, parameter in inspect.signature(define).parameters.items()}
    kwargs = {_NUMPYS_NAMES.get(name, name): x for name, x in kwargs.items()}
    kwargs = {name: x for name, x in kwargs.items() if x is not None or defaults.get(name) is not None}
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Traced)]
    device = common_device([x.meta for x in tensors])
    has_dtype = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
    if device.type in tensors[0].graph.autocast and not has_dtype and internals.has_autocast(autocast_as, device.type):
        dtype = tensors[0].graph.autocast[device.type] if autocast_as in _NARROWED_BY_AUTOCAST else torch.float32
        args, kwargs = tuple(autocast(x, dtype) for x in args), {key: autocast(x, dtype) for key, x in kwargs.items()}
    try:
        require(not any(0 in x.meta.shape for x in tensors))
        return define(*args, **kwargs)
    except _Declined:
        pass
    return _left_to_torch(func, [*args, *kwargs.values()], tuple(kwargs), device)


def raise_torchs_error(join: Callable[..., Tensor], metas: Sequence[Meta], dim: int) -> NoReturn:
    join([*map(probe, metas)], dim)
    raise Unknown(f"`{join.__name__}` of these shapes")


def probe(meta: Meta) -> Tensor:
    """One element on the CPU, since the errors for tensors without data are worded differently."""
    return torch.zeros((), dtype=meta.dtype, device="cpu").expand(meta.shape)


def autocast(x: Any, dtype: torch.dtype) -> Any:
    return cast(x, dtype) if isinstance(x, Traced) and x.meta.dtype in {*HALVES, torch.float32} - {dtype} else x


def _left_to_torch(func: Any, values: Sequence[Any], keywords: tuple[str, ...], device: torch.device) -> Any:
    if "out" in keywords:
        raise Unknown("`out=`")
    tensors = [x for x in values if isinstance(x, Traced)]
    call = functools.partial(_call, func, [Traced if isinstance(x, Traced) else x for x in values], keywords)
    try:
        probed = call(None, *(probe(x.meta) for x in tensors))
    except TypeError as error:
        raise BadArguments(*error.args) from None

    def traced(y: Tensor, pick: int | None) -> Traced:
        if y.dtype not in SUPPORTED:
            raise Unknown(f"a result of dtype {y.dtype}")
        meta, graph = Meta(tuple(y.shape), y.stride(), y.dtype, device), tensors[0].graph
        operands, why = tuple(x.as_stored() for x in tensors), "has an empty tensor or arguments that no kernel takes"
        return Traced(
            graph,
            meta,
            graph.add(Step("torch", (), y.dtype, TorchOperation(functools.partial(call, pick), operands, meta, why))),
        )

    if isinstance(probed, Tensor):
        return traced(probed, None)
    return type(probed)([traced(y, pick) for pick, y in enumerate(probed)])


def _call(func: Any, values: Sequence[Any], keywords: tuple[str, ...], pick: int | None, *tensors: Tensor) -> Any:
    given, positional = iter(tensors), len(values) - len(keywords)
    values = [next(given) if x is Traced else x for x in values]
    result = func(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))
    return result if pick is None else result[pick]
