"""Where a graph of tensors is split: one call stores that step, and later ones read it as they read an input."""

from ..formula.shapes import dense_strides
from ..tensors.graph import BakedScalar, StoredTensor, TensorGraph

Source = StoredTensor | BakedScalar | int  # a real tensor or a number; an int is the index of an input


class Splits:
    def __init__(self, graph: TensorGraph) -> None:
        self.graph = graph
        self.reasons: dict[int, str] = {}  # by step

    def add(self, index: int, why: str) -> None:
        self.reasons[index] = f"{self.graph.described[index].origin} {why}"

    def is_stored(self, index: int) -> bool:
        return index in self.reasons or self.graph.steps[index].op in ("input", "torch")

    def is_computed(self, index: int) -> bool:
        """Whether it takes more than a view or a cast of a stored step."""
        while not self.is_stored(index) and self.graph.steps[index].op in ("view", "cast"):
            index = self.graph.steps[index].args[0]
        return not self.is_stored(index)

    def stored(self, index: int) -> StoredTensor:
        """The real tensor from which calls read a step."""
        step = self.graph.steps[index]
        if step.op in ("cat", "torch"):
            return StoredTensor(index, (step.detail.by_torch if step.op == "cat" else step.detail).meta)
        meta = self.graph.described[index].meta
        if step.op != "input":  # in the step's own dtype, so that the split rounds nothing
            meta = meta._replace(strides=dense_strides(meta.shape), dtype=step.dtype)
        return StoredTensor(index, meta)

    def source(self, tensor: StoredTensor) -> Source:
        step = self.graph.steps[tensor.step]
        is_input = step.op == "input" and self.graph.varies(tensor.step) and tensor == self.stored(tensor.step)
        return step.detail[0] if is_input else tensor  # type: ignore[no-any-return]
