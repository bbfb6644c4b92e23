"""The online softmax of every attention kernel.

Its state is `(row_max, row_sum, accumulator)`: per query, a reference score, the sum of
`probs = 2 ** ((score - row_max) * scale + exponent_bias)`, and `probs @ values`. Barring overflow and underflow,
any reference gives the same output, which allows four modes:

- `exact`: `row_max` is the running maximum, subtracted before scaling. It never fails.
- `prescaled`: as `exact` but one instruction shorter, for queries that are already scaled (pass `scale=1`).
- `running`: the same `row_max`, but scale and shift are one FMA. The shift's rounding error overflows `probs` if
  scores exceed about 2 ** 22.
- `fixed`: the caller's estimate, never updated. Only bf16 has the range for it.

After the last two, the caller recomputes with `exact` unless `is_softmax_valid`.
"""

import triton
import triton.language as tl


@triton.jit
def _get_exponent_bias(DTYPE: tl.constexpr, MODE: tl.constexpr):
    if MODE == "fixed":
        return -32.0  # the true maximum is never below the estimate
    elif tl.float16 == DTYPE and MODE != "prescaled":
        return 14.0  # or probs underflow below 2 ** -24, where a million keys still sum to 6%
    else:
        return 0.0


@triton.jit
def init_softmax(BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, SUM_BY_DOT: tl.constexpr = False):
    """With `SUM_BY_DOT`, the tensor cores compute `row_sum` as `probs @ ones`."""
    if SUM_BY_DOT:
        row_sum = tl.zeros([BLOCK_M, 8], tl.float32)
    else:
        row_sum = tl.zeros([BLOCK_M], tl.float32)
    return tl.full([BLOCK_M], float("-inf"), tl.float32), row_sum, tl.zeros([BLOCK_M, BLOCK_D], tl.float32)


@triton.jit
def shift_scores(row_max, scores, scale, DTYPE: tl.constexpr, MODE: tl.constexpr):
    """Return the new `row_max`, `log2(probs)`, and the `row_scale` for the earlier sums."""
    if MODE == "fixed":
        row_scale = row_max  # placeholder, never read
    else:
        tile_max = tl.max(scores, 1)
        if MODE == "prescaled" and tl.float16 == DTYPE:
            tile_max -= 7.0  # exponent bias; after rounding, it shifts row_max by at most 8
        new_max = tl.maximum(row_max, tile_max)
        row_scale = tl.exp2((row_max - new_max) * scale)
        row_max = new_max
    if MODE == "prescaled":
        exponents = scores - row_max[:, None]
    elif MODE == "exact":
        exponents = (scores - row_max[:, None]) * scale + _get_exponent_bias(DTYPE, MODE)
    else:
        exponents = scores * scale - (row_max * scale - _get_exponent_bias(DTYPE, MODE))[:, None]
    return row_max, exponents, row_scale


@triton.jit
def _accumulate_probs(row_sum, accumulator, probs, row_scale, value, MODE: tl.constexpr, PRECISION: tl.constexpr):
    SUM_BY_DOT: tl.constexpr = len(row_sum.shape) == 2
    if MODE != "fixed":
        accumulator *= row_scale[:, None]
        if SUM_BY_DOT:
            row_sum *= row_scale[:, None]
        else:
            row_sum *= row_scale
    if SUM_BY_DOT:
        row_sum = tl.dot(probs.to(value.dtype), tl.full([value.shape[0], 8], 1.0, value.dtype), row_sum)
    else:
        row_sum += tl.sum(probs.to(tl.float32), 1)
    return row_sum, tl.dot(probs.to(value.dtype), value, accumulator, input_precision=PRECISION)


@triton.jit
def update_softmax(state, query, key, value, attention_mask, scale, MODE: tl.constexpr, PRECISION: tl.constexpr = None):
    """Add one key tile to `state`. `attention_mask`, if any, leaves each query a key; `scale` is in base 2."""
    key, value = key.to(query.dtype), value.to(query.dtype)  # 8-bit integers are exact in every dtype
    scores = tl.dot(query, tl.trans(key), input_precision=PRECISION)  # [queries, keys]
    if attention_mask is not None:
        scores = tl.where(attention_mask, scores, float("-inf"))
    row_max, exponents, row_scale = shift_scores(state[0], scores, scale, value.dtype, MODE)
    row_sum, accumulator = _accumulate_probs(state[1], state[2], tl.exp2(exponents), row_scale, value, MODE, PRECISION)
    return row_max, row_sum, accumulator


@triton.jit
def _get_row_sum(state):
    if len(state[1].shape) == 2:
        return tl.max(state[1], 1)  # all columns are equal
    else:
        return state[1]


@triton.jit
def find_valid_rows(state, DTYPE: tl.constexpr, MODE: tl.constexpr):
    """Return, per query, whether the largest probability did not underflow and nothing overflowed."""
    row_sum = _get_row_sum(state)
    magnitude = row_sum + tl.sum(tl.abs(state[2]), 1)
    return (row_sum > tl.exp2(_get_exponent_bias(DTYPE, MODE) - 2.0)) & (magnitude < 2.0**120)


@triton.jit
def is_softmax_valid(state, row_mask, DTYPE: tl.constexpr, MODE: tl.constexpr):
    is_valid = find_valid_rows(state, DTYPE, MODE)
    return tl.min((is_valid | ~row_mask).to(tl.int32)[:, None]) == 1  # Triton 3.7 fails on sm_100 with a 1-D reduction


@triton.jit
def mark_invalid_rows(result, is_valid):
    """Fill a row with NaN, for the caller to recompute, unless it is valid and finite."""
    return tl.where((is_valid & (tl.sum(tl.abs(result), 1) < float("inf")))[:, None], result, float("nan"))


@triton.jit
def finalize_softmax(state):
    """Return the attention output, which is zero for a query without keys."""
    row_sum = _get_row_sum(state)
    return state[2] * (1.0 / tl.where(row_sum == 0.0, 1.0, row_sum))[:, None]


@triton.jit
def compute_lse(state, scale, DTYPE: tl.constexpr, MODE: tl.constexpr):
    """Return the base-2 log-sum-exp as two terms: in their sum, a large `row_max` would absorb the other."""
    row_sum = _get_row_sum(state)
    row_max = state[0] * scale
    log_sum = tl.log2(tl.where(row_sum == 0.0, 1.0, row_sum)) - _get_exponent_bias(DTYPE, MODE)
    if MODE == "fixed":
        # The estimate may be far below the true maximum. Move the integer part of `log_sum` to keep it small.
        shifted_max = row_max + tl.floor(log_sum)
        return shifted_max, log_sum - (shifted_max - row_max)
    else:
        return row_max, log_sum
