"""The table of tile settings, by kind of tiling. `python -m bench.sweep` refits it."""

import json
from pathlib import Path
from typing import NamedTuple

TABLE_FILE = Path(__file__).with_name("tuning.json")


class Tuning(NamedTuple):
    warps: int
    vectors: int  # 16-byte vectors of each large tensor that a thread handles at once
    run_bytes: int  # the longest side of a tile along memory
    waves: int  # programs a multiprocessor, where a sum is split among programs


_fitted = json.loads(TABLE_FILE.read_text())
TABLE = {kind: Tuning(**row) for kind, row in _fitted["tiles"].items()}
ACCELERATE_MIN_BYTES: int = _fitted[
    "accelerate_min_bytes"
]  # the size of result from which kernels repay their host time
