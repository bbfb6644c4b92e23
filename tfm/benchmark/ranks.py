"""The per-rank benchmark of `tfm.distributed`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn

import tfm
from tfm.benchmark.measure import benchmark_interleaved, measure_peak_memory
from tfm.benchmark.networks import Size, create_random_table, wrap_autocast
from tfm.benchmark.records import Row
from tfm.distributed import BYTES_SENT


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def measure_ranks(model: nn.Module, size: Size, device: torch.device, dtype: torch.dtype, repeats: int) -> list[Row]:
    """Return one row per rank, gathered on every rank."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    x, y = create_random_table(size, device)
    context, queries, labels = (tensor.tensor_split(world_size)[rank].clone() for tensor in (*x.split(size[:2]), y))
    del x, y
    call = wrap_autocast(lambda: tfm.distributed.predict(model, context, labels, queries), device, dtype)
    with tfm.ops.trace() as steps:
        call()
    # No adaptive repeats, since every rank must make the same number of calls.
    timings = [benchmark_interleaved({"call": call}, device, 0)["call"] for _ in range(repeats)]
    seconds = sorted(timing.seconds for timing in timings if timing is not None)[repeats // 2]
    local_row = {"table": str(size), "rank": rank, "seconds": seconds, "rows_per_second": size.rows / seconds}
    rows: list[Row] = [{}] * world_size
    dist.all_gather_object(
        rows, local_row | {"peak_bytes": measure_peak_memory(call, device), "sent_bytes": steps[BYTES_SENT]}
    )
    return rows
