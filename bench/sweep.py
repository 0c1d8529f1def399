"""Refit the tuning table on this GPU: tile settings for each kind of tiling, and `accelerate`'s threshold."""

import argparse
import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import stridewise as sw
from stridewise import cache
from stridewise.planning.tuning import TABLE, TABLE_FILE, Tuning

from .cases import CASES, DTYPES, make_inputs
from .results import replace
from .rows import steps
from .timing import Step, call_time, captured, kernel_time
from .workers import Job, Record, run_jobs

_F, _B = "forward", "backward"
_CROSS_ENTROPIES = ("cross-entropy, 32000 classes", "cross-entropy, 50257 classes")
# For each kind: the values of each setting, and the cases that it decides.
SWEEPS: dict[str, tuple[tuple[tuple[int, ...], ...], list[tuple[str, str]]]] = {
    "map": (
        ((2, 4, 8), (1, 2, 4), (65536,), (0,)),
        [
            ("same shape (mul)", _F),
            ("tanh", _F),
            ("per-feature divisor (div)", _F),
            ("NCHW channel (mul)", _F),
            ("LSTM gates", _F),
            ("LSTM gates", _B),
            ("SwiGLU", _B),
        ],
    ),
    "repeat": (((4, 8), (2, 4, 8), (512, 2048), (0,)), [("DyT", _F), ("modulate", _F), ("rotary", _F)]),
    "folded_broadcast": (
        ((4, 8), (2, 4, 8), (512, 2048), (0,)),
        [("width 1001 (mul)", _F), ("7x7 channel (mul)", _F), ("interleaved slices", _F), ("interleaved slices", _B)],
    ),
    "transpose": (((4, 8), (2, 4, 8), (128, 256, 512), (0,)), [("transposed (mul)", _F), ("transposed (mul)", _B)]),
    "sum_across": (
        ((4, 8), (2, 4, 8), (256, 512, 2048), (8, 16, 32), (1, 3)),
        [
            (case, _B)
            for case in (
                "bias (add)",
                "LayerScale (mul)",
                "per-feature divisor (div)",
                "modulate",
                "DyT",
                "width 1001 (mul)",
            )
        ],
    ),
    "sum_along": (
        ((2, 4, 8), (2, 4), (1024, 4096), (8, 16, 64), (1, 3)),
        [(case, _B) for case in ("row normalizer (div)", "NCHW channel (mul)", "learned scalar (mul)")],
    ),
    "finish": (((4, 8, 16), (2, 4), (32, 128), (0,)), [("RGB, width 3 (mul)", _B), ("bias (add)", _B)]),
    "run": (((2, 4, 8), (2, 4, 8), (65536,), (0,)), [(case, _B) for case in _CROSS_ENTROPIES]),
    "held": (
        ((4, 8), (1, 2, 4), (0,), (0,), (1,), (64, 128, 256)),
        [
            *itertools.product(("RMSNorm of heads", "RMSNorm", "LayerNorm"), (_F,)),
            *itertools.product(("softmax", "attention softmax"), (_F, _B)),
        ],
    ),
    "held_summed": (
        ((8, 16), (2, 4), (0,), (1, 2, 8), (1, 3)),
        [(case, _B) for case in ("RMSNorm", "LayerNorm", "add and RMSNorm")],
    ),
    "walked": (((4, 8, 16), (2, 4, 8), (128,), (4,), (1, 2, 3)), [(case, _F) for case in _CROSS_ENTROPIES]),
    "rewalked": (((8, 16), (2, 4, 8), (128,), (0,), (1, 2)), [("log-softmax", _B)]),
}
_THRESHOLD_CASES = ("bias (add)", "LayerScale (mul)", "row normalizer (div)", "two halves (mul)")


@dataclass
class Trial(Job):
    """One case under each of a kind's settings."""

    kind: str
    case: str
    direction: str
    dtype: str
    size: int
    device: str
    settings: list[Tuning]

    def _steps(self) -> Iterator[tuple[Tuning, Step]]:
        before = TABLE[self.kind]
        with sw.backend("triton"):
            step = steps(CASES[self.case].ours, make_inputs(self.case, self.dtype, self.size, self.device))[
                self.direction
            ]
            try:
                for setting in self.settings:
                    TABLE[self.kind] = setting
                    cache.clear()
                    step()
                    yield setting, step
            finally:
                TABLE[self.kind] = before
                cache.clear()

    def prepare(self) -> None:
        for _ in self._steps():
            pass

    def measure(self) -> list[Record]:
        trial = f"{self.case}, {self.direction}, {self.dtype}"
        return [
            {"kind": self.kind, "trial": trial, "setting": list(setting), "us": kernel_time(captured(step), 2)[0]}
            for setting, step in (self._steps() if self.device == "cuda" else ())
        ]


@dataclass
class Crossing(Job):
    """A forward and backward on one size of bf16 result, host time included, beside eager."""

    case: str
    result_bytes: int

    def _steps(self) -> list[Step]:
        case = CASES[self.case]
        inputs = make_inputs(self.case, "bf16", int(self.result_bytes * case.passes), "cuda")
        seed = torch.ones_like(case.eager(*inputs))
        return [lambda f=f: torch.autograd.grad(f(*inputs), inputs, seed) for f in (case.ours, case.eager)]  # type: ignore[misc]

    def prepare(self) -> None:
        for step in self._steps():
            step()

    def measure(self) -> list[Record]:
        ours, eager = (call_time(step, 20)[0] for step in self._steps())
        return [{"kind": "crossing", "case": self.case, "bytes": self.result_bytes, "gain": eager / ours}]


def fit(records: list[Record], current: dict[str, Any]) -> dict[str, Any]:
    """For each kind, the setting with the least geometric mean time. What was not swept stays."""
    tiles = dict(current["tiles"])
    for kind in tiles:
        times: dict[tuple[int, ...], list[float]] = {}
        for record in records:
            if record["kind"] == kind:
                times.setdefault(tuple(record["setting"]), []).append(record["us"])
        if times:
            tiles[kind] = Tuning(*min(times, key=lambda setting: geometric_mean(times[setting])))._asdict()
    crossings = [record for record in records if record["kind"] == "crossing"]
    sizes = sorted({record["bytes"] for record in crossings})
    losing = [size for size in sizes if geometric_mean(r["gain"] for r in crossings if r["bytes"] == size) <= 1]
    threshold = 2 * max(losing) if losing else min(sizes, default=current["accelerate_min_bytes"])
    return {"accelerate_min_bytes": threshold, "tiles": tiles}


def table_text(table: dict[str, Any]) -> str:
    rows = ",\n".join(f'    "{kind}": {json.dumps(row)}' for kind, row in table["tiles"].items())
    return f'{{\n  "accelerate_min_bytes": {table["accelerate_min_bytes"]},\n  "tiles": {{\n{rows}\n  }}\n}}\n'


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=[*SWEEPS, "accelerate"], default=[*SWEEPS, "accelerate"])
    parser.add_argument(
        "--out", type=Path, default=Path("bench-report"), help="folder for the timings and the new table"
    )
    parser.add_argument("--write", action="store_true", help="also replace the library's table")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("the sweep times kernels, so it needs a GPU")
    jobs: list[Job] = []
    for kind in options.kinds:
        if kind == "accelerate":
            jobs += [Crossing(case, 1 << power) for case in _THRESHOLD_CASES for power in range(22, 29)]
        else:
            values, cases = SWEEPS[kind]
            settings = [Tuning(*setting) for setting in itertools.product(*values)]
            jobs += [Trial(kind, *case, dtype, 1 << 28, "cuda", settings) for case in cases for dtype in DTYPES]
    current = json.loads(TABLE_FILE.read_text())
    records: list[Record] = []
    options.out.mkdir(parents=True, exist_ok=True)

    def arrived(found: list[Record]) -> None:
        records.extend(found)
        replace(options.out / "sweep.json", json.dumps(records))
        replace(options.out / "tuning.json", table_text(fit(records, current)))

    run_jobs(jobs, arrived=arrived)
    text = table_text(fit(records, current))
    print(text)
    if any("error" in record for record in records):
        print("some trials failed, so the library's table is unchanged")
        return 1
    if options.write:
        TABLE_FILE.write_text(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
