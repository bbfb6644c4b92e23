"""A wide block for a few tokens, where reading the weights dominates the time.

One program owns 16 tokens and 16 outputs of one linear layer, so that even one token occupies many multiprocessors.
It reads its weight rows once, in their stored dtype, with a norm prologue and a GELU or residual epilogue.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims_by_name
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.attention import launch_attention
from tfm_kernels.gpu.device.elementary import gelu
from tfm_kernels.gpu.device.layers import add_bias, compute_norm_stats, load_weight, scale_and_shift
from tfm_kernels.gpu.device.memory import ABSENT, get_token_ptrs, load_tile, store_tile
from tfm_kernels.gpu.launch import GpuKernel, launch, to_argument, to_strided, to_triton_dtype
from tfm_kernels.gpu.norm import add_and_normalize
from tfm_kernels.kernel import Context
from tfm_kernels.layers import Block, Head, KVCache, Linear, Mlp, Norm
from tfm_kernels.recorder import allocate_temporary

BLOCK_M = 16
BLOCK_OUT = 256 if triton.knobs.runtime.interpret else 16  # the interpreter's cost is per program
BLOCK_IN = 128


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count"])
def linear_kernel(
    x, residual, out, layer, norm, inner_batches, length, token_count,
    DTYPE: tl.constexpr, GELU: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    output_tiles: tl.constexpr = (layer.outputs + BLOCK_OUT - 1) // BLOCK_OUT
    first_output = tl.program_id(0) % output_tiles * BLOCK_OUT
    tokens = tl.program_id(0) // output_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = tokens < token_count
    if norm is not ABSENT:
        channels = tl.arange(0, BLOCK_D)
        rows = load_tile(get_token_ptrs(x, tokens, inner_batches, length, channels), row_mask, channels, layer.inputs)
        mean, rstd = compute_norm_stats(rows.to(tl.float32), norm, layer.inputs)

    accumulator = tl.zeros([BLOCK_M, BLOCK_OUT], tl.float32)
    for first_input in range(0, layer.inputs, BLOCK_IN):
        inputs = first_input + tl.arange(0, BLOCK_IN)
        chunk = load_tile(get_token_ptrs(x, tokens, inner_batches, length, inputs), row_mask, inputs, BLOCK_IN)
        if norm is not ABSENT:
            chunk = scale_and_shift((chunk.to(tl.float32) - mean) * rstd, norm, inputs, BLOCK_IN)
        weight = load_weight(layer, first_output, first_input, BLOCK_OUT, BLOCK_IN)
        accumulator = tl.dot(chunk.to(DTYPE), weight.to(DTYPE), accumulator)

    accumulator = add_bias(accumulator, layer, first_output)
    if GELU:
        accumulator = gelu(accumulator, DTYPE)
    outputs = first_output + tl.arange(0, BLOCK_OUT)
    if residual is not None:
        ptrs = get_token_ptrs(residual, tokens, inner_batches, length, outputs)
        accumulator += load_tile(ptrs, row_mask, outputs, layer.outputs).to(tl.float32)
    store_tile(
        get_token_ptrs(out, tokens, inner_batches, length, outputs), accumulator, row_mask, outputs, layer.outputs
    )


def _launch_linear(
    layer: Linear,
    x: Tensor,  # [..., tokens, inputs]
    out: Tensor,  # [..., tokens, outputs]: receives residual + layer(norm(x)), or its GELU
    dtype: torch.dtype,
    norm: Norm | None = None,
    with_gelu: bool = False,
    residual: Tensor | None = None,
) -> None:
    outputs, inputs = layer.weight.shape
    for view in split_batch_dims_by_name({"x": x, "residual": residual, "out": out}, x.ndim - 2):
        outer, inner, length = view["x"].shape[:3]
        token_count = outer * inner * length
        launch(
            linear_kernel,
            triton.cdiv(token_count, BLOCK_M) * triton.cdiv(outputs, BLOCK_OUT),
            x.device,
            {"num_warps": 4 if inputs <= 512 or norm is None else 8, "num_stages": 3},
            x=to_strided(view["x"]),
            residual=to_strided(view.get("residual")),
            out=to_strided(view["out"]),
            layer=to_argument(layer),
            norm=to_argument(norm),
            inner_batches=inner,
            length=length,
            token_count=token_count,
            DTYPE=to_triton_dtype(dtype),
            GELU=with_gelu,
            BLOCK_D=config_tables.pad_channels(inputs),
            BLOCK_M=BLOCK_M,
            BLOCK_OUT=BLOCK_OUT,
            BLOCK_IN=BLOCK_IN,
        )


def launch_few_token_mlp(
    mlp: Mlp, norm: Norm | None, x: Tensor, out: Tensor, dtype: torch.dtype, residual: Tensor | None = None
) -> None:
    hidden = allocate_temporary(x, (*x.shape[:-1], mlp.hidden), dtype)
    _launch_linear(mlp.up, x, hidden, dtype, norm=norm, with_gelu=True)
    _launch_linear(mlp.down, hidden, out, dtype, residual=residual)


def launch_few_token_block(
    block: Block,
    x: Tensor,  # [..., tokens, width]
    kv: KVCache,
    out: Tensor,  # like x, and may be x
    dtype: torch.dtype,
    tuned: config_tables.ConfigTable,
) -> None:
    assert block.mlp is not None
    tokens = x.shape[:-1]
    q, attention_output = (allocate_temporary(x, (*tokens, block.heads, block.head_dim), dtype) for _ in range(2))
    residual = allocate_temporary(x, x.shape, torch.float32)
    _launch_linear(block.query, x, q.flatten(-2), dtype, norm=block.attention_norms.before)
    if block.query_norm is not None:
        add_and_normalize(q, q, block.query_norm)
    launch_attention(q, kv, attention_output, block.scale, scaling=block.scaling, tuned=tuned)
    _launch_linear(block.output, attention_output.flatten(-2), residual, dtype, residual=x)
    launch_few_token_mlp(block.mlp, block.mlp_norms.before, residual, out, dtype, residual=residual)


class FewTokenHeadKernel(GpuKernel):
    name = "linear"

    def check_support(self, context: Context, head: Head, x: Tensor, out: Tensor) -> FallbackReason | None:
        is_supported = limits.is_few_token_mlp(head.mlp, x, context.dtype)
        return check_condition(is_supported, Cause.UNSUPPORTED_SHAPE, "a GELU MLP on a few 16-bit tokens")

    def launch(self, context: Context, head: Head, x: Tensor, out: Tensor) -> None:
        launch_few_token_mlp(head.mlp, head.norm, x, out, context.dtype)


class FewTokenBlockKernel(GpuKernel):
    name = "linear"
    splits_keys = True

    def check_support(
        self, context: Context, block: Block, x: Tensor, kv: KVCache, out: Tensor, **options: Any
    ) -> FallbackReason | None:
        is_exact = limits.check_int8_kv(context, kv) is not None
        is_plain = is_exact and kv.length > 0 and all(option is None for option in options.values())
        is_supported = is_plain and limits.is_few_token_block(block, x, context.dtype)
        return check_condition(is_supported, Cause.UNSUPPORTED_SHAPE, "a pre-norm GELU block on a few 16-bit tokens")

    def get_config_key(
        self, context: Context, block: Block, x: Tensor, kv: KVCache, **_: Any
    ) -> config_tables.ConfigKey:
        return config_tables.get_attention_key(x.shape[-2], kv.length, block.head_dim, context.dtype)

    def launch(self, context: Context, block: Block, x: Tensor, kv: KVCache, out: Tensor, **_: Any) -> None:
        launch_few_token_block(block, x, kv, out, context.dtype, context.tuned_configs)
