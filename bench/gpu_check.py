"""Run the tests, the demonstration and the benchmark, most valuable first and past any failure, into one folder."""

import argparse
import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_ROOT = Path(__file__).resolve().parent.parent
_BENCH_MARGIN = 20  # seconds for the benchmark to start, and to draw its plots
_UNFINISHED = "left jobs undone, and none failed,"
_PYTEST = ["-m", "pytest", "-v", "--tb=short", "--failures-at-once"]
_OPTIONAL = {
    "expecttest": "the conformance tests are skipped",
    "transformers": "the tests and rows of its models are skipped",
    "liger_kernel": "Liger is not compared",
    "flag_gems": "FlagGems is not compared",
}


class Stage(NamedTuple):
    name: str
    log: str
    share: float  # of the time that is left, at most
    command: list[str]
    work: Sequence[str] = ()  # its further arguments
    sample: Sequence[str] = ()  # those of a rehearsal


_BENCH, _ROWS = ["-m", "bench", "--resume"], ["--rows-only", "--sizes", "256MB", "--dtypes", "bf16"]
_TINY = ["--tiny", "--sizes", "4KB", "--dtypes", "bf16", "--filter"]
_ALL_TESTS = ["-n", "logical", "--thorough", "--full-size"]
STAGES = [
    Stage("smoke test", "tests", 0.15, [*_PYTEST, "tests/test_smoke.py"], ["--full-size"], ["-k", "timers"]),
    Stage("whole models", "bench", 0.5, _BENCH, ["--filter", "models"], [*_TINY, "MLP"]),
    Stage("256 MB bf16 rows", "bench", 0.6, _BENCH, _ROWS, [*_TINY, "32000 classes"]),
    Stage("demo", "tests", 0.25, ["-m", "stridewise"], [], ["--tiny"]),
    Stage("tests", "tests", 0.8, _PYTEST, [*_ALL_TESTS, "--durations=10"], ["tests/test_helpers.py"]),
    Stage("bench", "bench", 1, _BENCH, [], [*_TINY, "bias"]),
]


def run_logged(arguments: list[str], log: Path, seconds: float) -> str:
    """One Python command's outcome, in words. At its time limit it is killed with all that it started."""
    start = time.monotonic()
    with log.open("a") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], cwd=_ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            outcome = {0: "passed", os.EX_TEMPFAIL: _UNFINISHED}.get(process.wait(seconds), "failed")
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            if process.poll() is None:  # also when this check is itself interrupted
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return f"{outcome} in {time.monotonic() - start:.0f} s"


def _findings(folder: Path) -> list[str]:
    """What the folder holds so far, and what cannot run here."""
    lines = [f"{name} is missing, so {loss}" for name, loss in _OPTIONAL.items() if not importlib.util.find_spec(name)]
    if (log := folder / "tests.log").exists():
        text = log.read_text(errors="replace")
        lines.append(f"tests.log: {text.count(' PASSED ')} passed, {text.count('FAILURE IN ')} failed")
    if (data := folder / "results.json").exists():
        results = json.loads(data.read_text())
        errors = [record["error"] for record in results["records"] if "error" in record]
        not_run = sum(error.startswith("not run") for error in errors)
        lines.append(
            f"results.json: {len(results['records']) - len(errors)} records on {results['gpu'] or 'no GPU'}, "
            f"{len(errors) - not_run} errors, {not_run} jobs not run"
        )
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path, help="receives at most 8 files")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for all of it (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="run a tiny sample of each stage, for a simulated GPU")
    options = parser.parse_args()
    if not options.minutes > 0:
        parser.error(f"--minutes must be positive, not {options.minutes}")
    folder, deadline = options.folder.resolve(), time.monotonic() + options.minutes * 60 - 2
    folder.mkdir(parents=True, exist_ok=True)
    for name in {"results.json", "report.md", *(f"{stage.log}.log" for stage in STAGES)}:
        (folder / name).unlink(missing_ok=True)  # an earlier check's must not pass for this one's
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    outcomes = {stage.name: "not run" for stage in STAGES}

    def summary() -> str:
        return "\n".join([*(f"{name}: {outcome}" for name, outcome in outcomes.items()), *_findings(folder), ""])

    try:
        for name, log, share, command, work, sample in STAGES:
            arguments = [*command, *(sample if options.rehearse else work)]
            seconds = max(0, share * (deadline - time.monotonic()))
            if log == "bench":
                minutes = max(seconds - _BENCH_MARGIN, seconds / 2) / 60
                arguments = [*arguments, "--out", str(folder), "--minutes", str(minutes)]
            outcomes[name] = "did not finish"
            (folder / "summary.txt").write_text(summary())
            print(f"running: {name}", flush=True)
            outcomes[name] = run_logged(arguments, folder / f"{log}.log", seconds)
    finally:
        for unfinished in folder.glob("*.partial"):
            unfinished.unlink()
        (folder / "summary.txt").write_text(summary())
        print(summary(), end="")
    *required, rest = outcomes.values()  # the last stage is expected to use up the time
    return int(not (all(done.startswith("passed") for done in required) and rest.startswith(("passed", _UNFINISHED))))


if __name__ == "__main__":
    sys.exit(main())
