"""The backward pass of attention, as two kernels, so that no gradient needs an atomic addition.

A program of the first owns a tile of one head's queries, and iterates over the keys. A program of the second owns a
tile of one key head's keys, and iterates over the queries of all its heads. Both recompute the probabilities.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels.batches import split_batch_dims_by_name
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables
from tfm_kernels.gpu.device.elementary import LOG2_E
from tfm_kernels.gpu.device.memory import get_head_ptr, get_tile_ptrs, load_key_count, load_tile, store_tile
from tfm_kernels.gpu.launch import GpuKernel, get_dot_precision, launch, to_strided
from tfm_kernels.kernel import Context, check_attention
from tfm_kernels.layers import DenseKV, Projections
from tfm_kernels.recorder import allocate_temporary

MAX_BACKWARD_HEAD_DIM = 128


@triton.jit
def _load_rows(tensor, batch, inner_batches, head, tokens, mask, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr):
    channels = tl.arange(0, BLOCK_D)
    ptrs = get_tile_ptrs(tensor, get_head_ptr(tensor, batch, inner_batches, head), tokens, channels)
    return load_tile(ptrs, mask, channels, HEAD_DIM)


@triton.jit
def _store_rows(tensor, tile, batch, inner_batches, head, tokens, mask, HEAD_DIM: tl.constexpr):
    channels = tl.arange(0, tile.shape[1])
    ptrs = get_tile_ptrs(tensor, get_head_ptr(tensor, batch, inner_batches, head), tokens, channels)
    store_tile(ptrs, tile, mask, channels, HEAD_DIM)


@triton.jit
def _get_row_ptrs(tensor, batch, inner_batches, head, queries):
    return get_head_ptr(tensor, batch, inner_batches, head) + queries.to(tl.int64) * tensor.token


@triton.jit
def _compute_score_grads(scores, prob_grads, lse, delta, key_mask, scale):
    """Return the probabilities and the gradients of the unscaled scores. The row terms and the mask broadcast."""
    probs = tl.where(key_mask, tl.exp2((scores * scale - lse) * LOG2_E), 0.0)
    return probs, probs * (prob_grads - delta)


@triton.jit
def _get_gradient_scale(scale, valid_count):
    """A softmax over one key is constant, and `prob_grads - delta` is then only rounding error."""
    return tl.where(valid_count > 1, scale, 0.0)


@triton.jit(do_not_specialize=["inner_batches", "query_count", "key_count"])
def query_grad_kernel(
    q, k, v, output, lse, delta, output_grad, q_grad, key_counts, scale, inner_batches, query_count, key_count,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """It also writes `delta`, the dot product of each output with its gradient."""
    query_tiles = tl.cdiv(query_count, BLOCK_M)
    queries = tl.program_id(0) % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    head, batch = tl.program_id(0) // query_tiles % HEADS, tl.program_id(0) // query_tiles // HEADS
    key_head, row_mask = head // (HEADS // KEY_HEADS), queries < query_count
    query = _load_rows(q, batch, inner_batches, head, queries, row_mask, HEAD_DIM, BLOCK_D)
    grad = _load_rows(output_grad, batch, inner_batches, head, queries, row_mask, HEAD_DIM, BLOCK_D)
    outputs = _load_rows(output, batch, inner_batches, head, queries, row_mask, HEAD_DIM, BLOCK_D)
    row_delta = tl.sum(outputs.to(tl.float32) * grad.to(tl.float32), 1)
    tl.store(_get_row_ptrs(delta, batch, inner_batches, head, queries), row_delta, row_mask)
    row_lse = tl.load(_get_row_ptrs(lse, batch, inner_batches, head, queries), row_mask, 0.0)
    valid_count = load_key_count(key_counts, batch, inner_batches, key_count)
    accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    for offset in range(0, valid_count, BLOCK_N):
        keys = offset + tl.arange(0, BLOCK_N)
        key = _load_rows(k, batch, inner_batches, key_head, keys, keys < valid_count, HEAD_DIM, BLOCK_D)
        value = _load_rows(v, batch, inner_batches, key_head, keys, keys < valid_count, HEAD_DIM, BLOCK_D)
        scores = tl.dot(query, tl.trans(key), input_precision=PRECISION)  # [queries, keys]
        prob_grads = tl.dot(grad, tl.trans(value), input_precision=PRECISION)
        _, score_grads = _compute_score_grads(
            scores, prob_grads, row_lse[:, None], row_delta[:, None], (keys < valid_count)[None, :], scale
        )
        accumulator = tl.dot(score_grads.to(key.dtype), key, accumulator, input_precision=PRECISION)
    accumulator *= _get_gradient_scale(scale, valid_count)
    _store_rows(q_grad, accumulator, batch, inner_batches, head, queries, row_mask, HEAD_DIM)


@triton.jit(do_not_specialize=["inner_batches", "query_count", "key_count"])
def key_grad_kernel(
    q, k, v, lse, delta, output_grad, key_grad, value_grad, key_counts, scale, inner_batches, query_count, key_count,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    GROUP_SIZE: tl.constexpr = HEADS // KEY_HEADS
    key_tiles = tl.cdiv(key_count, BLOCK_N)
    keys = tl.program_id(0) % key_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    key_head, batch = tl.program_id(0) // key_tiles % KEY_HEADS, tl.program_id(0) // key_tiles // KEY_HEADS
    valid_count = load_key_count(key_counts, batch, inner_batches, key_count)
    key_mask = keys < valid_count
    key = _load_rows(k, batch, inner_batches, key_head, keys, key_mask, HEAD_DIM, BLOCK_D)
    value = _load_rows(v, batch, inner_batches, key_head, keys, key_mask, HEAD_DIM, BLOCK_D)
    key_sum, value_sum = tl.zeros([BLOCK_N, BLOCK_D], tl.float32), tl.zeros([BLOCK_N, BLOCK_D], tl.float32)
    for index in range(GROUP_SIZE):
        head = key_head * GROUP_SIZE + index
        for offset in range(0, query_count, BLOCK_M):
            queries = offset + tl.arange(0, BLOCK_M)
            row_mask = queries < query_count
            query = _load_rows(q, batch, inner_batches, head, queries, row_mask, HEAD_DIM, BLOCK_D)
            grad = _load_rows(output_grad, batch, inner_batches, head, queries, row_mask, HEAD_DIM, BLOCK_D)
            row_lse = tl.load(_get_row_ptrs(lse, batch, inner_batches, head, queries), row_mask, 0.0)
            row_delta = tl.load(_get_row_ptrs(delta, batch, inner_batches, head, queries), row_mask, 0.0)
            scores = tl.dot(key, tl.trans(query), input_precision=PRECISION)  # [keys, queries]
            prob_grads = tl.dot(value, tl.trans(grad), input_precision=PRECISION)
            probs, score_grads = _compute_score_grads(
                scores, prob_grads, row_lse[None, :], row_delta[None, :], key_mask[:, None], scale
            )
            value_sum = tl.dot(probs.to(grad.dtype), grad, value_sum, input_precision=PRECISION)
            key_sum = tl.dot(score_grads.to(query.dtype), query, key_sum, input_precision=PRECISION)
    key_sum *= _get_gradient_scale(scale, valid_count)
    _store_rows(key_grad, key_sum, batch, inner_batches, key_head, keys, keys < key_count, HEAD_DIM)
    _store_rows(value_grad, value_sum, batch, inner_batches, key_head, keys, keys < key_count, HEAD_DIM)


def _launch_view(view: dict[str, Tensor], scale: float) -> None:
    outer, inner, queries, heads, head_dim = view["q"].shape
    keys, key_heads = view["k"].shape[2:4]
    device, dtype, block_d = view["q"].device, view["q"].dtype, config_tables.pad_channels(head_dim)
    tensors = {name: to_strided(tensor) for name, tensor in view.items()}
    output, q_grad, key_grad, value_grad = map(tensors.pop, ("output", "q_grad", "key_grad", "value_grad"))
    shared: dict[str, Any] = {"key_counts": None} | tensors
    shared |= {"delta": to_strided(allocate_temporary(view["q"], view["lse"].shape, torch.float32)), "scale": scale}
    shared |= {"inner_batches": inner, "query_count": queries, "key_count": keys, "PRECISION": get_dot_precision(dtype)}
    shared |= {"HEADS": heads, "KEY_HEADS": key_heads, "HEAD_DIM": head_dim, "BLOCK_D": block_d}
    owned, streamed, num_warps, num_stages = config_tables.get_backward_config(block_d, dtype)[:4]
    options = {"num_warps": num_warps, "num_stages": num_stages}
    programs = outer * inner * heads * triton.cdiv(queries, owned)
    launch(
        query_grad_kernel,
        programs,
        device,
        options,
        **shared,
        output=output,
        q_grad=q_grad,
        BLOCK_M=owned,
        BLOCK_N=streamed,
    )
    programs = outer * inner * key_heads * triton.cdiv(keys, owned)
    grads = {"key_grad": key_grad, "value_grad": value_grad}
    launch(key_grad_kernel, programs, device, options, **shared, **grads, BLOCK_M=streamed, BLOCK_N=owned)


class AttentionBackwardKernel(GpuKernel):
    name = "attention_backward"

    def check_support(self, context: Context, q: Tensor, kv: DenseKV, **_: Any) -> FallbackReason | None:
        reason = check_condition(
            q.shape[-1] <= MAX_BACKWARD_HEAD_DIM, Cause.HEAD_DIM, MAX_BACKWARD_HEAD_DIM, q.shape[-1]
        )
        return reason or check_attention(q, kv)

    def launch(
        self,
        context: Context,
        q: Tensor,
        kv: DenseKV,
        attention_output: Tensor,
        lse: Tensor,
        attention_grad: Tensor,
        scale: float,
        key_counts: Tensor | None,
    ) -> Projections:
        result = Projections._make(context.empty(*tensor.shape) for tensor in (q, *kv))
        tensors: dict[str, Any] = {"q": q, "k": kv.key, "v": kv.value, "output": attention_output}
        tensors |= {"lse": lse[..., None], "output_grad": attention_grad}
        tensors |= {"q_grad": result.query, "key_grad": result.key, "value_grad": result.value}
        tensors["key_counts"] = None if key_counts is None else key_counts[..., None, None]
        for view in split_batch_dims_by_name(tensors, q.ndim - 3):
            _launch_view(view, scale)
        return result
