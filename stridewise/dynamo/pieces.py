"""A packed projection is cut into pieces, such as queries, keys and values. Join their gradients in one pass."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..autograd.binding import Runner
from ..autograd.function import run_differentiably
from ..autograd.signatures import bindable_signature
from ..cache import Section
from ..formula.call import Call
from ..fusion.builtin import builtin, recorded
from ..runtime.executor import backend_in_effect
from .memory import buffers
from .nodes import example, name_of, needs_gradient, retarget
from .roles import Role, Verdict, decide, only_feeds_regions, role

_MAX_PIECES = 8

_calls: Section[Call] = Section(1)


def split_slices(graph: Graph) -> None:
    """Autograd pads each slice's gradient with zeros and adds those up. A `split`'s it only joins."""
    memory = buffers(graph)
    for node in list(graph.nodes):
        ranges = [_range_of(x, node) for x in node.users]
        if len(ranges) < 2 or not all(ranges) or not memory[node].is_private or only_feeds_regions(node):
            continue
        slices = sorted(zip(filter(None, ranges), node.users, strict=True), key=lambda pair: pair[0].start)
        sizes, first = [len(own) for own, _ in slices], min(node.users)
        starts = [*(own.start for own, _ in slices), example(node).shape[-1]]
        if starts == [0, *itertools.accumulate(sizes)] and _has_one_mode(first, max(node.users)):
            with graph.inserting_before(first):
                split = graph.call_method("split", (node, sizes, -1))
            split.meta["example_value"] = tuple(example(x) for _, x in slices)
            split.stack_trace = first.stack_trace
            for nth, (_, x) in enumerate(slices):
                retarget(x, operator.getitem, split, nth)


def _range_of(node: Node, whole: Node) -> range | None:
    """If it is a fixed slice of the last dimension, and passes a gradient."""
    if node.target is not operator.getitem or node.all_input_nodes != [whole] or role(node) is not Role.VIEWS:
        return None
    index, like = node.args[1], example(whole)
    if not (isinstance(like, Tensor) and like.dim() and type(like.shape[-1]) is int and needs_gradient(node)):
        return None
    *before, last = index if isinstance(index, tuple) and index else (index,)
    is_last = before in ([...], [slice(None)] * (like.dim() - 1))
    return range(like.shape[-1])[last] if is_last and isinstance(last, slice) and last.step in (None, 1) else None


def _has_one_mode(first: Node, last: Node) -> bool:
    while first is not last and role(first) is not Role.ACTS:
        first = first.next
    return first is last


class EqualPieces(NamedTuple):
    """Of a dense layer's result, along the last dimension of a view that may unflatten it and swap others."""

    split: Node
    unswapped: Node
    bias_dims: int  # how many dimensions the bias has become
    swapped: tuple[int, ...]

    @classmethod
    def of(cls, product: Node) -> "EqualPieces | None":
        width, node = example(product).shape[-1], product
        while (user := _only_view(node)) and name_of(user) in ("view", "reshape", "unflatten"):
            node = user
        shape, swapped = example(node).shape, tuple[int, ...]()
        if user and name_of(user) == "transpose" and list(map(type, user.args[1:])) == [int, int]:
            swapped, user = user.args[1:], _only_view(user)  # type: ignore[assignment]
        if not user or name_of(user) not in ("split", "chunk") or {-1, len(shape) - 1} & set(swapped):
            return None
        fixed = list(itertools.takewhile(lambda size: type(size) is int, reversed(shape)))
        counts = [count + 1 for count in range(len(fixed)) if _is_fixed(width, math.prod(fixed[: count + 1]))]
        pieces = example(user)
        are_equal = counts and all(_is_fixed(x.shape[-1], shape[-1] / len(pieces)) for x in pieces)
        return cls(user, node, counts[0], swapped) if are_equal and 1 < len(pieces) <= _MAX_PIECES else None

    def sum_gradient_of(self, bias: Node) -> None:
        """In the pass that joins theirs."""
        retarget(self.split, _in_pieces, self.unswapped, bias, len(example(self.split)), self.bias_dims, self.swapped)
        for changed in (self.split, *self.split.users):
            decide(changed, Verdict(Role.READS))


def _only_view(node: Node) -> Node | None:
    return node.next if list(node.users) == [node.next] and role(node.next) is Role.VIEWS else None


def _is_fixed(size: object, value: float) -> bool:
    """Whether it has this value in every call."""
    return type(size) is int and size == value


@builtin("pieces")
def _biased_pieces(biased: Tensor, bias: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(piece.clone() for piece in (biased + bias.to(biased.dtype)).chunk(count, -1))


def _in_pieces(biased: Tensor, bias: Tensor, count: int, bias_dims: int, swapped: Sequence[int]) -> Sequence[Tensor]:
    """Only views, with the backward of `_biased_pieces`. Nothing may write to them."""
    if bias.requires_grad:
        bias = bias.view(biased.shape[-bias_dims:]) if bias_dims > 1 else bias
        key = count, bindable_signature((biased, bias))
        if (call := _calls.find(key)) is None:
            call = recorded(_biased_pieces, (biased, bias), (count,)).only_call
            call = _calls.put(key, call) if key[1] else call
        views = biased.detach().chunk(count, -1)
        runner = Runner(call, backend_in_effect(), lambda _: tuple(x.detach() for x in views))
        pieces: Sequence[Tensor] = run_differentiably(runner, (biased, bias))
    else:
        pieces = biased.chunk(count, -1)
    return [torch.transpose(x, *swapped) for x in pieces] if swapped else pieces
