"""The GPU parity and performance report: `python -m bench.gpu_report [PART]...`.

It needs no installation or network, but sdm, tabicl and tabpfn must be importable. Jobs run in a worker process, and a
part's record is rewritten after each, so a fault or hang loses only the current job. A rerun skips the recorded jobs.
"""

import functools
import importlib.util
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Annotated

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "kernels"))  # a bare checkout has not installed tfm_kernels

import torch  # noqa: E402
import typer  # noqa: E402

from bench.report_parts import FIRST_PARTS, FULL, PARTS, TOY  # noqa: E402
from tfm.benchmark import records, tuner  # noqa: E402
from tfm.benchmark.isolation import run_isolated  # noqa: E402
from tfm.cli.common import print_output, resolve_device  # noqa: E402
from tfm.engine.triton_backend import TritonBackend  # noqa: E402
from tfm_kernels import get_source_version  # noqa: E402

TOY_TIMEOUT = 300
METHOD = f"GPU report, kernels {get_source_version('gpu')}"


def _get_record_path(name: str, device: torch.device, out: Path) -> Path:
    machine = records.get_machine_name(device) if device.type == "cuda" else "toy"
    return out / f"gpu-{machine}-{name}.json"


def _load_finished_rows(path: Path) -> list[records.Row]:
    """Return the rows of the jobs that succeeded in an earlier run on the same kernel sources."""
    if not path.exists():
        return []
    record = json.loads(path.read_text())
    rows = record["rows"] if record["method"] == METHOD else []
    failed = {row["job"] for row in rows if "failure" in row}
    return [row for row in rows if row["job"] not in failed]


def _save_best_configs(trials: list[records.Row], device: torch.device, out: Path) -> None:
    if tuner.save_best_configs(trials, device):
        path = TritonBackend.get_selector(device).cache.path
        shutil.copy(path, out / f"tuning-{path.name}")


def run_part(name: str, device: torch.device, out: Path, timeout: float) -> bool:
    path = _get_record_path(name, device, out)
    # Always recompile: a record does not imply that this machine's Triton cache is warm.
    rows = [] if name.startswith("compile-") else _load_finished_rows(path)
    jobs = functools.partial(PARTS[name].create_jobs, FULL if device.type == "cuda" else TOY, device)
    for new_rows in run_isolated(jobs, device, {row["job"] for row in rows}, timeout):
        rows += new_rows
        records.save(path, device, METHOD, rows)
    if name == "tuning":
        _save_best_configs(rows, device, out)
    print_output(records.format_table(rows))
    return all("failure" not in row and row.get("passed", True) for row in rows)


def main(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Some of {', '.join(PARTS)}; the default is all.")] = None,
    first: Annotated[bool, typer.Option("--first", help="Only the first 8 minutes: parity and the headlines.")] = False,
    out: Annotated[Path, typer.Option(help="Output directory for the records.")] = ROOT / "bench" / "results",
    toy: Annotated[bool, typer.Option("--toy", help="Tiny sizes on the CPU, to exercise the command.")] = False,
    seconds: Annotated[float | None, typer.Option(help="Override each part's timeout.")] = None,
) -> None:
    if unknown := set(parts or ()) - PARTS.keys():
        raise typer.BadParameter(f"unknown parts {sorted(unknown)}; choose from {list(PARTS)}")
    if not toy and not torch.cuda.is_available():
        raise typer.BadParameter("there is no GPU; --toy exercises the command on the CPU")
    if missing := [library for library in ("sdm", "tabicl", "tabpfn") if importlib.util.find_spec(library) is None]:
        raise typer.BadParameter(f"the report compares with three libraries, but {missing[0]} is not installed")
    out.mkdir(parents=True, exist_ok=True)
    device = resolve_device("cpu" if toy else None)
    if toy:
        os.environ["TFM_TUNING_DIR"] = str(out.resolve() / "tuning")  # toy timings must not select the saved configs
    # The record may come from another machine.
    _save_best_configs(_load_finished_rows(_get_record_path("tuning", device, out)), device, out)
    failed, unused_time = [], 0.0
    for name in parts or (FIRST_PARTS if first else PARTS):
        if toy:
            os.environ["TRITON_INTERPRET"] = "0" if name.startswith("compile-") else "1"
        timeout = seconds or (TOY_TIMEOUT if toy else PARTS[name].timeout + unused_time)
        print_output(f"== {name}, at most {timeout:.0f} s")
        started = time.monotonic()
        if not run_part(name, device, out, timeout):
            failed.append(name)
        unused_time = max(0.0, timeout - (time.monotonic() - started))  # carried over to the next part
    print_output(
        f"Records are in {out}. " + (f"Parts with failures: {', '.join(failed)}" if failed else "No job failed.")
    )
    if failed:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
