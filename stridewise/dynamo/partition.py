"""Divide a graph into regions.

A known operation joins the open regions that compute its inputs. A region runs as late as it can: it is closed just
before anything else reads one of its values or could change what it reads. So no region can wait for itself.
An update (updates.py) also joins the open regions that use its input, and so does a later step that reads that input.

Views belong to no region. Each region repeats those that it needs, and the rest stay in the graph.
"""

import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Graph, Node

from ..lowering.lower import Uses
from ..runtime.operands import tensors_in
from .body import Inputs, body_of, inputs_of
from .casts import MAX_GRADIENTS
from .memory import buffers, exits, writes_only_its_own
from .nodes import elements, example, is_ordinary, is_pick, is_recorded, name_of, needs_gradient, source_line
from .region import Region
from .roles import Role, Verdict, decide, role, updated_by, verdict
from .saved import SAVING_THEIR_RESULTS
from .updates import inputs_behind

_MAX_OPERATIONS = 64  # of a region, which bounds the time to record it
# Beside so many results, one more load is little. An unrolled loop's regions then come out equal, and share kernels.
_MAX_RESULTS = 12
_PRODUCTS = (torch.nn.functional.linear, torch.matmul, operator.matmul)


@dataclass(eq=False)
class _Open:
    steps: list[Node] = field(default_factory=list)
    views: list[Node] = field(default_factory=list)  # of its steps


@dataclass
class _Closed:
    call: Node
    region: Region
    picks: list[Node]  # of its results


def fuse_regions(graph: Graph, is_recomputed: bool) -> list[Region]:
    """Replace each region by a call. A graph that `is_recomputed` for its backward keeps nothing until then."""
    partition = _Partition(graph, is_recomputed)
    return [partition.finish(closed) for closed in partition.closed]


class _Partition:
    def __init__(self, graph: Graph, is_recomputed: bool) -> None:
        self.graph, self.is_recomputed = graph, is_recomputed
        self.memory, self.sure_memory = buffers(graph), buffers(graph, trusts_strides=True)
        self.exits = exits(graph, self.sure_memory)
        self.order = {node: position for position, node in enumerate(graph.nodes)}
        self.open: dict[Node, _Open] = {}  # by each step and view
        self.closed: list[_Closed] = []
        self.inputs_behind = inputs_behind(graph)
        self.readers: dict[Node, list[Node]] = defaultdict(list)  # the steps that use each input, or update it
        self.updates: dict[Node, list[Node]] = defaultdict(list)
        # As positions or collocation points are. Their gradient is then usually differentiated again.
        self.has_a_variable = any(
            map(_is_a_variable, tensors_in([example(x) for x in graph.find_nodes(op="placeholder")]))
        )
        self.barrier = -1  # the position of the last node that may have changed a mode or a tensor
        for node in list(graph.nodes):
            self._visit(node)

    def _regions_of(self, nodes: Iterable[Node]) -> list[_Open]:
        return list(dict.fromkeys(self.open[x] for x in nodes if x in self.open))

    def _visit(self, node: Node) -> None:
        producers = self._regions_of(node.all_input_nodes)
        if role(node) is Role.COMPUTES:
            self._add_step(node, self._regions_of([*node.all_input_nodes, *self._must_follow(node)]))
        elif role(node) is Role.VIEWS and producers:
            self.open[node] = producers[0]
            producers[0].views.append(node)
        elif writes_only_its_own(node, self.memory):
            written = self.memory[node.all_input_nodes[0]]
            readers = [y for y in self.open if any(self.memory[x] is written for x in (y, *y.all_input_nodes))]
            self._close(self._regions_of([*node.all_input_nodes, *readers, *self._must_follow(node)]), node)
            self.barrier = self.order[node]
        elif role(node) in (Role.ACTS, Role.WRITES):
            self._close(self._regions_of(self.open), node)
            self.barrier = self.order[node]
        elif role(node) is Role.READS:
            self._close(self._regions_of([*node.all_input_nodes, *self._must_follow(node)]), node)

    def _must_follow(self, node: Node) -> list[Node]:
        """The earlier steps that update an input which it uses, or that use one which it updates."""
        used = {given for x in node.all_input_nodes for given in self.inputs_behind[x]}
        updated = {given for x in updated_by(node) for given in self.inputs_behind[x]}
        earlier = [x for given in used for x in (self.readers if given in updated else self.updates)[given]]
        for given in used:
            self.readers[given].append(node)
            self.updates[given] += [node] if given in updated else []
        return sorted(earlier, key=self.order.__getitem__)

    def _add_step(self, node: Node, producers: list[_Open]) -> None:
        joined = _Open()
        for region in producers:
            fits = len(joined.steps) + len(region.steps) < _MAX_OPERATIONS
            fits = fits and self._other_results(region, node) < _MAX_RESULTS
            if is_pick(node) or (fits and self._may_join(region, node)):
                joined.steps += region.steps
                joined.views += region.views
            else:
                self._close([region], node)
        joined.steps.append(node)
        self.open |= dict.fromkeys(joined.steps + joined.views, joined)

    def _may_join(self, region: _Open, node: Node) -> bool:
        read = [x for x in node.all_input_nodes if self.open.get(x) is region]
        if any(_device(x) != _device(node) for x in read or region.steps):
            return False
        steps = (*region.steps, node)
        if any(verdict(x).updates for x in steps) and any(needs_gradient(x) or is_recorded(x) for x in steps):
            return False
        # The gradient at one result of a call omits the path through the others, and the caller could ask for it.
        if any(needs_gradient(x) and not self.sure_memory[x].is_private for x in read):
            return False
        if self._ties_graphs(region, node):
            return False
        # A table or a mask that others read too is computed once, and ties no two gradients together.
        is_smaller = all(elements(x) < elements(node) for step in region.steps for x in (step, *step.all_input_nodes))
        if is_smaller or (needs_gradient(node) and not any(map(needs_gradient, read))):
            return not self._other_results(region, node)
        return True

    def _ties_graphs(self, region: _Open, node: Node) -> bool:
        """Whether a backward that avoids the node would run, and free, the graph of an input that only it reads."""
        if not needs_gradient(node) or all(self.exits[step] <= self.exits[node] for step in region.steps):
            return False
        known = {x for step in (*region.steps, *region.views) for x in (step, *step.all_input_nodes)}
        new = (x for x in node.all_input_nodes if x not in known and needs_gradient(x))
        return not all(isinstance(example(x), torch.nn.Parameter) for x in new)

    def _other_results(self, region: _Open, node: Node) -> int:
        """How many of its steps have a reader outside it, apart from this node."""
        return sum(any(x is not node and self.open.get(x) is not region for x in _readers(y)) for y in region.steps)

    def _close(self, regions: list[_Open], before: Node) -> None:
        for region in regions:
            for node in region.steps + region.views:
                del self.open[node]
            self._replace(region, before)

    def _replace(self, region: _Open, before: Node) -> None:
        nodes, inside = self._nodes_of(region), set(region.steps)
        views = sorted(region.views, key=self.order.__getitem__)
        for view in reversed(views):
            if inside.issuperset(view.users):
                inside.add(view)
        results = [step for step in nodes if step in region.steps and not inside.issuperset(step.users)]
        inputs = inputs_of(nodes)
        with self.graph.inserting_before(before):
            call = self.graph.call_function(tuple, (*inputs.operands, *inputs.options))
            picks = [self._pick(call, nth, step) for nth, step in enumerate(results)]
        call.meta["example_value"] = tuple(map(example, results))
        self.closed.append(_Closed(call, self._region(nodes, inputs, results, before), picks))
        for view in views:
            before.prepend(view)
        for pick, step in zip(picks, results, strict=True):
            step.replace_all_uses_with(pick, lambda user: user not in inside)
        for node in sorted({*nodes, *views}, key=self.order.__getitem__, reverse=True):
            if not node.users:
                self.graph.erase_node(node)

    def _nodes_of(self, region: _Open) -> list[Node]:
        """Its steps, the views between them, and the views of its inputs that nothing else reads.

        With updates it takes all of its inputs' views, since operands that share memory would be left to PyTorch.
        """
        has_updates = any(verdict(step).updates for step in region.steps)
        nodes, pending = set(region.steps), list(region.steps)
        while pending:
            for x in pending.pop().all_input_nodes:
                is_own = role(x) is Role.VIEWS and self.order[x] > self.barrier
                is_own = is_own and (nodes.issuperset(x.users) or (has_updates and bool(self.inputs_behind[x])))
                if x not in nodes and (x in region.views or is_own):
                    nodes.add(x)
                    pending.append(x)
        # An operand must be a tensor, not the tuple that it is picked from.
        return sorted((x for x in nodes if not is_pick(x) or x.args[0] in nodes), key=self.order.__getitem__)

    def _region(self, nodes: list[Node], inputs: Inputs, results: list[Node], before: Node) -> Region:
        steps = [node for node in nodes if role(node) is Role.COMPUTES and not is_pick(node)]
        private = frozenset(nth for nth, y in enumerate(results) if self.memory[y].is_private)
        visible = frozenset(range(len(results))) - private
        # PyTorch raises for such a result only if a backward passes through it, but a region's backward is one.
        unwritten = {nth: y for nth, y in enumerate(results) if self.memory[y].last_write < 0}
        saved = frozenset(nth for nth, y in unwritten.items() if name_of(y).strip("_") in SAVING_THEIR_RESULTS)
        operands = {index: self.memory[x] for index, x in enumerate(inputs.operands) if tensors_in(example(x))}
        constant = frozenset(operands if any(verdict(step).updates for step in steps) else ())
        return Region(
            body_of(nodes, inputs, results),
            Uses(
                private,
                visible - saved,
                visible & saved,
                apart=visible,
                constant=constant,
                passes_on=self.has_a_variable,
            ),
            len(inputs.operands),
            frozenset(index for index, x in operands.items() if x.last_write >= self.order[before]),
            frozenset(index for index, x in operands.items() if x.is_shared and not self.is_recomputed),
            self._backwards(results),
            len(steps) == 1,
            _device(steps[0]),
            tuple(name_of(step).strip("_") for step in steps),
            source_line(steps[-1]),
        )

    def _backwards(self, results: list[Node]) -> frozenset[frozenset[int]]:
        starts = frozenset().union(*(self.exits[y] for y in results))
        return frozenset(frozenset(nth for nth, y in enumerate(results) if x in self.exits[y]) for x in starts)

    def _pick(self, call: Node, nth: int, like: Node) -> Node:
        pick = self.graph.call_function(operator.getitem, (call, nth))
        pick.meta = dict(like.meta)
        self.memory[pick], self.sure_memory[pick] = self.memory[like], self.sure_memory[like]
        decide(pick, Verdict(Role.GIVEN))
        return pick

    def finish(self, closed: _Closed) -> Region:
        """Give each reader of a private result an alias of its own. The region's backward then adds their gradients."""
        repeated: list[int] = []
        picks = list(closed.picks)
        for nth in sorted(closed.region.uses.private):
            pick = closed.picks[nth]
            readers = [x for x in pick.users if needs_gradient(x) and needs_gradient(pick)]
            for group in range(1, min(len(readers), MAX_GRADIENTS)):
                with self.graph.inserting_after(pick):
                    alias = self._pick(closed.call, len(closed.picks) + len(repeated), pick)
                repeated.append(nth)
                picks.append(alias)
                for reader in readers[group::MAX_GRADIENTS]:
                    reader.replace_input_with(pick, alias)
        region = closed.region.repeating(repeated)
        spare = frozenset(nth for nth in region.uses.private if _gets_a_new_gradient(picks[nth]))
        region = replace(region, uses=region.uses._replace(spare_seeds=spare))
        closed.call.target = region.run
        return region


def _readers(node: Node) -> list[Node]:
    """Of it or its views."""
    return [reader for x in node.users for reader in (_readers(x) if role(x) is Role.VIEWS else [x])]


def _gets_a_new_gradient(node: Node) -> bool:
    """Whether it is read only as a factor of one matrix product."""
    if len(node.users) != 1 or (user := next(iter(node.users))).target not in _PRODUCTS or node not in user.args[:2]:
        return False
    return node not in (*user.args[2:], *user.kwargs.values()) and all(map(is_ordinary, map(example, user.args[:2])))


def _is_a_variable(x: torch.Tensor) -> bool:
    return x.is_leaf and x.requires_grad and not isinstance(x, torch.nn.Parameter)


def _device(node: Node) -> torch.device:
    return tensors_in(example(node))[0].device
