"""Captures CUDA graphs into one memory pool for each device, and serializes their replays."""

import functools
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tfm_kernels.fallback import FallbackReason


@dataclass(eq=False)
class Graph:
    cuda_graph: Any
    inputs: list[Tensor]
    output: Tensor
    steps: Counter[str]  # the trace counts of one replay


class GraphPool:
    """The graphs of one device. They share their memory, so only one runs at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        self.fallbacks: Counter[FallbackReason] = Counter()
        self.captured_bytes = 0  # since the pool was last empty
        self._last_replay: tuple[Any, Any] = None, None  # its stream, and an event after it

    @property
    def reserved_bytes(self) -> int:
        """PyTorch releases a pool's memory with its last graph."""
        return self.captured_bytes if self.graphs else 0

    @functools.cached_property
    def _capture_stream(self) -> torch.cuda.Stream:
        # PyTorch reuses pooled streams, each with one cuBLAS workspace. High-priority ones are rarely shared.
        return torch.cuda.Stream(self.device, priority=-1)

    def capture[Result](self, function: Callable[[], Result]) -> tuple[Any, Result]:
        """Unlike `torch.cuda.graph`, this neither synchronizes the device nor empties the allocator's cache."""
        other_graph, cuda_graph = next(iter(self.graphs), None), torch.cuda.CUDAGraph()
        bytes_outside = torch.cuda.memory_reserved(self.device) - self.reserved_bytes
        with torch.cuda.stream(self._capture_stream):
            # In a stricter mode, the garbage collection of another graph would invalidate the capture.
            cuda_graph.capture_begin(
                other_graph.cuda_graph.pool() if other_graph else None, capture_error_mode="relaxed"
            )
            try:
                result = function()
            finally:
                cuda_graph.capture_end()
        self.captured_bytes = max(self.reserved_bytes, torch.cuda.memory_reserved(self.device) - bytes_outside)
        return cuda_graph, result

    @contextmanager
    def order_after_last_replay(self) -> Iterator[None]:
        stream, (last_stream, event) = torch.cuda.current_stream(self.device), self._last_replay
        if event is None:
            event = torch.cuda.Event()
        elif stream != last_stream:
            stream.wait_event(event)
        try:
            yield
        finally:
            event.record(stream)
            self._last_replay = stream, event


POOL_CLASSES: dict[str, type[GraphPool]] = {"cuda": GraphPool}  # by device type
pools: dict[torch.device, GraphPool] = {}


def describe_pools() -> list[str]:
    """Return lines for `tfm.explain`."""
    lines = []
    for device, pool in pools.items():
        lines.append(f"{len(pool.graphs)} CUDA graphs on {device}, in {pool.reserved_bytes / 2**20:,.0f} MiB")
        lines += [f"{count} calls were not captured: {reason}" for reason, count in pool.fallbacks.items()]
    return lines
