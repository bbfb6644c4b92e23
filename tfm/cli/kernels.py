"""`tfm check` and `tfm tune`."""

import functools
import os
from typing import Annotated, Any, Literal

import typer

from tfm.cli.common import Device, Json, print_output, require_parent_dirs, resolve_device, track_progress

Dtype = Annotated[Literal["float32", "float16", "bfloat16"] | None, typer.Option(help="Only this dtype.")]


def check(
    device: Device = None,
    dtype: Dtype = None,
    backend: Annotated[
        Literal["triton", "numba"] | None,
        typer.Option(
            help="The default is what `auto` selects on the device. On a CPU, Triton's kernels are interpreted."
        ),
    ] = None,
    json: Json = None,
) -> None:
    """Check every kernel against float64 on this machine's device. Exits with 1 if any fails."""
    require_parent_dirs(json)
    target = resolve_device(device)

    import torch

    from tfm.benchmark import cases, checking, records
    from tfm.engine import numba_backend, routes

    # Without Numba, or in a dtype that it lacks, a CPU has only Triton's kernels to check.
    has_native_kernels = numba_backend.INSTALLED and dtype != "float16"
    name = backend or (routes.DEVICE_KERNELS[target.type] if has_native_kernels else "triton")
    if name == "triton" and target.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when the kernels are first imported
        print_output(
            "No GPU is in use, so the kernels run in Triton's interpreter. That checks logic, not machine code."
        )
    dtypes = [getattr(torch, dtype)] if dtype else None
    reason = routes.KERNEL_BACKENDS[name].check_device_support(target, dtypes[0] if dtypes else torch.float32, 0, True)
    if reason is not None:
        raise RuntimeError(f"there are no kernels to check: {reason}")
    pairs = checking.get_combinations(cases.QUICK, dtypes, name)
    rows = list(track_progress(checking.check_cases(pairs, target, backend=name), "Checking", len(pairs)))
    print_output(records.format_table(rows))
    if json is not None:
        records.save(json, target, "tfm check", rows)
    failed = sum(not row["passed"] for row in rows)
    print_output(f"{len(rows) - failed} of {len(rows)} checks passed on {records.get_hardware_name(target)}")
    if failed:
        raise typer.Exit(1)


def tune(
    device: Device = None,
    dtype: Dtype = None,
    json: Json = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Only delete this device's self-test results and tuned configs.")
    ] = False,
) -> None:
    """Time each kernel's candidate configs on this GPU, and save the fastest for later runs."""
    require_parent_dirs(json)
    target = resolve_device(device)

    import torch

    from tfm.benchmark import records, tuner
    from tfm.benchmark.isolation import run_isolated
    from tfm.engine import routes

    if not clear and target.type != "cuda":
        raise RuntimeError("tuning needs a GPU; the CPU kernels have nothing to tune")
    cache = routes.KERNEL_BACKENDS[routes.DEVICE_KERNELS[target.type]].get_selector(target).cache
    if clear:
        cache.clear()
        print_output(f"Cleared {cache.path}")
        return
    pairs = tuner.get_tuning_pairs([getattr(torch, dtype)] if dtype else None)
    rows: list[records.Row] = []
    best_configs: Any = {}
    for new_rows in track_progress(run_isolated(functools.partial(tuner.create_jobs, pairs, target), target), "Tuning"):
        rows += new_rows
        best_configs = tuner.save_best_configs(rows, target)  # after each job, so that an interrupted run keeps them
    chosen = {(key, tuner.describe(config)) for key, config in best_configs.items()}
    for row in rows:
        row["chosen"] = "chosen" if (row.get("key"), row.get("candidate")) in chosen else ""
    print_output(records.format_table(rows))
    if json is not None:
        records.save(json, target, "tfm tune", rows)
    if not best_configs:
        raise RuntimeError("no candidate ran, so nothing was saved; `tfm check` shows why")
    print_output(f"Saved to {cache.path}")
