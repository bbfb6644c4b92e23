"""Options and utilities shared by the subcommands."""

import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from rich.progress import track

from tfm.extras import add_install_hint

if TYPE_CHECKING:
    import torch


Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. The default is a GPU if there is one.")]
Json = Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also save the rows, hardware and versions.")]


def print_output(content: Any) -> None:
    # Piped output has no width of its own, and 80 columns would wrap the tables.
    console = Console(markup=False, highlight=False)
    (console if console.is_terminal else Console(markup=False, highlight=False, width=200)).print(content)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, quiet: bool = False
) -> Iterable[Item]:
    console = Console(stderr=True)
    return track(items, description, total, console=console, transient=True, refresh_per_second=2, disable=quiet)


def handle_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` to report user errors in one line, without a traceback."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            command(**options)
        except (ValueError, OSError, FloatingPointError, MemoryError, ModuleNotFoundError, RuntimeError) as error:
            if isinstance(error, typer.Exit | typer.Abort):
                raise
            typer.echo(
                f"error: {add_install_hint(error) if isinstance(error, ModuleNotFoundError) else error}", err=True
            )
            raise typer.Exit(1) from error

    return run


def resolve_device(name: str | None) -> "torch.device":
    import torch

    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index)
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"--device is {device}, but PyTorch finds {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(device)
    elif device.type != "cpu":
        raise ValueError(f"--device must be cpu or cuda, got {name}")
    return device


def require_parent_dirs(*paths: Path | None) -> None:
    for path in paths:
        if path is not None and not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"the parent directory of {path} does not exist")
