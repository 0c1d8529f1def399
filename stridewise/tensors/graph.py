"""A recorded function as a graph of tensors: a formula's steps, and a few more kinds that lowering removes.

A step stands for a tensor's elements in row-major order, and an elementwise step's arguments are as long as it is.
So a reshape needs no step, and a broadcast needs one.

- "view" takes elements from its argument, at an offset and strides (`Strided`).
- "cat" joins its arguments (`Joined`).
- "half" is its fp32 argument, which PyTorch would round to a half. rounding.py decides whether we do.
- "replace" is its argument, in place of a value whose history had these further inputs (a set of their indices).
- "torch" is computed by PyTorch, between two calls (`TorchOperation`). It may be just a tensor that the caller can see.

A reduction takes each run of as many elements as a row has (`Reduced`).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..formula import numbers
from ..formula.call import CPU
from ..formula.dtypes import DIMENSIONED, HALVES, NUMBER, ZERO_DIM, Kind, number_dtype
from ..formula.graph import Graph, Number, Step, Value
from ..formula.heads import product
from ..formula.operations import TypedValue
from ..formula.reductions import REDUCTIONS
from ..formula.shapes import Shape, broadcast_strides, dense_strides


class Meta(NamedTuple):
    """What the plain function's tensor would say of itself."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device


class Strided(NamedTuple):
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, offset: int, shape: Shape, strides: Shape, source_length: int) -> Strided | None:
        """With as few dimensions as possible, or None if it takes every element in order."""
        dims: list[tuple[int, int]] = []
        for size, stride in zip(shape, strides, strict=True):
            if dims and dims[-1][1] == size * stride:
                dims[-1] = dims[-1][0] * size, stride
            elif size != 1:
                dims.append((size, stride))
        if not offset and (dims or [(1, 1)]) == [(source_length, 1)]:
            return None
        return cls(offset, tuple(size for size, _ in dims), tuple(stride for _, stride in dims))

    @classmethod
    def broadcasting(cls, own_shape: Shape, shape: Shape) -> Strided | None:
        return cls.of(0, shape, broadcast_strides(shape, own_shape, dense_strides(own_shape)), math.prod(own_shape))


class View(NamedTuple):
    strided: Strided | None
    take: Callable[[Tensor], Tensor]  # the same view of a real tensor
    is_tracked: bool = True  # by autograd
    is_counted: bool = True  # whether a write through it changes the version
    writes_before: int = 0  # to its root, when it was taken


@dataclass(frozen=True)
class _Bypassed:
    """A view that is no longer in the history of those taken from it, and so equals no result."""

    take: Callable[[Tensor], Tensor]

    def __call__(self, tensor: Tensor) -> Tensor:
        return self.take(tensor)


class StoredTensor(NamedTuple):
    """A step as a real tensor, or a view of that."""

    step: int
    meta: Meta
    views: tuple[Callable[[Tensor], Tensor], ...] = ()
    result: int | None = None  # tells a function's results from equal values, with which they share no memory
    is_bare: bool = False  # as its call gives it, before it joins the history of inputs that it does not read


class TorchOperation(NamedTuple):
    function: Any  # of tensors, or a description of work that lowering has a stage for
    operands: tuple[StoredTensor, ...]
    meta: Meta
    why: str = ""  # for `explain`


def as_returned(result: Tensor) -> Tensor:
    """The function of a step after which calls read a result from memory."""
    return result


def as_written(input: Tensor, *values: Tensor) -> Tensor:
    """Likewise for an input with these values in it. Lowering turns it into the write."""
    return input


class Reduced(NamedTuple):
    """What the user reduced, before a view moved those dimensions to the end."""

    shape: Shape
    dims: tuple[int, ...]  # none of size 1

    @property
    def length(self) -> int:
        return math.prod(self.shape[dim] for dim in self.dims)


class BakedScalar(NamedTuple):
    """A number that a path fixes, such as a row's length. It is passed at launch too."""

    number: Number
    dtype: torch.dtype
    text: str = ""  # in a step, where it keeps -0.0 apart from 0.0


class Joined(NamedTuple):
    dim: int
    sizes: Shape  # of the parts, along `dim`
    by_torch: TorchOperation  # in case no call can hold the parts


class Described(NamedTuple):
    meta: Meta
    origin: str  # the torch call that made it, for `explain`


class PendingWrite(NamedTuple):
    """New values for a view of an input."""

    views: tuple[View, ...]
    value: Traced
    is_tracked: bool
    versions: int  # how many in-place operations gave them


class NumberRule(NamedTuple):
    """How a number among the inputs is checked and converted, on every call."""

    input_index: int
    rule: numbers.Rule
    dtype: torch.dtype


@dataclass(eq=False, slots=True)
class RuntimeScalar:
    """A number that is passed at launch, so that a new value compiles nothing."""

    graph: TensorGraph
    input_index: int
    number: Number  # on this call
    dtype: torch.dtype
    is_large: bool  # beyond int64

    @property
    def meta(self) -> Meta:
        return Meta((), (), self.dtype, CPU)

    @property
    def kind(self) -> Kind:
        return self.dtype, NUMBER


class Traced:
    """A tensor of the function. Tensors that share memory share a root, so each sees the others' writes."""

    __slots__ = (
        "_root",
        "_views",
        "current",
        "final",
        "given",
        "graph",
        "kind",
        "meta",
        "read_back",
        "writes",
        "written",
    )

    def __init__(self, graph: TensorGraph, meta: Meta, current: Value, is_input: bool = False) -> None:
        if meta.dtype in HALVES and current.dtype != meta.dtype and current.step.op != "half":
            graph.describe(current, meta)
            current = graph.add(Step("half", (current.index,), current.dtype, meta.dtype))
        self.graph, self.meta, self.current = graph, meta, current
        self.given = current if is_input else None  # an input's values before any write
        self.written: tuple[PendingWrite, ...] = ()  # to an input, in order
        # The real tensors from which later steps read a root's last values, each with the views that lead to it.
        self.read_back: tuple[tuple[tuple[View, ...], Value], ...] = ()
        self.final: Value | None = None  # once there is one: the step that the root's results are taken from
        self.kind: Kind = meta.dtype, DIMENSIONED if meta.shape else ZERO_DIM
        self._root: Traced | None = None
        self._views: tuple[View, ...] = ()
        self.writes = 0  # to a root
        graph.hold(current, meta)

    @property
    def root(self) -> Traced:
        return self._root or self

    @property
    def views(self) -> tuple[View, ...]:
        """Those that lead from the root to this tensor. After a write, autograd links each straight to the root."""
        stale = sum(view.writes_before < self.root.writes for view in self._views[1:])
        return *(view._replace(take=_Bypassed(view.take)) for view in self._views[:stale]), *self._views[stale:]

    @property
    def is_input(self) -> bool:
        return self.given is not None

    @property
    def input_index(self) -> int:
        """Of an input."""
        return self.given.step.detail[0]  # type: ignore[union-attr, no-any-return]

    @property
    def value(self) -> Value:
        """A computed half is still in fp32."""
        return (self._root or self).through(self.views)

    def through(self, views: tuple[View, ...]) -> Value:
        """The value of these views of a root."""
        value = self.current
        if real := [(len(own), tensor) for own, tensor in self.read_back if views[: len(own)] == own]:
            taken, value = max(real, key=operator.itemgetter(0))
            views = views[taken:]
        elif self.written and same_elements((last := self.written[-1]).views, views):
            value, views = last.value.current, tuple(view._replace(strided=None) for view in views)
        for view in views:
            if not view.is_tracked:
                value = value.apply("detach")
            value = self.graph.view(value, view.strided, self.meta.device)
        return value

    @property
    def rounded(self) -> Value:
        return self.value.to(self.meta.dtype)

    def viewed(self, view: View, meta: Meta) -> Traced:
        other = Traced(self.graph, meta, self.root.current)
        other._root, other._views = self.root, (*self._views, view._replace(writes_before=self.root.writes))
        self.graph.hold(other.value, meta)
        return other

    def as_view_of_root(self, result: int | None = None) -> StoredTensor:
        root = self.root
        views = tuple(view.take for view in self.views)
        if root.given:
            return StoredTensor((root.final or root.given).index, root.meta, views)
        return StoredTensor((root.final or root.rounded).index, root.meta, views, result)

    def read_from_memory(self, results: Sequence[int]) -> int:
        """From now on, steps read the real tensor that has these last values. Returns its step.

        `results` are the numbers of its root among the function's results, or else of the values written to it.
        """
        graph, root = self.graph, self.root
        if self.written:
            values = (write.value.as_view_of_root(nth) for write, nth in zip(self.written, results, strict=True))
            computed = TorchOperation(as_written, (self.as_view_of_root(), *values), self.meta)
        else:
            root.final = root.final or root.given or root.rounded
            computed = TorchOperation(as_returned, (self.as_view_of_root(results[0]),), self.meta)
        real = graph.add(Step("torch", (), self.meta.dtype, computed))
        graph.describe(real, self.meta)
        graph.visible.add(real.index)
        root.final = real if self.written else root.final
        root.read_back += ((self.views, real),)
        return real.index

    def as_stored(self) -> StoredTensor:
        """Its own elements, in any layout, for PyTorch to read."""
        if self.root.is_input and not self.root.written:
            return self.as_view_of_root()
        meta = self.meta._replace(strides=dense_strides(self.meta.shape)) if self.views else self.meta
        return StoredTensor(self.rounded.index, meta)


def same_elements(a: tuple[View, ...], b: tuple[View, ...]) -> bool:
    return [view.strided for view in a if view.strided] == [view.strided for view in b if view.strided]


class _Facts(NamedTuple):
    varies: bool
    history: frozenset[int]
    last_reduction: int
    depth: int
    classes: int


class TensorGraph(Graph):
    def __init__(self) -> None:
        super().__init__()
        self.described: dict[int, Described] = {}  # the steps that are tensors of the function
        self.decisive: set[int] = set()  # the tensors of integers or bools, and the arguments of other jumps
        self.tensors: set[int] = set()  # the inputs that are not numbers
        self.rules: list[NumberRule] = []
        self.origin = "an argument"  # of the operation being added
        self.autocast: dict[str, torch.dtype] = {}  # by each type of device on which autocast is on for it
        self.grad = True  # False inside a `no_grad` block
        self.written: list[Traced] = []  # the root of each write, in order
        self.behind_aliases: set[int] = set()  # the inputs behind values that are written to detached tensors
        self.visible: set[int] = set()  # the steps that are real tensors which the caller sees; see visible.py
        self._facts: list[_Facts] = []

    def describe(self, value: Value, meta: Meta) -> None:
        if value.index not in self.described:
            self.described[value.index] = Described(meta, self.origin)

    def hold(self, value: Value, meta: Meta) -> None:
        """A tensor of the function has this value."""
        self.describe(value, meta)
        if not meta.dtype.is_floating_point:
            self.decisive.add(value.index)

    def tensor(self, input_index: int, meta: Meta) -> Traced:
        self.tensors.add(input_index)
        return Traced(self, meta, self.input(input_index, meta.dtype), is_input=True)

    @property
    def writes(self) -> list[tuple[Traced, PendingWrite]]:
        """Those that reach inputs. Their values are numbered after the function's results."""
        return [(root, write) for root in dict.fromkeys(self.written) for write in root.written]

    def _facts_of(self, index: int) -> _Facts:
        for new in range(len(self._facts), index + 1):
            op, args, _, detail = step = self.steps[new]
            read = [self._facts[arg] for arg in self.arguments(new)]
            own = frozenset({detail[0]} & self.tensors if op == "input" else detail if op == "replace" else ())
            varies = (
                bool(own)
                if op == "input"
                else op in ("cat", "torch", "index", *REDUCTIONS) or any(x.varies for x in read)
            )
            history = own.union(*(x.history for x in read)) if step.passes_gradients else frozenset()
            last_reduction = new if op in REDUCTIONS else max([x.last_reduction for x in read if args], default=-1)
            depth = max([x.depth for x in read], default=0) + (new in self.visible)
            classes = 0 if op in (*REDUCTIONS, "torch") else max([x.classes for x in read], default=0)
            classes = detail.meta.shape[-1] if op == "torch" and detail.function is product else classes
            self._facts.append(_Facts(varies, history, last_reduction, depth, classes))
        return self._facts[index]

    def depth(self, index: int) -> int:
        """The most visible tensors on a path to a step. Only steps of one depth can share a call."""
        return self._facts_of(index).depth

    def classes(self, index: int) -> int:
        """The width of the product from whose elements a step is computed, before any reduction. Otherwise 0."""
        return self._facts_of(index).classes

    def arguments(self, index: int) -> tuple[int, ...]:
        """The steps that a step is computed from, whether by a kernel or by PyTorch."""
        op, args, _, detail = self.steps[index]
        return tuple(operand.step for operand in detail.operands) if op == "torch" else args

    def varies(self, index: int) -> bool:
        """Whether a step depends on a tensor, and not on numbers alone."""
        return self._facts_of(index).varies

    def history(self, index: int) -> frozenset[int]:
        """The inputs to which PyTorch would pass a step's gradient."""
        return self._facts_of(index).history

    def differentiated(self, results: Iterable[int], avoiding: int | None = None) -> set[int]:
        """These steps, and those to which they pass a gradient without going through that one."""
        steps = set(results)
        for index in reversed(range(len(self.steps))):
            if index in steps and index != avoiding and self.steps[index].passes_gradients:
                steps.update(self.arguments(index))
        return steps

    def replacing(self, old: Value, new: Value) -> Value:
        """PyTorch gives a value that is overwritten a gradient of zeros."""
        lost = self.history(old.index) - self.history(new.index)
        return self.add(Step("replace", (new.index,), new.dtype, lost)) if lost else new

    def last_reduction(self, index: int) -> Reduced | None:
        """Of those that a step depends on."""
        last = self._facts_of(index).last_reduction
        return None if last < 0 else self.steps[last].detail

    def number(self, number: Number, dtype: torch.dtype) -> Value:
        return self.add(Step("input", (), number_dtype(number), (BakedScalar(number, dtype, repr(number)), 0))).to(
            dtype
        )

    def index(self, length: int, device: torch.device) -> Value:
        """The numbers from 0, without memory."""
        dtype = torch.int32 if length < 2**31 else torch.int64
        index = self.add(Step("index", (), dtype, (length, device)))
        self.describe(index, Meta((length,), (1,), dtype, device))
        return index

    def view(self, value: Value, strided: Strided | None, device: torch.device) -> Value:
        if strided is None or not self.varies(value.index):
            return value
        viewed = self.add(Step("view", (value.index,), value.dtype, strided))
        if viewed.index not in self.described:
            self.describe(viewed, Meta(strided.shape, dense_strides(strided.shape), value.dtype, device))
        return viewed

    def operand(
        self, x: Traced | RuntimeScalar | BakedScalar | Number, shape: Shape, rule: numbers.Rule, dtype: torch.dtype
    ) -> TypedValue:
        """A tensor broadcast to `shape`, or a number by its rule for an operation in `dtype`."""
        if isinstance(x, Traced):
            value, own = x.value, x.meta.shape
            if own != shape:
                value = self.view(value, Strided.broadcasting(own, shape), x.meta.device)
            return TypedValue(value, *x.kind)
        if isinstance(x, RuntimeScalar):
            value = self.input(x.input_index, number_dtype(rule(dtype, x.number)))
            if x.is_large or rule is not numbers.operand:
                self.rules.append(NumberRule(x.input_index, rule, dtype))
            return TypedValue(value, *x.kind)
        if isinstance(x, BakedScalar):
            return TypedValue(self.number(number := rule(dtype, x.number), number_dtype(number)), x.dtype, NUMBER)
        number = rule(dtype, x)
        return TypedValue(self.constant(number, number_dtype(number)), number_dtype(x), NUMBER)
