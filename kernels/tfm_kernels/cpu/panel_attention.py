"""Attention over few keys and its backward pass, on panels that may span several sequences.

The GEMMs take one sequence at a time, in order: a sequence's last vector spills into the next one's lanes, which are
written afterwards. The softmax takes all lanes together. Its probabilities are kept for the backward pass.
"""

from typing import NamedTuple

import torch

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Packer, TensorView, pad_to_lanes
from tfm_kernels.cpu.attention_backward import backpropagate_softmax, exponentiate_scores
from tfm_kernels.cpu.gemm import gemm, get_stride, transpose
from tfm_kernels.cpu.kv_cache import read_key_count
from tfm_kernels.cpu.lanes import LANES, Panel, get_address, inline, maximum, routine, slice_panel, splat
from tfm_kernels.cpu.softmax import INITIAL_ROW_MAX


class PanelAttention(NamedTuple):
    heads: int
    key_heads: int
    head_dim: int
    padded_dim: int
    scale: float
    query_length: int
    key_length: int
    counts: TensorView  # valid keys per sequence; if absent, all are valid
    q: Panel  # [heads * head_dim, queries]
    key: Panel  # [key_heads * head_dim, keys], from the first key of the first query's sequence
    value: Panel
    probs: Panel  # [heads * key_length, queries]
    score_grads: Panel  # [key_length, queries]
    by_query: Panel  # [queries, padded_dim]
    key_sums: Panel  # [keys, key_heads * padded_dim]
    value_sums: Panel


@inline
def _count_sequences(attention: PanelAttention, tokens: int) -> int:
    """A panel holds whole sequences, or a part of one."""
    return max(1, tokens // attention.query_length)


@inline
def _locate_sequence(attention: PanelAttention, sequence: int, index: int, tokens: int) -> tuple[int, int, int, int]:
    """Return the first query, query count, first key and key count of the panel's sequence `index`."""
    queries, keys = min(tokens, attention.query_length), attention.key_length
    return index * queries, queries, index * keys, read_key_count(attention.counts, sequence + index, keys)


@routine
def _dot_with_keys(
    attention: PanelAttention, keys: Panel, x: Panel, sequence: int, tokens: int, masked_value: float, out: Panel
) -> None:
    """Write one head's `keys.T @ x` `[key_length, tokens]`."""
    for index in range(_count_sequences(attention, tokens)):
        start, queries, first_key, key_count = _locate_sequence(attention, sequence, index, tokens)
        matrix, source, target = get_address(keys, 0, first_key), slice_panel(x, 0, start), slice_panel(out, 0, start)
        gemm(matrix, source, target, key_count, attention.head_dim, queries, 4, depth_stride=get_stride(keys))
        for row in range(key_count, attention.key_length):
            for token in range(0, queries, LANES):
                target[row, token] = splat(masked_value)


@routine
def _sum_over_keys(
    attention: PanelAttention, keys: Panel, weights: Panel, sequence: int, tokens: int, out: Panel
) -> None:
    """Write one head's `keys @ weights` `[head_dim, tokens]`."""
    for index in range(_count_sequences(attention, tokens)):
        start, queries, first_key, key_count = _locate_sequence(attention, sequence, index, tokens)
        source, target = slice_panel(weights, 0, start), slice_panel(out, 0, start)
        gemm(get_address(keys, 0, first_key), source, target, attention.head_dim, key_count, queries, get_stride(keys))


@routine
def _add_over_queries(
    attention: PanelAttention, weights: Panel, x: Panel, sequence: int, tokens: int, sums: Panel, ones: int
) -> None:
    """Add one head's `weights @ x.T` to `sums` `[keys, padded_dim]`."""
    head_dim, by_query = attention.head_dim, attention.by_query
    transpose(x, head_dim, tokens, by_query)  # the scratch after the head's rows fills the padding, which is unused
    for index in range(_count_sequences(attention, tokens)):
        start, queries, first_key, key_count = _locate_sequence(attention, sequence, index, tokens)
        source, target = slice_panel(by_query, start, 0), slice_panel(sums, first_key, 0)
        matrix = get_address(weights, 0, start)
        gemm(matrix, source, target, key_count, queries, head_dim, get_stride(weights), beta=ones)


@routine
def attend_panel(attention: PanelAttention, sequence: int, tokens: int, out: Panel) -> None:
    """`sequence` is that of the first token. The lanes of `out` beyond the last token are undefined."""
    head_dim, keys, scale = attention.head_dim, attention.key_length, splat(attention.scale)
    for head in range(attention.heads):
        channel, key_channel = head * head_dim, head // (attention.heads // attention.key_heads) * head_dim
        q, key = slice_panel(attention.q, channel, 0), slice_panel(attention.key, key_channel, 0)
        probs = slice_panel(attention.probs, head * keys, 0)
        _dot_with_keys(attention, key, q, sequence, tokens, INITIAL_ROW_MAX, probs)
        for token in range(0, tokens, LANES):
            row_max = splat(INITIAL_ROW_MAX)
            for row in range(keys):
                row_max = maximum(row_max, probs[row, token])
            exponentiate_scores(slice_panel(probs, 0, token), keys, scale, row_max)
        value = slice_panel(attention.value, key_channel, 0)
        _sum_over_keys(attention, value, probs, sequence, tokens, slice_panel(out, channel, 0))


@routine
def backpropagate_panel(attention: PanelAttention, sequence: int, tokens: int, grad: Panel, ones: int) -> None:
    """After `attend_panel`, turn `grad` from the output's into the queries', and add to the keys' and values' sums."""
    head_dim, keys, score_grads = attention.head_dim, attention.key_length, attention.score_grads
    for head in range(attention.heads):
        key_head = head // (attention.heads // attention.key_heads)
        q, head_grad = slice_panel(attention.q, head * head_dim, 0), slice_panel(grad, head * head_dim, 0)
        key = slice_panel(attention.key, key_head * head_dim, 0)
        value = slice_panel(attention.value, key_head * head_dim, 0)
        key_sums = slice_panel(attention.key_sums, 0, key_head * attention.padded_dim)
        value_sums = slice_panel(attention.value_sums, 0, key_head * attention.padded_dim)
        probs = slice_panel(attention.probs, head * keys, 0)
        _dot_with_keys(attention, value, head_grad, sequence, tokens, 0.0, score_grads)
        _add_over_queries(attention, probs, head_grad, sequence, tokens, value_sums, ones)
        for token in range(0, tokens, LANES):
            backpropagate_softmax(
                slice_panel(probs, 0, token), slice_panel(score_grads, 0, token), keys, splat(attention.scale)
            )
        _add_over_queries(attention, score_grads, q, sequence, tokens, key_sums, ones)
        _sum_over_keys(attention, key, score_grads, sequence, tokens, head_grad)


@routine
def clear_sums(attention: PanelAttention, key_tokens: int) -> None:
    for row in range((key_tokens + LANES - 1) // LANES * LANES):
        for column in range(0, attention.key_heads * attention.padded_dim, LANES):
            attention.key_sums[row, column], attention.value_sums[row, column] = splat(0.0), splat(0.0)


@routine
def transpose_sums(attention: PanelAttention, sums: Panel, key_tokens: int, out: Panel) -> None:
    """Write `[key_heads * head_dim, key_tokens]`. Each head's padding spills into the next rows of `out`."""
    for head in range(attention.key_heads):
        source, target = (
            slice_panel(sums, 0, head * attention.padded_dim),
            slice_panel(out, head * attention.head_dim, 0),
        )
        transpose(source, key_tokens, attention.head_dim, target)


def pack_panel_attention(
    packer: Packer, block: layers.Block, q: Panel, key: Panel, query_tokens: int, key_tokens: int
) -> PanelAttention:
    """The token counts are the panels' capacities. `packer.views` must hold `x`, `source` and any `counts`."""
    (*batch, query_length, _), key_length = packer.views["x"].shape, packer.views["source"].shape[2]
    padded_dim = pad_to_lanes(block.head_dim)
    return PanelAttention(
        heads=block.heads,
        key_heads=block.key_heads,
        head_dim=block.head_dim,
        padded_dim=padded_dim,
        scale=block.scale,
        query_length=query_length,
        key_length=key_length,
        counts=packer.pack_tensor("counts", *batch, 1, 1, dtypes=(torch.int64,)),
        q=q,
        key=key,
        value=packer.allocate_panel(block.key_width, key_tokens),
        probs=packer.allocate_panel(block.heads * key_length, query_tokens),
        score_grads=packer.allocate_panel(key_length, query_tokens),
        by_query=packer.allocate_dense_panel(query_tokens, padded_dim),
        key_sums=packer.allocate_panel(key_tokens, block.key_heads * padded_dim),
        value_sums=packer.allocate_panel(key_tokens, block.key_heads * padded_dim),
    )
