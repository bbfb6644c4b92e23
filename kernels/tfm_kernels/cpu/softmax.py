"""The online softmax that every CPU kernel uses.

One head's state is a panel `[head_dim + 2, queries]`: the accumulator `probs @ v`, then `row_max`, the running maximum
score, and `row_sum`, the sum of `probs = 2 ** ((scores - row_max) * scale)`.
"""

from tfm_kernels.cpu.arguments import Softmax
from tfm_kernels.cpu.elementary import LOG2_E, exp2
from tfm_kernels.cpu.gemm import gemm, get_stride, pack_channels
from tfm_kernels.cpu.lanes import (
    GEMM_TOKENS,
    LANES,
    Lanes,
    Panel,
    fma,
    get_address,
    inline,
    interleave_bf16,
    log,
    mask_tail,
    maximum,
    pack_bf16,
    read_float,
    routine,
    slice_panel,
    splat,
    write_float,
)
from tfm_kernels.cpu.sizes import BLOCK_N

STATE_STATS = 2  # `row_max` and `row_sum`
MAX_SCORE_DEPTH = 128  # channel words per accumulation
INITIAL_ROW_MAX = -3e38  # finite, because -inf - -inf is NaN


@routine
def init_softmax(softmax: Softmax, state: Panel, queries: int) -> None:
    head_dim = softmax.head_dim
    for channel in range(head_dim + STATE_STATS):
        for token in range(0, queries, LANES):
            state[channel, token] = splat(INITIAL_ROW_MAX if channel == head_dim else 0.0)


@inline
def _pack_values(values: Panel, head_dim: int, keys: int, out: Panel) -> None:
    """Pack two adjacent keys' values per word. Mask from `keys` on: another sequence's values may be NaN."""
    for channel in range(head_dim):
        for key in range(0, keys, 2 * LANES):
            first = mask_tail(values[channel, key], keys - key)
            second = mask_tail(values[channel, key + LANES], keys - key - LANES) if key + LANES < keys else first
            out[channel, key // 2] = pack_bf16(first, second)


@inline
def _exponentiate(scores: Panel, token: int, keys: int, row_max: Lanes, scale: Lanes, use_bf16: bool) -> Lanes:
    """Overwrite one vector's scores with probs, as bf16 pairs if `use_bf16`, and return their sum."""
    row_sum = splat(0.0)
    for pair in range(keys // 2):
        low = exp2((scores[2 * pair, token] - row_max) * scale, use_bf16)
        high = exp2((scores[2 * pair + 1, token] - row_max) * scale, use_bf16)
        row_sum += low + high
        if use_bf16:
            scores[pair, token] = interleave_bf16(low, high)
        else:
            scores[2 * pair, token], scores[2 * pair + 1, token] = low, high
    if keys % 2:
        last = exp2((scores[keys - 1, token] - row_max) * scale, use_bf16)
        row_sum += last
        if use_bf16:
            scores[keys // 2, token] = interleave_bf16(last, 0.0)
        else:
            scores[keys - 1, token] = last
    return row_sum


@routine
def compute_probs(softmax: Softmax, state: Panel, queries: int, keys: int, use_bf16: bool) -> None:
    """Convert `softmax.scores` to probs and update `row_max` and `row_sum`. The caller updates the accumulator."""
    scores, row_scale, scale = softmax.scores, softmax.row_scale, splat(softmax.scale)
    row_max, row_sum = slice_panel(state, softmax.head_dim, 0), slice_panel(state, softmax.head_dim + 1, 0)
    for token in range(0, queries, LANES):
        new_max = softmax.new_row_max[0, token]
        row_scale[0, token] = exp2((row_max[0, token] - new_max) * scale, False)
        row_max[0, token] = new_max
        if use_bf16:  # specialize on a constant, so that the loop has no branch
            block_sum = _exponentiate(scores, token, keys, new_max, scale, True)
        else:
            block_sum = _exponentiate(scores, token, keys, new_max, scale, False)
        # Sum each key block separately: one running sum would lose precision over many keys.
        row_sum[0, token] = fma(row_sum[0, token], row_scale[0, token], block_sum)


@routine
def _attend_tile(softmax: Softmax, state: Panel, q: Panel, queries: int, k: Panel, v: Panel, keys: int) -> None:
    """Process up to `GEMM_TOKENS` queries and `BLOCK_N` keys, whose scores stay in the core's private caches."""
    head_dim, use_bf16, scores = softmax.head_dim, softmax.use_bf16, softmax.scores
    new_row_max, row_scale = get_address(softmax.new_row_max, 0, 0), get_address(softmax.row_scale, 0, 0)
    channel_words, key_words = head_dim, keys
    if use_bf16:
        pack_channels(q, head_dim, queries, softmax.query_pairs)
        q, channel_words, key_words = softmax.query_pairs, head_dim // 2, (keys + 1) // 2
    for token in range(0, queries, LANES):
        softmax.new_row_max[0, token] = state[head_dim, token]
        softmax.row_scale[0, token] = splat(1.0)
    # One accumulation over a large `head_dim` loses a digit, which a peaked softmax amplifies.
    block_k = MAX_SCORE_DEPTH // 2 if channel_words > MAX_SCORE_DEPTH else channel_words
    for start in range(0, channel_words, block_k):
        depth = min(block_k, channel_words - start)
        gemm(
            matrix=get_address(k, start, 0),
            x=slice_panel(q, start, 0),
            out=scores,
            rows=keys,
            depth=depth,
            tokens=queries,
            row_stride=4,
            depth_stride=get_stride(k),
            use_bf16=use_bf16,
            beta=row_scale if start else 0,
            out_max=new_row_max if start + depth == channel_words else 0,
        )
    compute_probs(softmax, state, queries, keys, use_bf16)
    gemm(
        matrix=get_address(v, 0, 0),
        x=scores,
        out=state,
        rows=head_dim,
        depth=key_words,
        tokens=queries,
        row_stride=get_stride(v),
        use_bf16=use_bf16,
        beta=row_scale,
    )


@routine
def update_softmax(softmax: Softmax, state: Panel, q: Panel, queries: int, k: Panel, v: Panel, keys: int) -> None:
    """Accumulate `keys` keys into `state`. `q`, `k` and `v` are one head's `[head_dim, tokens]`."""
    for first_key in range(0, keys, BLOCK_N):
        key_count = min(BLOCK_N, keys - first_key)
        key, value = slice_panel(k, 0, first_key), slice_panel(v, 0, first_key)
        if softmax.use_bf16:
            pack_channels(key, softmax.head_dim, key_count, softmax.key_pairs)
            _pack_values(value, softmax.head_dim, key_count, softmax.value_pairs)
            key, value = softmax.key_pairs, softmax.value_pairs
        for start in range(0, queries, GEMM_TOKENS):
            count = min(GEMM_TOKENS, queries - start)
            _attend_tile(softmax, slice_panel(state, 0, start), slice_panel(q, 0, start), count, key, value, key_count)


@routine
def finalize_softmax(softmax: Softmax, state: Panel, queries: int, out: Panel) -> None:
    """Write `accumulator / row_sum` to `out`, which may alias `state`. A query with no keys gets zeros."""
    head_dim = softmax.head_dim
    for token in range(0, queries, LANES):
        factor = 1.0 / maximum(0.5, state[head_dim + 1, token])  # row_sum >= 1 with any key
        for channel in range(head_dim):
            out[channel, token] = state[channel, token] * factor


@routine
def compute_lse(softmax: Softmax, state: Panel, queries: int) -> Panel:
    """Return the scores' log-sum-exp `[1, queries]`, which overwrites `row_max`."""
    max_address, sum_address = get_address(state, softmax.head_dim, 0), get_address(state, softmax.head_dim + 1, 0)
    for query in range(queries):
        row_sum = read_float(sum_address, query)
        row_max = read_float(max_address, query) * softmax.scale / LOG2_E if row_sum else 0.0
        write_float(max_address, query, row_max + log(row_sum))
    return slice_panel(state, softmax.head_dim, 0)
