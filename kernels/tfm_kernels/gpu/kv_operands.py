"""Converts keys and values to the operands of the split-fp32 and 8-bit attention loops.

One program owns a range of one head's keys. Keys beyond a table's count may hold anything, and become zeros.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.gpu import config_tables
from tfm_kernels.gpu.device.int8 import encode_e4m3, get_value_ptrs, round_to_int8, to_operand_order
from tfm_kernels.gpu.device.memory import (
    apply_kv_scale,
    get_head_ptr,
    get_tile_ptrs,
    load_key_count,
    load_tile,
    store_tile,
)
from tfm_kernels.gpu.device.split import get_split_scale, split_terms
from tfm_kernels.gpu.launch import launch, to_strided
from tfm_kernels.recorder import allocate_temporary

MAX_RANGES = 64  # per head; each program of `quantize_kernel` reduces the statistics of all ranges
MIN_RANGE_TILES = 4
STATISTIC_COUNT = tl.constexpr(3)  # sum, minimum and maximum


@triton.jit
def _split_tile(source, target, scales, batch, inner_batches, head, tile, key_count, HEAD_DIM, BLOCK_D, BLOCK_N):
    tokens, channels = tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    ptrs = get_tile_ptrs(source, get_head_ptr(source, batch, inner_batches, head), tokens, channels)
    x = load_tile(ptrs, tokens < key_count, channels, HEAD_DIM)
    scale, reciprocal = get_split_scale(tl.max(tl.max(tl.abs(x), 1), 0))
    high, low = split_terms(x * reciprocal)
    ptrs = get_tile_ptrs(target, get_head_ptr(target, batch, inner_batches, head), tokens, channels)
    tl.store(ptrs, high)
    tl.store(ptrs + BLOCK_D, low)
    tl.store(get_head_ptr(scales, batch, inner_batches, head) + tile, scale)


@triton.jit(do_not_specialize=["inner_batches", "key_count"])
def split_kv_kernel(
    k, v, key_terms, value_terms, key_scales, value_scales, key_counts, inner_batches, key_count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(key_count, BLOCK_N)
    head, tile, batch = tl.program_id(0) % HEADS, tl.program_id(0) // HEADS % tiles, tl.program_id(0) // HEADS // tiles
    key_count = load_key_count(key_counts, batch, inner_batches, key_count)
    _split_tile(k, key_terms, key_scales, batch, inner_batches, head, tile, key_count, HEAD_DIM, BLOCK_D, BLOCK_N)
    _split_tile(v, value_terms, value_scales, batch, inner_batches, head, tile, key_count, HEAD_DIM, BLOCK_D, BLOCK_N)


def split_kv(key: Tensor, value: Tensor, key_counts: Tensor | None, block_n: int) -> dict[str, Tensor]:
    """Split `[outer, inner, keys, heads, head_dim]` into tiles of `block_n` keys, with one scale for each tile."""
    outer, inner, keys, heads, head_dim = key.shape
    tiles, block_d = triton.cdiv(keys, block_n), config_tables.pad_channels(head_dim)
    terms = [allocate_temporary(key, (outer, inner, tiles * block_n, heads, 2 * block_d), torch.float16) for _ in "kv"]
    # A multiple of 16 tiles keeps the strides' alignment, which the kernels are compiled for.
    scales = [allocate_temporary(key, (outer, inner, 1, heads, triton.cdiv(tiles, 16) * 16), key.dtype) for _ in "kv"]
    launch(
        split_kv_kernel,
        outer * inner * tiles * heads,
        key.device,
        {},
        k=to_strided(key),
        v=to_strided(value),
        key_terms=to_strided(terms[0]),
        value_terms=to_strided(terms[1]),
        key_scales=to_strided(scales[0]),
        value_scales=to_strided(scales[1]),
        key_counts=to_strided(key_counts),
        inner_batches=inner,
        key_count=keys,
        HEADS=heads,
        HEAD_DIM=head_dim,
        BLOCK_D=block_d,
        BLOCK_N=block_n,
    )
    return {"key": terms[0], "value": terms[1], "key_scale": scales[0], "value_scale": scales[1]}


@triton.jit
def _store_statistics(source, start, statistics, first_key, last_key, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr):
    channels = tl.arange(0, HEAD_DIM)
    total = tl.zeros([BLOCK_N, HEAD_DIM], tl.float32)
    minimum, maximum = total + float("inf"), total - float("inf")
    for offset in range(first_key, last_key, BLOCK_N):
        tokens = offset + tl.arange(0, BLOCK_N)
        x = load_tile(get_tile_ptrs(source, start, tokens, channels), tokens < last_key, channels, HEAD_DIM)
        total += x.to(tl.float32)
        x = tl.where((tokens < last_key)[:, None], x.to(tl.float32), float("nan"))  # which both of these ignore
        minimum, maximum = tl.where(x < minimum, x, minimum), tl.where(x > maximum, x, maximum)
    tl.store(statistics + channels, tl.sum(total, 0))
    tl.store(statistics + HEAD_DIM + channels, tl.min(minimum, 0))
    tl.store(statistics + 2 * HEAD_DIM + channels, tl.max(maximum, 0))


@triton.jit
def _reduce_statistics(statistics, range_count, key_count, LIMIT: tl.constexpr, HEAD_DIM: tl.constexpr, MAX_RANGES):
    """Return each channel's mean, and the scale that maps its centered values to `[-LIMIT, LIMIT]`."""
    ranges = tl.arange(0, MAX_RANGES)[:, None]
    ptrs = statistics + ranges * (2 * STATISTIC_COUNT * HEAD_DIM) + tl.arange(0, HEAD_DIM)[None, :]
    mean = tl.sum(tl.load(ptrs, ranges < range_count, 0.0), 0) / tl.maximum(key_count, 1)
    minimum = tl.min(tl.load(ptrs + HEAD_DIM, ranges < range_count, float("inf")), 0)
    maximum = tl.max(tl.load(ptrs + 2 * HEAD_DIM, ranges < range_count, float("-inf")), 0)
    scale = tl.maximum(tl.maximum(maximum - mean, mean - minimum) * (1.0 / LIMIT), 1e-37)
    return mean[None, :], (scale + mean * 0.0)[None, :]  # NaN if the channel holds NaN or infinity


@triton.jit(do_not_specialize=["inner_batches", "key_count", "range_count", "range_size"])
def statistics_kernel(
    k, v, statistics, key_counts, inner_batches, key_count, range_count, range_size,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    index, batch_head = tl.program_id(0) % range_count, tl.program_id(0) // range_count
    batch, head = batch_head // HEADS, batch_head % HEADS
    first_key = index * range_size
    last_key = tl.minimum(first_key + range_size, load_key_count(key_counts, batch, inner_batches, key_count))
    statistics += tl.program_id(0).to(tl.int64) * (2 * STATISTIC_COUNT * HEAD_DIM)
    key_start, value_start = get_head_ptr(k, batch, inner_batches, head), get_head_ptr(v, batch, inner_batches, head)
    _store_statistics(k, key_start, statistics, first_key, last_key, HEAD_DIM, BLOCK_N)
    _store_statistics(v, value_start, statistics + STATISTIC_COUNT * HEAD_DIM, first_key, last_key, HEAD_DIM, BLOCK_N)


@triton.jit
def _load_centered(source, batch, inner_batches, head, tokens, key_count, mean, scale):
    channels, key_mask = tl.arange(0, mean.shape[1]), tokens < key_count
    ptrs = get_tile_ptrs(source, get_head_ptr(source, batch, inner_batches, head), tokens, channels)
    x = (load_tile(ptrs, key_mask, channels, mean.shape[1]).to(tl.float32) - mean) * (1.0 / scale)
    return tl.where(key_mask[:, None] & (x == x), x, 0.0)  # the scale keeps the NaN


@triton.jit
def _store_terms(target, terms, source_scale, batch, inner_batches, head):
    """A source with scales is an int8 cache."""
    terms = apply_kv_scale(terms, source_scale, batch, inner_batches, head, terms.shape[1])
    tl.store(get_head_ptr(target, batch, inner_batches, head) + tl.arange(0, terms.shape[1])[None, :], terms)


@triton.jit(do_not_specialize=["inner_batches", "key_count", "range_count", "range_size"])
def quantize_kernel(
    k, v, source_key_scale, source_value_scale, key_out, value_out, key_scale, value_scale, value_mean, statistics,
    key_counts, inner_batches, key_count, range_count, range_size,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr, MAX_RANGES: tl.constexpr,
):  # fmt: skip
    index, batch_head = tl.program_id(0) % range_count, tl.program_id(0) // range_count
    batch, head = batch_head // HEADS, batch_head % HEADS
    valid_count = load_key_count(key_counts, batch, inner_batches, key_count)
    statistics += batch_head.to(tl.int64) * range_count * (2 * STATISTIC_COUNT * HEAD_DIM)
    key_terms = _reduce_statistics(statistics, range_count, valid_count, 127.0, HEAD_DIM, MAX_RANGES)
    statistics += STATISTIC_COUNT * HEAD_DIM
    value_terms = _reduce_statistics(statistics, range_count, valid_count, 448.0, HEAD_DIM, MAX_RANGES)
    channels = tl.arange(0, HEAD_DIM)
    if index == 0:
        _store_terms(key_scale, key_terms[1], source_key_scale, batch, inner_batches, head)
        _store_terms(value_mean, value_terms[0], source_value_scale, batch, inner_batches, head)
        _store_terms(value_scale, value_terms[1], source_value_scale, batch, inner_batches, head)
    for offset in range(index * range_size, tl.minimum((index + 1) * range_size, key_count), BLOCK_N):
        tokens = offset + tl.arange(0, BLOCK_N)
        key = _load_centered(k, batch, inner_batches, head, tokens, valid_count, key_terms[0], key_terms[1])
        ptrs = get_tile_ptrs(key_out, get_head_ptr(key_out, batch, inner_batches, head), tokens, channels)
        store_tile(ptrs, round_to_int8(key), tokens < key_count, channels, HEAD_DIM)
        value = _load_centered(v, batch, inner_batches, head, tokens, valid_count, value_terms[0], value_terms[1])
        start = get_head_ptr(value_out, batch, inner_batches, head) + tl.cast(offset, tl.int64) * value_out.token
        ptrs = get_value_ptrs(value_out, start, tl.arange(0, BLOCK_N), channels)
        tl.store(tl.trans(ptrs), to_operand_order(tl.trans(encode_e4m3(value))))


def quantize_kv(view: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    """Quantize the keys and values `[outer, inner, keys, heads, 64]` of `view` to the fields of an `EightBitKV`."""
    key = view["key"]
    outer, inner, keys, heads, head_dim = key.shape
    tiles = triton.cdiv(keys, layers.VALUE_PADDING)
    range_size = max(MIN_RANGE_TILES, triton.cdiv(tiles, MAX_RANGES)) * layers.VALUE_PADDING
    programs = outer * inner * heads * triton.cdiv(keys, range_size)
    arguments: dict[str, Any] = dict(
        k=to_strided(key),
        v=to_strided(view["value"]),
        statistics=allocate_temporary(key, (programs, 2, STATISTIC_COUNT.value, head_dim), torch.float32),
        key_counts=to_strided(view.get("key_counts")),
        inner_batches=inner,
        key_count=keys,
        range_count=triton.cdiv(keys, range_size),
        range_size=range_size,
        HEADS=heads,
        HEAD_DIM=head_dim,
    )
    launch(statistics_kernel, programs, key.device, {"num_warps": 8}, **arguments, BLOCK_N=layers.VALUE_BLOCK)
    launch(
        quantize_kernel,
        programs,
        key.device,
        {"num_warps": 8},
        **arguments,
        source_key_scale=to_strided(view.get("key_scale")),
        source_value_scale=to_strided(view.get("value_scale")),
        key_out=to_strided(target["key"]),
        value_out=to_strided(target["value"]),
        key_scale=to_strided(target["key_scale"]),
        value_scale=to_strided(target["value_scale"]),
        value_mean=to_strided(target["value_mean"]),
        BLOCK_N=layers.VALUE_PADDING,
        MAX_RANGES=MAX_RANGES,
    )
