"""A data file as Markdown. Whole models come first, then every loss, then each operation."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .models import BACKEND
from .results import Results, of_kind, size_name, steps_by_model, timed_rows
from .rows import COMPILED, OURS
from .workers import NOT_RUN

NOISE = 0.03  # two timings closer than this, or whose quantiles overlap, are a tie
LARGE = 1 << 28  # bytes, from which the targets apply
_COPY_TARGETS = {"forward": 0.9, "backward": 0.85, "both": 0.85}
_ROW_TARGETS = {"LayerScale (mul)": 2.0, "per-feature divisor (div)": 4.0}
Row = dict[str, dict[str, Any]]


def markdown(results: Results) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    where = f"Timed on one {results['gpu']}" if results["gpu"] else "No GPU: nothing was timed"
    parts = ["# Benchmark report", f"{where}, {results['date']}. {versions}. Written by `python -m bench`."]
    for title, header, lines in _sections(results):
        rows = ["| " + " | ".join(map(str, line)) + " |" for line in lines]
        if rows or (results["gpu"] and title.startswith(("Missed", "Slower"))):
            table = "\n".join(["| " + " | ".join(header) + " |", "|" + "---|" * len(header), *rows])
            parts += [f"## {title}", table if rows else "None."]
    return "\n\n".join(parts) + "\n"


def is_loss(row: Row, peer: str, measure: str = "kernel_us") -> bool:
    ours, theirs = row[OURS][measure], row[peer][measure]
    return bool(ours[0] > (1 + NOISE) * theirs[0] and ours[1] > theirs[2])


def speedup(row: Row, peer: str, measure: str = "kernel_us") -> float:
    return float(row[peer][measure][0] / row[OURS][measure][0])


def _sections(results: Results) -> Iterator[tuple[str, Sequence[str], Iterable[Sequence[Any]]]]:
    rows = {key: row for key, row in timed_rows(results).items() if OURS in row}
    large = {key: row for key, row in rows.items() if key[1] >= LARGE}
    peers = list(dict.fromkeys(name for row in rows.values() for name in row if name not in (OURS, "copy")))
    identity = ["Case", "Dtype", "Size", "Direction"]
    steps = {(r["model"], r["implementation"]): r for r in of_kind(results, "model") if "call_us" in r}
    measures = ["Step, us", "Speed over eager", "Peak memory", "First step, s", "Loss", "Calls that accelerate took"]
    yield "Training steps", ["Model", "Implementation", *measures], (_model(r, steps) for r in steps.values())
    yield (
        "Counted, not timed: whole training steps (bold is a peer's win)",
        ["Model", "Implementation", "Bytes", "Of those, outside products", "Peak memory", "Launches"],
        (line for row in steps_by_model(results, "counted step").values() for line in _counted_steps(row)),
    )
    yield (  # only in files of release 0.1
        "Counted, not timed: a training step's bytes outside matrix products, convolutions and attention",
        ["Model", "Eager", "With the backend", "Eager's over ours"],
        (
            [r["model"], size_name(r["eager_bytes"]), size_name(r["bytes"]), f"{r['eager_bytes'] / r['bytes']:.2f}"]
            for r in of_kind(results, "counted model")
        ),
    )
    yield "Failures", ["What", "Error"], _failures(results)
    yield "Missed targets of the backend", ["Model", "Target", "Measured"], _missed_model_targets(steps)
    yield "Missed targets, at 256 MB or more", [*identity, "Target", "Measured"], _missed_targets(large)
    yield (
        "Slower than a peer in kernel time, at 256 MB or more",
        [*identity, "Peer", "Our speed over its"],
        (
            [*_named(key), peer, f"{speedup(row, peer):.2f}"]
            for key, row in large.items()
            for peer in peers
            if peer in row and is_loss(row, peer)
        ),
    )
    yield "Wins / ties / losses over all rows", ["Size", "Measure", *peers], _tally(rows, peers)
    yield "Overheads", ["What", "Time, us"], ([r["what"], _time(r["call_us"])] for r in of_kind(results, "overhead"))
    for (dtype, size), keys in itertools.groupby(sorted(rows, key=lambda k: (-k[1], k[0])), key=lambda k: k[:2]):
        header = [
            "Case",
            "Direction",
            "Kernel, us",
            "Of copy",
            "Call, us",
            "Peak",
            *(f"{p}: kernel / call / peak" for p in peers),
        ]
        title = f"{dtype}, {size_name(size)} (a peer's figures are multiples of ours; bold is our loss)"
        yield title, header, [_line(key, rows[key], peers) for key in keys]
    yield (
        "Counted, not timed: bytes, and the kernels as compiled for sm_90",
        [*identity, "Bytes", "Eager's over ours", "Launches", "Main kernel's accesses", "Registers", "Spilled bytes"],
        map(_counted, of_kind(results, "counted")),
    )


def _named(key: tuple[str, int, str, str]) -> list[str]:
    return [key[3], key[0], size_name(key[1]), key[2]]


def _time(quantiles: Sequence[float]) -> str:
    return "{:,.1f} ({:,.1f} to {:,.1f})".format(*quantiles)


def _failures(results: Results) -> Iterator[list[str]]:
    failed = [r for r in results["records"] if "error" in r]
    not_run = [r for r in failed if r["error"] == NOT_RUN]
    for r in failed:
        if r["kind"] == "row":
            yield [f"{r['implementation']}: {r['case']}, {r['dtype']}, {size_name(r['size'])}", _cell(r["error"])]
        elif r["kind"] == "model":
            yield [f"{r['implementation']}: {r['model']}", _cell(r["error"])]
        elif r["error"] != NOT_RUN:
            yield [r["job"], _cell(r["error"])]
    if not_run:
        yield [f"{len(not_run)} jobs, which the data file lists", NOT_RUN]


def _cell(text: str) -> str:
    return text.replace("|", "/")


def _missed_targets(rows: dict[Any, Row]) -> Iterator[list[str]]:
    for key, row in rows.items():
        dtype, size, way, case = key
        targets = [("copy", _COPY_TARGETS[way])]
        if dtype == "bf16" and way == "forward" and row[OURS]["group"] == "broadcast":
            targets.append(("eager", 1.5))
        if dtype == "bf16" and way == "backward" and case in _ROW_TARGETS:
            targets.append(("eager", _ROW_TARGETS[case]))
        for peer, target in targets:
            if peer in row and speedup(row, peer) < target:
                yield [*_named(key), f"{target} of {peer}", f"{speedup(row, peer):.2f}"]
        both = [row, rows.get((dtype, size, "forward", case), {})]
        if row[OURS]["group"] == "gates" and way == "backward" and all("eager" in r for r in both):
            eager, ours = (sum(r[name]["kernel_us"][0] for r in both) for name in ("eager", OURS))
            if eager < 3 * ours:
                yield [*_named(key)[:3], "both", "3 of eager", f"{eager / ours:.2f}"]


def _tally(rows: dict[Any, Row], peers: Sequence[str]) -> Iterator[list[str]]:
    for size, measure in itertools.product(sorted({key[1] for key in rows}), ("kernel_us", "call_us")):
        cells = []
        for peer in peers:
            met = [row for key, row in rows.items() if key[1] == size and peer in row]
            losses = sum(is_loss(row, peer, measure) for row in met)
            wins = sum(is_loss({OURS: row[peer], peer: row[OURS]}, peer, measure) for row in met)
            cells.append(f"{wins} / {len(met) - wins - losses} / {losses}")
        yield [size_name(size), "kernel time" if measure == "kernel_us" else "whole call", *cells]


def _model(r: dict[str, Any], steps: dict[Any, Any]) -> list[str]:
    gain = steps.get((r["model"], "eager"), {"call_us": [float("nan")]})["call_us"][0] / r["call_us"][0]
    verdict = " (no gain)" if r["implementation"] in (OURS, BACKEND) and gain < 1 + NOISE else ""
    return [
        r["model"],
        r["implementation"],
        _time(r["call_us"]),
        f"{gain:.2f}{verdict}",
        size_name(r["peak_bytes"]),
        f"{r['first_step_us'] / 1e6:.1f}" if "first_step_us" in r else "",
        f"{r['loss']:.4g}",
        _taken(r) if "taken" in r else "",
    ]


def step_bytes(record: dict[str, Any]) -> int:
    return int(record["product_bytes"] + record["other_bytes"])


def _counted_steps(row: Row) -> Iterator[list[str]]:
    def figures(record: dict[str, Any]) -> tuple[int, ...]:
        return step_bytes(record), record["other_bytes"], record["peak_bytes"]

    for name, record in row.items():
        pairs = zip(figures(record), figures(row.get(BACKEND, record)), strict=True)
        cells = [("**{}**" if (1 + NOISE) * own < ours else "{}").format(size_name(own)) for own, ours in pairs]
        yield [record["model"], name, *cells, record["launches"]]


def _missed_model_targets(steps: dict[Any, Any]) -> Iterator[list[str]]:
    for model, ours in ((model, r) for (model, name), r in steps.items() if name == BACKEND):
        row = {name: r for (other, name), r in steps.items() if other == model} | {OURS: ours}
        deterministic = [name for name in row if name.endswith("deterministic")]
        for peer, least in {
            **dict.fromkeys(deterministic, 2),
            **({COMPILED: 1 / 1.2} if deterministic else {}),
        }.items():
            if peer in row and speedup(row, peer, "call_us") < least:
                yield [model, f"{least:.2g} of {peer}", f"{speedup(row, peer, 'call_us'):.2f}"]
        for peer in ("eager", "Liger") if deterministic else ("eager", COMPILED, "Liger"):
            if peer in row and is_loss(row, peer, "call_us"):
                yield [model, f"no slower than {peer}", f"{speedup(row, peer, 'call_us'):.2f}"]
        if "unchunked" in row and speedup(row, "unchunked", "call_us") < 1 / 1.05:
            yield [model, "within 5% of unchunked", f"{speedup(row, 'unchunked', 'call_us'):.2f}"]
        if ours["second_order"] and "eager" in row and speedup(row, "eager", "call_us") < 1.5:
            yield [model, "1.5 of eager", f"{speedup(row, 'eager', 'call_us'):.2f}"]
        if COMPILED in row and (share := ours["first_step_us"] / row[COMPILED]["first_step_us"]) > 0.5:
            yield [model, f"a first step in 0.5 of {COMPILED}'s time", f"{share:.2f}"]


def _taken(record: dict[str, Any]) -> str:
    taken, left = (sum(record[key].values()) for key in ("taken", "left"))
    return ", ".join([f"{taken} of {taken + left}", *(f"{count} {name}" for name, count in record["taken"].items())])


def _line(key: tuple[str, int, str, str], row: Row, peers: Sequence[str]) -> list[str]:
    ours = row[OURS]

    def compared(peer: str) -> str:
        times = [
            ("**{:.2f}**" if is_loss(row, peer, m) else "{:.2f}").format(speedup(row, peer, m))
            for m in ("kernel_us", "call_us")
        ]
        return " / ".join([*times, f"{row[peer]['peak_bytes'] / max(ours['peak_bytes'], 1):.1f}"])

    own = [
        _time(ours["kernel_us"]),
        f"{speedup(row, 'copy'):.0%}" if "copy" in row else "",
        _time(ours["call_us"]),
        size_name(ours["peak_bytes"]),
    ]
    return [key[3], key[2], *own, *(compared(peer) if peer in row else "" for peer in peers)]


def _counted(r: dict[str, Any]) -> list[Any]:
    kernels = r["kernels"]
    accesses = ", ".join(f"{count} of {width} B" for width, count in kernels[0]["accesses"].items())
    usage = [max(kernel[name] for kernel in kernels) for name in ("registers", "spilled_bytes")]
    identity = _named((r["dtype"], r["size"], r["direction"], r["case"]))
    gain = f"{r['eager_bytes'] / r['bytes']:.2f}" if r["eager_bytes"] else ""
    return [*identity, size_name(r["bytes"]), gain, len(kernels), accesses, *usage]
