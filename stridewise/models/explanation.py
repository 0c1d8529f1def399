"""Show what a call will do, by running it on fake tensors and planning its kernels."""

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import torch_internals as internals
from ..autograd.derivatives import gradients
from ..backends import backend, requested_backend, resolve
from ..formula.call import Call
from ..fusion.observer import Observation, observer
from ..fusion.operands import tensors_in
from ..kernels.plan import H100_MULTIPROCESSORS, Launch, Plan, plan
from ..kernels.runner import memory_of
from ..kernels.work import Memory
from .comparison import Attention, step_bytes


class PlannedCall(NamedTuple):
    name: str
    backend: str
    reason: str
    shape: tuple[int, ...]
    forward: Plan | None = None  # None for PyTorch's own work
    backward: Plan | None = None
    split: str | None = None  # why it is a call of its own
    in_a_graph: bool = False


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. `forward_bytes` and `backward_bytes` are the kernels' traffic over all calls.

    For compiled code, `eager_bytes` and `compiled_bytes` are what a forward and backward move outside matrix products,
    convolutions, attention and embeddings, without this backend and with it. Otherwise they are None.
    """

    _calls: tuple[PlannedCall, ...]
    eager_bytes: int | None = None
    compiled_bytes: int | None = None

    @property
    def forward_bytes(self) -> int:
        return sum(call.forward.bytes for call in self._calls if call.forward)

    @property
    def backward_bytes(self) -> int:
        return sum(call.backward.bytes for call in self._calls if call.backward)

    def __repr__(self) -> str:
        if self.eager_bytes is None or self.compiled_bytes is None:
            return "\n".join(map(_describe, self._calls)) or "no stridewise kernel is called"
        left = Counter((x.reason, x.name) for x in self._calls if x.in_a_graph and not x.forward)
        ours = Counter(
            (_describe_region if x.in_a_graph else _describe)(x) for x in self._calls if x.forward or not x.in_a_graph
        )
        lines = [
            "bytes of a forward and backward outside matrix products, convolutions, attention and embeddings, counted:",
            f"  eager {self.eager_bytes:,}, stridewise {self.compiled_bytes:,}"
            + (f": {self.eager_bytes / self.compiled_bytes:.2f} times fewer" if self.compiled_bytes else ""),
            *(f"{count} x {text}" for text, count in ours.items()),
        ]
        for reason, names in itertools.groupby(sorted(left), operator.itemgetter(0)):
            lines += [f"left to PyTorch, because {reason}:", *(f"  {left[key]} x {key[1]}" for key in names)]
        return "\n".join(lines)


def explain(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """What `function(*args, **kwargs)` will do in each stridewise call. Nothing is computed or written.

    It needs no GPU. If no argument requires grad, the backward is that for all floating operands. Given a
    model compiled with this backend, it shows each region, what is left to PyTorch, and eager's bytes beside ours.

    >>> sw.explain(sw.mul, torch.empty(8, 64, 1000, dtype=torch.bfloat16), torch.empty(1000, dtype=torch.bfloat16))
    mul of shape (8, 64, 1000)
      backend: ...
      forward: 2,050,000 bytes
        kernel map: merged shape (512, 1000), ... 16-byte accesses
      backward: ... bytes
        kernel sum_across: merged shape (512, 1000), ... 16-byte accesses
        kernel finish: ...
    """
    calls = tuple(planned_calls(function, args, kwargs))
    if not any(call.in_a_graph for call in calls):
        return Explanation(calls)
    with backend("eager"):
        eager = _all_bytes(function, args, kwargs)
    return Explanation(calls, eager, _all_bytes(function, args, kwargs))


def planned_calls(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> list[PlannedCall]:
    calls: list[PlannedCall] = []
    everything = not any(x.requires_grad for x in tensors_in((args, kwargs)))

    def observe(seen: Observation) -> None:
        name, operands, call, reason, in_place, in_a_graph, is_running = seen
        if call is None:
            shape = next((tuple(x.shape) for x in tensors_in(operands)), ())
            calls.append(PlannedCall(name, "eager", reason or "", shape, in_a_graph=in_a_graph))
        elif not is_running:
            assumed = everything and not in_a_graph
            wanted = tuple(
                isinstance(x, Tensor) and x.is_floating_point() and (assumed or x.requires_grad) for x in operands
            )
            chosen, plans = resolve(requested_backend(), call.device), _plans(call, in_place, operands, wanted)
            calls.append(PlannedCall(name, *chosen, call.outputs[0].shape, *plans, reason, in_a_graph))

    with _faked(observe, args, kwargs) as (args, kwargs):
        function(*args, **kwargs)
    return calls


def _all_bytes(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    kernels: list[int] = []

    def observe(seen: Observation) -> None:
        if seen.call and seen.is_running:
            kernels.append(_plans(seen.call, None, seen.operands, (False,) * len(seen.operands))[0].bytes)

    with _faked(observe, args, kwargs) as (args, kwargs):
        return step_bytes(lambda: function(*args, **kwargs)) + sum(kernels)


@contextmanager
def _faked(observe: Callable[[Observation], None], args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    mode = internals.FakeTensorMode(allow_non_fake_inputs=True)
    arguments = internals.tree_map_only(Tensor, mode.from_tensor, (tuple(args), kwargs))
    token = observer.set(observe)
    try:
        with mode, _FakeCaptured(mode):
            yield arguments
    finally:
        observer.reset(token)


class _FakeCaptured(TorchFunctionMode):
    """Keeps a module's own buffers and parameters from being written."""

    def __init__(self, mode: internals.FakeTensorMode) -> None:
        super().__init__()
        self.mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs or {})
        args, kwargs = internals.as_fake((args, kwargs or {}), self.mode)
        if func is torch.nn.functional.scaled_dot_product_attention:
            return Attention.apply(*args[:3], *(kwargs[name] for name in ("query", "key", "value")[len(args) :]))
        return func(*args, **kwargs)


internals.never_compile_alone(_FakeCaptured.__torch_function__)


def _plans(call: Call, in_place: Call | None, operands: Sequence[Any], wanted: tuple[bool, ...]) -> tuple[Plan, Plan]:
    on_gpu = call.device.type == "cuda" and torch.cuda.is_available()
    processors = torch.cuda.get_device_properties(call.device).multi_processor_count if on_gpu else H100_MULTIPROCESSORS
    offsets = [int(x.storage_offset()) * x.element_size() if isinstance(x, Tensor) else 0 for x in operands]
    inputs = [memory_of(x, call.device, offset) for x, offset in zip(operands, offsets, strict=True)]
    outputs = [Memory(spec.strides) for spec in call.outputs]
    stored = inputs[:1] if in_place else [Memory(spec.strides) for spec in call.stored.outputs]
    forward = plan(in_place or call.stored, [*inputs, *stored], processors)
    shown = len(call.outputs) - call.hidden
    seeded = tuple(spec.dtype.is_floating_point and index < shown for index, spec in enumerate(call.outputs))
    pool, (backward, places, _) = [*inputs, *outputs, *outputs], gradients(call, wanted, seeded)
    if backward is None:
        return forward, Plan()
    results = [Memory(spec.strides) for spec in backward.outputs]
    return forward, plan(backward, [*(pool[place] for place in places), *results], processors)


def _describe_region(call: PlannedCall) -> str:
    forward, backward = (planned.bytes if planned else 0 for planned in (call.forward, call.backward))
    split = f"; split off, because {call.split}" if call.split else ""
    return f"region {call.name}\n  shape {call.shape}: {forward:,} bytes forward, {backward:,} backward{split}"


def _describe(call: PlannedCall) -> str:
    note = "; on a GPU it would run these kernels" if call.backend == "eager" and call.forward else ""
    lines = [f"{call.name} of shape {call.shape}", f"  backend: {call.backend}, because {call.reason}{note}"]
    lines += [f"  split off, because {call.split}"] if call.split else []
    for direction, planned in (("forward", call.forward), ("backward", call.backward)):
        if planned:
            lines.append(f"  {direction}: {planned.bytes:,} bytes{'' if planned.launches else ', no kernel'}")
            lines += map(_describe_launch, planned.launches)
    return "\n".join(lines)


def _describe_launch(launch: Launch) -> str:
    tiling, shape = launch.tiling, tuple(dim.size for dim in reversed(launch.space.dims))
    return (
        f"    kernel {tiling.kind}: merged shape {shape}, {tiling.programs} programs with tiles of "
        f"{tiling.row_tile} x {tiling.column_tile}, {launch.access_bytes}-byte accesses"
    )
