"""The backward passes of `layers.py` and `gemm.py`, on tokens that are tuples of fp32 chunks.

A program writes its tile's gradients of all biases and norms to its own row, `partials`, which is `ABSENT` if they are
not needed. Gradients are zero in rows beyond the last token, and in padding channels.
"""

import triton
import triton.language as tl

from tfm_kernels.gpu.device.layers import center_chunks, compute_mean, load_weight
from tfm_kernels.gpu.device.memory import ABSENT, load_vector, store_chunk


@triton.jit
def locate_tile(token_count, BLOCK_M: tl.constexpr):
    """Return the tile's tokens and their mask. Masked rows repeat the last token, so their activations are finite."""
    tokens = tl.program_id(0).to(token_count.dtype) * BLOCK_M + tl.arange(0, BLOCK_M)
    return tl.minimum(tokens, token_count - 1), tokens < token_count


@triton.jit
def add_chunks(first, second):
    sums = ()
    for index in tl.static_range(len(first)):
        sums += (first[index] + second[index],)
    return sums


@triton.jit
def store_chunks(tensor, chunks, tokens, inner_batches, length, row_mask, WIDTH: tl.constexpr):
    for index in tl.static_range(len(chunks)):
        store_chunk(tensor, chunks[index], tokens, inner_batches, length, row_mask, index * chunks[0].shape[1], WIDTH)


@triton.jit
def store_column_sums(partials, OFFSET: tl.constexpr, tile, first_channel, CHANNELS: tl.constexpr):
    """`OFFSET` is negative for a weight that the layer lacks."""
    if partials is not ABSENT and OFFSET >= 0:
        channels = tl.arange(0, tile.shape[1]) + first_channel
        tl.store(partials + OFFSET + channels, tl.sum(tile, 0), channels < CHANNELS)


@triton.jit
def compute_norm_gradients(chunks, grads, norm, CHANNELS: tl.constexpr):
    """Return the gradients of the norm's input `chunks`, and each token's gradient of its weight."""
    CHUNK: tl.constexpr = chunks[0].shape[1]
    centered, _, rstd = center_chunks(chunks, norm, CHANNELS)
    weight_grads, scaled_grads, products, input_grads = (), (), (), ()
    for index in tl.static_range(len(chunks)):
        grad = grads[index]
        weight_grads += (grad * centered[index] * rstd,)
        if norm.weight is not ABSENT:
            grad *= load_vector(norm.weight, tl.arange(0, CHUNK) + index * CHUNK, CHANNELS)
        scaled_grads += (grad,)
        products += (grad * centered[index],)
    slope = compute_mean(products, CHANNELS, False) * rstd * rstd
    centered_grads, _, _ = center_chunks(scaled_grads, norm, CHANNELS)
    for index in tl.static_range(len(chunks)):
        input_grads += ((centered_grads[index] - centered[index] * slope) * rstd,)
    return input_grads, weight_grads


@triton.jit
def backpropagate_norm(chunks, grads, trained, partials, CHANNELS: tl.constexpr):
    if trained.layer is ABSENT:
        return grads
    else:
        input_grads, weight_grads = compute_norm_gradients(chunks, grads, trained.layer, CHANNELS)
        for index in tl.static_range(len(chunks)):
            offset = index * chunks[0].shape[1]
            store_column_sums(partials, trained.weight_offset, weight_grads[index], offset, CHANNELS)
            store_column_sums(partials, trained.bias_offset, grads[index], offset, CHANNELS)
        return input_grads


@triton.jit
def compute_input_grads(operand, layer, first_input, BLOCK_IN: tl.constexpr):
    """Return `BLOCK_IN` channels of `grad @ layer.weight`, for a 16-bit `operand` of whole tokens' gradients."""
    CHUNK: tl.constexpr = operand[0][0].shape[1]
    accumulator = tl.zeros([operand[0][0].shape[0], BLOCK_IN], tl.float32)
    for index in tl.static_range(len(operand[0])):
        weight = load_weight(layer, index * CHUNK, first_input, CHUNK, BLOCK_IN)
        accumulator = tl.dot(operand[0][index], tl.trans(weight), accumulator)
    return accumulator


@triton.jit
def add_output_grads(chunks, grad, trained, first_output, partials, DTYPE: tl.constexpr):
    """Add the contribution of the output channels in the tile `grad` to the input gradients `chunks`."""
    CHUNK: tl.constexpr = chunks[0].shape[1]
    store_column_sums(partials, trained.bias_offset, grad, first_output, trained.layer.outputs)
    operand, sums = grad.to(DTYPE), ()
    for index in tl.static_range(len(chunks)):
        weight = load_weight(trained.layer, first_output, index * CHUNK, grad.shape[1], CHUNK)
        sums += (tl.dot(operand, tl.trans(weight), chunks[index]),)
    return sums


@triton.jit
def create_zeros(chunks):
    zeros = ()
    for _ in tl.static_range(len(chunks)):
        zeros += (tl.zeros(chunks[0].shape, tl.float32),)
    return zeros
