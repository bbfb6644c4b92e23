"""Attention with 8-bit products and no exponential instruction, on an `EightBitKV`.

`int8 query @ int8 key * multiplier` is a base-2 logit in fixed point. An e4m3 bit pattern is nearly linear in the
logarithm of its value, so the logit's integer part and first three fraction bits are the probability itself.

Each tile of keys has its own power-of-two scale for each query, so that a million small probabilities still count.
The accumulator is in the latest tile's units. That makes one FMA both rescale it and add the tile's product in fp32,
which the 8-bit tensor cores cannot do: they sum with fewer bits.
"""

import triton
import triton.language as tl

from tfm_kernels import layers
from tfm_kernels.gpu.device.memory import get_tile_ptrs, load_tile

FRACTION_BITS = tl.constexpr(19)
FIXED_ONE = tl.constexpr(1 << FRACTION_BITS.value)
MAX_LOGIT = tl.constexpr(2000.0)  # in base 2; the difference of two logits then fits 32 bits
TOP_EXPONENT = tl.constexpr(8)  # a tile's largest probability is in (2 ** 7, 2 ** 8]
# The e4m3 code of that bound, plus a half for rounding, in fixed point.
TOP_CODE = tl.constexpr((16 * (TOP_EXPONENT.value + 7) + 1) << (FRACTION_BITS.value - 4))
MAX_DROP = tl.constexpr(60)  # of a tile's exponent below the row's largest; it bounds the accumulator
NO_EXPONENT = tl.constexpr(-4096)
SUM_COLUMNS = tl.constexpr(16)  # the narrowest fp8 product that compiles for sm_100
E4M3_ONE = tl.constexpr(0x38)
VALUE_BLOCK = tl.constexpr(layers.VALUE_BLOCK)

# Of four fixed-point codes: take the high halves, clamp them at zero, and take the low bytes. It needs sm_90.
_PACK_CODES = tl.constexpr(
    "{ .reg .b32 first, second, zero; mov.b32 zero, 0;"
    " prmt.b32 first, $1, $2, 0x7632; max.s16x2 first, first, zero;"
    " prmt.b32 second, $3, $4, 0x7632; max.s16x2 second, second, zero;"
    " prmt.b32 $0, first, second, 0x6420; }"
)


@triton.jit
def encode_e4m3(x):  # |x| <= 448
    """Round to nearest even. After this scaling fp32 has e4m3's exponent bias, and its subnormals."""
    bits = (x * 2.0**-120).to(tl.int32, bitcast=True)
    code = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) & 0x7F
    return (code | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def decode_e4m3(code):
    code = code.to(tl.int32)
    return (((code & 0x7F) << 20) | ((code & 0x80) << 24)).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def round_to_int8(x):  # |x| <= 127
    return tl.floor(x + 0.5).to(tl.int8)


@triton.jit
def quantize_queries(query, scale):  # [queries, head_dim], with the keys' scales applied
    """Return int8 queries and each one's multiplier, which is 0 if a logit could exceed `MAX_LOGIT` or be NaN."""
    query = query.to(tl.float32) * scale
    is_in_range = tl.sum(tl.abs(query), 1) * 127.0 < MAX_LOGIT
    query = tl.where(is_in_range[:, None], query, 0.0) * FIXED_ONE
    multiplier = tl.floor(tl.max(tl.abs(query), 1) * (1.0 / 127.0)) + 1.0
    return round_to_int8(query / multiplier[:, None]), tl.where(is_in_range, multiplier, 0.0).to(tl.int32)


@triton.jit
def to_operand_order(x):  # [rows, keys]
    """Permute each 16 keys, so that a thread's scores are the bytes of its left operand with no shuffle."""
    groups = tl.reshape(x, [x.shape[0], x.shape[1] // 16, 2, 4, 2])
    return tl.reshape(tl.permute(groups, [0, 1, 3, 2, 4]), x.shape)


@triton.jit
def get_value_ptrs(v, start, positions, channels):  # -> [positions, channels]
    """`positions` are key indices in operand order."""
    positions = positions.to(tl.int64)[:, None]
    return start + (positions // VALUE_BLOCK * VALUE_BLOCK + channels[None, :]) * v.token + positions % VALUE_BLOCK


@triton.jit
def load_e4m3_values(v, start, tokens, channels):  # -> [tokens, channels], fp32
    """Gather values in key order, for the exact kernel."""
    positions = (tokens & -15) | ((tokens & 6) << 1) | ((tokens & 8) >> 2)
    return decode_e4m3(tl.load(get_value_ptrs(v, start, positions, channels)))


@triton.jit
def compute_codes(exponents, scores, multiplier, attention_mask):
    """Return the new `(tile_exponent, max_exponent)`, the fixed-point codes, and the factor for the earlier sums."""
    visible_scores = scores if attention_mask is None else tl.where(attention_mask, scores, -(1 << 21))
    exponent = (tl.max(visible_scores, 1) * multiplier + (FIXED_ONE - 1)) >> FRACTION_BITS
    max_exponent = tl.maximum(exponents[1], exponent)
    exponent = tl.maximum(exponent, max_exponent - MAX_DROP)
    codes = scores * multiplier[:, None] + (-exponent * FIXED_ONE + TOP_CODE)[:, None]
    if attention_mask is not None:
        codes = tl.where(attention_mask, codes, 0)
    row_scale = (tl.maximum(exponents[0] - exponent + 127, 0) << 23).to(tl.float32, bitcast=True)
    return (exponent, max_exponent), to_operand_order(codes), row_scale


@triton.jit
def pack_codes(codes, USE_ASSEMBLY: tl.constexpr):
    if USE_ASSEMBLY:
        packed = tl.inline_asm_elementwise(_PACK_CODES, "=r,r,r,r,r", [codes], tl.uint8, True, 4)
    else:
        packed = (tl.maximum(codes, 0) >> (FRACTION_BITS - 3)).to(tl.uint8)
    return packed.to(tl.float8e4nv, bitcast=True)


@triton.jit
def _update_state(state, query, multiplier, key, value, attention_mask, USE_ASSEMBLY: tl.constexpr):
    exponents, row_sum, accumulator = state
    exponents, codes, row_scale = compute_codes(exponents, tl.dot(query, tl.trans(key)), multiplier, attention_mask)
    probs = pack_codes(codes, USE_ASSEMBLY)
    ones = tl.full([value.shape[0], row_sum.shape[1]], E4M3_ONE, tl.uint8).to(tl.float8e4nv, bitcast=True)
    row_sum = tl.fma(row_sum, row_scale[:, None], tl.dot(probs, ones))
    accumulator = tl.fma(accumulator, row_scale[:, None], tl.dot(probs, value.to(tl.float8e4nv, bitcast=True)))
    return exponents, row_sum, accumulator


@triton.jit
def attend_int8(
    query, scale, k, v, key_start, value_start, kv_length, BLOCK_N: tl.constexpr, USE_ASSEMBLY: tl.constexpr
):
    """Return the output before the values' scale and mean, its log-sum-exp terms, and which queries are in range."""
    BLOCK_M: tl.constexpr = query.shape[0]
    HEAD_DIM: tl.constexpr = query.shape[1]
    query, multiplier = quantize_queries(query, scale)
    tokens, channels = tl.arange(0, BLOCK_N), tl.arange(0, HEAD_DIM)
    key_ptrs, value_ptrs = (
        get_tile_ptrs(k, key_start, tokens, channels),
        get_value_ptrs(v, value_start, tokens, channels),
    )
    no_exponent = tl.full([BLOCK_M], NO_EXPONENT, tl.int32)
    state = (no_exponent, no_exponent), tl.zeros([BLOCK_M, SUM_COLUMNS], tl.float32), tl.zeros(query.shape, tl.float32)
    full_end = kv_length // BLOCK_N * BLOCK_N
    for offset in range(0, full_end, BLOCK_N):
        key = tl.load(key_ptrs + tl.cast(offset, tl.int64) * k.token)
        value = tl.load(value_ptrs + tl.cast(offset, tl.int64) * v.token)
        state = _update_state(state, query, multiplier, key, value, None, USE_ASSEMBLY)
    if full_end < kv_length:
        key_mask = full_end + tokens < kv_length
        key = load_tile(key_ptrs + full_end.to(tl.int64) * k.token, key_mask, channels, HEAD_DIM)
        value = tl.load(value_ptrs + full_end.to(tl.int64) * v.token)  # padded with zeros
        state = _update_state(state, query, multiplier, key, value, key_mask[None, :], USE_ASSEMBLY)
    row_sum = tl.max(state[1], 1)  # all columns are equal
    row_sum = tl.where(row_sum == 0.0, 1.0, row_sum)
    row_max = tl.where(kv_length > 0, state[0][0].to(tl.float32), float("-inf"))
    return state[2] / row_sum[:, None], (row_max, tl.log2(row_sum)), multiplier > 0
