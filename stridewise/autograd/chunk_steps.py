"""The work on one chunk of a head's rows: its logits, its statistics, and what it adds to each gradient."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import torch_internals as internals
from ..formula.call import Call, loading_first
from ..formula.chunks import Chunk, call_for_a_chunk, part_of, windows_of
from ..formula.dtypes import compute_dtype
from ..formula.heads import Factors, Head, classes_in, differentiated, product, window_of_input
from ..formula.windows import Window
from .binding import Backend, runner_for
from .derivatives import Derivative, Flags, gradients, once_for_each_call

_call_for_a_chunk = once_for_each_call(call_for_a_chunk)


class ChunkSteps:
    """For one run of a head, in either direction. Autograd records none of it."""

    def __init__(self, head: Head, operands: Sequence[Any], backend: Backend) -> None:
        call = head.call
        self.call, self.operands, self.backend = call, operands, backend
        self.reads = [(head.sources[index], window) for index, window in windows_of(call.inputs, call.shape)]
        self.writes = windows_of(call.outputs, call.shape)

    def logits(self, chunk: Chunk) -> list[Tensor]:
        """Through each window of each product."""
        return [
            product(*self._factors(source, window, chunk, self.operands)).view(chunk[1])
            for source, window in self.reads
            if isinstance(source, Factors)
        ]

    def store_statistics(self, chunk: Chunk, logits: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        call, targets = _call_for_a_chunk(self.call, chunk[1]), self._of_outputs(chunk, outputs)
        self._launch(call, self._inputs(chunk, logits), targets)

    def add_gradients(
        self,
        chunk: Chunk,
        logits: Sequence[Tensor],
        outputs: Sequence[Tensor | None],
        seeds: Sequence[Tensor | None],
        totals: Mapping[int, Tensor],
        adds: bool,
        may_overwrite: bool = True,
    ) -> None:
        """`totals` has the wanted gradients, by operand. Unless it `adds`, a product's overwrite them."""
        given = self._of_outputs(chunk, seeds)
        pool = [*self._inputs(chunk, logits), *self._of_outputs(chunk, outputs), *given]
        of_logits = tuple(isinstance(source, Factors) for source, _ in self.reads)
        wanted = tuple(not totals.keys().isdisjoint(differentiated(source)) for source, _ in self.reads)
        seeded = tuple(seed is not None for seed in given)
        call, indices, results = _derivative(_call_for_a_chunk(self.call, chunk[1]), wanted, seeded, of_logits)
        found = {}
        if call:
            reusable = {y: pool[x] for x, y in enumerate(results) if of_logits[x] and may_overwrite}
            found = {
                y: reusable[y] if y in reusable else torch.empty(spec.shape, dtype=spec.dtype, device=call.device)
                for y, spec in enumerate(call.outputs, len(pool))
            }
            self._launch(call, [pool[index] for index in indices], list(found.values()))
        for (source, window), y in zip(self.reads, results, strict=True):
            if y is not None and isinstance(source, Factors):
                self._through_product(source, window, chunk, found[y].view(-1, chunk[1][-1]), totals, adds)
            elif y is not None:
                part_of(totals[source], window, chunk).add_(found[y] if y in found else pool[y])  # type: ignore[index]

    def _through_product(
        self, factors: Factors, window: Window, chunk: Chunk, gradient: Tensor, totals: Mapping[int, Tensor], adds: bool
    ) -> None:
        input, weight, *_ = self._factors(factors, window, chunk, self.operands)
        if factors.input in totals:
            rows = _rows(totals[factors.input], window, chunk)
            if rows.is_contiguous():
                _multiply_into(rows.view(input.shape), gradient, weight, adds)
            else:
                _multiply_into(own := rows.new_empty(input.shape), gradient, weight, adds=False)
                (rows.add_ if adds else rows.copy_)(own.view(rows.shape))
        if factors.weight in totals:
            _multiply_into(totals[factors.weight][classes_in(window, chunk[1][-1])], gradient.T, input, adds)

    def _factors(self, factors: Factors, window: Window, chunk: Chunk, operands: Sequence[Any]) -> list[Tensor]:
        input, *by_class = factors.of(operands)
        classes = classes_in(window, chunk[1][-1])
        return [_rows(input, window, chunk)[None].flatten(0, -2), *(x[classes] for x in by_class)]

    def _inputs(self, chunk: Chunk, logits: Sequence[Tensor]) -> list[Any]:
        remaining = iter(logits)
        return [
            next(remaining) if isinstance(source, Factors) else part_of(self.operands[source], window, chunk)
            for source, window in self.reads
        ]

    def _of_outputs(self, chunk: Chunk, tensors: Sequence[Any]) -> list[Any]:
        return [part_of(tensors[index], window, chunk) for index, window in self.writes]

    def _launch(self, call: Call, inputs: Sequence[Any], targets: Sequence[Tensor]) -> None:
        operands = (*inputs, *targets)
        runner_for(call, operands, self.backend, tuple(range(len(targets)))).run(operands)


def _rows(input: Tensor, logits: Window, chunk: Chunk) -> Tensor:
    start, sizes = chunk
    return part_of(input, window_of_input(logits), (start, (*sizes[:-1], input.shape[-1])))  # type: ignore[no-any-return]


def _multiply_into(total: Tensor, a: Tensor, b: Tensor, adds: bool) -> None:
    """A total that is wider than the factors gets the product before any rounding."""
    if internals.hides_data(total):  # in a dry run, which counts no products
        return
    if total.dtype == a.dtype or total.is_cuda:
        wide: dict[str, Any] = {} if total.dtype == a.dtype else {"out_dtype": total.dtype}
        torch.addmm(total, a, b, out=total, **wide) if adds else torch.mm(a, b, out=total, **wide)
    else:  # only CUDA has that form
        _multiply_into(total, a.to(total.dtype), b.to(total.dtype), adds)


@once_for_each_call
def _derivative(call: Call, wanted: Flags, seeded: Flags, of_logits: Flags) -> Derivative:
    """The gradients of logits may be stored over those. The others are left wide, to be added up over the chunks."""
    derivative, indices, results = gradients(call, wanted, seeded)
    if derivative is None:
        return Derivative(None, indices, results)
    first = len(call.inputs) + 2 * len(call.outputs)
    narrow = [y - first for y, is_logits in zip(results, of_logits, strict=True) if is_logits and y is not None]
    outputs = [x if y in narrow else x._replace(dtype=compute_dtype(x.dtype)) for y, x in enumerate(derivative.outputs)]
    derivative = loading_first(dataclasses.replace(derivative, outputs=tuple(outputs)), narrow)
    return Derivative(derivative.prepared(), indices, results)
