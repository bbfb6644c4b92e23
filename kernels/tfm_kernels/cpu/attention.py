"""Attention on projected heads, with fused RoPE and QASSMax. All three attention kernel classes use it.

One job owns several hundred queries of one head, which stay in L2 with their softmax state while it loops over the
keys. With few queries per head, a job concatenates those of several heads.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.attention_state import AttentionState
from tfm_kernels.cpu.arguments import ABSENT, Packer, QueryScaling, Softmax, TensorView, Workspace, get_scaling_mlps
from tfm_kernels.cpu.few_queries import DecodeState, attend_decode, can_read_in_place, get_max_job_queries, pack_decode
from tfm_kernels.cpu.kv_cache import KVCacheArguments, apply_scale, attend_cache, get_key_count, get_kv_tensors, pack_kv
from tfm_kernels.cpu.lanes import LANES, Panel, routine, slice_panel
from tfm_kernels.cpu.launch import FLOPS_PER_BYTE, CpuKernel, Jobs, get_job_tokens, launch
from tfm_kernels.cpu.layers import apply_rope, scale_queries
from tfm_kernels.cpu.sizes import MAX_DECODE_QUERIES, QUERY_ELEMENTS
from tfm_kernels.cpu.softmax import STATE_STATS, compute_lse, finalize_softmax, init_softmax
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import Context, check_attention


class AttentionArguments(NamedTuple):
    q: TensorView
    out: TensorView
    lse: TensorView
    kv: KVCacheArguments
    softmax: Softmax
    scaling: QueryScaling
    job_heads: int
    job_queries: int  # per head
    queries: Panel
    state: Panel
    decode: DecodeState  # absent unless the decode path is used
    workspace: Workspace


@routine
def attention_kernel(arguments: AttentionArguments, job: int) -> None:
    softmax, kv, state, workspace = arguments.softmax, arguments.kv, arguments.state, arguments.workspace
    length, head_dim = arguments.q.length, softmax.head_dim
    chunk_count = (length + arguments.job_queries - 1) // arguments.job_queries
    head_tiles = softmax.heads // arguments.job_heads
    position = job % chunk_count * arguments.job_queries
    first_head = job // chunk_count % head_tiles * arguments.job_heads
    sequence = job // chunk_count // head_tiles
    first_token, head_queries = sequence * length + position, min(arguments.job_queries, length - position)
    queries, group_size = arguments.job_heads * head_queries, softmax.heads // softmax.key_heads

    # Order matters: a head's last vector spills into the next head's lanes, which are written afterwards.
    for index in range(arguments.job_heads):
        q, head = slice_panel(arguments.queries, 0, index * head_queries), first_head + index
        load_tokens(arguments.q, head, first_token, head_queries, head_dim, q, workspace)
        apply_rope(kv.rope, q, head_dim, position, head_queries, length, workspace)
        scale_queries(arguments.scaling, q, head, head_dim, head_queries, get_key_count(kv, sequence), q, workspace)
        apply_scale(kv.key_scale, sequence, head // group_size, q, head_dim, head_queries, q)

    init_softmax(softmax, state, queries)
    if arguments.decode.key_heads:
        attend_decode(kv, softmax, sequence, first_head // group_size, state, arguments.queries, arguments.decode)
    else:
        attend_cache(kv, softmax, sequence, first_head // group_size, state, arguments.queries, queries, workspace)
    finalize_softmax(softmax, state, queries, state)

    lse = compute_lse(softmax, state, queries) if arguments.lse.address else state
    for index in range(arguments.job_heads):
        head, start = first_head + index, index * head_queries
        result = slice_panel(state, 0, start)
        result = apply_scale(
            kv.value_scale, sequence, head // group_size, result, head_dim, head_queries, arguments.queries
        )
        store_tokens(arguments.out, head, first_token, head_queries, head_dim, result, workspace)
        if arguments.lse.address:
            store_tokens(arguments.lse, head, first_token, head_queries, 1, slice_panel(lse, 0, start), workspace)


def _get_job_heads(sequences: int, heads: int, dividend: int, limit: int) -> int:
    """Return the largest divisor of `dividend` up to `limit` that leaves a job for every thread."""
    limit = min(limit, sequences * heads // torch.get_num_threads())
    return next((count for count in range(min(limit, dividend), 1, -1) if dividend % count == 0), 1)


def launch_attention(
    q: Tensor,  # [..., queries, heads, head_dim]
    kv: layers.KVCache,
    out: Tensor,  # like q
    scale: float,
    scaling: layers.QueryScaling | None = None,
    rope: layers.Rope | None = None,
    key_counts: Tensor | None = None,  # [...]
    lse: Tensor | None = None,  # [..., queries, heads]
) -> None:
    def plan_jobs(packer: Packer) -> Jobs:
        queries, heads, head_dim = q.shape[-3:]
        key_heads = kv.key.shape[-2]
        group_size = heads // key_heads
        batch = packer.views["q"].shape[:2]
        max_queries = QUERY_ELEMENTS // max(head_dim, 64)
        decode = ABSENT
        if group_size * queries <= MAX_DECODE_QUERIES and rope is None and can_read_in_place(kv):
            max_key_heads = get_max_job_queries(kv) // (group_size * queries)
            job_key_heads = _get_job_heads(batch.numel(), key_heads, dividend=key_heads, limit=max_key_heads)
            job_heads = job_key_heads * group_size
            decode = pack_decode(packer, job_key_heads, group_size * queries, head_dim)
        else:
            job_heads = _get_job_heads(batch.numel(), heads, dividend=group_size, limit=max_queries // queries)
        head_tiles = batch.numel() * heads // job_heads
        job_queries = min(queries, get_job_tokens(queries, max_queries, batch_size=head_tiles))
        capacity = job_heads * job_queries
        arguments = AttentionArguments(
            q=packer.pack_tensor("q", *batch, queries, heads, head_dim),
            out=packer.pack_tensor("out", *batch, queries, heads, head_dim),
            lse=packer.pack_tensor("lse", *batch, queries, heads, 1),
            kv=pack_kv(packer, head_dim, rope),
            softmax=packer.pack_softmax(heads, key_heads, head_dim, scale),
            scaling=packer.pack_scaling(scaling, heads, head_dim, queries, job_queries),
            job_heads=job_heads,
            job_queries=job_queries,
            queries=packer.allocate_panel(head_dim, capacity),
            state=packer.allocate_panel(head_dim + STATE_STATS, capacity),
            decode=decode,
            workspace=packer.allocate_workspace(queries, job_queries, head_dim, *get_scaling_mlps(scaling)),
        )
        job_count = head_tiles * math.ceil(queries / job_queries)
        compute_flops = 4 * job_count * (capacity + LANES) * (kv.length + LANES) * head_dim
        memory_flops = 2 * FLOPS_PER_BYTE * packer.views["key"].nbytes
        return Jobs(attention_kernel, arguments, job_count, compute_flops + memory_flops)

    tensors = {"q": q, "out": out, "lse": None if lse is None else lse[..., None]}
    launch(plan_jobs, tensors | get_kv_tensors(kv, key_counts), q.ndim - 3, q.dtype)


class AttentionKernel(CpuKernel):
    name = "attention"

    def check_support(self, context: Context, q: Tensor, kv: layers.KVCache, **_: Any) -> FallbackReason | None:
        return check_attention(q, kv)

    def launch(self, context: Context, q: Tensor, kv: layers.KVCache, scale: float, **options: Any) -> Any:
        out = context.empty(*q.shape)
        launch_attention(q, kv, out, scale, **options)
        return out


class PartialAttentionKernel(AttentionKernel):
    def launch(self, context: Context, q: Tensor, kv: layers.KVCache, scale: float, **options: Any) -> AttentionState:
        result = AttentionState.allocate(context.empty, q.shape)
        launch_attention(q, kv, result.output, scale, **options, lse=result.lse)
        return result


class RopeAttentionKernel(AttentionKernel):
    name = "rope"
    packs_sequences = True

    def check_support(self, context: Context, q: Tensor, kv: layers.KVCache, **options: Any) -> FallbackReason | None:
        return check_condition(options["rope"], Cause.UNSUPPORTED_ARGUMENT, "rope is None") or check_attention(q, kv)
