"""One region of a compiled graph, as it runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from .. import torch_internals as internals
from ..autograd.signatures import Bindings, bindable_signature
from ..cache import FOR_ALL_SIZES, Section
from ..fusion.builtin import Builtin, bound, run
from ..lowering.lower import Uses
from ..planning import tuning
from ..runtime.operands import autocast_dtypes
from ..runtime.stages import Bound
from ..torch_internals import is_any_autocast_enabled, is_intercepted
from .body import RegionBody, as_builtin
from .policy import Policy, current_policy
from .saved import saved_by_pytorch
from .worth import reason_against

_ORDINARY = frozenset((*internals.ORDINARY_TYPES, internals.FakeTensor, int, float, bool))
_LOOKUPS = ("getitem", "index_select", "gather", "take_along_dim", "embedding")

_identities: Section[object] = Section(4, FOR_ALL_SIZES)
_reasons: Section[str] = Section(1, FOR_ALL_SIZES)
_bound: Bindings[Bound] = Bindings()
_find_bound = _bound.find


@dataclass(frozen=True, eq=False)
class Region:
    body: RegionBody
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
        own = self.body.results
        body = replace(self.body, results=(*own, *(own[nth] for nth in results)))
        private = self.uses.private.union(range(len(own), len(body.results)))
        return replace(self, body=body, uses=self.uses._replace(private=private), is_lone=self.is_lone and not results)

    @cached_property
    def _builtin(self) -> Builtin:
        return as_builtin(self.body, self.uses)

    @property
    def title(self) -> str:
        return f"{', '.join(self.operations)} at {self.line}"

    @cached_property
    def _identity(self) -> object:
        """The same for the regions of identical layers, which are then bound once."""
        key = self._builtin, self.changing, self.shared, self.backwards, self.is_lone, self.device
        return _identities.find(key) or _identities.put(key, object())

    def run(self, *arguments: Any) -> Sequence[Tensor]:
        operands, options = arguments[: self.operand_count], arguments[self.operand_count :]
        policy = current_policy()
        key = self._identity, policy, is_grad_enabled(), is_any_autocast_enabled() and autocast_dtypes(), options
        if not is_intercepted() and (found := _find_bound(key, operands)):
            return found(operands)
        if (signatures := bindable_signature(operands)) is None:
            if self.reason_to_leave(policy, arguments):
                return self.body(*arguments)
            return run(self._builtin_for(operands, options), operands, options)

        def bind() -> Bound:
            body = self.body
            if self.reason_to_leave(policy, arguments):
                return lambda operands: body(*operands, *options)
            return bound(self._builtin_for(operands, options), operands, options, signatures)

        return _bound.find_or_bind(key, signatures, bind)(operands)

    def reason_to_leave(self, policy: Policy, arguments: tuple[Any, ...]) -> str | None:
        """Why PyTorch runs it, if it does."""
        operands, options = arguments[: self.operand_count], arguments[self.operand_count :]
        if not _ORDINARY.issuperset(map(type, operands)):
            return "it has a tensor subclass"
        if reason := policy.reason_to_leave(self.device, self.is_lone and are_small(operands)):
            return reason
        if not policy.weighs_costs:
            return None
        if len(self.operations) == 1 and self.operations[0] in _LOOKUPS:
            return "it is a lone lookup"
        # Costs grow alike with the sizes, so the first ones decide for all.
        builtin = self._builtin_for(operands, options)
        key = builtin, is_grad_enabled(), *[getattr(x, "requires_grad", None) for x in operands]
        if (found := _reasons.find(key)) is None:
            ways = (lambda *x: run(builtin, x, options)), (lambda *x: self.body(*x, *options))
            found = _reasons.put(key, reason_against(*ways, operands) or "")
        return found or None

    def _builtin_for(self, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Builtin:
        is_transformed = internals.is_transformed()  # then a tensor may need a gradient without saying so
        if not is_grad_enabled() or not (is_transformed or internals.any_requires_grad(*operands)):
            return self._builtin
        states = [(x.requires_grad, x.is_inference()) for x in operands if isinstance(x, Tensor)]
        key = is_transformed, is_any_autocast_enabled(), *states
        if key not in self._training:
            self._training[key] = as_builtin(self.body, self._uses_in_training(operands, options))
        return self._training[key]

    def _uses_in_training(self, operands: tuple[Any, ...], options: tuple[Any, ...]) -> Uses:
        """Our backward reads operands where PyTorch's may read only later values. Others may overwrite those."""
        tensors = {index: x for index, x in enumerate(operands) if isinstance(x, Tensor)}
        unsafe = self.changing.union(index for index, x in tensors.items() if x.is_inference())
        if internals.is_transformed() or not internals.saved_tensor_hooks_allowed():
            return self.uses._replace(exposed=unsafe | self.shared)
        for results in self.backwards if self.shared - unsafe else ():
            unsafe |= self.shared - saved_by_pytorch(self.body, operands, options, results)
        constant = frozenset(index for index, x in tensors.items() if not x.requires_grad)
        return self.uses._replace(exposed=unsafe, constant=constant) if unsafe else self.uses


def are_small(operands: Sequence[Any]) -> bool:
    return all(x.numel() * x.element_size() < tuning.ACCELERATE_MIN_BYTES for x in operands if isinstance(x, Tensor))
