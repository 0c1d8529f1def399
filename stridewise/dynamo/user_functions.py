"""A user's `autograd.Function`, which Dynamo has traced into a graph for each direction.

It traces the backward with gradients off, so that graph has no second derivative, and no trace of the user's own
`no_grad` blocks. Those are found in the source.
"""

import ast
import functools
import linecache
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from .. import torch_internals as internals
from .nodes import frames, source_line

_SWITCH = re.compile(r"\b(?:(no_grad|inference_mode|set_grad_enabled\(False\))|enable_grad|set_grad_enabled\(True\))")
_KEEPS_THE_MODE = re.compile(r"\b(staticmethod|classmethod|autocast|custom_bwd|record_function|device)\b")
_DEPENDS_ON_THE_MODE = re.compile(r"\b(is_grad_enabled|set_grad_enabled|requires_grad|grad_fn)\b")


def apply_function(forward: GraphModule, backward: GraphModule, *args: Any, doubt: str | None, **options: Any) -> Any:
    if internals.is_transformed():
        return torch.ops.higher_order.autograd_function_apply(forward, backward, *args, **options)
    return _Traced.apply((forward, backward, doubt, options), *args)


class _Traced(torch.autograd.Function):
    """Unlike Dynamo's, it saves through autograd: with version checks and hooks, and only until the backward."""

    @staticmethod
    def forward(ctx: Any, job: Any, *args: Any) -> Any:
        forward, ctx.graph, ctx.doubt, options = job
        outputs, values = forward.forward(*args)
        ctx.positions = [
            position for position in options["saved_for_backward_idx"] if isinstance(values[position], Tensor)
        ]
        ctx.save_for_backward(*(values[position] for position in ctx.positions))
        ctx.others = [None if position in ctx.positions else x for position, x in enumerate(values)]
        listed = outputs if isinstance(outputs, (tuple, list)) else [outputs]
        ctx.mark_dirty(*(listed[position] for position in options.get("dirty_idx", ())))
        ctx.mark_non_differentiable(*(listed[position] for position in options["non_differentiable_idx"]))
        return outputs

    @staticmethod
    def backward(ctx: Any, *seeds: Any) -> Any:
        if ctx.doubt and torch.is_grad_enabled():
            raise RuntimeError(
                "create_graph=True reached an autograd.Function whose backward may depend on the grad mode, at "
                f"{ctx.doubt}. torch.compile traced it without gradients: call it through torch.compiler.disable"
            )
        saved = dict(zip(ctx.positions, ctx.saved_tensors, strict=True))
        return None, *ctx.graph.forward(*seeds, *(saved.get(position, x) for position, x in enumerate(ctx.others)))


def restore_grad_modes(backward: GraphModule, caller: Node) -> str | None:
    """Let the graph follow the caller's mode, as the user's code does. Returns a line at which that is not known."""
    graph, outer = backward.graph, len(frames(caller))
    for node in graph.find_nodes(op="call_function", target=internals.traced_grad_mode):
        graph.erase_node(node)
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "get_attr")]
    modes = [_mode(frames(node)[outer:]) for node in calls]
    if any(mode is not None for mode in modes):
        with graph.inserting_before(calls[0]):
            callers = graph.call_function(torch.is_grad_enabled)
        callers.meta["example_value"] = False
        for node, earlier, mode in zip(calls, [None, *modes], modes, strict=False):
            if mode is not earlier:
                with graph.inserting_before(node):
                    graph.call_function(internals.traced_grad_mode, (callers if mode is None else mode,))
    backward.recompile()
    lines = [frame for node in calls for frame in frames(node)[outer:]]
    if not lines and len(calls) > 1:  # Dynamo omits the frames of code that `exec` made
        return source_line(caller)
    return next((f"{path}:{line}" for path, line in lines if _is_in_doubt(path, line)), None)


def _mode(stack: Sequence[tuple[str, int]]) -> bool | None:
    """That of the innermost block or decorator that sets one."""
    for path, line in reversed(stack):
        for scope in reversed(_scopes(path, line)):
            if switches := _SWITCH.findall(" ".join(_headers(scope))):
                return not switches[-1]
    return None


def _headers(scope: ast.With | ast.FunctionDef) -> list[str]:
    return list(map(ast.unparse, scope.items if isinstance(scope, ast.With) else scope.decorator_list))


def _is_in_doubt(path: str, line: int) -> bool:
    """Unless we have the source, and know what each block around the line does to the mode."""
    scopes = _scopes(path, line)
    if not linecache.getline(path, line):
        return True
    if not all(_SWITCH.search(x) or _KEEPS_THE_MODE.search(x) for scope in scopes for x in _headers(scope)):
        return True
    is_function = scopes and isinstance(scopes[0], ast.FunctionDef)
    source = ast.unparse(scopes[0]) if is_function else linecache.getline(path, line)
    return bool(_DEPENDS_ON_THE_MODE.search(re.sub(r"with \S*set_grad_enabled\((True|False)\):", "", source)))


def _scopes(path: str, line: int) -> list[ast.With | ast.FunctionDef]:
    """The innermost function around a line, and the `with` blocks inside that, outermost first."""
    around = [x for x in _all_scopes("".join(linecache.getlines(path))) if x.lineno <= line <= (x.end_lineno or 0)]
    return around[max((nth for nth, x in enumerate(around) if isinstance(x, ast.FunctionDef)), default=0) :]


@functools.lru_cache(16)
def _all_scopes(source: str) -> list[ast.With | ast.FunctionDef]:
    return [x for x in ast.walk(ast.parse(source)) if isinstance(x, (ast.With, ast.FunctionDef))]
