"""A device's peak GEMM rate, the denominator of a network's utilization."""

import functools

import torch
import torch.nn.functional as F

from tfm import engine
from tfm.benchmark.measure import Call, benchmark_interleaved
from tfm.benchmark.records import Row
from tfm_kernels.layers import Linear


@functools.cache
@torch.no_grad()
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest GEMM among PyTorch's, oneDNN's and tfm's."""
    width = 1024 if device.type == "cpu" else 8192
    x = torch.randn(2048 if device.type == "cpu" else width, width, device=device, dtype=dtype)
    layer = Linear(x[:width].clone())
    backend = engine.create_backend(engine.choose_route(device, dtype), device, dtype)
    calls: dict[str, Call] = {"PyTorch": lambda: F.linear(x, layer.weight), "tfm": lambda: backend.linear(x, layer)}
    if device.type == "cpu" and torch.backends.mkldnn.is_available() and dtype == torch.float32:
        # PyTorch leaves fp32 to MKL, which does not use AVX-512 on AMD's processors.
        calls["oneDNN"] = lambda: torch.ops.mkldnn._linear_pointwise(x, layer.weight, None, "none", [], "none")
    timings = benchmark_interleaved(calls, device, repeats=15).values()
    return 2 * x.numel() * width / min(timing.seconds for timing in timings if timing is not None)


def compute_limit(row: Row, flops: int, device: torch.device, dtype: torch.dtype) -> Row:
    """Return tfm's share of the peak rate, and the speed-up if `flops` ran at that rate and all else took no time."""
    measure_peak_flops.cache_clear()  # the machine's speed drifts
    min_seconds = flops / measure_peak_flops(device, dtype)
    return {"share": min_seconds / row["tfm_seconds"], "max_speed_up": row["without_seconds"] / min_seconds}
