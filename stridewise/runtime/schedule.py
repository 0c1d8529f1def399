"""What a recorded function became: its calls in order, with the few torch operations between them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from .. import torch_internals as internals
from ..autograd.execution import runner_for
from ..autograd.function import apply, run_differentiably
from ..autograd.unread import with_unread
from ..backends import requested_backend
from ..formula.call import Call
from ..formula.eager import evaluate
from ..formula.graph import Number
from ..formula.reductions import REDUCTIONS
from ..formula.shapes import broadcast_shape
from ..kernels.runner import picker
from .observer import Observation, backend_or_onlooker, observer
from .operands import left_to_torch
from .shards import NotLocal, run_on_shards

Outputs = Sequence[Tensor]


class Stage(NamedTuple):
    work: Call | Callable[..., Tensor]
    operands: tuple[int, ...]  # places in the pool: the used inputs, the numbers, then the outputs of earlier stages
    reason: str | None = None  # why it is not part of another


class Write(NamedTuple):
    place: int  # among the recording's inputs
    views: tuple[Callable[[Tensor], Tensor], ...]
    source: int  # the place of its new values in the pool
    is_tracked: bool  # by autograd
    versions: int  # by how many the version counter goes up


def take_views(views: Sequence[Callable[[Tensor], Tensor]], tensor: Tensor) -> Tensor:
    for take in views:
        tensor = take(tensor)
    return tensor


def as_returned(result: Tensor) -> Tensor:
    """A stage after which calls read a result."""
    return result


def as_written(input: Tensor, *values: Tensor) -> Tensor:
    """A stage after which calls read an input with these values in it. writes.py puts them there."""
    return input


class Schedule(NamedTuple):
    tensors: tuple[int, ...]  # places among the recording's inputs, even of those that give only a shape
    used: tuple[int, ...]  # the inputs that its stages read
    numbers: tuple[Number, ...]  # that the recording fixed, such as a row's length
    stages: tuple[Stage, ...]
    results: tuple[int, ...]  # places in the pool
    writes: tuple[Write, ...]  # which come last; see writes.py
    computes_results: bool  # rather than only returning inputs and their views
    # Inputs that it writes into a detached alias. If one needs a gradient, that alias gets a history of its own.
    behind_aliases: tuple[int, ...]

    def bind(self, inputs: Sequence[Any], backend: str) -> Callable[[tuple[Any, ...]], Outputs]:
        """The quickest way to run it on ordinary tensors with the signature of these, while nothing is watching."""
        call, first = self.stages[0].work if len(self.stages) == 1 else None, len(self.used) + len(self.numbers)
        if not isinstance(call, Call) or self.results != tuple(range(first, first + len(call.outputs) - call.hidden)):
            return functools.partial(self._run, functools.partial(apply, backend=backend))
        numbers, count = self.numbers, len(self.results)
        pool = (*self.used, *range(len(inputs), len(inputs) + len(numbers)))
        places = [pool[place] for place in self.stages[0].operands]
        runner = runner_for(call, [(*inputs, *numbers)[place] for place in places], backend)
        if places == list(range(len(inputs))) and not call.hidden:
            return functools.partial(run_differentiably, runner)
        pick = picker(places)
        return lambda inputs: run_differentiably(runner, pick(inputs + numbers))[:count]

    def run(self, name: str, inputs: Sequence[Any], in_torch: Callable[[], Outputs]) -> Outputs:
        """Run it on anything. `in_torch` serves tracers and foreign tensors."""
        backend, tensors = requested_backend(), [inputs[place] for place in self.tensors]
        if observe := observer.get():
            return self._run(
                functools.partial(apply, backend=backend_or_onlooker(name)),
                inputs,
                functools.partial(_tell, observe, name),
            )
        if left_to_torch(tensors):
            if any(stage.work is with_unread for stage in self.stages):  # its zeros would be plain tensors
                return in_torch()
            try:
                return self._run(functools.partial(run_on_shards, backend), inputs)
            except NotLocal:
                return in_torch()
        subclasses = [type(x) for x in tensors if isinstance(x, Tensor) and type(x) not in internals.ORDINARY_TYPES]
        return self._run(functools.partial(_apply_to_subclasses if subclasses else apply, backend=backend), inputs)

    def gives_an_alias_a_history(self, inputs: Sequence[Any]) -> bool:
        return is_grad_enabled() and any(inputs[place].requires_grad for place in self.behind_aliases)

    def is_plain(self) -> bool:
        """Whether its calls only broadcast their inputs, so that any kind of tensor can evaluate their formulas."""
        return all(
            isinstance(call, Call)
            and not any(step.op in (*REDUCTIONS, "index") for step in call.formula.steps)
            and not any(spec.windows for spec in call.inputs + call.outputs)
            and broadcast_shape([spec.shape for spec in call.inputs]) == call.shape
            for call, _, _ in self.stages
        )

    def evaluate(self, inputs: Sequence[Any]) -> Outputs:
        return self._run(functools.partial(evaluate, traced=True), inputs)

    def pool(self, inputs: Sequence[Any]) -> list[Any]:
        return [*[inputs[place] for place in self.used], *self.numbers]

    def _run(self, run_call: Callable[..., Outputs], inputs: Sequence[Any], tell: Any = None) -> Outputs:
        pool = self.pool(inputs)
        for stage in self.stages:
            operands = [pool[place] for place in stage.operands]
            if tell:
                tell(stage, operands)
            pool += run_call(stage.work, operands) if isinstance(stage.work, Call) else [stage.work(*operands)]
        return [pool[place] for place in self.results]


def _tell(observe: Callable[[Observation], None], name: str, stage: Stage, operands: Sequence[Any]) -> None:
    if isinstance(stage.work, Call) or stage.reason:
        observe(Observation(name, operands, stage.work if isinstance(stage.work, Call) else None, stage.reason))


def _apply_to_subclasses(call: Call, operands: Sequence[Any], backend: str) -> Outputs:
    """Those that override nothing run the kernels, and results keep the most derived."""
    kinds = [type(x) for x in operands if isinstance(x, Tensor) and internals.propagates(type(x))]
    with internals.without_subclass_functions():
        bare = [x.as_subclass(Tensor) if isinstance(x, Tensor) else x for x in operands]
    kind = max(kinds, key=lambda kind: len(kind.__mro__), default=Tensor)
    return [y if kind is Tensor else y.as_subclass(kind) for y in apply(call, bare, backend)]
