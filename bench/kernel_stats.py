"""Compiles the real launches for a GPU that need not be present, and prints the machine code's resource usage.

Exits with 1 if a kernel fails to compile, exceeds the target's shared memory, or reads an uninitialized register.
On sm_90 the 16-bit and split-fp32 kernels of our models and the libraries must also use wgmma without
serialization, not spill, and keep the long attention loop within `INSTRUCTIONS_PER_SCORE`.
"""

import importlib.metadata
import statistics
from typing import Annotated, Any, Literal

import torch
import typer

from bench.launches import AnyCase, CachedCase, LibraryCase, ModelCase, map_in_parallel, record_case
from tfm.benchmark import cases, checking, records, tuner
from tfm.benchmark.cases import AttentionCase, BlockCase, Case
from tfm.benchmark.networks import Size
from tfm.cli.common import Json, print_output
from tfm_kernels.gpu import config_tables, offline
from tfm_kernels.gpu.launch import Launch

INSTRUCTIONS_PER_SCORE = {"running": 6.6, "fixed": 4.9, "int8": 4.6}  # by softmax mode; int8 is warp-specialized
HALVES = (torch.float16, torch.bfloat16)
NETWORK = ModelCase(Size(16_000, 4000, 100))
LONG = AttentionCase("context", 1, 25_000, 16_384, head_dim=64)
LONG_INT8 = cases.OTHER_MODEL_SIZES[2]
GRADIENTS = cases.GradientCase("row", 50, 104, 104)
CACHED = [
    CachedCase(Size(3000, 1, 100), int8=True),
    CachedCase(Size(3000, 16, 10)),
    CachedCase(Size(3000, 200, 10), int8=True),
]
MODEL_CASES: list[Any] = [*cases.MODEL_SIZES, *cases.OTHER_MODEL_SIZES, NETWORK, LONG, GRADIENTS]
# Long enough for the long attention loop, and with rows that fill a tile and rows that share one.
LIBRARY_CASES = [
    LibraryCase(library, size)
    for library in ("tabicl", "sdm", "tabpfn-v2_5", "tabpfn-v3", "tabpfn-v3_5", "kumo-small", "kumo")
    for size in (Size(2050, 20, 3), Size(30, 10, 100))
]
QUICK_LIBRARIES = ("tabicl", "tabpfn-v2_5", "tabpfn-v3_5")  # LayerNorm blocks, unfused ones, and RMSNorm ones
# The largest tiles of each head dim, and the other models' block shapes.
OTHER_SIZES: list[Case] = [
    *(AttentionCase("context", 2, 3000, 3000, 2, head_dim, per_table=True) for head_dim in (24, 128, 256)),
    *(AttentionCase("context", 1, 4, 3000, 2, head_dim) for head_dim in (128, 256)),
    *(AttentionCase("rope", 50, 200, 200, 2, head_dim, layout="interleaved") for head_dim in (64, 256)),
    AttentionCase("rope", 50, 20, 20, 4, 24),
    AttentionCase("rope", 50, 2000, 2000),
    BlockCase("summary", 10, 128, 3000, heads=4),
    BlockCase("row", 500, 104, 104, heads=4),
    *(cases.GradientCase("row", 50, 104, 104, heads=heads) for heads in (1, 2)),
    cases.GradientCase("row", 50, 104, 104, width=192, heads=3),
    GRADIENTS,
]
QUICK: list[tuple[Any, torch.dtype]] = [
    (NETWORK, torch.bfloat16),
    (BlockCase("icl", 1, 4, 3000, width=512), torch.float16),
    (AttentionCase("context", 1, 4, 3000, 2, 64), torch.float16),
    (AttentionCase("context", 1, 3000, 3000, 2, 256), torch.float16),
    (AttentionCase("context", 1, 3000, 3000, 2, 256), torch.float32),
    (AttentionCase("rope", 50, 104, 104), torch.float16),
    (AttentionCase("rope", 50, 200, 200, 2, 256), torch.float32),
    (BlockCase("row", 50, 504, 504), torch.float16),
    (cases.OTHER_MODEL_SIZES[0], torch.float32),
    (cases.OTHER_MODEL_SIZES[1], torch.float16),
    (cases.MODEL_SIZES[-1], torch.float32),
    (LONG_INT8, torch.float16),
    (cases.GradientCase("row", 50, 104, 104, heads=2), torch.bfloat16),
    (GRADIENTS, torch.bfloat16),
]


def _create_row(launch: Launch, kernel: Any, dtype: torch.dtype, architecture: int, at_model_size: bool) -> records.Row:
    stats = offline.compute_statistics(kernel)
    constants, is_warp_specialized = launch.arguments, launch.kernel.__name__ == "warp_specialized_kernel"
    row: records.Row = {
        "tile": "x".join(str(constants[name]) for name in ("BLOCK_M", "BLOCK_N") if name in constants),
        "registers": stats.registers,
        "spills": stats.spills,
        "shared_KiB": round(stats.shared_bytes / 1024),
        "matrix_instructions": " ".join(f"{count} {name}" for name, count in sorted(stats.matrix_instructions.items())),
        "per_score": None,
    }
    faults = ["too much shared memory"] * (stats.shared_bytes > config_tables.SHARED_MEMORY[architecture])
    faults += [f"uninitialized register at {instruction}" for instruction in stats.uninitialized_reads[:1]]
    if stats.loops and "BLOCK_N" in constants:
        warps = config_tables.WARP_SPECIALIZED_CONFIG.num_warps if is_warp_specialized else launch.options["num_warps"]
        scores = constants["BLOCK_M"] * constants["BLOCK_N"] // (32 * warps)  # per thread
        loops = [loop for loop in stats.loops if loop["MUFU"] >= scores or loop["IGMMA"]]
        # The warp-specialized kernel has one loop for each consumer.
        main_loops = loops if is_warp_specialized else loops[:1]
        row["per_score"] = statistics.mean(x.total() for x in main_loops) / scores if main_loops else None
    if architecture == 90 and at_model_size:
        # wgmma takes 64 rows at a time, so a tile of few queries uses mma for them instead.
        expects_wgmma = bool(stats.matrix_instructions) and constants.get("BLOCK_M", 0) >= 64
        faults += ["no wgmma"] * (
            expects_wgmma and not any(name.endswith("GMMA") for name in stats.matrix_instructions)
        )
        faults += ["spills"] * (stats.spills > 0) + ["serialized wgmma"] * stats.is_serialized
        is_default_loop = launch.kernel.__name__ == "attention_kernel" and constants["MODE"] in ("running", "fixed")
        if (is_default_loop or is_warp_specialized) and constants["HEAD_DIM"] == 64:
            limit = INSTRUCTIONS_PER_SCORE[constants["MODE"]]
            faults += ["too many instructions"] * (not (row["per_score"] or 99) <= limit)
    return row | {"faults": ", ".join(faults)}


def analyze_case(
    case: AnyCase, dtype: torch.dtype, table: config_tables.ConfigTable, target_name: str
) -> dict[str, records.Row]:
    """Return a row per distinct kernel that `case` launches. A tuning candidate in `table` may be slow."""
    is_first_use = all(
        x in config_tables.get_first_use_candidates(config_tables.ConfigKey.parse(key), 90) for key, x in table.items()
    )
    must_be_fast = (
        is_first_use
        and (case in MODEL_CASES or case in LIBRARY_CASES)
        and (dtype.itemsize == 2 or (case, dtype) in tuner.get_tuning_pairs())
    )
    target, rows = offline.TARGETS[target_name], {}
    for launch in record_case(case, dtype, target, table):
        label = {
            "kernel": launch.kernel.__name__.removesuffix("_kernel"),
            "case": ", ".join([str(case), *map(tuner.describe, table.values())]),
            "dtype": checking.get_dtype_name(dtype),
        }
        try:
            kernel = offline.compile_launch(launch, target)
        except Exception as error:
            rows[str(label)] = label | {"faults": f"{type(error).__name__}: {str(error)[-200:]}"}
        else:
            if kernel.hash not in rows:
                rows[kernel.hash] = label | _create_row(launch, kernel, dtype, target.architecture, must_be_fast)
    return rows


def main(
    target: Literal["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"] = "sm_90",
    quick: Annotated[bool, typer.Option("--quick", help="Each kernel once, or three of the libraries.")] = False,
    libraries: Annotated[
        bool, typer.Option("--hosts", help="Instead, what the libraries launch under autocast.")
    ] = False,
    candidates: Annotated[bool, typer.Option("--candidates", help="Instead, every tuning candidate.")] = False,
    json: Json = None,
) -> None:
    work: list[tuple[Any, torch.dtype, config_tables.ConfigTable]]
    if candidates:
        work = [
            (trial.case, trial.dtype, {str(trial.key): trial.candidate})
            for trial in tuner.create_trials(tuner.get_tuning_pairs(), offline.TARGETS[target].architecture)
            if isinstance(trial.candidate, config_tables.KernelConfig)
        ]
    elif libraries:
        selected = [case for case in LIBRARY_CASES if case.library in QUICK_LIBRARIES or not quick]
        work = [(case, torch.float16, {}) for case in selected]  # the libraries' default on a GPU
    else:
        full: list[Any] = [
            *checking.get_combinations([*cases.MODEL_SIZES, *cases.OTHER_MODEL_SIZES, *OTHER_SIZES]),
            *((NETWORK, dtype) for dtype in HALVES),
        ]
        full += [(case, torch.float16) for case in CACHED]
        architecture = offline.TARGETS[target].architecture
        pairs = [pair for pair in (QUICK if quick else full) if architecture >= 89 or pair[0] != LONG_INT8]
        work = [(case, dtype, {}) for case, dtype in pairs]
        if target == "sm_90":  # the interpreter cannot run these, so compiling is their only test without a GPU
            for case in (LONG, LONG_INT8):
                key = config_tables.ConfigKey(case.get_kernel_name("triton"), "long", torch.float16, 64)
                work.append((case, key.dtype, {str(key): config_tables.get_first_use_candidates(key, 90)[-1]}))
    distinct: dict[str, records.Row] = {}
    for case_rows in map_in_parallel(analyze_case, [(*job, target) for job in work]):
        for kernel_hash, row in case_rows.items():
            distinct.setdefault(kernel_hash, row)
    rows = sorted(distinct.values(), key=lambda row: (row["kernel"], row["dtype"]))
    method = f"compiled for {target} by Triton {importlib.metadata.version('triton')}; not run"
    print_output(method)
    print_output(records.format_table(rows))
    if json is not None:
        records.save(json, torch.device("cpu"), method, rows)
    if any(row["faults"] for row in rows):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
