"""The library's own operations: plain functions of tensors, recorded as a user's are.

They read nothing but their arguments, so they are recorded once for each signature, and not on every call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_default_dtype
from torch.compiler import is_dynamo_compiling
from torch.overrides import handle_torch_function

from .. import torch_internals as internals
from ..autograd.signatures import Bindings, bindable_signature
from ..backends import requested_backend
from ..cache import Section
from ..formula.call import Call, common_device
from ..formula.dtypes import HALVES, SUPPORTED, floating, kind_of, promote
from ..lowering.lower import Uses
from ..runtime import executor
from ..runtime.operands import autocast_dtypes, autocasts, has_symbolic_sizes, normalized, unboxed
from ..runtime.schedule import Schedule
from ..runtime.stages import Bound, Outputs
from ..tensors.graph import NumberRule
from ..tensors.torch_ops.spellings import KNOWN, Spelling
from ..torch_internals import is_any_autocast_enabled, is_intercepted
from .recording import begin, current
from .schedules import Request, schedule_of
from .stand_ins import StandIn


@dataclass(frozen=True, eq=False)
class Builtin:
    name: str
    function: Callable[..., Any]  # of the operands, tensors or numbers, and then the hashable options
    # Where PyTorch runs the function, halves are still computed in fp32. These two say what its results are rounded to.
    promoted: int | None = None  # how many leading operands decide the dtype; all by default
    autocasts: bool = False  # GPU autocast leaves its result in fp32
    takes_none: bool = False  # for an operand that is left out
    uses: Uses = Uses()  # noqa: RUF009


def builtin(name: str, **fields: Any) -> Callable[[Callable[..., Any]], Builtin]:
    return lambda function: Builtin(name, function, **fields)


class Recorded(NamedTuple):
    schedule: Schedule  # of the operands alone
    rules: tuple[NumberRule, ...]

    def checked(self, operands: tuple[Any, ...]) -> tuple[Any, ...]:
        """The schedule's inputs. Raises if a number does not fit."""
        if not self.rules:
            return operands
        inputs = list(operands)
        for index, rule, dtype in self.rules:
            inputs[index] = rule(dtype, inputs[index])
        return tuple(inputs)

    @property
    def only_call(self) -> Call:
        """Of a built-in that is one call of all its inputs."""
        (stage,) = self.schedule.stages
        assert stage.calls and stage.operands == tuple(range(len(stage.operands)))
        return stage.calls[0]


_recorded: Section[Recorded] = Section(1)
_bound: Bindings[Bound] = Bindings()
_find_bound = _bound.find


def run(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...] = ()) -> Outputs:
    if is_dynamo_compiling():
        return _in_torch(builtin, tuple(map(unboxed, operands)), options)
    if not is_intercepted():
        autocast = is_any_autocast_enabled() and autocast_dtypes()
        found = _find_bound((builtin, options, requested_backend(), get_default_dtype(), autocast), operands)
        if found is not None:
            return found(operands)
    operands = normalized(builtin.name, operands, builtin.takes_none)
    if is_being_recorded(operands):
        for x in operands:
            if type(x) is StandIn:
                x.recording.check_running()
        return _as_tuple(builtin.function(*operands, *options))
    if (signatures := bindable_signature(operands)) is not None:
        return bound(builtin, operands, options, signatures)(operands)
    if has_symbolic_sizes(operands) or not executor.takes(operands):
        executor.note_fallback(builtin.name, operands)
        return _in_torch(builtin, operands, options)
    record = recorded(builtin, operands, options)
    return executor.run(
        builtin.name, record.schedule, record.checked(operands), lambda _: _in_torch(builtin, operands, options)
    )


def bound(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...], signatures: Any) -> Bound:
    """For operands with this signature, in the present modes."""
    backend, autocast = requested_backend(), is_any_autocast_enabled() and autocast_dtypes()

    def bind() -> Bound:
        record = recorded(builtin, operands, options)
        inputs = record.checked(operands)
        run = executor.bind(record.schedule, inputs, backend, lambda x: _in_torch(builtin, x, options))
        return (lambda x: run(record.checked(x))) if record.rules else run

    return _bound.find_or_bind((builtin, options, backend, get_default_dtype(), autocast), signatures, bind)


def is_being_recorded(operands: Sequence[Any]) -> bool:
    """Whether the caller is a fused function, whose kernel this operation then joins."""
    return not is_dynamo_compiling() and (any(type(x) is StandIn for x in operands) or current() is not None)


def recorded(builtin: Builtin, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Recorded:
    """Its schedule for these operands. Numbers get stand-ins too, so that the schedule holds for any."""
    recording = begin(list(operands), bindable_signature(operands), builtin)
    try:
        key = (builtin, options, recording.node, is_any_autocast_enabled() and autocast_dtypes())
        if (found := _recorded.find(key)) is not None:
            return found
        items = (item for x in options for item in (x if isinstance(x, tuple) else (x,)))
        recording.options = tuple([x for x in items if type(x) is int])
        given = [None if x is None else recording.stand_ins[slot] for slot, x in enumerate(operands)]
        with internals.unobserved(), internals.with_torch_functions():
            results = _as_tuple(recording.call(builtin.function, (*given, *options), {}))
        slots = tuple([y.slot for y in results])
        del given, results  # or the recording would take these stand-ins for ones that the function has stored away
        schedule = schedule_of(recording, Request(slots, builtin.uses, is_builtin=True))
        # The function's own numbers are the same on every call, so they join those of the schedule.
        count = min(len(operands), schedule.input_count)
        schedule = schedule._replace(
            input_count=count,
            tensors=tuple([index for index in schedule.tensors if index < count]),
            numbers=(*recording.inputs[count : schedule.input_count], *schedule.numbers),
        )
        rules = [rule for node in recording.node.path() for rule in node.rules if rule.input_index < len(operands)]
        return recording.keep(_recorded, key, Recorded(schedule, tuple(rules)))
    finally:
        recording.end()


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
