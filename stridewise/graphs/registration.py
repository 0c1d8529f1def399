"""Make the backend's name known where the package is not installed.

Importing Dynamo to register it would take seconds and import Triton, so the entry point is offered from memory.
"""

import sys
from importlib.metadata import Distribution, DistributionFinder
from pathlib import Path
from typing import Any

from .. import torch_internals as internals

_FILES = {
    "METADATA": "Name: stridewise-backend\nVersion: 0\n",
    "entry_points.txt": f"[torch_dynamo_backends]\nstridewise = {__package__}.entry:compile_graph\n",
    "RECORD": "",
}


class _Backend(Distribution):
    def read_text(self, filename: str) -> str | None:
        return _FILES.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(DistributionFinder):
    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> list[Distribution]:
        return [] if context and context.name else [_Backend()]


def register() -> None:
    (entry_point,) = _Backend().entry_points
    internals.tell_dynamo_of(entry_point)
    if not any(entry_point in package.entry_points for package in Distribution.discover(name="stridewise")):
        sys.meta_path.append(_Finder())
