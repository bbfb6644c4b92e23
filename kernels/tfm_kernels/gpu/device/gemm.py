"""Linear layers on tokens that are tuples of chunks. In fp32 the operands are split, as `split.py` describes."""

import triton
import triton.language as tl

from tfm_kernels.gpu.device.layers import add_bias, load_weight
from tfm_kernels.gpu.device.memory import ABSENT, load_vector
from tfm_kernels.gpu.device.split import multiply_split, split_rows


@triton.jit
def to_operand(chunks, DTYPE: tl.constexpr):
    """Convert fp32 chunks to the left operand of `add_product`."""
    if tl.float32 == DTYPE:
        return split_rows(chunks)
    else:
        rounded = ()
        for index in tl.static_range(len(chunks)):
            rounded += (chunks[index].to(DTYPE),)
        return (rounded,)


@triton.jit
def add_product(accumulator, operand, layer, first_output, first_input):
    """Add the operand's product with the tile of `layer.weight` that starts at these channels.

    `finalize_outputs` applies the weight's scales and the bias.
    """
    BLOCK_OUT: tl.constexpr = accumulator.shape[1]
    CHUNK: tl.constexpr = operand[0][0].shape[1]
    if len(operand) == 1:
        for index in tl.static_range(len(operand[0])):
            weight = load_weight(layer, first_output, first_input + index * CHUNK, BLOCK_OUT, CHUNK)
            accumulator = tl.dot(operand[0][index], weight, accumulator)
        return accumulator
    else:
        highs, lows = (), ()
        for index in tl.static_range(len(operand[0])):
            highs += (load_weight(layer, first_output, first_input + index * CHUNK, BLOCK_OUT, CHUNK),)
            lows += (load_weight(layer, first_output, first_input + index * CHUNK, BLOCK_OUT, CHUNK, 1),)
        return accumulator + multiply_split(operand[0], operand[1], highs, lows) * operand[2]


@triton.jit
def finalize_outputs(accumulator, layer, first_output):
    if layer.scale is not ABSENT:
        accumulator *= load_vector(layer.scale, tl.arange(0, accumulator.shape[1]) + first_output, layer.outputs)
    return add_bias(accumulator, layer, first_output)


@triton.jit
def finalize_chunks(accumulators, layer):
    chunks = ()
    for index in tl.static_range(len(accumulators)):
        chunks += (finalize_outputs(accumulators[index], layer, index * accumulators[0].shape[1]),)
    return chunks


@triton.jit
def compute_outputs(operand, layer, first_output, BLOCK_OUT: tl.constexpr):
    """Return `BLOCK_OUT` output channels of `layer`, for an operand of whole tokens."""
    zeros = tl.zeros([operand[0][0].shape[0], BLOCK_OUT], tl.float32)
    return finalize_outputs(add_product(zeros, operand, layer, first_output, 0), layer, first_output)


@triton.jit
def init_accumulators(layer, BLOCK_M: tl.constexpr, CHUNK: tl.constexpr):
    """Return an accumulator for each chunk of the outputs of `layer`."""
    chunks = ()
    for _ in tl.static_range(0, layer.outputs, CHUNK):
        chunks += (tl.zeros([BLOCK_M, CHUNK], tl.float32),)
    return chunks


@triton.jit
def add_inputs(chunks, x, layer, first_input, DTYPE: tl.constexpr):
    """Add the contribution of the input channels in the tile `x` to the accumulators of `init_accumulators`."""
    operand, sums = to_operand((x,), DTYPE), ()
    for index in tl.static_range(len(chunks)):
        sums += (add_product(chunks[index], operand, layer, index * chunks[0].shape[1], first_input),)
    return sums
