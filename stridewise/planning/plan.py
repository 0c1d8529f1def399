"""A call's launches, computed from shapes, strides and alignments alone."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..formula.call import Call, resized
from ..formula.dtypes import compute_dtype
from ..formula.graph import Formula, Graph, Value
from ..formula.reductions import REDUCTIONS
from ..formula.shapes import dimension_order, row_shape
from .arguments import Geometry, geometry, program_axis
from .choice import choose_finish, choose_map, choose_sum, is_worth_its_partial_sums
from .passes import Pass, passes
from .row_choice import choose_rows
from .space import LARGEST_TILE, Axis, Dim, Port, Space, is_constant, length, merged
from .tiling import Tiling
from .work import Memory, Placed, Work, moving_strides

H100_MULTIPROCESSORS = 132  # assumed where there is no GPU to ask


class Launch(NamedTuple):
    formula: Formula
    scalars: tuple[int, ...]  # the operands that are passed by value
    space: Space
    tiling: Tiling
    geometry: Geometry
    passes: tuple[Pass, ...] = ()

    @property
    def bytes(self) -> int:
        """What it reads and writes, counting each element once and no partial sums."""
        return sum(map(self.space.bytes, range(len(self.space.ports))))

    @property
    def access_bytes(self) -> int:
        """The narrowest access to a large tensor."""
        space = self.space
        widths = {port: min(self.tiling.access_width(space, port), space.thread_elements) for port in space.large}
        return min(width * space.ports[port].dtype.itemsize for port, width in widths.items())


class Plan(NamedTuple):
    launches: tuple[Launch, ...] = ()
    scratch: tuple[tuple[int, torch.dtype], ...] = ()  # sizes and dtypes
    bytes: int = 0  # that the launches read and write, counting an element once in each
    floor_bytes: int = 0  # each input read once and each output written once


def plan(call: Call, memory: Sequence[Memory | None], multiprocessors: int, largest_tile: int = LARGEST_TILE) -> Plan:
    """`memory` describes the operands, None for those passed by value, and then the outputs.

    No tile has more than `largest_tile` elements.
    """
    if 0 in call.shape:
        return Plan()
    planner, work = _Planner(len(memory), multiprocessors, largest_tile), Work.of(call, memory)
    planner.add(work)
    floor = sum(placed.elements(work.shape) * placed.port.dtype.itemsize for placed in work.placed)
    return Plan(tuple(planner.launches), tuple(planner.scratch), planner.bytes, floor)


class _Planner:
    def __init__(self, tensors: int, multiprocessors: int, largest_tile: int) -> None:
        self.largest_tile = largest_tile
        self.tensors, self.multiprocessors, self.bytes = tensors, multiprocessors, 0
        self.launches: list[Launch] = []
        self.scratch: list[tuple[int, torch.dtype]] = []

    def add(self, work: Work) -> None:
        statistics = [nth for nth, (port, _) in enumerate(work.outputs) if port.is_statistic]
        elements = [nth for nth in range(len(work.outputs)) if nth not in statistics]
        if any(step.op in REDUCTIONS for step in work.formula.steps):
            return self._add_reductions(work.only(elements + statistics))
        if elements:
            self._add_map(work.only(elements)._replace(reduced=()))
        if statistics:
            work = work.only(statistics)
            outputs = tuple(Placed(port._replace(is_statistic=False), strides) for port, strides in work.outputs)
            self._add_map(work._replace(shape=work.statistics_shape, reduced=(), outputs=outputs))

    def _add_map(self, work: Work) -> None:
        formula, space = work.space(self.largest_tile)
        tiling = choose_sum(space, self.multiprocessors) if space.summed else choose_map(space)
        if not is_worth_its_partial_sums(space, tiling):
            worst = space.ports[max(space.summed, key=tiling.partial_elements)].tensor
            apart = [nth for nth, (port, _) in enumerate(work.outputs) if port.tensor == worst]
            if others := [nth for nth in range(len(work.outputs)) if nth not in apart]:
                # No tile sums this output together with the others. A pass of its own is cheaper than large scratch.
                self._add_map(work.only(apart))  # first, since the others may overwrite what it reads
                return self._add_map(work.only(others))
        self._launch(formula, work.scalars, space, tiling)

    def _add_reductions(self, work: Work) -> None:
        """Its statistics come after its other outputs."""
        if summed := [nth for nth, placed in enumerate(work.outputs) if _is_summed_statistic(placed, work)]:
            return self._add_summed_statistics(work, summed)
        formula, space = work.space(self.largest_tile)
        has_elements = not work.outputs[0].port.is_statistic
        picking = _picking_passes(formula, work) if len(space.reduced) == 1 else passes(formula)
        reads = sum(row_pass.position is None for row_pass in picking) + has_elements
        tiling = choose_rows(space, reads, self.multiprocessors)
        if tiling and not tiling.shares_rows:
            return self._launch(formula, work.scalars, space, tiling, picking if tiling.walks else passes(formula))
        if not has_elements:
            return self._add_shared_rows(work)
        steps = [index for index, step in enumerate(work.formula.steps) if step.op in REDUCTIONS]
        stored = {index: self._statistic(work, work.formula.steps[index].dtype) for index in steps}
        statistics = [nth for nth, (port, _) in enumerate(work.outputs) if port.is_statistic]
        results = [work.formula.results[nth][0] for nth in statistics]
        self.add(work.storing([*results, *stored], [*(work.outputs[nth] for nth in statistics), *stored.values()]))
        self.add(work.reading(stored).only(range(len(work.outputs) - len(statistics))))

    def _add_summed_statistics(self, work: Work, summed: Sequence[int]) -> None:
        """Each row stores its own, and another launch adds them up."""
        stored = {nth: self._statistic(work, compute_dtype(work.outputs[nth].port.dtype)) for nth in summed}
        self.add(work._replace(outputs=tuple(stored.get(nth, placed) for nth, placed in enumerate(work.outputs))))
        graph = Graph()
        for nth, placed in stored.items():
            copy = graph.finish([[graph.input(placed.port.tensor, placed.port.dtype)]])
            scratch = Placed(Port(placed.port.tensor, placed.port.dtype, False), placed.strides)
            self.add(work._replace(formula=copy, inputs={copy.inputs[0]: scratch}, outputs=(work.outputs[nth],)))

    def _add_shared_rows(self, work: Work) -> None:
        """For statistics alone. Programs reduce parts of each row, and a second launch reduces their results."""
        first, *later = passes(work.formula)
        steps, count = [term.step for term in first.terms], math.prod(work.statistics_shape)
        dtypes = [work.formula.steps[step].dtype for step in steps]
        partial = work.storing(steps, parts := [self._statistic(work, dtype) for dtype in dtypes])
        formula, space = partial.space(self.largest_tile)
        tiling = choose_rows(space, 1, self.multiprocessors)
        if not (tiling and tiling.shares_rows):  # the tensors that this pass reads lie otherwise
            self.add(partial)
            return self.add(work.reading(dict(zip(steps, parts, strict=True))))
        self.scratch[-len(steps) :] = [(count * tiling.chunks, dtype) for dtype in dtypes]
        self.bytes += (tiling.chunks - 1) * count * sum(dtype.itemsize for dtype in dtypes)
        tiles, chunks, *batch = program_axis(tiling, len(space.ports))
        chunks = Dim(chunks.size, tuple(count * port.is_statistic for port in space.ports))
        self._launch(formula, partial.scalars, space, tiling, passes(formula), (tiles, chunks, *batch))

        stored = {step: self._statistic(work, dtype) for step, dtype in zip(steps, dtypes, strict=True) if later}
        rest = work.storing(steps, list(stored.values())) if later else work
        self.add(_over_parts(rest, [Placed(port, (count, *strides)) for port, strides in parts], tiling.chunks))
        if later:
            self.add(work.reading(stored))

    def _statistic(self, work: Work, dtype: torch.dtype) -> Placed:
        """A scratch tensor with one element for each row, in the order of the work's tensors."""
        shape = work.statistics_shape
        order = dimension_order(work.shape, [strides for _, strides in work.placed])
        return Placed(self._scratch(math.prod(shape), dtype)._replace(is_statistic=True), moving_strides(shape, order))

    def _scratch(self, count: int, dtype: torch.dtype) -> Port:
        self.scratch.append((count, dtype))
        return Port(self.tensors + len(self.scratch) - 1, dtype, is_output=True)

    def _launch(
        self,
        formula: Formula,
        scalars: tuple[int, ...],
        space: Space,
        tiling: Tiling,
        row_passes: tuple[Pass, ...] = (),
        programs: Axis = (),
    ) -> None:
        """Each sum that the launch cannot complete goes to a scratch tensor, and further launches sum those."""
        programs, ports = programs or program_axis(tiling, len(space.ports)), list(space.ports)
        self.bytes += sum(map(space.bytes, range(len(ports))))
        unfinished: dict[Axis, list[tuple[Port, Port]]] = {}  # sums of one geometry share a launch
        for port in space.summed:
            if count := tiling.partial_elements(port):
                scratch = self._scratch(count, compute_dtype(ports[port].dtype))
                self.bytes += 2 * count * scratch.dtype.itemsize
                tiling, programs, dims = _redirect(tiling, programs, port)
                unfinished.setdefault(dims, []).append((scratch._replace(is_output=False), ports[port]))
                ports[port] = scratch
        space = dataclasses.replace(space, ports=tuple(ports)) if unfinished else space
        self.launches.append(Launch(formula, scalars, space, tiling, geometry(space, tiling, programs), row_passes))
        self.launches += [_finish(dims, sums) for dims, sums in unfinished.items()]


def _is_summed_statistic(placed: Placed, work: Work) -> bool:
    return placed.port.is_statistic and placed.elements(work.shape) < math.prod(work.statistics_shape)


def _picking_passes(formula: Formula, work: Work) -> tuple[Pass, ...]:
    moving = (key for key, (_, strides) in work.inputs.items() if any(strides[dim] for dim in work.reduced))
    indices = ((key, strides) for key, (port, strides) in work.inputs.items() if port.is_index and not port.start)
    counting = (key for key, strides in indices if strides == moving_strides(row_shape(work.shape, work.reduced)))
    return passes(formula, frozenset(moving), frozenset(counting))


def _over_parts(work: Work, parts: Sequence[Placed], count: int) -> Work:
    """Work of one pass, with the results of `count` parts of each row in place of its elements."""
    graph, ((terms, _),) = Graph(), passes(work.formula)
    loaded = [graph.input(port.tensor, port.dtype) for port, _ in parts]
    totals: list[Value] = []
    for nth, (term, part) in enumerate(zip(terms, loaded, strict=True)):
        if term.kind == "count":
            totals.append(part.apply("sum"))
        elif term.kind == "centre":
            highest, mean = part.apply("amax"), (part * loaded[nth - 1]).apply("sum") / totals[-1]
            totals.append(highest.equals(part.apply("amin")).where(highest, mean))
        elif term.kind == "squares":  # each sum is measured from its own centre
            gap = loaded[nth - 1] - totals[-1]
            totals.append((part + gap * gap * loaded[nth - 2]).apply("sum"))
        elif term.kind in REDUCTIONS:
            totals.append(part.apply(term.kind))
        else:  # each sum is measured from its own peak
            totals.append((part * (loaded[nth - 1] - totals[-1]).apply(term.kind)).apply("sum"))
    shape = (count, *work.statistics_shape)
    inputs = {key: Placed(port, (0, *strides)) for key, (port, strides) in work.inputs.items()}
    outputs = tuple(Placed(port, (0, *strides)) for port, strides in work.outputs)
    work = work._replace(shape=shape, reduced=(-len(shape),), inputs=inputs, outputs=outputs)
    return work.replacing(graph, {term.step: total for term, total in zip(terms, totals, strict=True)}, parts)


def _finish(dims: Axis, sums: Sequence[tuple[Port, Port]]) -> Launch:
    """`dims` has the strides of any one scratch tensor and its output."""
    graph, (scratches, outputs) = Graph(), zip(*sums, strict=True)
    identity = graph.finish([[graph.input(nth, scratch.dtype)] for nth, scratch in enumerate(scratches)])
    each = tuple(Dim(size, tuple(stride for stride in pair for _ in sums)) for size, pair in dims)
    space = Space((*scratches, *outputs), each)
    tiling = choose_finish(space)
    return Launch(identity, (), space, tiling, geometry(space, tiling, program_axis(tiling, len(space.ports))))


def _redirect(tiling: Tiling, programs: Axis, port: int) -> tuple[Tiling, Axis, Axis]:
    """Give a port the strides of a dense scratch tensor. Also returns the space that finishes its sum."""
    tiles, chunks, batch, kept = programs[:1], programs[1:2], programs[2:], tiling.kept_x_dims(port)
    stored = [
        *(tiling.x_axis if kept is None else kept),
        *(() if (sums_over_y := is_constant(tiling.y_axis, port)) else tiling.y_axis),
        *(() if kept is None else tiles),
        *(chunks if sums_over_y else ()),
        *batch,
    ]
    if stored[0].strides[port]:  # Side by side, the output's dimensions merge, and more sums share a finishing kernel.
        stored.sort(key=lambda dim: not dim.strides[port])
    steps = {id(dim): length(stored[:nth]) for nth, dim in enumerate(stored)}

    def moved(axis: Axis) -> Axis:
        return tuple(Dim(dim.size, resized(dim.strides, port, steps.get(id(dim), 0))) for dim in axis)

    tiling = tiling._replace(batch=moved(batch), y_axis=moved(tiling.y_axis), x_axis=moved(tiling.x_axis))
    return tiling, moved(programs), merged([Dim(dim.size, (steps[id(dim)], dim.strides[port])) for dim in stored])
