"""A small tensor with a code for each slice along a dimension, by which a kernel selects its activation."""

import numpy as np
import torch
from torch import Tensor

from .. import torch_internals as internals
from ..cache import Section
from ..fusion.stand_ins import StandIn
from ..runtime.dry_run import is_traced_by_others
from ..runtime.operands import unsupported

Named = tuple[tuple[int, str], ...]  # the slices that have an activation, in order
CODES = {name: code for code, name in enumerate(("sigmoid", "tanh", "relu", "silu", "gelu"), 1)}  # 0 is none

_tables: Section[Tensor] = Section(8)


def can_read_table(input: Tensor) -> bool:
    """Whether an ordinary tensor may meet this one. A tracer's graph is better without."""
    if torch.compiler.is_compiling() or unsupported((input,)):
        return False
    if internals.is_intercepted() and is_traced_by_others():
        return False
    return not any(map(internals.is_wrapper_subclass, input.recording.inputs if type(input) is StandIn else [input]))


def code_table(named: Named, count: int, dim: int, device: torch.device) -> Tensor:
    """It broadcasts along all dimensions but `dim`, which counts from the end."""
    on_gpu = device.type == "cuda"
    is_watched = internals.is_intercepted() and (internals.is_traced() or internals.is_transformed())
    if is_watched or (on_gpu and torch.cuda.is_current_stream_capturing()):
        with internals.without_torch_functions():
            return _build(named, count, dim, device)  # a fake mode, a transform or a CUDA graph must own its table
    key = (named, count, dim, device, torch.cuda.current_stream(device) if on_gpu else None)
    if (table := _tables.find(key)) is None:
        with torch.inference_mode(False), internals.unobserved():
            table = _tables.put(key, _build(named, count, dim, device))
    return table


def _build(named: Named, count: int, dim: int, device: torch.device) -> Tensor:
    by_slice = np.zeros(-(-count // 8) * 8, np.uint8)
    for index, name in named:
        by_slice[index] = CODES[name]
    # Filled eight codes at a time, since a copy from the host would synchronize.
    words = by_slice.view(np.int64)
    table = torch.zeros(len(words), dtype=torch.int64, device=device)
    for index in np.flatnonzero(words).tolist():
        table[index].fill_(int(words[index]))
    return table.view(torch.uint8)[:count].view(count, *[1] * (-1 - dim))
