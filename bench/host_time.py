"""Measures the GPU path's host time per prediction, without a GPU: `python -m bench.host_time`.

Run it with a stub of libcuda whose launches return immediately. Triton compiles and launches as usual, on CPU tensors.
"""

import statistics
import timeit
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton

import tfm
from bench.launches import CPU, simulate_cuda_autocast
from bench.pages import RESULTS
from tfm.benchmark import networks, records
from tfm.benchmark.networks import Size
from tfm.cli.common import print_output
from tfm.engine import graph_pool, routes
from tfm.engine.selector import KernelSelector
from tfm.engine.self_test import SelfTestResult
from tfm.engine.triton_backend import TritonBackend

SIZE = Size(3000, 16, 20)


class _NoOpPool(graph_pool.GraphPool):
    """Its graphs replay nothing."""

    def capture(self, function: Callable[[], Any]) -> tuple[Any, Any]:
        with mock.patch.object(torch, "empty", torch.zeros):  # no replay will overwrite the result of these inputs
            return SimpleNamespace(replay=lambda: None), function()

    def order_after_last_replay(self) -> Any:
        return nullcontext()


def _time_prediction(model: Any, context: tfm.Context, x: torch.Tensor) -> float:
    return statistics.median(timeit.repeat(lambda: model.predict(context, x), number=1, repeat=2000))


def _measure_rows() -> Iterator[records.Row]:
    model: Any = networks.create_nano_model("nano-tabicl", CPU)
    x, y = networks.create_random_table(SIZE, CPU)
    context = model.encode_context(x[: SIZE.context_rows], y)
    for rows in (1, 16):
        eager_seconds = _time_prediction(model, context, x[-rows:])
        with mock.patch.dict(graph_pool.POOL_CLASSES, cpu=_NoOpPool), tfm.ops.trace() as steps:
            graph_seconds = _time_prediction(model, context, x[-rows:])
        assert steps["cuda_graph"] > 1900
        yield {"rows": rows, "eager_seconds": eager_seconds, "graph_seconds": graph_seconds}


def _allocate_zeros(backend: TritonBackend, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
    """No kernel writes its output, and uninitialized logits would fail the runner's comparison."""
    allocate = torch.zeros if shape[-1] <= 10 else torch.empty
    return allocate(shape, dtype=dtype or backend.dtype)


def main() -> None:
    with (
        tfm.backend("auto"),
        simulate_cuda_autocast(torch.bfloat16),
        mock.patch.dict(routes.DEVICE_KERNELS, cpu="triton"),
        mock.patch.object(KernelSelector, "_get_self_test", lambda *_, **__: SelfTestResult(True, "nothing runs")),
        mock.patch.object(TritonBackend, "empty", _allocate_zeros),
        mock.patch.object(TritonBackend, "checksum", lambda *x: TritonBackend.compute_checksum_in_one_pass(*x)[:0]),
    ):
        rows = list(_measure_rows())
    print_output(records.format_table(rows))
    method = (
        f"NanoTabICL's predict on {SIZE.context_rows:,} × {SIZE.columns} under autocast, Triton {triton.__version__}"
    )
    path = RESULTS / f"cpu-{records.get_machine_name(CPU)}-host-time.json"
    records.save(path, CPU, f"{method}, launches that do nothing", rows)


if __name__ == "__main__":
    main()
