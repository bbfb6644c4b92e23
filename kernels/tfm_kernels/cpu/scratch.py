"""Estimates of the kernels' scratch over all threads, for the memory plan."""

import math

import torch

from tfm_kernels.cpu.arguments import get_panel_stride, pad_to_lanes
from tfm_kernels.cpu.lanes import GEMM_TOKENS
from tfm_kernels.cpu.sizes import BLOCK_N, MAX_UNCAST_TOKENS, get_hidden_chunk, get_layer_tokens, is_weight_bound
from tfm_kernels.layers import Block

POST_ATTENTION_PANELS = 3  # of the block's width: residual, attention output and branch
SELF_KV_PANELS = 2  # the keys and values of self-attention
HEAD_PANELS = 4  # of width `head_dim`: queries, softmax state, and QASSMax's factors and gates


def _get_max_job_tokens(block: Block, tokens: int) -> int:
    """Return an upper bound that is monotonic in `tokens`, as the plan requires. The exact count is not."""
    if is_weight_bound(tokens, block.width):
        return tokens
    return min(math.ceil(tokens / torch.get_num_threads()), get_layer_tokens(MAX_UNCAST_TOKENS, block.width))


def _get_softmax_bytes(block: Block, queries: int, reads_kv_cache: bool) -> int:
    """Return the bytes per thread."""
    scores = BLOCK_N * get_panel_stride(GEMM_TOKENS)
    heads = HEAD_PANELS * block.head_dim * get_panel_stride(queries)
    kv = 2 * block.head_dim * get_panel_stride(BLOCK_N) if reads_kv_cache else 0
    return scores + heads + kv


def _get_total_bytes(block: Block, tokens: int, panels: int, softmax_bytes: int) -> int:
    job_tokens = _get_max_job_tokens(block, tokens)
    threads = min(torch.get_num_threads(), math.ceil(tokens / pad_to_lanes(job_tokens)))
    last_step_tokens = min(tokens, MAX_UNCAST_TOKENS)  # a small step has a larger hidden chunk
    hidden = 0 if block.mlp is None else get_hidden_chunk(block.mlp.hidden, last_step_tokens)
    return threads * ((panels * block.width + hidden) * get_panel_stride(job_tokens) + softmax_bytes)


def get_post_attention_scratch_bytes(block: Block, tokens: int) -> int:
    return _get_total_bytes(block, tokens, POST_ATTENTION_PANELS, softmax_bytes=0)


def get_attention_scratch_bytes(block: Block, queries: int) -> int:
    """Count every thread: they split the heads even with few queries."""
    return torch.get_num_threads() * _get_softmax_bytes(block, _get_max_job_tokens(block, queries), reads_kv_cache=True)


def get_block_scratch_bytes(block: Block, sequences: int, length: int, reads_kv_cache: bool) -> int:
    panels = POST_ATTENTION_PANELS if reads_kv_cache else POST_ATTENTION_PANELS + SELF_KV_PANELS
    softmax_bytes = _get_softmax_bytes(block, _get_max_job_tokens(block, length), reads_kv_cache)
    return _get_total_bytes(block, sequences * length, panels, softmax_bytes)
