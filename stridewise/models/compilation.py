"""`compile`: give each part of a model (structure.py) a `forward` of its own, which runs the class's compiled."""

import functools
import warnings
import weakref
from typing import Any, TypeVar

import torch
from torch import nn

from .. import torch_internals as internals
from ..backends import may_be_recomputed
from ..dynamo.allowance import with_own_code
from ..dynamo.entry import compile_graph, compiled_weights
from ..runtime.dry_run import current_dry_run, is_traced_by_others
from .attaching import attach_forward, plain_forward
from .decorators import Function, inside_decorators
from .probing import Probe, outer_call, probed, stop_before_layers
from .structure import Part, count_weights, is_lazy, parts_of

M = TypeVar("M", bound=nn.Module)

_IS_COMPILED = "stridewise_compiled"  # an attribute of our `forward`, which `functools.wraps` passes on


def compile(model: M) -> M:
    """Fuse a model's memory-bound work, in place, and return the model.

    Its class, signature, hooks and state dict stay, so a trainer takes it as before. The first calls compile it.

    >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    >>> sw.compile(model) is model
    True
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise TypeError(
            f"compile() takes an nn.Module that is not scripted, not {type(model).__name__}: "
            'for a function, use torch.compile(function, backend="stridewise")'
        )
    parts = parts_of(model)
    compilation = _Compilation(parts)
    for module, part in parts.items():
        if not hasattr(module.forward, _IS_COMPILED):
            attach_forward(module, compilation.forward_for(module, part))
    return model


class _Compilation:
    """What the parts of one model, and those of its deep copies, have in common."""

    def __init__(self, parts: dict[nn.Module, Part]) -> None:
        whole = [module for module, part in parts.items() if part in (Part.LAYER, Part.OTHER)]
        self.weights = count_weights(*whole)
        self.uncompiled: dict[int, int] = {}  # weights, by the part that holds them
        self.causes: dict[Function, str | None] = {}  # by the `forward` of those parts
        self.has_warned = False
        self.ran_plain: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # on their last call
        self.entries: dict[Function, Function] = {}  # so that equal layers share their graphs
        # Layers that cannot, as when each has its place in a cache, get Dynamo's usual allowance each.
        self.settings = internals.dynamo_settings(allowances=max(1, len(parts)))

    def forward_for(self, module: nn.Module, part: Part) -> Function:
        weights, is_on_the_way, was_lazy = count_weights(module), part is not Part.OTHER, is_lazy(module)

        @functools.cache  # by the class's `forward`, since sharding changes a module's class
        def compiled(plain: Function) -> Function:
            if part is Part.HOLDER:
                return plain
            return inside_decorators(plain, self._outer if part is Part.OUTER else lambda x: self._whole(x, weights))

        @functools.wraps(getattr(module.forward, "__func__", type(module).forward))
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            plain = plain_forward(module)
            if torch.compiler.is_dynamo_compiling():
                if is_on_the_way:
                    internals.while_tracing()(stop_before_layers)
                return plain(module, *args, **kwargs)
            # A checkpoint's second run must go the way of its first.
            if not internals.is_in_a_backward():
                must_be_plain = _is_watched(args) or (was_lazy and is_lazy(module))
                (self.ran_plain.add if must_be_plain else self.ran_plain.discard)(module)
            return (plain if module in self.ran_plain else compiled(plain))(module, *args, **kwargs)

        internals.never_compile_alone(forward)
        setattr(forward, _IS_COMPILED, True)
        return forward

    def _entry(self, function: Function) -> Function:
        def entry(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        if function not in self.entries:
            compiled = torch.compile(with_own_code(entry), backend=compile_graph)
            self.entries[function] = self.settings(compiled)
        return self.entries[function]

    def _outer(self, function: Function) -> Function:
        """It is compiled only if the layers will get the arguments that they get uncompiled."""
        entry, probe = self._entry(function), None

        @functools.wraps(function)
        def outer(*args: Any, **kwargs: Any) -> Any:
            nonlocal probe
            probe = probe or probed(function, args, kwargs)
            if probe is None or probe.cause or probe.asks_if_traced:
                _note_break(probe.cause if probe else None)
                return function(*args, **kwargs)
            token = outer_call.set(Probe())
            try:
                return entry(*args, **kwargs)
            finally:
                outer_call.reset(token)

        return outer

    def _whole(self, function: Function, weights: int) -> Function:
        entry = self._entry(function)

        @functools.wraps(function)
        def whole(*args: Any, **kwargs: Any) -> Any:
            token, caches = compiled_weights.set(tally := list[int]()), torch.is_autocast_cache_enabled()
            # Autocast would keep a half of each weight until the forward ends, which a checkpoint has no use for.
            torch.set_autocast_cache_enabled(caches and not may_be_recomputed())
            try:
                result = entry(*args, **kwargs)
            finally:
                torch.set_autocast_cache_enabled(caches)
                compiled_weights.reset(token)
            if 2 * sum(tally) < weights and (cause := self._cause(function, args, kwargs, has_graphs=bool(tally))):
                self._note_uncompiled(id(whole), weights, cause)
            return result

        return whole

    def _cause(self, function: Function, args: Any, kwargs: dict[str, Any], has_graphs: bool) -> str | None:
        """Why most of a part's weights reached no graph. None if it merely does not use them."""
        if function not in self.causes:
            if (probe := probed(function, args, kwargs)) is None:
                return None if internals.is_traced() else "torch.compile is turned off"
            self.causes[function] = probe.cause
        return self.causes[function] or (None if has_graphs else "it has reached Dynamo's limit on recompiling")

    def _note_uncompiled(self, part: int, weights: int, cause: str) -> None:
        _note_break(cause)
        self.uncompiled[part] = weights
        if 2 * sum(self.uncompiled.values()) > self.weights and not (self.has_warned or internals.is_traced()):
            self.has_warned = True
            warnings.warn(f"sw.compile: most of this model runs uncompiled. The cause: {cause}", stacklevel=4)


def _is_watched(args: tuple[Any, ...]) -> bool:
    """By a tracer, a transform or a hook on all modules, which must see the plain model."""
    if internals.is_intercepted() and (internals.is_transformed() or is_traced_by_others()):
        return True
    return internals.has_global_hooks() or any(type(x) is torch.fx.Proxy for x in args)


def _note_break(cause: str | None) -> None:
    if cause and (dry_run := current_dry_run()):
        dry_run.breaks[cause] += 1
