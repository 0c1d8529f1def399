"""Dynamo writes some nodes for a tracer that comes after it. Run as they are, they would give wrong gradients."""

import contextvars
import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import checkpoint

from .. import torch_internals as internals
from ..fusion.under_dynamo import OWN_DRAW
from .attention import flex_attention
from .draws import as_in_fuse
from .memory import buffers
from .nodes import example, function_of, name_of, needs_gradient, retarget
from .streams import restore_streams, stream_of
from .user_functions import apply_function, restore_grad_modes


def repair(module: GraphModule, stream: int | None = None) -> None:
    """`stream` is that of the node that calls this graph."""
    for attribute in {x.target: x for x in module.graph.find_nodes(op="get_attr")}.values():
        if isinstance(body := getattr(module, attribute.target, None), GraphModule):  # type: ignore[arg-type]
            callers = [x for x in attribute.users if name_of(x) != "flex_attention"]  # Inductor takes those as they are
            if callers:
                repair(body, stream_of(callers[0]))
    _put_inputs_first(module.graph)
    restore_streams(module, stream)
    for node in module.graph.nodes:
        if node.meta.pop(OWN_DRAW, False):
            node.op, node.target = "call_function", as_in_fuse(function_of(node))
        elif node.target is torch.ops.stridewise.div.default:  # which is there only to keep Inductor exact
            node.target, node.args, node.kwargs = torch.div, node.args[:2], {"rounding_mode": node.args[2]}
        elif node.op == "call_function" and name_of(node) == "fma.default":  # of Inductor's, with no derivative
            _as_torch_function(node)
        elif node.op == "call_function" and name_of(node) == "tag_activation_checkpoint":
            written = _written(getattr(module, node.args[0].target))
            node.target, node.kwargs = _checkpoint, {**node.kwargs, "written": written}
        elif node.op == "call_function" and name_of(node) == "invoke_subgraph":
            node.target, node.args = _call, (node.args[0], *node.args[2:])
        elif node.op == "call_function" and name_of(node) == "flex_attention":
            node.target, node.kwargs = flex_attention, {"used": tuple(x.args[1] for x in node.users if x.users)}
        elif node.op == "call_function" and name_of(node) == "_enter_dual_level":  # the public ones let us know of it
            node.target = forward_ad.enter_dual_level
        elif node.op == "call_function" and name_of(node) == "_exit_dual_level":
            node.target, node.args, node.kwargs = forward_ad.exit_dual_level, (), {}
        elif node.op == "call_function" and name_of(node) == "autograd_function_apply":
            doubt = restore_grad_modes(getattr(module, node.args[1].target), node)
            node.target, node.kwargs = apply_function, {**node.kwargs, "doubt": doubt}
    module.recompile()


def _put_inputs_first(graph: Graph) -> None:
    """For a hook, torch 2.11 moves the sizes that it needs behind nodes that read them."""
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in [node for node in graph.nodes if node.op == "placeholder"]:
        first.prepend(node)


def _as_torch_function(fma: Node) -> None:
    factor, scale, term = fma.args
    if isinstance(example(scale), torch.Tensor):
        retarget(fma, torch.addcmul, term, factor, scale)
    else:
        retarget(fma, torch.add, term, factor, alpha=scale)


def is_checkpoint(node: Node) -> bool:
    return node.target is _checkpoint


def body_names(node: Node) -> list[str]:
    """Of the modules that a repaired node calls as ordinary code."""
    count = 1 if node.target in (_checkpoint, _call) else 2 if node.target is apply_function else 0
    return [x.target for x in node.args[:count]]  # type: ignore[union-attr, misc]


def _written(body: GraphModule) -> tuple[int, ...]:
    """The positions of its arguments that it may write to, such as running statistics."""
    graph = copy.deepcopy(body.graph)
    memory, arguments = buffers(graph), graph.find_nodes(op="placeholder")
    return tuple(
        position
        for position, x in enumerate(arguments)
        if isinstance(example(x), torch.Tensor) and not needs_gradient(x) and memory[x].last_write >= 0
    )


def _call(body: GraphModule, *args: Any) -> Any:
    """A `nested_compile_region`."""
    return body.forward(*args)


def _checkpoint(body: GraphModule, *args: Any, written: tuple[int, ...], **options: Any) -> Any:
    """Dynamo's own does not restore the random state."""
    context = contextvars.copy_context()  # for the backend, on the backward's thread
    # Dynamo passes the tensors that the user's function captured, and `checkpoint` refuses a write to an argument.
    captured = {position: args[position] for position in written}
    # An empty tensor takes the place of each, so that `checkpoint` still sees its device.
    args = tuple(x.new_empty(0) if position in captured else x for position, x in enumerate(args))

    @torch.compiler.disable
    def run(*args: Any) -> Any:
        return context.copy().run(body.forward, *(captured.get(position, x) for position, x in enumerate(args)))

    context_fn: Callable[[], Any] | None = internals.checkpoint_context(body)
    options |= {"use_reentrant": False} | ({"context_fn": context_fn} if context_fn else {})
    return checkpoint(run, *args, **options)
