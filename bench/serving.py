"""The records `latency` and `service-memory` of `bench.cpu_records`: one fitted tabicl estimator under four threads."""

import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil
import torch

import tfm
from tfm.benchmark import libraries
from tfm.benchmark.records import Row
from tfm.engine.timing import time_call

THREAD_COUNT = 4
BATCH_SIZES = (1, 1, 1, 2, 3, 8, 16, 32)


class Service:
    def __init__(self, **options: Any) -> None:
        self.generator = np.random.default_rng(0)
        self.x = self.generator.normal(size=(500 + max(BATCH_SIZES), 10)).astype(np.float32)
        self.estimator = libraries.create_tabicl_estimator(n_estimators=1, device="cpu", **options)

    def fit(self) -> Any:
        return self.estimator.fit(self.x[-500:], self.x[-500:, 0] > 0)

    def start_with_tfm(self) -> None:
        tfm.accelerate(self.estimator)
        tfm.warm_up(self.fit(), self.x, max(BATCH_SIZES))

    def time_request(self, batch_size: int) -> float:
        return time_call(functools.partial(self.estimator.predict_proba, self.x[:batch_size]), torch.device("cpu"))[0]

    def send_requests(self, count: int, pool: ThreadPoolExecutor) -> list[float]:
        return list(pool.map(self.time_request, self.generator.choice(BATCH_SIZES, count)))


def measure_latency() -> Iterator[Row]:
    for run, thread_count in (("its cache", 1), ("tfm", 1), ("tfm", THREAD_COUNT)):
        service = Service(kv_cache=run != "tfm")
        (service.start_with_tfm if run == "tfm" else service.fit)()
        row: Row = {"run": run, "threads": thread_count, "first_seconds": service.time_request(1)}
        with ThreadPoolExecutor(thread_count) as pool:
            latencies = service.send_requests(200, pool)
        yield row | {f"p{rank}_seconds": float(np.percentile(latencies, rank)) for rank in (50, 90, 99)}


def measure_memory() -> Iterator[Row]:
    service = Service(sizes={"col_num_blocks": 1, "row_num_blocks": 1, "icl_num_blocks": 1})
    service.start_with_tfm()
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for request_count in range(2000, 10_001, 2000):
            service.send_requests(2000, pool)
            yield {"requests": request_count, "resident_bytes": psutil.Process().memory_info().rss}
