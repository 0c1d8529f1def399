"""Compile kernels for a target that need not be present: `python -m tests.compile_offline TARGET`."""

import re
import sys

import torch
from triton.backends.compiler import GPUTarget

import stridewise as sw
from bench.cases import CASES, make_inputs
from stridewise.formula.call import Call, Spec
from stridewise.formula.graph import Graph
from stridewise.formula.primitives import HALF_VARIANTS, PRIMITIVES
from stridewise.kernels.compiler import compile_launch
from stridewise.models.explanation import planned_calls
from stridewise.planning.plan import H100_MULTIPROCESSORS, plan
from stridewise.planning.work import Memory

from .graph_layers import dot_product_attention

TARGETS = {f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (75, 80, 86, 90, 100)} | {
    "gfx942": GPUTarget("hip", "gfx942", 64)
}
SPELLED = [name for name, primitive in PRIMITIVES.items() if primitive.triton]
OF_A_NUMBER = ("pow_number", "root")
FOR_HALVES = {name for variants in HALF_VARIANTS.values() for name in variants.values()}


def arguments(name, values, condition, number):
    """As many as its spelling has places for."""
    count = 1 + max(map(int, re.findall(r"{(\d)}", PRIMITIVES[name].triton)))
    if name.startswith("random"):
        return [number, values[0]]
    if name in ("where", "gate", "backward_gate", "checked_class"):
        return [condition, *values[: count - 1]]
    return [values[0], number] if name in OF_A_NUMBER else values[:count]


def takes(name, dtype):
    """Whether formulas apply it to this dtype: they do if torch computes it there."""
    if dtype != torch.float32 and (name in FOR_HALVES or (name in OF_A_NUMBER and not dtype.is_floating_point)):
        return False
    if name.startswith("random") or name.endswith("shift"):
        return dtype == torch.int64
    if name in ("floor", "ceil", "trunc", "round", "fma"):
        return dtype.is_floating_point
    x = torch.ones(1, dtype=dtype)
    try:
        return PRIMITIVES[name].eager(*arguments(name, [x] * 3, x > 0, x)).dtype in (dtype, torch.bool)
    except RuntimeError:
        return False


def every_primitive(dtype):
    """The launch that adds up every primitive of a dtype."""
    graph = Graph()
    *values, number = (graph.input(place, dtype) for place in range(4))
    terms = [
        graph.apply(name, *arguments(name, values, values[0] < values[1], number)).to(dtype)
        for name in SPELLED
        if takes(name, dtype)
    ]
    x = torch.empty(1000, dtype=dtype, device="meta")
    specs = tuple(map(Spec.of, [x, x, x, x[0]]))
    call = Call(graph.finish([[sum(terms)]]), (1000,), specs, specs[:1], x.device)
    return plan(call, [*[Memory((1,))] * 3, None, Memory((1,))], H100_MULTIPROCESSORS).launches[0]


def main(target):
    launches = [every_primitive(dtype) for dtype in (torch.float32, torch.float64, torch.int64)]
    assert {step.op for launch in launches for step in launch.formula.steps} >= set(SPELLED)
    names = [
        "per-feature divisor (div)",
        "width 1001 (mul)",
        "transposed (mul)",
        "interleaved slices",
        "attention softmax",
        "LayerNorm",
        "cross-entropy, 50257 classes",
    ]
    calls = [(CASES[name].ours, make_inputs(name, "bf16", 1 << 24, "meta")) for name in names]
    calls.append((sw.fuse(lambda x: x.amin(0)), [torch.empty(4096, 64, dtype=torch.float64, device="meta")]))
    calls.append((sw.tanh, [torch.empty(1000, dtype=torch.float16, device="meta")]))
    nodes, index = torch.empty(500, 4, 32, device="meta"), torch.empty(9000, dtype=torch.long, device="meta")
    calls.append((sw.fuse(dot_product_attention), [nodes.bfloat16(), nodes[:1].bfloat16(), index, index.clone()]))
    for function, inputs in calls:
        for call in planned_calls(function, inputs, {}):
            launches += call.forward.launches + call.backward.launches if call.forward else ()
    for launch in launches:
        assert compile_launch(launch, target).kernel
    print("compiled")


if __name__ == "__main__":
    main(TARGETS[sys.argv[1]])
