"""Plots of a checkpoint's decision surfaces and learning curve."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from tfm.models import Checkpoint
from tfm.pretrain.batches import sample_held_out
from tfm.pretrain.evaluation import create_classifiers, generate_tables
from tfm.pretrain.priors import PRIORS
from tfm.pretrain.training import Report


def plot_decision_surfaces(checkpoint: Checkpoint) -> Figure:
    """Plot each classifier's probabilities on one table of the `lines` prior and two of `wavy`."""
    tables = [*list(generate_tables("lines", 5))[:1], *list(generate_tables("wavy", 5))[:2]]
    classifiers = create_classifiers(checkpoint.model)
    figure = Figure(figsize=(2.2 * len(classifiers), 2.2 * len(tables)), layout="constrained")
    grid_x, grid_y = np.meshgrid(*[np.linspace(-2, 2, 60)] * 2)
    for row, (x, y, _) in zip(figure.subplots(len(tables), len(classifiers)), tables, strict=True):
        for axes, (name, classifier) in zip(row, classifiers.items(), strict=True):
            probs = classifier.fit(x, y).predict_proba(np.column_stack([grid_x.ravel(), grid_y.ravel()]))[:, 1]
            axes.pcolormesh(grid_x, grid_y, probs.reshape(grid_x.shape), cmap="RdBu", vmin=-0.25, vmax=1.25)
            axes.scatter(*x.T, c=y, cmap="RdBu", edgecolors="white", s=22)
            axes.set(xticks=[], yticks=[], title=name if axes.get_subplotspec().is_first_row() else "")
    return figure


def plot_learning_curve(checkpoint: Checkpoint) -> Figure:
    """Plot held-out accuracy against training time, with the baselines' on the same tables of a built-in prior."""
    prior = checkpoint.training["recipe"]["prior"]
    history = [Report(*report) for report in checkpoint.training["history"]]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "training time (s)", "ylabel": f"accuracy on held-out {prior} tables"})
    axes.plot([report.seconds for report in history], np.array([x.accuracy for x in history]), marker=".", label="tfm")
    batches = sample_held_out(prior) if prior in PRIORS else []
    tables = [(x.numpy(), y.numpy(), t.context_rows) for t in batches for x, y in zip(t.x, t.y, strict=True)]
    baselines = list(create_classifiers(checkpoint.model).items())[1:]
    for color, (name, classifier) in enumerate(baselines if tables else [], start=1):
        is_correct = [
            y[n:] == (classifier.fit(x[:n], y[:n]).predict(x[n:]) if len(set(y[:n])) > 1 else y[0])
            for x, y, n in tables
        ]
        axes.axhline(np.concatenate(is_correct).mean(), linestyle="--", color=f"C{color}", label=name)
    axes.legend(loc="lower right")
    return figure


def save_plots(checkpoint: Checkpoint, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    plot_decision_surfaces(checkpoint).savefig(directory / "decision-surfaces.png", dpi=80)
    if checkpoint.training:
        plot_learning_curve(checkpoint).savefig(directory / "learning-curve.png", dpi=90)
