"""The table of tile settings, by kind of tiling. `python -m bench.sweep` refits it."""

import json
from pathlib import Path
from typing import NamedTuple

TABLE_FILE = Path(__file__).with_name("tuning.json")


class Tuning(NamedTuple):
    warps: int
    vectors: int  # 16-byte vectors of each large tensor that a thread handles at once; in a sum, of all inputs together
    run_bytes: int  # the longest side of a tile along memory
    waves: int  # programs a multiprocessor, where a sum is split. Those of "held_summed" divide its warps
    stages: int = 1  # tiles of a sum that are loading or in use at once: 1 is no prefetching
    thread_bytes: int = 128  # of values that wait for their row's statistics, above which a row gets more warps


_fitted = json.loads(TABLE_FILE.read_text())
TABLE = {kind: Tuning(**row) for kind, row in _fitted["tiles"].items()}
# The size of result from which kernels repay their host time.
ACCELERATE_MIN_BYTES: int = _fitted["accelerate_min_bytes"]
