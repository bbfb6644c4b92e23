"""The jobs of `tfm bench`: one model with and without tfm, at fixed table sizes or with doubling row counts."""

import functools
import importlib.util
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tfm
from tfm.benchmark import libraries, networks
from tfm.benchmark.isolation import Job
from tfm.benchmark.measure import Call, benchmark_interleaved
from tfm.benchmark.networks import TFM, Size
from tfm.benchmark.records import Row

SKIPPED = "skipped"
REPEATED_SECONDS = 3.0  # repeat a call until its total time reaches this; one longer sample is stable enough
WARM_UP = Size.from_rows(40, 3)
# Below this rate of PyTorch's fp32 matmul, the default table's row count shrinks in proportion.
FULL_SIZE_FLOP_RATE = 200e9


@dataclass(frozen=True)
class Request:
    model: str
    sizes: tuple[Size, ...]  # with a budget, the first of each sweep
    device: torch.device
    dtype: torch.dtype | None  # None keeps the library's default
    repeats: int
    released: bool
    budget: float | None  # seconds
    baseline_limit: float
    forecasts: bool = False  # whether a large table's job follows one that estimates its time and memory


class _Workload(NamedTuple):
    weights: str
    create_calls: Callable[[Size], Mapping[str, Call]]
    network: Any = None  # the spec for counting FLOPs, if available
    accelerated: Any = None  # what `tfm.estimate_time` takes, if available


def choose_default_size(device: torch.device) -> Size:
    """Return the default table, with fewer rows on a slow or busy CPU."""
    default = networks.DEFAULT_SIZES[device.type]
    if device.type != "cpu":
        return default
    x = torch.randn(1024, 1024)
    timing: Any = benchmark_interleaved({"matmul": lambda: x @ x}, device, repeats=9)["matmul"]
    share = min(1.0, 2 * 1024**3 / timing.seconds / FULL_SIZE_FLOP_RATE)
    return Size.from_rows(max(100, int(round(share * default.rows, -2))), default.columns)


def get_required_packages(model: str) -> list[str]:
    if model in networks.NANO_MODELS:
        return []
    return (
        ["sdm", "tabicl"] if model == "peers" else ["sdm" if model in libraries.SDM_MODELS else model.partition("-")[0]]
    )


def find_installed_models() -> list[str]:
    found = [model for model in ("tabicl", "sdm", "kumo") if importlib.util.find_spec(get_required_packages(model)[0])]
    if (tabpfn := importlib.util.find_spec("tabpfn")) is None:
        return found
    has_v3_5 = any(Path(str(tabpfn.origin)).parent.glob("architectures/tabpfn_v3_5*"))
    return [*found, "tabpfn-v3_5" if has_v3_5 else "tabpfn-v3"]


def _create_library_workload(request: Request, released: bool) -> _Workload:
    device, dtype = request.device, request.dtype or torch.float32
    estimators = networks.create_library_pair(request.model, device, released)

    def create_calls(size: Size) -> Mapping[str, Call]:
        pair = networks.EstimatorPair.from_estimators(*estimators, size, device)
        stock, ours = (
            networks.wrap_autocast(functools.partial(pair.fit_and_predict, x), device, dtype) for x in estimators
        )
        return {"stock": networks.guard_memory(stock, size, device, dtype), TFM: ours}

    create_calls(WARM_UP)["stock"]()  # the estimators load their weights here
    return _Workload(
        "the released checkpoint" if released else "seeded weights",
        create_calls,
        accelerated=libraries.get_patch_target(estimators[1]),
    )


def _create_workload(request: Request) -> _Workload:
    model, device = request.model, request.device
    if model in networks.NANO_MODELS or model == "peers":
        dtype = request.dtype or networks.get_default_dtype(device)
        instance: Any = (
            networks.create_peer_networks(device) if model == "peers" else networks.create_nano_model(model, device)
        )
        factory = networks.create_peer_calls if model == "peers" else networks.create_nano_calls
        return _Workload(
            "seeded weights",
            lambda size: factory(instance, size, device, dtype),
            networks.get_network_spec(instance),
            None if model == "peers" else instance,
        )
    if not request.released:
        return _create_library_workload(request, released=False)
    try:
        return _create_library_workload(request, released=True)
    except Exception as error:  # offline, or license not accepted: the exception type depends on the library
        weights = f"seeded weights; the released ones could not be loaded ({type(error).__name__})"
        return _create_library_workload(request, released=False)._replace(weights=weights)


def _should_repeat(run: str, first_seconds: float, samples: list[float]) -> bool:
    """A baseline's long first call is its only sample. tfm's never is, since it may compile."""
    return (sum(samples) or (0 if run == TFM else first_seconds)) < REPEATED_SECONDS


class _Sweep:
    def __init__(self, request: Request) -> None:
        self.request = request
        self.history: dict[str, list[tuple[Size, float]]] = {}  # by run
        self.deadline = math.inf

    @functools.cached_property
    def workload(self) -> _Workload:
        workload = _create_workload(self.request)
        for call in workload.create_calls(WARM_UP).values():
            call()
        return workload

    def estimate_seconds(self, run: str, size: Size) -> float:
        """Extrapolate the last time of `run`. The exponent in rows is fitted to the last two sizes, within [1, 2]."""
        earlier = self.history.get(run, [])[-2:]
        if not earlier:
            return 0.0
        (first_size, first), (last_size, last) = earlier[0], earlier[-1]
        exponent = 2.0
        if first_size.rows < last_size.rows and first_size.columns == last_size.columns:
            exponent = min(2.0, max(1.0, 0.2 + math.log(last / first) / math.log(last_size.rows / first_size.rows)))
        return last * (size.rows / last_size.rows) ** exponent * max(1.0, size.columns / last_size.columns)

    def estimate_finish_time(self, size: Size) -> float:
        """Return when tfm's first call and one sample would end, on the monotonic clock."""
        return time.monotonic() + 2 * self.estimate_seconds(TFM, size)

    def measure_rows(self, size: Size) -> list[Row]:
        request, workload = self.request, self.workload
        calls = workload.create_calls(size)
        time_limit = min(request.baseline_limit, self.deadline - self.estimate_finish_time(size))
        selected = {run: calls[run] for run in calls if run == TFM or self.estimate_seconds(run, size) <= time_limit}
        timings = benchmark_interleaved(selected, request.device, request.repeats, _should_repeat, measures_memory=True)
        for run, timing in timings.items():
            if timing is not None:
                self.history.setdefault(run, []).append((size, timing.seconds))
        if timings[TFM] is None:
            self.deadline = 0.0
        labels = {"model": request.model, "weights": workload.weights, "table": str(size), "rows": size.rows}
        by_run = {run: {"run": run, "seconds": SKIPPED} for run in calls} | networks.tabulate_timings(timings, size)
        rows = [labels | {"columns": size.columns} | row for row in by_run.values()]
        if workload.network is None:
            return rows
        dtype = request.dtype or networks.get_default_dtype(request.device)
        return networks.add_utilization(rows, workload.network, size, request.device, dtype)

    def forecast(self, size: Size) -> list[Row]:
        target = self.workload.accelerated
        if target is None:
            return []
        dtype = self.request.dtype or (
            torch.float32 if self.workload.network is None else networks.get_default_dtype(self.request.device)
        )
        row: Row = {"is_forecast": True, "weights": self.workload.weights, "table": str(size)}
        try:
            with torch.autocast(self.request.device.type, dtype, enabled=dtype != torch.float32):
                seconds, peak = tfm.estimate_time(target, *size), tfm.estimate_memory(target, *size)
        except ValueError as error:  # the table can be timed without a forecast
            return [row | {"failure": str(error)}]
        return [row | {"forecast_seconds": seconds, "forecast_bytes": peak}]

    def generate_sizes(self) -> Iterator[Size]:
        budget = self.request.budget
        if budget is None:
            yield from self.request.sizes
            return
        for first in self.request.sizes:
            self.history, self.deadline = {}, time.monotonic() + budget / len(self.request.sizes)
            for doublings in itertools.count():
                size = Size.from_rows(first.rows * 2**doublings, first.columns)
                if doublings and self.estimate_finish_time(size) > self.deadline:
                    break
                yield size


def create_jobs(request: Request) -> Iterator[Job]:
    """Yield a job per table. Run each before requesting the next: the sweep depends on the times so far."""
    logging.getLogger("tfm.compilation").disabled = True  # each library's worker would repeat the notice
    sweep, default = _Sweep(request), networks.DEFAULT_SIZES[request.device.type]
    for size in sweep.generate_sizes():
        if request.forecasts and (
            size.rows > default.rows or size.rows * size.columns > default.rows * default.columns
        ):
            yield f"forecast for {size}", functools.partial(sweep.forecast, size)
        yield str(size), functools.partial(sweep.measure_rows, size)
