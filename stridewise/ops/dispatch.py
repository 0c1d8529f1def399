"""Route an operator's call: to a cached runner, to the formula engine, or to PyTorch's own functions."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import Tensor, get_default_dtype
from torch.compiler import is_dynamo_compiling

from .. import torch_internals as internals
from ..autograd.execution import bind, cached, remember, signature
from ..autograd.function import apply, run_recorded
from ..backends import requested_backend
from ..formula.call import Call
from ..formula.operations import OPERATIONS
from ..formula.symbols import Symbol, emit
from ..formula.tracing import NumberSymbol, refuse
from ..torch_internals import is_intercepted
from .operands import check_fallback_allowed, left_to_torch, normalized, unboxed, unsupported
from .sharded import run_on_shards

# While `explain` runs a function on fake tensors: told of each call's name, operands, and forward.
observer: ContextVar[Callable[..., None] | None] = ContextVar("stridewise_observer", default=None)


@dataclass(frozen=True, eq=False)
class Operator:
    """Each callable takes the operands as a tuple, and then the call's hashable options."""

    name: str
    prepare: Callable[..., Call]  # checks the operands, reading only their metadata
    plain: Callable[..., Sequence[Tensor]]  # the same in torch functions, for tracers and foreign tensors
    along_dim: bool = False  # the first option is a dimension that must stay whole
    operation: str | None = None  # its entry in OPERATIONS, if it can be part of a fused function
    prepare_in_place: Callable[..., Call] | None = None  # a call that skips what would not change

    @property
    def to_float(self) -> bool:
        return self.operation is not None and OPERATIONS[self.operation].to_float


def run(operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Sequence[Tensor]:
    if is_dynamo_compiling():
        return operator.plain(tuple(map(unboxed, operands)), *options)
    if not is_intercepted():
        runner = cached((operator, options, requested_backend(), get_default_dtype(), signature(operands)))
        if runner is not None:
            return run_recorded(runner, operands)
    return _run_checked(operator, operands, options)


def is_symbolic(operands: Sequence[Any]) -> bool:
    """Whether the call comes from a function that `fuse` is tracing."""
    return any(type(operand) in (Symbol, NumberSymbol) for operand in operands)


def _run_checked(operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Sequence[Tensor]:
    if is_symbolic(operands):
        return (emit(operator.operation or refuse(f"`{operator.name}`, which is not elementwise"), *operands),)
    operands = normalized(operator.name, operands, operator.to_float)
    if left_to_torch(operands):
        return _run_foreign(operator, operands, options)
    if subclasses := [type(x) for x in operands if isinstance(x, Tensor) and type(x) not in internals.ORDINARY_TYPES]:
        with internals.without_subclass_functions():
            bare = tuple(x.as_subclass(Tensor) if isinstance(x, Tensor) else x for x in operands)
        outputs = run(operator, bare, options)
        kinds = [kind for kind in subclasses if internals.propagates(kind)]
        return [y.as_subclass(max(kinds, key=lambda kind: len(kind.__mro__))) for y in outputs] if kinds else outputs
    backend = requested_backend()
    layout = None if internals.is_transformed() else signature(operands)
    if layout is None:
        return apply(operator.prepare(operands, *options), operands, backend)
    key = (operator, options, backend, get_default_dtype(), layout)
    if (runner := cached(key)) is None:
        runner = bind(operator.prepare(operands, *options), operands, backend)
        remember(key, runner)
    return run_recorded(runner, operands)


def _run_foreign(operator: Operator, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Sequence[Tensor]:
    check_fallback_allowed(operator.name, operands)
    if observe := observer.get():
        observe(operator.name, operands, None if unsupported(operands) else operator.prepare(operands, *options))
    outputs = run_on_shards(
        lambda local: run(operator, local, options),
        lambda: operator.prepare(operands, *options),
        operands,
        options[0] if operator.along_dim else None,
    )
    return operator.plain(operands, *options) if outputs is None else outputs
