"""The `torch.autograd.Function` wrappers. A derivative is made of calls, so it comes back through here.

Every wrapper and backend saves the same tensors in the same order: checkpointing matches them by position.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function

from .. import torch_internals as internals
from ..formula.call import Call, Operand
from ..formula.eager import evaluate
from ..kernels.runner import Writer
from ..torch_internals import any_requires_grad
from .batching import batched
from .derivatives import Derivative, gradients, saving, tangents
from .execution import Onlooker, Runner, known_runner, pretending, runner_for, signature
from .kept import set_apart, unpack_and_keep
from .parts import Part, parts_of


@dataclass(frozen=True)
class _Job:
    """Not a tuple, which `torch.func` would take apart."""

    call: Call
    backend: str


def apply(call: Call, operands: Sequence[Operand], backend: str | Onlooker) -> Sequence[Tensor]:
    """Run a call on any operands, recorded for whichever kinds of differentiation are active."""
    operands = tuple(operands)
    signatures = None if internals.is_intercepted() else signature(operands)
    runner = signatures is not None and known_runner((call, backend, signatures))
    if not runner:
        operands = tuple(_conforming(call, operands))
        if callable(backend):
            if not internals.is_transformed():
                return run_differentiably(pretending(call, backend), operands)
            return evaluate(call, operands, traced=True)
        if internals.is_traced() or any(isinstance(x, Tensor) and internals.hides_data(x) for x in operands):
            return evaluate(call, operands, traced=True)
        if internals.is_transformed():
            return _Transformable.apply(*_detaching(call.detached, operands), _Job(call, backend))  # type: ignore[no-any-return]
        runner = runner_for(call, operands, backend)
    return run_differentiably(runner, operands)


def run_differentiably(runner: Runner, operands: tuple[Operand, ...]) -> Sequence[Tensor]:
    if is_grad_enabled() and any_requires_grad(*operands):
        call = runner.call
        if call.has_unlike_branches and (parts := parts_of(call, operands)):
            return _apply_in_parts(runner, operands, parts)
        if call.detached:
            operands = _detaching(call.detached, operands)
        outputs: Sequence[Tensor] = _apply_plain(*operands, runner)
        return set_apart(outputs, call.apart) if call.apart else outputs
    return runner.run(operands)


def _apply_in_parts(runner: Runner, operands: tuple[Operand, ...], parts: Sequence[Part]) -> Sequence[Tensor]:
    """The first node launches the call. The others are given aliases of its outputs."""
    first, *others = parts
    outputs = list(_apply_plain(*_detaching(first.detached, operands), runner._replace(call=first.call)))
    for part in others:
        aliasing = Runner(part.call, runner.backend, lambda _: tuple([y.detach() for y in outputs]))
        aliases = _apply_plain(*_detaching(part.detached, operands), aliasing)
        for output in part.outputs:
            outputs[output] = aliases[output]
    return set_apart(outputs, [output for part in parts for output in part.call.apart])


def _detaching(places: Container[int], operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """Even an input that gets no gradient would have its own graph run, and freed, by our backward."""
    return tuple([x.detach() if place in places and isinstance(x, Tensor) else x for place, x in enumerate(operands)])


def write_differentiably(
    call: Call, backend: str, write: Writer, operands: Sequence[Any], originals: Sequence[Any]
) -> None:
    """Overwrite the first operand. The backward reads `originals` in place of the operands."""
    _InPlace.apply(*operands, (call, backend, write, originals))


def _conforming(call: Call, operands: Sequence[Operand]) -> list[Operand]:
    """Gradients, tangents and unpacked tensors, in the form that the call was built for."""
    conforming = list(operands)
    for index, (operand, spec) in enumerate(zip(operands, call.inputs, strict=True)):
        if isinstance(operand, Tensor):
            if operand.shape != spec.shape:
                raise RuntimeError(
                    f"a tensor of shape {spec.shape} has become {tuple(operand.shape)} since the forward"
                )
            conforming[index] = internals.materialized(internals.unwrap_if_transform_ended(operand)).to(spec.dtype)
    return conforming


def _save(ctx: Any, call: Call, backend: str, pool: tuple[Any, ...]) -> tuple[int, ...]:
    """Keep what the backward reads of the inputs and outputs. Returns the outputs that are constant."""
    saved, constant = saving(call, ctx.needs_input_grad[:-1])
    numbers, places, tensors = {}, [], []
    for place in saved:
        if isinstance(pool[place], Tensor):
            places.append(place)
            tensors.append(pool[place])
        else:
            numbers[place] = pool[place]
    ctx.state = call, backend, places, numbers
    ctx.save_for_backward(*tensors)
    ctx.set_materialize_grads(False)
    return constant


def _backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_backward)(ctx, *seeds)  # type: ignore[no-any-return]
    call, backend, places, numbers = ctx.state
    seeded = tuple([seed is not None for seed in seeds])
    pool: list[Any] = [None] * (len(call.inputs) + len(call.outputs))
    for place, number in numbers.items():
        pool[place] = number
    if places:  # a node that saved no tensor may run any number of times, as PyTorch's do
        is_partial = hasattr(ctx, "kept") or (False in seeded and not all(seeded[y] for y in call.branches))
        tensors = unpack_and_keep(ctx, call, places, seeded) if is_partial else ctx.saved_tensors
        for place, x in zip(places, tensors, strict=True):
            pool[place] = x
    return *_evaluate(gradients(call, ctx.needs_input_grad[:-1], seeded), [*pool, *seeds], backend), None


def _evaluate(derivative: Derivative, pool: list[Any], backend: str) -> list[Tensor | None]:
    if derivative.call:
        pool += apply(derivative.call, [pool[place] for place in derivative.operands], backend)
    return [None if place is None else pool[place] for place in derivative.results]


class _Plain(Function):
    """The plain case, without the host time that `setup_context` costs."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        operands, (call, backend, run) = args[:-1], args[-1]
        outputs: tuple[Tensor, ...] = run(operands)
        if constant := _save(ctx, call, backend, operands + outputs):
            ctx.mark_non_differentiable(*(outputs[index] for index in constant))
        return outputs

    backward = staticmethod(_backward)


class _InPlace(Function):
    """The written tensor must come first, or the gradient of a view's base is wrong."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, *args: Any) -> Tensor:
        call, backend, write, originals = args[-1]
        write((target, *args[:-1], target))
        ctx.mark_dirty(target)
        _save(ctx, call, backend, (*originals, target))
        return target

    backward = staticmethod(_backward)


class _Transformable(Function):
    """For `torch.func` and forward-mode AD."""

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        operands, job = args[:-1], args[-1]
        operands = tuple(_conforming(job.call, operands))
        return runner_for(job.call, operands, job.backend).run(operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        pool, job = inputs[:-1] + output, inputs[-1]
        _save(ctx, job.call, job.backend, pool)
        ctx.save_for_forward(*(item for item in pool if isinstance(item, Tensor)))
        ctx.pool = [None if isinstance(item, Tensor) else item for item in pool]

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        # Only calls, never torch arithmetic: an outer forward-mode level would not see that.
        call, backend = ctx.state[:2]
        tensors = iter(ctx.saved_tensors)
        pool = [next(tensors) if item is None else item for item in ctx.pool]
        derivative = tangents(call, tuple(seed is not None for seed in seeds[:-1]))
        return tuple(_evaluate(derivative, [*pool, *seeds[:-1]], backend))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        job = args[-1]
        call, operands = batched(job.call, args[:-1], in_dims[:-1], info.batch_size)
        outputs = apply(call, operands, job.backend)
        shapes = [(info.batch_size, *spec.shape) for spec in job.call.outputs]
        return tuple(y if y.shape == s else y.view(s) for y, s in zip(outputs, shapes, strict=True)), (0,) * len(shapes)


_apply_plain = internals.direct_apply(_Plain)
