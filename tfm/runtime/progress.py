"""Progress of a job: a model's call, or an estimator's `fit` or `predict` over all ensemble members.

A job is split among its network calls. Within each, the backend counts FLOPs against the network's `FlopModel`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tfm.engine import diagnostics, settings
from tfm.runtime.flop_model import FlopModel
from tfm.runtime.shapes import Shape

TOTAL = 10_000

Callback = Callable[[str, int, int], None]


class Job(NamedTuple):
    get_member_count: Callable[[], int]  # lazy, because `fit` determines it
    query_rows: int  # 0 if none or unknown


class Meter:
    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        self.job: Job | None = None
        self.stage = ""
        self.reported: int | None = None  # in this job
        self.done_fraction = 0.0  # of the job, by earlier calls
        self.call_fraction = 0.0
        self.flops = 0  # of the current call
        self.expected_flops = 0
        self.has_warned = False

    def report(self, fraction: float) -> None:
        done = min(int(fraction * TOTAL), TOTAL - 1)
        if self.reported is None or done > self.reported:
            self.reported = done
            self.callback(self.stage, done, TOTAL)

    def set_flops(self, flops: int) -> None:
        self.flops = flops
        if self.expected_flops:
            self.report(self.done_fraction + self.call_fraction * min(1.0, flops / self.expected_flops))
        elif self.job is None:
            self.warn_once()

    def warn_once(self) -> None:
        if self.reported is None and not self.has_warned:
            self.has_warned = True
            diagnostics.warn_at_user_line(
                "tfm.progress cannot show this call: it knows the total work only of tfm's own models, and of "
                "accelerated models of tabicl, sdm and tabpfn"
            )


@contextmanager
def progress(callback: Callback | None = None) -> Iterator[None]:
    """Show a progress bar with the remaining time for each job that this thread runs on tfm.

    Args:
        callback: Called as `callback(stage, done, total)` instead. `done` is FLOP-weighted and monotonic per job.

    On a GPU this counts enqueued work, so it runs ahead of the device.
    """
    if callback is not None:
        with settings.override("progress", Meter(callback)):
            yield
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), refresh_per_second=2, speed_estimate_period=600) as bars:
        task = bars.add_task("starting", total=None)

        def update_bar(stage: str, done: int, total: int) -> None:
            if done == 0:
                bars.reset(task, total=total)
            bars.update(task, description=stage, completed=done)

        with settings.override("progress", Meter(update_bar)):
            yield


def is_enabled() -> bool:
    return settings.current.progress is not None


@contextmanager
def track_job(get_member_count: Callable[[], int] = lambda: 1, query_rows: int = 0) -> Iterator[None]:
    """Track a job. A nested job counts as part of the outer one."""
    meter = settings.current.progress
    if meter is None or meter.job is not None:
        yield
        return
    meter.job, meter.reported, meter.done_fraction = Job(get_member_count, query_rows), None, 0.0
    try:
        yield
        if meter.reported is not None:
            meter.callback(meter.stage, TOTAL, TOTAL)
    finally:
        meter.job = None


@contextmanager
def track_network_call(flop_model: FlopModel, shape: Shape) -> Iterator[None]:
    meter = settings.current.progress
    if meter is None or meter.expected_flops:
        yield
        return
    with track_job(lambda: shape.tables):
        get_member_count, query_rows = meter.job
        row_fraction = min(1.0, shape.query_rows / query_rows) if query_rows and shape.query_rows else 1.0
        meter.call_fraction = row_fraction * shape.tables / max(1, get_member_count())
        meter.stage, meter.flops, meter.expected_flops = "layers", 0, max(1, flop_model.count_flops(shape))
        try:
            meter.report(meter.done_fraction)
            yield
        finally:
            meter.done_fraction += meter.call_fraction
            meter.expected_flops = 0


def enter_stage(stage: str) -> None:
    if (meter := settings.current.progress) is not None:
        meter.stage = stage


def add_expected_flops(flops: int) -> None:
    """Account for work that a plan recomputes."""
    if (meter := settings.current.progress) is not None and meter.expected_flops:
        meter.expected_flops += flops
