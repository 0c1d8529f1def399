"""What `explain` returns, and its text."""

import itertools
import operator
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from ..planning.plan import Launch, Plan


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
        f"{tiling.y_tile} x {tiling.x_tile}, {launch.access_bytes}-byte accesses"
    )
