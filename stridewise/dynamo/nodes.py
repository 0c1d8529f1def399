"""What Dynamo recorded about a node of its graph."""

import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .. import torch_internals as internals
from ..runtime.operands import tensors_in

_LIBRARIES = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parent.parent))
_MODULES = str(Path(torch.nn.modules.__file__).parent)


def example(node: Any) -> Any:
    """The fake tensor or symbolic number that it gave while it was traced. A constant is its own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def function_of(node: Node) -> Callable[..., Any] | None:
    if node.op == "call_method":
        return getattr(Tensor, str(node.target), None) if isinstance(example(node.args[0]), Tensor) else None
    if node.target is internals.traced_pad:
        return torch.nn.functional.pad
    return node.target if node.op == "call_function" else None  # type: ignore[return-value]


def retarget(node: Node, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    node.op, node.target, node.args, node.kwargs = "call_function", function, args, kwargs


def name_of(node: Node) -> str:
    return str(node.args[1] if node.target is getattr else getattr(node.target, "__name__", node.target))


def is_pick(node: Node) -> bool:
    """Whether it takes one of another node's results."""
    return node.target is operator.getitem and isinstance(example(node.args[0]), (tuple, list))


def needs_gradient(node: Node) -> bool:
    return any(x.requires_grad for x in tensors_in(example(node)))


def is_recorded(node: Node) -> bool:
    """Whether autograd has recorded how it was made or written. A parameter needs a gradient, but is not."""
    return any(x.grad_fn is not None for x in tensors_in(example(node)))


def storages(node: Node) -> set[Any]:
    """A tensor that has none of its own, such as a sparse one, counts as sharing with all others like it."""
    tensors = map(internals.below_transforms, tensors_in(example(node)))
    return {x.untyped_storage() if is_ordinary(x) else None for x in tensors}


def is_ordinary(fake: Tensor) -> bool:
    return type(internals.below_transforms(fake)) is internals.FakeTensor and fake.layout == torch.strided


def concrete(size: Any) -> Any:
    """A number or a shape as it was in the call that was traced, with None for what depends on data."""
    if isinstance(size, tuple):
        return tuple(map(concrete, size))
    is_symbolic = isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool))
    return internals.example_number(size) if is_symbolic else size


def elements(node: Node) -> int:
    """Of its largest result, in the call that was traced."""
    return max((concrete(x.numel()) or 0 for x in tensors_in(example(node))), default=0)


def frames(node: Node) -> list[tuple[str, int]]:
    """The files and lines that led to it, outermost first."""
    return [(path, int(line)) for path, line in re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")]


def source_line(node: Node) -> str:
    """The innermost that is not PyTorch's or ours, or failing that, the innermost in one of PyTorch's modules."""
    own = [frame for frame in frames(node) if not frame[0].startswith(_LIBRARIES)]
    own = own or [frame for frame in frames(node) if frame[0].startswith(_MODULES)]
    return "{}:{}".format(*own[-1]) if own else "an unknown line"
