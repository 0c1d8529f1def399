"""Find the products that only heads read (formula/heads.py), and move each into its readers."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from ..formula.call import Call
from ..formula.chunks import has_separate_rows
from ..formula.heads import Factors, Head, product, reads_whole_rows
from ..formula.reductions import REDUCTIONS
from ..tensors.graph import TensorGraph
from .scheduling import Task
from .splits import Source

_MAX_READERS = 3  # of one product, which each compute it again


def summed_rows(graph: TensorGraph, results: Collection[int]) -> int | None:
    """The step with a value for each row of some logits, if the results get their gradient only through its sum."""
    if not any(step.op == "torch" and step.detail.function is product for step in graph.steps):
        return None
    live = graph.differentiated(results)
    logits = {index for index in live if graph.classes(index)}
    behind_rows: set[int] = set()  # the steps that come after a reduction of logits
    totals = []
    for index in sorted(live - logits):
        args = graph.arguments(index)
        if not (logits.isdisjoint(args) and behind_rows.isdisjoint(args)):
            behind_rows.add(index)
            totals += [index] if graph.steps[index].op in REDUCTIONS and logits.isdisjoint(args) else []
    if not totals or graph.steps[totals[0]].op != "sum" or math.prod(graph.described[totals[0]].meta.shape) != 1:
        return None
    (terms,) = graph.steps[totals[0]].args
    others = graph.differentiated(results, avoiding=totals[0])
    return terms if terms in graph.described and terms not in others and others.isdisjoint(logits) else None


def with_heads(tasks: Sequence[Task], results: Collection[Source], summed: int | None, is_one: bool) -> list[Task]:
    """`summed` is from `summed_rows`, and `is_one` says that only one result passes a gradient."""
    readers: dict[Source, list[Task]] = defaultdict(list)
    for task in tasks:
        for source in dict.fromkeys(task.operands):
            readers[source].append(task)
    products: dict[Source, Task] = {
        y: task
        for task in tasks
        if task.work is product and (y := task.outputs[0]) not in results and len(readers[y]) <= _MAX_READERS
        if all(_is_a_head(reader, y) for reader in readers[y])
    }
    return [
        task if products.keys().isdisjoint(task.operands) else _as_head(task, products, summed, is_one)
        for task in tasks
        if task.outputs[0] not in products
    ]


def _is_a_head(task: Task, logits: Source) -> bool:
    call = task.work
    if not (isinstance(call, Call) and has_separate_rows(call)):
        return False
    return all(reads_whole_rows(call, index) for index, source in enumerate(task.operands) if source == logits)


def _as_head(task: Task, products: dict[Source, Task], summed: int | None, is_one: bool) -> Task:
    call, positions = task.work, dict[Source, int]()
    assert isinstance(call, Call)

    def position(source: Source) -> int:
        return positions.setdefault(source, len(positions))

    sources = [Factors(*map(position, products[x].operands)) if x in products else position(x) for x in task.operands]
    is_summed = [task.outputs[y].step for y in call.branches] == [summed]
    return task._replace(work=Head(call.prepared(), tuple(sources), is_summed, is_one), operands=tuple(positions))
