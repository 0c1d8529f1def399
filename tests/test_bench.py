import dataclasses
import json
import os

import pytest
import torch

from bench import gpu_check, plots, report, results, rows, sweep, workers
from bench.cases import CASES
from stridewise.kernels import tuning

from .helpers import DEVICE, ROOT, run_python


@pytest.mark.no_kernels
def test_without_a_gpu_it_checks_and_counts_but_reports_no_speed(tmp_path):
    output = run_python(
        "-m", "bench", "--filter", "bias", "--dtypes", "bf16", "--out", str(tmp_path), CUDA_VISIBLE_DEVICES=""
    )
    data = results.load(tmp_path / "results.json")
    assert "nothing was timed" in output and (tmp_path / "bytes.png").exists()
    assert [record["kind"] for record in data["records"]] == ["checked", "counted", "counted"]


@pytest.mark.parametrize("name", CASES)
def test_every_case_passes_its_check(name):
    row = rows.Row(name, "bf16", 4096, DEVICE, peers=False)
    row.prepare()
    assert not row.errors


def test_a_wrong_result_is_reported_and_not_timed(monkeypatch):
    monkeypatch.setitem(CASES, "tanh", CASES["tanh"]._replace(ours=torch.erf))
    row = rows.Row("tanh", "fp32", 4096, DEVICE, peers=False)
    row.prepare()
    assert list(row.errors) == ["stridewise"] and "wrong result" in row.errors["stridewise"]


@pytest.mark.no_kernels
@pytest.mark.parametrize("path", sorted(ROOT.glob("bench/results/*/results.json")), ids=lambda path: path.parent.name)
def test_committed_results_open_and_give_the_committed_report(path, tmp_path):
    data = results.load(path)
    assert report.markdown(data) == path.with_name("report.md").read_text()
    (tmp_path / "new.json").write_text(json.dumps({**data, "format_version": 99}))
    with pytest.raises(ValueError, match="version 99"):
        results.load(tmp_path / "new.json")


def test_a_loss_is_listed_and_plotted_and_a_tie_is_not_listed(monkeypatch, tmp_path):
    """The timers are stand-ins, so that the path from a row to the report runs without a GPU."""
    forward_and_backward = iter([125, 102, 100, 100, 100, 100])  # ours, eager, the copy

    def timed(self, name, step):
        step()
        time = next(forward_and_backward)
        times = [time, time * 0.99, time * 1.01]
        return {"implementation": name, "kernel_us": times, "call_us": times, "peak_bytes": 1}

    monkeypatch.setattr(rows.Row, "_timed", timed)
    row = rows.Row("tanh", "bf16", 4096, DEVICE, peers=False)
    row.prepare()
    records = [{**record, "size": 1 << 30} for record in row.measure()]
    data = {**results.save(tmp_path / "results.json", records), "gpu": "stand-in"}
    text = report.markdown(data)
    assert "| tanh | bf16 | 1 GB | forward | eager | 0.80 |" in text
    assert "| tanh | bf16 | 1 GB | forward | 0.9 of copy | 0.80 |" in text
    assert "| tanh | bf16 | 1 GB | backward |" not in text and "| 0 / 1 / 1 |" in text
    plots.draw(data, tmp_path)
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["bandwidth.png", "sizes.png"]


@pytest.mark.parametrize("kind", sweep.SWEEPS)
def test_the_sweep_tries_its_settings_and_restores_the_table(launches, kind):
    values, cases = sweep.SWEEPS[kind]
    before, setting = dict(tuning.TABLE), tuning.Tuning(*(options[-1] for options in values))
    sweep.Trial(kind, *cases[0], "bf16", 1 << 18, DEVICE, [setting]).prepare()
    assert any(launch.tiling.kind == kind and launch.tiling.warps >= setting.warps for launch in launches)
    assert before == tuning.TABLE


@pytest.mark.no_kernels
def test_the_sweep_fits_the_fastest_setting_and_the_crossing():
    records = [
        {"kind": "map", "setting": [warps, 1, 64, 0], "us": us} for warps, us in ((2, 9), (2, 30), (8, 12), (8, 14))
    ]
    records += [{"kind": "crossing", "bytes": size, "gain": gain} for size, gain in ((16, 0.5), (32, 0.9), (64, 1.4))]
    current = json.loads(tuning.TABLE_FILE.read_text())
    fitted = json.loads(sweep.table_text(sweep.fit(records, current)))
    assert (fitted["tiles"]["map"]["warps"], fitted["accelerate_min_bytes"]) == (8, 64)
    assert fitted["tiles"]["finish"] == current["tiles"]["finish"]


@pytest.mark.no_kernels
def test_the_gpu_check_logs_failures_and_time_outs(tmp_path):
    assert gpu_check.run_logged(["-c", "print('why'); exit(1)"], tmp_path / "log", 60).startswith("failed")
    assert (tmp_path / "log").read_text() == "why\n"
    assert gpu_check.run_logged(["-c", "import time; time.sleep(60)"], tmp_path / "log", 0.2).startswith("ran out")


@dataclasses.dataclass
class Exits:
    code: int

    def prepare(self):
        if self.code:
            os._exit(self.code)

    def measure(self):
        return [{"kind": "checked"}]


@pytest.mark.no_kernels
def test_a_crashed_worker_or_a_time_limit_loses_only_its_own_jobs():
    records = workers.run_jobs([Exits(1), Exits(0), Exits(0)], processes=2)
    assert [record.get("job") for record in records if record["kind"] == "checked"] == [None, None]
    assert {record["job"] for record in records if "error" in record} == {"Exits(code=1)"}
    assert "out of time" in workers.run_jobs([Exits(0)], seconds=0)[0]["error"]
