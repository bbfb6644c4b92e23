"""The decode path: attention of a few queries over a KV cache.

It is memory-bound, so keys and values are read in place, in tiles of `LANES` keys of one head. The lanes hold channels
in both matmuls, and queries only in the softmax.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Packer, Softmax, TensorView, pad_to_lanes
from tfm_kernels.cpu.gemm import copy_transposed
from tfm_kernels.cpu.kv_cache import KVCacheArguments, get_key_count
from tfm_kernels.cpu.lanes import (
    CACHE_LINE,
    GEMM_TOKENS,
    LANES,
    Panel,
    accumulate_values,
    dot_keys,
    fma,
    get_address,
    inline,
    maximum,
    read_float,
    routine,
    slice_panel,
    splat,
    transpose_tile,
)
from tfm_kernels.cpu.sizes import BLOCK_N
from tfm_kernels.cpu.softmax import compute_probs
from tfm_kernels.cpu.tokens import get_sequence_address

PREFETCH_BYTES = 8192  # a shorter distance does not hide the memory latency


class PrefetchPlan(NamedTuple):
    """What to prefetch while a tile of keys or values is read."""

    distance: int  # in bytes, from a tile's first key to that of the prefetched tile
    offsets: int  # [key_heads, head_queries, head_dim / LANES, prefetch_count]: bytes from a key's first head
    prefetch_count: int


class DecodeState(NamedTuple):
    """A job's queries are ordered by key head."""

    key_heads: int
    head_queries: int  # per key head
    key_prefetch: PrefetchPlan
    value_prefetch: PrefetchPlan
    queries: Panel  # [queries, head_dim]
    scores: Panel  # [queries, BLOCK_N]
    block_output: Panel  # [queries, head_dim]: `probs @ v` of one key block
    accumulator: Panel


@inline
def _get_next_tile(tensor: TensorView, head: int, key: int, heads: int, keys: int) -> tuple[int, int]:
    """Return the head and first key of the key block's next tile, in address order."""
    if tensor.head_stride > tensor.token_stride:
        return (head, key + LANES) if key + LANES < keys else (head + 1, 0)
    return (head + 1, key) if head + 1 < heads else (0, key + LANES)


@inline
def _get_query_offsets(plan: PrefetchPlan, query: int, head_dim: int) -> int:
    return plan.offsets + 8 * query * (head_dim // LANES) * plan.prefetch_count


@routine
def _compute_scores(k: TensorView, base: int, keys: int, softmax: Softmax, decode: DecodeState) -> None:
    head_dim, token_stride, size, plan = softmax.head_dim, k.token_stride, k.element_bytes, decode.key_prefetch
    heads, head_queries, query_major, key_major = decode.key_heads, decode.head_queries, decode.scores, softmax.scores
    head = key = 0
    while head < heads and key < keys:
        address = base + key * token_stride
        for query in range(head * head_queries, (head + 1) * head_queries):
            query_major[query, key] = dot_keys(
                matrix=address + head * k.head_stride,
                key_stride=token_stride,
                element_bytes=size,
                keys=keys - key,
                q=slice_panel(decode.queries, query, 0),
                depth=head_dim,
                prefetch=address + plan.distance,
                offsets=_get_query_offsets(plan, query, head_dim),
                prefetch_count=plan.prefetch_count,
            )
        head, key = _get_next_tile(k, head, key, heads, keys)
    for query in range(0, heads * head_queries, LANES):
        for key in range(0, keys, LANES):
            transpose_tile(slice_panel(query_major, query, key), slice_panel(key_major, key, query))
        row_max = softmax.new_row_max[0, query]
        for key in range(keys):
            row_max = maximum(key_major[key, query], row_max)
        softmax.new_row_max[0, query] = row_max


@routine
def _accumulate_block(v: TensorView, base: int, keys: int, softmax: Softmax, decode: DecodeState) -> None:
    head_dim, token_stride, size, plan = softmax.head_dim, v.token_stride, v.element_bytes, decode.value_prefetch
    heads, head_queries = decode.key_heads, decode.head_queries
    for key in range(keys, (keys + LANES - 1) // LANES * LANES):
        for query in range(0, heads * head_queries, LANES):
            softmax.scores[key, query] = splat(0.0)
    head = key = 0
    while head < heads and key < keys:
        address, query = base + key * token_stride, head * head_queries
        accumulate_values(
            matrix=address + head * v.head_stride,
            key_stride=token_stride,
            element_bytes=size,
            keys=keys - key,
            probs=slice_panel(softmax.scores, key, query),
            queries=head_queries,
            out=slice_panel(decode.block_output, query, 0),
            depth=head_dim,
            prefetch=address + plan.distance,
            offsets=_get_query_offsets(plan, query, head_dim),
            prefetch_count=plan.prefetch_count,
        )
        head, key = _get_next_tile(v, head, key, heads, keys)
    for query in range(heads * head_queries):
        row_scale = read_float(get_address(softmax.row_scale, 0, 0), query)
        for channel in range(0, head_dim, LANES):
            decode.accumulator[query, channel] = fma(
                decode.accumulator[query, channel], row_scale, decode.block_output[query, channel]
            )
            decode.block_output[query, channel] = splat(0.0)


@routine
def attend_decode(
    kv: KVCacheArguments,
    softmax: Softmax,
    sequence: int,
    first_key_head: int,
    state: Panel,
    q: Panel,
    decode: DecodeState,
) -> None:
    """Requires a newly initialized `state` and at most `GEMM_TOKENS` queries."""
    keys, head_dim, k, v = get_key_count(kv, sequence), softmax.head_dim, kv.k, kv.v
    queries = decode.key_heads * decode.head_queries
    first_key = get_sequence_address(k, sequence) + first_key_head * k.head_stride
    first_value = get_sequence_address(v, sequence) + first_key_head * v.head_stride
    copy_transposed(q, head_dim, queries, decode.queries)
    for channel in range(0, head_dim, LANES):
        for query in range(queries):
            decode.accumulator[query, channel] = decode.block_output[query, channel] = splat(0.0)
    for query in range(queries, (queries + LANES - 1) // LANES * LANES):
        for key in range(0, BLOCK_N, LANES):
            decode.scores[query, key] = splat(0.0)  # denormals in unused lanes would slow some CPUs
    for start in range(0, keys, BLOCK_N):
        count = min(BLOCK_N, keys - start)
        for query in range(0, queries, LANES):
            softmax.new_row_max[0, query] = state[head_dim, query]
        _compute_scores(k, first_key + start * k.token_stride, count, softmax, decode)
        compute_probs(softmax, state, queries, count, use_bf16=False)
        _accumulate_block(v, first_value + start * v.token_stride, count, softmax, decode)
    copy_transposed(decode.accumulator, queries, head_dim, state)


def can_read_in_place(kv: layers.KVCache) -> bool:
    return kv.key.shape[-1] % LANES == 0 and kv.key.stride(-1) == kv.value.stride(-1) == 1


def get_max_job_queries(kv: layers.KVCache) -> int:
    """If a key's heads are adjacent in memory, a job takes more of them, for longer contiguous reads."""
    return LANES if kv.key.stride(-2) > kv.key.stride(-3) else GEMM_TOKENS


@functools.lru_cache
def _make_prefetch_offsets(heads: int, head_stride: int, token_stride: int, row_bytes: int, iterations: int) -> Tensor:
    """Return `[iterations, prefetch_count]`: the sorted cache line offsets of one tile in each of `heads` heads."""
    rows = [head * head_stride + key * token_stride for head in range(heads) for key in range(LANES)]
    byte_offsets = [row + byte for row in rows for byte in range(0, row_bytes, CACHE_LINE)]
    lines = sorted({offset - offset % CACHE_LINE for offset in byte_offsets})
    slots = math.ceil(len(lines) / iterations) * iterations
    return torch.tensor([lines[slot * len(lines) // slots] for slot in range(slots)], device="cpu").view(iterations, -1)


def _pack_prefetch_plan(packer: Packer, tensor: Tensor, key_heads: int, head_queries: int) -> PrefetchPlan:
    head_dim, size = tensor.shape[-1], tensor.element_size()
    token_stride, head_stride = size * tensor.stride(-3), size * tensor.stride(-2)
    iterations = key_heads * head_queries * head_dim // LANES
    offsets = _make_prefetch_offsets(key_heads, head_stride, token_stride, size * head_dim, iterations)
    tile_bytes = LANES * size * head_dim * (1 if head_stride > token_stride else key_heads)
    distance = math.ceil(PREFETCH_BYTES / tile_bytes) * LANES * token_stride
    return PrefetchPlan(distance, packer.pack_constant(offsets), offsets.shape[1])


def pack_decode(packer: Packer, key_heads: int, head_queries: int, head_dim: int) -> DecodeState:
    queries = key_heads * head_queries
    return DecodeState(
        key_heads=key_heads,
        head_queries=head_queries,
        key_prefetch=_pack_prefetch_plan(packer, packer.views["key"], key_heads, head_queries),
        value_prefetch=_pack_prefetch_plan(packer, packer.views["value"], key_heads, head_queries),
        queries=packer.allocate_panel(queries, head_dim),
        scores=packer.allocate_panel(pad_to_lanes(queries), BLOCK_N),
        block_output=packer.allocate_panel(queries, head_dim),
        accumulator=packer.allocate_panel(queries, head_dim),
    )
