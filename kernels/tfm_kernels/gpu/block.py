"""A whole transformer block in one kernel: the cell step and the row step.

One program owns a tile of tokens, reads them once and writes them once, so `out` may be `x`. The residual stays in
fp32 registers and accumulates each head's projected output, then each MLP chunk. Weights are loaded from L2 through
shared memory. 128 tokens of width 128 on 8 warps is the largest tile that does not spill.

`KV_SOURCE` is one of three. `packed`: the tile holds several whole rows and projects their keys itself. `resident`:
one tile of cached keys, the column's summaries. `streamed`: any number of keys from `projection.py`, for rows wider
than a tile.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims_by_name
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.device.layers import (
    add_bias,
    add_linear,
    add_mlp,
    compute_cos_sin,
    load_cells,
    load_frequencies,
    normalize,
    project,
    project_head,
    qassmax,
)
from tfm_kernels.gpu.device.memory import (
    ABSENT,
    apply_kv_scale,
    get_head_ptr,
    get_tile_ptrs,
    load_tile,
    locate_packed,
    store_tile,
)
from tfm_kernels.gpu.device.softmax import finalize_softmax, init_softmax, update_softmax
from tfm_kernels.gpu.launch import LOG2_E, GpuKernel, get_target, launch, to_argument, to_strided, to_triton_dtype
from tfm_kernels.kernel import Context, check_block
from tfm_kernels.layers import Block, KVCache, Linear

MAX_FEATURES = 32  # of an embedding inside the block kernel
# The smallest magnitudes that round to infinity.
FLOAT16_OVERFLOW = tl.constexpr(2.0**16 - 2.0**4)
BFLOAT16_OVERFLOW = tl.constexpr(2.0**128 - 2.0**119)


class KeyLayers(NamedTuple):
    norm: Any
    key_proj: Any
    key_norm: Any
    value_proj: Any  # Triton reserves the field names `value` and `values`
    shares_norm: tl.constexpr


class QueryLayers(NamedTuple):
    norm: Any
    query_proj: Any
    query_norm: Any
    scaling: Any
    output: Any
    mlp_norm: Any
    mlp: Any
    heads: tl.constexpr


@triton.jit
def _attend_kv_tile(state, query, k, v, batch, inner_batches, head, tokens, key_mask):
    channels = tl.arange(0, query.shape[1])
    key_ptrs = get_tile_ptrs(k, get_head_ptr(k, batch, inner_batches, head), tokens, channels)
    value_ptrs = get_tile_ptrs(v, get_head_ptr(v, batch, inner_batches, head), tokens, channels)
    key = load_tile(key_ptrs, key_mask, channels, query.shape[1])
    value = load_tile(value_ptrs, key_mask, channels, query.shape[1])
    if key_mask is None:
        return update_softmax(state, query, key, value, None, 1.0, "prescaled")
    else:
        return update_softmax(state, query, key, value, key_mask[None, :], 1.0, "prescaled")


@triton.jit
def _locate_queries(program, length, pack_size, batch_size, BLOCK_M: tl.constexpr, KV_SOURCE: tl.constexpr):
    """Return the sequence, position and mask of each of a program's queries."""
    query_tiles = tl.cdiv(length, BLOCK_M)
    if KV_SOURCE == "packed":
        return locate_packed(program, 0, length, pack_size, batch_size, BLOCK_M)
    else:
        positions = program % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
        return program // query_tiles, positions, positions < length


@triton.jit(do_not_specialize=["inner_batches", "batch_size", "query_count", "out_count", "key_count", "pack_size"])
def block_kernel(
    x, out, k, v, key_scale, value_scale, embedding, layers, key_layers, rope, scale,
    inner_batches, batch_size, query_count, out_count, key_count, pack_size,
    DTYPE: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, KV_SOURCE: tl.constexpr,
):  # fmt: skip
    """The GEMMs are in `DTYPE`. The tokens and weights in memory may have a wider dtype."""
    WIDTH: tl.constexpr = layers.heads * HEAD_DIM
    sequence, positions, row_mask = _locate_queries(
        tl.program_id(0), query_count, pack_size, batch_size, BLOCK_M, KV_SOURCE
    )
    residual = load_cells(x, get_head_ptr(x, sequence, inner_batches, 0), positions, row_mask, embedding, WIDTH)
    normed = normalize(residual, layers.norm, WIDTH).to(DTYPE)
    angles = compute_cos_sin(load_frequencies(rope, HEAD_DIM, HEAD_DIM), positions)
    if KV_SOURCE == "packed":
        if BLOCK_M == BLOCK_N:
            key_sequence, key_angles = sequence, angles
            source = normed if key_layers.shares_norm else normalize(residual, key_layers.norm, WIDTH).to(DTYPE)
        else:
            key_sequence, key_positions, key_mask = locate_packed(
                tl.program_id(0), 0, key_count, pack_size, batch_size, BLOCK_N
            )
            cells = load_cells(
                x, get_head_ptr(x, key_sequence, inner_batches, 0), key_positions, key_mask, embedding, WIDTH
            )
            source = normalize(cells, key_layers.norm, WIDTH).to(DTYPE)
            key_angles = compute_cos_sin(load_frequencies(rope, HEAD_DIM, HEAD_DIM), key_positions)

    # With query scaling there are no registers left for values hoisted out of the loop.
    for head in tl.range(layers.heads, disable_licm=layers.scaling is not ABSENT):
        query = project_head(normed, layers.query_proj, head, rope, angles, layers.query_norm, HEAD_DIM)
        if layers.scaling is not ABSENT:
            query = qassmax(query, layers.scaling, head, key_count, HEAD_DIM, DTYPE, None)
        query = (apply_kv_scale(query, key_scale, sequence, inner_batches, head, HEAD_DIM) * scale).to(DTYPE)
        state = init_softmax(BLOCK_M, HEAD_DIM)
        if KV_SOURCE == "packed":
            key = project_head(source, key_layers.key_proj, head, rope, key_angles, key_layers.key_norm, HEAD_DIM)
            value = project(source, key_layers.value_proj, head * HEAD_DIM, HEAD_DIM)
            # The mask hides a non-finite key from the tile's other rows, but not a non-finite value: 0 * inf is NaN.
            is_finite = tl.abs(value) < (FLOAT16_OVERFLOW if tl.float16 == DTYPE else BFLOAT16_OVERFLOW)
            key, value = tl.where(is_finite, key, float("nan")), tl.where(is_finite, value, 0.0).to(DTYPE)
            attention_mask = sequence[:, None] == key_sequence[None, :]
            state = update_softmax(state, query, key.to(DTYPE), value, attention_mask, 1.0, "prescaled")
        elif KV_SOURCE == "resident":
            state = _attend_kv_tile(state, query, k, v, sequence, inner_batches, head, tl.arange(0, BLOCK_N), None)
        else:
            for first_key in range(0, key_count, BLOCK_N):
                tokens = first_key + tl.arange(0, BLOCK_N)
                state = _attend_kv_tile(state, query, k, v, sequence, inner_batches, head, tokens, tokens < key_count)
        attention_output = apply_kv_scale(finalize_softmax(state), value_scale, sequence, inner_batches, head, HEAD_DIM)
        residual = add_linear(residual, attention_output.to(DTYPE), layers.output, head * HEAD_DIM)

    residual = add_bias(residual, layers.output, 0)
    residual = add_mlp(residual, normalize(residual, layers.mlp_norm, WIDTH).to(DTYPE), layers.mlp, 64)
    # `out_count == query_count`. If the compiler knew, it would keep the load pointers live, and spill them.
    sequence, positions, row_mask = _locate_queries(
        tl.program_id(0), out_count, pack_size, batch_size, BLOCK_M, KV_SOURCE
    )
    channels = tl.arange(0, WIDTH)
    ptrs = get_tile_ptrs(out, get_head_ptr(out, sequence, inner_batches, 0), positions, channels)
    store_tile(ptrs, residual, row_mask, channels, WIDTH)


def _pack_key_layers(block: Block) -> KeyLayers:
    return KeyLayers(
        norm=to_argument(block.source_norm),
        key_proj=to_argument(block.key),
        key_norm=to_argument(block.key_norm),
        value_proj=to_argument(block.value),
        shares_norm=tl.constexpr(block.shares_norm),
    )


def _pack_query_layers(block: Block) -> QueryLayers:
    return QueryLayers(
        norm=to_argument(block.attention_norms.before),
        query_proj=to_argument(block.query),
        query_norm=to_argument(block.query_norm),
        scaling=to_argument(block.scaling),
        output=to_argument(block.output),
        mlp_norm=to_argument(block.mlp_norms.before),
        mlp=to_argument(block.mlp),
        heads=tl.constexpr(block.heads),
    )


def launch_block(
    block: Block,
    x: Tensor,  # [..., tokens, width], or [..., tokens, features] with an embedding
    out: Tensor,  # [..., queries, width]: the results of the first tokens
    dtype: torch.dtype,
    kv: KVCache | None = None,
    embedding: Linear | None = None,
    tuned: config_tables.ConfigTable = config_tables.NO_CONFIGS,
) -> None:
    """Without `kv`, run self-attention over at most `BLOCK_TOKENS` tokens, of which all or at most 64 are queries."""
    queries, keys = out.shape[-2], kv.length if kv else x.shape[-2]
    key = config_tables.get_block_key(queries, keys, kv is not None, block.head_dim, dtype)
    config = config_tables.get_config(key, get_target(x.device).architecture, tuned)
    pack_size = 1 if kv else min(config.block_m // queries, config.block_n // keys)
    for view in split_batch_dims_by_name({"x": x, "out": out, **(kv._asdict() if kv else {})}, x.ndim - 2):
        outer, inner = view["x"].shape[:2]
        launch(
            block_kernel,
            triton.cdiv(outer * inner, pack_size) * triton.cdiv(queries, config.block_m),
            x.device,
            config.options,
            x=to_strided(view["x"]),
            out=to_strided(view["out"]),
            k=to_strided(view.get("key")),
            v=to_strided(view.get("value")),
            key_scale=to_strided(view.get("key_scale")),
            value_scale=to_strided(view.get("value_scale")),
            embedding=to_argument(embedding),
            layers=_pack_query_layers(block),
            key_layers=None if kv else _pack_key_layers(block),
            rope=to_argument(block.rope),
            scale=block.scale * LOG2_E,
            inner_batches=inner,
            batch_size=outer * inner,
            query_count=queries,
            out_count=queries,
            key_count=keys,
            pack_size=pack_size,
            DTYPE=to_triton_dtype(dtype),
            HEAD_DIM=block.head_dim,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            KV_SOURCE=key.size_class.partition("-")[0],
        )


class _WholeBlockKernel(GpuKernel):
    name = "block"

    def needs_cast_weights(self, *_: Any, **__: Any) -> bool:
        """With fp32 weights the larger tiles run out of shared memory, or Triton 3.6 miscompiles them."""
        return True

    def get_config_key(self, context: Context, block: Block, x: Tensor, out: Tensor, **options: Any) -> object:
        kv = options.get("kv")
        keys = x.shape[-2] if kv is None else kv.length
        return config_tables.get_block_key(out.shape[-2], keys, kv is not None, block.head_dim, context.dtype)

    def launch(self, context: Context, block: Block, x: Tensor, out: Tensor, **options: Any) -> None:
        launch_block(block, x, out, context.dtype, options.get("kv"), options.get("embedding"), context.tuned_configs)


class CrossBlockKernel(_WholeBlockKernel):
    def check_support(
        self, context: Context, block: Block, x: Tensor, kv: KVCache, **options: Any
    ) -> FallbackReason | None:
        sees_all_keys = options["key_counts"] is None and options["fewer_heads"] is None
        has_few_features = options["embedding"] is None or x.shape[-1] <= MAX_FEATURES
        return (
            check_condition(sees_all_keys, Cause.UNSUPPORTED_ARGUMENT, "key_counts or fewer_heads")
            or check_condition(has_few_features, Cause.UNSUPPORTED_SHAPE, f"at most {MAX_FEATURES} features")
            or check_condition(kv.key.shape[-2] == block.heads, Cause.BLOCK_STRUCTURE, "a key head for each head")
            or check_block(context, block, x)
        )

    def needs_cast_weights(self, context: Context, x: Tensor, **_: Any) -> bool:
        return x.shape[-2] > config_tables.FEW_QUERIES or x.shape[:-1].numel() > limits.UNCAST_TOKENS


class SelfBlockKernel(_WholeBlockKernel):
    packs_sequences = True

    def check_support(self, context: Context, block: Block, x: Tensor, out: Tensor) -> FallbackReason | None:
        fits = limits.fits_one_tile(out.shape[-2], x.shape[-2])
        reason = check_condition(
            fits, Cause.UNSUPPORTED_SHAPE, f"sequences of at most {config_tables.BLOCK_TOKENS} tokens"
        )
        return reason or check_block(context, block, out)
