"""Run the tests, the demonstration and the benchmark, past any failure, and keep their logs in one folder."""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

_ROOT = Path(__file__).resolve().parent.parent
_REPORT_SECONDS = 30


def run_logged(arguments: list[str], log: Path, seconds: float) -> str:
    """One Python command's outcome, in words. At its time limit it is killed with all that it started."""
    start = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments], cwd=_ROOT, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            outcome = "ran out of time"
    return f"{outcome} in {time.monotonic() - start:.0f} s"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_check", description=__doc__)
    parser.add_argument("folder", type=Path, help="receives at most 8 files")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for all of it (default: %(default)s)")
    options = parser.parse_args()
    folder = options.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    total = options.minutes * 60 - 5
    deadline, lines = time.monotonic() + total, []
    stages = {  # each with the largest share of the time that it may take
        "tests": (["-m", "pytest", "-n", "logical", "-q", "--tb=short", "--durations=10"], 0.45),
        "demo": (["-m", "stridewise"], 0.1),
        "bench": (["-m", "bench", "--out", str(folder)], 1),
    }
    for name, (arguments, share) in stages.items():
        seconds = min(share * total, deadline - time.monotonic())
        if name == "bench":  # so that it writes what it has before it would be killed
            arguments = [*arguments, "--minutes", str((seconds - _REPORT_SECONDS) / 60)]
        lines.append(f"{name}: {run_logged(arguments, folder / f'{name}.log', seconds)}")
        print(lines[-1], flush=True)
        (folder / "summary.txt").write_text("\n".join(lines) + "\n")
    return int(not all(": passed" in line for line in lines))


if __name__ == "__main__":
    sys.exit(main())
