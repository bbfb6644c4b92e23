"""Attention from the inducing points to a column, fused with the norm and the key/value projection.

One program owns all heads of the inducing points, and one split of one column's cells. A tile of cells is read and
normalized once, then projected head by head, so keys and values never reach memory. Every head's softmax state stays
in registers, which a 128 x 128 score tile on 8 warps fills. With `PRELOAD` the weights and queries are loaded once,
and stay in shared memory. No registers are left for the cell embedding, or for bf16's `fixed` softmax mode.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.attention_state import AttentionState
from tfm_kernels.batches import split_batch_dims
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables
from tfm_kernels.gpu.combine import allocate_partial_outputs, combine_partial_outputs, store_partial_output
from tfm_kernels.gpu.device.layers import add_bias, load_cells, load_weight, normalize
from tfm_kernels.gpu.device.memory import ABSENT, get_head_ptr
from tfm_kernels.gpu.device.softmax import compute_lse, finalize_softmax, init_softmax, update_softmax
from tfm_kernels.gpu.launch import LOG2_E, GpuKernel, get_target, launch, to_argument, to_strided
from tfm_kernels.kernel import Context, check_block
from tfm_kernels.layers import Block


@triton.jit
def _load_operands(query_ptrs, key_layer, value_layer, head):
    HEAD_DIM: tl.constexpr = query_ptrs.shape[1]
    key_weight = load_weight(key_layer, head * HEAD_DIM, 0, HEAD_DIM, key_layer.inputs)
    value_weight = load_weight(value_layer, head * HEAD_DIM, 0, HEAD_DIM, value_layer.inputs)
    return tl.load(query_ptrs + head * HEAD_DIM), key_weight, value_weight


@triton.jit
def _update_head(states, operands, source, key_mask, key_layer, key_norm, head):
    """Update `states[0]` and rotate `states` to the next head: registers cannot be indexed dynamically."""
    query, key_weight, value_weight = operands
    HEAD_DIM: tl.constexpr = query.shape[1]
    key, value = tl.dot(source, key_weight), tl.dot(source, value_weight)
    if key_norm is not ABSENT:
        key = normalize(add_bias(key, key_layer, head * HEAD_DIM), key_norm, HEAD_DIM)
    key, value = key.to(query.dtype), value.to(query.dtype)
    state = update_softmax(states[0], query, key, value, key_mask[None, :], 1.0, "prescaled")
    return states[1:] + (state,)  # noqa: RUF005 (Triton has no unpacking)


@triton.jit
def _load_normed(x, start, offset, end, norm, BLOCK_N: tl.constexpr, WIDTH: tl.constexpr):
    tokens = tl.arange(0, BLOCK_N)
    cells = load_cells(x, start + tl.cast(offset, tl.int64) * x.token, tokens, tokens < end - offset, ABSENT, WIDTH)
    return normalize(cells, norm, WIDTH)


@triton.jit
def _locate_work(q, query_count, num_splits, WIDTH: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr):
    """Return this program's column, split, query indices, and pointers to their first head."""
    query_tiles = tl.cdiv(query_count, BLOCK_M)
    queries = tl.program_id(0) % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    split, batch = tl.program_id(0) // query_tiles % num_splits, tl.program_id(0) // query_tiles // num_splits
    query_ptrs = q + tl.minimum(queries, query_count - 1)[:, None] * WIDTH + tl.arange(0, HEAD_DIM)[None, :]
    return batch, split, queries, query_ptrs


@triton.jit(do_not_specialize=["inner_batches", "query_count", "out_count", "key_count", "num_splits", "split_size"])
def summary_kernel(
    q, x, partials, source_norm, key_layer, value_layer, key_norm,
    inner_batches, query_count, out_count, key_count, num_splits, split_size,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    STAGES: tl.constexpr, PRELOAD: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = q.dtype.element_ty  # the cells in memory may be wider
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    batch, split, queries, query_ptrs = _locate_work(q, query_count, num_splits, WIDTH, HEAD_DIM, BLOCK_M)
    start = get_head_ptr(x, batch, inner_batches, 0)
    end = tl.minimum(key_count, (split + 1) * split_size)
    states = (init_softmax(BLOCK_M, HEAD_DIM),) * HEADS
    # Hoisted out of either loop, the norm's weights would not fit in registers.
    if PRELOAD:
        preloaded = ()
        for head in tl.static_range(HEADS):
            preloaded += (_load_operands(query_ptrs, key_layer, value_layer, head),)
        # As a loop-carried value, `source` stays in shared memory; computed in the iteration, it would take registers.
        source = _load_normed(x, start, split * split_size, end, source_norm, BLOCK_N, WIDTH).to(DTYPE)
        # An explicit `num_stages` makes the cell loads asynchronous.
        for offset in tl.range(split * split_size, end, BLOCK_N, num_stages=STAGES, disable_licm=True):
            key_mask = tl.arange(0, BLOCK_N) < end - offset
            for head in tl.static_range(HEADS):
                states = _update_head(states, preloaded[head], source, key_mask, key_layer, key_norm, head)
            source = _load_normed(x, start, offset + BLOCK_N, end, source_norm, BLOCK_N, WIDTH).to(DTYPE)
    else:
        for offset in tl.range(split * split_size, end, BLOCK_N, disable_licm=True):
            source = _load_normed(x, start, offset, end, source_norm, BLOCK_N, WIDTH).to(DTYPE)
            key_mask = tl.arange(0, BLOCK_N) < end - offset
            for head in range(HEADS):
                operands = _load_operands(query_ptrs, key_layer, value_layer, head)
                states = _update_head(states, operands, source, key_mask, key_layer, key_norm, head)

    # Recompute these in a form that the compiler cannot merge, so that they are not live during the loop.
    num_splits = tl.cdiv(key_count, split_size)
    batch, split, queries, query_ptrs = _locate_work(q, out_count, num_splits, WIDTH, HEAD_DIM, BLOCK_M)
    for head in tl.static_range(HEADS):
        # Biases are applied after the loop: the value bias shifts the output, the key bias all of a query's scores.
        result = add_bias(finalize_softmax(states[head]), value_layer, head * HEAD_DIM)
        row_max, log_sum = compute_lse(states[head], 1.0, DTYPE, "prescaled")
        if key_norm is ABSENT and key_layer.bias is not ABSENT:
            key_bias = add_bias(tl.zeros([1, HEAD_DIM], tl.float32), key_layer, head * HEAD_DIM)
            row_max += tl.sum(tl.load(query_ptrs + head * HEAD_DIM).to(tl.float32) * key_bias, 1)
        store_partial_output(
            partials, split, num_splits, batch * HEADS + head, queries, out_count, result, (row_max, log_sum), HEAD_DIM
        )


def launch_inducing_attention(
    block: Block,
    q: Tensor,  # [points, heads, head_dim], after QASSMax
    x: Tensor,  # [..., keys, width]
    out: Tensor,  # [..., points, heads, head_dim]
    lse: Tensor,  # [..., points, heads]
    tuned: config_tables.ConfigTable = config_tables.NO_CONFIGS,
) -> None:
    queries, keys = q.shape[0], x.shape[-2]
    target = get_target(x.device)
    key = config_tables.get_inducing_attention_key(block.head_dim, q.dtype)
    config = config_tables.get_config(key, target.architecture, tuned)
    preload = target.architecture == 90 and triton.__version__.startswith("3.6")  # it spills on Triton 3.9
    prescaled = (q.float() * (block.scale * LOG2_E)).to(q.dtype).contiguous()
    for cells, out_view, lse_view in split_batch_dims((x, out, lse[..., None]), x.ndim - 2):
        outer, inner = cells.shape[:2]
        programs = outer * inner * triton.cdiv(queries, config.block_m)
        num_splits, split_size = config_tables.choose_key_splits(programs, keys, config.block_n, target.multiprocessors)
        partials = allocate_partial_outputs(out_view, num_splits)
        launch(
            summary_kernel,
            programs * num_splits,
            x.device,
            config.options,
            q=prescaled,
            x=to_strided(cells),
            partials=partials,
            source_norm=to_argument(block.source_norm),
            key_layer=to_argument(block.key),
            value_layer=to_argument(block.value),
            key_norm=to_argument(block.key_norm),
            inner_batches=inner,
            query_count=queries,
            out_count=queries,
            key_count=keys,
            num_splits=num_splits,
            split_size=split_size,
            HEADS=block.heads,
            HEAD_DIM=block.head_dim,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            STAGES=config.num_stages,
            PRELOAD=preload,
        )
        combine_partial_outputs(partials, num_splits, out_view, lse_view)


class InducingAttentionKernel(GpuKernel):
    name = "summary"

    def check_support(self, context: Context, block: Block, q: Tensor, cells: Tensor) -> FallbackReason | None:
        return check_condition(block.rope is None, Cause.BLOCK_STRUCTURE, "no RoPE") or check_block(
            context, block, cells
        )

    def needs_cast_weights(self, context: Context, **arguments: Any) -> bool:
        return True

    def get_config_key(self, context: Context, block: Block, **_: Any) -> config_tables.ConfigKey:
        return config_tables.get_inducing_attention_key(block.head_dim, context.dtype)

    def launch(self, context: Context, block: Block, q: Tensor, cells: Tensor) -> AttentionState:
        result = AttentionState.allocate(context.empty, (*cells.shape[:-2], *q.shape))
        launch_inducing_attention(block, q, cells, result.output, result.lse, context.tuned_configs)
        return result
