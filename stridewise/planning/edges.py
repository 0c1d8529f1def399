"""Divide a call with lookups (formula/edges.py) into launches. edge_launch.py lays out each."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from ..formula.call import Call, Spec, resized
from ..formula.dtypes import compute_dtype
from ..formula.edges import axes_of, copying
from ..formula.shapes import Shape, dense_strides, dimension_order
from . import edge_launch
from .edge_launch import EdgeLaunch, EdgePort, EdgeWork, launches_for
from .space import Axis, Dim, Port, merged
from .tiling import ceil_div
from .work import Memory, Work

_MAX_HELD_COLUMNS = 8192


class PartialSums(NamedTuple):
    """An output that is summed over the edges gets a sum for each run, which an ordinary call then adds up."""

    scratch: int
    output: int
    call: Call


class EdgePlan(NamedTuple):
    """Its tensors are the call's operands and outputs, the keys and order of each sorted index, and the scratch."""

    launches: tuple[EdgeLaunch, ...]
    sorted: tuple[int, ...]  # operands
    scratch: tuple[tuple[int, torch.dtype], ...]
    sums: tuple[PartialSums, ...]


class _Group(NamedTuple):
    """Outputs that share a launch."""

    sorted_by: int | None  # the index, among the operands
    summed: frozenset[int]  # the axes that must be the tile's columns
    outputs: tuple[int, ...]


class _Misfit(Exception):
    pass


def plan_edges(call: Call, memory: Sequence[Memory | None]) -> EdgePlan | None:
    """None if the kernel cannot hold its rows, or cannot make one of its sums."""
    try:
        return _Planner(call, memory).plan()
    except _Misfit:
        return None


def _within_a_row(spec: Spec, memory: Memory | None) -> Memory | None:
    return memory._replace(strides=resized(memory.strides, spec.lookup.dim, 0)) if memory and spec.lookup else memory


class _Planner:
    def __init__(self, call: Call, memory: Sequence[Memory | None]) -> None:
        self.call, self.memory, self.specs = call, memory, call.inputs + call.outputs
        self.work = Work.of(call, list(map(_within_a_row, self.specs, memory)))
        self.edges = [axis for axis, _ in axes_of(call) or ()]
        self.features = [axis for axis, size in enumerate(call.shape) if size > 1 and axis not in self.edges]
        self.reduced = frozenset(axis for axis in self.features if axis - len(call.shape) in call.reduced)
        self.sorted = list(dict.fromkeys(spec.lookup.operand for spec in call.outputs if spec.lookup))
        self.scratch: list[tuple[int, torch.dtype]] = []
        self.sums: list[PartialSums] = []

    def plan(self) -> EdgePlan:
        """Outputs share a launch if they are scattered by one index or none, and summed over the same axes or none."""
        groups: list[_Group] = []
        for new in sorted(
            map(self._alone, range(len(self.work.outputs))), key=lambda x: (x.sorted_by is None, not x.summed)
        ):
            for nth, (index, summed, outputs) in enumerate(groups):
                if new.sorted_by in (None, index) and (new.summed == summed or not (new.summed and summed)):
                    groups[nth] = _Group(index, summed or new.summed, tuple(sorted(outputs + new.outputs)))
                    break
            else:
                groups.append(new)
        launches = [launch for group in groups for launch in launches_for(self._work(group), self._scratch)]
        return EdgePlan(tuple(launches), tuple(self.sorted), tuple(self.scratch), tuple(self.sums))

    def _port(self, port: Port, strides: Shape) -> EdgePort:
        spec, memory = self.specs[port.tensor], self.memory[port.tensor]
        if spec.lookup and memory and not port.is_index:
            return EdgePort(port, strides, spec.lookup, memory.strides[spec.lookup.dim], spec.shape[spec.lookup.dim])
        is_still = bool(self.edges) and not any(strides[axis] for axis in self.edges)
        return EdgePort(port, strides, sums_run=port.is_output and is_still)

    def _alone(self, nth: int) -> _Group:
        output = self._port(*self.work.outputs[nth])
        if output.sums_run:
            return _Group(None, frozenset(), (nth,))
        summed = frozenset(axis for axis in self.features if not output.strides[axis])
        summed -= self.reduced if output.port.is_statistic else frozenset()
        if (summed and self.reduced) or not (output.lookup or all(output.strides[axis] for axis in self.edges)):
            raise _Misfit
        return _Group(output.lookup.operand if output.lookup else None, summed, (nth,))

    def _work(self, group: _Group) -> EdgeWork:
        work, shape, held = self.work.only(group.outputs), self.call.shape, group.summed or self.reduced
        ports = [self._port(*placed) for placed in work.placed]
        run_length = edge_launch.RUN_EDGES if group.sorted_by is not None or any(x.sums_run for x in ports) else 1
        runs = ceil_div(math.prod(shape[axis] for axis in self.edges), run_length)
        for nth, output in enumerate(group.outputs, len(ports) - len(group.outputs)):
            ports[nth] = self._partial_sums(ports[nth].port, output, runs) if ports[nth].sums_run else ports[nth]

        def dims(axes: Sequence[int]) -> Axis:
            return merged([Dim(shape[axis], tuple(x.strides[axis] for x in ports)) for axis in axes])

        deciding = sorted(ports, key=lambda x: -sum(bool(x.strides[axis]) for axis in self.features))
        order = [axis for axis in dimension_order(shape, [x.strides for x in deciding]) if axis in self.features]
        columns, lanes = dims([axis for axis in order if axis in held]), dims([x for x in order if x not in held])
        if len(columns) > 1 or (columns and columns[0].size > _MAX_HELD_COLUMNS):
            raise _Misfit
        column, *others = (*columns, *lanes) or (Dim(1, (0,) * len(ports)),)
        read = [x.lookup.operand for x in ports if x.lookup and not x.port.is_output]
        indices = {index: None if index == group.sorted_by else self._index(index, index) for index in read}
        axes = dims(self.edges), tuple(others), column, bool(held)
        own = EdgeWork(work.formula, work.scalars, ports, *axes, run_length, indices)
        if group.sorted_by is None:
            return own
        keys = len(self.specs) + 2 * self.sorted.index(group.sorted_by)
        return own._replace(keys=self._index(keys, group.sorted_by), order=Port(keys + 1, torch.int64, is_output=False))

    def _partial_sums(self, port: Port, nth: int, runs: int) -> EdgePort:
        whole = self.work.statistics_shape if port.is_statistic else self.call.shape
        shape = resized(
            tuple(1 if axis in self.edges else size for axis, size in enumerate(whole)), self.edges[0], runs
        )
        spec = Spec(shape, dense_strides(shape), compute_dtype(port.dtype))
        scratch, output = self._scratch(math.prod(shape), spec.dtype), self.specs[port.tensor]
        window = output.window(sum(x.port.tensor == port.tensor for x in self.work.outputs[:nth]), self.call.shape)
        adding = replace(copying(spec, spec.dtype, self.call.device), outputs=(output._replace(windows=(window,)),))
        self.sums.append(PartialSums(scratch.tensor, port.tensor - len(self.call.inputs), adding.prepared()))
        own = tuple(x if axis in self.features and shape[axis] > 1 else 0 for axis, x in enumerate(spec.strides))
        scratch = scratch._replace(is_statistic=port.is_statistic)
        return EdgePort(scratch, own, row_stride=spec.strides[self.edges[0]], sums_run=True)

    def _scratch(self, count: int, dtype: torch.dtype) -> Port:
        self.scratch.append((count, dtype))
        return Port(len(self.specs) + 2 * len(self.sorted) + len(self.scratch) - 1, dtype, is_output=True)

    def _index(self, tensor: int, like: int) -> Port:
        """An index, or its sorted keys, which have the dtype of that operand."""
        return Port(tensor, self.call.inputs[like].dtype, is_output=False)
