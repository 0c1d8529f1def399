"""The library's own operations: plain functions of tensors, recorded as a user's are.

They read nothing but their arguments, so they are recorded once for each signature, and not on every call.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_default_dtype
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from .. import torch_internals as internals
from ..autograd.execution import signature
from ..backends import requested_backend
from ..cache import Section
from ..formula.call import common_device
from ..formula.dtypes import HALVES, SUPPORTED, floating, kind_of, promote
from ..lowering.lower import Uses, lower
from ..runtime.observer import Observation, observer
from ..runtime.operands import (
    autocast_dtypes,
    autocasts,
    check_fallback_allowed,
    has_symbolic_sizes,
    left_to_torch,
    normalized,
    unboxed,
    unsupported,
)
from ..runtime.schedule import Outputs, Schedule
from ..runtime.shards import are_shards
from ..tensors.graph import NumberRule
from ..tensors.torch_ops.spellings import KNOWN, Spelling
from ..torch_internals import is_any_autocast_enabled, is_intercepted
from .recording import begin, current
from .stand_ins import StandIn
from .state import keep


@dataclass(frozen=True, eq=False)
class Builtin:
    name: str
    function: Callable[..., Any]  # of the operands, tensors or numbers, and then the hashable options
    # Where PyTorch runs the function, halves are still computed in fp32. These two say what its results are rounded to.
    promoted: int | None = None  # how many leading operands decide the dtype; all by default
    autocasts: bool = False  # GPU autocast leaves its result in fp32
    uses: Uses = Uses()  # noqa: RUF009


def builtin(name: str, **fields: Any) -> Callable[[Callable[..., Any]], Builtin]:
    return lambda function: Builtin(name, function, **fields)


class Recorded(NamedTuple):
    schedule: Schedule
    constants: tuple[Any, ...] = ()  # the function's own numbers, which follow the operands
    rules: tuple[NumberRule, ...] = ()

    def inputs(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """The schedule's inputs. Raises if a number does not fit."""
        inputs = [*operands, *self.constants]
        for place, rule, dtype in self.rules:
            inputs[place] = rule(dtype, inputs[place])
        return tuple(inputs)


_recorded: Section[Recorded] = Section(8)
_bound: Section[Callable[[tuple[Any, ...]], Outputs]] = Section(1)
_known = _bound.get


def run(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Outputs:
    if is_dynamo_compiling():
        return _in_torch(builtin, tuple(map(unboxed, operands)), options)
    if not is_intercepted():
        autocast = is_any_autocast_enabled() and autocast_dtypes()
        bound = _known((builtin, options, requested_backend(), get_default_dtype(), autocast, signature(operands)))
        if bound is not None:
            return bound(operands)
    return _run_checked(builtin, operands, options)


def run_by_keywords(function: Callable[..., Tensor], input: Tensor, **arguments: Any) -> Tensor:
    """One of PyTorch's functions as a built-in. Arguments that are not tensors are its options."""
    if is_dynamo_compiling() or (is_intercepted() and has_symbolic_sizes((input,))):
        return function(input, **arguments)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    options = tuple([(name, type(x), x) for name, x in arguments.items() if name not in tensors])
    return run(_by_keywords(function), (input, *tensors.values()), (tuple(tensors), options))[0]


@functools.cache
def _by_keywords(function: Callable[..., Tensor]) -> Builtin:
    def call(input: Tensor, *rest: Any) -> Tensor:
        *tensors, names, options = rest
        return function(input, **dict(zip(names, tensors, strict=True)), **{name: x for name, _, x in options})

    return Builtin(function.__name__, call, promoted=0)


def is_being_recorded(operands: Sequence[Any]) -> bool:
    """Whether the caller is a fused function, whose kernel this operation then joins."""
    return not is_dynamo_compiling() and (any(type(x) is StandIn for x in operands) or current() is not None)


def _run_checked(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Outputs:
    operands = normalized(builtin.name, operands)
    if is_being_recorded(operands):
        return _as_part_of_a_recording(builtin, operands, options)
    if left_to_torch(operands):
        check_fallback_allowed(builtin.name, operands)
        if (observe := observer.get()) and (reason := unsupported(operands)):
            observe(Observation(builtin.name, operands, None, reason))
        if unsupported(operands) or has_symbolic_sizes(operands) or not (observe or are_shards(operands)):
            return _in_torch(builtin, operands, options)
    found = recorded(builtin, operands, options)
    signatures, backend = (
        None if internals.is_transformed() or left_to_torch(operands) else signature(operands),
        requested_backend(),
    )
    if signatures is None:
        return found.schedule.run(builtin.name, found.inputs(operands), lambda: _in_torch(builtin, operands, options))
    # The key that `run` looks up.
    key = (builtin, options, backend, get_default_dtype(), is_any_autocast_enabled() and autocast_dtypes(), signatures)
    if (bound := _known(key)) is None:
        direct = found.schedule.bind(found.inputs(operands), backend)
        bound = _bound.put(
            key, (lambda given: direct(found.inputs(given))) if found.constants or found.rules else direct
        )
    return bound(operands)


def recorded(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Recorded:
    """Its schedule for these operands. Numbers get stand-ins too, so that the schedule holds for any."""
    recording = begin(list(operands), None)
    try:
        key = (builtin, options, recording.node, autocast_dtypes())
        if (found := _recorded.get(key)) is not None:
            return found
        with internals.unobserved(), internals.with_torch_functions():
            results = _as_tuple(recording.call(builtin.function, (*recording.stand_ins[: len(operands)], *options), {}))
        slots = [y.slot for y in results]
        del results
        built = recording.built()
        schedule = lower(built.graph, [built.values[slot] for slot in slots], saves_activations=True, uses=builtin.uses)
        rules = tuple(rule for node in recording.node.path() for rule in node.rules)
        return keep(_recorded, key, Recorded(schedule, tuple(recording.inputs[len(operands) :]), rules))
    finally:
        recording.end()


def _as_part_of_a_recording(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Outputs:
    for x in operands:
        if type(x) is StandIn:
            x.recording.check_running()
    return _as_tuple(builtin.function(*operands, *options))


def _in_torch(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Outputs:
    """For tracers and foreign tensors."""
    deciding = operands[: builtin.promoted]
    if not _are_real(deciding) or (dtype := promote([kind_of(x) for x in deciding])) not in HALVES:
        return _as_tuple(builtin.function(*operands, *options))
    wide = [x.float() if isinstance(x, Tensor) else x for x in deciding]
    results = _as_tuple(builtin.function(*wide, *operands[len(wide) :], *options))
    return results if builtin.autocasts and autocasts(*operands) else [y.to(dtype) for y in results]


def _are_real(operands: Sequence[Any]) -> bool:
    return all(x.dtype in SUPPORTED if isinstance(x, Tensor) else not isinstance(x, complex) for x in operands)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def as_tensors(a: Any, b: Any, to_float: bool = False) -> tuple[Any, Any]:
    """For the torch functions that take no numbers. `to_float` says that they compute integers as floats."""
    if (isinstance(a, Tensor) and isinstance(b, Tensor)) or not _are_real((a, b)):
        return a, b
    if (isinstance(a, Tensor) or isinstance(b, Tensor)) and is_being_recorded((a, b)):
        if bool in (type(a), type(b)):  # a constant, which can have the tensor's own dtype
            dtype = (a if isinstance(a, Tensor) else b).dtype
            a, b = (torch.tensor(x, dtype=dtype, device="cpu") if type(x) is bool else x for x in (a, b))
            return a, b
        return handle_torch_function(as_tensors, (a, b), a, b, to_float)  # type: ignore[no-any-return]
    dtype, device = promote([kind_of(a), kind_of(b)]), common_device((a, b))
    dtype = floating(dtype) if to_float else dtype
    # A product rather than `torch.full`, which would make Dynamo recompile for each new number.
    a, b = (x if isinstance(x, Tensor) else torch.ones((), dtype=dtype, device=device) * x for x in (a, b))
    return a.to(dtype), b.to(dtype)


# A recording gives the number a stand-in, and still promotes it as a number.
KNOWN[as_tensors] = Spelling(lambda a, b, to_float: (a, b), passes_numbers=True)
