"""The GPU check and its workers keep what they have, whatever ends them."""

import dataclasses
import os
import sys
import time

import pytest

from bench import gpu_check, results, workers
from bench.rows import Row

from .helpers import REAL_GPU, ROOT, run_python

pytestmark = pytest.mark.no_kernels


@dataclasses.dataclass
class Job(workers.Job):
    fate: str

    def prepare(self):
        if self.fate == "crashes":
            os._exit(1)
        if self.fate == "raises":
            raise KeyError("why")

    def measure(self):
        if self.fate == "hangs":
            time.sleep(3600)
        return [{"kind": "checked"}]


def test_a_job_that_crashes_or_raises_loses_only_itself():
    fates, arrivals = ["crashes", "works", "raises", "works", "works"], []
    records = workers.run_jobs([Job(fate) for fate in fates], processes=2, arrived=arrivals.append)
    assert [record.get("error") for record in records] == ["its process crashed", None, "KeyError('why')", None, None]
    assert [[record["job"] for record in found] for found in arrivals if found] == [[repr(Job(f))] for f in fates]


def test_a_time_limit_ends_a_job_that_hangs_and_lists_the_rest(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(workers, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))

    def arrived(found):
        clock[0] = 1000

    records = workers.run_jobs([Job("works"), Job("hangs"), Job("works")], processes=2, seconds=1000, arrived=arrived)
    assert [record.get("error") for record in records] == [None, workers.NOT_RUN, workers.NOT_RUN]


def test_a_wave_fits_in_the_gpus_memory():
    jobs = [Row("tanh", "bf16", size << 20, "cuda") for size in (1024, 256, 256, 1024)]
    assert [len(workers._fitting(jobs, gigabytes << 30)) for gigabytes in (4, 12, 79)] == [1, 3, 4]


def test_failures_and_time_outs_are_logged(tmp_path):
    assert gpu_check.run_logged(["-c", "print('why'); exit(1)"], tmp_path / "log", 60).startswith("failed")
    assert gpu_check.run_logged(["-c", "import time; time.sleep(60)"], tmp_path / "log", 0.2).startswith("ran out")
    assert gpu_check.run_logged(["-c", "exit(75)"], tmp_path / "log", 60).startswith("left jobs undone")
    assert (tmp_path / "log").read_text() == "why\n"


@pytest.mark.thorough
def test_killed_stages_leave_their_failures_results_and_summary(monkeypatch, tmp_path):
    """Each stage kills itself at a known point, as its time limit would."""
    bodies = ["pass", "assert 1 + 1 == 3", "import os; os.kill(os.getpid(), 9)"]
    (tmp_path / "test_dies.py").write_text("".join(f"def test_{n}(): {body}\n" for n, body in enumerate(bodies)))
    bench = (
        "import os, tqdm; tqdm.tqdm.update = lambda *_: os.killpg(0, 9); from bench.__main__ import main; exit(main())"
    )
    tests = [*gpu_check._PYTEST, "-p", "tests.conftest", "-c", os.devnull, "--rootdir", str(tmp_path), str(tmp_path)]
    stages = [
        gpu_check.Stage("tests", "tests", 0.5, tests),
        gpu_check.Stage("bench", "bench", 1, ["-c", bench, "--filter", "bias", "--dtypes", "bf16"]),
    ]
    monkeypatch.setattr(gpu_check, "STAGES", stages)
    monkeypatch.setattr(gpu_check.signal, "signal", lambda *_: None)
    monkeypatch.setattr(sys, "argv", ["gpu_check", str(folder := tmp_path / "out")])
    monkeypatch.setitem(sys.modules, "expecttest", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    assert gpu_check.main() == 1
    assert "assert (1 + 1) == 3" in (folder / "tests.log").read_text()
    assert [record["kind"] for record in results.load(folder / "results.json")["records"]] == ["checked"]
    assert "nothing was timed" in (folder / "report.md").read_text()
    summary = (folder / "summary.txt").read_text()
    for fact in ("expecttest is missing, so the conformance tests are skipped", "1 passed, 1 failed", "1 records"):
        assert fact in summary


@pytest.mark.gpu
@pytest.mark.skipif(REAL_GPU, reason="the check itself runs there")
def test_every_stage_passes_on_the_simulated_gpu(tmp_path):
    summary = run_python("-m", "bench.gpu_check", str(tmp_path), "--rehearse", "--minutes", "60")
    assert all(f"{stage.name}: passed" in summary for stage in gpu_check.STAGES)
    records = results.load(tmp_path / "results.json")["records"]
    assert [record for record in records if "error" in record] == []
    assert {record["kind"] for record in records} == {"model", "row"}
    assert {record.get("direction") for record in records} >= {"forward", "backward", "both"}
    assert len(list(tmp_path.iterdir())) <= 8
