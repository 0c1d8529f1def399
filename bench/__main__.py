"""Time stridewise beside its peers on a GPU. Without one, check the cases at a tiny size and count."""

import argparse
import math
import os
import re
import sys
import time
from pathlib import Path

import torch

from . import plots, report, results
from .cases import CASES, DTYPES
from .counted import Count
from .counted_steps import CAN_SIMULATE, counted_steps, simulated_environment
from .models import BACKEND, training_steps
from .networks import NETWORKS, SURVEY
from .overheads import Overheads
from .rows import OURS, Row
from .workers import NOT_RUN, Job, Record, run_jobs

_SIZES = "256MB,4KB,16MB,1GB,1MB"  # in order of importance, for when time runs out


def _sizes(text: str) -> list[int]:
    sizes = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*([KMG])B\s*", part.upper())
        if match is None or int(match[1]) == 0:
            raise argparse.ArgumentTypeError(f"{part!r} is not a size such as 4KB, 16MB or 1GB")
        sizes.append(int(match[1]) << 10 * (1 + "KMG".index(match[2])))
    return sizes


def _batches(options: argparse.Namespace) -> list[tuple[list[Job], dict[str, str]]]:
    """The jobs, most valuable first, with the environment that they need."""

    def chosen(*names: str) -> bool:
        return any(part.lower() in name.lower() for part in options.filter for name in names)

    names = [name for name, case in CASES.items() if chosen(name, case.group)]
    cases = [(name, dtype) for dtype in options.dtypes for name in names]
    models = [name for name in NETWORKS if chosen(name, "models") and not options.rows_only]
    models = [name for name in models if options.architectures or name not in SURVEY]
    if torch.cuda.is_available():
        rows: list[Job] = [Row(name, dtype, size, "cuda") for size in options.sizes for name, dtype in cases]
        overheads: list[Job] = [Overheads()] if chosen("overheads") and not options.rows_only else []
        return [(training_steps(models, options.tiny) + rows[: len(names)] + overheads + rows[len(names) :], {})]
    checks: list[Job] = [Row(name, dtype, 4096, "cpu", peers=False, timed=False) for name, dtype in cases]
    counts: list[Job] = [Count(name, dtype, max(options.sizes)) for name, dtype in cases]
    steps = counted_steps(models if CAN_SIMULATE else [], options.tiny)
    return [(steps, simulated_environment()), (checks, {"TRITON_INTERPRET": "1"}), (counts, {"TRITON_INTERPRET": "0"})]


def _measure(options: argparse.Namespace, kept: list[Record]) -> results.Results:
    """Run the jobs that `kept` lacks. The data file and the report are rewritten after each, in case we are killed."""
    deadline, done, records = time.monotonic() + options.minutes * 60, {r.get("job") for r in kept}, list(kept)
    where, path = results.environment(), options.out / "results.json"

    def arrived(found: list[Record]) -> None:
        records.extend(found)
        results.replace(options.out / "report.md", report.markdown(results.save(path, records, where)))

    for jobs, environment in _batches(options):
        missing = [job for job in jobs if repr(job) not in done]
        run_jobs(missing, environment, seconds=deadline - time.monotonic(), arrived=arrived)
    return results.load(path)


def _loaded(parser: argparse.ArgumentParser, path: Path) -> results.Results:
    try:
        return results.load(path)
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {path}: {error}")


def _kept(parser: argparse.ArgumentParser, path: Path) -> list[Record]:
    """The records of the jobs that an earlier run finished."""
    earlier, now = _loaded(parser, path), results.environment()
    if any(earlier[key] != now[key] for key in ("gpu", "versions")):
        parser.error(f"cannot resume {path}: it was measured on another GPU or with other versions")
    return [record for record in earlier["records"] if record["kind"] != "failure" and "job" in record]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("bench-report"), help="folder to write (default: %(default)s)")
    parser.add_argument(
        "--filter",
        nargs="+",
        default=[""],
        help="only cases, groups, models or overheads with such a word in their name",
    )
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument(
        "--sizes", type=_sizes, default=_SIZES, help="bytes that a forward moves (default: %(default)s)"
    )
    parser.add_argument("--rows-only", action="store_true", help="leave out the models and the overheads")
    parser.add_argument("--architectures", action="store_true", help="add models of transformers and diffusers")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, for a simulated GPU")
    parser.add_argument("--minutes", type=float, default=math.inf, help="report what is done by then")
    parser.add_argument("--resume", action="store_true", help="keep the results in --out, and run what they lack")
    parser.add_argument("--render", type=Path, metavar="FILE", help="report on this data file instead of measuring")
    options = parser.parse_args()
    if not (options.render or torch.cuda.is_available() or CAN_SIMULATE):
        print("The models are left out: without a GPU, counting their steps needs a CPU build of torch 2.13.")
    if options.render:
        data = _loaded(parser, options.render)
        options.out.mkdir(parents=True, exist_ok=True)
        results.replace(options.out / "report.md", report.markdown(data))
    elif any(jobs for jobs, _ in _batches(options)):
        earlier = options.out / "results.json"
        kept = _kept(parser, earlier) if options.resume and earlier.exists() else []
        options.out.mkdir(parents=True, exist_ok=True)
        data = _measure(options, kept)
    else:
        parser.error(
            f"nothing to run matches {' or '.join(map(repr, options.filter))}; the cases are: {', '.join(CASES)}"
        )
    plots.draw(data, options.out)
    print(re.split(r"\n## (?:bf16|fp32),", report.markdown(data))[0], f"\nThe full report is in {options.out}.")
    errors = {r["error"] for r in data["records"] if "error" in r and r.get("implementation", OURS) in (OURS, BACKEND)}
    return os.EX_TEMPFAIL if errors == {NOT_RUN} else int(bool(errors))


if __name__ == "__main__":
    sys.exit(main())
