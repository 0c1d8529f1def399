"""Each node's part in fusion. Whether `fuse` knows a node is found out by recording it."""

import enum
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .. import torch_internals as internals
from ..cache import Section
from ..formula.heads import product
from ..fusion.builder import Builder
from ..fusion.independent import KEEPS_STATISTICS, surely_written
from ..fusion.recording import begin
from ..fusion.stand_ins import StandIn
from ..ops.bias import with_bias_gradient
from ..runtime.checks import ARGUMENT_ERRORS
from ..runtime.operands import tensors_in, unsupported
from ..tensors.torch_ops.indexing import INDEXING
from ..tensors.torch_ops.lists import is_foreach
from ..tensors.torch_ops.rewrites import DRAWS
from ..tensors.torch_ops.spellings import is_torchs_own, spelling_of
from .body import RegionBody, body_of, inputs_of
from .draws import OWN_DRAWS, with_seed
from .nodes import concrete, example, function_of, is_ordinary, is_pick, name_of


class Role(enum.Enum):
    COMPUTES = enum.auto()  # known, with a new tensor as its result
    VIEWS = enum.auto()  # known, with its first argument or a view of that as its result
    WRITES = enum.auto()  # known, and in place on its first argument
    READS = enum.auto()  # left to PyTorch, and without effects
    ACTS = enum.auto()  # may write to its arguments, keep them, or change a mode
    GIVEN = enum.auto()  # an input or a constant


class Verdict(NamedTuple):
    role: Role
    reason: str = ""  # why it is left to PyTorch
    draws: bool = False
    updates: bool = False  # a step that writes to its first argument, and has no result; see updates.py
    keeps_statistics: bool = False  # a batch norm that is a step, though it writes to its next two arguments


_UNKNOWN = "it is not among the operations that fuse"
_HAS_EFFECTS = "it may write to a tensor or have other effects"
DRAWN_BY_PYTORCH = Verdict(Role.READS, "it draws random numbers, which must be PyTorch's")
WRITES_TO_OTHERS = Verdict(Role.ACTS, "it is known, but writes to more than its first argument")
PRODUCT = Verdict(Role.READS, "it is a matrix product, of which more than statistics of rows is used")
_verdicts: Section[Verdict] = Section(1)


def verdict(node: Node) -> Verdict:
    if not is_judged(node):
        decide(node, _judge(node))
    return node.meta["stridewise"]  # type: ignore[no-any-return]


def decide(node: Node, found: Verdict) -> None:
    node.meta["stridewise"] = found


def forget(node: Node) -> None:
    node.meta.pop("stridewise", None)


def is_judged(node: Node) -> bool:
    return "stridewise" in node.meta


def role(node: Node) -> Role:
    return verdict(node).role


def updated_by(node: Node) -> Sequence[Node]:
    """What a step writes to."""
    if verdict(node).keeps_statistics:
        return node.args[1:3]  # type: ignore[return-value]
    return node.all_input_nodes[:1] if verdict(node).updates else ()


def only_feeds_regions(node: Node, others: Container[Node] = ()) -> bool:
    """Whether all that read it or its views are steps of regions, or among these others."""
    return all(
        x in others or role(x) is Role.COMPUTES or (role(x) is Role.VIEWS and only_feeds_regions(x, others))
        for x in node.users
    )


def _judge(node: Node) -> Verdict:
    if node.op in ("placeholder", "get_attr"):
        return Verdict(Role.GIVEN)
    if is_pick(node):
        whole = role(node.all_input_nodes[0])
        return Verdict(whole if whole in (Role.COMPUTES, Role.VIEWS) else Role.READS)
    function, reason = function_of(node), _UNKNOWN
    if function is not None and _is_known(function) and _gives_tensors(node):
        found = _tried(node, function in DRAWS or function in OWN_DRAWS)
        if found.draws and function not in OWN_DRAWS:
            found = DRAWN_BY_PYTORCH
        if found.role is not Role.READS:
            return found
        reason = found.reason
    return Verdict(Role.READS, reason) if _only_reads(node) else Verdict(Role.ACTS, _HAS_EFFECTS)


def _gives_tensors(node: Node) -> bool:
    return isinstance(example(node), Tensor) or (bool(tensors_in(example(node))) and all(map(is_pick, node.users)))


def _is_known(function: Callable[..., Any]) -> bool:
    """Or worth trying. No function of the user's is called to find out."""
    if function is torch.empty_like:  # which a kernel would fill
        return False
    is_listed = function in (*DRAWS, *OWN_DRAWS, *INDEXING, with_bias_gradient)
    return is_listed or _is_pythons(function) or spelling_of(function) is not None


def _is_pythons(function: Any) -> bool:
    return function is getattr or getattr(function, "__module__", None) in ("_operator", "math")


def is_public(node: Node) -> bool:
    """Whether it is a documented function, which keeps no hold on a tensor."""
    function, name = function_of(node), name_of(node)
    is_documented = function is not None and (name.startswith("__") or not name.startswith("_"))
    return _is_pythons(function) or is_foreach(function) or (is_documented and is_torchs_own(function))


def _only_reads(node: Node) -> bool:
    result = example(node)
    if not is_public(node) or result is None or _writes_silently(node):
        return False
    given = [example(x) for x in node.all_input_nodes]
    if isinstance(result, Tensor) and any(result is x for x in given):  # as from `inplace=True` by position
        return False
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), example)
    return _is_pythons(node.target) or not surely_written(function_of(node), args, kwargs)


def _writes_silently(node: Node) -> bool:
    """Neither the names of these functions nor the version counters say so."""
    name = name_of(node)
    if name in ("embedding", "embedding_bag"):
        return node.kwargs.get("max_norm", node.args[3] if len(node.args) > 3 else None) is not None
    return any(word in name for word in KEEPS_STATISTICS)


def _tried(node: Node, may_draw: bool) -> Verdict:
    inputs = inputs_of([node])
    values = [example(x) for x in (*inputs.operands, *inputs.options)]
    tensors = tensors_in([*values, example(node)])
    if not all(map(is_ordinary, tensors)):
        return Verdict(Role.READS, "it has a tensor subclass or an unusual layout")
    if reason := unsupported(tensors):
        return Verdict(Role.READS, reason)
    if any(isinstance(x, list) or tensors_in(x) for x in values[len(inputs.operands) :]):
        return Verdict(Role.READS, "it is given a list that another operation returned")
    described = tuple(map(_described, values))
    if not tensors_in(values) or None in internals.tree_flatten(described)[0]:
        return Verdict(Role.READS, "it has no tensor argument, or a size that depends on data")
    body = body_of([node], inputs, [node])
    key = body.key, described, torch.get_default_dtype()
    return _verdicts.find(key) or _verdicts.put(key, _recorded(body, values, len(inputs.operands), may_draw))


def _described(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return type(concrete(x)), concrete(x)
    return concrete(x.shape), concrete(x.stride()), x.dtype, x.device


def _recorded(body: RegionBody, values: list[Any], count: int, may_draw: bool) -> Verdict:
    """The first `count` values are operands."""
    given = [internals.fake_tensor(x, *_described(x)[:2]) if isinstance(x, Tensor) else concrete(x) for x in values]
    seeds = [internals.fake_tensor(x, (), (), torch.int64) for x in tensors_in(values)[:may_draw]]
    function = functools.partial(with_seed, body) if may_draw else body
    recording = begin([*seeds, *given[:count]], None)
    try:
        with internals.unobserved(), internals.with_torch_functions():
            arguments = (*recording.stand_ins[: len(seeds) + count], *given[count:])
            results = tensors_in(recording.call(function, arguments, {}))
        if {type(y) for y in results} != {StandIn}:
            return Verdict(Role.READS, _UNKNOWN)
        built = Builder(recording.node, recording.inputs, recording.grad)
        graph, roots = built.graph, [built.values[y.slot].root for y in results]  # type: ignore[attr-defined]
        functions = [step.detail.function for step in graph.steps if step.op == "torch"]
        if any(function is product for function in functions):
            return PRODUCT
        if any(map(callable, functions)):  # the others describe lookups
            return Verdict(Role.READS, "it has an empty tensor or arguments that no kernel takes")
        if any(root is not built.values[len(seeds)].root for root in graph.written):
            return WRITES_TO_OTHERS
        found = Role.WRITES if graph.written else Role.VIEWS if all(x.is_input for x in roots) else Role.COMPUTES
        return Verdict(found, draws=any(step.op.startswith("random") for step in graph.steps))
    except ARGUMENT_ERRORS as error:  # `fuse` refuses with a `NotImplementedError`, which is one of these
        return Verdict(Role.READS, str(error).partition("\n")[0].removeprefix("sw."))
    finally:
        arguments, results = (), []
        recording.end()
