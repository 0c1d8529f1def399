"""Changes to a graph that keep its meaning, and let more of it fuse."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .. import torch_internals as internals
from ..formula.shapes import is_dense
from ..runtime.operands import tensors_in
from ..tensors.torch_ops.random import new_seed
from ..tensors.torch_ops.rewrites import READS_ONLY_METADATA
from .biases import before_bias_gradient, take_bias_gradient
from .casts import add_casts
from .draws import as_in_fuse
from .dropout import split_dropout
from .foreach import take_lists_apart
from .heads import take_heads
from .memory import aliased_inputs, buffers
from .nodes import concrete, elements, example, function_of, is_ordinary, is_pick, name_of, retarget
from .pieces import split_slices
from .roles import Role, Verdict, decide, is_judged, is_public, role, updated_by, verdict
from .updates import mark_updates, take_batch_norms

_ROW_LOOKUPS = ("embedding", "index_select", "getitem")
_FACTORIES: dict[Any, Any] = {"new_zeros": torch.zeros, "new_ones": torch.ones, "new_full": torch.full}


def prepare(graph: Graph, may_update: bool) -> None:
    for node in graph.nodes:
        if node.op == "call_function" and node.target in internals.traced_attributes and node.args:
            retarget(node, getattr, node.args[0], internals.traced_attributes[node.target])
    _leave_reshaped(graph)
    for node in graph.nodes:
        _fix_metadata(node)
    _take_sizes_early(graph)
    take_lists_apart(graph)
    if may_update:
        take_batch_norms(graph)
    _drop_unused(graph)
    _write_to_copies(graph)
    split_slices(graph)
    _leave_sparse_lookups(graph)
    take_heads(graph)
    add_casts(graph)
    for node in list(graph.nodes):
        _add_seed(node)
    _drop_unused(graph)
    masks = dict.fromkeys(filter(None, map(split_dropout, list(graph.nodes))))
    memory = buffers(graph)
    for node in list(graph.nodes):
        take_bias_gradient(node, memory[node], masks)
    for mask in masks:
        mask.update_arg(0, before_bias_gradient(mask.all_input_nodes[0]))
    _unshare_views(graph)
    if may_update:
        mark_updates(graph)


def _leave_reshaped(graph: Graph) -> None:
    """Dynamo's example of a tensor has its last shape, so it says nothing of the time before an `unsqueeze_`."""
    stale: set[int] = set()
    for node in reversed(graph.nodes):
        if node.op.startswith("call") and internals.changes_metadata(name_of(node)):
            stale.update(id(example(x)) for x in node.all_input_nodes[:1])
        if node.op.startswith("call") and any(id(example(x)) in stale for x in (node, *node.all_input_nodes)):
            decide(node, Verdict(Role.ACTS, "it has a tensor whose shape is changed in place"))
            stale.update(id(example(x)) for x in node.all_input_nodes if is_pick(node))  # and so has its tuple


def _fix_metadata(node: Node) -> None:
    """`x.type_as(y)` and the like need not wait for `y`."""
    rewrite = READS_ONLY_METADATA.get(function_of(node))
    if rewrite and not is_judged(node) and node.target in _FACTORIES:
        like = example(node.args[0])
        if type(like) is internals.FakeTensor and like.layout == torch.strided:
            given: dict[str, Any] = {"dtype": like.dtype, "device": like.device} | {
                k: x for k, x in node.kwargs.items() if x is not None
            }
            retarget(node, _FACTORIES[node.target], *node.args[1:], **given)
    elif rewrite and not is_judged(node) and not str(node.target).startswith("new_"):
        args, kwargs = torch.fx.map_arg((node.args[1:], node.kwargs), example)
        function, args, kwargs = rewrite(node.args[0], *args, **kwargs)
        if not any(isinstance(x, torch.SymInt) for arg in args if isinstance(arg, torch.Size) for x in arg):
            node.target, node.args, node.kwargs = function.__name__, args, kwargs


def _take_sizes_early(graph: Graph) -> None:
    """Nor need a size wait for its tensor, if the graph has that number already."""
    known: dict[str, Node] = {}
    for node in graph.nodes:
        if (
            isinstance(size := example(node), torch.SymInt)
            and (earlier := known.setdefault(str(size), node)) is not node
        ):
            node.replace_all_uses_with(earlier)


def _drop_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        is_number = role(node) is Role.READS and not tensors_in(example(node))
        is_idle = role(node) in (Role.COMPUTES, Role.VIEWS) or node.target in internals.traced_without_effect
        if (is_number or is_idle) and not node.users and not (verdict(node).draws or updated_by(node)):
            graph.erase_node(node)


def _write_to_copies(graph: Graph) -> None:
    """A write to a new tensor that has no alias yet is just another step. Inside a kernel, the copy costs nothing."""
    unaliased: set[Node] = set()  # made since the last change of mode
    earlier: set[Node] = set()
    for node in graph.nodes:
        earlier.add(node)
        if role(node) is Role.WRITES and node.args and (target := node.args[0]) in unaliased:
            decide(node, verdict(node)._replace(role=Role.COMPUTES))
            retarget(node, _on_a_copy(function_of(node)), *node.args, **node.kwargs)
            target.replace_all_uses_with(node, lambda user: user not in earlier)
        if role(node) is Role.ACTS:
            unaliased.clear()
        unaliased -= set(aliased := aliased_inputs(node))
        if not aliased and (role(node) is Role.COMPUTES or is_public(node)) and _is_dense(example(node)):
            unaliased.add(node)


@functools.cache
def _on_a_copy(write: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def on_a_copy(target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return write(target.clone(), *args, **kwargs)

    on_a_copy.__name__ = write.__name__
    return on_a_copy


def _is_dense(x: Any) -> bool:
    """So that a copy has its strides."""
    layout = concrete((x.shape, x.stride())) if isinstance(x, Tensor) and is_ordinary(x) else ((None,), ())
    return None not in (*layout[0], *layout[1]) and is_dense(*layout)


def _leave_sparse_lookups(graph: Graph) -> None:
    """A region's backward would read the table, and so need a copy of it: more than PyTorch keeps of the rows."""
    lookups = [x for x in graph.nodes if role(x) is Role.COMPUTES and name_of(x) in _ROW_LOOKUPS and not is_pick(x)]
    memory = buffers(graph) if lookups else {}
    for node in lookups:
        tables = [x for x in node.all_input_nodes if any(y.is_floating_point() for y in tensors_in(example(x)))]
        if any(memory[x].is_shared and 2 * elements(x) > elements(node) for x in tables):
            decide(node, Verdict(Role.READS, "it takes few rows of a large table"))


def _add_seed(node: Node) -> None:
    """A draw of ours takes it in the graph's order, as the uncompiled function does, however late its region runs."""
    if role(node) is Role.COMPUTES and verdict(node).draws:
        with node.graph.inserting_before(node):
            seed = node.graph.call_function(new_seed, (example(node).device,))
        seed.meta["example_value"] = internals.fake_tensor(example(node), (), (), torch.int64)
        decide(seed, Verdict(Role.READS))
        retarget(node, as_in_fuse(function_of(node), takes_seed=True), seed, *node.args, **node.kwargs)
        decide(node, Verdict(Role.COMPUTES))


def _unshare_views(graph: Graph) -> None:
    """Each reader of a reshaped or transposed tensor gets a view of its own, so that it can have its own gradient."""
    memory = buffers(graph)
    for node in reversed(graph.nodes):
        is_whole = isinstance(example(node), Tensor) and role(node) is Role.VIEWS
        base = node.all_input_nodes[0] if is_whole else node
        if (
            is_whole
            and isinstance(example(base), Tensor)
            and elements(node) == elements(base)
            and memory[node].is_private
        ):
            for user in list(node.users)[1:]:
                with graph.inserting_before(node):
                    user.replace_input_with(node, twin := graph.node_copy(node))
                memory[twin] = memory[node]
