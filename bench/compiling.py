"""How long kernels take to compile for sm_90, and how many a range of lengths needs. It needs no GPU."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import stridewise as sw
from stridewise.kernels.plan import Launch
from stridewise.models.explanation import planned_calls

from .counted import compiled_for_h100

ROWS = (32, 8192, 1 << 20)


def _meta(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def _chain(step: Callable[[Tensor, Tensor], Tensor], count: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, row: functools.reduce(step, [row] * count, x)


FORMULAS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "A product": torch.mul,
    "A sum of 13 sines": lambda x, row: sum(torch.sin(x * n) for n in range(1, 14)) * row,
    "30 divisions": _chain(torch.div, 30),
    "30 powers": _chain(torch.pow, 30),
    "29 powers and a softmax": lambda x, row: _chain(torch.pow, 29)(x, row).softmax(-1),
}
# From a number of rows and their length, a function and its arguments.
OPERATIONS: dict[str, Callable[[int, int], tuple[Any, list[Any]]]] = {
    "`mul` of one shape": lambda rows, n: (sw.mul, [_meta(rows, n), _meta(rows, n)]),
    "`mul` by a row": lambda rows, n: (sw.mul, [_meta(rows, n), _meta(n)]),
    "`mul` by a column": lambda rows, n: (sw.mul, [_meta(rows, n), _meta(rows, 1)]),
    "`add` of a mask for each of 8 samples": lambda rows, n: (sw.add, [_meta(8, rows // 8, n), _meta(8, 1, n)]),
    "`add` of a mask to 8 x 12 square scores": lambda rows, n: (sw.add, [_meta(8, 12, n, n), _meta(8, 1, 1, n)]),
    "`softmax`": lambda rows, n: (sw.softmax, [_meta(rows, n)]),
    "`rms_norm`": lambda rows, n: (sw.rms_norm, [_meta(rows, n), (n,), _meta(n)]),
}


def launches(calls: Iterable[tuple[Any, list[Any]]]) -> list[list[Launch]]:
    """Those of the forwards, and those of the backwards."""
    planned = [call for function, arguments in calls for call in planned_calls(function, arguments, {})]
    return [[launch for call in planned for launch in getattr(call, way).launches] for way in ("forward", "backward")]


def kernel_count(group: Iterable[Launch]) -> int:
    from stridewise.kernels.compiler import variant

    return len({variant(launch, True) for launch in group})


def _compile_seconds(group: list[Launch]) -> float:
    """Of CPU time, with the assembler's, which is a child process."""
    start = sum(os.times()[:4])
    for launch in group:
        compiled_for_h100(launch)
    return sum(os.times()[:4]) - start


def main() -> None:
    with tempfile.TemporaryDirectory() as empty:
        os.environ.update(TRITON_INTERPRET="0", TRITON_CACHE_DIR=empty)
        compiled_for_h100(launches([(sw.tanh, [_meta(8)])])[0][0])  # the first also loads the compiler
        print("| Formula | Forward, s | Backward, s |\n|---|---|---|")
        for name, formula in FORMULAS.items():
            groups = launches([(sw.fuse(formula), [_meta(4096, 1001), _meta(1001)])])
            print(f"| {name} |", *(f"{_compile_seconds(group):.1f} |" for group in groups), flush=True)
    print("\n| Operation |", *(f"{rows:,} rows |" for rows in ROWS), "\n|---|" + "---|" * len(ROWS))
    for name, operation in OPERATIONS.items():
        counts = [map(kernel_count, launches(operation(rows, n) for n in range(1, 1025))) for rows in ROWS]
        print(f"| {name} |", *("{} + {} |".format(*pair) for pair in counts), flush=True)


if __name__ == "__main__":
    main()
