"""The collectives that the stages need when a table's rows are sharded across ranks."""

from collections.abc import Iterator
from typing import Protocol

from torch import Tensor

from tfm_kernels.attention_state import AttentionState
from tfm_kernels.layers import DenseKV


class Ranks(Protocol):
    context_rows: int  # summed over all ranks

    def reduce_min(self, size: int) -> int:
        """Return the minimum of `size` over all ranks, so that all run the same steps."""

    def combine_states(self, partial: AttentionState) -> Tensor:
        """Return the attention output of the same queries over every rank's keys."""

    def iterate_shards(self, local: DenseKV) -> Iterator[DenseKV]:
        """Yield each rank's KV shard. The next transfer overlaps the caller's computation."""
