"""What a recorded function became: stages, in order, that read from a pool of values and add to it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ..formula.graph import Number
from .stages import Stage

Views = tuple[Callable[[Tensor], Tensor], ...]  # each takes a view of the one before


def take_views(views: Sequence[Callable[[Tensor], Tensor]], tensor: Tensor) -> Tensor:
    for take in views:
        tensor = take(tensor)
    return tensor


class ScheduledWrite(NamedTuple):
    input_index: int
    views: Views  # that lead to the written part
    is_tracked: bool  # by autograd
    needs_grad: bool  # it is tracked, and its values or its target need a gradient
    versions: int  # by how many the version counter goes up


class Schedule(NamedTuple):
    """The pool starts with the function's inputs and then `numbers`."""

    input_count: int
    tensors: tuple[int, ...]  # the inputs that are not numbers, even those that give only a shape
    numbers: tuple[Number, ...]  # that the recording fixed, such as a row's length
    stages: tuple[Stage, ...]
    pool_size: int
    results: tuple[int, ...]  # pool indices
    writes: tuple[ScheduledWrite, ...] = ()  # all that its stages make
    may_record: bool = True  # for autograd. An optimizer's step does not, whatever requires grad
    # It writes values that need a gradient to a detached tensor, which gets a history that no stage could give it.
    needs_pytorch: bool = False
    enables_grad: bool = False  # the caller has gradients off, and some of its operations have them on
    has_no_grad_part: bool = False  # some of its operations have them off, and others or the caller on
