"""The `torch.autograd.Function` of a head, whose logits nobody else can reach. It goes one of three ways.

- *Stored:* the logits are kept whole, and their gradient overwrites them. Three products.
- *Early:* where every row will get the same gradient, the forward takes each chunk's gradients for a gradient of 1, and
  the backward scales them. Three products.
- *Again:* the backward computes each chunk's logits again. Four products.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .. import torch_internals as internals
from ..backends import may_be_recomputed
from ..cache import Section
from ..formula.call import Call, Spec
from ..formula.chunks import Chunk, chunks_of
from ..formula.dtypes import compute_dtype
from ..formula.graph import Graph
from ..formula.heads import Factors, Head, differentiated, without_autocast
from .apart import set_apart
from .binding import Backend, runner_for
from .chunk_steps import ChunkSteps
from .derivatives import Flags, gradients, saving
from .function import apply, pull_back_call
from .signatures import bindable_signature

# With fewer than about 1,200, adding into the weight's fp32 gradient would be bound by memory on an H100.
CHUNK_ROWS = 2048
FORCED_ROWS = 16384  # from which the triton backend takes chunks of any head
MIN_CHUNKED_BYTES = 256 << 20  # of logits
# By how many times chunks must lower the head's own peak memory, and by how many if they cost a fourth product.
_GAIN, _GAIN_FOR_A_PRODUCT = 1.5, 3

_scalings: Section[Call] = Section(1)


class _Way(enum.Enum):
    STORED = enum.auto()
    EARLY = enum.auto()
    AGAIN = enum.auto()


def run_head(head: Head, operands: Sequence[Any], backend: Backend) -> Sequence[Tensor]:
    """For ordinary tensors, while nothing transforms them."""
    wanted = wanted_operands(head, operands)
    operands = [x.detach() if isinstance(x, Tensor) and not own else x for x, own in zip(operands, wanted, strict=True)]
    outputs = _apply(*operands, (head, backend, _way(head, operands, backend)))
    return set_apart(outputs, head.call.apart, head.call.with_handles)


def wanted_operands(head: Head, operands: Sequence[Any]) -> Flags:
    """Those that get a gradient."""
    sources = [source for index, source in enumerate(head.sources) if index not in head.call.detached]
    reached = {x for source in sources for x in differentiated(source)}
    is_on = torch.is_grad_enabled()
    return tuple(is_on and nth in reached and getattr(x, "requires_grad", False) for nth, x in enumerate(operands))


def _way(head: Head, operands: Sequence[Any], backend: Backend) -> _Way:
    products = [factors.of(operands)[:2] for factors in head.products.values()]
    # In fp16, gradients would underflow before the loss scale is known. A checkpoint would take them twice.
    is_early = head.is_summed and products[0][0].dtype != torch.float16 and not may_be_recomputed()
    way = _Way.EARLY if is_early else _Way.AGAIN
    # A checkpoint's second run is outside the caller's `sw.backend` block, and must save the same tensors.
    if head.rows >= FORCED_ROWS and (backend == "triton" or may_be_recomputed()):
        return way
    row_bytes = head.call.shape[-1] * sum(weight.element_size() for _, weight in products)
    trained = [weight for _, weight in products if weight.requires_grad]
    whole = head.rows * row_bytes + sum(weight.nbytes for weight in trained)
    chunked = CHUNK_ROWS * row_bytes + sum(weight.numel() * compute_dtype(weight.dtype).itemsize for weight in trained)
    gain = _GAIN_FOR_A_PRODUCT if way is _Way.AGAIN and internals.any_requires_grad(*operands) else _GAIN
    return way if head.rows * row_bytes >= MIN_CHUNKED_BYTES and whole > gain * chunked else _Way.STORED


def _chunks(head: Head, way: _Way) -> list[Chunk]:
    return chunks_of(head.call.shape, head.rows if way is _Way.STORED else CHUNK_ROWS)


class _Head(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        *operands, (head, backend, way) = args
        call, steps = head.call, ChunkSteps(head, operands, backend)
        outputs = tuple(_allocate(spec, call) for spec in call.outputs)
        is_early = way is _Way.EARLY and any(ctx.needs_input_grad)
        constant = saving(call, head.wanted_inputs(ctx.needs_input_grad)).constant
        constant += tuple(range(len(outputs) - call.hidden, len(outputs)))
        units = [
            y.new_ones(()).expand(y.shape) if is_early and n not in constant else None for n, y in enumerate(outputs)
        ]
        early = _totals(head, operands, ctx.needs_input_grad, units, adds=True) if is_early else {}
        with without_autocast(call.device):
            for chunk in _chunks(head, way):
                logits: list[Tensor] = []  # the last chunk's go first
                logits = steps.logits(chunk)
                steps.store_statistics(chunk, logits, outputs)
                if early:
                    steps.add_gradients(chunk, logits, outputs, units, early, adds=True)
        ctx.job, ctx.early, ctx.has_hooks = args[-1], early, internals.saved_tensor_hooks_active()
        ctx.numbers = [None if isinstance(x, Tensor) else x for x in operands]
        tensors = [x if isinstance(x, Tensor) else None for x in operands]
        saved = [y if nth in call.saved else None for nth, y in enumerate(outputs)]
        ctx.save_for_backward(*tensors, *saved, *(logits if way is _Way.STORED else ()))  # type: ignore[arg-type]
        ctx.mark_non_differentiable(*(outputs[nth] for nth in constant))
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        backward = torch.compiler.disable(_backward) if torch.compiler.is_dynamo_compiling() else _backward
        with without_autocast(ctx.job[0].call.device):
            found = backward(ctx, seeds)
        return *map(found.get, range(len(ctx.numbers))), None


_apply = internals.direct_apply(_Head)


def _backward(ctx: Any, seeds: Sequence[Tensor | None]) -> dict[int, Tensor]:
    (head, backend, way), wanted = ctx.job, ctx.needs_input_grad[:-1]
    is_last = not internals.keeps_graph()
    early, ctx.early = dict(ctx.early), {} if is_last else ctx.early
    handles = vars(ctx).pop("handles", {})
    if not (given := [seed for seed in seeds if seed is not None]):
        return {}
    saved, count = ctx.saved_tensors, len(ctx.numbers)
    operands = [number if x is None else x for number, x in zip(ctx.numbers, saved, strict=False)]
    outputs, logits = saved[count : count + len(seeds)], saved[count + len(seeds) :]
    is_unusual = isinstance(backend, str) and bindable_signature(given) is None
    if torch.is_grad_enabled() or is_unusual:
        return _differentiably(head, operands, wanted, seeds, handles, backend)
    if early:
        scale = given[0][(0,) * given[0].dim()]
        return {nth: _scaled(early.pop(nth), scale, operands[nth].dtype, is_last, backend) for nth in sorted(early)}
    steps, chunks = ChunkSteps(head, operands, backend), _chunks(head, way)
    shares = [index for source, _ in steps.reads for index in differentiated(source)]
    adds = len(chunks) > 1 or any(shares.count(index) > 1 for x in head.products.values() for index in x[:2])
    totals = _totals(head, operands, wanted, seeds, adds)
    may_overwrite = not logits or (is_last and not ctx.has_hooks)
    for chunk in chunks:
        steps.add_gradients(chunk, logits or steps.logits(chunk), outputs, seeds, totals, adds, may_overwrite)
    return {index: totals.pop(index).to(operands[index].dtype) for index in sorted(totals)}


def _differentiably(
    head: Head,
    operands: Sequence[Any],
    wanted: Flags,
    seeds: Sequence[Any],
    handles: dict[int, Tensor],
    backend: Backend,
) -> dict[int, Tensor]:
    """With the logits whole, since a later backward needs them all."""
    inputs = head.with_logits(operands)
    pool = [*inputs, *apply(head.call, inputs, backend), *seeds]
    found: dict[int, Tensor] = {}

    def add(index: int, share: Tensor) -> None:
        found[index] = found[index] + share if index in found else share

    of_inputs = pull_back_call(head.call, head.wanted_inputs(wanted), pool, handles, backend)
    for source, gradient in zip(head.sources, of_inputs, strict=True):
        if gradient is None:
            continue
        if not isinstance(source, Factors):
            add(source, gradient)
            continue
        input, weight, *_ = source.of(operands)
        rows = math.prod(input.shape[:-1])
        if wanted[source.input]:
            add(source.input, gradient @ weight)
        if wanted[source.weight]:
            add(source.weight, gradient.reshape(rows, len(weight)).T @ input.reshape(rows, weight.shape[1]))
    return found


def _allocate(spec: Spec, call: Call) -> Tensor:
    tensor = torch.empty_strided(spec.shape, spec.strides, dtype=spec.dtype, device=call.device)
    return tensor if spec.is_covered(call.shape) else tensor.zero_()


def _totals(head: Head, operands: Sequence[Any], wanted: Flags, seeds: Sequence[Any], adds: bool) -> dict[int, Tensor]:
    """For the gradients that these seeds reach. Those that chunks add to are wide, so that each is rounded once."""
    found = gradients(head.call, head.wanted_inputs(wanted), tuple(seed is not None for seed in seeds)).results
    reached = {
        x for source, y in zip(head.sources, found, strict=True) if y is not None for x in differentiated(source)
    }
    call, is_covered = head.call, dict[int, bool]()  # by each operand whose gradient one product writes
    for index, factors in () if adds else head.products.items():
        *rows, classes = call.inputs[index].shape
        is_covered |= {factors.input: math.prod(rows) == head.rows, factors.weight: classes == call.shape[-1]}
    return {
        index: (torch.empty_like if is_covered.get(index) else torch.zeros_like)(
            x, dtype=x.dtype if index in is_covered else compute_dtype(x.dtype)
        )
        for index, x in enumerate(operands)
        if wanted[index] and index in reached
    }


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype, may_overwrite: bool, backend: Backend) -> Tensor:
    result = gradient if may_overwrite and gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    key = Spec.of(gradient), Spec.of(scale), Spec.of(result), gradient.device
    call = _scalings.find(key) or _scalings.put(key, _scaling(*key))
    runner_for(call, operands := (gradient, scale, result), backend, (0,)).run(operands)
    return result


def _scaling(gradient: Spec, scale: Spec, result: Spec, device: torch.device) -> Call:
    """A zero stays zero. The mean of no rows has an infinite scale, and in PyTorch gradients of zero."""
    graph = Graph()
    value = graph.input(0, gradient.dtype)
    value = value.equals(0).where(0, value * graph.input(1, scale.dtype).to(value.dtype))
    return Call(graph.finish([[value]]), result.shape, (gradient, scale), (result,), device).prepared()
