import importlib.util
import json
import math
import shutil
import signal
import subprocess
import sys
from unittest import mock

import psutil
import pytest
import torch
from typer.testing import CliRunner

from bench.report_parts import FIRST_PARTS, PARTS, flag_fallbacks
from tests import faulty_jobs
from tests.helpers import ROOT, run_python
from tfm import __version__, runtime
from tfm.benchmark import cases, measure, networks, sweep
from tfm.benchmark.isolation import run_isolated
from tfm.cli import app
from tfm.engine import settings
from tfm_kernels.gpu import attention


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_bench_prints_saves_and_plots(tmp_path):
    files = ["--json", tmp_path / "r.json", "--plot", tmp_path / "r.png"]
    result = run_cli("bench", "--model=nano-tabpfn", "--rows=30,40", "--columns=2", "--repeats=1", *files)
    record = json.loads((tmp_path / "r.json").read_text())
    assert result.exit_code == 0
    assert max(map(len, result.output.splitlines())) <= 80
    assert f"{record['rows'][3]['speed_up']:.2f}×" in result.output.splitlines()[-1]
    assert [row["run"] for row in record["rows"]] == ["reference", "tfm"] * 2
    assert record["environment"]["versions"]["torch"] == torch.__version__
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("flop_rate", "rows"), [(1e12, 1000), (60e9, 300), (1e9, 100)])
def test_default_table_shrinks_on_a_slow_cpu(monkeypatch, flop_rate, rows):
    timing = measure.Timing(2 * 1024**3 / flop_rate, 0, None)
    monkeypatch.setattr(sweep, "benchmark_interleaved", lambda *_, **__: {"matmul": timing})
    assert sweep.choose_default_size(torch.device("cpu")).rows == rows


def test_bench_prints_a_forecast_before_a_large_table():
    lines = run_cli("bench", "--model=nano-tabpfn", "--rows=1100", "--columns=1", "--repeats=1").output.splitlines()
    assert lines[-2].startswith("  forecast for 880+220 × 1: ") and "×" in lines[-1].partition("× 1")[2]


def run_sweep(model, size, **options):
    defaults = dict(
        device=torch.device("cpu"), dtype=None, repeats=1, released=False, budget=None, baseline_limit=math.inf
    )
    return [job() for _, job in sweep.create_jobs(sweep.Request(model, (size,), **defaults | options))]


def test_reported_error_is_max_output_difference():
    size, cpu = networks.Size.from_rows(30, 2), torch.device("cpu")
    ((_, row),), model = run_sweep("nano-tabpfn", size), networks.create_nano_model("nano-tabpfn", cpu)
    expected, actual = (call() for call in networks.create_nano_calls(model, size, cpu, torch.float32).values())
    assert row["error"] == (actual - expected).abs().max().item() > 0


def test_sweep_doubles_rows_within_budget_and_skips_slow_baseline(monkeypatch):
    clock = [0.0]

    def create_calls(size):
        def create_call(seconds):
            return lambda: clock.append(clock[-1] + seconds * (size.rows / 100) ** 2) or torch.zeros(1)

        return {"stock": create_call(5), "tfm": create_call(1)}

    monkeypatch.setattr(sweep, "_create_workload", lambda request: sweep._Workload("", create_calls))
    monkeypatch.setattr(sweep, "time", mock.Mock(monotonic=lambda: clock[-1]))
    monkeypatch.setattr(measure, "time_call", lambda call, *_: (lambda x: (clock[-1] - clock[-2], x))(call()))
    tables = run_sweep("any", networks.Size.from_rows(100, 2), budget=300, baseline_limit=30)
    assert [tfm_row["rows"] for _, tfm_row in tables] == [100, 200, 400, 800]
    assert [baseline_row["seconds"] for baseline_row, _ in tables] == pytest.approx([5, 20, "skipped", "skipped"])
    assert clock[-1] <= 300


def test_reference_out_of_memory_is_reported_in_its_row(monkeypatch):
    standardize = runtime.standardize  # only the reference implementation looks it up there

    def standardize_or_raise(x, moments):
        if x.shape[1] == 50:
            raise torch.OutOfMemoryError
        return standardize(x, moments)

    monkeypatch.setattr(runtime, "standardize", standardize_or_raise)
    ((baseline_row, tfm_row),) = run_sweep("nano-tabpfn", networks.Size.from_rows(50, 2))
    assert baseline_row["seconds"] == "out of memory" and tfm_row["seconds"] > 0


def test_bench_finds_installed_libraries_and_reports_weight_source(monkeypatch):
    import tabicl._sklearn.classifier as tabicl_classifier

    assert sweep.find_installed_models() == ["tabicl", "sdm", "kumo", "tabpfn-v3_5"]
    monkeypatch.setattr(tabicl_classifier, "hf_hub_download", mock.Mock(side_effect=ConnectionError))
    monkeypatch.setattr(sweep, "WARM_UP", networks.Size.from_rows(10, 1))
    ((_, tfm_row),) = run_sweep("tabicl", networks.Size.from_rows(10, 1), released=True)
    assert "seeded weights" in tfm_row["weights"] and "could not be loaded" in tfm_row["weights"]


def test_sigint_stops_bench_mid_call_and_keeps_saved_rows(tmp_path):
    command = [sys.executable, "-m", "tfm", "bench", "--model=nano-tabpfn", "--rows=30,1000000", "--columns=1"]
    with subprocess.Popen(
        ["env", "--default-signal=INT", *command, "--json", tmp_path / "r.json"],  # a background job ignores SIGINT
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        assert any("24+6" in line for line in process.stdout)
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=120) == 130
    assert not [x for x in psutil.wait_procs(workers, timeout=30)[1] if x.status() != psutil.STATUS_ZOMBIE]
    assert len(json.loads((tmp_path / "r.json").read_text())["rows"]) == 2


def test_library_autocast_dtype_is_preserved():
    def call_library():
        with torch.autocast("cpu"):
            return torch.ones(2, 2) @ torch.ones(2, 2)

    assert networks.wrap_autocast(call_library, torch.device("cpu"), torch.float32)().dtype == torch.bfloat16


def test_version_and_missing_extra_message(monkeypatch):
    assert run_cli("--version").output == f"tfm {__version__}\n"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'pip install "tfm-kernels[sdm]"' in run_cli("bench", "--model=kumo").output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--rows=0"], "expected integers"),
        (["bench", "--rows=10,000"], "expected integers"),
        (["bench", "--rows=1000000000", "--columns=1000000"], "bytes of memory"),
        (["bench", "--json=/no/such/directory/r.json"], "does not exist"),
        (["bench", "--device=cuda:99"], "GPUs"),
        (["tune", "--device=cpu"], "needs a GPU"),
        (["pretrain", "--width=50"], "not a multiple"),
        (["pretrain", "--out=/no/such/directory/x"], "does not exist"),
        (["evaluate", "--checkpoint", __file__], "not a tfm checkpoint"),
    ],
)
def test_invalid_arguments_exit_without_traceback(arguments, message):
    result = run_cli(*arguments)
    assert isinstance(result.exception, SystemExit)
    assert message in result.output


@pytest.mark.parametrize(("options", "checks"), [(["--backend=triton"], 56), (["--device=cpu"], 42)])
def test_check_passes_in_a_fresh_process(options, checks):
    output = run_python("-m", "tfm", "check", *options).stdout
    assert ("interpreter" in output) == ("--backend=triton" in options and not torch.cuda.is_available())
    assert f"{checks} of {checks} checks passed" in output


def test_check_fails_on_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(cases, "QUICK", cases.QUICK[:1])
    monkeypatch.setattr(attention, "LOG2_E", 1.0)
    result = run_cli("check", "--dtype=float16")
    assert result.exit_code == 1
    assert "0 of 1 checks passed" in result.output


def test_pretrain_then_evaluate(tmp_path):
    out = tmp_path / "[model].safetensors"
    assert str(out) in run_cli("pretrain", "--preset=lines", "--steps=3", "--width=8", "--depth=1", "--out", out).output
    result = run_cli("evaluate", "--checkpoint", out, "--tables=3", "--plots", tmp_path / "plots")
    assert "random forest" in result.output
    assert sorted(file.name for file in (tmp_path / "plots").iterdir()) == [
        "decision-surfaces.png",
        "learning-curve.png",
    ]


@pytest.mark.compilation
def test_gpu_report_runs_and_resumes_at_toy_sizes(tmp_path):
    run_python("-m", "bench.gpu_report", "--toy", "--out", tmp_path)
    records = {part: json.loads((tmp_path / f"gpu-toy-{part}.json").read_text())["rows"] for part in PARTS}
    assert records["compile-shipped"][0]["failed_cases"] == 0
    assert {row["stage"] for row in records["networks"]} == {"column + row", "whole", "cached predict", "NanoTabICL"}
    assert {"sdm, cuDNN", "sdm, flash", "tabicl, cuDNN", "tabicl, flash"} <= {row["run"] for row in records["networks"]}
    assert sum(part.timeout for part in FIRST_PARTS.values()) <= 8 * 60

    (path,) = (tmp_path / "tuning").glob("interpreter-*.json")
    tuned = json.loads(path.read_text())["tiles"]
    shutil.rmtree(tmp_path / "tuning")  # as on a fresh machine
    run_python("-m", "bench.gpu_report", "tuning", "--toy", "--out", tmp_path)
    assert json.loads((tmp_path / "gpu-toy-tuning.json").read_text())["rows"] == records["tuning"]
    assert json.loads(path.read_text())["tiles"] == tuned != {}


def test_tfm_row_fails_after_fallback():
    def measure_rows(device, step):
        settings.count_step("numba.block")
        settings.count_step(step)
        return [{"run": "sdm"}, {"run": "tfm"}]

    assert not any("failure" in row for row in flag_fallbacks(measure_rows, torch.device("cpu"), "runtime"))
    assert ["failure" in row for row in flag_fallbacks(measure_rows, torch.device("cpu"), "fell back")] == [False, True]


def test_worker_restarts_after_fault():
    rows = [row for rows in run_isolated(faulty_jobs.create_jobs, torch.device("cpu"), {"done"}) for row in rows]
    assert [(row["job"], row.get("failure")) for row in rows] == [
        ("raises", "ZeroDivisionError: division by zero"),
        ("faults the device", None),
        ("dies", "worker process died"),
        ("last", None),
    ]
    assert rows[1]["process"] != rows[3]["process"]
    assert next(run_isolated(faulty_jobs.create_jobs, torch.device("cpu"), timeout=0))[0]["failure"] == "timed out"


def test_short_kernel_is_timed_by_graph_replay(monkeypatch):
    import triton.testing

    monkeypatch.setattr(triton.testing, "do_bench_cudagraph", lambda call, **options: 0.06)
    for wall_seconds, expected in ((0.00021, 0.00006), (0.1, 0.1)):
        monkeypatch.setattr(measure, "time_call", lambda *arguments, seconds=wall_seconds: (seconds, None))
        assert measure.measure_kernel_seconds(lambda: None, torch.device("cuda")) == pytest.approx(expected)


def test_tune_can_clear_the_cache(tmp_path):
    script = "import torch, tfm; q = torch.ones(9, 1, 16); tfm.ops.context_attention(q, q, q)"
    run_python("-c", script, TFM_TUNING_DIR=str(tmp_path))
    assert list(tmp_path.glob("*.json"))
    run_python("-m", "tfm", "tune", "--clear", "--device=cpu", TFM_TUNING_DIR=str(tmp_path))
    assert not list(tmp_path.glob("*.json"))
