"""A data file as pictures."""

import operator
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from .models import BACKEND
from .networks import LIGER, SURVEY
from .report import Row, speedup, step_bytes
from .results import Results, of_kind, size_name, steps_by_model, timed_rows
from .rows import COMPILED, OURS

_STYLES = {
    OURS: ("#0072b2", "o"),
    "eager": ("#777777", "s"),
    "torch.compile": ("#e69f00", "^"),
    "FlagGems": ("#009e73", "x"),
    "Liger": ("#cc79a7", "D"),
    "built-in cell": ("#d55e00", "P"),
}
_WAYS = ("forward", "backward")


def draw(results: Results, folder: Path) -> None:
    rows = {key: row for key, row in timed_rows(results).items() if OURS in row}
    if rows:
        _bandwidth(rows, results["gpu"]).savefig(folder / "bandwidth.png", dpi=90)
        _sizes(rows, results["gpu"]).savefig(folder / "sizes.png", dpi=90)
    elif counted := of_kind(results, "counted"):
        _counted_bytes(counted).savefig(folder / "bytes.png", dpi=90)
    steps = steps_by_model(results, "model" if results["gpu"] else "counted step")
    for name, is_survey in (("headline", False), ("architectures", True)):
        if own := {model: row for model, row in steps.items() if "eager" in row and (model in SURVEY) == is_survey}:
            _steps(own, results["gpu"]).savefig(folder / f"{name}.png", dpi=90)


def _steps(steps: dict[str, Row], gpu: str | None) -> Figure:
    cost = {"Time": lambda r: r["call_us"][0]} if gpu else {"Bytes moved, products included": step_bytes}
    measures: dict[str, Callable[[Any], float]] = {**cost, "Peak memory": operator.itemgetter("peak_bytes")}
    how = f"Timed on one {gpu}" if gpu else "Counted, not timed"
    figure, panels = _by_case(list(steps), 2, f"{how}: a training step as a share of eager's (left is better)")
    for panel, (title, measure) in zip(panels, measures.items(), strict=True):
        for name, label in ((BACKEND, OURS), (COMPILED, COMPILED), (LIGER, LIGER)):
            rows = {nth: row for nth, row in enumerate(steps.values()) if name in row}
            shares = [measure(row[name]) / max(measure(row["eager"]), 1) for row in rows.values()]
            color, marker = _STYLES[label]
            panel.scatter(shares, list(rows), 80 if name == BACKEND else 26, color, marker=marker, label=label)
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(title=title)
    panels[0].set_xlim(left=0)
    _legend(figure)
    return figure


def _by_case(cases: list[str], columns: int, title: str) -> tuple[Figure, Any]:
    figure = Figure((3 + 3.2 * columns, 1.8 + 0.27 * len(cases)), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, columns, sharey=True, sharex=True, squeeze=False)[0]
    for panel in panels:
        panel.set_yticks(range(len(cases)), cases)
        panel.set_ylim(len(cases) - 0.5, -0.5)
        panel.grid(alpha=0.25)
    return figure, panels


def _legend(figure: Figure) -> None:
    handles = {
        label: handle for panel in figure.axes for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=len(handles) or 1)


def _bandwidth(rows: dict[Any, Any], gpu: str) -> Figure:
    size, cases = max(key[1] for key in rows), list(dict.fromkeys(key[3] for key in rows))
    views = [(dtype, way) for dtype in dict.fromkeys(key[0] for key in rows) for way in _WAYS]
    title = (
        f"Kernel speed over that of a device copy of the necessary bytes (right is better): {size_name(size)}, {gpu}"
    )
    figure, panels = _by_case(cases, len(views), title)
    for panel, (dtype, way) in zip(panels, views, strict=True):
        panel.set(title=f"{dtype} {way}")
        panel.axvline(1, color="black", linewidth=0.8)
        for name, (color, marker) in _STYLES.items():
            found = [(place, rows.get((dtype, size, way, case), {})) for place, case in enumerate(cases)]
            points = [
                (row["copy"]["kernel_us"][0] / row[name]["kernel_us"][0], place)
                for place, row in found
                if {name, "copy"} <= row.keys()
            ]
            if points:
                shares, places = zip(*points, strict=True)
                panel.scatter(shares, places, 60 if name == OURS else 22, color, marker=marker, label=name)
    panels[0].set_xlim(left=0)
    _legend(figure)
    return figure


def _sizes(rows: dict[Any, Any], gpu: str) -> Figure:
    figure, sizes = Figure((11, 7.5), layout="constrained"), sorted({key[1] for key in rows})
    figure.suptitle(f"Our speed over each peer's (below 1 we lose): geometric mean and range of its cases, {gpu}")
    panels = figure.subplots(2, 2, sharex=True, sharey=True)
    for line, (measure, label) in zip(panels, (("kernel_us", "kernel time"), ("call_us", "whole call")), strict=True):
        for panel, way in zip(line, _WAYS, strict=True):
            for shift, (name, (color, marker)) in enumerate(list(_STYLES.items())[1:]):
                for place, size in enumerate(sizes):
                    gains = [
                        speedup(row, name, measure)
                        for key, row in rows.items()
                        if key[1:3] == (size, way) and name in row
                    ]
                    if gains:
                        x = place + (shift - 2) * 0.1
                        panel.plot([x, x], [min(gains), max(gains)], color=color, alpha=0.5)
                        panel.plot(x, geometric_mean(gains), marker, color=color, label=name)
            panel.set(
                title=f"{way}, {label}", yscale="log", xticks=range(len(sizes)), xticklabels=map(size_name, sizes)
            )
            panel.set_yticks([0.25, 0.5, 1, 2, 4, 8, 16], ["0.25", "0.5", "1", "2", "4", "8", "16"])
            panel.set_xlim(-0.5, len(sizes) - 0.5)
            panel.minorticks_off()
            panel.axhline(1, color="black", linewidth=0.8)
    _legend(figure)
    return figure


def _counted_bytes(records: list[dict[str, Any]]) -> Figure:
    shown = [r for r in records if r["dtype"] == records[0]["dtype"]]
    cases = list(dict.fromkeys(r["case"] for r in shown))
    figure, panels = _by_case(cases, 2, f"Eager's bytes over ours, {records[0]['dtype']} (counted, not timed)")
    for panel, way in zip(panels, _WAYS, strict=True):
        own = [r for r in shown if r["direction"] == way and r["eager_bytes"]]
        panel.barh([cases.index(r["case"]) for r in own], [r["eager_bytes"] / r["bytes"] for r in own])
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set_title(way)
    return figure
