"""The sizes of a call, and the memory budget for its tokens."""

from typing import NamedTuple

from torch import Tensor

from tfm.engine import Backend
from tfm.engine.torch_backend import WORKSPACE_DIVISOR

MAX_SMALL_CELLS = 2048


class Shape(NamedTuple):
    tables: int
    rows: int
    context_rows: int  # among `rows`; 0 when the context is already encoded
    columns: int
    labelings: int = 1  # label sets per table; the column stage runs for each
    cached_rows: int = 0  # of an encoded context

    @classmethod
    def from_table(cls, x: Tensor, context_rows: int, labelings: int = 1) -> "Shape":  # x [tables, rows, columns]
        tables, rows, columns = x.shape
        return cls(tables, rows, context_rows, columns, labelings)

    @property
    def cells(self) -> int:
        return self.tables * self.rows * self.columns

    @property
    def is_small(self) -> bool:
        """Whether to skip the peak memory estimate, which would be needless and relatively slow."""
        return self.cells <= MAX_SMALL_CELLS and self.context_rows == 0

    @property
    def query_rows(self) -> int:
        return self.rows - self.context_rows


def check_sizes(context_rows: int, query_rows: int, columns: int, tables: int = 1) -> None:
    if min(context_rows, query_rows) < 0 or min(columns, tables) < 1:
        raise ValueError(f"sizes must be positive, got {context_rows=}, {query_rows=}, {columns=}, {tables=}")


def get_token_budget(backend: Backend) -> int:
    """Return the memory limit minus the workspace, in bytes."""
    return backend.memory_limit - backend.memory_limit // WORKSPACE_DIVISOR


def count_fitting_groups(backend: Backend, element_count: int) -> int:
    """Return how many token groups of `element_count` elements fit the budget, with their KV."""
    group_bytes = 3 * element_count * backend.dtype.itemsize
    return max(1, get_token_budget(backend) // max(group_bytes, 1))
