"""Pointer arithmetic, loads and stores. Indices are cast to int64 before they multiply a stride."""

import triton
import triton.language as tl

# Marks a missing layer or weight. Triton 3.6 cannot compare a tuple that contains None.
ABSENT = tl.constexpr(False)


@triton.jit
def get_head_ptr(tensor, batch, inner_batches, head):
    """Return the pointer to a head's first token in a `Strided` tensor. `batch` is a scalar or one index per token."""
    outer = (batch // inner_batches).to(tl.int64)
    inner = (batch % inner_batches).to(tl.int64)
    return tensor.data + outer * tensor.outer + inner * tensor.inner + tl.cast(head, tl.int64) * tensor.head


@triton.jit
def get_tile_ptrs(tensor, start, tokens, channels):  # -> [tokens, channels]
    return (start + tokens.to(tl.int64) * tensor.token)[:, None] + channels.to(tl.int64)[None, :] * tensor.channel


@triton.jit
def get_token_ptrs(tensor, tokens, inner_batches, length, channels):
    """Like `get_tile_ptrs`, for flat `tokens` indices over sequences of `length`."""
    return get_tile_ptrs(tensor, get_head_ptr(tensor, tokens // length, inner_batches, 0), tokens % length, channels)


@triton.jit
def load_tile(ptrs, row_mask, channels, CHANNELS: tl.constexpr):
    """Load a tile, with zeros in padding channels and where `row_mask` (None: all rows) is false."""
    if tl.constexpr(CHANNELS) % channels.shape[0] != 0:
        mask = (channels < CHANNELS)[None, :]
        if row_mask is not None:
            mask &= row_mask[:, None]
        return tl.load(ptrs, mask, 0.0)
    elif row_mask is not None:
        return tl.load(ptrs, row_mask[:, None], 0.0)
    else:
        return tl.load(ptrs)


@triton.jit
def store_tile(ptrs, tile, row_mask, channels, CHANNELS: tl.constexpr):
    mask = row_mask[:, None]
    if tl.constexpr(CHANNELS) % channels.shape[0] != 0:
        mask &= (channels < CHANNELS)[None, :]
    tl.store(ptrs, tile.to(ptrs.dtype.element_ty), mask)


@triton.jit
def load_chunk(tensor, tokens, inner_batches, length, row_mask, offset, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """Load `CHUNK` channels of flat `tokens`, from channel `offset`, in fp32."""
    channels = tl.arange(0, CHUNK) + offset
    ptrs = get_token_ptrs(tensor, tokens, inner_batches, length, channels)
    return load_tile(ptrs, row_mask, channels, WIDTH).to(tl.float32)


@triton.jit
def load_chunks(tensor, tokens, inner_batches, length, row_mask, WIDTH: tl.constexpr, CHUNK: tl.constexpr):
    """Load whole tokens as a tuple of chunks, since a tile's shape must be a power of two."""
    chunks = ()
    for offset in tl.static_range(0, WIDTH, CHUNK):
        chunks += (load_chunk(tensor, tokens, inner_batches, length, row_mask, offset, WIDTH, CHUNK),)
    return chunks


@triton.jit
def store_chunk(tensor, chunk, tokens, inner_batches, length, row_mask, offset, WIDTH: tl.constexpr):
    if tensor is not ABSENT:
        channels = tl.arange(0, chunk.shape[1]) + offset
        store_tile(get_token_ptrs(tensor, tokens, inner_batches, length, channels), chunk, row_mask, channels, WIDTH)


@triton.jit
def load_vector(pointer, channels, CHANNELS: tl.constexpr):  # -> [1, channels], fp32
    if tl.constexpr(CHANNELS) % channels.shape[0] != 0:
        return tl.load(pointer + channels, channels < CHANNELS, 0.0).to(tl.float32)[None, :]
    else:
        return tl.load(pointer + channels).to(tl.float32)[None, :]


@triton.jit
def load_channel_terms(tensor, batch, inner_batches, head, channels, HEAD_DIM: tl.constexpr):  # -> [1, channels], fp32
    """Load one head's scales or means of a quantized cache."""
    ptrs = get_head_ptr(tensor, batch, inner_batches, head) + channels * tensor.channel
    return tl.load(ptrs, channels < HEAD_DIM, 0.0).to(tl.float32)[None, :]


@triton.jit
def apply_kv_scale(x, scale, batch, inner_batches, head, HEAD_DIM: tl.constexpr):  # [tokens, padded channels]
    """Multiply `x` by the key or value `scale` of an int8 cache, if any."""
    if scale is not None:
        x = x.to(tl.float32) * load_channel_terms(scale, batch, inner_batches, head, tl.arange(0, x.shape[1]), HEAD_DIM)
    return x


@triton.jit
def load_key_count(key_counts, batch, inner_batches, key_count):
    """Return the table's own key count, if it has one. It is clamped, since a captured graph cannot check it first."""
    if key_counts is not None:
        batch_key_count = tl.load(get_head_ptr(key_counts, batch, inner_batches, 0))
        key_count = tl.minimum(tl.maximum(batch_key_count, 0), key_count).to(key_count.dtype)
    return key_count


@triton.jit
def locate_packed(group, first_token, length, pack_size, batch_size, BLOCK: tl.constexpr):
    """Return each row's sequence, position and mask, in a tile of `pack_size` concatenated sequences.

    A sequence longer than the tile has `pack_size == 1`, and the tile starts at its `first_token`.
    """
    offsets = first_token + tl.arange(0, BLOCK)
    index = offsets // length
    sequence = group * pack_size + index
    return sequence, offsets - index * length, (index < pack_size) & (sequence < batch_size)
