"""Charts of benchmark rows."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from tfm.benchmark.networks import TFM
from tfm.benchmark.records import Row

_PANELS = {"seconds": ("time (s)", 1), "peak_bytes": ("peak memory (MiB)", 2**20)}


def plot_bars(rows: list[Row], title: str) -> Figure:
    def get_group(row: Row) -> str:
        return " ".join(str(row[key]) for key in ("model", "interface", "table") if key in row)

    def get_run(row: Row) -> str:
        return row.get("run") or f"rank {row['rank']}"

    groups, runs = list(dict.fromkeys(map(get_group, rows))), list(dict.fromkeys(map(get_run, rows)))
    figure = Figure(figsize=(10, 1.5 + 0.22 * len(rows)), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (column, (label, unit)) in zip(figure.subplots(1, 2, sharey=True), _PANELS.items(), strict=True):
        for index, name in enumerate(runs):
            run_rows = [row for row in rows if get_run(row) == name and isinstance(row.get(column), int | float)]
            positions = (
                np.array([groups.index(get_group(row)) for row in run_rows]) + (index + 0.5) * 0.8 / len(runs) - 0.4
            )
            bars = axes.barh(positions, [row[column] / unit for row in run_rows], 0.8 / len(runs), label=name)
            axes.bar_label(bars, fmt=lambda x: f"{x:,.0f}" if x >= 100 else f"{x:.3g}", padding=2, fontsize=8)
        axes.set(xlabel=label, yticks=range(len(groups)), yticklabels=groups, ylim=(len(groups) - 0.5, -0.5))
        axes.margins(x=0.12)
    figure.axes[0].legend()
    return figure


def plot_scaling(rows: list[Row], title: str) -> Figure:
    """Plot a line per model, column count and run. tfm's are solid, and annotated with the speed-up."""
    lines: dict[tuple[str, str], list[Row]] = {}
    for row in sorted(rows, key=lambda row: row["rows"]):
        lines.setdefault((f"{row['model']}, {row['columns']} columns", row["run"]), []).append(row)
    subjects = list(dict.fromkeys(subject for subject, _ in lines))
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    for axes, (column, (label, unit)) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        for (subject, run), points in lines.items():
            xs, ys = [row["rows"] for row in points], [row[column] / unit for row in points]
            color = f"C{subjects.index(subject) if len(subjects) > 1 else list(lines).index((subject, run))}"
            axes.loglog(xs, ys, "o-" if run == TFM else "x--", color=color, label=f"{subject}: {run}")
            for row, point in zip(points, zip(xs, ys, strict=True), strict=True):
                if column == "seconds" and "speed_up" in row:
                    axes.annotate(f"{row['speed_up']:.1f}×", point, (6, -10), textcoords="offset points", color=color)
        counts = sorted({row["rows"] for row in rows})
        axes.set(xlabel="rows", ylabel=label)
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.set_xticks([], minor=True)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:,g}", minor_formatter="")
        axes.margins(x=0.1)
    figure.axes[1].legend(fontsize=8)
    return figure


def plot_results(rows: list[Row], title: str) -> Figure:
    is_sweep = len({row.get("rows") for row in rows}) > 1
    return (plot_scaling if is_sweep else plot_bars)(rows, title)
