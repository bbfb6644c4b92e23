import functools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tfm
from tests.helpers import create_small_tabicl, create_small_tabpfn, create_table, run_python
from tfm.benchmark.measure import measure_peak_memory
from tfm.engine import memory, process_memory

CPU, MIB = torch.device("cpu"), 2**20
get_cached_model = functools.cache(lambda build: build())


def create_wide_tabicl():
    return create_small_tabicl(width=128, heads=8, inducing_points=128, cls_tokens=4, icl_heads=8)


@pytest.mark.parametrize(
    ("build", "context_rows", "query_rows", "columns", "limit"),
    [
        (create_wide_tabicl, 400, 100, 30, 2048),
        (create_wide_tabicl, 400, 100, 60, 8),
        (create_wide_tabicl, 3000, 500, 2, 2048),
        (create_wide_tabicl, 100, 30, 4, 2048),
        (create_wide_tabicl, 300, 0, 40, 2048),
        (create_wide_tabicl, 0, 1500, 20, 16),
        (create_wide_tabicl, 0, 1, 20, 2048),
        (create_wide_tabicl, 20, 5, 100, 2048),
        (create_small_tabpfn, 600, 200, 30, 2048),
        (create_small_tabpfn, 200, 2000, 30, 8),
    ],
)
def test_estimate_is_within_20_percent_of_peak(cpu_backend, build, context_rows, query_rows, columns, limit):
    model, (x, y) = build(), create_table(rows=context_rows + query_rows, context_rows=context_rows, columns=columns)
    context = model.encode_context(*create_table(rows=50, context_rows=50, columns=columns))
    with tfm.memory_limit(limit * MIB):
        call = model if query_rows else model.encode_context
        peak = measure_peak_memory(lambda: call(x, y) if context_rows else model.predict(context, x), CPU)
        assert model.estimate_memory(context_rows, query_rows, columns) == pytest.approx(peak, rel=0.2)


def test_extra_columns_add_only_summary_memory():
    model, limit, rows, peaks = create_small_tabicl(), MIB, 600, []
    with tfm.memory_limit(limit):
        for columns in (20, 200):
            x, y = create_table(rows=rows, context_rows=500, columns=columns)
            peaks.append(measure_peak_memory(lambda: model(x, y), CPU))  # noqa: B023
    summary_bytes = 180 * 2 * 2 * 8 * 32 * 4  # columns, layers, keys and values, points, width, bytes
    assert peaks[1] - peaks[0] <= summary_bytes + limit / 5
    assert peaks[1] < rows * 200 * 32 * 4 / 5


@settings(max_examples=150)
@given(
    build=st.sampled_from([create_wide_tabicl, create_small_tabpfn]),
    context_rows=st.sampled_from([0, 1, 24, 139, 700, 5000]),
    query_rows=st.sampled_from([0, 6, 300, 20_000]),
    columns=st.sampled_from([1, 30, 600, 20_000]),
    tables=st.sampled_from([1, 3]),
)
def test_estimated_peak_is_monotonic_in_limit(cpu_backend, build, context_rows, query_rows, columns, tables):
    assume(context_rows + query_rows)
    model, peaks = get_cached_model(build), []
    for exponent in range(20, 35):
        with tfm.memory_limit(2**exponent):
            peaks.append(model.estimate_memory(context_rows, query_rows, columns, tables))
    assert peaks == sorted(peaks)


@pytest.mark.parametrize(("build", "rows", "columns"), [(create_wide_tabicl, 30, 200), (create_small_tabpfn, 300, 30)])
def test_measured_peak_is_monotonic_in_limit(cpu_backend, build, rows, columns):
    model, (x, y), peaks = build(), create_table(rows=rows, context_rows=rows * 4 // 5, columns=columns), []
    for limit in (2, 4, 16):
        with tfm.memory_limit(limit * MIB):
            peaks.append(measure_peak_memory(lambda: model(x, y), CPU))
    assert peaks == sorted(peaks)


def test_default_limit_depends_on_free_memory(monkeypatch):
    model, (x, y) = create_wide_tabicl(), create_table(rows=2500, context_rows=2000, columns=100)
    assert model.estimate_memory(2000, 500, 100) > 120 * MIB
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 120 * MIB)
    assert measure_peak_memory(lambda: model(x, y), CPU) < 120 * MIB


def test_streaming_respects_address_space_limit():
    script = """
import psutil, resource, torch, tfm
model = tfm.models.NanoTabICL(column_blocks=1, row_blocks=1, icl_blocks=1).eval()
x, y = torch.randn(10_000, 100), torch.zeros(8000)  # its cells take 490 MiB
limit = psutil.Process().memory_info().vms + 450 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
with torch.inference_mode():
    print(model(x, y).shape)
"""
    assert run_python("-c", script).stdout.strip() == "torch.Size([2000, 10])"


CGROUPS = {
    "0::/pod/job": {
        "pod/job/memory.max": "max",
        "pod/job/memory.current": "1",
        "pod/job/memory.stat": "inactive_file 0",
        "pod/memory.max": "9000",
        "pod/memory.current": "5000",
        "pod/memory.stat": "anon 4000\ninactive_file 400\nactive_file 600",
    },
    "0::/throttled": {
        "throttled/memory.max": "max",
        "throttled/memory.high": "9000",
        "throttled/memory.current": "4000",
        "throttled/memory.stat": "anon 4000",
    },
    "2:cpu,memory:/job": {
        "cpu,memory/job/memory.limit_in_bytes": "9000",
        "cpu,memory/job/memory.usage_in_bytes": "5000",
        "cpu,memory/job/memory.stat": "total_active_file 1000",
    },
    "4:memory:/hidden/by/the/container\n3:cpu:/": {
        "memory/memory.limit_in_bytes": "9000",
        "memory/memory.usage_in_bytes": "5000",
        "memory/memory.stat": "total_inactive_file 1000",
    },
}


@pytest.mark.parametrize("membership", CGROUPS)
def test_cgroup_limit_is_detected(membership, tmp_path, monkeypatch):
    for name, text in (CGROUPS[membership] | {"cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(process_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(process_memory, "MEMBERSHIPS", tmp_path / "cgroup")
    assert memory.get_free_bytes(CPU) == 5000


def test_free_gpu_memory_respects_the_process_fraction(monkeypatch):
    return_values = dict(mem_get_info=(7000, 10_000), memory_reserved=2000, memory_allocated=1500)
    for name, value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda device, value=value: value)
    for fraction, expected in ((1.0, 7500), (0.25, 1000), (0.1, 0)):
        monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device, value=fraction: value)
        assert memory.get_free_bytes(torch.device("cuda", 0)) == expected


def test_oversized_call_raises_before_any_step(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 100 * MIB)
    model, x, y = create_wide_tabicl(), torch.zeros(1, 1).expand(500_000, 2), torch.zeros(400_000)
    expected_message = f"{model.estimate_memory(400_000, 100_000, 2):,} bytes"
    with tfm.ops.trace() as steps, pytest.raises(torch.OutOfMemoryError, match=expected_message):
        model(x, y)
    assert list(steps) == ["runtime"]


@pytest.mark.parametrize("limit", [2**30, 2**20])
def test_progress_is_monotonic_and_advances_within_a_layer(cpu_backend, limit, capsys):
    model, reports = create_small_tabicl(icl_blocks=1, column_blocks=3), []
    with tfm.progress(lambda *report: reports.append(report)), tfm.memory_limit(limit):
        model(*create_table(rows=4000, context_rows=1000, columns=2))
    stages, done, totals = zip(*reports, strict=True)
    assert {"column stage", "row stage", "ICL stage"} <= set(stages)
    assert list(done) == sorted(set(done)) and (done[0], done[-1]) == (0, totals[0])
    assert done[-2] > 0.97 * totals[0] > done[len(done) // 3]  # the FLOP total is neither over- nor underestimated
    assert stages.count("ICL stage") > 3
    with tfm.progress():
        model(*create_table())
    assert "100%" in capsys.readouterr().err
