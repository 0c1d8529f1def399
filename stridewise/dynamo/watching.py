"""A compiled graph in a dry run, where each of its nodes first says where it is, and why PyTorch runs it."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from .. import torch_internals as internals
from ..runtime.dry_run import DryRun, Place, current_dry_run
from .nodes import is_pick, name_of, source_line
from .policy import current_policy
from .region import Region
from .repairs import body_names
from .roles import is_judged, verdict

AT_THE_LAYERS = "sw.compile compiles each layer apart"  # a break that is in nobody's way
_BESIDE_A_REGION = "it is no step of a region"
_AROUND_A_REGION = "an input has other readers too, or is a view"


def watcher(traced: GraphModule, fused: GraphModule) -> Callable[[DryRun, Sequence[Any]], Any]:
    watched, cause = functools.cache(lambda: _watched(fused)), internals.graph_break_after(traced)

    def run(dry_run: DryRun, args: Sequence[Any]) -> Any:
        dry_run.graphs += 1
        dry_run.breaks.update([cause] if cause and AT_THE_LAYERS not in cause else [])
        args, outside = internals.as_fake(args), dry_run.place
        try:
            with dry_run.faking:  # newer versions of Dynamo run a graph without the caller's modes
                return watched().forward(*args)
        finally:
            dry_run.place = outside

    return run


def _watched(module: GraphModule) -> GraphModule:
    graph = copy.deepcopy(module.graph)
    for node in list(graph.nodes):
        if isinstance(region := getattr(node.target, "__self__", None), Region):
            node.target = _watched_region(region)
        elif node.op.startswith("call") and not is_pick(node):
            reason = (is_judged(node) and verdict(node).reason) or _BESIDE_A_REGION
            with graph.inserting_before(node):
                graph.call_function(_enter, (f"{name_of(node).strip('_')} at {source_line(node)}", reason))
    watched = GraphModule(module, graph)
    watched.meta = module.meta
    for name in {name for node in graph.nodes for name in body_names(node)}:
        setattr(watched, name, _watched(module.get_submodule(name)))  # type: ignore[arg-type]
    return watched


def _enter(name: str, reason: str) -> None:
    if dry_run := current_dry_run():
        dry_run.place = Place(name, reason)


def _watched_region(region: Region) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        _enter(region.title, region.reason_to_leave(current_policy(), arguments) or _AROUND_A_REGION)
        return region.run(*arguments)

    return run
