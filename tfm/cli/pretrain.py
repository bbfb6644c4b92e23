"""`tfm pretrain` and `tfm evaluate`."""

import functools
import os
import pkgutil
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from rich.console import Console
from rich.progress import Progress

from tfm.cli.common import Device, Json, print_output, require_parent_dirs, resolve_device

Preset = Literal["lines", "wavy", "wavy-large", "causal", "causal-icl"]
DEFAULT_PRESET = "wavy"


def _import_object(option: str, name: str) -> Any:
    sys.path.insert(0, os.getcwd())  # as `python -m` does, so that the user's script is found
    try:
        return pkgutil.resolve_name(name)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"{option} must be an importable MODULE:NAME, got {name!r}: {error}") from None


def _choose_recipe(preset: str | None, recipe_name: str | None, resumed_path: Path | None) -> Any:
    from tfm.models import Checkpoint
    from tfm.pretrain import PRESETS, Recipe

    if recipe_name is not None:
        if preset is not None:
            raise ValueError("--preset and --recipe exclude each other")
        if not isinstance(recipe := _import_object("--recipe", recipe_name), Recipe):
            raise ValueError(f"--recipe must name a tfm.pretrain.Recipe, got a {type(recipe).__name__}")
        return recipe
    if preset is not None or resumed_path is None:
        return PRESETS[preset or DEFAULT_PRESET]
    saved = Checkpoint.load_training(resumed_path).get("recipe")
    if saved is None:
        raise ValueError(f"cannot resume {resumed_path}: it holds no training run")
    if (recipe := Recipe.from_description(saved)) is None:
        raise ValueError(f"{resumed_path} was trained with your own code; pass it again, as --recipe MODULE:NAME")
    return recipe


def _format_scores(report: Any) -> str:
    is_regression = report.accuracy is None
    score = f"loss {report.held_out_loss:.3f}" if is_regression else f"accuracy {report.accuracy:.1%}"
    return f"loss {report.loss:.3f}, held-out {score}"


def pretrain(
    preset: Annotated[
        Preset | None, typer.Option(help=f"The prior, the model and the schedule; by default {DEFAULT_PRESET}.")
    ] = None,
    recipe_name: Annotated[
        str | None, typer.Option("--recipe", metavar="MODULE:NAME", help="Your own Recipe, in place of a preset.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(dir_okay=False, help="The checkpoint; by default PRESET.safetensors.")
    ] = None,
    width: Annotated[int | None, typer.Option(min=1, max=1024)] = None,
    depth: Annotated[int | None, typer.Option(min=1, max=64, help="Layers; for causal-icl, ICL blocks.")] = None,
    steps: Annotated[int | None, typer.Option(min=1)] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, max=4096)] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0)] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1)] = None,
    dtype: Annotated[Literal["float32", "bfloat16"] | None, typer.Option(help="bfloat16 is autocast.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume from --out, with the options in it.")] = False,
    device: Device = None,
) -> None:
    """Train a model on synthetic tables. The checkpoint is rewritten every 100 steps."""
    from tfm.pretrain import Report, train

    name = recipe_name.rpartition(":")[2] if recipe_name else preset or DEFAULT_PRESET
    out = out or Path(f"{name}.safetensors")
    overrides = dict(steps=steps, batch_size=batch_size, learning_rate=learning_rate, seed=seed, dtype=dtype)
    recipe = _choose_recipe(preset, recipe_name, out if resume else None).resize(width, depth)
    recipe = replace(recipe, **{field: value for field, value in overrides.items() if value is not None})
    is_first_rank = os.environ.get("RANK", "0") == "0"
    with Progress(console=Console(stderr=True), refresh_per_second=2, disable=not is_first_rank) as bar:
        task = bar.add_task("Training", total=recipe.steps)

        def update_progress(step: int, history: list[Report]) -> None:
            bar.update(task, completed=step, description=_format_scores(history[-1]) if history else "Training")

        try:
            checkpoint = train(recipe, out, resume=resume, device=resolve_device(device), on_step=update_progress)
        except KeyboardInterrupt:
            if out.exists():
                typer.echo(f"Interrupted. Add --resume to continue from {out}.", err=True)
            raise
    last = checkpoint.training["history"][-1]
    if is_first_rank:
        print_output(f"{out}: {last.step} steps in {last.seconds:.0f} s, {_format_scores(last)}")


def _average_scores(rows: list[dict[str, Any]]) -> dict[str, Any]:
    scores = [name for name, value in rows[0].items() if isinstance(value, float)]
    return {"table": "mean"} | {name: sum(row[name] for row in rows) / len(rows) for name in scores}


Job = tuple[dict[str, Any], Callable[[], dict[str, float]]]  # a row's labels, and its scoring


def _create_jobs(model: Any, real: bool, large: bool, table_count: int, is_shipped: bool) -> Iterator[Job]:
    from tfm.pretrain import PRIORS, evaluation

    if large:
        for name, x, y in evaluation.load_large_tables():
            labels = {"table": name, "rows": len(x), "columns": x.shape[1], "classes": len(set(y))}
            yield labels, functools.partial(evaluation.score_held_out, model, x, y)
    elif real:
        for name, x, y in evaluation.load_real_tables():
            labels = {"table": name, "rows": len(x), "columns": x.shape[1]}
            yield labels, functools.partial(evaluation.cross_validate_auc, model, x, y, is_shipped)
    else:
        for prior in PRIORS:
            yield {"prior": prior}, functools.partial(evaluation.score_synthetic, model, prior, table_count)


def _run_jobs(jobs: Iterator[Job]) -> Iterator[dict[str, Any]]:
    """Print each job's scores as it finishes, and yield its row. Skip a table that the model cannot take."""
    from tfm.pretrain.evaluation import UnsupportedTableError

    for labels, score in jobs:
        name = next(iter(labels.values()))
        try:
            scores = score()
        except UnsupportedTableError as error:
            print_output(f"{name}: skipped, because {error}")
        else:
            print_output(f"{name}: " + ", ".join(f"{model} {value:.3f}" for model, value in scores.items()))
            yield labels | scores


def evaluate(
    checkpoint: Annotated[Path | None, typer.Option(dir_okay=False, help="The default is the shipped one.")] = None,
    model_class: Annotated[
        str | None, typer.Option(metavar="MODULE:CLASS", help="For a checkpoint of your own model, its class.")
    ] = None,
    real: Annotated[
        bool, typer.Option("--real", help="ROC AUC on real tables, not accuracy on synthetic ones.")
    ] = False,
    large: Annotated[
        bool, typer.Option("--large", help="The ensemble's accuracy on real tables of up to 10,000 rows.")
    ] = False,
    tables: Annotated[int, typer.Option(min=3, max=100_000, help="Synthetic tables for each prior.")] = 200,
    plots: Annotated[Path | None, typer.Option(file_okay=False, help="Output directory for the two plots.")] = None,
    json: Json = None,
) -> None:
    """Score a checkpoint against logistic regression, nearest neighbors, a decision tree and a random forest."""
    require_parent_dirs(json)
    from tfm.benchmark import records
    from tfm.classifier import SHIPPED_CHECKPOINT
    from tfm.models import Checkpoint

    cls = None if model_class is None else _import_object("--model-class", model_class)
    saved = Checkpoint.load(checkpoint or SHIPPED_CHECKPOINT, cls)
    if saved.training.get("is_regression"):
        raise ValueError(f"{checkpoint} is a regression model, and these tables are for classification")
    method = "ROC AUC over 5 stratified folds" if real else f"accuracy on {tables} unseen tables of each prior"
    method = "accuracy on a held-out quarter" if large else method
    print_output(method)
    rows = list(_run_jobs(_create_jobs(saved.model, real, large, tables, is_shipped=checkpoint is None)))
    if not rows:
        raise ValueError("the checkpoint can take none of the tables")
    if real or large:
        rows.append(_average_scores(rows))
    print_output(records.format_table(rows))
    if json is not None:
        records.save(json, resolve_device("cpu"), method, rows)
    if plots is not None:
        from tfm.pretrain.plots import save_plots

        save_plots(saved, plots)
