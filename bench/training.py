"""One training step without the optimizer, with tfm and without: its time, its memory and its gradients."""

import copy
import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tfm
from tfm.adapters.network_calls import create_flop_model
from tfm.benchmark import libraries, rates
from tfm.benchmark.measure import benchmark_interleaved, measure_peak_memory
from tfm.benchmark.records import Row
from tfm.benchmark.weights import build_seeded
from tfm.engine.timing import time_call
from tfm.models import TabularModel
from tfm.runtime.flop_model import FlopModel
from tfm.runtime.shapes import Shape

LONG_SECONDS = 10  # a longer step is timed three times, including the call that measures its memory
MODELS: dict[str, Callable[[], nn.Module]] = {
    "NanoTabICL": functools.partial(build_seeded, tfm.models.NanoTabICL),
    "NanoTabPFN": functools.partial(build_seeded, tfm.models.NanoTabPFN),
    "tabicl": libraries.create_tabicl_network,
}


class Batch(NamedTuple):
    tables: int
    rows: int
    columns: int

    @property
    def context_rows(self) -> int:
        return 4 * self.rows // 5

    def __str__(self) -> str:
        return f"{self.tables} of {self.rows:,} × {self.columns}"


BATCHES = (Batch(32, 50, 2), Batch(4, 1024, 50), Batch(1, 5000, 20))


def compute_gradients(model: Callable[..., Tensor], backend: str, dtype: torch.dtype, x: Tensor, y: Tensor) -> None:
    context_rows = Batch(*x.shape).context_rows
    with tfm.backend(backend), torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
        loss = F.cross_entropy(model(x, y[:, :context_rows]).flatten(0, 1), y[:, context_rows:].flatten().long())
    loss.backward()


def _flatten_gradients(model: nn.Module) -> Tensor:
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def _count_forward_flops(model: nn.Module, batch: Batch) -> int:
    flop_model = (
        FlopModel.from_network(model.describe()) if isinstance(model, TabularModel) else create_flop_model(model)
    )
    return flop_model.count_flops(Shape(batch.tables, batch.rows, batch.context_rows, batch.columns))


def measure_step(
    name: str, batch: Batch, device: torch.device, dtype: torch.dtype = torch.float32, compiles: bool = False
) -> Row:
    """The peaks leave out the memory of the weights and of their accumulated gradients."""
    stock = MODELS[name]().to(device).train()
    accelerated = tfm.accelerate(copy.deepcopy(stock))
    for weight in stock.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    generator = torch.Generator().manual_seed(0)
    x, y = torch.randn(batch, generator=generator), torch.randint(2, batch[:2], generator=generator)
    inputs: dict[str, Any] = {"dtype": dtype, "x": x.to(device), "y": y.to(device, torch.float32)}
    models: dict[str, tuple[Any, str]] = {
        "without": (stock, "reference"),
        "tfm": (accelerated, "triton" if device.type == "cuda" else "auto"),
    }
    if compiles:
        models["compiled"] = torch.compile(copy.deepcopy(stock)), "reference"
    calls = {run: functools.partial(compute_gradients, *arguments, **inputs) for run, arguments in models.items()}
    row: Row = {"model": name, "tables": str(batch)}
    for run in calls if x.is_cuda else ["tfm"]:  # compiling and self-tests
        calls[run]()
    peaks, seconds = {}, {}
    for run in ("without", "tfm"):
        models[run][0].zero_grad(set_to_none=False)
        seconds[run], peaks[run] = time_call(functools.partial(measure_peak_memory, calls[run], device), device)
    expected = _flatten_gradients(stock)
    error = float((_flatten_gradients(accelerated) - expected).norm() / expected.norm())
    if x.is_cuda or seconds["without"] < LONG_SECONDS:  # the profiler slows a short step down
        timings = benchmark_interleaved(calls, device, repeats=7)
        seconds = {run: timing.seconds for run, timing in timings.items() if timing is not None}
    else:  # in the order A B B A A B, so that a steady drift in machine speed affects both about equally
        samples = {run: [value] for run, value in seconds.items()}
        for run in ("tfm", "without", "without", "tfm"):
            samples[run].append(time_call(calls[run], device)[0])
        seconds = {run: statistics.median(values) for run, values in samples.items()}
    row |= {f"{run}_seconds": value for run, value in seconds.items()}
    row["speed_up"] = seconds["without"] / seconds["tfm"]
    # The backward pass has two products for each of the forward pass. Recomputed ones do not count.
    row |= rates.compute_limit(row, 3 * _count_forward_flops(accelerated, batch), device, dtype)
    return row | {f"{run}_peak_bytes": value for run, value in peaks.items()} | {"error": error}


def measure_steps() -> Iterator[Row]:
    for name in MODELS:
        for batch in BATCHES:
            yield measure_step(name, batch, torch.device("cpu"))
