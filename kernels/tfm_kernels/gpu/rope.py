"""Attention with RoPE over many short sequences.

One program owns several whole sequences, packed into a tile under a block-diagonal mask, so a row of 8 cells is not
padded to 64. For a sequence longer than the tile, it iterates over key tiles. Queries and keys are rotated on chip,
from the stored frequencies.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims_by_name
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables
from tfm_kernels.gpu.device.layers import compute_cos_sin, load_frequencies, rotate
from tfm_kernels.gpu.device.memory import ABSENT, get_head_ptr, get_tile_ptrs, load_tile, locate_packed, store_tile
from tfm_kernels.gpu.device.softmax import finalize_softmax, init_softmax, update_softmax
from tfm_kernels.gpu.launch import LOG2_E, GpuKernel, get_dot_precision, get_target, launch, to_argument, to_strided
from tfm_kernels.kernel import Context, check_attention
from tfm_kernels.layers import DenseKV, Rope

SHORT_ROW = 64  # keys; up to this length, packing is faster even without RoPE


@triton.jit
def _load_rotated(tensor, start, positions, row_mask, rope, inv_freq, HEAD_DIM: tl.constexpr):
    BLOCK_D: tl.constexpr = 2 * inv_freq.shape[1]
    channels = tl.arange(0, BLOCK_D)
    if rope is ABSENT:
        return load_tile(get_tile_ptrs(tensor, start, positions, channels), row_mask, channels, HEAD_DIM)
    else:
        if HEAD_DIM != BLOCK_D and not rope.interleaved:
            # Pad each half separately, so that pairs stay `BLOCK_D / 2` apart. Scores ignore channel order.
            half, pair = channels // (BLOCK_D // 2), channels % (BLOCK_D // 2)
            channels = tl.where(pair < HEAD_DIM // 2, half * (HEAD_DIM // 2) + pair, HEAD_DIM)
        tile = load_tile(get_tile_ptrs(tensor, start, positions, channels), row_mask, channels, HEAD_DIM)
        cos, sin = compute_cos_sin(inv_freq, positions)
        return rotate(tile, cos, sin, rope).to(tile.dtype)


@triton.jit(do_not_specialize=["inner_batches", "batch_size", "query_count", "key_count", "pack_size"])
def rope_kernel(
    q, k, v, out, rope, scale, inner_batches, batch_size, query_count, key_count, pack_size,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, ONE_TILE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    query_tiles = tl.cdiv(query_count, BLOCK_M)
    group, first_query = tl.program_id(0) // query_tiles, tl.program_id(0) % query_tiles * BLOCK_M
    channels = tl.arange(0, BLOCK_D)
    sequence, positions, row_mask = locate_packed(group, first_query, query_count, pack_size, batch_size, BLOCK_M)
    inv_freq = load_frequencies(rope, HEAD_DIM, BLOCK_D)

    for head in range(HEADS):
        key_head = head // (HEADS // KEY_HEADS)
        query_start = get_head_ptr(q, sequence, inner_batches, head)
        query = _load_rotated(q, query_start, positions, row_mask, rope, inv_freq, HEAD_DIM)
        state = init_softmax(BLOCK_M, BLOCK_D)
        # With one tile this loop folds away, and the compiler computes angles and addresses once for all heads.
        for first_key in range(0, BLOCK_N if ONE_TILE else key_count, BLOCK_N):
            key_sequence, key_positions, key_mask = locate_packed(
                group, first_key, key_count, pack_size, batch_size, BLOCK_N
            )
            key_start = get_head_ptr(k, key_sequence, inner_batches, key_head)
            key = _load_rotated(k, key_start, key_positions, key_mask, rope, inv_freq, HEAD_DIM)
            ptrs = get_tile_ptrs(v, get_head_ptr(v, key_sequence, inner_batches, key_head), key_positions, channels)
            value = load_tile(ptrs, key_mask, channels, HEAD_DIM)
            # 0 * NaN would leak another sequence's NaN value. Move the NaN to its key, which the mask does hide.
            is_finite = tl.sum(value.to(tl.float32) * 0.0, 1)[:, None] == 0.0
            key = tl.where(is_finite, key.to(tl.float32), float("nan")).to(key.dtype)
            value = tl.where(is_finite, value, tl.zeros_like(value))
            attention_mask = sequence[:, None] == key_sequence[None, :]
            state = update_softmax(state, query, key, value, attention_mask, scale, "exact", PRECISION)
        ptrs = get_tile_ptrs(out, get_head_ptr(out, sequence, inner_batches, head), positions, channels)
        store_tile(ptrs, finalize_softmax(state), row_mask, channels, HEAD_DIM)


def launch_rope_attention(
    q: Tensor,  # [..., queries, heads, head_dim]
    k: Tensor,  # [..., keys, key_heads, head_dim]
    v: Tensor,  # [..., keys, key_heads, head_dim]
    out: Tensor,  # like q
    rope: Rope | None,
    scale: float,
    tuned: config_tables.ConfigTable = config_tables.NO_CONFIGS,
) -> None:
    queries, heads, head_dim = q.shape[-3:]
    keys, key_heads = k.shape[-3:-1]
    config = config_tables.get_config(
        config_tables.get_rope_key(queries, keys, head_dim, q.dtype), get_target(q.device).architecture, tuned
    )
    pack_size = max(1, min(config.block_m // queries, config.block_n // keys))
    for view in split_batch_dims_by_name({"q": q, "k": k, "v": v, "out": out}, q.ndim - 3):
        outer, inner = view["q"].shape[:2]
        launch(
            rope_kernel,
            triton.cdiv(outer * inner, pack_size) * triton.cdiv(queries, config.block_m),
            q.device,
            config.options,
            q=to_strided(view["q"]),
            k=to_strided(view["k"]),
            v=to_strided(view["v"]),
            out=to_strided(view["out"]),
            rope=to_argument(rope),
            scale=scale * LOG2_E,
            inner_batches=inner,
            batch_size=outer * inner,
            query_count=queries,
            key_count=keys,
            pack_size=pack_size,
            HEADS=heads,
            KEY_HEADS=key_heads,
            HEAD_DIM=head_dim,
            BLOCK_D=config_tables.pad_channels(head_dim),
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            ONE_TILE=keys <= config.block_n,
            PRECISION=get_dot_precision(q.dtype),
        )


class RopeAttentionKernel(GpuKernel):
    name = "rope"
    packs_sequences = True

    def check_support(
        self, context: Context, q: Tensor, kv: DenseKV, rope: Rope | None, **_: Any
    ) -> FallbackReason | None:
        is_profitable = rope is not None or kv.length <= SHORT_ROW
        return check_condition(is_profitable, Cause.UNSUPPORTED_SHAPE, "RoPE or short sequences") or check_attention(
            q, kv
        )

    def get_config_key(self, context: Context, q: Tensor, kv: DenseKV, **_: Any) -> config_tables.ConfigKey:
        return config_tables.get_rope_key(q.shape[-3], kv.length, q.shape[-1], q.dtype)

    def launch(self, context: Context, q: Tensor, kv: DenseKV, scale: float, rope: Rope | None) -> Tensor:
        out = context.empty(*q.shape)
        launch_rope_attention(q, kv.key, kv.value, out, rope, scale, context.tuned_configs)
        return out
