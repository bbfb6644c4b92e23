"""The backward pass of `projection.py`, in 16 bits.

One program owns a tile of whole tokens, and iterates over `BLOCK_N` output channels, which are whole heads. It
recomputes those only for RoPE and QK-norm. It stores the normalized tokens for `weight_gradients.py`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.gpu import limits
from tfm_kernels.gpu.backward_launch import BackwardKernel, BackwardLauncher
from tfm_kernels.gpu.device.gemm import compute_outputs, to_operand
from tfm_kernels.gpu.device.gradients import (
    add_output_grads,
    backpropagate_norm,
    compute_norm_gradients,
    create_zeros,
    locate_tile,
    store_chunks,
    store_column_sums,
)
from tfm_kernels.gpu.device.layers import compute_cos_sin, load_frequencies, normalize_chunks, rotate, split_pairs
from tfm_kernels.gpu.device.memory import ABSENT, load_chunk, load_chunks, store_chunk
from tfm_kernels.gpu.projection import get_head_positions
from tfm_kernels.gpu.weights import convert_weights
from tfm_kernels.gradients import ProjectionGradients, get_projection_weights
from tfm_kernels.kernel import Context


class Projection(NamedTuple):
    linear: Any
    rope: Any
    head_norm: Any
    grad: Any  # of the heads
    linear_grad: Any  # written, with RoPE or QK-norm: the gradients before those
    head_dim: tl.constexpr


@triton.jit
def _backpropagate_projection(
    normed_grads, operand, projection, partials, tokens, inner_batches, length, row_mask,
    DTYPE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    HEAD_DIM: tl.constexpr = projection.head_dim
    OUTPUTS: tl.constexpr = projection.linear.layer.outputs
    HAS_ROPE: tl.constexpr = projection.rope.layer is not ABSENT
    HAS_NORM: tl.constexpr = projection.head_norm.layer is not ABSENT
    ROWS: tl.constexpr = tokens.shape[0] * BLOCK_N // HEAD_DIM  # one for each token and head of a tile
    if HAS_ROPE:
        positions = get_head_positions(tokens, length, BLOCK_N // HEAD_DIM)
        cos, sin = compute_cos_sin(load_frequencies(projection.rope.layer, HEAD_DIM, HEAD_DIM), positions)
        angle_grads = tl.zeros([ROWS, HEAD_DIM // 2], tl.float32)
    if HAS_NORM:
        weight_grads, bias_grads = tl.zeros([ROWS, HEAD_DIM], tl.float32), tl.zeros([ROWS, HEAD_DIM], tl.float32)
    # When pipelined, Triton can copy the next `grad` into shared memory that a running wgmma still reads.
    for offset in tl.range(0, OUTPUTS, BLOCK_N, num_stages=1):
        grad = load_chunk(projection.grad, tokens, inner_batches, length, row_mask, offset, OUTPUTS, BLOCK_N)
        if HAS_ROPE or HAS_NORM:
            heads = tl.reshape(compute_outputs(operand, projection.linear.layer, offset, BLOCK_N), [ROWS, HEAD_DIM])
            head_grads = tl.reshape(grad, [ROWS, HEAD_DIM])
            if HAS_ROPE:
                heads = rotate(heads, cos, sin, projection.rope.layer)
            if HAS_NORM:
                bias_grads += head_grads
                input_grads, products = compute_norm_gradients(
                    (heads,), (head_grads,), projection.head_norm.layer, HEAD_DIM
                )
                head_grads, weight_grads = input_grads[0], weight_grads + products[0]
            if HAS_ROPE:
                first, second = split_pairs(heads, projection.rope.layer)
                first_grad, second_grad = split_pairs(head_grads, projection.rope.layer)
                angle_grads += second_grad * first - first_grad * second
                head_grads = rotate(head_grads, cos, -sin, projection.rope.layer)
            grad = tl.reshape(head_grads, [tokens.shape[0], BLOCK_N])
            store_chunk(projection.linear_grad, grad, tokens, inner_batches, length, row_mask, offset, OUTPUTS)
        normed_grads = add_output_grads(normed_grads, grad, projection.linear, offset, partials, DTYPE)
    if HAS_ROPE:
        frequency_grads = angle_grads * positions.to(tl.float32)[:, None]
        store_column_sums(partials, projection.rope.weight_offset, frequency_grads, 0, HEAD_DIM // 2)
    if HAS_NORM:
        store_column_sums(partials, projection.head_norm.weight_offset, weight_grads, 0, HEAD_DIM)
        store_column_sums(partials, projection.head_norm.bias_offset, bias_grads, 0, HEAD_DIM)
    return normed_grads


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count"])
def projection_backward_kernel(
    x, x_grad, normed, norm, projections, partials, inner_batches, length, token_count,
    PARTIAL_COUNT: tl.constexpr, DTYPE: tl.constexpr, CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = projections[0].linear.layer.inputs
    tokens, row_mask = locate_tile(token_count, BLOCK_M)
    if partials is not ABSENT:
        partials += tl.program_id(0).to(tl.int64) * PARTIAL_COUNT
    chunks = load_chunks(x, tokens, inner_batches, length, None, WIDTH, CHUNK)
    normed_chunks = normalize_chunks(chunks, norm.layer, WIDTH)
    store_chunks(normed, normed_chunks, tokens, inner_batches, length, row_mask, WIDTH)
    operand, grads = to_operand(normed_chunks, DTYPE), create_zeros(chunks)
    for index in tl.static_range(len(projections) - 1):
        grads = _backpropagate_projection(
            grads, operand, projections[index], partials, tokens, inner_batches, length, row_mask, DTYPE, BLOCK_N
        )
    grads = backpropagate_norm(chunks, grads, norm, partials, WIDTH)
    store_chunks(x_grad, grads, tokens, inner_batches, length, row_mask, WIDTH)


class ProjectionBackwardKernel(BackwardKernel):
    name = "projection_backward"

    def check_support(
        self, context: Context, block: layers.Block, x: Tensor, value_grad: Tensor | None, **_: Any
    ) -> FallbackReason | None:
        reason = limits.check_projection(block, context.dtype, x)
        return reason or self.check_inputs(context, x, get_projection_weights(block, value_grad is not None))

    def launch(
        self,
        context: Context,
        block: layers.Block,
        x: Tensor,
        heads_grad: Tensor,
        value_grad: Tensor | None,
        with_weights: bool,
    ) -> ProjectionGradients:
        x_grad = context.empty(*x.shape, dtype=x.dtype)
        launcher = BackwardLauncher(context, x, get_projection_weights(block, value_grad is not None) * with_weights)
        specs: list[tuple[Any, ...]] = [(block.query, block.rope, block.query_norm, heads_grad)]
        if value_grad is not None:
            specs = [(block.key, block.rope, block.key_norm, heads_grad), (block.value, None, None, value_grad)]
        normed, projections, products = launcher.allocate_operand(block.width), [], []
        arguments = convert_weights([spec[0] for spec in specs], context.dtype)
        for argument, (layer, rope, head_norm, grad) in zip(arguments, specs, strict=True):
            grad = launcher.pack_tokens(grad.flatten(-2))
            linear_grad = grad if rope is None and head_norm is None else launcher.allocate_operand(len(layer.weight))
            trained = launcher.pack_layer(layer, argument), launcher.pack_layer(rope), launcher.pack_layer(head_norm)
            projections.append(Projection(*trained, grad, linear_grad, tl.constexpr(block.head_dim)))
            products.append((layer, linear_grad, normed))
        launcher.launch(
            projection_backward_kernel,
            products,
            min_block_n=block.head_dim if block.transforms_heads else 0,
            x=launcher.pack_tokens(x),
            x_grad=launcher.pack_tokens(x_grad),
            normed=normed,
            norm=launcher.pack_layer(block.attention_norms.before if value_grad is None else block.source_norm),
            projections=(*projections, ABSENT),
        )
        return ProjectionGradients(x_grad, launcher.sums)
