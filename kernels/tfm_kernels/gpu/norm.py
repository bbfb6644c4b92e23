"""A residual addition or RoPE, and the norm after it, in one pass. One program owns a few whole tokens."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims_by_name
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu.config_tables import pad_channels
from tfm_kernels.gpu.device.layers import compute_cos_sin, load_frequencies, normalize, rotate
from tfm_kernels.gpu.device.memory import (
    ABSENT,
    get_token_ptrs,
    load_tile,
    load_vector,
    store_tile,
)
from tfm_kernels.gpu.launch import GpuKernel, launch, to_argument, to_strided
from tfm_kernels.kernel import Context
from tfm_kernels.layers import Linear, Norm, Rope

MAX_WIDTH = 16_384


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count"])
def norm_kernel(
    x, normed, branch, summed, norm, next_bias, rope, inner_batches, length, token_count,
    WIDTH: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0).to(token_count.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    channels = tl.arange(0, BLOCK_D)
    row_mask = tokens < token_count
    tile = load_tile(get_token_ptrs(x, tokens, inner_batches, length, channels), row_mask, channels, WIDTH).to(
        tl.float32
    )
    if branch is not None:
        ptrs = get_token_ptrs(branch, tokens, inner_batches, length, channels)
        tile += load_tile(ptrs, row_mask, channels, WIDTH).to(tl.float32)
    if rope is not ABSENT:
        cos, sin = compute_cos_sin(load_frequencies(rope, WIDTH, BLOCK_D), tokens // length % inner_batches)
        tile = rotate(tile, cos, sin, rope)
    result = normalize(tile, norm, WIDTH)
    if summed is not None:
        if next_bias is not ABSENT:
            tile += load_vector(next_bias, channels, WIDTH)
        store_tile(get_token_ptrs(summed, tokens, inner_batches, length, channels), tile, row_mask, channels, WIDTH)
    store_tile(get_token_ptrs(normed, tokens, inner_batches, length, channels), result, row_mask, channels, WIDTH)


def add_and_normalize(
    x: Tensor,  # [..., tokens, width]
    normed: Tensor,  # receives norm(x + branch)
    norm: Norm | None,
    branch: Tensor | None = None,
    summed: Tensor | None = None,  # receives x + branch + next_bias
    next_bias: Tensor | None = None,  # [width]; lets the next GEMM accumulate into `summed` without a bias
    rope: Rope | None = None,  # then `x` is [sequences, positions, heads, head_dim], with a power-of-two head_dim
) -> None:
    length, width = x.shape[-2:]
    block_m = max(1, 2048 // pad_channels(width))
    for view in split_batch_dims_by_name({"x": x, "normed": normed, "branch": branch, "summed": summed}, x.ndim - 2):
        outer, inner = view["x"].shape[:2]
        launch(
            norm_kernel,
            triton.cdiv(outer * inner * length, block_m),
            x.device,
            {"num_warps": 4 if width <= 4096 else 16},
            x=to_strided(view["x"]),
            normed=to_strided(view["normed"]),
            branch=to_strided(view.get("branch")),
            summed=to_strided(view.get("summed")),
            norm=to_argument(norm),
            next_bias=to_argument(next_bias),
            rope=to_argument(rope),
            inner_batches=inner,
            length=length,
            token_count=outer * inner * length,
            WIDTH=width,
            BLOCK_D=pad_channels(width),
            BLOCK_M=block_m,
        )


class _NormKernel(GpuKernel):
    name = "norm"

    def check_support(self, context: Context, x: Tensor, norm: Norm | None, **_: Any) -> FallbackReason | None:
        is_supported = x.numel() > 0 and x.shape[-1] <= MAX_WIDTH
        reason = check_condition(norm, Cause.UNSUPPORTED_ARGUMENT, "norm is None")
        return reason or check_condition(
            is_supported, Cause.UNSUPPORTED_SHAPE, f"tokens of at most {MAX_WIDTH} channels"
        )


class NormKernel(_NormKernel):
    def launch(self, context: Context, x: Tensor, norm: Norm, dtype: torch.dtype | None) -> Tensor:
        normed = context.empty(*x.shape, dtype=dtype)
        add_and_normalize(x, normed, norm)
        return normed


class AddNormKernel(_NormKernel):
    def launch(self, context: Context, x: Tensor, branch: Tensor, norm: Norm, out: Tensor) -> None:
        add_and_normalize(x, out, norm, branch=branch)


class PreMlpKernel(_NormKernel):
    def launch(self, context: Context, x: Tensor, branch: Tensor, norm: Norm, down: Linear, out: Tensor) -> Tensor:
        normed = context.empty(*out.shape)
        add_and_normalize(x, normed, norm, branch=branch, summed=out, next_bias=down.bias)
        return normed


class RopeNormKernel(GpuKernel):
    name = "norm"

    def check_support(self, context: Context, heads: Tensor, rope: Rope | None, **_: Any) -> FallbackReason | None:
        is_supported = heads.numel() > 0 and heads.shape[-1] == pad_channels(heads.shape[-1])
        reason = check_condition(rope, Cause.UNSUPPORTED_ARGUMENT, "rope is None")
        return reason or check_condition(is_supported, Cause.UNSUPPORTED_SHAPE, "a head_dim that is a power of two")

    def launch(self, context: Context, heads: Tensor, rope: Rope, norm: Norm | None) -> Tensor:
        result, shape = context.empty(*heads.shape), (-1, *heads.shape[-3:])
        add_and_normalize(heads.reshape(shape), result.view(shape), norm, rope=rope)
        return result
