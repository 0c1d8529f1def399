"""Write the PTX of every benchmark case's kernels, so that `diff -r` can show that a change altered none."""

import argparse
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from stridewise.models.explanation import planned_calls

from .cases import CASES, DTYPES, make_inputs
from .counted import compiled_for_h100
from .workers import Job, Record, run_jobs

_SIZES = {"4KB": 1 << 12, "256MB": 1 << 28}  # below and above the size at which the special tilings begin
_SOURCE_POSITIONS = re.compile(r"^\s*(\.loc\s|\.file\s|//|\$L__(tmp|func_begin|func_end)\d+:|$)")


def instructions(ptx: str) -> str:
    """Without comments and debug information, which change whenever a line of Python moves."""
    code = re.split(r"^\s*\.section\s+\.debug", ptx, maxsplit=1, flags=re.MULTILINE)[0]
    return "".join(
        f"{line.partition('//')[0].rstrip()}\n" for line in code.splitlines() if not _SOURCE_POSITIONS.match(line)
    )


@dataclass
class Dump(Job):
    case: str
    dtype: str
    size: str
    folder: Path

    def prepare(self) -> None:
        calls = planned_calls(CASES[self.case].ours, make_inputs(self.case, self.dtype, _SIZES[self.size], "meta"), {})
        stem = "-".join([*re.findall(r"\w+", self.case), self.dtype, self.size])
        for way in ("forward", "backward"):
            for index, launch in enumerate(launch for call in calls for launch in getattr(call, way).launches):
                ptx = instructions(compiled_for_h100(launch).asm["ptx"])
                (self.folder / f"{stem}-{way}-{index}.ptx").write_text(f"// {launch.tiling.programs} programs\n{ptx}")

    def measure(self) -> list[Record]:
        return []


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.ptx", description=__doc__)
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--filter", default="", help="only cases with this in their name")
    options = parser.parse_args()
    names = [name for name in CASES if options.filter.lower() in name.lower()]
    if not names:
        parser.error(f"nothing matches {options.filter!r}; the cases are: {', '.join(CASES)}")
    if options.folder.exists() and (options.folder.is_file() or any(options.folder.iterdir())):
        parser.error(f"{options.folder} is not an empty folder, and files of an earlier dump would hide a difference")
    options.folder.mkdir(parents=True, exist_ok=True)
    jobs = [Dump(name, dtype, size, options.folder) for name in names for dtype in DTYPES for size in _SIZES]
    failures = run_jobs(jobs, {"TRITON_INTERPRET": "0"})
    print(f"wrote {len(list(options.folder.iterdir()))} kernels to {options.folder}; {len(failures)} calls failed")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
