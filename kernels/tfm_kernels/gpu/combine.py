"""Combines the partial outputs of split-KV attention, weighted by their log-sum-exp.

One program owns a few queries of one head and reduces the splits in order, so the result is deterministic.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.gpu.config_tables import pad_channels
from tfm_kernels.gpu.device.elementary import LOG2_E
from tfm_kernels.gpu.device.memory import get_head_ptr, get_tile_ptrs, load_tile, store_tile
from tfm_kernels.gpu.launch import launch, to_strided
from tfm_kernels.recorder import allocate_temporary

BLOCK_M = 16


@triton.jit
def store_partial_output(
    partials, split, num_splits, batch_head, queries, query_count, result, lse_terms, CHANNELS: tl.constexpr
):
    """Store one split's result in the buffers of `allocate_partial_outputs`."""
    channels = tl.arange(0, result.shape[1])
    rows = (batch_head.to(tl.int64) * num_splits + split) * query_count + queries
    row_mask = queries < query_count
    store_tile(partials[0] + rows[:, None] * CHANNELS + channels[None, :], result, row_mask, channels, CHANNELS)
    tl.store(partials[1] + rows * 2, lse_terms[0], row_mask)
    tl.store(partials[1] + rows * 2 + 1, lse_terms[1], row_mask)


@triton.jit(do_not_specialize=["inner_batches", "query_count", "num_splits"])
def combine_kernel(
    partials, out, lse, inner_batches, query_count, num_splits,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    query_tiles = tl.cdiv(query_count, BLOCK_M)
    queries = tl.program_id(0) % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    batch_head = tl.program_id(0) // query_tiles
    batch, head = batch_head // HEADS, batch_head % HEADS
    channels = tl.arange(0, BLOCK_D)
    row_mask = queries < query_count
    first_rows = batch_head.to(tl.int64) * num_splits * query_count + queries

    row_max = tl.full([BLOCK_M], -3e38, tl.float32)  # finite, so that empty splits get weight zero
    for split in tl.range(num_splits, loop_unroll_factor=4):
        row_max = tl.maximum(row_max, tl.load(partials[1] + (first_rows + split * query_count) * 2, row_mask, 0.0))
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for split in tl.range(num_splits, loop_unroll_factor=4):
        rows = first_rows + split * query_count
        shifted_max = tl.load(partials[1] + rows * 2, row_mask, 0.0) - row_max
        weight = tl.exp2(shifted_max + tl.load(partials[1] + rows * 2 + 1, row_mask, 0.0))
        row_sum += weight
        partial = load_tile(partials[0] + rows[:, None] * CHANNELS + channels[None, :], row_mask, channels, CHANNELS)
        accumulator += weight[:, None] * partial

    result = accumulator / tl.where(row_sum == 0.0, 1.0, row_sum)[:, None]
    ptrs = get_tile_ptrs(out, get_head_ptr(out, batch, inner_batches, head), queries, channels)
    store_tile(ptrs, result, row_mask, channels, CHANNELS)
    if lse is not None:
        ptrs = get_head_ptr(lse, batch, inner_batches, head) + queries.to(tl.int64) * lse.token
        tl.store(ptrs, (row_max + tl.log2(row_sum)) / LOG2_E, row_mask)


def allocate_partial_outputs(
    out: Tensor,  # [outer, inner, queries, heads, channels]
    num_splits: int,
) -> tuple[Tensor, Tensor]:
    """Allocate each split's output and two log-sum-exp terms, in fp32."""
    rows = out.numel() // out.shape[-1] * num_splits
    return allocate_temporary(out, (rows, out.shape[-1]), torch.float32), allocate_temporary(
        out, (rows, 2), torch.float32
    )


def combine_partial_outputs(partials: tuple[Tensor, Tensor], num_splits: int, out: Tensor, lse: Tensor | None) -> None:
    outer, inner, queries, heads, channels = out.shape
    launch(
        combine_kernel,
        outer * inner * heads * triton.cdiv(queries, BLOCK_M),
        out.device,
        {},
        partials=partials,
        out=to_strided(out),
        lse=to_strided(lse),
        inner_batches=inner,
        query_count=queries,
        num_splits=num_splits,
        HEADS=heads,
        CHANNELS=channels,
        BLOCK_D=pad_channels(channels),
        BLOCK_M=BLOCK_M,
    )
