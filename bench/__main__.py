"""Time stridewise beside its peers on a GPU. Without one, check the cases at a tiny size and count."""

import argparse
import importlib.util
import math
import re
import sys
from pathlib import Path

import torch

from . import plots, report, results
from .cases import CASES, DTYPES
from .counted import Count
from .models import MODELS, Overheads, TrainingStep
from .rows import OURS, Row
from .workers import Job, Record, run_jobs

_SIZES = "256MB,4KB,16MB,1GB,1MB"  # in order of importance, for when time runs out


def _sizes(text: str) -> list[int]:
    sizes = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*([KMG])B\s*", part.upper())
        if match is None or int(match[1]) == 0:
            raise argparse.ArgumentTypeError(f"{part!r} is not a size such as 4KB, 16MB or 1GB")
        sizes.append(int(match[1]) << 10 * (1 + "KMG".index(match[2])))
    return sizes


def _measure(options: argparse.Namespace) -> list[Record]:
    def chosen(*names: str) -> bool:
        return any(options.filter.lower() in name.lower() for name in names)

    cases = [(name, dtype) for name, case in CASES.items() if chosen(name, case.group) for dtype in options.dtypes]
    models = [name for name in MODELS if chosen(name, "models")]
    if importlib.util.find_spec("transformers") is None:
        models = [name for name in models if name not in ("BERT", "Llama")]
    jobs: list[Job]
    if torch.cuda.is_available():
        jobs = [TrainingStep(name, way, "cuda") for name in models for way in (OURS, "eager", "torch.compile")]
        jobs += [Overheads()] if chosen("overheads") else []
        jobs += [Row(name, dtype, size, "cuda") for size in options.sizes for name, dtype in cases]
        return run_jobs(jobs, seconds=options.minutes * 60)
    jobs = [TrainingStep(name, way, "cpu") for name in models for way in (OURS, "eager")]
    jobs += [Row(name, dtype, 4096, "cpu", peers=False, timed=False) for name, dtype in cases]
    counts = [Count(name, dtype, max(options.sizes)) for name, dtype in cases]
    return run_jobs(jobs, {"TRITON_INTERPRET": "1"}) + run_jobs(counts, {"TRITON_INTERPRET": "0"})


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-report"), help="folder to write (default: %(default)s)")
    parser.add_argument(
        "--filter", default="", help="only cases or groups with this in their name; also models, overheads"
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--sizes", type=_sizes, default=_SIZES, help="bytes that a forward moves (default: %(default)s)"
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="on a GPU, report what is done by about then")
    parser.add_argument("--render", type=Path, metavar="FILE", help="report on this data file instead of measuring")
    options = parser.parse_args()
    if options.render:
        try:
            data = results.load(options.render)
        except (OSError, ValueError) as error:
            parser.error(f"cannot read {options.render}: {error}")
    elif not (records := _measure(options)):
        parser.error(f"nothing to run matches {options.filter!r}; the cases are: {', '.join(CASES)}")
    options.out.mkdir(parents=True, exist_ok=True)
    if not options.render:
        data = results.save(options.out / "results.json", records)
    text = report.markdown(data)
    (options.out / "report.md").write_text(text, encoding="utf-8")
    plots.draw(data, options.out)
    print(re.split(r"\n## (?:bf16|fp32),", text)[0], f"\nThe full report is in {options.out}.")
    return int(any("error" in r and r.get("implementation", OURS) == OURS for r in data["records"]))


if __name__ == "__main__":
    sys.exit(main())
