"""Benchmark results: flat rows, saved with the hardware and versions, and shown as tables."""

import contextlib
import datetime
import importlib.metadata
import json
import platform
import re
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from rich.text import Text

import tfm
from tfm.storage import PathLike, write_atomically

Row = dict[str, Any]


def get_hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    with contextlib.suppress(OSError, KeyError):
        fields = dict(re.findall(r"(?m)^(model name|cpu family|model)\s*: (.*)$", Path("/proc/cpuinfo").read_text()))
        name = re.sub(r"\((R|TM)\)| (Processor|CPU) @.*", "", fields["model name"])
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return platform.processor() or platform.machine()


def get_machine_name(device: torch.device) -> str:
    """Return the hardware name as a file name slug, so that each processor model has its own records."""
    name = re.sub(r"\b(family|model)\b", "", get_hardware_name(device))
    return re.sub(r"\W+", "-", name).strip("-").lower()


def get_environment(device: torch.device) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "tfm": tfm.__version__, "torch": str(torch.__version__)}
    for package in ("numba", "triton", "structured-data-models", "tabicl", "tabpfn"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {
        "device": device.type,
        "hardware": get_hardware_name(device),
        "threads": torch.get_num_threads(),
        "date": datetime.date.today().isoformat(),
        "versions": versions,
    }


def save(path: PathLike, device: torch.device, method: str, rows: list[Row]) -> None:
    # JSON has no NaN or infinity, so those are stored as strings.
    clean = json.loads(json.dumps(rows), parse_constant=str)
    with write_atomically(path) as temporary:
        record = {"method": method, "environment": get_environment(device), "rows": clean}
        temporary.write_text(json.dumps(record, indent=1) + "\n")


def format_value(column: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if column.endswith("seconds"):
        return f"{value * 1000:.3g} ms" if value < 0.9995 else f"{value:.3g} s" if value < 999 else f"{value:.0f} s"
    if column.endswith("bytes"):
        return f"{value / 2**20:,.0f} MiB" if value >= 10 * 2**20 else f"{value / 2**20:.2f} MiB"
    if column.endswith("speed_up"):
        return f"{value:.2f}×"
    if column.endswith("share"):
        return f"{value:.0%}"
    if "error" in column or "difference" in column:
        return f"{value:.1e}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 1000 else f"{value:.3g}"


def _format_cells(rows: list[Row]) -> tuple[list[str], list[list[str]]]:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    titles = [re.sub(r"_(seconds|bytes)$", "", name).replace("_", " ").replace("seconds", "time") for name in columns]
    return titles, [[format_value(column, row.get(column)) for column in columns] for row in rows]


def format_table(rows: list[Row]) -> Table:
    titles, body = _format_cells(rows)
    result = Table(box=None, pad_edge=False)
    for title in titles:
        result.add_column(title, overflow="fold")
    for line in body:
        result.add_row(*map(Text, line))  # as Text, so that brackets in a name are not read as markup
    return result


def format_markdown(rows: list[Row]) -> str:
    titles, body = _format_cells(rows)
    lines = [titles, ["---"] * len(titles), *([cell.replace("|", "\\|") for cell in line] for line in body)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
