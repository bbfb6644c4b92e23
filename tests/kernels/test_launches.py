"""Launch grids for sizes too large to interpret, and offline compilation for real GPUs."""

import random

import pytest
import torch
import triton
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import _pytree as pytree

from bench import report_parts
from bench.launches import ModelCase, record_case
from tests.helpers import run_python
from tfm.benchmark import cases
from tfm.benchmark.networks import Size
from tfm.engine import memory, modes
from tfm_kernels.gpu import config_tables
from tfm_kernels.gpu.offline import TARGETS
from tfm_kernels.gpu.register_check import find_uninitialized_reads

H100 = TARGETS["sm_90"]


@pytest.mark.parametrize("case", cases.LARGE, ids=str)
def test_large_tables_take_one_launch_on_one_grid_axis(case):
    launches = [
        x
        for x in record_case(case, torch.float16, H100)
        if x.kernel.__name__ == case.get_kernel_name("triton") + "_kernel"
    ]
    assert len(launches) == 1
    assert 120 <= launches[0].programs < 2**31


def test_the_grid_covers_more_than_65535_rows():
    (launch,) = record_case(cases.BlockCase("row", 70_000, 104, 104), torch.float16, H100)
    assert launch.programs == 70_000


@pytest.mark.parametrize("queries", [1, 16, 17, 200, 1000])
def test_few_queries_on_a_million_keys_fill_the_gpu(queries):
    launch = record_case(cases.AttentionCase("context", 1, queries, 10**6, head_dim=64), torch.float16, H100)[0]
    waves = -(-launch.programs // H100.multiprocessors)
    assert launch.programs >= 0.9 * waves * H100.multiprocessors


@given(programs=st.integers(1, 5000), keys=st.integers(1, 10**7), block_n=st.sampled_from([16, 128]))
def test_splits_cover_the_keys_and_none_is_empty(programs, keys, block_n):
    num_splits, split_size = config_tables.choose_key_splits(programs, keys, block_n, 132)
    assert (num_splits - 1) * split_size < keys <= num_splits * split_size
    assert split_size % block_n == 0


def get_specialization_key(launch):
    """Return what Triton specializes on: constants, dtypes, and which integers are 1 or multiples of 16."""
    unspecialized = (
        launch.kernel.kwargs["do_not_specialize"]
        if hasattr(launch.kernel, "kwargs")
        else launch.kernel.do_not_specialize
    )

    def describe_leaf(name, leaf):
        if isinstance(leaf, torch.Tensor):
            return leaf.dtype, leaf.storage_offset() * leaf.element_size() % 16 == 0
        if type(leaf) is int and not name.isupper():
            return leaf >= 2**31, name not in unspecialized and (leaf == 1, leaf % 16 == 0)
        return type(leaf).__name__ if isinstance(leaf, float) or hasattr(leaf, "block_shape") else repr(leaf)

    named = launch.arguments.items()
    return launch.kernel.__name__, *(
        describe_leaf(name, leaf) for name, value in named for leaf in pytree.tree_leaves(value)
    )


def test_fifty_table_shapes_compile_few_kernels():
    rng = random.Random(0)
    sizes = [Size(*(int(10 ** rng.uniform(0, max_exponent)) for max_exponent in (5, 4, 2.8))) for _ in range(50)]
    launches = [launch for size in sizes for launch in record_case(ModelCase(size, 2**31), torch.float16, H100)]
    assert len({get_specialization_key(launch) for launch in launches}) <= 32


# CI runs two Triton versions. The oldest, whose ptxas has known bugs, also compiles the libraries' launches.
IS_OLDEST_TRITON = triton.__version__.startswith("3.6")


# One target for each kind of matrix instruction; sm_89 also has the least shared memory.
@pytest.mark.compilation
@pytest.mark.parametrize("target", ["sm_90"] if IS_OLDEST_TRITON else ["sm_89", "sm_90", "sm_100"])
def test_kernels_compile_within_each_targets_limits(target):
    output = run_python("-m", "bench.kernel_stats", "--target", target, "--quick").stdout
    kernels = (
        "attention",
        "block",
        "projection",
        "post_attention",
        "linear",
        "split_linear",
        "quantize",
        "rope",
        "summary",
    )
    assert all(f"\n{kernel} " in output for kernel in kernels)


@pytest.mark.skipif(not IS_OLDEST_TRITON, reason="later ptxas versions do not have the bug")
def test_config_that_triton_3_6_miscompiles_is_detected():
    script = """
import torch
import triton
from bench import kernel_stats
from tfm.benchmark.cases import BlockCase
from tfm_kernels.gpu import config_tables
key = config_tables.get_block_key(104, 104, False, 16, torch.float16)
table = {str(key): config_tables.get_config(key, 90, {})._replace(num_stages=1)}
print(kernel_stats.analyze_case(BlockCase("row", 200, 104, 104), torch.float16, table, "sm_90"))
"""
    assert "uninitialized register" in run_python("-c", script).stdout


LISTINGS = {
    "written": ([], ["UMOV UR4, URZ", "UIADD3 UR5, UP0, UR4, 0x1, URZ", "STS [R1+UR5], R2"]),
    "reads its destination": ([0], ["UIADD3 UR4, UP0, UR4, 0x1, URZ"]),
    "past a 64-bit write": ([2], ["ULDC.64 UR4, c[0x0][0x0]", "MOV R1, UR5", "MOV R1, UR6"]),
    "left descriptor": ([2], ["ULDC.64 UR6, c[0x0][0x0]", "HGMMA R8, R4, gdesc[UR4], R8", "HGMMA R8, gdesc[UR4], R8"]),
    "write skipped by a branch": ([3], ["BRA `(.L_x_0)", "UMOV UR4, URZ", ".L_x_0:", "MOV R1, UR4"]),
    "written in an earlier iteration": ([], [".L_x_0:", "@P0 MOV R1, UR4", "UMOV UR4, URZ", "@P1 BRA `(.L_x_0)"]),
}


@pytest.mark.parametrize("name", LISTINGS)
def test_uninitialized_register_reads_are_detected(name):
    expected, lines = LISTINGS[name]
    listing = "\n".join(x if x.endswith(":") else f"  /*{index:04x}*/  {x} ;" for index, x in enumerate(lines))
    assert [int(instruction.split()[0], 16) for instruction in find_uninitialized_reads(listing)] == expected


# Not adjacent to the other long compilation: pytest-xdist gives neighboring tests to the same worker.
@pytest.mark.skipif(not IS_OLDEST_TRITON, reason="it takes minutes")
def test_library_launches_compile_correctly_without_spills():
    assert "\nblock " in run_python("-m", "bench.kernel_stats", "--hosts", "--quick").stdout


@pytest.mark.skipif(IS_OLDEST_TRITON, reason="the count does not depend on Triton")
def test_acceleration_adds_no_launches_or_memory_traffic():
    script = """
from bench import traffic
for library in ("sdm", "kumo", "tabpfn-v2_5", "tabpfn-v3_5"):
    row = traffic.count_library_traffic(library, traffic.Size(320, 80, 20), is_shallow=True)
    assert row["launches_with"] <= row["launches_without"] and row["with_bytes"] <= row["without_bytes"], row
    print(library)
"""
    assert len(run_python("-c", script).stdout.split()) == 4  # a new process, since the interpreter takes other paths


def test_report_precompiles_the_kernels_of_its_networks():
    def get_specializations(work):
        return {get_specialization_key(launch) for case in work for launch in record_case(case, torch.float16, H100)}

    precompiled = [case for case in report_parts.network_cases(report_parts.FULL) if isinstance(case, ModelCase)]
    assert get_specializations([ModelCase(Size(80_000, 20_000, 500), 2**31, autocast=True)]) <= get_specializations(
        precompiled
    )


def test_large_table_takes_one_pass_with_enough_free_gpu_memory(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 78 * 2**30)
    monkeypatch.setattr(modes, "is_capturing", lambda device: False)
    size = Size(20_000, 5000, 500)
    limit = memory.get_memory_limit(torch.device("cuda"), torch.float16, size.rows * size.columns)
    launches = record_case(ModelCase(size, limit), torch.float16, H100)
    cell_steps = [x for x in launches if x.arguments.get("KV_SOURCE") == "resident"]
    assert sum(launch.programs for launch in cell_steps) == 3 * size.columns * -(-size.rows // 128)


@given(queries=st.integers(128, 10**6))
def test_a_large_parity_case_samples_every_warp(queries):
    indices = cases.queries_of_every_warp(queries)
    assert {query % 128 // 16 for query in indices} == set(range(8))
    assert max(indices) == queries - 1
