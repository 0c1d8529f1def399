"""The benchmark's data file. README.md describes its format."""

import datetime
import importlib.metadata
import json
import platform
from pathlib import Path
from typing import Any

import torch

import stridewise as sw

FORMAT_VERSION = 1
Results = dict[str, Any]


def environment() -> dict[str, Any]:
    versions = {"python": platform.python_version(), "stridewise": sw.__version__, "torch": torch.__version__}
    for package in ("triton", "flag_gems", "liger_kernel", "transformers", "diffusers"):
        found = next(iter(importlib.metadata.distributions(name=package)), None)
        if found is not None:
            versions[package] = found.version
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"date": datetime.date.today().isoformat(), "gpu": gpu, "versions": versions}


def save(path: Path, records: list[dict[str, Any]], where: dict[str, Any] | None = None) -> Results:
    head = json.dumps({"format_version": FORMAT_VERSION, **(where or environment())})
    rounded = json.loads(json.dumps(records), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = ",\n".join(json.dumps(record, separators=(",", ":")) for record in rounded)  # one a line, for diffs
    replace(path, f'{head[:-1]}, "records": [\n{lines}\n]}}\n')
    return load(path)


def replace(path: Path, text: str) -> None:
    """Write a file so that being killed leaves the old text or the new."""
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def load(path: Path) -> Results:
    results = json.loads(path.read_text(encoding="utf-8-sig"))
    version = results.get("format_version") if isinstance(results, dict) else None
    if version != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {version}, but this checkout reads version {FORMAT_VERSION}")
    return dict(results)


def of_kind(results: Results, kind: str) -> list[dict[str, Any]]:
    return [record for record in results["records"] if record["kind"] == kind]


def timed_rows(results: Results) -> dict[tuple[str, int, str, str], dict[str, dict[str, Any]]]:
    """Records by (dtype, size, direction, case), then by implementation."""
    rows: dict[Any, dict[str, Any]] = {}
    for record in of_kind(results, "row"):
        if "error" not in record:
            key = record["dtype"], record["size"], record["direction"], record["case"]
            rows.setdefault(key, {})[record["implementation"]] = record
    return rows


def steps_by_model(results: Results, kind: str) -> dict[str, dict[str, dict[str, Any]]]:
    """Records by model, then by implementation."""
    steps: dict[str, dict[str, Any]] = {}
    for record in of_kind(results, kind):
        if "peak_bytes" in record:
            steps.setdefault(record["model"], {})[record["implementation"]] = record
    return steps


def size_name(size: float) -> str:
    unit, scale = next(((u, s) for u, s in (("GB", 1 << 30), ("MB", 1 << 20), ("KB", 1 << 10)) if size >= s), ("B", 1))
    return f"{size / scale:.4g} {unit}"
