"""The `tfm` command. Each subcommand imports PyTorch only when it runs, so that `--help` is instant."""

from typing import Annotated

import typer

from tfm import __version__
from tfm.cli.bench import bench
from tfm.cli.common import handle_errors
from tfm.cli.kernels import check, tune
from tfm.cli.pretrain import evaluate, pretrain

app = typer.Typer(
    help="A Triton runtime for tabular foundation models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"tfm {__version__}")
        raise typer.Exit


@app.callback()
def _parse_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


for command in (bench, check, tune, pretrain, evaluate):
    app.command()(handle_errors(command))
