import contextlib
import dataclasses
import json
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from bench import models, plots, report, results, rows, sweep, timing
from bench.__main__ import main
from bench.cases import CASES, make_inputs
from bench.counted_steps import CAN_SIMULATE, counted_steps, simulated_environment
from bench.workers import run_jobs
from stridewise.planning import tuning

from .helpers import DEVICE, ROOT, run_python


@pytest.mark.thorough
@pytest.mark.no_kernels
def test_without_a_gpu_it_checks_and_counts_but_reports_no_speed(tmp_path):
    output = run_python(
        "-m", "bench", "--filter", "bias", "--dtypes", "bf16", "--out", str(tmp_path), CUDA_VISIBLE_DEVICES=""
    )
    data = results.load(tmp_path / "results.json")
    assert "nothing was timed" in output and (tmp_path / "bytes.png").exists()
    assert [record["kind"] for record in data["records"]] == ["checked", "counted", "counted"]

    data["records"][0]["mark"] = "kept"
    (tmp_path / "results.json").write_text(json.dumps({**data, "records": data["records"][:1]}))
    resume = ["-m", "bench", "--filter", "bias", "--dtypes", "bf16", "--out", str(tmp_path), "--resume"]
    run_python(*resume, CUDA_VISIBLE_DEVICES="")
    assert results.load(tmp_path / "results.json")["records"] == data["records"]


@pytest.mark.no_kernels
def test_results_of_another_gpu_are_not_resumed(monkeypatch, capsys, tmp_path):
    results.save(tmp_path / "results.json", [], {**results.environment(), "gpu": "another"})
    monkeypatch.setattr("sys.argv", ["bench", "--resume", "--out", str(tmp_path)])
    with pytest.raises(SystemExit):
        main()
    assert "another GPU" in capsys.readouterr().err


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


@pytest.mark.no_kernels
def test_whole_models_come_first_with_the_targets_that_they_miss(tmp_path):
    def step(implementation, time, first):
        times = {"call_us": [time] * 3, "first_step_us": first, "peak_bytes": 1, "loss": 1}
        return {"kind": "model", "model": "net", "implementation": implementation, "second_order": True, **times}

    records = [step("eager", 120, 1), step(rows.COMPILED, 90, 10), step(models.BACKEND, 100, 6)]
    data = {**results.save(tmp_path / "results.json", records), "gpu": "stand-in"}
    text = report.markdown(data)
    assert text.split("## ")[1].startswith("Training steps")
    assert "| net | no slower than torch.compile | 0.90 |" in text and "no slower than eager" not in text
    assert "| net | 1.5 of eager | 1.20 |" in text and "torch.compile's time | 0.60 |" in text
    plots.draw(data, tmp_path)
    assert [path.name for path in tmp_path.glob("*.png")] == ["headline.png"]


@pytest.mark.no_kernels
def test_a_data_file_of_the_first_release_renders(tmp_path):
    run_python("-m", "bench", "--render", "tests/data/results_version_1.json", "--out", str(tmp_path))
    assert "| LayerScale (mul) | bf16 | 256 MB | backward |" in (tmp_path / "report.md").read_text()
    assert (tmp_path / "bytes.png").exists()


@pytest.mark.parametrize("broken", ["stridewise", "eager", "copy"])
def test_one_implementations_timing_error_keeps_the_others(monkeypatch, tmp_path, broken):
    def timed(self, name, step):
        if name == broken:
            raise RuntimeError("capture failed")
        return {"implementation": name, "kernel_us": [1, 1, 1], "call_us": [1, 1, 1], "peak_bytes": 1}

    monkeypatch.setattr(rows.Row, "_timed", timed)
    row = rows.Row("LSTM gates", "bf16", 4096, DEVICE, peers=False)
    row.prepare()
    records = [{**record, "size": 1 << 30} for record in row.measure()]
    assert [record["implementation"] for record in records if "error" in record] == [broken]
    assert sum("kernel_us" in record for record in records) == 4
    data = {**results.save(tmp_path / "results.json", records), "gpu": "stand-in"}
    assert f"| {broken}: LSTM gates, bf16, 1 GB | while timing" in report.markdown(data)
    plots.draw(data, tmp_path)


@pytest.mark.no_kernels
def test_a_slow_step_gets_at_least_ten_samples(monkeypatch):
    taken = []

    def do_bench(step, warmup, rep, return_mode):
        taken.extend(samples := [30.0] * max(1, rep // 30))
        return samples

    monkeypatch.setattr("triton.testing.do_bench", do_bench)
    assert timing.kernel_time(mock.Mock()) == [30000] * 3 and len(taken) >= 10


def test_the_compiled_peer_is_compiled_again_when_it_is_timed(monkeypatch):
    """That is when Inductor autotunes, and no other worker then uses the GPU."""
    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options, **rest: compile(function, backend=counter, **rest))
    monkeypatch.setattr(rows.Row, "_timed", lambda self, name, step: {"implementation": name})
    row = rows.Row("tanh", "fp32", 4096, DEVICE)
    row.prepare()
    assert counter.frame_count == 1
    row.measure()
    assert counter.frame_count == 2


def test_a_model_row_records_what_accelerate_took():
    pytest.importorskip("transformers")
    job = models.TrainingStep("Llama", "stridewise", DEVICE, tiny=True)
    job.prepare()
    (record,) = job.measure()
    assert "mul" in record["taken"]
    timed = {"call_us": [1, 1, 1], "peak_bytes": 1, **record}
    assert f"| {sum(record['taken'].values())} of " in report.markdown({**results.environment(), "records": [timed]})


@pytest.mark.parametrize("kind", sweep.SWEEPS)
def test_the_sweep_tries_its_settings_and_restores_the_table(launches, kind):
    values, cases = sweep.SWEEPS[kind]
    before, setting = dict(tuning.TABLE), tuning.Tuning(*(options[-1] for options in values))
    sweep.Trial(kind, *cases[0], "bf16", 1 << 18, DEVICE, [setting]).prepare()
    sharing = setting.waves if kind == "held_summed" else 1  # programs, which divide its warps among them
    assert any(launch.tiling.kind == kind and launch.tiling.warps * sharing >= setting.warps for launch in launches)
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
def test_the_builtin_optimizer_takes_the_same_step():
    case = CASES["AdamW"]
    steps = [f(*make_inputs("AdamW", "fp32", 1 << 12, DEVICE)) for f in (case.eager, case.peer[1])]
    torch.testing.assert_close(*steps)


@pytest.mark.thorough
@pytest.mark.no_kernels
@pytest.mark.skipif(not CAN_SIMULATE, reason="the simulated GPU needs a CPU build of torch 2.13")
def test_each_implementation_is_counted_by_one_rule():
    records = run_jobs(counted_steps(["MLP"], tiny=False), simulated_environment(), processes=2)
    ways = "eager", models.BACKEND, rows.COMPILED
    eager, ours, inductors = (results.steps_by_model({"records": records}, "counted step")["MLP"][way] for way in ways)
    hidden = 16384 * 4096 * 2
    assert eager["other_bytes"] > 6 * hidden  # GELU moves 2 and 3 of these, and the bias's gradient 1
    assert eager["other_bytes"] - ours["other_bytes"] == pytest.approx(hidden, rel=0.1)
    assert ours["product_bytes"] == eager["product_bytes"] == pytest.approx(inductors["product_bytes"], rel=0.01)
    assert inductors["other_bytes"] == pytest.approx(eager["other_bytes"], rel=0.01)  # its kernels make the same passes
    assert eager["peak_bytes"] > 3 * hidden


@pytest.mark.parametrize("model", ["Llama, fine-tuning", "optimizer", "head, cross-entropy of 8,192 tokens"])
def test_each_way_to_run_a_step_gives_eagers_loss(monkeypatch, fresh_dynamo, model):
    monkeypatch.setattr(models, "empty_disk_caches", contextlib.nullcontext)
    jobs = [job for job in models.training_steps([model], tiny=True) if job.implementation != rows.COMPILED]
    losses = {}
    for job in (dataclasses.replace(job, device=DEVICE) for job in jobs if job.implementation != "Liger"):
        job.prepare()
        losses[job.implementation] = float(job.step())
    assert losses == pytest.approx(dict.fromkeys(losses, losses["eager"]), rel=0.02) and models.BACKEND in losses
