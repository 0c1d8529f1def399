"""Results have the plain function's graph.

The caller can see a tensor that the function returns or writes, and can ask for its gradient or hook it.
So if later steps pass a gradient through such a tensor, they read the real one, in a call of their own.
"""

from collections.abc import Sequence
from typing import Any

from ..tensors.graph import TensorGraph, Traced
from .builder import Builder, Visible


def _read_again(builder: Builder, wanted: Sequence[int]) -> list[Visible]:
    """Of these results and of the written inputs, those whose last values a later call may differentiate."""
    results = [builder.values[slot] for slot in wanted]
    roots = [x.root for x in results] + [root for root, _ in builder.graph.writes]
    found = []
    for slot, x in enumerate(builder.values):
        if not isinstance(x, Traced):
            continue
        is_written = bool(x.written)
        if x.root.written and not any(write.is_tracked for write in x.root.written):
            continue
        if is_written or (slot in wanted and not x.is_input):
            since = builder.last_change(slot)
            if builder.graph.history(x.value.index) and builder.differentiates(x.root, since):
                own = (nth for nth, root in enumerate(roots) if root is x.root)
                found.append(Visible(slot, since, tuple(nth for nth in own if not is_written or nth >= len(results))))
    return found


def with_visible(builder: Builder, inputs: Sequence[Any], wanted: Sequence[int], constant: frozenset[int]) -> Builder:
    """One whose graph reads those real tensors. The inputs in `constant` need no gradient."""
    graph = builder.graph
    visible = [x for x in _read_again(builder, wanted) if graph.history(builder.values[x.slot].value.index) - constant]
    if not visible:
        return builder
    # Equal values share their steps, so only a graph that tells these tensors apart shows which of them are passed.
    trial = Builder(builder.node, inputs, builder.grad, visible)
    passed = _differentiated(trial.graph, [trial.values[slot] for slot in wanted])
    needed = [x for x in visible if trial.real_steps[x.slot] in passed]
    return trial if needed == visible else Builder(builder.node, inputs, builder.grad, needed) if needed else builder


def _differentiated(graph: TensorGraph, results: Sequence[Traced]) -> set[int]:
    """The steps through which the results and the writes pass a gradient."""
    written = (write.value for _, write in graph.writes if write.is_tracked)
    tracked = (x for x in (*results, *written) if all(view.is_tracked for view in x.views))
    return graph.differentiated(x.as_view_of_root().step for x in tracked if not x.root.is_input)
