"""A block on few tokens as several launches, which the plan runs in one native call."""

from typing import Any

import torch
from torch import Tensor

from tfm_kernels.cpu.attention import launch_attention
from tfm_kernels.cpu.launch import CpuKernel
from tfm_kernels.cpu.post_attention import launch_post_attention
from tfm_kernels.cpu.projection import launch_projection
from tfm_kernels.cpu.sizes import MAX_SPLIT_BLOCK_TOKENS
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import Context, check_block
from tfm_kernels.layers import Block, DenseKV, KVCache
from tfm_kernels.recorder import allocate_temporary


def launch_split_block(
    block: Block,
    x: Tensor,  # [..., tokens, width]
    out: Tensor,  # [..., queries, width]: the outputs of the leading tokens
    dtype: torch.dtype,
    kv: KVCache | None = None,  # None for self-attention
) -> None:
    if kv is None:
        key, value = (allocate_temporary(x, (*x.shape[:-1], block.key_heads, block.head_dim), dtype) for _ in range(2))
        launch_projection(block, x, key.flatten(-2), value.flatten(-2), dtype)
        kv, x = DenseKV(key, value), x[..., : out.shape[-2], :]
    q, attention_output = (allocate_temporary(x, (*x.shape[:-1], block.heads, block.head_dim), dtype) for _ in range(2))
    launch_projection(block, x, q.flatten(-2), None, dtype)
    launch_attention(q, kv, attention_output, block.scale, scaling=block.scaling)
    launch_post_attention(block, x, attention_output.flatten(-2), out, dtype)


def _check_small_block(context: Context, block: Block, x: Tensor, out: Tensor) -> FallbackReason | None:
    is_small = x.shape[:-1].numel() <= min(MAX_SPLIT_BLOCK_TOKENS, context.get_tile_tokens(block))
    return check_condition(is_small, Cause.UNSUPPORTED_SHAPE, "a small call") or check_block(context, block, out)


class SmallCrossBlockKernel(CpuKernel):
    name = "block"

    def check_support(
        self, context: Context, block: Block, x: Tensor, kv: KVCache, out: Tensor, **options: Any
    ) -> FallbackReason | None:
        is_supported = kv.length > 0 and all(option is None for option in options.values())
        reason = check_condition(is_supported, Cause.UNSUPPORTED_ARGUMENT, "an option is set, or there are no keys")
        return reason or _check_small_block(context, block, x, out)

    def launch(self, context: Context, block: Block, x: Tensor, kv: KVCache, out: Tensor, **_: Any) -> None:
        launch_split_block(block, x, out, context.dtype, kv)


class SmallSelfBlockKernel(CpuKernel):
    name = "block"
    packs_sequences = True

    def check_support(self, context: Context, block: Block, x: Tensor, out: Tensor) -> FallbackReason | None:
        return _check_small_block(context, block, x, out)

    def launch(self, context: Context, block: Block, x: Tensor, out: Tensor) -> None:
        launch_split_block(block, x, out, context.dtype)
