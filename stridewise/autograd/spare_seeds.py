"""An incoming gradient that nobody else holds is spare memory: the backward stores one of its own over it."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..backends import resolve
from ..formula.call import Call, Spec, loading_first
from ..kernels.runner import Run
from .binding import Backend, runner_for
from .derivatives import once_for_each_call

MIN_SPARE_BYTES = 32 << 20  # a smaller one is not worth another kernel

_loading_first = once_for_each_call(loading_first)


def run_over_a_spare(derivative: Call, operands: Sequence[Any], spare: Sequence[int], backend: Backend) -> Run:
    """`spare` has positions among the operands. If none fits, all of the outputs are new."""
    can_store = isinstance(backend, str) and resolve(backend, derivative.device)[0] == "triton"
    for position in spare if can_store and not derivative.has_lookups else ():
        seed, spec = operands[position], derivative.inputs[position]
        if (
            seed.nbytes >= MIN_SPARE_BYTES
            and spec.windows == ()
            and math.prod(spec.shape) == math.prod(derivative.shape)
        ):
            for output in (nth for nth, y in enumerate(derivative.outputs) if y == Spec.of(seed)):
                call = _loading_first(derivative, (output,))
                return partial(_run, runner_for(call, (*operands, seed), backend, (output,)).run, position)
    return runner_for(derivative, operands, backend).run


def _run(run: Run, position: int, operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return run((*operands, operands[position]))
