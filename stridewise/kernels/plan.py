"""A call's launches, computed from shapes, strides and alignments alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..formula.call import Call, Spec, resized
from ..formula.dtypes import compute_dtype
from ..formula.graph import Formula, Graph
from ..formula.shapes import Shape, broadcast_strides
from .arguments import geometry, program_axis
from .choice import choose_finish, choose_map, choose_softmax, choose_sum
from .space import VECTOR_BYTES, Axis, Dim, Port, Space, is_constant, merged
from .tiling import Tiling

H100_MULTIPROCESSORS = 132  # assumed where there is no GPU to ask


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
    geometry: tuple[Any, ...]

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
    launches: tuple[Launch, ...]
    partials: tuple[tuple[int, torch.dtype], ...] = ()  # sizes and dtypes of the scratch tensors

    @property
    def floor_bytes(self) -> int:
        """Each input read once and each output written once."""
        return self.launches[0].bytes if self.launches else 0

    @property
    def bytes(self) -> int:
        return self.floor_bytes + 2 * sum(size * dtype.itemsize for size, dtype in self.partials)


def plan(call: Call, memory: Sequence[Memory | None], multiprocessors: int) -> Plan:
    """`memory` describes the operands, None for those passed by value, and then the outputs."""
    if 0 in call.shape:
        return Plan(())
    scalars = tuple(operand for operand, _ in call.formula.inputs if memory[operand] is None)
    ports, strides = _ports(call, memory)
    if call.kernel != "map":
        across = Space.of(resized(call.shape, call.dim, 1), ports, strides)
        rows = (Dim(call.shape[call.dim], tuple(own[call.dim] for own in strides)),)
        space = Space(across.ports, rows + across.dims)
        tiling = choose_softmax(space, rows, len(call.formula.results))
    else:
        space = Space.of(call.shape, ports, strides)
        if space.summed:
            return _sum_plan(call.formula, scalars, space, len(memory), multiprocessors)
        tiling = choose_map(space)
    return Plan((_launch(call.kernel, call.formula, scalars, space, tiling),))


def _ports(call: Call, memory: Sequence[Memory | None]) -> tuple[list[Port], list[Shape]]:
    specs: tuple[Spec, ...] = call.inputs + call.outputs
    results = call.formula.results[: len(call.outputs)]
    written = [(tensor, block) for tensor, blocks in enumerate(results, len(call.inputs)) for block, _ in blocks]
    ports, strides = [], []
    for tensor, block in call.formula.inputs + written:
        if (own := memory[tensor]) is not None:
            shape = specs[tensor].block_shape(call.dim)
            start = block * shape[call.dim] * own.strides[call.dim] if block else 0
            ports.append(Port(tensor, specs[tensor].dtype, tensor >= len(call.inputs), own.alignment, start))
            strides.append(broadcast_strides(call.shape, shape, own.strides))
    return ports, strides


def _launch(
    kernel: str, formula: Formula, scalars: tuple[int, ...], space: Space, tiling: Tiling, programs: Axis = ()
) -> Launch:
    programs = programs or program_axis(tiling, len(space.ports))
    return Launch(kernel, formula, scalars, space, tiling, geometry(space, tiling, programs))


def _sum_plan(formula: Formula, scalars: tuple[int, ...], space: Space, tensors: int, multiprocessors: int) -> Plan:
    """Send each sum that one launch cannot complete to a scratch tensor, and add a launch that sums that."""
    tiling = choose_sum(space, multiprocessors)
    programs = program_axis(tiling, len(space.ports))
    ports, finishes = list(space.ports), []
    partials: list[tuple[int, torch.dtype]] = []
    for port in space.summed:
        if count := tiling.partial_elements(port):
            scratch = Port(tensors + len(partials), compute_dtype(ports[port].dtype), is_output=False)
            partials.append((count, scratch.dtype))
            tiling, programs, dims = _redirect(tiling, programs, port)
            graph, rest = Graph(), Space((scratch, ports[port]), dims)
            identity = graph.finish([{0: graph.input(0, scratch.dtype)}])
            finishes.append(_launch("map", identity, (), rest, choose_finish(rest, multiprocessors)))
            ports[port] = scratch._replace(is_output=True)
    main = _launch("map", formula, scalars, Space(tuple(ports), space.dims), tiling, programs)
    return Plan((main, *finishes), tuple(partials))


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
    sums_rows, sums_columns = is_constant(rows, port), is_constant(columns, port)
    columns, rows = (columns if sums_columns else stored(columns)), (rows if sums_rows else stored(rows))
    tiles, chunks = (stored(tiles) if sums_columns else tiles), (stored(chunks) if sums_rows else chunks)
    batch = stored(programs[2:])
    return tiling._replace(batch=batch, rows=rows, columns=columns), tiles + chunks + batch, merged(remaining)
