"""What `torch.compile(..., backend="stridewise")` calls for each graph."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from .. import torch_internals as internals
from ..runtime.dry_run import current_dry_run
from ..runtime.operands import tensors_in
from .nodes import example, is_pick, name_of, source_line
from .partition import fuse_regions
from .policy import Policy, running_policy
from .preparation import prepare
from .region import Region
from .repairs import body_names, is_checkpoint, repair
from .roles import verdict
from .streams import keeping_the_stream, switches_streams


def compile_graph(module: GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    if settings:
        raise ValueError(f"the stridewise backend takes no `mode` or `options`, but got {settings}")
    repair(module)
    regions: list[Region] = []
    left: list[tuple[str, str]] = []  # the nodes that PyTorch runs, and why
    as_traced, fused = module.forward, _fused(module, regions, left).forward
    devices = {region.device for region in regions}

    def run(*args: Any) -> Any:
        token = running_policy.set(policy := Policy.now())
        try:
            chosen = as_traced if all(map(policy.reason_to_leave, devices)) else fused
            if dry_run := current_dry_run():
                for name, reason in left:
                    dry_run.note_left(name, reason)
                args = internals.as_fake(args)
                with dry_run.faking:  # newer versions of Dynamo run a graph without the caller's modes
                    return chosen(*args)
            return (as_traced if internals.is_intercepted() and internals.is_traced() else chosen)(*args)
        finally:
            running_policy.reset(token)

    return keeping_the_stream()(run) if switches_streams(module) else run


def _fused(
    module: GraphModule, regions: list[Region], left: list[tuple[str, str]], is_recomputed: bool = False
) -> GraphModule:
    """A copy in which regions are calls. Adds to the two lists."""
    graph = copy.deepcopy(module.graph)
    prepare(graph)
    bodies = {name: is_checkpoint(node) for node in graph.nodes for name in body_names(node)}
    left += [
        (f"{name_of(node)} at {source_line(node)}", verdict(node).reason)
        for node in graph.nodes
        if verdict(node).reason and tensors_in(example(node)) and not is_pick(node) and not body_names(node)
    ]
    regions += fuse_regions(graph, is_recomputed)
    fused = GraphModule(module, graph)
    fused.meta = module.meta
    for name, is_checkpointed in bodies.items():
        body: Any = module.get_submodule(name)
        setattr(fused, name, _fused(body, regions, left, is_checkpointed))
    return fused
