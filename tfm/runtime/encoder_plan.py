"""Chunk sizes that keep the column and row stages within the memory limit."""

from typing import NamedTuple

from tfm.engine import Backend
from tfm.runtime.networks import Encoder
from tfm.runtime.shapes import Shape, get_token_budget

MAX_CHUNK_BYTES = 3 * 2**29  # of a chunk's cells; larger chunks are no faster


class Plan(NamedTuple):
    single_pass: bool  # all cells of a table group are resident, so none is recomputed
    tables: int  # per group
    rows: int  # per chunk
    cell_tokens: int  # number of cells that fit alongside the workspace


def list_plans(backend: Backend, encoder: Encoder, shape: Shape) -> list[Plan]:
    """Return the candidate plans, among which the caller chooses by peak memory."""
    cls_tokens, width = encoder.cls_tokens.shape
    cell_bytes = (width + encoder.feature_count) * backend.dtype.itemsize
    cell_tokens = get_token_budget(backend) // cell_bytes
    row_tokens = shape.labelings * (cls_tokens + shape.columns)
    table_tokens = shape.rows * row_tokens
    group_tokens = min(cell_tokens, backend.get_cache_tokens(encoder.row_blocks[0]))
    tables = max(1, group_tokens // max(1, table_tokens))
    single_pass = Plan(True, tables, shape.rows, cell_tokens)
    chunk_tokens = min(cell_tokens, MAX_CHUNK_BYTES // cell_bytes)
    rows = min(shape.rows, max(1, chunk_tokens // row_tokens), backend.streamed_rows)
    streamed = Plan(False, min(tables, max(1, chunk_tokens // max(1, table_tokens))), rows, chunk_tokens)
    if shape.context_rows == 0:  # the summaries are cached
        return [streamed]
    return [single_pass] if table_tokens <= cell_tokens else [single_pass, streamed]


def get_group_size(backend: Backend, encoder: Encoder, plan: Plan, sequences: int, rows: int, inducing: bool) -> int:
    """Return the number of columns per column-stage group. Each has `sequences` sequences of `rows` cells."""
    layer = encoder.column_layers[0]
    by_cells = min(plan.cell_tokens, backend.get_step_tokens(layer.cell)) // max(rows, 1)
    by_summaries = backend.get_tile_tokens(layer.cell) // (len(layer.points) if inducing else 1)
    return max(1, min(by_cells, by_summaries) // max(sequences, 1))
