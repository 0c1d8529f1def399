"""Interleaved windows, such as `x[..., 0::2]` and `x[..., 1::2]`, become one port of wider integers.

Alone, each would take a narrow access for every element. Together they are dense, and the formula takes them apart.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..formula.graph import Formula, Graph, Step, Value
from ..formula.shapes import Shape
from .space import Port

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16}


class _Word(NamedTuple):
    port: Port
    strides: Shape
    members: tuple[int, ...]  # the ports that it holds, from its lowest bits


def packed(
    formula: Formula, scalars: Sequence[int], ports: Sequence[Port], strides: Sequence[Shape], shape: Shape
) -> tuple[Formula, list[Port], list[Shape]]:
    words = _words(ports, strides, shape)
    if all(len(word.members) == 1 for word in words):
        return formula, list(ports), list(strides)
    graph, loaded = Graph(), iter(range(len(ports)))
    inputs: dict[_Word, Value] = {}

    def unpacked(index: int, _: Sequence[Value]) -> Value | None:
        step = formula.steps[index]
        if step.op != "input" or step.detail[0] in scalars:
            return None
        word = words[port := next(loaded)]
        if word not in inputs:
            inputs[word] = graph.add(step._replace(dtype=word.port.dtype))
        unpack = Step("unpack", (inputs[word].index,), step.dtype, word.members.index(port))
        return graph.add(unpack) if len(word.members) > 1 else inputs[word]

    values = graph.copy(formula, unpacked)
    results = dict(zip(loaded, (values[step] for steps in formula.results for step in steps), strict=True))

    def joined(word: _Word) -> Value:
        if len(word.members) == 1:
            return results[word.members[0]]
        narrow = (results[port].to(ports[port].dtype).index for port in word.members)
        shifted = (graph.add(Step("pack", (index,), word.port.dtype, nth)) for nth, index in enumerate(narrow))
        return functools.reduce(operator.or_, shifted)

    distinct = list(dict.fromkeys(words))
    formula = graph.finish([[joined(word)] for word in distinct if word.port.is_output])
    return formula, [word.port for word in distinct], [word.strides for word in distinct]


def _words(ports: Sequence[Port], strides: Sequence[Shape], shape: Shape) -> list[_Word]:
    """For each port, the widest word that it fills with others."""
    numbers = {pair: number for number, pair in enumerate(zip(ports, strides, strict=True))}

    def word_of(number: int) -> _Word:
        port, own = ports[number], strides[number]
        moving = [stride for size, stride in zip(shape, own, strict=True) if size > 1]
        for size, dtype in _WORDS.items():
            count = size // port.dtype.itemsize
            if count < 2 or port.alignment < size or any(stride % count for stride in moving):
                continue
            first = port.start - port.start % count
            members = [numbers.get((port._replace(start=first + index), own), -1) for index in range(count)]
            is_summed = port.is_output and not all(moving)
            if (
                -1 not in members
                and number in members
                and port.dtype != torch.bool
                and not (is_summed or port.is_index)
            ):
                wide = port._replace(dtype=dtype, start=first // count)
                return _Word(wide, tuple(stride // count for stride in own), tuple(members))
        return _Word(port, own, (number,))

    return [word_of(number) for number in range(len(ports))]
