"""The part of a block before attention: norm, projections, RoPE and QK-norm.

One program owns a tile of tokens. It keeps them in shared memory, normalized, and computes `BLOCK_N` output channels at
a time, which are whole heads. Each projection has its own norm and reads the tokens again, from the cache.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.device.gemm import compute_outputs, to_operand
from tfm_kernels.gpu.device.layers import compute_cos_sin, load_frequencies, normalize, normalize_chunks, rotate
from tfm_kernels.gpu.device.memory import ABSENT, load_chunks, store_chunk
from tfm_kernels.gpu.launch import TokenKernel, get_target, launch, to_argument, to_strided, to_triton_dtype
from tfm_kernels.gpu.weights import convert_weights
from tfm_kernels.kernel import Context
from tfm_kernels.layers import Block, DenseKV, Projections


class Projection(NamedTuple):
    layer: Any
    norm: Any  # of the tokens
    head_norm: Any
    rope: Any
    reuses_tokens: tl.constexpr  # the previous projection has the same norm


@triton.jit
def get_head_positions(tokens, length, HEADS: tl.constexpr):  # -> [tokens * HEADS]
    positions = tl.broadcast_to((tokens % length)[:, None], [tokens.shape[0], HEADS])
    return tl.reshape(positions, [tokens.shape[0] * HEADS])


@triton.jit
def _project(
    operand, out, projection, tokens, inner_batches, length, row_mask, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr
):
    BLOCK_M: tl.constexpr = tokens.shape[0]
    HEADS: tl.constexpr = BLOCK_N // HEAD_DIM  # per tile
    if projection.rope is not ABSENT:
        positions = get_head_positions(tokens, length, HEADS)
        cos, sin = compute_cos_sin(load_frequencies(projection.rope, HEAD_DIM, HEAD_DIM), positions)
    for offset in range(0, projection.layer.outputs, BLOCK_N):
        tile = compute_outputs(operand, projection.layer, offset, BLOCK_N)
        if projection.rope is not ABSENT or projection.head_norm is not ABSENT:
            heads = tl.reshape(tile, [BLOCK_M * HEADS, HEAD_DIM])
            if projection.rope is not ABSENT:
                heads = rotate(heads, cos, sin, projection.rope)
            tile = tl.reshape(normalize(heads, projection.head_norm, HEAD_DIM), [BLOCK_M, BLOCK_N])
        store_chunk(out, tile, tokens, inner_batches, length, row_mask, offset, projection.layer.outputs)


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count"])
def projection_kernel(
    x, outs, projections, inner_batches, length, token_count,
    DTYPE: tl.constexpr, HEAD_DIM: tl.constexpr, CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = projections[0].layer.inputs
    tokens = tl.program_id(0).to(token_count.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = tokens < token_count
    for index in tl.static_range(len(projections) - 1):
        if not projections[index].reuses_tokens:
            chunks = load_chunks(x, tokens, inner_batches, length, row_mask, WIDTH, CHUNK)
            operand = to_operand(normalize_chunks(chunks, projections[index].norm, WIDTH), DTYPE)
        _project(operand, outs[index], projections[index], tokens, inner_batches, length, row_mask, HEAD_DIM, BLOCK_N)


def launch_projection(
    block: Block,
    x: Tensor,  # [..., tokens, width]
    q: Tensor | None,  # [..., tokens, heads, head_dim], written
    kv: DenseKV | None,  # written
    dtype: torch.dtype,
    tuned: config_tables.ConfigTable,
) -> None:
    specs, outputs = [], []
    if q is not None:
        specs.append(Projection(block.query, block.attention_norms.before, block.query_norm, block.rope, False))
        outputs.append(q)
    if kv is not None:
        shares_norm = q is not None and block.shares_norm
        specs.append(Projection(block.key, block.source_norm, block.key_norm, block.rope, shares_norm))
        specs.append(Projection(block.value, None, None, None, True))
        outputs += kv
    layers = convert_weights([spec.layer for spec in specs], dtype)
    projections = [
        Projection._make([layer, *map(to_argument, spec[1:-1]), tl.constexpr(spec.reuses_tokens)])
        for layer, spec in zip(layers, specs, strict=True)
    ]
    key = config_tables.get_token_key("projection", x, dtype)
    config = config_tables.get_config(key, get_target(x.device).architecture, tuned)
    for tokens, *outs in split_batch_dims([x, *(out.flatten(-2) for out in outputs)], x.ndim - 2):
        outer, inner, length, width = tokens.shape
        launch(
            projection_kernel,
            triton.cdiv(outer * inner * length, config.block_m),
            x.device,
            config.options,
            x=to_strided(tokens),
            outs=(*map(to_strided, outs), ABSENT),
            projections=(*projections, ABSENT),
            inner_batches=inner,
            length=length,
            token_count=outer * inner * length,
            DTYPE=to_triton_dtype(dtype),
            HEAD_DIM=block.head_dim,
            CHUNK=config_tables.get_chunk_width(width),
            BLOCK_M=config.block_m,
            BLOCK_N=max(config.block_n, block.head_dim if block.transforms_heads else 0),
        )


class _ProjectionKernel(TokenKernel):
    config_name = "projection"

    def check_support(self, context: Context, block: Block, **tensors: Tensor) -> FallbackReason | None:
        return limits.check_projection(block, context.dtype, *tensors.values())


class QueriesKernel(_ProjectionKernel):
    name = "queries"

    def launch(self, context: Context, block: Block, x: Tensor) -> Tensor:
        q = context.empty(*x.shape[:-1], block.heads, block.head_dim)
        launch_projection(block, x, q, None, context.dtype, context.tuned_configs)
        return q


class KeysKernel(_ProjectionKernel):
    name = "keys"

    def launch(self, context: Context, block: Block, source: Tensor) -> DenseKV:
        kv = context.allocate_kv(block, *source.shape[:-1])
        launch_projection(block, source, None, kv, context.dtype, context.tuned_configs)
        return kv


class QueriesAndKeysKernel(_ProjectionKernel):
    name = "projection"

    def launch(self, context: Context, block: Block, x: Tensor) -> Projections:
        q, kv = context.empty(*x.shape[:-1], block.heads, block.head_dim), context.allocate_kv(block, *x.shape[:-1])
        launch_projection(block, x, q, kv, context.dtype, context.tuned_configs)
        return Projections(q, *kv)
