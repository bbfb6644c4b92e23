"""The backward pass of attention, in fp32.

One job owns a key head of one sequence, with all its query heads, so no other job adds to its keys' gradients. It takes
the queries a chunk at a time, and recomputes their probabilities from the log-sum-exp.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Packer, TensorView, Workspace, pad_to_lanes
from tfm_kernels.cpu.elementary import LOG2_E, compute_probability
from tfm_kernels.cpu.gemm import gemm, get_stride, transpose
from tfm_kernels.cpu.kv_cache import KVCacheArguments, get_key_count, get_kv_tensors, pack_kv
from tfm_kernels.cpu.lanes import LANES, Lanes, Panel, fma, get_address, inline, routine, slice_panel, splat
from tfm_kernels.cpu.launch import CpuKernel, Jobs, launch
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.kernel import Context, check_attention

BLOCK_N = 96  # keys; two tiles of scores and the operands then fit in L1 and L2
BLOCK_M = 64
CHUNK_QUERIES = 384


class Rows(NamedTuple):
    """A chunk of one head's queries, or of its outputs' gradients, in both layouts."""

    by_channel: Panel  # [head_dim, queries]
    by_query: Panel  # [queries, head_dim]


class Arguments(NamedTuple):
    q: TensorView
    output: TensorView
    lse: TensorView
    output_grad: TensorView
    q_grad: TensorView
    key_grad: TensorView
    value_grad: TensorView
    kv: KVCacheArguments
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    queries: Rows
    output_grads: Rows
    query_grads: Panel
    statistics: Panel  # [2, queries]: the log-sum-exp, and the dot product of the output with its gradient
    probs: Panel  # [BLOCK_N, BLOCK_M]
    score_grads: Panel
    key_sums: Panel  # [keys, padded head_dim], without further padding
    value_sums: Panel
    ones: Panel
    workspace: Workspace


@routine
def _load_chunk(arguments: Arguments, head: int, first_token: int, count: int) -> None:
    head_dim, workspace, statistics = arguments.head_dim, arguments.workspace, arguments.statistics
    q, output_grad, buffer = arguments.queries.by_channel, arguments.output_grads.by_channel, arguments.query_grads
    load_tokens(arguments.q, head, first_token, count, head_dim, q, workspace)
    load_tokens(arguments.output_grad, head, first_token, count, head_dim, output_grad, workspace)
    load_tokens(arguments.output, head, first_token, count, head_dim, buffer, workspace)
    load_tokens(arguments.lse, head, first_token, count, 1, statistics, workspace)
    for token in range(0, count, LANES):
        total = splat(0.0)
        for channel in range(head_dim):
            total = fma(buffer[channel, token], output_grad[channel, token], total)
            buffer[channel, token] = splat(0.0)
        statistics[1, token] = total
        for channel in range(head_dim, (head_dim + LANES - 1) // LANES * LANES):  # the GEMMs read this padding
            q[channel, token], output_grad[channel, token] = splat(0.0), splat(0.0)
    transpose(q, head_dim, count, arguments.queries.by_query)
    transpose(output_grad, head_dim, count, arguments.output_grads.by_query)


@inline
def exponentiate_scores(scores: Panel, keys: int, scale: Lanes, shift: Lanes) -> None:
    """For one vector of queries and all their keys, turn `scores` into probabilities. `shift` is near their maximum."""
    total, exponent_scale = splat(0.0), scale * LOG2_E
    for row in range(keys):
        scores[row, 0] = weight = compute_probability((scores[row, 0] - shift) * exponent_scale)
        total += weight
    factor = 1.0 / total
    for row in range(keys):
        scores[row, 0] = scores[row, 0] * factor


@inline
def backpropagate_softmax(probs: Panel, grads: Panel, keys: int, scale: Lanes) -> None:
    """For one vector of queries and all their keys, turn `grads` from the probabilities' into the scores'."""
    even = odd = splat(0.0)
    for row in range(keys):
        even, odd = odd, fma(probs[row, 0], grads[row, 0], even)
    for row in range(keys):
        grads[row, 0] = probs[row, 0] * scale * (grads[row, 0] - (even + odd))


@routine
def _backpropagate_tile(
    arguments: Arguments, first: int, count: int, keys: int, has_all_keys: bool, key_sums: Panel, value_sums: Panel
) -> None:
    """Process `count` queries of the chunk from `first`, and the `keys` loaded keys."""
    head_dim, probs, score_grads = arguments.head_dim, arguments.probs, arguments.score_grads
    key, value, ones = arguments.kv.key, arguments.kv.value, get_address(arguments.ones, 0, 0)
    queries, output_grads, scale = arguments.queries, arguments.output_grads, splat(arguments.scale)
    q, output_grad = slice_panel(queries.by_channel, 0, first), slice_panel(output_grads.by_channel, 0, first)
    gemm(get_address(key, 0, 0), q, probs, keys, head_dim, count, row_stride=4, depth_stride=get_stride(key))
    gemm(
        get_address(value, 0, 0),
        output_grad,
        score_grads,
        keys,
        head_dim,
        count,
        row_stride=4,
        depth_stride=get_stride(value),
    )
    for token in range(0, count, LANES):
        shift, delta = 0.0 - arguments.statistics[0, first + token], arguments.statistics[1, first + token]
        if has_all_keys:  # sum again: the forward pass's sums differ by rounding, which a peaked softmax amplifies
            exponentiate_scores(slice_panel(probs, 0, token), keys, scale, (0.0 - shift) / scale)
            backpropagate_softmax(slice_panel(probs, 0, token), slice_panel(score_grads, 0, token), keys, scale)
            continue
        for row in range(keys):
            probability = compute_probability(fma(probs[row, token], scale, shift) * LOG2_E)
            probs[row, token] = probability
            score_grads[row, token] = probability * scale * (score_grads[row, token] - delta)
    query_grad = slice_panel(arguments.query_grads, 0, first)
    gemm(get_address(key, 0, 0), score_grads, query_grad, head_dim, keys, count, get_stride(key), beta=ones)
    q, output_grad = slice_panel(queries.by_query, first, 0), slice_panel(output_grads.by_query, first, 0)
    gemm(get_address(score_grads, 0, 0), q, key_sums, keys, count, head_dim, get_stride(score_grads), beta=ones)
    gemm(get_address(probs, 0, 0), output_grad, value_sums, keys, count, head_dim, get_stride(probs), beta=ones)


@routine
def attention_backward_kernel(arguments: Arguments, job: int) -> None:
    kv, workspace, head_dim = arguments.kv, arguments.workspace, arguments.head_dim
    sequence, key_head = job // arguments.key_heads, job % arguments.key_heads
    length, key_length, key_count = arguments.q.length, kv.k.length, get_key_count(kv, sequence)
    padded_dim, group_size = (head_dim + LANES - 1) // LANES * LANES, arguments.heads // arguments.key_heads
    key_sums, value_sums = arguments.key_sums, arguments.value_sums
    for index in range(0, key_length * padded_dim, LANES):
        key_sums[0, index], value_sums[0, index] = splat(0.0), splat(0.0)
    for index in range(0, max(padded_dim, BLOCK_M), LANES):
        arguments.ones[0, index] = splat(1.0)

    for head in range(key_head * group_size, (key_head + 1) * group_size):
        for position in range(0, length, CHUNK_QUERIES):
            first_token, count = sequence * length + position, min(CHUNK_QUERIES, length - position)
            _load_chunk(arguments, head, first_token, count)
            for start in range(0, key_count, BLOCK_N):
                keys = min(BLOCK_N, key_count - start)
                load_tokens(kv.k, key_head, sequence * key_length + start, keys, head_dim, kv.key, workspace)
                load_tokens(kv.v, key_head, sequence * key_length + start, keys, head_dim, kv.value, workspace)
                key_tile, value_tile = slice_panel(key_sums, start, 0), slice_panel(value_sums, start, 0)
                for first in range(0, count, BLOCK_M):
                    queries = min(BLOCK_M, count - first)
                    _backpropagate_tile(arguments, first, queries, keys, keys == key_count, key_tile, value_tile)
            store_tokens(arguments.q_grad, head, first_token, count, head_dim, arguments.query_grads, workspace)

    buffer = arguments.queries.by_channel
    for start in range(0, key_length, BLOCK_N):
        first_token, keys = sequence * key_length + start, min(BLOCK_N, key_length - start)
        transpose(slice_panel(key_sums, start, 0), keys, head_dim, buffer)
        store_tokens(arguments.key_grad, key_head, first_token, keys, head_dim, buffer, workspace)
        transpose(slice_panel(value_sums, start, 0), keys, head_dim, buffer)
        store_tokens(arguments.value_grad, key_head, first_token, keys, head_dim, buffer, workspace)


class AttentionBackwardKernel(CpuKernel):
    name = "attention_backward"

    def check_support(self, context: Context, q: Tensor, kv: layers.DenseKV, **_: Any) -> FallbackReason | None:
        return check_attention(q, kv)

    def launch(
        self,
        context: Context,
        q: Tensor,
        kv: layers.DenseKV,
        attention_output: Tensor,
        lse: Tensor,
        attention_grad: Tensor,
        scale: float,
        key_counts: Tensor | None,
    ) -> layers.Projections:
        result = layers.Projections._make(context.empty(*tensor.shape) for tensor in (q, *kv))
        queries, heads, head_dim = q.shape[-3:]
        keys, key_heads = kv.key.shape[-3:-1]
        padded_dim, chunk = pad_to_lanes(head_dim), max(BLOCK_N, min(pad_to_lanes(queries), CHUNK_QUERIES))

        def plan_jobs(packer: Packer) -> Jobs:
            batch = packer.views["q"].shape[:2]
            query_shape, key_shape = (*batch, queries, heads, head_dim), (*batch, keys, key_heads, head_dim)
            arguments = Arguments(
                q=packer.pack_tensor("q", *query_shape),
                output=packer.pack_tensor("out", *query_shape),
                lse=packer.pack_tensor("lse", *batch, queries, heads, 1),
                output_grad=packer.pack_tensor("output_grad", *query_shape),
                q_grad=packer.pack_tensor("q_grad", *query_shape),
                key_grad=packer.pack_tensor("key_grad", *key_shape),
                value_grad=packer.pack_tensor("value_grad", *key_shape),
                kv=pack_kv(packer, head_dim, rope=None),
                heads=heads,
                key_heads=key_heads,
                head_dim=head_dim,
                scale=scale,
                queries=Rows(packer.allocate_panel(padded_dim, chunk), packer.allocate_dense_panel(chunk, padded_dim)),
                output_grads=Rows(
                    packer.allocate_panel(padded_dim, chunk), packer.allocate_dense_panel(chunk, padded_dim)
                ),
                query_grads=packer.allocate_panel(head_dim, chunk),
                statistics=packer.allocate_panel(2, chunk),
                probs=packer.allocate_panel(BLOCK_N, BLOCK_M),
                score_grads=packer.allocate_panel(BLOCK_N, BLOCK_M),
                key_sums=packer.allocate_dense_panel(pad_to_lanes(keys), padded_dim),
                value_sums=packer.allocate_dense_panel(pad_to_lanes(keys), padded_dim),
                ones=packer.allocate_panel(1, max(padded_dim, BLOCK_M)),
                workspace=packer.allocate_workspace(queries, LANES, 0),
            )
            flops = 10 * batch.numel() * heads * (queries + LANES) * (keys + LANES) * head_dim
            return Jobs(attention_backward_kernel, arguments, batch.numel() * key_heads, flops)

        tensors = {"q": q, "out": attention_output, "lse": lse[..., None], "output_grad": attention_grad}
        tensors |= {"q_grad": result.query, "key_grad": result.key, "value_grad": result.value}
        launch(plan_jobs, tensors | get_kv_tensors(kv, key_counts), q.ndim - 3, torch.float32)
        return result
