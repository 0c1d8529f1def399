"""Where a graph of tensors is split: one call stores that step, and later ones read it as they read an input."""

from ..formula.shapes import dense_strides
from ..tensors.graph import Fixed, TensorGraph, Whole

_MAX_LOADS = 64  # behind one value

Source = Whole | Fixed | int  # a real tensor or a number; an int is the place of an input


class Splits:
    def __init__(self, graph: TensorGraph) -> None:
        self.graph = graph
        self.reasons: dict[int, str] = {}  # by step
        self._split_wide_values()

    def add(self, index: int, why: str) -> None:
        self.reasons[index] = f"{self.graph.described[index].origin} {why}"

    def is_stored(self, index: int) -> bool:
        return index in self.reasons or self.graph.steps[index].op in ("input", "torch")

    def stored(self, index: int) -> Whole:
        """The real tensor from which calls read a step."""
        step = self.graph.steps[index]
        if step.op in ("cat", "torch"):
            return Whole(index, (step.detail.by_torch if step.op == "cat" else step.detail).meta)
        meta = self.graph.described[index].meta
        if step.op != "input":  # in the step's own dtype, so that the split rounds nothing
            meta = meta._replace(strides=dense_strides(meta.shape), dtype=step.dtype)
        return Whole(index, meta)

    def source(self, whole: Whole) -> Source:
        step = self.graph.steps[whole.step]
        is_input = step.op == "input" and self.graph.varies(whole.step) and whole == self.stored(whole.step)
        return step.detail[0] if is_input else whole  # type: ignore[no-any-return]

    def _split_wide_values(self) -> None:
        loads: list[int] = []  # for each step, a bit for each distinct read of a stored tensor
        count = 0
        for index, (op, args, _, _) in enumerate(self.graph.steps):
            own = 0
            for arg in args:
                own |= loads[arg]
            fresh = own.bit_count() if op == "view" else 0  # a view reads the same tensors elsewhere
            if own.bit_count() > _MAX_LOADS and index in self.graph.described:
                self.add(index, f"reads more than {_MAX_LOADS} tensors and views")
            if self.is_stored(index) and self.graph.varies(index):
                fresh = 1
            loads.append(((1 << fresh) - 1) << count if fresh else own)
            count += fresh
