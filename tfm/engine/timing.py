"""Wall-clock timing on any device."""

import time
from collections.abc import Callable
from typing import Any

import torch


def synchronize(device: torch.device) -> None:
    """Wait for all streams of `device`, which need not be the current device."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def time_call(call: Callable[[], Any], device: torch.device, call_count: int = 1) -> tuple[float, Any]:
    """Return the mean seconds of `call_count` consecutive calls, and the last result."""
    synchronize(device)
    start_time = time.perf_counter()
    for _ in range(call_count):
        result = call()
    synchronize(device)
    return (time.perf_counter() - start_time) / call_count, result
