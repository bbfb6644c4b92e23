import json
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode

import tfm
from tests.formulas import compute_references
from tests.helpers import DEVICE, assert_model_parity, assert_parity, create_small_tabicl, create_table, run_python
from tfm import engine
from tfm.benchmark import tuner
from tfm.benchmark.cases import AttentionCase, Problem
from tfm.benchmark.weights import build_seeded
from tfm.engine import kernel_backend, routes, settings
from tfm.engine.autotune_cache import AutotuneCache
from tfm.engine.self_test import SelfTestResult
from tfm.engine.triton_backend import TritonBackend
from tfm.tolerance import Parity
from tfm_kernels.gpu import attention, config_tables, launch


def test_every_fallback_has_a_reason():
    assert tfm.ops.route(torch.ones(1, 1, 8)) == ("numba", None, False)
    assert "not torch.float16" in tfm.ops.route(torch.ones(1, 1, 8).half()).reason
    with FakeTensorMode(), torch.enable_grad():
        q = torch.ones(4, 1, 8, device="cuda")
        assert tfm.ops.route(q) == ("triton", None, False)
        assert "float64" in tfm.ops.route(torch.ones(4, 1, 8, device="cuda", dtype=torch.float64)).reason
        assert "not 512" in tfm.ops.route(torch.ones(4, 1, 512, device="cuda")).reason
        assert "gradients" in tfm.ops.route(q, torch.ones(1, requires_grad=True)).reason


def test_an_old_gpu_falls_back(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert "8.0" in engine.choose_route(torch.device("cuda", 0), torch.float16).reason


def test_the_triton_backend_raises_instead_of_falling_back(monkeypatch):
    q = torch.ones(4, 1, 8)
    with tfm.backend("triton"):
        with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
            tfm.ops.context_attention(q, q, q)
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
            tfm.ops.context_attention(q, q, q)


def test_settings_nest_are_thread_local_and_reject_invalid_values(monkeypatch):
    observed = []
    monkeypatch.setenv("TFM_BACKEND", "reference")
    with tfm.backend("triton"), tfm.backend("torch"), tfm.memory_limit(5):
        thread = threading.Thread(
            target=lambda: observed.extend([tfm.ops.route(torch.ones(1)).backend, settings.current.memory_limit])
        )
        thread.start()
        thread.join()
        assert tfm.ops.route(torch.ones(1)).backend == "torch"
    assert observed == ["reference", None]
    monkeypatch.setenv("TFM_BACKEND", "cuda")
    for call in (lambda: tfm.ops.route(torch.ones(1)), lambda: tfm.backend("gpu"), lambda: tfm.memory_limit(0)):
        with pytest.raises(ValueError, match="must be"):
            call()


@pytest.fixture
def auto_selects_triton(monkeypatch):
    monkeypatch.setitem(routes.DEVICE_KERNELS, "cpu", "triton")
    monkeypatch.setattr(TritonBackend, "check_device_support", lambda *arguments, **keywords: None)
    monkeypatch.setattr(kernel_backend, "selectors", {})


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_compilation_failure_warns_once_and_falls_back(auto_selects_triton, monkeypatch, dtype):
    def raise_compiler_error(*arguments, **keywords):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(type(attention.attention_kernel), "run", raise_compiler_error)
    model, (x, y) = create_small_tabicl(width=128, heads=8).to(DEVICE, dtype), create_table()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_model_parity(model, x.to(DEVICE, dtype), y.to(DEVICE))
    assert ["C compiler" in str(warning.message) for warning in caught] == [True]
    assert "C compiler" in str(tfm.explain(model))
    with tfm.backend("triton"), pytest.raises(RuntimeError, match="C compiler"):
        model(x.to(DEVICE, dtype), y.to(DEVICE))


def test_model_runs_without_triton_and_numba():
    script = """
import sys
sys.modules["triton"] = sys.modules["numba"] = None
import tfm
assert "torch" not in sys.modules
import torch
with torch.inference_mode():
    print(tfm.models.NanoTabICL(icl_blocks=1)(torch.randn(9, 2), torch.zeros(5)).shape, tfm.ops.route(torch.ones(1)))
"""
    assert (
        run_python("-c", script).stdout.strip()
        == "torch.Size([4, 10]) torch (Numba is not installed; the `cpu` extra brings it)"
    )


KEY = config_tables.get_attention_key(20, 40, 16, torch.float16)
TUNED_CONFIG = config_tables.get_candidates(KEY, 90)[-1]


def get_cache():
    return TritonBackend.get_selector(DEVICE).cache


@pytest.fixture
def tuning_file(empty_autotune_cache):
    """A tuning file, as if saved by an earlier process."""
    get_cache().save_configs({str(KEY): TUNED_CONFIG})
    path = get_cache().path
    kernel_backend.selectors.clear()
    return path


def get_launched_block_m():
    q = torch.ones(20, 1, 16, dtype=torch.float16, device=DEVICE)
    with tfm.backend("triton"), launch.record_launches(launch.Target(90, 132)) as launches:
        tfm.ops.context_attention(q, q, q)
    return launches[0].arguments["BLOCK_M"]


def test_saved_config_is_used(tuning_file):
    assert get_launched_block_m() == TUNED_CONFIG.block_m != config_tables.get_config(KEY, 90, {}).block_m


CORRUPTIONS = {
    "truncated": lambda text: text[:50],
    "not an object": lambda text: "[1]",
    "deeply nested": lambda text: "[" * 100_000,
    "newer": lambda text: json.dumps(json.loads(text) | {"version": 3}),
    "other Triton": lambda text: text.replace('"triton": "', '"triton": "0'),
    "unsafe config": lambda text: text.replace('"exact"', '"fixed"'),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_stale_or_corrupt_file_falls_back_to_default_config(tuning_file, corruption):
    tuning_file.write_text(CORRUPTIONS[corruption](tuning_file.read_text()))
    assert get_launched_block_m() == config_tables.get_config(KEY, 90, {}).block_m


def test_auto_uses_pytorch_attention_when_it_is_the_saved_config(tuning_file, auto_selects_triton):
    q = torch.randn(2048, 1, 64, dtype=torch.float16, device=DEVICE)
    qassmax = build_seeded(lambda: tfm.nn.QASSMax(64, 1)).to(DEVICE, q.dtype)
    get_cache().save_configs({str(config_tables.get_attention_key(2048, 2048, 64, q.dtype)): "flash"})
    with tfm.ops.trace() as steps:
        ours = tfm.ops.context_attention(q, q, q, scaling=qassmax.describe())
    assert steps == {"torch.attention": 1}
    assert_parity(ours, *compute_references(q, q, q, qassmax=qassmax))


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_float32_attention_always_uses_tf32x3(monkeypatch, precision):
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace(fp32_precision=precision))
    q = torch.ones(20, 1, 16, device=DEVICE)
    with tfm.backend("triton"), launch.record_launches(launch.Target(90, 132)) as launches:
        tfm.ops.context_attention(q, q, q)
        tfm.ops.rope_attention(q, q, q, q[0, 0, :8])
    assert [x.arguments["PRECISION"] for x in launches] == ["tf32x3"] * 2


WORK = [(AttentionCase("context", 1, 20, 40, heads=1), torch.float16)]
CANDIDATES = config_tables.get_candidates(KEY, launch.get_target(DEVICE).architecture)


def run_trials():
    return [row for _, job in tuner.create_jobs(WORK, DEVICE) for row in job()]


@pytest.mark.parametrize(("seconds", "best_index"), [(1.0, 1), (1.99, 0)])
def test_tuning_keeps_the_fastest_candidate_unless_it_is_a_tie(tuning_file, monkeypatch, seconds, best_index):
    times = iter([2.0, seconds, *[3.0] * len(CANDIDATES)])
    monkeypatch.setattr(tuner, "measure_kernel_seconds", lambda call, device: next(times))
    tuner.save_best_configs(run_trials(), DEVICE)
    assert get_cache().configs == {str(KEY): CANDIDATES[best_index]}


def test_tuning_rejects_a_candidate_that_fails_parity(tuning_file, monkeypatch):
    def pass_only_last_candidate(problem, last):
        return Parity(float(settings.current.config_table[str(KEY)] != CANDIDATES[-1]), 0.0, 0.5)

    monkeypatch.setattr(Problem, "parity", pass_only_last_candidate)
    tuning_file.unlink()
    tuner.save_best_configs(rows := run_trials(), DEVICE)
    assert rows[0]["rejected"] == "failed parity"
    assert get_cache().configs == {str(KEY): CANDIDATES[-1]}


def test_version_1_tuning_file_drops_only_removed_candidates(empty_autotune_cache):
    cache, packed_key = get_cache(), config_tables.get_block_key(9, 9, False, 16, torch.float16)
    long_key = str(config_tables.get_attention_key(4096, 4096, 64, torch.float16))
    file_keys = ["queries", "keys", "warps", "stages", "softmax", "sum_by_dot", "copy_engine", "registers"]
    configs = {KEY: TUNED_CONFIG, packed_key: config_tables.get_config(packed_key, 90, {})._replace(num_stages=1)}
    stored = {str(key): dict(zip(file_keys, config, strict=False)) for key, config in configs.items()}
    content = {"version": 1, "identity": cache.identity, "architecture": 90, "tiles": stored | {long_key: "cudnn"}}
    path = cache.path.with_name(cache.path.name.rpartition("-")[0] + ".json")
    path.write_text(json.dumps(content))
    kernel_backend.selectors.clear()
    assert get_cache().configs == {str(KEY): TUNED_CONFIG, long_key: "cudnn"}


def test_cache_is_in_the_platforms_directory_and_reads_version_1_from_the_old_one(monkeypatch, tmp_path):
    monkeypatch.delenv("TFM_TUNING_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "elsewhere"))
    cache = AutotuneCache({"device": "NVIDIA H100 80GB HBM3"}, 90)
    assert cache.path.parent == tmp_path / "elsewhere/tfm"
    assert cache.version_1_path == tmp_path / ".cache/tfm/nvidia-h100-80gb-hbm3.json"


def test_parallel_writers_lose_no_entry(empty_autotune_cache):
    def write_entries(worker):
        cache = AutotuneCache({"device": "test"}, 0)
        for index in range(10):
            cache.save_self_test(f"{worker}/{index}", SelfTestResult(True, ""))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_entries, range(4)))
    assert len(AutotuneCache({"device": "test"}, 0).self_tests) == 40


def test_parity_result_is_true_only_if_it_passed():
    exact = torch.randn(10, dtype=torch.float64)
    assert tfm.parity(exact.float(), exact.float(), exact)
    for error in (1, torch.nan):
        assert not tfm.parity(exact.float() + error, exact.float(), exact)


def test_pytorch_attention_changes_no_global_flag(tuning_file, auto_selects_triton, monkeypatch):
    q, setter_calls = torch.randn(2048, 1, 64, dtype=torch.float16, device=DEVICE), []
    get_cache().save_configs({str(config_tables.get_attention_key(2048, 2048, 64, q.dtype)): "cudnn"})
    monkeypatch.setattr(torch._C, "_set_sdp_use_flash", setter_calls.append)
    with tfm.ops.trace() as steps:
        tfm.ops.context_attention(q, q, q)
    assert steps == {"torch.attention": 1} and not setter_calls
