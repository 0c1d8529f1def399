"""One region of a compiled graph, as it runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..fusion.builtin import Builtin, recorded, run
from ..fusion.lowering import Uses
from ..fusion.observer import Observation, observer
from ..kernels import tuning
from .policy import reason_to_leave
from .program import Program, as_builtin

_ORDINARY = frozenset((*internals.ORDINARY_TYPES, internals.FakeTensor, int, float, bool))


@dataclass(frozen=True, eq=False)
class Region:
    program: Program
    uses: Uses
    operand_count: int  # the other arguments are options
    changing: tuple[int, ...]  # the operands that may be overwritten before the backward
    is_lone: bool  # one operation, which PyTorch could run as well
    device: torch.device
    operations: tuple[str, ...]
    line: str

    def repeating(self, results: Sequence[int]) -> "Region":
        """With these private results once more."""
        own = self.program.results
        program = replace(self.program, results=(*own, *(own[nth] for nth in results)))
        private = self.uses.private.union(range(len(own), len(program.results)))
        return replace(self, program=program, uses=self.uses._replace(private=private))

    @cached_property
    def _builtin(self) -> Builtin:
        return as_builtin(self.program, self.uses)

    @property
    def title(self) -> str:
        return f"{', '.join(self.operations)} at {self.line}"

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        operands, options = arguments[: self.operand_count], arguments[self.operand_count :]
        reason = reason_to_leave(self.device, self.is_lone and are_small(operands))
        if not _ORDINARY.issuperset(map(type, operands)):
            reason = "it has a tensor subclass"
        observe = observer.get()
        if reason:
            if observe:
                observe(Observation(self.title, (), None, reason, in_a_graph=True))
            return self.program(*arguments)
        if not observe:
            return self._run_fused(operands, options)
        token = observer.set(lambda seen: observe(self._as_part(seen)))
        try:
            return self._run_fused(operands, options)
        finally:
            observer.reset(token)

    def _as_part(self, seen: Observation) -> Observation:
        reason = seen.reason and re.sub(r" at <eval_with_key>\S*", "", seen.reason)  # a line of generated code
        return seen._replace(
            name=self.title if seen.call else f"a part of {self.title}", reason=reason, in_a_graph=True
        )

    def _run_fused(self, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and internals.any_requires_grad(*operands):
            # Our backward reads inputs where PyTorch's might have read only later values.
            unsafe = [place for place, x in enumerate(operands) if place in self.changing or _is_inference(x)]
            copied = filter(recorded(self._builtin, operands, options).schedule.may_save, unsafe) if unsafe else ()
            if copies := {place: operands[place].clone() for place in copied}:
                operands = tuple(copies.get(place, x) for place, x in enumerate(operands))
        return run(self._builtin, operands, options)


def _is_inference(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_inference()


def are_small(operands: Sequence[Any]) -> bool:
    return all(x.numel() * x.element_size() < tuning.ACCELERATE_MIN_BYTES for x in operands if isinstance(x, Tensor))
