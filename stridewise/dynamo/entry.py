"""What `torch.compile(..., backend="stridewise")` calls for each graph."""

import copy
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from torch.fx import Graph, GraphModule
from torch.nn import Parameter

from .. import torch_internals as internals
from ..runtime.dry_run import current_dry_run
from ..runtime.indices import shared_indices
from .memory import may_write_integers
from .nodes import elements, example, needs_gradient
from .partition import fuse_regions
from .policy import Policy, running_policy
from .preparation import prepare
from .region import Region
from .repairs import body_names, is_checkpoint, repair
from .streams import keeping_the_stream, switches_streams
from .updates import overlap_check
from .watching import watcher

# They choose how Inductor tunes its kernels, and whether it captures CUDA graphs. Libraries pass them to any backend.
_MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
# If it is set, each graph that runs adds how many weights it takes.
compiled_weights: ContextVar[list[int] | None] = ContextVar("stridewise_compiled_weights", default=None)


def compile_graph(
    module: GraphModule, example_inputs: Sequence[Any], mode: str = "default", options: Any = None
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise ValueError(f"the stridewise backend takes a `mode` among {_MODES}, but got {mode!r}")
    if options:
        raise ValueError(f"the stridewise backend takes no `options`, but got {options}")
    repair(module)
    graph, regions = copy.deepcopy(module.graph), list[Region]()
    prepare(graph, may_update=True)
    may_overlap, shares_indices = overlap_check(module, graph), not may_write_integers(graph)
    fused = _fused(module, graph, regions)
    # A checkpoint's second run stops at the last tensor that is saved, and would miss an update that we had put off.
    with_prompt_writes = None
    if may_overlap and any(map(needs_gradient, module.graph.nodes)):
        prepare(graph := copy.deepcopy(module.graph), may_update=False)
        with_prompt_writes = _fused(module, graph, regions)
    devices, watch = {region.device for region in regions}, watcher(module, fused)
    weights = sum(elements(x) for x in module.graph.find_nodes(op="placeholder") if isinstance(example(x), Parameter))
    run_as_traced, run_fused = module.forward, fused.forward

    def run(*args: Any) -> Any:
        token = running_policy.set(policy := Policy.now())
        indices = shared_indices.set({} if shares_indices else None)
        if (tally := compiled_weights.get()) is not None:
            tally.append(weights)
        try:
            if policy.assumes_a_gpu:
                return watch(dry_run, args) if (dry_run := current_dry_run()) else run_as_traced(*args)
            if all(map(policy.reason_to_leave, devices)):
                return run_as_traced(*args)
            if with_prompt_writes and internals.saved_tensor_hooks_active():
                return with_prompt_writes.forward(*args)
            return (run_as_traced if may_overlap and may_overlap(args) else run_fused)(*args)
        finally:
            shared_indices.reset(indices)
            running_policy.reset(token)

    return keeping_the_stream()(run) if switches_streams(module) else run


def _fused(module: GraphModule, graph: Graph, regions: list[Region], is_recomputed: bool = False) -> GraphModule:
    """The module with this prepared copy of its graph, in which regions become calls. Adds those to the list."""
    bodies = {name: is_checkpoint(node) for node in graph.nodes for name in body_names(node)}
    regions += fuse_regions(graph, is_recomputed)
    fused = GraphModule(module, graph)
    fused.meta = module.meta
    for name, is_checkpointed in bodies.items():
        body: Any = module.get_submodule(name)
        prepare(graph := copy.deepcopy(body.graph), may_update=False)
        setattr(fused, name, _fused(body, graph, regions, is_checkpointed))
    return fused
