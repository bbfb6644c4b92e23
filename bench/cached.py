"""Small predictions on a cached context: the records `cached` and `int8` of `bench.cpu_records`."""

import contextlib
import functools
import time
from collections.abc import Iterator
from operator import methodcaller
from typing import Any
from unittest import mock

import torch
from sklearn import datasets
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import tfm
from tfm.benchmark import libraries, networks
from tfm.benchmark.measure import benchmark_interleaved
from tfm.benchmark.networks import Size
from tfm.benchmark.records import Row
from tfm.classifier import SHIPPED_CHECKPOINT
from tfm.engine.plans import LaunchPlan, StepCall
from tfm.models import Checkpoint
from tfm_kernels.specs import find_tensors

CPU = torch.device("cpu")
SIZE = Size(800, 64, 20)
TRAINED_TABICL = SHIPPED_CHECKPOINT.parents[2] / "tests" / "pretrain" / "causal-icl.safetensors"


def _find_unread_weights(arguments: dict[str, Any]) -> list[Tensor]:
    """Return the key and value weights of a step that skips that projection: one on cached KV, or a partial block."""
    projects_keys = "source" in arguments or "cells" in arguments or arguments.keys() == {"block", "x", "out"}
    block = arguments.get("block")
    return [] if block is None or projects_keys else find_tensors((block.key, block.value))


def _count_bytes_read(call: Any) -> int:
    """Return the bytes of weights and cached KV that the kernels of `call` read, counting each tensor once."""
    sizes: dict[int, int] = {}
    run = LaunchPlan.run

    def count_and_run(plan: LaunchPlan, backend: Any, step_call: StepCall) -> Any:
        read = [value for value in step_call.arguments.values() if isinstance(value, tuple)]
        unread = {x.data_ptr() for x in _find_unread_weights(step_call.arguments)}
        sizes.update({x.data_ptr(): x.nbytes for x in find_tensors(tuple(read)) if x.data_ptr() not in unread})
        return run(plan, backend, step_call)

    with mock.patch.object(LaunchPlan, "run", count_and_run):
        call()
    return sum(sizes.values())


def _measure_bandwidth() -> float:
    """Return the peak read bandwidth of main memory, in bytes per second."""
    data = torch.ones(2**27)
    backend = tfm.engine.create_backend(tfm.engine.Route("numba"), CPU, data.dtype)
    timings = benchmark_interleaved(
        {"sum": data.sum, "checksum": lambda: backend.checksum(data.chunk(64))}, CPU, 7
    ).values()
    return data.nbytes / min(timing.seconds for timing in timings if timing is not None)


@contextlib.contextmanager
def _time_network(library: str, estimator: Any) -> Iterator[list[float]]:
    """Accumulate the seconds spent inside the network, which excludes the library's preprocessing and ensembling."""
    # Replacing a method of tabicl's network would make it run block by block.
    is_tabicl = library == "tabicl"
    cls = type(estimator if is_tabicl else libraries.get_network(library, estimator))
    method = "_batch_forward_with_cache" if is_tabicl else "forward"
    original_method, seconds = getattr(cls, method), [0.0]

    @functools.wraps(original_method)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        start = time.perf_counter()
        result = original_method(*arguments, **keywords)
        seconds[0] += time.perf_counter() - start
        return result

    with mock.patch.object(cls, method, wrapper):
        yield seconds


def _measure_overhead_fraction(library: str, estimator: Any, call: Any) -> float:
    with _time_network(library, estimator) as inside:
        start = time.perf_counter()
        for _ in range(5):
            call()
        return 1 - inside[0] / (time.perf_counter() - start)


def measure_predictions() -> Iterator[Row]:
    for library in libraries.LIBRARY_MODELS:
        pair = networks.EstimatorPair.create(library, SIZE, CPU, cached=True).fit()
        estimator, bandwidth = pair.accelerated, _measure_bandwidth()
        for rows in (1, 8, 64):
            predict = functools.partial(estimator.predict_proba, pair.queries[:rows])
            yield {
                "library": library,
                "rows": rows,
                **pair.measure(methodcaller("predict_proba", pair.queries[:rows]), 15 if rows < 64 else 5),
                "floor_seconds": _count_bytes_read(predict) / bandwidth,
                "preprocessing_share": _measure_overhead_fraction(library, estimator, predict),
            }


@torch.inference_mode()
def measure_int8() -> Iterator[Row]:
    for path in (SHIPPED_CHECKPOINT, TRAINED_TABICL):
        model = Checkpoint.load(path).model.float()
        for name in ("iris", "wine", "breast_cancer"):
            x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
            splits = train_test_split(StandardScaler().fit_transform(x).astype("float32"), y, random_state=0)
            x_context, x_query, labels, query_labels = map(torch.as_tensor, splits)
            context = model.encode_context(x_context, labels)
            quantized = context.to(torch.int8)
            exact, rounded = (model.predict(ctx, x_query)[:, : y.max() + 1].softmax(-1) for ctx in (context, quantized))
            yield {
                "checkpoint": type(model).__name__,
                "table": name,
                "bytes_share": quantized.nbytes / context.nbytes,
                "largest_difference": float((exact - rounded).abs().max()),
                "changed_predictions": f"{int((exact.argmax(-1) != rounded.argmax(-1)).sum())} of {len(query_labels)}",
            }
