"""The `torch.autograd.Function` wrappers. A derivative is made of calls, so it comes back through here.

Every wrapper and backend saves the same tensors in the same order: checkpointing matches them by position.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from .. import torch_internals as internals
from ..cache import Section
from ..formula.call import Call, Operand
from ..formula.eager import evaluate
from ..kernels.runner import Picker, Run, picker
from ..torch_internals import any_requires_grad, is_intercepted
from .apart import set_apart
from .batching import batched
from .binding import Backend, Runner, runner_for
from .derivatives import Derivative, Flags, gradients, saving, tangents
from .kept import unpack_and_keep
from .parts import Part, parts_of
from .passing_on import passing_on
from .signatures import Bindings, signature
from .spare_seeds import run_over_a_spare


class _Recipe:
    """What all autograd nodes of one call share: what they save, from the pool of its inputs and outputs."""

    def __init__(self, call: Call, backend: Backend, wanted: Flags) -> None:
        self.call, self.backend, self.wanted = call, backend, wanted
        saved, self.constant = saving(call, wanted)
        self.numbers = [index for index in saved if index < len(call.inputs) and call.inputs[index].is_number]
        self.tensors = [index for index in saved if index not in self.numbers]
        self.pick_tensors, self.pick_numbers = picker(self.tensors), picker(self.numbers)


_recipes: Section[_Recipe] = Section(1)
_first_derivatives: Bindings[tuple[Picker, Run, Picker]] = Bindings()
_find_recipe, _find_first_derivative = _recipes.find, _first_derivatives.find


def apply(call: Call, operands: Sequence[Operand], backend: Backend) -> Sequence[Tensor]:
    """Run a call on any operands, recorded for whichever kinds of differentiation are active."""
    operands = _conforming(call, operands)
    lacks_data = internals.is_traced() or any(isinstance(x, Tensor) and internals.hides_data(x) for x in operands)
    if not internals.is_transformed() and not (lacks_data and isinstance(backend, str)):
        return run_differentiably(runner_for(call, operands, backend), operands)
    if lacks_data:
        return evaluate(call, operands, traced=True)
    return set_apart(
        _Transformable.apply(*_detaching(call.detached, operands), _Job(call, backend)), (), call.with_handles
    )


def run_differentiably(runner: Runner, operands: tuple[Operand, ...]) -> Sequence[Tensor]:
    if is_grad_enabled() and any_requires_grad(*operands):
        call = runner.call
        if call.has_unlike_branches and (parts := parts_of(call, operands)):
            return _apply_in_parts(runner, operands, parts)
        if call.detached:
            operands = _detaching(call.detached, operands)
        if call.passes_on:
            count, runner = len(call.outputs), passing_on(runner, operands)
            return set_apart(_apply_plain(*operands, runner), runner.call.apart, runner.call.with_handles)[:count]
        outputs: Sequence[Tensor] = _apply_plain(*operands, runner)
        return set_apart(outputs, call.apart, call.with_handles) if call.apart or call.with_handles else outputs
    return runner.run(operands)


def write_differentiably(runner: Runner, operands: Sequence[Any], originals: Sequence[Any]) -> None:
    """Overwrite the first operand, which the runner takes once more as its output. The backward reads `originals`."""
    _InPlace.apply(*operands, (runner, originals))


def _apply_in_parts(runner: Runner, operands: tuple[Operand, ...], parts: Sequence[Part]) -> Sequence[Tensor]:
    """The first node launches the call. The others are given aliases of its outputs."""
    first, *others = parts
    outputs = list(_apply_plain(*_detaching(first.detached, operands), Runner(first.call, *runner[1:])))
    for part in others:
        aliasing = Runner(part.call, runner.backend, lambda _: tuple([y.detach() for y in outputs]))
        aliases = _apply_plain(*_detaching(part.detached, operands), aliasing)
        for output in part.outputs:
            outputs[output] = aliases[output]
    apart = [y for part in parts for y in part.call.apart]
    return set_apart(outputs, apart, [y for part in parts for y in part.outputs if y in part.call.with_handles])


def _detaching(indices: Container[int], operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """Even an input that gets no gradient would have its own graph run, and freed, by our backward."""
    return tuple([x.detach() if nth in indices and isinstance(x, Tensor) else x for nth, x in enumerate(operands)])


def _conforming(call: Call, operands: Sequence[Operand]) -> tuple[Operand, ...]:
    """Gradients, tangents and unpacked tensors, in the form that the call was built for."""
    conforming = list(operands)
    for index, (operand, spec) in enumerate(zip(operands, call.inputs, strict=True)):
        if isinstance(operand, Tensor):
            if operand.shape != spec.shape:
                raise RuntimeError(
                    f"a tensor of shape {spec.shape} has become {tuple(operand.shape)} since the forward"
                )
            operand = internals.materialized(internals.unwrap_if_transform_ended(operand))
            conforming[index] = operand if operand.dtype == spec.dtype else operand.to(spec.dtype)
    return tuple(conforming)


def _save(ctx: Any, call: Call, backend: Backend, pool: tuple[Any, ...]) -> _Recipe:
    key: Any = call, backend, ctx.needs_input_grad
    if (recipe := _find_recipe(key)) is None:
        recipe = _Recipe(call, backend, key[2][:-1])
        recipe = _recipes.put(key, recipe) if isinstance(backend, str) else recipe
    ctx.state = recipe, recipe.pick_numbers(pool)
    ctx.save_for_backward(*recipe.pick_tensors(pool))
    ctx.set_materialize_grads(False)
    return recipe


def _backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
    if is_dynamo_compiling():
        return torch.compiler.disable(_backward)(ctx, *seeds)  # type: ignore[no-any-return]
    recipe, given = ctx.state
    if recipe.tensors:  # a node that saved no tensor may run any number of times, as PyTorch's do
        is_partial = hasattr(ctx, "kept")
        for output in recipe.call.branches:
            is_partial = is_partial or seeds[output] is None
        given += unpack_and_keep(ctx, recipe.call, recipe.tensors, seeds) if is_partial else ctx.saved_tensors
    given += seeds
    is_plain = not (is_grad_enabled() or is_intercepted())
    if bound := is_plain and (_find_first_derivative(recipe, given) or _bind_first_derivative(recipe, given)):
        operands, run, results = bound
        return results((*given, *run(operands(given)), None))  # type: ignore[no-any-return]
    indices = _derivative(recipe, given)[1]
    pool = [given[indices[index]] if index in indices else None for index in range(max(indices) + 1)]
    return *pull_back_call(recipe.call, recipe.wanted, pool, vars(ctx).pop("handles", {}), recipe.backend), None


def pull_back_call(
    call: Call, wanted: Flags, pool: Sequence[Any], handles: Mapping[int, Tensor], backend: Backend
) -> list[Tensor | None]:
    """The gradients of a call's inputs, from those, its outputs and the seeds. See apart.py for the handles."""
    seeded = tuple([seed is not None for seed in pool[-len(call.outputs) :]])
    derivative = gradients(call, wanted, seeded, *sorted(handles))
    return _evaluate(derivative, [*pool, *(handles[output] for output in sorted(handles))], backend)


def _derivative(recipe: _Recipe, given: Sequence[Any]) -> tuple[Derivative, dict[int, int]]:
    """`given` has the saved numbers, the saved tensors and the seeds. Also returns where each item of the pool is."""
    call = recipe.call
    first_seed, count = len(call.inputs) + len(call.outputs), len(call.outputs)
    indices = (*recipe.numbers, *recipe.tensors, *range(first_seed, first_seed + count))
    derivative = gradients(call, recipe.wanted, tuple([seed is not None for seed in given[-count:]]))
    return derivative, {index: nth for nth, index in enumerate(indices)}


def _bind_first_derivative(recipe: _Recipe, given: Sequence[Any]) -> tuple[Picker, Run, Picker] | None:
    """For a backward that is not itself recorded. None if a tensor is not as the forward saved it."""
    if (signatures := signature(given)) is None:
        return None
    (call, read, results), indices = _derivative(recipe, given)
    pick, run, count = picker([indices[index] for index in read]), _nothing, 0
    if call:
        operands, count = pick(given), len(call.outputs)
        for x, spec in zip(operands, call.inputs, strict=True):
            if isinstance(x, Tensor) and (x.shape != spec.shape or x.dtype != spec.dtype):
                return None
        first_seed = len(recipe.call.inputs) + len(recipe.call.outputs)
        spare = [nth for nth, x in enumerate(read) if x - first_seed in recipe.call.spare_seeds and x not in results]
        run = run_over_a_spare(call, operands, spare, recipe.backend)
    # The results are picked from `(*given, *outputs, None)`.
    shift = len(given) - 1 - max(indices)
    picked = [len(given) + count if y is None else indices.get(y, y + shift) for y in (*results, None)]
    return _first_derivatives.find_or_bind(recipe, signatures, lambda: (pick, run, picker(picked)))


def _nothing(operands: tuple[Any, ...], /) -> tuple[Tensor, ...]:
    return ()


def _evaluate(derivative: Derivative, pool: list[Any], backend: Backend) -> list[Tensor | None]:
    if derivative.call:
        pool += apply(derivative.call, [pool[index] for index in derivative.operands], backend)
    return [None if index is None else pool[index] for index in derivative.results]


class _Plain(Function):
    """The plain case, without the host time that `setup_context` costs."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        operands, (call, backend, run) = args[:-1], args[-1]
        outputs: tuple[Tensor, ...] = run(operands)
        if constant := _save(ctx, call, backend, operands + outputs).constant:
            ctx.mark_non_differentiable(*(outputs[index] for index in constant))
        return outputs

    backward = staticmethod(_backward)


class _InPlace(Function):
    """The written tensor must come first, or the gradient of a view's base is wrong."""

    @staticmethod
    def forward(ctx: Any, target: Tensor, *args: Any) -> Tensor:
        (call, backend, run), originals = args[-1]
        run((target, *args[:-1], target))
        ctx.mark_dirty(target)
        _save(ctx, call, backend, (*originals, target))
        return target

    backward = staticmethod(_backward)


@dataclass(frozen=True)
class _Job:
    """Not a tuple, which `torch.func` would take apart."""

    call: Call
    backend: Backend


class _Transformable(Function):
    """For `torch.func` and forward-mode AD."""

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        job = args[-1]
        operands = _conforming(job.call, args[:-1])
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
        recipe, tensors = ctx.state[0], iter(ctx.saved_tensors)
        pool = [next(tensors) if item is None else item for item in ctx.pool]
        derivative = tangents(recipe.call, tuple(seed is not None for seed in seeds[:-1]))
        return tuple(_evaluate(derivative, [*pool, *seeds[:-1]], recipe.backend))

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        job = args[-1]
        if any(x.lookup and in_dims[x.lookup.operand] is not None for x in job.call.inputs + job.call.outputs):
            each = torch.vmap(lambda *operands: evaluate(job.call, operands, traced=True), in_dims[:-1])
            return each(*args[:-1]), (0,) * len(job.call.outputs)  # no kernel takes an index for each sample
        call, operands = batched(job.call, args[:-1], in_dims[:-1], info.batch_size)
        outputs = apply(call, operands, job.backend)
        shapes = [(info.batch_size, *spec.shape) for spec in job.call.outputs]
        return tuple(y if y.shape == s else y.view(s) for y, s in zip(outputs, shapes, strict=True)), (0,) * len(shapes)


_apply_plain = internals.direct_apply(_Plain)
