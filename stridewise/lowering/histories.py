"""Where the graph that calls give autograd would differ from the plain function's, in a way that a user could see.

A value's *history* is the inputs to which it passes a gradient, by their indices.
"""

from collections.abc import Sequence

from ..formula.call import Call
from ..tensors.graph import BakedScalar, PendingWrite, StoredTensor, TensorGraph, Traced
from .splits import Source


class Histories:
    def __init__(
        self,
        graph: TensorGraph,
        results: Sequence[Traced],
        writes: Sequence[tuple[Traced, PendingWrite]],
        constant: frozenset[int],
    ) -> None:
        """The values of `writes` are numbered after the results. The inputs in `constant` need no gradient."""
        self._graph, self._constant = graph, constant
        self._kept: dict[int | None, frozenset[int]] = {}  # by each write: what its target keeps in its history anyway
        targets: dict[Traced, frozenset[int]] = {}
        for nth, (root, write) in enumerate(writes, len(results)):
            earlier, own = targets.get(root, frozenset([root.input_index])), graph.history(write.value.current.index)
            self._kept[nth], targets[root] = earlier if write.is_tracked else own, earlier | own
        tracked = [*results, *(write.value for _, write in writes if write.is_tracked)]
        has_backward = any(graph.history(x.value.index) - constant for x in tracked)
        self._overwritten = frozenset(root.input_index for root in targets if has_backward) - constant

    def by_node(self, outputs: Sequence[StoredTensor]) -> list[list[StoredTensor]]:
        """A backward runs the graphs of all of its inputs, and a write may have spoiled what one of those saved."""
        groups: dict[frozenset[int], list[StoredTensor]] = {}
        for y in outputs:
            groups.setdefault(self._graph.history(y.step) & self._overwritten, []).append(y)
        return list(groups.values())

    def unread(self, call: Call, operands: Sequence[Source], outputs: Sequence[StoredTensor]) -> list[list[int]]:
        """For each output, the part of its history that the call does not reach: cut off a `cat`, or overwritten."""
        return [
            sorted(
                self._graph.history(y.step).difference(
                    self._constant, self._kept.get(y.result, ()), *(self._of(operands[index]) for index in read)
                )
            )
            for y, read in zip(outputs, call.formula.histories(), strict=False)
        ]

    def _of(self, source: Source) -> frozenset[int]:
        if isinstance(source, BakedScalar):
            return frozenset()
        return self._graph.history(source.step) if isinstance(source, StoredTensor) else frozenset([source])
