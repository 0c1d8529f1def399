"""Some nodes of a graph as a plain function. Equal bodies are one built-in, so identical layers are recorded once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..cache import FOR_ALL_SIZES, Section
from ..fusion.builtin import Builtin
from ..lowering.lower import Uses
from ..tensors.torch_ops.spellings import spelling_of
from .nodes import example, function_of


@dataclass(frozen=True)
class _Slot:
    """A position among the body's arguments and then its steps' results."""

    index: int


class _Step(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Inputs(NamedTuple):
    """The nodes that a body is given. A number can be in both."""

    operands: tuple[Node, ...]  # tensors, and numbers that are passed at launch
    options: tuple[Node, ...]  # numbers that a recording fixes, such as sizes


@dataclass(frozen=True)
class RegionBody:
    steps: tuple[_Step, ...]
    results: tuple[int, ...]
    option_types: tuple[type, ...]  # since options are compared by value

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        values = list(arguments)
        for function, args, kwargs in self.steps:
            args, kwargs = _mapped((args, kwargs), _Slot, lambda slot: values[slot.index])
            values.append(function(*args, **kwargs))
        return tuple([values[index] for index in self.results])

    @property
    def key(self) -> Any:
        """As text, since 1 equals 1.0, and 0.0 equals -0.0."""
        return tuple((step.function, repr(step[1:])) for step in self.steps), self.results, self.option_types


_builtins: Section[Builtin] = Section(4, FOR_ALL_SIZES)


def as_builtin(body: RegionBody, uses: Uses) -> Builtin:
    key = body.key, uses
    return _builtins.find(key) or _builtins.put(key, Builtin("region", body, promoted=0, uses=uses))


def inputs_of(nodes: Sequence[Node]) -> Inputs:
    own = set(nodes)
    operands: dict[Node, None] = {}
    options: dict[Node, None] = {}
    for node in nodes:
        for given in node.all_input_nodes:
            if given not in own:
                (operands if _is_operand(given, node) else options)[given] = None
    return Inputs(tuple(operands), tuple(options))


def body_of(nodes: Sequence[Node], inputs: Inputs, results: Sequence[Node]) -> RegionBody:
    options = {node: index for index, node in enumerate(inputs.options, len(inputs.operands))}
    slots = {node: index for index, node in enumerate(inputs.operands)}
    slots |= {node: index for index, node in enumerate(nodes, len(slots) + len(options))}
    steps = []
    for node in nodes:
        given = {x: _Slot((slots if x in nodes or _is_operand(x, node) else options)[x]) for x in node.all_input_nodes}
        steps.append(_Step(function_of(node), *_mapped((node.args, node.kwargs), Node, given.__getitem__)))  # type: ignore[arg-type]
    option_types = tuple(type(example(node)) for node in inputs.options)
    return RegionBody(tuple(steps), tuple(slots[node] for node in results), option_types)


def _is_operand(given: Node, reader: Node) -> bool:
    if not isinstance(example(given), (torch.SymInt, torch.SymFloat, int, float)):
        return isinstance(example(given), Tensor)
    function: Any = function_of(reader)
    spelling = spelling_of(getattr(Tensor, f"__{function.__name__.strip('_')}__", function))
    # An exponent may have a cheaper form, and rarely changes.
    return spelling is not None and spelling.passes_numbers and not spelling.constants


def _mapped(x: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """Unlike `torch.fx.map_arg`, it gives the plain lists and dicts that a recording knows."""
    if isinstance(x, kind):
        return replace(x)
    if isinstance(x, (tuple, list)):
        return (tuple if isinstance(x, tuple) else list)([_mapped(item, kind, replace) for item in x])
    if isinstance(x, dict):
        return {key: _mapped(item, kind, replace) for key, item in x.items()}
    return slice(*_mapped((x.start, x.stop, x.step), kind, replace)) if isinstance(x, slice) else x
