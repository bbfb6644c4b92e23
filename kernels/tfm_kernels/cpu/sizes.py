"""Job and tile sizes. This module does not import Numba."""

import functools

import torch

from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.layers import Block

MAX_LANES = 16
HIDDEN_CHUNK = 256  # MLP hidden channels materialized at a time
LARGE_HIDDEN_CHUNK = 2048  # the same, for a launch bound by reading its weights
BLOCK_N = 256  # keys per online softmax update; 128 is 10% slower, and more is less accurate
PANEL_ELEMENTS = 192 * 128  # five such panels and the weights fill a 1 MiB L2
QUERY_ELEMENTS = 512 * 64  # per attention job, which reads each key once for all its queries
MAX_DECODE_QUERIES = 8  # per key head; up to this many use the decode path, which reads keys in place
FEW_TOKENS = 64  # up to this many tokens share one pass over the weights
MAX_GEMV_TOKENS = 8
MIN_GEMV_INPUTS_PER_TOKEN = 32  # with shorter rows, horizontal sums cost more than idle lanes
MAX_BLOCK_K = 1024  # inputs per accumulation; a longer fp32 sum is less accurate than PyTorch's
MAX_UNCAST_TOKENS = 1024  # up to this many, casting fp32 weights to bf16 costs more than it saves
MAX_ROUNDED_INPUTS = 4096  # rows rounded to bf16 are on the thread's stack
# With more keys, attention is a separate kernel, whose jobs amortize reading them over more queries.
MAX_FUSED_KEYS = 512
MAX_SPLIT_BLOCK_TOKENS = 1024  # tokens; above this, the Python overhead between a block's launches is negligible
MAX_SERIAL_TOKENS = 32  # a longer lone sequence is faster as a split block, which uses all threads
MAX_NARROW_WIDTH = 128  # up to which a block's weights and their gradients stay in L2
MAX_FUSED_BACKWARD_KEYS = 128  # a panel's probabilities, for all heads, stay in the cache
MIN_SEQUENCES_PER_THREAD = 4  # where jobs own whole sequences; threads then idle for at most a fifth of the time
MIN_INDUCING_JOBS = 32
SPLIT_CELLS = range(2 * BLOCK_N, 2**16)  # per split: amortizes the combine, yet keeps Ctrl-C responsive


def get_panel_tokens(width: int) -> int:
    """Return the maximum token count of a job."""
    return max(1, PANEL_ELEMENTS // (width * 64)) * 64


def get_layer_tokens(tokens: int, width: int) -> int:
    """Return the same for a kernel without attention. In a small launch, each job may round all weights to bf16."""
    return max(get_panel_tokens(width), 128 if tokens <= MAX_UNCAST_TOKENS else 0)


def is_weight_bound(tokens: int, width: int) -> bool:
    """Return whether reading the weights dominates. One job then has all tokens, and threads split weight rows."""
    return tokens <= FEW_TOKENS and width >= 256


def is_fused_cross_block(width: int, sequences: int, length: int, keys: int) -> bool:
    """With few tokens, attention runs separately: it has a decode path, and splits heads among threads."""
    return keys <= MAX_FUSED_KEYS and length > MAX_DECODE_QUERIES and not is_weight_bound(sequences * length, width)


def is_fused_self_block(width: int, sequences: int, length: int) -> bool:
    """A job owns whole sequences, so a few long ones would leave threads idle and exceed the cache."""
    fits = length <= min(MAX_FUSED_KEYS, 4 * get_panel_tokens(width))
    keeps_threads_busy = sequences >= 8 or length <= MAX_SERIAL_TOKENS
    return fits and keeps_threads_busy and not is_weight_bound(sequences * length, width)


def is_fused_block_backward(width: int, sequences: int, keys: int) -> bool:
    keeps_threads_busy = sequences >= MIN_SEQUENCES_PER_THREAD * torch.get_num_threads()
    return width <= MAX_NARROW_WIDTH and keys <= MAX_FUSED_BACKWARD_KEYS and keeps_threads_busy


def check_gradient_support(block: Block, x: torch.Tensor) -> FallbackReason | None:
    """The rows of a weight's gradient are not padded, so they must be whole vectors."""
    widths = block.width, block.query_width, block.mlp.hidden if block.mlp else 0
    has_whole_vectors = all(width % MAX_LANES == 0 for width in widths)
    reason = check_condition(has_whole_vectors, Cause.BLOCK_STRUCTURE, f"widths that are multiples of {MAX_LANES}")
    return reason or check_condition(x.ndim <= 4, Cause.UNSUPPORTED_SHAPE, "at most two batch dimensions")


@functools.cache
def has_amx() -> bool:
    """Return whether the CPU has AMX, on which oneDNN's bf16 GEMM is several times faster than SIMD."""
    return torch.cpu._is_amx_tile_supported()


def get_hidden_chunk(hidden: int, tokens: int) -> int:
    """With few tokens all hidden channels fit, so the down projection reads its weight sequentially."""
    if tokens <= FEW_TOKENS:
        return hidden
    return min(hidden, LARGE_HIDDEN_CHUNK if tokens <= MAX_UNCAST_TOKENS else HIDDEN_CHUNK)


def get_split_count(columns: int, cells: int) -> int:
    """Return the number of splits per column: a power of two, so that they combine pairwise.

    It is independent of the thread count, so that results are bitwise reproducible.
    """
    split_count = 1
    while True:
        is_too_long = cells // split_count > SPLIT_CELLS.stop
        needs_more_jobs = split_count * columns < MIN_INDUCING_JOBS and cells // (2 * split_count) >= SPLIT_CELLS.start
        if not (is_too_long or needs_more_jobs):
            return split_count
        split_count *= 2
