"""What can be counted without a GPU: bytes, and the resources of the kernels as compiled for sm_90."""

import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stridewise.models.explanation import planned_calls
from stridewise.planning.plan import Launch
from stridewise.runtime.operands import tensors_in
from stridewise.runtime.traffic import Meter

from .cases import CASES, directions, make_inputs
from .workers import Job, Record

_ACCESS = re.compile(r"\b(?:ld|st)\.global(?:\.[\w:]+)*?(?:\.v(\d))?\.[bsuf](\d+)\s")
_PREFETCH = re.compile(r"\bcp\.async\.c[ag]\.shared\.global\S*\s+\[[^]]*\],\s*\[[^]]*\],\s*(\w+)")


def eager_bytes(function: Callable[..., Any], args: Sequence[Any]) -> tuple[int, int]:
    """Forward and backward, if each operation reads its inputs and writes its outputs once."""
    with torch.inference_mode(False), torch.enable_grad():
        args = [_without_data(x) if isinstance(x, Tensor) else x for x in args]
        with Meter() as forward:
            outputs = [y for y in tensors_in(function(*args)) if y.requires_grad]
        seeds = [torch.empty_like(y) for y in outputs]
        with Meter() as backward:
            if outputs:
                torch.autograd.grad(outputs, [x for x in tensors_in(args) if x.requires_grad], seeds, allow_unused=True)
    return forward.total, backward.total


def _without_data(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta", requires_grad=x.requires_grad)


def compiled_for_h100(launch: Launch) -> Any:
    from triton.backends.compiler import GPUTarget

    from stridewise.kernels.compiler import compile_launch

    return compile_launch(launch, GPUTarget("cuda", 90, 32))


def resources(launch: Launch) -> dict[str, Any]:
    """Registers, spilled bytes, and how many global accesses of each width in bytes the code has."""
    import triton

    compiled = compiled_for_h100(launch)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(
            re.findall(r"(\w+):(\d+)", subprocess.run(command, capture_output=True, text=True, check=True).stdout)
        )
    widths = [int(lanes or 1) * int(bits) // 8 for lanes, bits in _ACCESS.findall(compiled.asm["ptx"])]
    widths += [int(size, 0) for size in _PREFETCH.findall(compiled.asm["ptx"])]
    tiling, space = launch.tiling, launch.space
    share = tiling.y_tile * tiling.x_tile // (32 * tiling.warps)
    return {
        "vectors": sum(share * space.ports[port].dtype.itemsize // 16 for port in space.large),  # that a thread moves
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]),
        "accesses": {str(width): widths.count(width) for width in sorted(set(widths), reverse=True)},
    }


@dataclass
class Count(Job):
    case: str
    dtype: str
    size: int
    records: list[Record] = field(default_factory=list, repr=False)

    def prepare(self) -> None:
        case, inputs = CASES[self.case], make_inputs(self.case, self.dtype, self.size, "meta")
        calls = planned_calls(case.ours, inputs, {})
        for way, eager in zip(directions(inputs), eager_bytes(case.eager, inputs), strict=False):
            plans = [getattr(call, way) for call in calls]
            self.records.append(
                {
                    "kind": "counted",
                    "case": self.case,
                    "dtype": self.dtype,
                    "size": self.size,
                    "direction": way,
                    "bytes": sum(plan.bytes for plan in plans),
                    "eager_bytes": eager if case.eager_is_countable else None,
                    "kernels": [resources(launch) for plan in plans for launch in plan.launches],
                }
            )

    def measure(self) -> list[Record]:
        return self.records
