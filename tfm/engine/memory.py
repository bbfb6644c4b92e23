"""Free device memory, and the memory limit of a call."""

import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tfm.engine import modes, process_memory, settings
from tfm.engine.graph_pool import pools

DEFAULT_LIMIT = 2 * 2**30
MAX_UNCHECKED_BYTES = 64 * 2**20  # bytes; below this, querying free memory costs more than it can save
TYPICAL_WIDTH = 128  # typical channels per cell, to estimate a job's size from its token count
HUGE_PAGE_BYTES = 2 * 2**20

cache_clearers: list[Callable[[], object]] = []  # each frees tensors that are only cached


@functools.cache
def _load_madvise() -> Any:
    return ctypes.CDLL(None).madvise


def request_huge_pages(tensor: Tensor) -> Tensor:
    """Request transparent huge pages for a new tensor, as NumPy does. Page faults can take a sixth of a call."""
    if tensor.nbytes >= 2 * HUGE_PAGE_BYTES and sys.platform == "linux":
        start = tensor.data_ptr() - tensor.data_ptr() % mmap.PAGESIZE
        _load_madvise()(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_HUGEPAGE)
    return tensor


def get_free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unreserved, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
        used = torch.cuda.memory_allocated(device) + (pools[device].reserved_bytes if device in pools else 0)
        return max(0, min(unreserved + torch.cuda.memory_reserved(device), allowed) - used)
    return process_memory.get_available_bytes() if device.type == "cpu" else 2**63


def get_memory_limit(device: torch.device, dtype: torch.dtype, token_count: int) -> int:
    """Return the thread's memory limit, or else the default for a job of about `token_count` tokens."""
    if settings.current.memory_limit is not None:
        return settings.current.memory_limit
    if token_count * TYPICAL_WIDTH * dtype.itemsize <= MAX_UNCHECKED_BYTES or modes.is_capturing(device):
        return DEFAULT_LIMIT
    half_free = max(get_free_bytes(device) // 2, MAX_UNCHECKED_BYTES)
    # A power of two, so that small changes in free memory change neither the tiling nor the result's bits.
    limit = 1 << (half_free.bit_length() - 1)
    # A GPU is assumed dedicated, and streaming would repeat two of the three cell steps. Main memory is shared.
    return limit if device.type == "cuda" else min(DEFAULT_LIMIT, limit)


def clear_tensor_caches() -> None:
    for clear in cache_clearers:
        clear()


def require_memory(device: torch.device, required_bytes: int) -> None:
    if required_bytes <= MAX_UNCHECKED_BYTES or modes.is_capturing(device):
        return
    if required_bytes <= get_free_bytes(device):
        return
    clear_tensor_caches()
    if required_bytes > (free_bytes := get_free_bytes(device)):
        raise torch.OutOfMemoryError(
            f"this job needs about {required_bytes:,} bytes of memory on {device}, and {free_bytes:,} are free. "
            "Use fewer rows or tables at a time, 16-bit precision, or a lower tfm.memory_limit"
        )
