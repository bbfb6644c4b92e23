"""The layers of `tfm_kernels.layers`, on a tile of tokens. Results are fp32."""

import triton
import triton.language as tl

from tfm_kernels.gpu.device.elementary import cos_and_sin, gelu, one_plus_tanh
from tfm_kernels.gpu.device.memory import ABSENT, get_tile_ptrs, load_tile, load_vector


@triton.jit
def compute_mean(chunks, CHANNELS: tl.constexpr, SQUARED: tl.constexpr):  # -> [tokens, 1]
    total = chunks[0] * chunks[0] if SQUARED else chunks[0]
    for index in tl.static_range(1, len(chunks)):
        total += chunks[index] * chunks[index] if SQUARED else chunks[index]
    return (tl.sum(total, 1) * (1.0 / CHANNELS))[:, None]


@triton.jit
def center_chunks(chunks, norm, CHANNELS: tl.constexpr):  # -> the centered chunks, mean and rstd [tokens, 1]
    CHUNK: tl.constexpr = chunks[0].shape[1]
    mean, centered = tl.zeros([chunks[0].shape[0], 1], tl.float32), chunks
    if norm.centered:
        mean, centered = compute_mean(chunks, CHANNELS, False), ()
        for index in tl.static_range(len(chunks)):
            x = chunks[index] - mean
            if (index + 1) * CHUNK > CHANNELS:
                x = tl.where((tl.arange(0, CHUNK) + index * CHUNK < CHANNELS)[None, :], x, 0.0)
            centered += (x,)
    return centered, mean, tl.rsqrt(compute_mean(centered, CHANNELS, True) + norm.eps)


@triton.jit
def compute_norm_stats(x, norm, CHANNELS: tl.constexpr):
    """Return the mean and rstd of `normalize`, for a kernel that applies them to tokens that it loads again."""
    _, mean, rstd = center_chunks((x,), norm, CHANNELS)
    return mean, rstd


@triton.jit
def scale_and_shift(x, norm, channels, CHANNELS: tl.constexpr):
    if norm.weight is not ABSENT:
        x *= load_vector(norm.weight, channels, CHANNELS)
    if norm.bias is not ABSENT:
        x += load_vector(norm.bias, channels, CHANNELS)
    return x


@triton.jit
def normalize_chunks(chunks, norm, CHANNELS: tl.constexpr):  # as from `load_chunks`, zero in the padding
    CHUNK: tl.constexpr = chunks[0].shape[1]
    if norm is ABSENT:
        return chunks
    else:
        centered, _, rstd = center_chunks(chunks, norm, CHANNELS)
        normed = ()
        for index in tl.static_range(len(chunks)):
            normed += (scale_and_shift(centered[index] * rstd, norm, tl.arange(0, CHUNK) + index * CHUNK, CHANNELS),)
        return normed


@triton.jit
def normalize(x, norm, CHANNELS: tl.constexpr):  # [tokens, padded channels], zero in the padding
    return normalize_chunks((x.to(tl.float32),), norm, CHANNELS)[0]


@triton.jit
def load_weight(
    layer, first_output, first_input, BLOCK_OUT: tl.constexpr, BLOCK_IN: tl.constexpr, TERM: tl.constexpr = 0
):  # -> [in, out]
    """`TERM` is 1 for the low term of a split weight."""
    outputs = tl.arange(0, BLOCK_OUT) + first_output
    inputs = tl.arange(0, BLOCK_IN) + first_input
    ptrs = layer.weight + TERM * layer.outputs * layer.inputs + outputs[None, :] * layer.inputs + inputs[:, None]
    if layer.outputs % BLOCK_OUT == 0 and layer.inputs % BLOCK_IN == 0:
        return tl.load(ptrs)
    else:
        return tl.load(ptrs, (outputs < layer.outputs)[None, :] & (inputs < layer.inputs)[:, None], 0.0)


@triton.jit
def add_bias(x, layer, first_output):
    if layer.bias is not ABSENT:
        outputs = tl.arange(0, x.shape[1]) + first_output
        if layer.outputs % x.shape[1] == 0:
            x += tl.load(layer.bias + outputs).to(tl.float32)[None, :]
        else:
            x += tl.load(layer.bias + outputs, outputs < layer.outputs, 0.0).to(tl.float32)[None, :]
    return x


@triton.jit
def project(x, layer, first_output, BLOCK_OUT: tl.constexpr, PRECISION: tl.constexpr = None):
    """Return `BLOCK_OUT` output channels of the linear `layer`."""
    weight = load_weight(layer, first_output, 0, BLOCK_OUT, x.shape[1]).to(x.dtype)
    return add_bias(tl.dot(x, weight, input_precision=PRECISION), layer, first_output)


@triton.jit
def add_linear(accumulator, x, layer, first_input, PRECISION: tl.constexpr = None):
    """Add the partial product of `layer` for the input channels in `x`, from `first_input`."""
    weight = load_weight(layer, 0, first_input, accumulator.shape[1], x.shape[1]).to(x.dtype)
    return tl.dot(x, weight, accumulator, input_precision=PRECISION)


@triton.jit
def add_mlp(accumulator, x, mlp, CHUNK: tl.constexpr, STAGES: tl.constexpr = None, PRECISION: tl.constexpr = None):
    """Return `accumulator + mlp(x)`, computing `CHUNK` hidden channels at a time."""
    for offset in tl.range(0, mlp.up.outputs, CHUNK, num_stages=STAGES):
        hidden = gelu(project(x, mlp.up, offset, CHUNK, PRECISION), x.dtype)
        accumulator = add_linear(accumulator, hidden.to(x.dtype), mlp.down, offset, PRECISION)
    return add_bias(accumulator, mlp.down, 0)


@triton.jit
def load_frequencies(rope, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):  # -> [1, BLOCK_D / 2]
    if rope is ABSENT:
        return tl.zeros([1, BLOCK_D // 2], tl.float32)
    else:
        return load_vector(rope.inv_freq, tl.arange(0, BLOCK_D // 2), HEAD_DIM // 2)


@triton.jit
def compute_cos_sin(inv_freq, positions):  # -> cos, sin [tokens, pairs]; dead code without RoPE
    return cos_and_sin(positions.to(tl.float32)[:, None] * inv_freq)


@triton.jit
def split_pairs(x, rope):  # [tokens, channels] -> two of [tokens, channels / 2]
    if rope.interleaved:
        first, second = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
    else:
        first, second = tl.split(tl.permute(tl.reshape(x, [x.shape[0], 2, x.shape[1] // 2]), [0, 2, 1]))
    return first, second


@triton.jit
def rotate(x, cos, sin, rope):  # [tokens, channels]
    first, second = split_pairs(x.to(tl.float32), rope)
    rotated = tl.join(first * cos - second * sin, second * cos + first * sin)
    if not rope.interleaved:
        rotated = tl.permute(rotated, [0, 2, 1])
    return tl.reshape(rotated, x.shape)


@triton.jit
def qassmax(query, scaling, head, key_count, HEAD_DIM: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr):
    """Return `query * scale(log n) * (1 + tanh(gate(query)))` for one head. The gate's GEMMs are in `DTYPE`."""
    channels = tl.arange(0, query.shape[1])
    log_count = tl.log(tl.maximum(key_count, 1).to(tl.float32))
    if scaling.has_slopes:
        scaled = query.to(tl.float32) * (tl.load(scaling.scale + head).to(tl.float32) * log_count)
    else:
        up, down = scaling.scale.up, scaling.scale.down
        scale = tl.zeros([query.shape[1]], tl.float32)
        for offset in range(0, up.outputs, 64):
            units = offset + tl.arange(0, 64)
            hidden = tl.load(up.weight + units, units < up.outputs, 0.0).to(tl.float32)[None, :] * log_count
            hidden = gelu(add_bias(hidden, up, offset), tl.float32)
            ptrs = down.weight + (head * HEAD_DIM + channels)[:, None] * down.inputs + units[None, :]
            weight = tl.load(ptrs, (channels < HEAD_DIM)[:, None] & (units < up.outputs)[None, :], 0.0)
            scale += tl.sum(weight.to(tl.float32) * hidden, 1)
        scale = scale[None, :]
        if down.bias is not ABSENT:
            scale += load_vector(down.bias + head * HEAD_DIM, channels, HEAD_DIM)
        scaled = query.to(tl.float32) * scale
    if scaling.gate is not ABSENT:
        # Narrow chunks keep a wide head's weights within every GPU's shared memory.
        CHUNK: tl.constexpr = 64 if query.shape[1] * DTYPE.primitive_bitwidth <= 1024 else 16
        gate = add_mlp(tl.zeros(query.shape, tl.float32), query.to(DTYPE), scaling.gate, CHUNK, 1, PRECISION)
        scaled *= one_plus_tanh(gate)
    return scaled


@triton.jit
def project_head(x, layer, head, rope, angles, norm, HEAD_DIM: tl.constexpr):
    """Return one head's queries or keys: projection, RoPE, QK-norm."""
    projected = project(x, layer, head * HEAD_DIM, HEAD_DIM)
    if rope is not ABSENT:
        projected = rotate(projected, angles[0], angles[1], rope)
    return normalize(projected, norm, HEAD_DIM)


@triton.jit
def load_cells(tensor, start, tokens, row_mask, embedding, WIDTH: tl.constexpr):  # -> [tokens, WIDTH], fp32
    """Load cells from `tensor`. With an `embedding`, load features and project them."""
    if embedding is ABSENT:
        channels = tl.arange(0, WIDTH)
        return load_tile(get_tile_ptrs(tensor, start, tokens, channels), row_mask, channels, WIDTH).to(tl.float32)
    else:
        channels = tl.arange(0, embedding.inputs)
        features = load_tile(get_tile_ptrs(tensor, start, tokens, channels), row_mask, channels, embedding.inputs)
        return project(features, embedding, 0, WIDTH)
