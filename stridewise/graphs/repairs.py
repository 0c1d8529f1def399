"""Dynamo writes some nodes for a tracer that comes after it. Run as they are, they would give wrong gradients."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import checkpoint

from .. import torch_internals as internals
from .nodes import name_of
from .user_functions import apply_function, restore_grad_modes


def repair(module: GraphModule) -> None:
    for child in module.children():
        if isinstance(child, GraphModule):
            repair(child)
    for node in module.graph.nodes:
        if node.target is torch.ops.stridewise.div.default:  # which is there only to keep Inductor exact
            node.target, node.args, node.kwargs = torch.div, node.args[:2], {"rounding_mode": node.args[2]}
        elif node.op == "call_function" and name_of(node) == "tag_activation_checkpoint":
            node.target = _checkpoint
        elif node.op == "call_function" and name_of(node) == "autograd_function_apply":
            doubt = restore_grad_modes(_body(module, node.args[1]), node)
            node.target, node.kwargs = apply_function, {**node.kwargs, "doubt": doubt}
    module.recompile()


def body_names(node: Node) -> list[str]:
    """Of the modules that a repaired node calls as ordinary code."""
    count = 1 if node.target is _checkpoint else 2 if node.target is apply_function else 0
    return [x.target for x in node.args[:count]]  # type: ignore[union-attr, misc]


def _body(module: GraphModule, attribute: Any) -> GraphModule:
    return module.get_submodule(attribute.target)  # type: ignore[return-value]


def _checkpoint(body: GraphModule, *args: Any, **options: Any) -> Any:
    """Dynamo's own does not restore the random state."""
    context = contextvars.copy_context()  # for the backend, on the backward's thread

    @torch.compiler.disable
    def run(*args: Any) -> Any:
        return context.copy().run(body.forward, *args)

    context_fn: Callable[[], Any] | None = internals.checkpoint_context(body)
    options |= {"use_reentrant": False} | ({"context_fn": context_fn} if context_fn else {})
    return checkpoint(run, *args, **options)
