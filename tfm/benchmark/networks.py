"""Whole-network benchmarks: tfm's models against their reference, and each library with and without tfm."""

import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import tfm
from tfm.benchmark import libraries, rates
from tfm.benchmark.measure import Call, Timing, benchmark_interleaved, measure_peak_memory
from tfm.benchmark.records import Row
from tfm.benchmark.weights import build_seeded
from tfm.engine import settings
from tfm.engine.memory import get_free_bytes, require_memory
from tfm.models import NanoTabICL, NanoTabPFN
from tfm.runtime.flop_model import FlopModel
from tfm.runtime.networks import Network
from tfm.runtime.shapes import Shape

TFM = "tfm"
NANO_MODELS = {"nano-tabicl": NanoTabICL, "nano-tabpfn": NanoTabPFN}
STOCK_CELL_COPIES = 10  # peak number of live [rows, columns, width] tensors in an unfused network


class Size(NamedTuple):
    context_rows: int
    query_rows: int
    columns: int

    @classmethod
    def from_rows(cls, rows: int, columns: int) -> "Size":
        """Split `rows` into 80% context and 20% queries."""
        query_rows = max(1, rows // 5)
        return cls(rows - query_rows, query_rows, columns)

    @property
    def rows(self) -> int:
        return self.context_rows + self.query_rows

    def __str__(self) -> str:
        return f"{self.context_rows:,}+{self.query_rows:,} × {self.columns:,}"


DEFAULT_SIZES = {"cpu": Size.from_rows(1000, 20), "cuda": Size.from_rows(25_000, 100)}  # of `tfm bench`


def get_default_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def compute_max_difference(actual: Any, expected: Any) -> float:
    return float((torch.as_tensor(actual).float() - torch.as_tensor(expected).float()).abs().max())


def create_random_table(size: Size, device: torch.device, classes: int = 2) -> tuple[Tensor, Tensor]:
    require_memory(device, 4 * size.rows * (size.columns + 4))
    x = torch.randn(size.rows, size.columns, device=device, generator=torch.Generator(device).manual_seed(0))
    return x, x[: size.context_rows, 0].argsort().argsort() * classes // size.context_rows


def wrap_autocast(call: Call, device: torch.device, dtype: torch.dtype, backend: str | None = None) -> Call:
    """Wrap `call` in inference mode and, for a 16-bit `dtype`, autocast, which is how the libraries run.

    No context is cached, so each repeat costs what a single call does.
    """

    def wrapped() -> Any:
        # Even a disabled `autocast` sets the dtype, which a library that enables autocast would inherit.
        precision = nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
        with torch.inference_mode(), precision, settings.override("reuses_contexts", False):
            if backend is None:
                return call()
            with tfm.backend(backend):
                return call()

    return wrapped


def guard_memory(call: Call, size: Size, device: torch.device, dtype: torch.dtype) -> Call:
    """Make `call` raise `MemoryError` if an unfused network would exceed free RAM, where Linux would kill it."""

    def wrapped() -> Any:
        required_bytes = STOCK_CELL_COPIES * size.rows * (size.columns + 4) * 128 * dtype.itemsize
        if device.type == "cpu" and required_bytes > get_free_bytes(device):
            raise MemoryError
        return call()

    return wrapped


def tabulate_timings(timings: Mapping[str, Timing | None], size: Size) -> dict[str, Row]:
    """Return a row per call. tfm's has its speed-up over the fastest other call, and its error against the first."""
    others = [timing for name, timing in timings.items() if name != TFM and timing is not None]
    rows: dict[str, Row] = {}
    for name, timing in timings.items():
        row = rows[name] = {"run": name, "seconds": "out of memory" if timing is None else timing.seconds}
        if timing is None:
            continue
        row |= {} if timing.peak_bytes is None else {"peak_bytes": timing.peak_bytes}
        row |= {"first_call_seconds": timing.first_seconds, "rows_per_second": size.rows / timing.seconds}
        if name == TFM and others:
            row["speed_up"] = min(other.seconds for other in others) / timing.seconds
            row["error"] = compute_max_difference(timing.result, others[0].result)
    return rows


def compare_calls(
    calls: Mapping[str, Call], size: Size, device: torch.device, repeats: int, memory: bool = True, **labels: str
) -> list[Row]:
    """Measure memory in a call of its own, since the first may also run self-tests."""
    timings = benchmark_interleaved(calls, device, repeats)
    for name, timing in timings.items():
        if memory and timing is not None:
            timings[name] = timing._replace(peak_bytes=measure_peak_memory(calls[name], device))
    return [{**labels, "table": str(size)} | row for row in tabulate_timings(timings, size).values()]


def measure_speed_up(
    baseline: Call, accelerated: Call, device: torch.device, repeats: int, with_error: bool = False
) -> Row:
    without, with_tfm = benchmark_interleaved({"baseline": baseline, TFM: accelerated}, device, repeats).values()
    if without is None or with_tfm is None:
        raise torch.OutOfMemoryError("one of the two calls ran out of memory")
    row: Row = {"without_seconds": without.seconds, "tfm_seconds": with_tfm.seconds}
    row["speed_up"] = without.seconds / with_tfm.seconds
    return row | ({"error": compute_max_difference(with_tfm.result, without.result)} if with_error else {})


class EstimatorPair(NamedTuple):
    """Two equal estimators, of which tfm never touches one, and a table."""

    original: Any
    accelerated: Any
    context: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    device: torch.device

    @classmethod
    def create(cls, library: str, size: Size, device: torch.device, cached: bool = False) -> "EstimatorPair":
        return cls.from_estimators(*create_library_pair(library, device, released=False, cached=cached), size, device)

    @classmethod
    def from_estimators(cls, original: Any, accelerated: Any, size: Size, device: torch.device) -> "EstimatorPair":
        x, y = create_random_table(size, device)
        context, queries, labels = (tensor.cpu().numpy() for tensor in (*x.split(size[:2]), y))
        return cls(original, accelerated, context, labels, queries, device)

    def fit(self) -> "EstimatorPair":
        for estimator in (self.original, self.accelerated):
            estimator.fit(self.context, self.labels)
        return self

    def fit_and_predict(self, estimator: Any) -> Any:
        return estimator.fit(self.context, self.labels).predict_proba(self.queries)

    def measure(self, run: Callable[[Any], Any], repeats: int, with_error: bool = False) -> Row:
        """Time `run(estimator)` for both, each at its own precision."""
        baseline, candidate = (wrap_autocast(functools.partial(run, x), self.device, torch.float32) for x in self[:2])
        return measure_speed_up(baseline, candidate, self.device, repeats, with_error)


def add_utilization(
    rows: list[Row], network: Network, size: Size, device: torch.device, dtype: torch.dtype
) -> list[Row]:
    """Add `share` to each row: its FLOP/s as a fraction of the device's peak GEMM rate."""
    flops = FlopModel.from_network(network).count_flops(Shape(1, size.rows, size.context_rows, size.columns))
    min_seconds = flops / rates.measure_peak_flops(device, dtype)
    for row in rows:
        if isinstance(row["seconds"], float):
            row["share"] = min_seconds / row["seconds"]
    return rows


def create_nano_calls(model: nn.Module, size: Size, device: torch.device, dtype: torch.dtype) -> dict[str, Call]:
    x, y = create_random_table(size, device)
    return {
        "reference": guard_memory(wrap_autocast(lambda: model(x, y), device, dtype, "reference"), size, device, dtype),
        TFM: wrap_autocast(lambda: model(x, y), device, dtype),
    }


def create_nano_model(name: str, device: torch.device) -> nn.Module:
    return build_seeded(NANO_MODELS[name]).to(device)


def create_peer_networks(device: torch.device) -> dict[str, nn.Module]:
    """Create TabICLv2's network in sdm, in tabicl, and on tfm with sdm's weights."""
    stock = libraries.create_sdm_network().to(device)
    return {
        "sdm": stock,
        "tabicl": libraries.create_tabicl_network().to(device),
        TFM: tfm.accelerate(copy.deepcopy(stock)),
    }


def get_network_spec(model: Any) -> Network:
    """Return the spec of a nano model, or of the peer networks."""
    if isinstance(model, nn.Module):
        return model.describe()  # type: ignore[operator]
    from tfm.adapters.sdm.specs import extract_network_spec

    return extract_network_spec(model["sdm"])


def create_peer_calls(
    networks: Mapping[str, nn.Module], size: Size, device: torch.device, dtype: torch.dtype
) -> dict[str, Call]:
    x, y = create_random_table(size, device, classes=10)

    def create_call(name: str) -> Call:
        library = "tabicl" if name == "tabicl" else "sdm"
        run = wrap_autocast(lambda: libraries.call_network(library, networks[name], x, y), device, dtype)
        return run if name == TFM else guard_memory(run, size, device, dtype)

    return {name: create_call(name) for name in networks}


def create_library_pair(library: str, device: torch.device, released: bool, cached: bool = False) -> tuple[Any, Any]:
    original, accelerated = (libraries.create_estimator(library, device, released, cached=cached) for _ in range(2))
    tfm.accelerate(libraries.get_patch_target(accelerated))
    return original, accelerated
