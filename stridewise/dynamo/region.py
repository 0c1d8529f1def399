"""One region of a compiled graph, as it runs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..fusion.builtin import Builtin, run
from ..lowering.lower import Uses
from ..planning import tuning
from ..runtime.observer import Observation, observer
from .policy import reason_to_leave
from .program import Program, as_builtin
from .saved import saved_by_pytorch

_ORDINARY = frozenset((*internals.ORDINARY_TYPES, internals.FakeTensor, int, float, bool))


@dataclass(frozen=True, eq=False)
class Region:
    program: Program
    uses: Uses
    operand_count: int  # the other arguments are options
    changing: frozenset[int]  # the operands that a later node may overwrite
    shared: frozenset[int]  # those that code outside the graph can reach
    backwards: frozenset[frozenset[int]]  # for each backward that may reach it, the results that get a gradient
    is_lone: bool  # one operation, which PyTorch could run as well
    device: torch.device
    operations: tuple[str, ...]
    line: str
    _training: dict[Any, Builtin] = field(default_factory=dict, init=False)  # by what autograd makes of the operands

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
        is_transformed = internals.is_transformed()  # then a tensor may need a gradient without saying so
        if not torch.is_grad_enabled() or not (is_transformed or internals.any_requires_grad(*operands)):
            return run(self._builtin, operands, options)
        states = [(x.requires_grad, x.is_inference()) for x in operands if isinstance(x, Tensor)]
        key = is_transformed, internals.is_any_autocast_enabled(), *states
        if (builtin := self._training.get(key)) is None:
            builtin = self._training[key] = as_builtin(self.program, self._uses_in_training(operands, options))
        return run(builtin, operands, options)

    def _uses_in_training(self, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Uses:
        """Our backward reads operands where PyTorch's may read only later values. Others may overwrite those."""
        tensors = {place: x for place, x in enumerate(operands) if isinstance(x, Tensor)}
        unsafe = self.changing.union(place for place, x in tensors.items() if x.is_inference())
        if internals.is_transformed() or not internals.saved_tensor_hooks_allowed():
            return self.uses._replace(exposed=unsafe | self.shared)
        for results in self.backwards if self.shared - unsafe else ():
            unsafe |= self.shared - saved_by_pytorch(self.program, operands, options, results)
        constant = frozenset(place for place, x in tensors.items() if not x.requires_grad)
        return self.uses._replace(exposed=unsafe, constant=constant) if unsafe else self.uses


def are_small(operands: Sequence[Any]) -> bool:
    return all(x.numel() * x.element_size() < tuning.ACCELERATE_MIN_BYTES for x in operands if isinstance(x, Tensor))
