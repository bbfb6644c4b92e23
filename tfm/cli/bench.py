"""`tfm bench`."""

import functools
import importlib.util
import itertools
import math
import os
import textwrap
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console

from tfm.cli.common import Device, Json, print_output, require_parent_dirs, resolve_device

Model = Literal[
    "nano-tabicl", "nano-tabpfn", "peers", "tabicl", "sdm", "kumo", "tabfm",
    "tabpfn-v2", "tabpfn-v2_5", "tabpfn-v2_6", "tabpfn-v3", "tabpfn-v3_5",
]  # fmt: skip

MAX_SIZE = 10**9
LEGEND = """\
table     context rows + query rows × columns
time      of fit and predict_proba at default settings, or of a bare network
memory    peak memory of the call's tensors
differs   the largest difference between the outputs without tfm and with it
"""
LINE = "{:<25}{:>9}{:>9}{:>9}{:>9}{:>9}{:>9}"
HEADER = "\n".join(
    [
        LINE.format("", "time", "time", "", "memory", "memory", "").rstrip(),
        LINE.format("table", "without", "with", "speed-up", "without", "with", "differs"),
    ]
)


def _parse_counts(option: str, texts: list[str] | None, minimum: int) -> list[int]:
    tokens = [x.strip() for text in texts or [] for x in text.split(",")]
    # A leading zero indicates a thousands separator: 10,000 is not 10 and 000.
    if not all(x.isdecimal() and not x.startswith("0") and minimum <= int(x) <= MAX_SIZE for x in tokens):
        raise typer.BadParameter(f"expected integers from {minimum} to {MAX_SIZE}, got {texts}", param_hint=option)
    return [int(x) for x in tokens]


def _select_models(model: str | None) -> list[str]:
    from tfm.benchmark import sweep

    if model is not None:
        for package in sweep.get_required_packages(model):
            if importlib.util.find_spec(package) is None:
                raise ModuleNotFoundError(f"--model {model} needs {package}", name=package)
        return [model]
    if not (installed := sweep.find_installed_models()):
        typer.echo("No supported library is installed; install the extra tabicl, sdm or tabpfn.")
    return installed or ["nano-tabicl"]


def _get_sizes(rows: list[int], columns: list[int], device: Any, sweeps: bool) -> tuple[Any, ...]:
    from tfm.benchmark import sweep
    from tfm.benchmark.networks import DEFAULT_SIZES, Size

    default = DEFAULT_SIZES[device.type] if rows or "WORLD_SIZE" in os.environ else sweep.choose_default_size(device)
    row_counts = (rows or [default.rows // 2])[:1] if sweeps else rows or [default.rows]
    pairs = itertools.product(columns or [default.columns], row_counts)
    return tuple(Size.from_rows(row_count, column_count) for column_count, row_count in pairs)


def _format_line(rows: list[dict[str, Any]]) -> str:
    from tfm.benchmark.records import format_value

    *others, tfm_row = rows
    if "failure" in tfm_row:
        return f"{tfm_row['job']}: {tfm_row['failure']}"
    baseline = min(others, key=lambda row: row["seconds"] if "peak_bytes" in row else math.inf)
    times = [format_value("seconds", row["seconds"]).replace("out of memory", "OOM") for row in (baseline, tfm_row)]
    peaks = [_format_bytes(row.get("peak_bytes")) for row in (baseline, tfm_row)]
    speed_up, difference = (format_value(name, tfm_row.get(name)) for name in ("speed_up", "error"))
    return LINE.format(f"  {tfm_row['table']}", *times, speed_up, *peaks, difference).rstrip()


def _format_forecast(row: dict[str, Any]) -> str:
    from tfm.benchmark.records import format_value

    if "failure" in row:
        return f"  no forecast for {row['table']}: {row['failure']}"
    seconds, peak = format_value("seconds", row["forecast_seconds"]), _format_bytes(row["forecast_bytes"])
    return f"  forecast for {row['table']}: {seconds} and {peak} a call with tfm"


def _format_bytes(n_bytes: int | None) -> str:
    if n_bytes is None:
        return ""
    return f"{n_bytes / 2**30:.3g} GiB" if n_bytes >= 999 * 2**20 else f"{n_bytes / 2**20:.3g} MiB"


def _run_sweep(request: Any) -> Iterator[list[dict[str, Any]]]:
    """Yield each table's rows from a worker process, which Ctrl-C can kill in the middle of an operation."""
    from tfm.benchmark import sweep
    from tfm.benchmark.isolation import run_isolated

    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # else measuring memory warns of older tensors
    with closing(run_isolated(functools.partial(sweep.create_jobs, request), request.device)) as tables:
        has_title = False
        while True:
            with Console(stderr=True).status(f"compiling and timing {request.model}", refresh_per_second=2):
                rows = next(tables, None)
            if rows is None:
                return
            if rows and not has_title:
                typer.echo(textwrap.fill(f"{request.model}, with {rows[0].get('weights', 'no weights')}", 80))
                has_title = True
            if rows and rows[0].get("is_forecast"):
                typer.echo(_format_forecast(rows[0]))
            elif rows:
                yield rows
                if "failure" in rows[-1] and request.budget is not None:
                    return


def _bench_ranks(model: str | None, sizes: Any, device: Any, dtype: Any, repeats: int) -> list[dict[str, Any]]:
    from tfm.benchmark import networks, ranks

    if model not in (None, "nano-tabicl"):
        raise ValueError(f"under torchrun --model must be nano-tabicl, got {model}")
    network, dtype = networks.create_nano_model("nano-tabicl", device), dtype or networks.get_default_dtype(device)
    with ranks.process_group(device):
        return [row for size in sizes for row in ranks.measure_ranks(network, size, device, dtype, repeats)]


def bench(
    rows: Annotated[
        list[str] | None, typer.Option(help="Rows, a fifth of them queries. Repeat it, or use commas.")
    ] = None,
    columns: Annotated[list[str] | None, typer.Option(help="Columns. Every pair with --rows is run.")] = None,
    model: Annotated[
        Model | None,
        typer.Option(
            help="A library; a nano model against its reference; or TabICLv2 beside its peers. "
            "The default is each installed library."
        ),
    ] = None,
    budget: Annotated[
        float | None, typer.Option(min=1, help="Sweep: keep doubling the rows for about this many seconds in all.")
    ] = None,
    baseline_limit: Annotated[
        float | None,
        typer.Option(min=0, help="Skip a baseline estimated to take more seconds. In a sweep: budget / 4."),
    ] = None,
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        typer.Option(help="Autocast to this. Default: the library's; else float16 on a GPU, float32 on a CPU."),
    ] = None,
    device: Device = None,
    repeats: Annotated[int, typer.Option(min=1, max=1000, help="Maximum timed calls after the first.")] = 3,
    seeded: Annotated[bool, typer.Option("--seeded", help="With --model, do not try the released checkpoint.")] = False,
    json: Json = None,
    plot: Annotated[Path | None, typer.Option(dir_okay=False, help="Also save a chart, such as bench.png.")] = None,
) -> None:
    """Time a model with and without tfm at your table size. Under torchrun, shard each table across the ranks."""
    row_counts, column_counts = _parse_counts("--rows", rows, 3), _parse_counts("--columns", columns, 1)
    require_parent_dirs(json, plot)
    if plot is not None:
        from tfm.benchmark import plots

    import torch

    from tfm import engine
    from tfm.benchmark import records, sweep
    from tfm.engine.memory import require_memory

    target, precision = resolve_device(device), dtype and getattr(torch, dtype)
    sizes = _get_sizes(row_counts, column_counts, target, sweeps=budget is not None)
    require_memory(target, min(4 * size.rows * size.columns for size in sizes))
    method = f"{dtype or 'default precision'}, medians of up to {repeats} calls"
    machine = f"{records.get_hardware_name(target)}, {torch.get_num_threads()} threads"
    results: list[records.Row] = []

    def save_json() -> None:
        if json is not None:
            records.save(json, target, method, results)

    def save_plot() -> None:
        if plot is not None and (measured := [row for row in results if "peak_bytes" in row]):
            plots.plot_results(measured, f"{method}\n{machine}").savefig(plot)

    if "WORLD_SIZE" in os.environ:
        results += _bench_ranks(model, sizes, target, precision, repeats)
        if os.environ.get("RANK", "0") == "0":
            print_output(records.format_table(results))
            save_json()
            save_plot()
        return

    models = _select_models(model)
    model_budget = None if budget is None else budget / len(models)
    if baseline_limit is None:
        baseline_limit = math.inf if model_budget is None else model_budget / 4
    typer.echo(f"{machine}\nbackend: {engine.choose_route(target, precision or torch.float32)}\n\n{LEGEND}\n{HEADER}")
    try:
        for name in models:
            released = model is not None and not seeded
            for table in _run_sweep(
                sweep.Request(
                    name, sizes, target, precision, repeats, released, model_budget, baseline_limit, budget is None
                )
            ):
                results += table
                save_json()
                typer.echo(_format_line(table))
    finally:
        save_plot()
    if any("failure" in row for row in results):
        raise typer.Exit(1)
    if not any("peak_bytes" in row for row in results):
        raise MemoryError("no table of these sizes fits in memory")
