"""fp32 products on the 16-bit tensor cores.

A value is `scale * (high + low)`, with two fp16 terms that hold 22 bits and a power-of-two scale that a group of values
shares. Three of the four products are computed, since `low * low` is below fp32's precision. The absolute error of a
value is at most `2 ** -39` of its group's maximum, so values down to `2 ** -17` of that keep all 22 bits.
"""

import triton
import triton.language as tl

from tfm_kernels.gpu.device.memory import get_tile_ptrs
from tfm_kernels.gpu.device.softmax import compute_lse, finalize_softmax, init_softmax, shift_scores

HIGH_EXPONENT = tl.constexpr(14)  # of a group's maximum after scaling; rounding up cannot overflow fp16


@triton.jit
def get_split_scale(maximum):
    """Return the scale of a group whose largest magnitude is `maximum`, and the scale's reciprocal."""
    exponent = (maximum.to(tl.int32, bitcast=True) >> 23) & 255  # biased
    exponent = tl.maximum(exponent - HIGH_EXPONENT, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_terms(scaled):
    high = scaled.to(tl.float16)
    return high, (scaled - high.to(tl.float32)).to(tl.float16)


@triton.jit
def split_rows(chunks):
    """Split whole tokens, with a scale each. Return the high chunks, the low chunks and the scales `[tokens, 1]`."""
    magnitude = tl.abs(chunks[0])
    for index in tl.static_range(1, len(chunks)):
        magnitude = tl.maximum(magnitude, tl.abs(chunks[index]))
    scale, reciprocal = get_split_scale(tl.max(magnitude, 1)[:, None])
    highs, lows = (), ()
    for index in tl.static_range(len(chunks)):
        high, low = split_terms(chunks[index] * reciprocal)
        highs, lows = highs + (high,), lows + (low,)  # noqa: RUF005 - Triton has no unpacking
    return highs, lows, scale


@triton.jit
def multiply_split(left_highs, left_lows, right_highs, right_lows):
    """Return the sum of the chunks' products, without the scales.

    Tensor cores truncate each sum. So the small terms come first, and callers add the result to their own accumulator.
    """
    product = tl.zeros([left_highs[0].shape[0], right_highs[0].shape[1]], tl.float32)
    for index in tl.static_range(len(left_highs)):
        product = tl.dot(left_lows[index], right_highs[index], product)
        product = tl.dot(left_highs[index], right_lows[index], product)
    for index in tl.static_range(len(left_highs)):
        product = tl.dot(left_highs[index], right_highs[index], product)
    return product


@triton.jit
def _update_state(state, query, key_ptrs, value_ptrs, key_scale, value_scale, attention_mask):
    row_max, row_sum, accumulator, max_key_scale, max_value_scale = state
    BLOCK_D: tl.constexpr = accumulator.shape[1]
    key_high, key_low = tl.trans(tl.load(key_ptrs)), tl.trans(tl.load(key_ptrs + BLOCK_D))
    scores = multiply_split(query[0], query[1], (key_high,), (key_low,)) * (query[2] * key_scale)
    if attention_mask is not None:
        scores = tl.where(attention_mask, scores, float("-inf"))
    row_max, exponents, row_scale = shift_scores(row_max, scores, 1.0, tl.float32, "prescaled")
    probs = tl.exp2(exponents)
    high, low = split_terms(probs * 2.0**HIGH_EXPONENT)
    product = multiply_split((high,), (low,), (tl.load(value_ptrs),), (tl.load(value_ptrs + BLOCK_D),))
    accumulator = accumulator * row_scale[:, None] + product * (value_scale * 2.0**-HIGH_EXPONENT)
    row_sum = row_sum * row_scale + tl.sum(probs, 1)
    return row_max, row_sum, accumulator, tl.maximum(max_key_scale, key_scale), tl.maximum(max_value_scale, value_scale)


@triton.jit
def attend_split(
    query, scale, k, v, key_start, value_start, key_scales, value_scales, kv_length, BLOCK_N: tl.constexpr
):
    """Attend to the tiles of `split_kv`, whose scales are at `key_scales` and `value_scales`.

    Return the output, its log-sum-exp terms, and the queries for which the operands' absolute errors are negligible.
    """
    BLOCK_M: tl.constexpr = query.shape[0]
    BLOCK_D: tl.constexpr = query.shape[1]
    highs, lows, query_scale = split_rows((query,))
    operand = highs, lows, query_scale * scale
    tokens, channels = tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    key_ptrs, value_ptrs = (
        get_tile_ptrs(k, key_start, tokens, channels),
        get_tile_ptrs(v, value_start, tokens, channels),
    )
    state = init_softmax(BLOCK_M, BLOCK_D) + (tl.zeros([], tl.float32), tl.zeros([], tl.float32))  # noqa: RUF005
    full_tiles = kv_length // BLOCK_N
    for tile in range(full_tiles):
        offset = tl.cast(tile, tl.int64) * BLOCK_N
        state = _update_state(
            state, operand, key_ptrs + offset * k.token, value_ptrs + offset * v.token,
            tl.load(key_scales + tile), tl.load(value_scales + tile), None,
        )  # fmt: skip
    if kv_length % BLOCK_N != 0:
        offset = full_tiles.to(tl.int64) * BLOCK_N
        attention_mask = (offset + tokens < kv_length)[None, :]
        state = _update_state(
            state, operand, key_ptrs + offset * k.token, value_ptrs + offset * v.token,
            tl.load(key_scales + full_tiles), tl.load(value_scales + full_tiles), attention_mask,
        )  # fmt: skip
    result = finalize_softmax(state)
    # A score's absolute error is about 2 ** -7 of the product of its scales, and an output's 2 ** -25 of its scale.
    has_exact_scores = tl.reshape(tl.abs(operand[2]), [BLOCK_M]) * state[3] <= 2.0**-15
    has_exact_output = state[4] * 2.0**-4 <= tl.max(tl.abs(result), 1)
    return result, compute_lse(state, 1.0, tl.float32, "prescaled"), has_exact_scores & has_exact_output
