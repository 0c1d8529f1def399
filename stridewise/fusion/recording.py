"""One run of a function on stand-ins, followed through the tree of known recordings."""

import math
import traceback
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, get_default_dtype, is_grad_enabled
from torch.overrides import TorchFunctionMode, handle_torch_function

from .. import torch_internals as internals
from ..formula.numbers import is_large
from ..runtime.dry_run import is_traced_by_others
from ..runtime.operands import autocast_dtypes, tensors_in
from ..tensors.errors import Unknown
from ..tensors.graph import Meta
from ..tensors.torch_ops.indexing import INDEXING, has_a_tensor
from ..tensors.torch_ops.random import new_seed, random_integers
from ..tensors.torch_ops.rearranging import REORDERING
from ..tensors.torch_ops.rewrites import DRAWS, READS_ONLY_METADATA, REWRITES
from ..tensors.torch_ops.spellings import KNOWN, Spelling, name_of, spelling_of
from ..torch_internals import (
    count_function_modes,
    is_any_autocast_enabled,
    is_forward_grad_enabled,
    pop_function_mode,
    push_function_mode,
)
from . import independent
from .builder import Builder
from .refusal import refuse, refuse_without_grad, users_line
from .schedules import predict
from .stand_ins import ENDED, METADATA, StandIn
from .state import RecordingState
from .tree import LARGE, NESTED, NOT_RECORDED, ROOT, Node, Pattern, TorchCall, nodes, slots_of

MAX_OPERATIONS = 1000  # that lead to one value
_CONSTANTS = (type(None), type(...), bool, int, float, str, type, torch.dtype, torch.device, torch.memory_format)
_OF_THE_OBJECT = ("__repr__", "grad", "requires_grad", "is_leaf")  # these need no values that are still to come
_GETITEM = Tensor.__getitem__
_known_node, _known_spelling = nodes.find, KNOWN.get
_idle: list["Recording"] = []  # `pop` and `append` are atomic, so a thread has its recording to itself


def current() -> "Recording | None":
    """The recording that would see a torch call."""
    return next((mode for mode in reversed(internals.function_modes()) if type(mode) is Recording), None)


def begin(inputs: list[Any], signatures: Any, function: Hashable = None, nested: Collection[int] = ()) -> "Recording":
    """Start with these arguments in the first slots. `signatures` is None unless they are ordinary and untransformed.

    `nested` has the ids of more arguments, which the function is given as they are, inside its containers.
    """
    try:
        recording = _idle.pop()
    except IndexError:
        recording = Recording()
    recording.function, recording.options, recording.has_predicted = None if signatures is None else function, (), False
    if signatures is None:
        recording.level, recording.is_traced = internals.transform_level(), internals.is_traced()
        signatures = (*map(recording.described, inputs), recording.is_traced, internals.is_transformed())
    recording.grad, recording.forward_grad = modes = is_grad_enabled(), is_forward_grad_enabled()
    key = (signatures, get_default_dtype(), modes)
    recording.node = _known_node(key) or recording.keep(
        nodes, key, ROOT.with_inputs(key, [*map(recording.meta_of, inputs)], True)
    )
    recording.root, recording.inputs, recording.nested = recording.node, inputs, nested
    if len(recording.stand_ins) < len(inputs):
        recording.grow()
    return recording


class Recording(RecordingState, TorchFunctionMode):
    """The function mode that answers each torch call with stand-ins."""

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        modes = count_function_modes()
        try:
            push_function_mode(self)
            return function(*args, **kwargs)
        except ValueError as error:  # `vmap` wraps a stand-in in C++, unseen, and fails to find its dimension
            *_, (frame, _) = traceback.walk_tb(error.__traceback__)
            if internals.is_wrapping_for_vmap(frame) and any(type(x) is StandIn for x in frame.f_locals.values()):
                refuse("`vmap` inside the function: apply it to the fused function", frame)
            raise
        finally:
            while count_function_modes() > modes:  # an interrupt may leave this mode on the stack twice, or not at all
                pop_function_mode()

    def end(self) -> None:
        """A stand-in that the function has stored away becomes real if it can, and is never used again."""
        if self.held():
            independent.settle(self)
            for slot in self.held():
                vars(self.release(slot))["recording"] = ENDED
        self.inputs, self.nested, self.builder, self.level, self.is_traced = [], (), None, 0, False
        if self.real or self.kept or self.draws or self.indexed:
            self.slots, self.real, self.addresses, self.draws, self.kept = {}, {}, {}, {}, []
            self.memory, self.indexed = {}, 0
        _idle.append(self)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling = _known_spelling(func)
        if spelling is None or not spelling.passes_numbers:
            is_indexing = func in INDEXING and (func is not _GETITEM or has_a_tensor(args[1]))
            if is_indexing and (result := self._indexed(func, args, kwargs or {})) is not NotImplemented:
                return result
            if func in READS_ONLY_METADATA:
                func, args, kwargs = READS_ONLY_METADATA[func](*args, **kwargs or {})
            if (spelling := _known_spelling(func) or spelling_of(func)) is None:
                return self._not_known(func, args, kwargs or {})
        numbers: list[Any] = []
        patterns: list[Pattern] = []
        keywords: tuple[Any, ...] = ()
        try:
            for x in args:
                if type(x) is StandIn and x.recording is self:
                    patterns.append(x.slot)
                elif type(x) is float and spelling.passes_numbers and x not in spelling.constants:
                    patterns.append(float)
                    numbers.append(x)
                else:
                    patterns.append(self._pattern(x, spelling, numbers))
            if kwargs:
                keywords = tuple([(name, self._pattern(x, spelling, numbers)) for name, x in kwargs.items()])
        except Unknown as unknown:
            return independent.run(self, f"`{name_of(func)}` with {unknown}", func, args, kwargs or {})
        key = (
            self.node,
            func,
            is_grad_enabled(),
            is_forward_grad_enabled(),
            autocast_dtypes() if is_any_autocast_enabled() else (),
            tuple(patterns),
            keywords,
        )
        node = _known_node(key) or self._branch(key, numbers)
        if node is NOT_RECORDED:
            return independent.run(self, f"`{name_of(func)}`", func, args, kwargs or {})
        if numbers:
            self.inputs += numbers
        if node.rules:
            self._apply_rules(node)
        self.node, result = node, node.result
        if len(self.stand_ins) < node.slot_count:
            self.grow()
        if type(result) is int:
            return self.real[result] if result in self.real else self.stand_ins[result]
        return node.container([self.real.get(slot, self.stand_ins[slot]) for slot in result])  # type: ignore[union-attr]

    def _apply_rules(self, node: Node) -> None:
        try:
            for input_index, rule, dtype in node.rules:
                self.inputs[input_index] = rule(dtype, self.inputs[input_index])
        except Exception:  # which the function may catch, to go another way
            del self.inputs[self.node.input_count :]
            self.builder = None
            raise

    def _not_known(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(func)
        if name in METADATA and args and func.__name__ != "__set__":
            if type(args[0]) is StandIn:
                return METADATA[name](args[0].recording.meta(args[0].slot), *args[1:], **kwargs)
            return func(*args, **kwargs)
        if (
            name in _OF_THE_OBJECT
            and func.__name__ in ("__get__", "__repr__")  # and not `torch.autograd.grad`
            and (given := self._given(args[0])) is not None
        ):
            if name != "grad":
                independent.make_writes_seen(self, args[:1])
            return func(given, *args[1:], **kwargs)
        if func in REORDERING and independent.depends_on_arguments(self, tensors_in((args, kwargs))):
            with self:
                return REORDERING[func](*args, **kwargs)
        if func in REWRITES and (result := self._rewritten(func, args, kwargs)) is not NotImplemented:
            return result
        return independent.run(self, independent.describe(func), func, args, kwargs)

    def _given(self, x: Tensor) -> Tensor | None:
        """The real tensor that this is, or that it stands for as an argument."""
        if type(x) is not StandIn:
            return x
        return self.inputs[x.slot] if x.recording is self and x.slot < self.root.slot_count else None

    def _rewritten(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # A draw for a tensor that no argument leads to is PyTorch's.
        if func in DRAWS and not independent.depends_on_arguments(self, tensors_in((args, kwargs))):
            return NotImplemented
        try:
            with self:
                return REWRITES[func](self._draw, *args, **kwargs)
        finally:
            self.draws.clear()  # each call takes a seed of its own, as it would alone

    def _indexed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if "out" in kwargs or not independent.depends_on_arguments(self, tensors_in((args, kwargs))):
            return NotImplemented
        with self:
            return INDEXING[func](*args, **kwargs)

    def _draw(self, like: Tensor, is_coarse: bool) -> Tensor:
        seed, count = self.draws.get(like.device) or (new_seed(like.device), 0)
        self.draws[like.device] = seed, count + 1
        return handle_torch_function(random_integers, (like, seed), like, seed, count, is_coarse)  # type: ignore[no-any-return]

    def _pattern(self, x: Any, spelling: Spelling, numbers: list[Any]) -> Pattern:
        kind = type(x)
        if kind is int or kind is float:
            if not spelling.passes_numbers or x in spelling.constants:
                return (kind, x) if x else (kind, x, repr(x))  # since -0.0 equals 0.0
            numbers.append(x)
            return LARGE if is_large(x) else kind
        if isinstance(x, Tensor):
            return self.slot_of(x)
        if kind in _CONSTANTS:
            return kind, x
        if kind in NESTED:
            items = (x.start, x.stop, x.step) if kind is slice else x
            return kind, *[self._pattern(item, spelling, numbers) for item in items]
        if isinstance(x, (np.generic, int, float)):  # or a subclass, such as an enum
            plain = x.item() if isinstance(x, np.generic) else float(x) if isinstance(x, float) else int(x)
            if type(plain) in _CONSTANTS:
                return self._pattern(plain, spelling, numbers)
        raise Unknown(f"an argument of type {kind.__name__}")

    def _builder(self) -> Builder:
        """One that has the path so far, and can add the next call."""
        if self.builder is None:
            self.builder = Builder(self.node, self.inputs, self.grad)
        elif self.builder.node is not self.node:
            self.builder.catch_up(self.node, self.inputs)
        return self.builder

    def _branch(self, key: tuple[Any, ...], numbers: list[Any]) -> Node:
        """Decide about a call that no run has made at this point."""
        if predict(self) and (predicted := _known_node(key)):
            return predicted
        call = TorchCall(*key[1:])
        reads = call.reads
        real = {slot: self.real[slot] for slot in slots_of(reads) if slot in self.real}
        is_dependent = reads & self.node.dependent
        if self.forward_grad > call.forward_grad:
            return refuse_without_grad() if is_dependent else self.keep(nodes, key, NOT_RECORDED)
        if not is_dependent:
            has_subclass = any(type(x) not in internals.ORDINARY_TYPES for x in real.values())
            is_tracked = self.is_traced and is_traced_by_others()  # a tracer would lose a tensor that `settle` swapped
            if has_subclass or is_tracked or not reads or self._writes_a_counter(call):
                return self.keep(nodes, key, NOT_RECORDED)
        try:
            if any(self.meta(slot) is None for slot in real):
                raise Unknown("a tensor from outside its arguments whose dtype, layout or transform no kernel takes")
            builder = self._builder()
            if builder.operations_behind(reads).bit_count() >= MAX_OPERATIONS:
                raise Unknown(f"more than {MAX_OPERATIONS} operations that lead to one value")
            line = " at {}:{}".format(*users_line()) if self.is_traced else ""
            node = builder.extend(call, reads, self.inputs + numbers, line)
            if not is_dependent and any(map(_may_be_a_size, node.metas)):
                raise Unknown  # PyTorch reads a size in C++, where no mode could supply its value
        except Unknown as unknown:
            self.builder = None  # it may hold half of the operation
            return refuse(str(unknown)) if is_dependent else self.keep(nodes, key, NOT_RECORDED)
        except Exception:
            self.builder = None
            raise
        builder.node = self.keep(nodes, key, node)
        return builder.node

    def _writes_a_counter(self, call: TorchCall) -> bool:
        """Such as an optimizer's step, which Python is about to read."""
        target = self.meta(call.args[0]) if call.args and type(call.args[0]) is int else None
        is_small = target is None or math.prod(target.shape) == 1 or not target.dtype.is_floating_point
        return KNOWN[call.func].writes(call.kwargs) and is_small and not call.reads & self.node.pending


def _may_be_a_size(meta: Meta | None) -> bool:
    return meta is not None and not meta.dtype.is_floating_point and math.prod(meta.shape) == 1


# Dynamo may be watching a caller, or a compiled function that is called from a fused one.
internals.never_compile_alone(Recording.__torch_function__)
