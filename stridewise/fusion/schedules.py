"""The schedule at the end of a recording's path, and the same path at new sizes.

A *route* is a path without its sizes. Given new ones, a replay of the route's lowering gives the nodes that the
function will probably visit, and their schedule. They go into the tree before it gets there. A function that goes
another way just does not find them, so a wrong guess changes no result. For that, a route must fix all of its nodes
but their keys and metas.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from ..cache import FOR_ALL_SIZES, Section
from ..formula.shapes import Shape
from ..lowering.lower import Uses, lower
from ..runtime.schedule import Schedule
from ..sizes import recall, replayed
from ..tensors.graph import Meta, same_elements
from ..tensors.torch_ops.spellings import KNOWN
from .builder import Builder
from .state import RecordingState
from .tree import NESTED, ROOT, Node, Pattern, TorchCall, nodes, without_sizes
from .visible import with_visible

_MAX_ROUTES = 4  # of one function, which are all tried


class Request(NamedTuple):
    wanted: tuple[int, ...]  # the slots of the results
    uses: Uses
    is_builtin: bool  # rather than a user's function, whose results may be written and hooked


@dataclass(frozen=True, eq=False)
class _Route:
    request: Request
    keys: tuple[Any, ...]  # of the nodes after the root, with a `_SizeOf` for each of the arguments' sizes in a view
    examples: tuple[Node, ...]


class _SizeOf(NamedTuple):
    """An integer in a view, as `prod(shapes[slot][start:stop])`. The last shape has a built-in's integer options."""

    slot: int
    start: int
    stop: int


_schedules: Section[Schedule] = Section(4)
_routes: Section[_Route] = Section(4, FOR_ALL_SIZES)
_recent_routes: Section[list[_Route]] = Section(1, FOR_ALL_SIZES)  # by `RecordingState.kind_of_call`


def schedule_of(recording: RecordingState, request: Request) -> Schedule:
    key = recording.node, request
    if found := _schedules.find(key) or (predict(recording) and _schedules.find(key)):
        return found
    if (kind := recording.kind_of_call()) is None:
        builder = Builder(recording.node, recording.inputs, recording.grad)
        return recording.keep(_schedules, key, _lowered(builder, recording.inputs, request))
    root, path = recording.root, recording.node.path(recording.root)
    # Guess which of the arguments' sizes each integer in a view came from. Single dimensions win.
    shapes = _shapes(root.metas, recording.options)
    runs = (
        _SizeOf(slot, *ends) for slot, x in enumerate(shapes) for ends in itertools.combinations(range(len(x) + 1), 2)
    )
    sizes = {math.prod(shapes[x.slot][x.start : x.stop]): x for x in sorted(runs, key=lambda x: x.start - x.stop)}
    keys = tuple(_with_sizes(node.key, lambda n: sizes.get(n, n) if n > 1 else n) for node in path)
    # At some sizes a `chunk` gives fewer parts, or a `reshape` copies. Those are other routes.
    identity = kind, request, keys, tuple(map(without_sizes, path))
    route = _routes.find(identity) or _routes.put(identity, _Route(request, keys, tuple(path)))
    recent = _recent_routes.find(kind) or _recent_routes.put(kind, [route])
    recent[:] = [route, *(x for x in recent if x is not route)][:_MAX_ROUTES]
    _, schedule = replayed(
        route, partial(_follow, route, recording.inputs, recording.grad), root.metas, recording.options
    )
    return _schedules.put(key, schedule)


def predict(recording: RecordingState) -> bool:
    """Add the function's recent routes to the tree, at this call's sizes. Returns whether it added any."""
    if recording.has_predicted:
        return False
    recording.has_predicted, has_added = True, False
    for route in _recent_routes.find(recording.kind_of_call()) or ():
        if found := recall(route, recording.root.metas, recording.options):
            node, has_added = recording.root, True
            for example, (key, metas) in zip(route.examples, found[0], strict=True):
                node = nodes.find((node, *key)) or nodes.put((node, *key), example.resized(node, key, metas))
            _schedules.put((node, route.request), found[1])
    return has_added


def _follow(
    route: _Route, inputs: Sequence[Any], grad: bool, metas: tuple[Meta, ...], options: Shape
) -> tuple[Any, Schedule]:
    """The key and the metas of each node, for arguments with these metas, and the schedule."""
    path, shapes = [ROOT.with_inputs((), metas, are_arguments=True)], _shapes(metas, options)
    for key, example in zip(route.keys, route.examples, strict=True):
        key = _with_sizes(key, lambda n: math.prod(shapes[n.slot][n.start : n.stop]) if type(n) is _SizeOf else n)
        path.append(example.resized(path[-1], key, example.metas))
    builder = Builder(path[-1], inputs, grad)
    found = [
        (
            node.key,
            tuple(x.meta for x in builder.values[before.slot_count : node.slot_count]) if node.call else node.metas,
        )
        for before, node in itertools.pairwise(path)
    ]
    return tuple(found), _lowered(builder, inputs, route.request)


def _shapes(metas: Sequence[Any], options: Shape) -> list[Shape]:
    return [*(meta.shape for meta in metas), options]


def _lowered(builder: Builder, inputs: Sequence[Any], request: Request) -> Schedule:
    wanted, uses, is_builtin = request
    if not is_builtin:
        builder = with_visible(builder, inputs, wanted, uses.constant)
        apart = frozenset(range(len(wanted) + len(builder.graph.writes)))
        uses = uses._replace(apart=apart, exposed=builder.protected())
    results = [builder.values[slot] for slot in wanted]
    seen = {x.root for nth, x in enumerate(results) if nth not in uses.private}
    reread = [x for x in builder.reread if x.root in seen or x.root.is_input]
    whole = {x.root for x in reread if same_elements(x.views, ()) and not x.root.is_input}
    uses = uses._replace(reread=frozenset(nth for nth, x in enumerate(results) if x.root in whole) - uses.private)
    schedule = lower(builder.graph, results, saves_activations=is_builtin, uses=uses)
    # A write that autograd records puts a node of PyTorch's between the kernel and the hooks.
    if any(x.root not in whole and builder.graph.history(x.value.index) - uses.constant for x in reread):
        schedule = schedule._replace(needs_pytorch=True)
    modes = {node.call.grad for node in builder.node.path() if node.call}
    enables_grad = True in modes and not builder.grad
    return schedule._replace(
        enables_grad=enables_grad, has_no_grad_part=False in modes and (builder.grad or enables_grad)
    )


def _with_sizes(key: Any, replace: Callable[[Any], Any]) -> Any:
    """A node's key, with its integers replaced if it is that of a view."""

    def replaced(pattern: Pattern) -> Pattern:
        if type(pattern) is tuple and pattern[0] in NESTED:
            return pattern[0], *map(replaced, pattern[1:])
        return (int, replace(pattern[1]), *pattern[2:]) if type(pattern) is tuple and pattern[0] is int else pattern

    is_view = isinstance(key, TorchCall) and KNOWN[key.func].is_view
    return key._replace(args=tuple(map(replaced, key.args))) if is_view else key
