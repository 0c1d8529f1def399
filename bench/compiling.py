"""How long kernels take to compile for sm_90, and how many a range of lengths needs. It needs no GPU."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import stridewise as sw
from stridewise.models.explanation import planned_calls
from stridewise.planning.plan import Launch

from .counted import compiled_for_h100

ROWS = (32, 777, 8192, 50000, 1 << 20)


def _meta(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _chain(step: Callable[[Tensor, Tensor], Tensor], count: int) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, row: functools.reduce(step, [row] * count, x)


FORMULAS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "A product": torch.mul,
    "A sum of 13 sines": lambda x, row: sum(torch.sin(x * n) for n in range(1, 14)) * row,
    "30 divisions": _chain(torch.div, 30),
    "30 powers": _chain(torch.pow, 30),
    "29 powers and a softmax": lambda x, row: _chain(torch.pow, 29)(x, row).softmax(-1),
}
# A function, and its operands' shapes for a number of rows and their length.
OPERATIONS: dict[str, tuple[Callable[..., Tensor], Callable[[int, int], list[tuple[int, ...]]]]] = {
    "`mul` of one shape": (sw.mul, lambda rows, n: [(rows, n), (rows, n)]),
    "`mul` by a row": (sw.mul, lambda rows, n: [(rows, n), (n,)]),
    "`mul` by a column": (sw.mul, lambda rows, n: [(rows, n), (rows, 1)]),
    "`add` of a mask for each of 8 samples": (sw.add, lambda rows, n: [(8, rows // 8, n), (8, 1, n)]),
    "`add` of a mask to 8 x 12 square scores": (sw.add, lambda rows, n: [(8, 12, n, n), (8, 1, 1, n)]),
    "`softmax`": (sw.softmax, lambda rows, n: [(rows, n)]),
    "`rms_norm`": (lambda x, weight: sw.rms_norm(x, weight.shape, weight), lambda rows, n: [(rows, n), (n,)]),
}


def sized(
    name: str, rows: int, lengths: Iterable[int], dtype: torch.dtype = torch.bfloat16
) -> list[tuple[Any, list[Any]]]:
    """An operation's call for each length."""
    function, shapes = OPERATIONS[name]
    return [(function, [_meta(*shape, dtype=dtype) for shape in shapes(rows, n)]) for n in lengths]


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
    for name in OPERATIONS:
        counts = [map(kernel_count, launches(sized(name, rows, range(1, 1025)))) for rows in ROWS]
        print(f"| {name} |", *("{} + {} |".format(*pair) for pair in counts), flush=True)


if __name__ == "__main__":
    main()
