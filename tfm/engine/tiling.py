"""Splits work into tiles that fit the cache or the memory limit."""

import itertools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

TileIndex = tuple[slice, ...]


def count_tokens(x: Tensor) -> int:  # x [..., channels]
    return x.shape[:-1].numel()


def get_slice_length(length: int, max_size: int) -> int:
    return math.ceil(length / math.ceil(length / max(max_size, 1))) if length else 0


def split_range(length: int, max_size: int) -> list[slice]:
    """Return the fewest slices of at most `max_size` that cover `length`, all of about equal size."""
    step = max(1, get_slice_length(length, max_size))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def split_into_tiles(shape: Sequence[int], max_size: int) -> Iterator[TileIndex]:
    """Cover `shape` with tiles of at most `max_size` elements, splitting the leading dimensions first."""
    if 0 < math.prod(shape) <= max_size:
        return iter([tuple(slice(0, size) for size in shape)])
    dim_slices = []
    for size in reversed(shape):
        dim_slices.append(split_range(size, max_size))
        max_size //= max(size, 1)
    return itertools.product(*reversed(dim_slices))


def group_by_bytes(tensors: Sequence[Tensor], min_bytes: int) -> Iterator[Sequence[Tensor]]:
    """Yield groups of consecutive tensors. Each but the last holds at least `min_bytes`."""
    start = n_bytes = 0
    for end, tensor in enumerate(tensors, start=1):
        n_bytes += tensor.nbytes
        if n_bytes >= min_bytes or end == len(tensors):
            yield tensors[start:end]
            start, n_bytes = end, 0
