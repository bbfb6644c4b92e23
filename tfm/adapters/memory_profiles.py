"""The memory that a library's own code holds around our blocks, and the size of its KV cache."""

from typing import NamedTuple

from tfm.engine import Backend
from tfm.runtime.flop_model import FlopModel
from tfm.runtime.shapes import Shape


class MemoryProfile(NamedTuple):
    """The activations that a network's own code holds at its peak, measured at the library's default settings."""

    cell_copies: float = 4
    vector_copies: int = 3
    cached_fraction: float = 1  # of the ICL stage's KV bytes; some libraries cache fewer heads or bits
    copies_cache: bool = False  # whether it copies each batch's cache to concatenate them


def estimate_cache_bytes(backend: Backend, profile: MemoryProfile, flop_model: FlopModel, shape: Shape) -> int:
    summaries = sum(backend.get_kv_bytes(layer.cell, len(layer.points)) for layer in flop_model.column_layers)
    icl = sum(backend.get_kv_bytes(block, shape.context_rows) for block in flop_model.icl_blocks)
    one_head = sum(
        backend.get_kv_bytes(x.sample_attention, shape.context_rows) // x.sample_attention.key_heads
        for x in flop_model.two_way_layers
    )
    return shape.tables * (
        shape.columns * summaries + int(icl * profile.cached_fraction) + (shape.columns + 1) * one_head
    )
