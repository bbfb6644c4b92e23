"""`auto` uses a kernel only after its self-test. These tests inject faults into the kernels."""

import copy
import errno
import importlib
import warnings
from unittest import mock

import pytest
import sdm.nn
import torch

import tfm
from tests.adapters.test_user_changes import GLOBAL_CHANGES
from tests.formulas import compute_references
from tests.helpers import KERNELS, assert_model_parity, assert_parity, create_small_tabicl, create_table, triton_only
from tfm.benchmark.weights import build_seeded
from tfm.engine import autotuner, kernel_backend, modes, routes, sample_inputs, selector, self_test
from tfm.engine.plans import LaunchPlan, StepCall
from tfm.engine.triton_backend import TritonBackend
from tfm_kernels import UnsupportedInputError, recorder
from tfm_kernels.cpu import sizes
from tfm_kernels.fallback import Cause
from tfm_kernels.gpu import config_tables
from tfm_kernels.layers import DenseKV, Linear

numba_only = pytest.mark.parametrize("kernels", ["numba"], indirect=True)


@pytest.fixture(autouse=True)
def auto_selects_kernels(kernels, monkeypatch, empty_autotune_cache):
    """Make `auto` select the backend under test, with an empty autotune cache."""
    monkeypatch.setitem(routes.DEVICE_KERNELS, KERNELS.device.type, kernels)
    monkeypatch.setattr(TritonBackend, "check_device_support", lambda *arguments: None)


def patch_launcher(monkeypatch, module, name, wrapper):
    """Replace a launcher with `wrapper(original, *arguments, **keywords)`."""
    module = importlib.import_module(f"tfm_kernels.{'gpu' if KERNELS.name == 'triton' else 'cpu'}.{module}")
    original = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))


def trace_attention(queries=20, keys=30):
    q, k, v = (KERNELS.to_device(torch.randn(count, 1, 64), torch.bfloat16) for count in (queries, keys, keys))
    with tfm.ops.trace() as steps:
        actual = tfm.ops.context_attention(q, k, v)
    assert_parity(actual, *compute_references(q, k, v))
    return dict(steps)


def simulate_new_process():
    kernel_backend.selectors.clear()


def is_planning():
    return recorder.state.recording is not None


def corrupt_late_token(original, block, x, out, *rest, **keywords):
    original(block, x, out, *rest, **keywords)
    out[..., 200:201, :] += 0.5  # past the real call's tokens, like a fault in another warp


FAULTS = {"wrong": corrupt_late_token, "no-op": lambda *arguments, **keywords: None}


@pytest.mark.parametrize(
    ("kernels", "fault"), [("triton", "wrong"), ("numba", "wrong"), ("numba", "no-op")], indirect=["kernels"]
)
def test_faulty_in_place_kernel_warns_once_and_falls_back(fault, monkeypatch):
    patch_launcher(monkeypatch, "block", "launch_block", FAULTS[fault])
    model_sizes = dict(width=128, heads=8, column_blocks=1, row_blocks=1, cls_tokens=1, icl_blocks=1, icl_heads=8)
    model, (x, y) = KERNELS.to_device(create_small_tabicl(**model_sizes), torch.bfloat16), create_table(columns=1)
    x, y = KERNELS.to_device(x, torch.bfloat16), y.to(KERNELS.device)
    with warnings.catch_warnings(record=True) as caught, tfm.ops.trace() as steps:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_model_parity(model, x, y)
    assert [f"{KERNELS.name}.block" in str(warning.message) for warning in caught] == [True]
    assert steps["fell back"] > 0 < steps[f"{KERNELS.name}.summary"]
    assert "is not used: its self-test error" in str(tfm.explain(model))
    assert f"{KERNELS.name}.summary in torch.bfloat16 on {KERNELS.device}: it passed" in str(
        tfm.explain(model).verdicts
    )


def test_self_test_result_is_cached_across_processes_per_kernel_version(monkeypatch):
    self_test_calls, validate_kernel = [], self_test.validate_kernel
    monkeypatch.setattr(
        self_test, "validate_kernel", lambda *arguments: self_test_calls.append(1) or validate_kernel(*arguments)
    )
    for queries in (20, 50):  # the same specialization
        assert trace_attention(queries) == {f"{KERNELS.name}.attention": 1}
        simulate_new_process()
    assert len(self_test_calls) == 1
    monkeypatch.setattr(routes.KERNEL_BACKENDS[KERNELS.name], "get_kernel_version", lambda backend: "other source")
    trace_attention()
    assert len(self_test_calls) == 2


@pytest.mark.parametrize("file_state", ["unwritable", "damaged"])
def test_damaged_or_unwritable_cache_file_is_tolerated(file_state, monkeypatch, tmp_path):
    trace_attention()
    (path,) = tmp_path.glob("*.json")
    path.write_text(path.read_text().replace("[\n   true", "["))
    if file_state == "unwritable":
        monkeypatch.setenv("TFM_TUNING_DIR", str(path / "below a file"))
    simulate_new_process()
    assert trace_attention() == {f"{KERNELS.name}.attention": 1}


def test_no_self_test_runs_during_graph_capture(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(modes, "is_capturing", lambda device: True)
        assert trace_attention() == {"fell back": 1, "torch.attention": 1}
    assert not list(tmp_path.glob("*.json"))
    trace_attention()
    monkeypatch.setattr(modes, "is_capturing", lambda device: True)
    assert trace_attention() == {f"{KERNELS.name}.attention": 1}


@triton_only
def test_self_test_covers_unsplit_launch(monkeypatch):
    def launch_only_if_split(original, *arguments, **keywords):
        if keywords.get("partials") is not None:
            original(*arguments, **keywords)

    patch_launcher(monkeypatch, "attention", "launch", launch_only_if_split)
    with pytest.warns(UserWarning, match="its self-test error"):
        assert trace_attention(keys=2100) == {"fell back": 1, "torch.attention": 1}


def mock_timer(monkeypatch, get_seconds):
    """Mock the autotuner's timer: a call takes `get_seconds(steps)`, where `steps` is its trace."""

    def time_call(call, device, call_count):
        with tfm.ops.trace() as steps:
            call()
        return get_seconds(steps), None

    monkeypatch.setattr(autotuner, "time_call", time_call)
    monkeypatch.setitem(sample_inputs.TIMED_TOKENS, KERNELS.device.type, 40)


@triton_only
def test_miscompiled_machine_code_never_runs(monkeypatch):
    from tfm_kernels.gpu import attention, register_check

    monkeypatch.setattr(type(attention.attention_kernel), "warmup", lambda *_, **__: mock.Mock(asm={"ptx": "wgmma"}))
    monkeypatch.setattr(register_check, "disassemble", lambda compiled: "  /*0000*/ UMOV UR4, UR5 ;")
    with pytest.warns(UserWarning, match="miscompiles it"):
        assert trace_attention() == {"fell back": 1, "torch.attention": 1}


@numba_only
@pytest.mark.parametrize(("kernel_seconds", "uses_kernel"), [(1.05, True), (1.5, False)])
def test_kernel_is_selected_on_matrix_units_unless_slower_than_margin(monkeypatch, kernel_seconds, uses_kernel):
    monkeypatch.setattr(sizes, "has_amx", lambda: True)
    mock_timer(monkeypatch, lambda steps: kernel_seconds if steps["numba.attention"] else 1.0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert trace_attention(queries=2100) == {"numba.attention" if uses_kernel else "torch.attention": 1}
    assert trace_attention(queries=20) == {"numba.attention": 1}


@triton_only
@pytest.mark.parametrize("fastest", ["default", "warp-specialized", "PyTorch"])
def test_long_attention_selects_fastest_implementation(monkeypatch, fastest):
    monkeypatch.setattr(config_tables, "LONG_KEYS", 128)
    monkeypatch.setattr(sample_inputs, "MULTI_TILE_TOKENS", 140)
    used_configs, get_config = [], config_tables.get_config
    monkeypatch.setattr(
        config_tables, "get_config", lambda *arguments: used_configs.append(get_config(*arguments)) or used_configs[-1]
    )

    def get_implementation_name(steps):
        if steps.get("torch.attention"):
            return "PyTorch"
        return "warp-specialized" if used_configs[-1].warp_specialized else "default"

    mock_timer(monkeypatch, lambda steps: 1.0 if get_implementation_name(steps) == fastest else 2.0)
    assert get_implementation_name(trace_attention(queries=130, keys=300)) == fastest
    simulate_new_process()
    monkeypatch.setattr(self_test, "validate_kernel", None)
    assert get_implementation_name(trace_attention(queries=130, keys=300)) == fastest


@triton_only
def test_candidate_self_test_covers_unsplit_launch(monkeypatch):
    def skip_candidates_unsplit_launch(original, *arguments, **keywords):
        if not timed_configs[-1].warp_specialized or keywords["partials"] is not None:
            original(*arguments, **keywords)

    monkeypatch.setattr(config_tables, "LONG_KEYS", 128)
    monkeypatch.setattr(sample_inputs, "MULTI_TILE_TOKENS", 20)
    monkeypatch.setattr(sample_inputs, "_bucket_key_count", lambda keys: 1100)  # enough to be split
    patch_launcher(monkeypatch, "attention", "launch", skip_candidates_unsplit_launch)
    timed_configs, get_config = [], config_tables.get_config
    monkeypatch.setattr(
        config_tables,
        "get_config",
        lambda *arguments: timed_configs.append(get_config(*arguments)) or timed_configs[-1],
    )
    mock_timer(monkeypatch, lambda steps: 1.0 if timed_configs[-1].warp_specialized else 2.0)
    trace_attention(queries=130, keys=130)
    assert any(config.warp_specialized for config in timed_configs) and not timed_configs[-1].warp_specialized


class SoftTimeLimitError(Exception):
    """Mimics the exception of a task queue's signal handler."""


def raise_from_cause(cause):
    raise RuntimeError("at line 3 of the kernel") from cause


EXTERNAL_ERRORS = {
    "timeout": TimeoutError(),
    "custom timeout": SoftTimeLimitError(),
    "RuntimeError": RuntimeError("from a signal handler"),
    "MemoryError": MemoryError(),
    "ENOMEM": OSError(errno.ENOMEM, "Cannot allocate memory"),
    "CPU allocator": RuntimeError("DefaultCPUAllocator: can't allocate memory"),
}


@numba_only
@pytest.mark.parametrize("name", EXTERNAL_ERRORS)
@pytest.mark.parametrize("phase", ["self-test", "compilation", "planning"])
def test_external_exception_propagates_without_disabling_kernel(name, phase, monkeypatch):
    error, is_persistent = EXTERNAL_ERRORS[name], name in ("MemoryError", "ENOMEM", "CPU allocator")
    pending = [error] * (5 if is_persistent else 1)

    def raise_in_phase(original, *arguments, **keywords):
        original(*arguments, **keywords)
        if pending and is_planning() == (phase == "planning"):
            if phase == "compilation":
                raise_from_cause(pending.pop())
            raise pending.pop()

    patch_launcher(monkeypatch, "attention", "launch_attention", raise_in_phase)
    with pytest.raises(type(error)) as caught:
        trace_attention()
    assert caught.value is error
    pending.clear()
    assert trace_attention() == {"numba.attention": 1}


@numba_only
@pytest.mark.parametrize("error", [RuntimeError, TimeoutError, UnsupportedInputError])
def test_step_is_not_retried_after_in_place_write(error, monkeypatch):
    def raise_after_writing(plan, backend, call):
        result = run(plan, backend, call)
        if "out" in call.arguments and call.arguments["out"] is call.arguments["x"]:
            raise error("after the launch")
        return result

    run = LaunchPlan.run
    monkeypatch.setattr(LaunchPlan, "run", raise_after_writing)
    with tfm.ops.trace() as steps, pytest.raises(error, match="after the launch"):
        create_small_tabicl()(*create_table())
    assert steps["fell back"] == 0


def test_build_failure_falls_back_despite_cached_self_test(monkeypatch):
    def fail_to_build(*arguments, **keywords):
        raise RuntimeError("Failed to find C compiler")

    trace_attention()
    simulate_new_process()
    patch_launcher(monkeypatch, "attention", "launch", fail_to_build)
    with pytest.warns(UserWarning, match="C compiler"):
        assert trace_attention(queries=21) == {"fell back": 1, "torch.attention": 1}


@numba_only
def test_kernel_that_failed_its_self_test_is_not_replayed(monkeypatch):
    def project_without_bias(original, block, *arguments):
        original(block._replace(query=Linear(block.query.weight)), *arguments)

    patch_launcher(monkeypatch, "projection", "launch_projection", project_without_bias)
    samples, create_arguments = [], sample_inputs.InputGenerator.create_arguments
    monkeypatch.setattr(
        sample_inputs.InputGenerator, "create_arguments", lambda *x: samples.append(create_arguments(*x)) or samples[-1]
    )
    backend = routes.create_backend(routes.Route("numba"), KERNELS.device, torch.float32)
    with pytest.warns(UserWarning, match="its self-test error"):
        backend.linear(torch.randn(20, 24), Linear(torch.randn(8, 24), torch.randn(8)))
    x, layer = samples[0]["x"], samples[0]["layer"]  # the same layouts as in the self-test
    torch.testing.assert_close(backend.linear(x, layer), x @ layer.weight.T + layer.bias)


@numba_only
@pytest.mark.parametrize("change", ["function mode", "F.linear"])
def test_patched_pytorch_does_not_fail_self_test(change):
    model, (x, y) = create_small_tabicl(), create_table()
    with GLOBAL_CHANGES[change]():
        model.predict(model.encode_context(x[:20], y), x[20:])
    simulate_new_process()
    with tfm.ops.trace() as steps:
        model.predict(model.encode_context(x[:20], y), x[20:])
    assert steps["numba.block"] > 0 == steps["fell back"]


@numba_only
def test_earlier_device_error_is_not_saved_as_self_test_result(monkeypatch, tmp_path):
    def raise_device_error(*arguments, **keywords):
        raise torch.AcceleratorError("device-side assert triggered")

    monkeypatch.setattr(selector, "synchronize", raise_device_error)
    patch_launcher(monkeypatch, "attention", "launch_attention", raise_device_error)
    with pytest.raises(torch.AcceleratorError):
        trace_attention(queries=22)
    assert not list(tmp_path.glob("*.json"))


@numba_only
def test_config_is_confirmed_only_after_two_processes_agree(monkeypatch):
    monkeypatch.setattr(sizes, "has_amx", lambda: True)
    kernel_seconds, selected_steps = [], []
    mock_timer(monkeypatch, lambda steps: kernel_seconds[-1] if steps["numba.attention"] else 1.0)
    for seconds in (5.0, 0.5, 0.5, 5.0):  # the first is noise, and the last is never measured
        kernel_seconds.append(seconds)
        selected_steps += trace_attention(queries=2100)
        simulate_new_process()
    assert selected_steps == ["torch.attention", *["numba.attention"] * 3]


@triton_only
def test_autotuning_includes_per_shape_planning_time(monkeypatch):
    monkeypatch.setattr(config_tables, "LONG_KEYS", 128)
    monkeypatch.setattr(sample_inputs, "MULTI_TILE_TOKENS", 140)
    monkeypatch.setitem(sample_inputs.TIMED_TOKENS, KERNELS.device.type, 40)
    seen = set()

    def time_call(call, device, call_count):
        with tfm.ops.trace() as steps:
            shape = call().shape
        is_new = (call.func, shape) not in seen
        seen.add((call.func, shape))
        return (0.5 + 10 * is_new if steps["torch.attention"] else 1.0), None

    monkeypatch.setattr(autotuner, "time_call", time_call)
    assert trace_attention(queries=130, keys=300) == {"triton.attention": 1}


@numba_only
def test_new_softmax_scale_needs_no_new_self_test(monkeypatch):
    def check_block_and_attention(scale):
        module = build_seeded(lambda: sdm.nn.TransformerBlock(32, 4, None, scale=scale))
        torch.testing.assert_close(tfm.accelerate(copy.deepcopy(module))(x), module(x))
        assert_parity(tfm.ops.context_attention(x, x, x, scale=scale), *compute_references(x, x, x, scale=scale))

    x = torch.randn(3, 9, 32)
    check_block_and_attention(0.3)
    monkeypatch.setattr(self_test, "validate_kernel", None)
    with tfm.ops.trace() as steps:
        check_block_and_attention(0.11)
    assert steps["numba.block"] == steps["numba.attention"] == 1


@numba_only
def test_plan_reports_fallback_reason():
    backend, q = routes.create_backend(routes.Route("numba"), KERNELS.device, torch.float32), torch.ones(4, 1, 512)
    call = StepCall(None, dict(q=q, kv=DenseKV(q, q), scale=1.0, key_counts=None))
    assert backend.selector.create_plan(backend, "attend_partial", call).fallback == (Cause.HEAD_DIM, (256, 512))
