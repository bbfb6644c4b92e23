"""The part of a block after attention: output projection, residuals, norms and MLP.

One program owns a tile of whole tokens, so `out` may be `x`. Its registers hold one accumulator of the block's width.
The residual between the two halves therefore passes through `out`, where it stays in the cache, and the MLP's input
stays in shared memory. The hidden activations exist only as chunks of `BLOCK_N` channels.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.device.elementary import activate
from tfm_kernels.gpu.device.gemm import add_inputs, compute_outputs, finalize_chunks, init_accumulators, to_operand
from tfm_kernels.gpu.device.layers import normalize_chunks
from tfm_kernels.gpu.device.memory import ABSENT, load_chunk, load_chunks, store_chunk
from tfm_kernels.gpu.launch import TokenKernel, get_target, launch, to_argument, to_strided, to_triton_dtype
from tfm_kernels.gpu.weights import convert_weights
from tfm_kernels.kernel import Context
from tfm_kernels.layers import Block, Linear, Norms


class Branch(NamedTuple):
    """A branch's last linear layer, and the norms of its residual connection."""

    layer: Any
    before: Any
    on_branch: Any
    after: Any
    width: tl.constexpr


@triton.jit
def accumulate_output(
    attention_output, layer, tokens, inner_batches, length, row_mask,
    DTYPE: tl.constexpr, CHUNK: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Return the accumulators of the output projection `layer`."""
    chunks = init_accumulators(layer, tokens.shape[0], CHUNK)
    for offset in range(0, layer.inputs, BLOCK_N):
        tile = load_chunk(attention_output, tokens, inner_batches, length, row_mask, offset, layer.inputs, BLOCK_N)
        chunks = add_inputs(chunks, tile, layer, offset, DTYPE)
    return chunks


@triton.jit
def accumulate_mlp(
    chunks, operand, up, gate, down, ACTIVATION: tl.constexpr, DTYPE: tl.constexpr, BLOCK_N: tl.constexpr
):
    """Add the MLP's products to the accumulators `chunks` of `down`."""
    for offset in range(0, up.outputs, BLOCK_N):
        hidden = compute_outputs(operand, up, offset, BLOCK_N)
        if gate is ABSENT:
            hidden = activate(hidden, ACTIVATION, DTYPE)
        else:
            hidden *= activate(compute_outputs(operand, gate, offset, BLOCK_N), "silu", DTYPE)
        chunks = add_inputs(chunks, hidden, down, offset, DTYPE)
    return chunks


@triton.jit
def _add_branch(x, out, accumulators, branch, tokens, inner_batches, length, row_mask):
    """Write `after(x + on_branch(branch))` to `out`."""
    CHUNK: tl.constexpr = accumulators[0].shape[1]
    chunks, sums = normalize_chunks(finalize_chunks(accumulators, branch.layer), branch.on_branch, branch.width), ()
    for index in tl.static_range(len(chunks)):
        sums += (
            chunks[index] + load_chunk(x, tokens, inner_batches, length, row_mask, index * CHUNK, branch.width, CHUNK),
        )
        if branch.after is ABSENT:  # storing at once frees the registers for the next chunk
            store_chunk(out, sums[index], tokens, inner_batches, length, row_mask, index * CHUNK, branch.width)
    if branch.after is not ABSENT:
        sums = normalize_chunks(sums, branch.after, branch.width)
        for index in tl.static_range(len(sums)):
            store_chunk(out, sums[index], tokens, inner_batches, length, row_mask, index * CHUNK, branch.width)


@triton.jit(do_not_specialize=["inner_batches", "length", "mlp_length", "out_length", "token_count"])
def post_attention_kernel(
    x, attention_output, out, attention, mlp, up, gate, inner_batches, length, mlp_length, out_length, token_count,
    DTYPE: tl.constexpr, ACTIVATION: tl.constexpr, CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The three lengths are equal. If the compiler knew, it would keep pointers live across the loops, and spill."""
    tokens = tl.program_id(0).to(token_count.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    row_mask = tokens < token_count
    chunks = accumulate_output(
        attention_output, attention.layer, tokens, inner_batches, length, row_mask, DTYPE, CHUNK, BLOCK_N
    )
    _add_branch(x, out, chunks, attention, tokens, inner_batches, mlp_length, row_mask)

    if mlp is not ABSENT:
        tl.debug_barrier()  # other threads read what this one has stored
        residual = load_chunks(out, tokens, inner_batches, mlp_length, row_mask, mlp.width, CHUNK)
        operand = to_operand(normalize_chunks(residual, mlp.before, mlp.width), DTYPE)
        chunks = init_accumulators(mlp.layer, BLOCK_M, CHUNK)
        chunks = accumulate_mlp(chunks, operand, up, gate, mlp.layer, ACTIVATION, DTYPE, BLOCK_N)
        _add_branch(out, out, chunks, mlp, tokens, inner_batches, out_length, row_mask)


def _pack_branch(layer: Any, norms: Norms) -> Branch:
    before, on_branch, after = map(to_argument, norms)
    return Branch(layer, before, on_branch, after, layer.outputs)


def launch_post_attention(
    block: Block,
    x: Tensor,  # [..., tokens, width]
    attention_output: Tensor,  # [..., tokens, heads * head_dim]
    out: Tensor,  # like x, and may be x
    dtype: torch.dtype,
    tuned: config_tables.ConfigTable,
) -> None:
    mlp = block.mlp
    mlp_layers: list[Linear | None] = [None] * 3 if mlp is None else [mlp.up, mlp.down, mlp.gate]
    output, up, down, gate = convert_weights([block.output, *mlp_layers], dtype)
    key = config_tables.get_token_key("post_attention", x, dtype)
    config = config_tables.get_config(key, get_target(x.device).architecture, tuned)
    for views in split_batch_dims([x, attention_output, out], x.ndim - 2):
        outer, inner, length, width = views[0].shape
        launch(
            post_attention_kernel,
            triton.cdiv(outer * inner * length, config.block_m),
            x.device,
            config.options,
            x=to_strided(views[0]),
            attention_output=to_strided(views[1]),
            out=to_strided(views[2]),
            attention=_pack_branch(output, block.attention_norms._replace(before=None)),
            mlp=ABSENT if mlp is None else _pack_branch(down, block.mlp_norms),
            up=up,
            gate=gate,
            inner_batches=inner,
            length=length,
            mlp_length=length,
            out_length=length,
            token_count=outer * inner * length,
            DTYPE=to_triton_dtype(dtype),
            ACTIVATION=None if mlp is None else mlp.activation,
            CHUNK=config_tables.get_chunk_width(width),
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n if mlp is None or mlp.gate is None else max(16, config.block_n // 2),
        )


class PostAttentionKernel(TokenKernel):
    name = "finish"
    config_name = "post_attention"

    def check_support(self, context: Context, block: Block, x: Tensor, **_: Any) -> FallbackReason | None:
        return limits.check_split_block(block, context.dtype, x)

    def launch(self, context: Context, block: Block, x: Tensor, attention_output: Tensor, out: Tensor) -> None:
        launch_post_attention(block, x, attention_output.flatten(-2), out, context.dtype, context.tuned_configs)
