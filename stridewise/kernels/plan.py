"""A call's launches, computed from shapes, strides and alignments alone."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..formula.call import Call, Spec, resized
from ..formula.dtypes import compute_dtype
from ..formula.graph import Formula, Graph, subset
from ..formula.shapes import Shape
from .arguments import Geometry, geometry, program_axis
from .choice import choose_finish, choose_map, choose_softmax, choose_sum
from .packing import packed
from .space import VECTOR_BYTES, Axis, Dim, Port, Space, is_constant, length, merged
from .tiling import Tiling

H100_MULTIPROCESSORS = 132  # assumed where there is no GPU to ask
_SMALL_SCRATCH = 1 << 15  # elements, which cost less than another launch


class Memory(NamedTuple):
    """Where a tensor's elements lie."""

    strides: Shape
    alignment: int = VECTOR_BYTES


class Launch(NamedTuple):
    kernel: str
    formula: Formula
    scalars: tuple[int, ...]  # the operands that are passed by value
    space: Space
    tiling: Tiling
    geometry: Geometry

    @property
    def bytes(self) -> int:
        """What it reads and writes, counting each element once."""
        return sum(map(self.space.bytes, range(len(self.space.ports))))

    @property
    def access_bytes(self) -> int:
        """The narrowest access to a large tensor."""
        space = self.space
        return min(self.tiling.access_width(space, port) * space.ports[port].dtype.itemsize for port in space.large)


class Plan(NamedTuple):
    launches: tuple[Launch, ...] = ()
    partials: tuple[tuple[int, torch.dtype], ...] = ()  # sizes and dtypes of the scratch tensors
    floor_bytes: int = 0  # each input read once and each output written once

    @property
    def bytes(self) -> int:
        passes = sum(launch.bytes for launch in self.launches if launch.tiling.kind != "finish")
        return passes + 2 * sum(size * dtype.itemsize for size, dtype in self.partials)


def plan(call: Call, memory: Sequence[Memory | None], multiprocessors: int) -> Plan:
    """`memory` describes the operands, None for those passed by value, and then the outputs."""
    if 0 in call.shape:
        return Plan()
    if call.kernel == "map":
        return _map_plan(call, memory, range(len(call.outputs)), len(memory), multiprocessors)
    scalars, ports, strides = _operands(call, call.formula, memory, [0])
    across = Space.of(resized(call.shape, call.dim, 1), ports, strides)
    rows = (Dim(call.shape[call.dim], tuple(own[call.dim] for own in strides)),)
    space = Space(across.ports, rows + across.dims)
    launch = _launch(call.kernel, call.formula, scalars, space, choose_softmax(space, rows, len(call.formula.results)))
    return Plan((launch,), (), launch.bytes)


def _map_plan(
    call: Call, memory: Sequence[Memory | None], outputs: Sequence[int], tensors: int, multiprocessors: int
) -> Plan:
    formula = subset(call.formula, outputs)
    scalars, ports, strides = _operands(call, formula, memory, outputs)
    if any(len(spec.windows) > 1 for spec in call.inputs + call.outputs):
        formula, ports, strides = packed(formula, scalars, ports, strides, call.shape)
    space = Space.of(call.shape, ports, strides, len(formula.steps))
    if not space.summed:
        launch = _launch("map", formula, scalars, space, choose_map(space))
        return Plan((launch,), (), launch.bytes)
    tiling = choose_sum(space, multiprocessors)
    worst = max(space.summed, key=tiling.partial_elements)
    apart = ports[worst].tensor - len(call.inputs)
    if len(outputs) > 1 and tiling.partial_elements(worst) > max(length(space.dims) // 3, _SMALL_SCRATCH):
        # No tile sums this output together with the others. A pass of its own is cheaper than full-size scratch.
        first = _map_plan(call, memory, [index for index in outputs if index != apart], tensors, multiprocessors)
        second = _map_plan(call, memory, [apart], tensors + len(first.partials), multiprocessors)
        floor = sum(map(space.bytes, range(len(ports))))
        return Plan(first.launches + second.launches, first.partials + second.partials, floor)
    return _sum_plan(formula, scalars, space, tiling, tensors, multiprocessors)


def _operands(
    call: Call, formula: Formula, memory: Sequence[Memory | None], outputs: Sequence[int]
) -> tuple[tuple[int, ...], list[Port], list[Shape]]:
    """The operands passed by value, and the ports with their strides over the call's shape."""
    specs: tuple[Spec, ...] = call.inputs + call.outputs
    written = [(len(call.inputs) + index, nth) for index in outputs for nth in call.outputs[index].window_numbers]
    ports, strides = [], []
    for tensor, nth in formula.inputs + written:
        if (own := memory[tensor]) is not None:
            window, is_output = specs[tensor].window(nth, call.shape), tensor >= len(call.inputs)
            ports.append(Port(tensor, specs[tensor].dtype, is_output, own.alignment, window.offset(own.strides)))
            strides.append(window.strides(own.strides))
    return tuple(operand for operand, _ in formula.inputs if memory[operand] is None), ports, strides


def _launch(
    kernel: str, formula: Formula, scalars: tuple[int, ...], space: Space, tiling: Tiling, programs: Axis = ()
) -> Launch:
    programs = programs or program_axis(tiling, len(space.ports))
    return Launch(kernel, formula, scalars, space, tiling, geometry(space, tiling, programs))


def _sum_plan(
    formula: Formula, scalars: tuple[int, ...], space: Space, tiling: Tiling, tensors: int, multiprocessors: int
) -> Plan:
    """Send each sum that one launch cannot complete to a scratch tensor, and add launches that sum those."""
    programs = program_axis(tiling, len(space.ports))
    ports = list(space.ports)
    partials: list[tuple[int, torch.dtype]] = []
    unfinished: dict[Axis, list[tuple[Port, Port]]] = {}  # sums of one geometry share a launch
    for port in space.summed:
        if count := tiling.partial_elements(port):
            scratch = Port(tensors + len(partials), compute_dtype(ports[port].dtype), is_output=False)
            partials.append((count, scratch.dtype))
            tiling, programs, dims = _redirect(tiling, programs, port)
            unfinished.setdefault(dims, []).append((scratch, ports[port]))
            ports[port] = scratch._replace(is_output=True)
    main = _launch("map", formula, scalars, Space(tuple(ports), space.dims, space.steps), tiling, programs)
    finishes = (_finish(dims, sums, multiprocessors) for dims, sums in unfinished.items())
    return Plan((main, *finishes), tuple(partials), sum(map(space.bytes, range(len(ports)))))


def _finish(dims: Axis, sums: Sequence[tuple[Port, Port]], multiprocessors: int) -> Launch:
    """`dims` has the strides of any one scratch tensor and its output."""
    graph, (scratches, outputs) = Graph(), zip(*sums, strict=True)
    identity = graph.finish([[graph.input(place, scratch.dtype)] for place, scratch in enumerate(scratches)])
    each = tuple(Dim(size, tuple(stride for stride in pair for _ in sums)) for size, pair in dims)
    space = Space((*scratches, *outputs), each)
    return _launch("map", identity, (), space, choose_finish(space, multiprocessors))


def _redirect(tiling: Tiling, programs: Axis, port: int) -> tuple[Tiling, Axis, Axis]:
    """Give a port the strides of a dense scratch tensor. Also returns the space that finishes its sum."""
    remaining: list[Dim] = []

    def stored(axis: Axis) -> Axis:
        dims = []
        for size, strides in axis:
            step = remaining[-1].strides[0] * remaining[-1].size if remaining else 1
            remaining.append(Dim(size, (step, strides[port])))
            dims.append(Dim(size, (*strides[:port], step, *strides[port + 1 :])))
        return tuple(dims)

    rows, columns, tiles, chunks = tiling.rows, tiling.columns, programs[:1], programs[1:2]
    sums_rows, kept = is_constant(rows, port), tiling.kept_columns(port)
    columns = stored(columns) if kept is None else stored(kept) + columns[len(kept) :]
    rows = rows if sums_rows else stored(rows)
    tiles, chunks = (tiles if kept is None else stored(tiles)), (stored(chunks) if sums_rows else chunks)
    batch = stored(programs[2:])
    return tiling._replace(batch=batch, rows=rows, columns=columns), tiles + chunks + batch, merged(remaining)
