"""What `explain` returns, and its text."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..planning.edge_launch import EdgeLaunch
from ..planning.plan import Launch, Plan
from ..runtime.dry_run import Place

_MAX_BREAKS, _MAX_LEFT, _MAX_REGIONS = 4, 8, 4  # that are listed, so that all fits on one screen
_INSTALLED = re.compile(r"\S*/site-packages/")


class PlannedCall(NamedTuple):
    name: str
    backend: str
    reason: str
    shape: tuple[int, ...]
    forward: Plan | None = None  # None for PyTorch's own work
    backward: Plan | None = None
    split: str | None = None  # why it is a call of its own
    in_a_graph: bool = False


class StepCost(NamedTuple):
    bytes: int
    launches: int
    peak_bytes: int
    by_pytorch: Mapping[Place | None, Counter[str]]  # the bytes of its operators


@dataclass(frozen=True, repr=False)
class Explanation:
    """Print it. `forward_bytes` and `backward_bytes` are the kernels' traffic over all calls.

    The other attributes describe a forward and backward of compiled code, uncompiled (`eager_`) and as it is
    (`compiled_`), and are None for other code. Bytes and launches leave out matrix products, convolutions and
    attention. Peak bytes are those above the weights and inputs.
    """

    _calls: tuple[PlannedCall, ...]
    _eager: StepCost | None = None
    _compiled: StepCost | None = None
    _breaks: Counter[str] = field(default_factory=Counter)

    eager_bytes = property(lambda self: self._eager and self._eager.bytes)
    compiled_bytes = property(lambda self: self._compiled and self._compiled.bytes)
    eager_launches = property(lambda self: self._eager and self._eager.launches)
    compiled_launches = property(lambda self: self._compiled and self._compiled.launches)
    eager_peak_bytes = property(lambda self: self._eager and self._eager.peak_bytes)
    compiled_peak_bytes = property(lambda self: self._compiled and self._compiled.peak_bytes)

    @property
    def forward_bytes(self) -> int:
        return sum(call.forward.bytes for call in self._calls if call.forward)

    @property
    def backward_bytes(self) -> int:
        return sum(call.backward.bytes for call in self._calls if call.backward)

    def __repr__(self) -> str:
        if self._eager is None or self._compiled is None:
            return "\n".join(map(_describe, self._calls)) or "no stridewise kernel is called: see `sw.compile`"
        breaks = [f"{count} x {cause}" for cause, count in self._breaks.most_common()]
        return "\n".join(
            [
                *_comparison(self._eager, self._compiled),
                *_section("graph breaks", breaks, _MAX_BREAKS),
                *_section("left to PyTorch", _left(self._compiled), _MAX_LEFT),
                *_section("fused", _fused(self._calls), _MAX_REGIONS),
            ]
        )


def _size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def _count(count: float) -> str:
    return f"{count:,}"


def _comparison(eager: StepCost, compiled: StepCost) -> list[str]:
    lines = [f"{'a forward and backward, counted':33}{'uncompiled':>10}{'compiled':>11}{'gain':>8}"]
    for name, text, before, after in (
        ("bytes moved", _size, eager.bytes, compiled.bytes),
        ("launches", _count, eager.launches, compiled.launches),
        ("peak memory", _size, eager.peak_bytes, compiled.peak_bytes),
    ):
        lines.append(f"  {name:31}{text(before):>10}{text(after):>11}" + (f"{before / after:7.2f}x" if after else ""))
    return [*lines, "  (bytes and launches leave out matrix products, convolutions and attention)"]


def _section(title: str, items: Sequence[str], limit: int) -> list[str]:
    rest = [f"  and {len(items) - limit} more"] if len(items) > limit else []
    return [f"{title}:{'' if items else ' none'}", *(f"  {_INSTALLED.sub('', x)}" for x in items[:limit]), *rest]


def _left(cost: StepCost) -> list[str]:
    lines = []
    for place, moved in sorted(cost.by_pytorch.items(), key=lambda item: -item[1].total()):
        name, reason = place or Place("autograd's own work", "")
        operators = ", ".join(operator.strip("_") for operator, _ in moved.most_common(3))
        lines.append(f"{_size(moved.total()):>8}  {name} ({operators}){reason and ', because '}{reason}")
    return lines


def _fused(calls: Sequence[PlannedCall]) -> list[str]:
    counts: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    for call in calls:
        if call.forward and call.backward:
            counts[text := call.name + (f"; split off, because {call.split}" if call.split else "")] += 1
            moved[text] += call.forward.bytes + call.backward.bytes
    return [f"{_size(size):>8}  {counts[text]} x {text}" for text, size in moved.most_common()]


def _describe(call: PlannedCall) -> str:
    note = "; on a GPU it would run these kernels" if call.backend == "eager" and call.forward else ""
    lines = [f"{call.name} of shape {call.shape}", f"  backend: {call.backend}, because {call.reason}{note}"]
    lines += [f"  split off, because {call.split}"] if call.split else []
    for direction, planned in (("forward", call.forward), ("backward", call.backward)):
        if planned:
            lines.append(f"  {direction}: {planned.bytes:,} bytes{'' if planned.launches else ', no kernel'}")
            lines += map(_describe_launch, planned.launches)
    return "\n".join(lines)


def _describe_launch(launch: Launch | EdgeLaunch) -> str:
    if isinstance(launch, EdgeLaunch):
        programs, lanes, columns, *_ = launch.tiling
        return (
            f"    kernel edges: {launch.runs.edges.value} edges, {programs} programs with tiles of {lanes} x {columns}"
        )
    tiling, shape = launch.tiling, tuple(dim.size for dim in reversed(launch.space.dims))
    return (
        f"    kernel {tiling.kind}: merged shape {shape}, {tiling.programs} programs with tiles of "
        f"{tiling.y_tile} x {tiling.x_tile}, {launch.access_bytes}-byte accesses"
    )
