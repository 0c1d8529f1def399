"""A different activation on each slice of a tensor.

A few long slices are blocks of the call, each with its own steps. Short or many slices would make
narrow accesses that way, so they are read as one tensor, and a table of codes selects the activation.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import Call, Spec, map_call
from ..formula.dtypes import DIMENSIONED, floating
from ..formula.graph import Graph, Value
from ..formula.operations import Term, operate
from ..formula.primitives import needs_only_result
from ..formula.shapes import strides_like
from ..kernels.space import VECTOR_BYTES
from .activations import ACTIVATIONS, activation_name
from .destination import run_in_place
from .dispatch import Operator, run
from .elementwise import widened
from .operands import check_tensors, dim_from_end, integer, unsupported

Activations = Mapping[int, str | None] | Sequence[str | None]
Named = tuple[tuple[int, str], ...]  # the slices that have an activation, in order

_MAX_BLOCKS = 8
_LINE_BYTES, _SECTOR_BYTES = 128, 32
_CODES = {name: code for code, name in enumerate(ACTIVATIONS, 1)}


def activate_slices(input: Tensor, activations: Activations, dim: int = -1, chunks: int | None = None) -> Tensor:
    """Apply an activation to each index along `dim`, or to each of `chunks` equal blocks, in one launch.

    `activations` has one entry a slice, or is `{index: name}`. Slices without one pass through bit for bit.

    >>> sw.activate_slices(torch.ones(2, 3), {0: "sigmoid", -1: "tanh"})
    tensor([[0.7311, 1.0000, 0.7616],
            [0.7311, 1.0000, 0.7616]])
    """
    operands, options = _arguments(input, activations, dim, chunks)
    (output,) = run(_SLICES, operands, options)
    return output if operands[0] is input else output.reshape(input.shape)


def activate_slices_(input: Tensor, activations: Activations, dim: int = -1, chunks: int | None = None) -> Tensor:
    """`activate_slices` in place. Long slices without an activation are not touched.

    >>> sw.activate_slices_(torch.zeros(4), ["sigmoid", None], chunks=2)
    tensor([0.5000, 0.5000, 0.0000, 0.0000])
    """
    run_in_place(_SLICES, *_arguments(input, activations, dim, chunks))
    return input


def _arguments(
    input: Tensor, activations: Any, dim: int, chunks: int | None
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    check_tensors("activate_slices", input=input)
    dim = dim_from_end(dim, input.dim())
    size = input.shape[dim]
    count = size if chunks is None else integer(chunks, "chunks")
    if chunks is not None and (count < 1 or size % count):
        raise RuntimeError(f"activate_slices(): dimension {dim} of size {size} does not divide into {chunks} chunks")
    named = _named_slices(activations, count)
    if not named or (len(named) == count and len({name for _, name in named}) == 1):
        return (input,), (dim, named[:1], 1)
    if torch.compiler.is_compiling() or unsupported((input,)) or internals.is_wrapper_subclass(input):
        return (input,), (dim, named, count)
    run_bytes = _run_bytes(input, dim, count)
    if count <= _MAX_BLOCKS and run_bytes >= _LINE_BYTES and run_bytes % VECTOR_BYTES == 0:
        return (input,), (dim, named, count)
    if size != count:
        input, dim = input.unflatten(dim, (count, size // count)), dim - 1
    return (input, _code_table(named, count, dim, input.device)), (dim, named, count)


def _named_slices(activations: Any, count: int) -> Named:
    if isinstance(activations, Mapping):
        entries = [(integer(index, "a slice index"), name) for index, name in activations.items()]
    elif isinstance(activations, Sequence) and not isinstance(activations, str):
        if len(activations) != count:
            raise ValueError(f"activate_slices(): got {len(activations)} activations for {count} slices")
        entries = list(enumerate(activations))
    else:
        raise TypeError(f"activations must be a dict, or a sequence with one entry a slice, not {activations!r}")
    names: dict[int, str | None] = {}
    for index, name in entries:
        if not -count <= index < count:
            raise IndexError(f"slice index {index} is out of range for {count} slices")
        index = index if index >= 0 else integer(index + count, "a slice index")
        if index in names:
            raise ValueError(f"slice {index} of {count} is named twice, once from each end")
        names[index] = name if name is None else activation_name(name)
    return tuple(sorted((index, name) for index, name in names.items() if name is not None))


def _run_bytes(input: Tensor, dim: int, count: int) -> int:
    """How much memory a slice takes before the next one starts."""
    return input.shape[dim] // count * input.stride(dim) * input.element_size()


def _code_table(named: Named, count: int, dim: int, device: torch.device) -> Tensor:
    on_gpu = device.type == "cuda"
    if internals.is_traced() or internals.is_transformed() or (on_gpu and torch.cuda.is_current_stream_capturing()):
        return _build_code_table(named, count, dim, device)  # a tracer or a CUDA graph must own its table
    return _kept_code_table(named, count, dim, device, torch.cuda.current_stream(device) if on_gpu else None)


@functools.lru_cache(maxsize=256)
def _kept_code_table(named: Named, count: int, dim: int, device: torch.device, stream: Any) -> Tensor:
    with torch.inference_mode(False), internals.without_dispatch_modes():
        return _build_code_table(named, count, dim, device)


def _build_code_table(named: Named, count: int, dim: int, device: torch.device) -> Tensor:
    codes = np.zeros(-(-count // 8) * 8, np.uint8)
    for index, name in named:
        codes[index] = _CODES[name]
    # Filled eight codes at a time, since a copy from the host would synchronize.
    words = codes.view(np.int64)
    table = torch.zeros(len(words), dtype=torch.int64, device=device)
    for place in np.flatnonzero(words).tolist():
        table[place].fill_(int(words[place]))
    return table.view(torch.uint8)[:count].view(count, *[1] * (-1 - dim))


def _activated(name: str, x: Value) -> Value:
    return operate(name, Term(x, x.dtype, DIMENSIONED)).rounded


def _call(
    graph: Graph, blocks: dict[int, Value], operands: Sequence[Tensor], dim: int, named: Named, count: int
) -> Call:
    saves_outputs = all(needs_only_result(name) for _, name in named)
    call = map_call(graph.finish([blocks]), operands, (count, 1), dim, saves_outputs)
    source = call.inputs[0]
    output = Spec(source.shape, strides_like(source.shape, source.strides), call.outputs[0].dtype, count)
    return dataclasses.replace(call, outputs=(output,))


def _prepare(operands: tuple[Tensor, ...], dim: int, named: Named, count: int) -> Call:
    graph, stored = Graph(), operands[0].dtype
    if len(operands) == 1:
        blocks = {block: graph.input(0, stored, block).to(floating(stored)) for block in range(count)}
        blocks |= {block: _activated(name, blocks[block]) for block, name in named}
        return _call(graph, blocks, operands, dim, named, count)
    x, code = graph.input(0, stored).to(floating(stored)), graph.input(1, torch.uint8)
    wide = None
    for name in sorted({name for _, name in named}):
        chosen = code.equals(_CODES[name])
        # The gate keeps another slice's NaN or infinity out of this one's gradient.
        activated = operate(name, Term(chosen.apply("gate", x.widen()), x.dtype, DIMENSIONED)).value
        wide = activated if wide is None else chosen.where(activated, wide)
    assert wide is not None
    result = wide.to(x.dtype) if len(named) == count else code.equals(0).where(x, wide.to(x.dtype))
    return _call(graph, {0: result}, operands, dim, named, 1)


def _prepare_in_place(operands: tuple[Tensor, ...], dim: int, named: Named, count: int) -> Call:
    x = operands[0]
    skips = 0 < len(named) < count and len(named) <= _MAX_BLOCKS and _run_bytes(x, dim, count) >= _SECTOR_BYTES
    if not skips:
        return _prepare(operands, dim, named, count)
    graph = Graph()
    blocks = {block: _activated(name, graph.input(0, x.dtype, block)) for block, name in named}
    call = _call(graph, blocks, (x,), dim, named, count)
    return dataclasses.replace(call, inputs=call.inputs + tuple(map(Spec.of, operands[1:])))


def _plain(operands: tuple[Tensor, ...], dim: int, named: Named, count: int) -> Sequence[Tensor]:
    x = operands[0] if operands[0].is_complex() else operands[0].to(floating(operands[0].dtype))
    width, parts, done = x.shape[dim] // count, [], 0
    for index, name in named:
        parts.append(x.narrow(dim, done * width, (index - done) * width))
        parts.append(ACTIVATIONS[name](widened(x.narrow(dim, index * width, width))).to(x.dtype))
        done = index + 1
    joined = torch.cat([*parts, x.narrow(dim, done * width, (count - done) * width)], dim)
    return (joined if x.is_contiguous() else torch.empty_like(x).copy_(joined),)


_SLICES = Operator("activate_slices", _prepare, _plain, along_dim=True, prepare_in_place=_prepare_in_place)
