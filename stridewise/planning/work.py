"""A call with its tensors laid out in memory: what the planner divides into launches."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..formula.call import Call
from ..formula.graph import INDEX, Formula, Graph, Value, subset
from ..formula.reductions import REDUCTIONS, for_evaluation, of_pieces
from ..formula.shapes import Shape, dense_strides, dimension_order, statistics_shape
from .packing import packed
from .space import VECTOR_BYTES, Axis, Dim, Port, Space, merged

_INDEX_ALIGNMENT_BYTES = 256  # an index has no address, so any would do


class Memory(NamedTuple):
    """Where a tensor's elements lie."""

    strides: Shape
    alignment: int = VECTOR_BYTES


class Placed(NamedTuple):
    port: Port
    strides: Shape  # over the work's shape

    def elements(self, shape: Shape) -> int:
        """How many it reaches in memory."""
        return 0 if self.port.is_index else math.prod(n for n, step in zip(shape, self.strides, strict=True) if step)


class Work(NamedTuple):
    formula: Formula  # with one step for each result, and one piece for each reduction
    shape: Shape
    reduced: tuple[int, ...]
    inputs: Mapping[tuple[int, int], Placed]  # those that it lacks are passed by value
    outputs: tuple[Placed, ...]

    @classmethod
    def of(cls, call: Call, memory: Sequence[Memory | None]) -> "Work":
        specs, count = call.inputs + call.outputs, len(call.inputs)

        def placed(tensor: int, nth: int, own: Memory) -> Placed:
            window, is_output = specs[tensor].window(nth, call.shape), tensor >= count
            is_statistic = is_output and bool(call.reduced) and (tensor - count, nth) not in call.varying.outputs
            port = Port(tensor, specs[tensor].dtype, is_output, own.alignment, window.offset(own.strides), is_statistic)
            return Placed(port, window.strides(own.strides))

        ports = {
            (tensor, nth): placed(tensor, nth, own)
            for tensor, own in enumerate(memory)
            if own
            for nth in specs[tensor].window_numbers
        }
        outputs = tuple(ports.pop(key) for key in list(ports) if key[0] >= count)
        formula = _simplified(call.formula, bool(call.reduced))
        for step in formula.steps:
            if step.op == "input" and step.detail[0] == INDEX:
                offset, strides = call.indices[step.detail[1]]
                port = Port(count, step.dtype, False, _INDEX_ALIGNMENT_BYTES, offset, is_index=True)
                ports[step.detail] = Placed(port, strides)
        return cls(formula, call.shape, call.reduced, ports, outputs)

    @property
    def scalars(self) -> tuple[int, ...]:
        return tuple(key[0] for key in self.formula.inputs if key not in self.inputs)

    @property
    def placed(self) -> list[Placed]:
        """Its ports, in the kernel's order."""
        return [self.inputs[key] for key in self.formula.inputs if key in self.inputs] + list(self.outputs)

    @property
    def statistics_shape(self) -> Shape:
        return statistics_shape(self.shape, self.reduced)

    def space(self, largest_tile: int) -> tuple[Formula, Space]:
        """Its dimensions in the order of its largest tensors, and its formula with interleaved windows packed."""
        formula, shape, (ports, strides) = self.formula, self.shape, zip(*self.placed, strict=True)
        if len({port.tensor for port in ports}) < len(ports):
            formula, ports, strides = packed(formula, self.scalars, ports, strides, shape)  # type: ignore[assignment]
        deciding = sorted(map(Placed, ports, strides), key=lambda x: (-x.elements(shape), not x.port.is_output))
        order = [dim for dim in dimension_order(shape, [own for _, own in deciding]) if shape[dim] > 1]
        dims: Axis = ()
        row: Axis = ()
        for in_row, run in itertools.groupby(order, lambda dim: dim - len(shape) in self.reduced):
            found = merged([Dim(shape[dim], tuple(own[dim] for own in strides)) for dim in run])
            dims, row = dims + found, row + found * in_row
        return formula, Space(tuple(ports), dims, formula.steps, row, largest_tile)

    def only(self, outputs: Sequence[int]) -> "Work":
        if list(outputs) == list(range(len(self.outputs))):
            return self
        return self.storing([self.formula.results[nth][0] for nth in outputs], [self.outputs[nth] for nth in outputs])

    def storing(self, steps: Sequence[int], outputs: Sequence[Placed]) -> "Work":
        """The work that gives these steps of its formula."""
        formula = self.formula._replace(results=tuple((step,) for step in steps))
        return self._replace(formula=subset(formula, range(len(steps))), outputs=tuple(outputs))

    def reading(self, stored: Mapping[int, Placed]) -> "Work":
        """The work that loads these steps of its formula."""
        graph = Graph()
        loaded = {index: graph.input(port.tensor, port.dtype) for index, (port, _) in stored.items()}
        return self.replacing(graph, loaded, list(stored.values()))

    def replacing(self, graph: Graph, replacements: Mapping[int, Value], scratch: Sequence[Placed]) -> "Work":
        """With values of a new graph, which may read these scratch tensors, in place of some steps."""
        formula = graph.rewritten(self.formula, lambda index, _: replacements.get(index))
        read = {(port.tensor, 0): Placed(Port(port.tensor, port.dtype, False), strides) for port, strides in scratch}
        return self._replace(formula=formula, inputs={**self.inputs, **read})


def moving_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Those of a dense tensor, broadcast along its dimensions of size 1."""
    return tuple(stride * (size > 1) for size, stride in zip(shape, dense_strides(shape, order), strict=True))


def _simplified(formula: Formula, has_rows: bool) -> Formula:
    formula = for_evaluation(formula)
    formula = formula._replace(results=tuple((step,) for steps in formula.results for step in steps))
    if not any(step.op in (*REDUCTIONS, "index") for step in formula.steps):
        return formula
    graph = Graph()

    def simpler(index: int, values: Sequence[Value]) -> Value | None:
        step = formula.steps[index]
        if step.op in REDUCTIONS:
            return of_pieces(step.op, [values[x] for x in step.args], has_rows)
        return graph.add(step._replace(op="input")) if step.op == "index" else None

    return graph.rewritten(formula, simpler)
