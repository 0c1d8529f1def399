"""A different activation on each slice of a tensor.

A few long slices are windows of the call, each with its own steps. Short or many slices would make
narrow accesses that way, so they are read as one tensor, and a table of codes selects the activation.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..fusion.builtin import Builtin, builtin, run
from ..fusion.in_place import run_in_place
from ..planning.space import VECTOR_BYTES
from ..runtime.checks import check_tensors, dim_from_end, integer
from .activations import ACTIVATIONS, activation_name, as_floating
from .code_table import CODES, Named, can_read_table, code_table

Activations = Mapping[int, str | None] | Sequence[str | None]

_MAX_WINDOWS = 8
_LINE_BYTES, _SECTOR_BYTES = 128, 32


def activate_slices(input: Tensor, activations: Activations, dim: int = -1, chunks: int | None = None) -> Tensor:
    """Apply an activation to each index along `dim`, or to each of `chunks` equal blocks, in one launch.

    `activations` has one entry a slice, or is `{index: name}`. Slices without one pass through bit for bit.

    >>> sw.activate_slices(torch.ones(2, 3), {0: "sigmoid", -1: "tanh"})
    tensor([[0.7311, 1.0000, 0.7616],
            [0.7311, 1.0000, 0.7616]])
    """
    slices, operands, options = _arguments(input, activations, dim, chunks)
    (output,) = run(slices, operands, options)
    return output if operands[0] is input else output.reshape(input.shape)


def activate_slices_(input: Tensor, activations: Activations, dim: int = -1, chunks: int | None = None) -> Tensor:
    """`activate_slices` in place. Long slices without an activation are not touched.

    >>> sw.activate_slices_(torch.zeros(4), ["sigmoid", None], chunks=2)
    tensor([0.5000, 0.5000, 0.0000, 0.0000])
    """
    slices, operands, options = _arguments(input, activations, dim, chunks)
    dim, named, count = options
    few = 0 < len(named) < count and len(named) <= _MAX_WINDOWS
    skips = few and input.numel() > 0 and _run_bytes(operands[0], dim, count) >= _SECTOR_BYTES
    run_in_place(slices, operands, options, _named_only if skips else None)
    return input


def _arguments(
    input: Tensor, activations: Any, dim: int, chunks: int | None
) -> tuple[Builtin, tuple[Tensor, ...], tuple[int, Named, int]]:
    check_tensors("activate_slices", input=input)
    dim = dim_from_end(dim, input.dim())
    size = input.shape[dim]
    count = size if chunks is None else integer(chunks, "chunks")
    if chunks is not None and (count < 1 or size % count):
        raise RuntimeError(f"activate_slices(): dimension {dim} of size {size} does not divide into {chunks} chunks")
    named = _named_slices(activations, count)
    if not named or (len(named) == count and len({name for _, name in named}) == 1):
        return _by_windows, (input,), (dim, named[:1], 1)
    if not can_read_table(input):
        return _by_windows, (input,), (dim, named, count)
    run_bytes = _run_bytes(input, dim, count)
    if count <= _MAX_WINDOWS and run_bytes >= _LINE_BYTES and run_bytes % VECTOR_BYTES == 0:
        return _by_windows, (input,), (dim, named, count)
    if size != count:
        input, dim = input.unflatten(dim, (count, size // count)), dim - 1
    table = code_table(named, count, dim, input.device)
    return _by_codes, (input, table), (dim, named, count)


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


@builtin("activate_slices", promoted=0)
def _by_windows(x: Tensor, dim: int, named: Named, count: int) -> Tensor:
    x = as_floating(x)
    width, parts, done = x.shape[dim] // count, [], 0
    for index, name in named:
        if index > done:
            parts.append(x.narrow(dim, done * width, (index - done) * width))
        parts.append(ACTIVATIONS[name](x.narrow(dim, index * width, width)))
        done = index + 1
    parts.append(x.narrow(dim, done * width, (count - done) * width))
    if count <= _MAX_WINDOWS and width:  # a `cat` fuses only if its parts are about equal
        parts = [piece for part in parts for piece in part.split(width, dim)]
    joined = torch.cat(parts, dim)
    return joined if x.is_contiguous() else torch.empty_like(x).copy_(joined)


@builtin("activate_slices", promoted=0)
def _by_codes(x: Tensor, codes: Tensor, dim: int, named: Named, count: int) -> Tensor:
    x = as_floating(x)
    activated = None
    for name in sorted({name for _, name in named}):
        chosen = codes == CODES[name]
        # Detaching keeps another slice's NaN or infinity out of this one's gradient.
        y = ACTIVATIONS[name](torch.where(chosen, x, x.detach()))
        activated = y if activated is None else torch.where(chosen, y, activated)
    assert activated is not None
    result = activated if len(named) == count else torch.where(codes == 0, x, activated.to(x.dtype))
    return result if x.is_contiguous() else torch.empty_like(x).copy_(result)


@builtin("activate_slices")
def _named_only(x: Tensor, dim: int, named: Named, count: int) -> tuple[Tensor, ...]:
    width = x.shape[dim] // count
    return tuple(ACTIVATIONS[name](x.narrow(dim, index * width, width)) for index, name in named)
