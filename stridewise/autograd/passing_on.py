"""Let a backward add up the gradients of what its node has saved.

A recorded backward reads a saved tensor, and so gives it a second gradient, which autograd would add in a pass of its
own. So the node saves an alias instead, as a hidden output. That gradient then comes back to it as one more seed.
"""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from ..formula.call import Call
from ..kernels.runner import Run
from .binding import Runner
from .derivatives import Flags, once_for_each_call, saving
from .saving import saving_a_copy


def passing_on(runner: Runner, operands: Sequence[Any]) -> Runner:
    """One with those outputs after the call's own. It launches the same kernels."""
    call, aliased = _with_aliases(runner.call, tuple([getattr(x, "requires_grad", False) for x in operands]))
    return Runner(call, runner.backend, partial(_run, runner.run, aliased)) if aliased else runner


def _run(run: Run, aliased: Sequence[int], operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
    pool = (*operands, *(outputs := run(operands)))
    return *outputs, *[pool[index].detach() for index in aliased]


@once_for_each_call
def _with_aliases(call: Call, wanted: Flags) -> tuple[Call, tuple[int, ...]]:
    """And the pool indices of what they are aliases of."""
    (saved, constant), count, shown = saving(call, wanted), len(call.inputs), len(call.outputs) - call.hidden
    aliased: list[int] = []
    # A gradient that comes back runs the graphs of all inputs. It must not reach more than the recorded backward does.
    if any(index >= count for index in saved) or all(index in saved for index in range(count) if wanted[index]):
        for index in saved:
            if index < count and wanted[index] and (copying := saving_a_copy(call, index)):
                call = copying
            elif index >= count and (y := index - count) < shown and y not in (*constant, *call.reread):
                call = dataclasses.replace(
                    call,
                    formula=call.formula._replace(results=(*call.formula.results, call.formula.results[y])),
                    outputs=(*call.outputs, call.outputs[y]),
                    saved=(*(x for x in call.saved if x != y), len(call.outputs)),
                    hidden=call.hidden + 1,
                )
            else:
                continue
            aliased.append(index)
    visible = call.visible if call.branches else frozenset(range(shown))  # as a derivative's may all be
    return dataclasses.replace(call, originals=(), visible=visible).prepared(), tuple(aliased)
