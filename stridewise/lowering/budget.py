"""Estimate a call's time to compile while its steps are collected, and choose where to cut one that is too large.

Costs are in the units of `code_size`, of which about 4,000 take a second. They are those of the call's backward, which
is the larger kernel: it repeats the formula beside its derivative, and writes a gradient for each input.
"""

from typing import NamedTuple

from ..formula.graph import Step
from ..formula.primitives import PRIMITIVES
from ..formula.reductions import REDUCTIONS
from ..planning.code_size import code_size

_MAX_COST = 12_288  # which also keeps a kernel's parameters within 4 KB
_OUTPUT_COST, _INPUT_COST, _REDUCTION_COST = 80, 160, 900  # of each window, or each copy of a reduction


class OverBudget(Exception):
    pass


class _Size(NamedTuple):
    inputs: int = 0  # windows
    operations: int = 0
    code: int = 0


class _Cut(NamedTuple):
    step: int  # that an earlier call could store
    left: _Size  # of the call that reads it
    bypasses: int  # other computed steps that this call would still read


class Budget:
    """Steps are added from the outputs back, each with the number of copies that pieces and windows make of it."""

    def __init__(self, output_windows: int) -> None:
        self.outputs, self.size = output_windows, _Size()
        self.has_sums = False  # whether a step is broadcast, so that the backward sums a gradient
        self.cuts: list[_Cut] = []

    def add(self, step: Step, copies: int, is_loaded: bool) -> None:
        inputs, operations, code = self.size
        if is_loaded:
            inputs += copies
        else:
            operations += copies * (step.op in PRIMITIVES)
            code += copies * (_REDUCTION_COST if step.op in REDUCTIONS else 2 * code_size([step]))
        self.size = _Size(inputs, operations, code)
        if self._cost(self.size) > _MAX_COST and (self.cuts or self.outputs > 1):  # or else nothing would help
            raise OverBudget

    def offer_cut(self, index: int, windows: int, bypasses: int) -> None:
        """Before that step is added. `windows` are the reads that still wait, its own included."""
        self.cuts.append(_Cut(index, self.size._replace(inputs=self.size.inputs + windows), bypasses))

    def best_cut(self, only_clean: bool) -> int | None:
        """The narrowest one that leaves a call worth its launch, with room to spare. Nothing bypasses a clean one."""

        def misfit(cut: _Cut) -> int:
            return max(0, _MAX_COST // 5 - (cost := self._cost(cut.left)), cost - _MAX_COST * 4 // 5)

        cuts = sorted(self.cuts, key=lambda cut: (misfit(cut), cut.bypasses, cut.step))
        return next((cut.step for cut in cuts if not (only_clean and (misfit(cut) or cut.bypasses))), None)

    def _cost(self, size: _Size) -> int:
        # For each load and store, Triton searches all that is connected to it. The loop of a sum connects everything.
        searching = 3 * (size.inputs + self.outputs) * size.operations if self.has_sums else 0
        return size.inputs * _INPUT_COST + self.outputs * _OUTPUT_COST + size.code + searching
