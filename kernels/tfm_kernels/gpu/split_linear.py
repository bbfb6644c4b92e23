"""An fp32 linear layer of any width on the 16-bit tensor cores, as `device/split.py` describes.

One launch splits the tokens, one the weight, and one multiplies them. There, one program owns a tile of the result.
Consecutive programs share their tokens, and all share the weight, so both are read from L2.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.device.gemm import add_product, finalize_outputs
from tfm_kernels.gpu.device.memory import get_head_ptr, load_tile, store_chunk
from tfm_kernels.gpu.launch import TokenKernel, get_target, launch, to_strided
from tfm_kernels.gpu.weights import BLOCK_M, convert_rows, convert_weights
from tfm_kernels.kernel import Context
from tfm_kernels.layers import Linear
from tfm_kernels.recorder import allocate_temporary

BLOCK_IN = 64


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count"])
def split_tokens_kernel(
    x, terms, scales, inner_batches, length, token_count, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr
):
    tokens = tl.program_id(0).to(token_count.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = get_head_ptr(x, tokens // length, inner_batches, 0) + (tokens % length).to(tl.int64) * x.token
    convert_rows(rows[:, None], tokens, token_count, x.channel, terms, scales, WIDTH)


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count"])
def split_linear_kernel(
    terms, scales, out, layer, inner_batches, length, token_count,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_IN: tl.constexpr,
):  # fmt: skip
    output_tiles: tl.constexpr = (layer.outputs + BLOCK_N - 1) // BLOCK_N
    first_output = tl.program_id(0) % output_tiles * BLOCK_N
    tokens = (tl.program_id(0) // output_tiles).to(token_count.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = tokens < token_count
    scale = tl.load(scales + tokens, row_mask, 0.0)[:, None]
    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for offset in range(0, layer.inputs, BLOCK_IN):
        channels = offset + tl.arange(0, BLOCK_IN)
        ptrs = terms + tokens.to(tl.int64)[:, None] * layer.inputs + channels[None, :]
        high = load_tile(ptrs, row_mask, channels, layer.inputs)
        low = load_tile(ptrs + token_count.to(tl.int64) * layer.inputs, row_mask, channels, layer.inputs)
        accumulator = add_product(accumulator, ((high,), (low,), scale), layer, first_output, offset)
    result = finalize_outputs(accumulator, layer, first_output)
    store_chunk(out, result, tokens, inner_batches, length, row_mask, first_output, layer.outputs)


class SplitLinearKernel(TokenKernel):
    name = "linear"
    config_name = "split_linear"

    def check_support(self, context: Context, x: Tensor, layer: Linear) -> FallbackReason | None:
        is_profitable = context.dtype == x.dtype == torch.float32 and limits.has_many_tokens(x)
        return check_condition(
            is_profitable, Cause.PYTORCH_IS_FAST, "a small or 16-bit matmul"
        ) or limits.check_no_tf32(context.dtype)

    def launch(self, context: Context, x: Tensor, layer: Linear) -> Tensor:
        outputs, inputs = layer.weight.shape
        result, (operand,) = context.empty(*x.shape[:-1], outputs), convert_weights([layer], torch.float32)
        key, architecture = self.get_config_key(context, x=x), get_target(x.device).architecture
        config = config_tables.get_config(key, architecture, context.tuned_configs)
        for tokens, out in split_batch_dims([x, result], x.ndim - 2):
            outer, inner, length, _ = tokens.shape
            token_count = outer * inner * length
            shared = {
                "terms": allocate_temporary(x, (2, token_count, inputs), torch.float16),
                "scales": allocate_temporary(x, (token_count,), torch.float32),
                "inner_batches": inner,
                "length": length,
                "token_count": token_count,
            }
            launch(
                split_tokens_kernel,
                triton.cdiv(token_count, BLOCK_M),
                x.device,
                {},
                **shared,
                x=to_strided(tokens),
                WIDTH=inputs,
                BLOCK_M=BLOCK_M,
            )
            launch(
                split_linear_kernel,
                triton.cdiv(token_count, config.block_m) * triton.cdiv(outputs, config.block_n),
                x.device,
                config.options,
                **shared,
                out=to_strided(out),
                layer=operand,
                BLOCK_M=config.block_m,
                BLOCK_N=config.block_n,
                BLOCK_IN=BLOCK_IN,
            )
        return result
