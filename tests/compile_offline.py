"""Compile kernels for a target that need not be present: `python -m tests.compile_offline TARGET`."""

import sys

import torch
from triton.backends.compiler import GPUTarget

import stridewise as sw
from bench.cases import CASES, make_inputs
from stridewise.explanation import planned_calls
from stridewise.kernels.compiler import compile_launch

TARGETS = {f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 90, 100)} | {
    "gfx942": GPUTarget("hip", "gfx942", 64)
}


@sw.fuse
def every_primitive(x, y, n):
    unary = (
        x.sign() + x.sqrt() + x.rsqrt() + x.expm1() + x.log1p() + x.sin() + x.erf() + x.relu() + x.tanh() + x.sigmoid()
    )
    binary = x**y + x**n + x // y + x % y + x.atan2(y) + x.fmax(y) + x.clamp(-y, y) + x.div(y, rounding_mode="trunc")
    return unary + binary, (x.long() // y.long()) ** y.long() % 3 > 1


def main(target):
    names = [
        "per-feature divisor (div)",
        "width 1001 (mul)",
        "transposed (mul)",
        "interleaved slices",
        "attention softmax",
    ]
    calls = [(CASES[name].ours, make_inputs(name, "bf16", 1 << 24, "meta")) for name in names]
    for dtype in (torch.float16, torch.float64):
        x = torch.empty(3, 1000, dtype=dtype, device="meta")[:, ::2]
        calls.append((every_primitive, [x, x, 2.5]))
    for function, inputs in calls:
        (call,) = planned_calls(function, inputs, {})
        plans = call.forward if function is every_primitive else call.forward + call.backward
        for launch in (launch for plan in plans for launch in plan.launches):
            assert compile_launch(launch, target).kernel
    print("compiled")


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
