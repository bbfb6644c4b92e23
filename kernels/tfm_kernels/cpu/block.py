"""A whole transformer block in one kernel, for cross-attention over a KV cache or for self-attention.

One job owns a panel of tokens and reads and writes them once, so `out` may alias `x`. The panel may span several
sequences: projections process all its tokens together, and attention one sequence at a time, from the lane where it
starts. No sequence is padded, and a NaN in one does not reach another.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import UnsupportedInputError, layers
from tfm_kernels.cpu.arguments import (
    ABSENT,
    Linear,
    Norm,
    Packer,
    QueryScaling,
    Softmax,
    TensorView,
    Workspace,
    get_scaling_mlps,
    pad_to_lanes,
)
from tfm_kernels.cpu.kv_cache import KVCacheArguments, apply_scale, attend_cache, get_key_count, get_kv_tensors, pack_kv
from tfm_kernels.cpu.lanes import LANES, Panel, routine, slice_panel
from tfm_kernels.cpu.launch import FLOPS_PER_BYTE, CpuKernel, Jobs, get_job_tokens, launch
from tfm_kernels.cpu.layers import normalize, scale_queries
from tfm_kernels.cpu.linear import linear
from tfm_kernels.cpu.post_attention import PostAttention, apply_post_attention, pack_post_attention
from tfm_kernels.cpu.projection import Projection, pack_projection, project_heads
from tfm_kernels.cpu.sizes import get_panel_tokens, is_fused_cross_block, is_fused_self_block
from tfm_kernels.cpu.softmax import STATE_STATS, finalize_softmax, init_softmax, update_softmax
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import Context, check_block


class SelfKV(NamedTuple):
    source: TensorView
    shares_input: bool  # the keys are projected from the queries' normalized input
    norm: Norm
    projection: Projection
    value_layer: Linear
    keys: Panel
    values: Panel


class BlockArguments(NamedTuple):
    x: TensorView  # the query tokens, or their features before `embedding`
    out: TensorView
    token_count: int
    job_tokens: int
    embedding: Linear
    projection: Projection
    kv: KVCacheArguments
    self_kv: SelfKV
    softmax: Softmax
    scaling: QueryScaling
    scaled: Panel
    state: Panel
    post_attention: PostAttention
    workspace: Workspace


@routine
def _project_self_kv(
    self_kv: SelfKV, normed: Panel, start: int, tokens: int, scratch: Panel, workspace: Workspace
) -> None:
    width = self_kv.value_layer.inputs
    if not self_kv.shares_input:
        load_tokens(self_kv.source, 0, start, tokens, width, scratch, workspace)
        normed = normalize(self_kv.norm, scratch, width, tokens, scratch)
    project_heads(self_kv.projection, normed, 0, tokens, self_kv.source.length, self_kv.keys, workspace)
    linear(self_kv.value_layer, normed, tokens, self_kv.values, workspace)


@routine
def _attend_head(
    arguments: BlockArguments, sequence: int, local_index: int, head: int, q: Panel, queries: int, out: Panel
) -> None:
    """Compute one head of one sequence. `local_index` is the sequence's index within the job."""
    softmax, state, self_kv = arguments.softmax, arguments.state, arguments.self_kv
    head_dim, key_head = softmax.head_dim, head // (softmax.heads // softmax.key_heads)
    key_count = self_kv.source.length if self_kv.source.address else get_key_count(arguments.kv, sequence)
    q = scale_queries(arguments.scaling, q, head, head_dim, queries, key_count, arguments.scaled, arguments.workspace)
    init_softmax(softmax, state, queries)
    if self_kv.source.address:
        channel, token = key_head * head_dim, local_index * key_count
        k, v = slice_panel(self_kv.keys, channel, token), slice_panel(self_kv.values, channel, token)
        update_softmax(softmax, state, q, queries, k, v, key_count)
    else:
        q = apply_scale(arguments.kv.key_scale, sequence, key_head, q, head_dim, queries, arguments.scaled)
        attend_cache(arguments.kv, softmax, sequence, key_head, state, q, queries, arguments.workspace)
    finalize_softmax(softmax, state, queries, out)
    apply_scale(arguments.kv.value_scale, sequence, key_head, out, head_dim, queries, out)


@routine
def block_kernel(arguments: BlockArguments, job: int) -> None:
    layer, softmax, workspace = arguments.post_attention, arguments.softmax, arguments.workspace
    residual, attention_output, projected = layer.residual, layer.attention_output, layer.branch
    width, length = layer.output.outputs, arguments.out.length
    first_token = job * arguments.job_tokens
    tokens = min(arguments.job_tokens, arguments.token_count - first_token)
    first_sequence, last_sequence = first_token // length, (first_token + tokens - 1) // length

    if arguments.embedding.outputs:
        load_tokens(arguments.x, 0, first_token, tokens, arguments.embedding.inputs, attention_output, workspace)
        linear(arguments.embedding, attention_output, tokens, residual, workspace)
    else:
        load_tokens(arguments.x, 0, first_token, tokens, width, residual, workspace)
    normed = normalize(layer.attention_norms.before, residual, width, tokens, attention_output)
    project_heads(arguments.projection, normed, first_token, tokens, length, projected, workspace)
    if arguments.self_kv.source.address:
        keys = arguments.self_kv.source.length
        key_tokens = (last_sequence + 1 - first_sequence) * keys
        _project_self_kv(arguments.self_kv, normed, first_sequence * keys, key_tokens, attention_output, workspace)

    # Order matters: a sequence's last vector spills into the next one's lanes, which are written afterwards.
    for sequence in range(first_sequence, last_sequence + 1):
        start = max(0, sequence * length - first_token)
        queries = min(tokens, (sequence + 1) * length - first_token) - start
        for head in range(softmax.heads):
            channel = head * softmax.head_dim
            q, out = slice_panel(projected, channel, start), slice_panel(attention_output, channel, start)
            _attend_head(arguments, sequence, sequence - first_sequence, head, q, queries, out)

    apply_post_attention(layer, tokens, workspace)
    store_tokens(arguments.out, 0, first_token, tokens, width, residual, workspace)


def _pack_self_kv(packer: Packer, block: layers.Block, panel_capacity: int) -> SelfKV:
    x, out = packer.views["source"], packer.views["out"]
    tokens = x.shape[:3].numel()
    return SelfKV(
        source=packer.pack_tensor("source", *out.shape[:2], x.shape[2], block.width),
        shares_input=block.shares_norm and x.shape == out.shape,
        norm=packer.pack_norm(block.source_norm, block.width),
        projection=pack_projection(packer, block, tokens, is_key=True),
        value_layer=packer.pack_linear(block.value, block.key_width, block.width, tokens),
        keys=packer.allocate_panel(block.key_width, panel_capacity),
        values=packer.allocate_panel(block.key_width, panel_capacity),
    )


def _get_job_sequences(sequences: int, length: int, width: int) -> int:
    """Return the count with the best lane utilization that keeps all threads busy and a panel in L2."""
    limit = max(
        1, min(get_job_tokens(sequences * length, get_panel_tokens(width)), get_panel_tokens(width) + LANES) // length
    )
    return max(range(limit, limit // 2, -1), key=lambda count: count * length / pad_to_lanes(count * length))


def launch_block(
    block: layers.Block,
    x: Tensor,  # [..., tokens, width], or [..., tokens, features] with an embedding
    out: Tensor,  # [..., queries, width]: the outputs of the leading tokens
    dtype: torch.dtype,
    kv: layers.KVCache | None = None,  # None for self-attention
    embedding: layers.Linear | None = None,
    key_counts: Tensor | None = None,  # [...]
) -> None:
    def plan_jobs(packer: Packer) -> Jobs:
        queries, features = out.shape[-2], x.shape[-1]
        keys = x.shape[-2] if kv is None else kv.length
        max_width = max(block.width, block.query_width)
        if features > max_width:
            raise UnsupportedInputError(f"expected x.shape[-1] <= {max_width}, got {features}")
        batch = packer.views["out"].shape[:2]
        tokens = batch.numel() * queries
        self_kv = kv_cache = ABSENT
        if kv is None:
            sequences = _get_job_sequences(batch.numel(), keys, block.width)
            job_tokens, panel_capacity = sequences * queries, sequences * keys
            self_kv = _pack_self_kv(packer, block, panel_capacity)
            key_heads, key_channel_flops = block.key_heads, 4 * block.width
        else:
            job_tokens = panel_capacity = get_job_tokens(tokens, get_panel_tokens(block.width))
            kv_cache = pack_kv(packer, block.head_dim, rope=None)
            key_heads, key_channel_flops = kv.key.shape[-2], 8 * FLOPS_PER_BYTE
        head_queries = min(queries, job_tokens)
        packer.views["x"] = packer.views["x"][:, :, :queries]
        arguments = BlockArguments(
            x=packer.pack_tensor("x", *batch, queries, features if embedding else block.width),
            out=packer.pack_tensor("out", *batch, queries, block.width),
            token_count=tokens,
            job_tokens=job_tokens,
            embedding=packer.pack_linear(embedding, block.width, features, tokens),
            projection=pack_projection(packer, block, tokens, is_key=False),
            kv=kv_cache,
            self_kv=self_kv,
            softmax=packer.pack_softmax(block.heads, key_heads, block.head_dim, block.scale),
            scaling=packer.pack_scaling(block.scaling, block.heads, block.head_dim, queries, head_queries),
            scaled=packer.allocate_panel(block.head_dim, head_queries),
            state=packer.allocate_panel(block.head_dim + STATE_STATS, head_queries),
            post_attention=pack_post_attention(packer, block, tokens, panel_capacity),
            workspace=packer.allocate_workspace(
                tokens, panel_capacity, max_width, block.mlp, *get_scaling_mlps(block.scaling)
            ),
        )
        flops = block.count_query_flops(tokens, keys) + batch.numel() * keys * block.key_width * key_channel_flops
        return Jobs(block_kernel, arguments, math.ceil(tokens / job_tokens), flops)

    kv_tensors = {"source": x} if kv is None else get_kv_tensors(kv, key_counts)
    launch(plan_jobs, {"x": x, "out": out, **kv_tensors}, x.ndim - 2, dtype)


class CrossBlockKernel(CpuKernel):
    name = "block"

    def check_support(
        self, context: Context, block: layers.Block, x: Tensor, kv: layers.KVCache, fewer_heads: Any, **_: Any
    ) -> FallbackReason | None:
        is_fused = is_fused_cross_block(block.width, x.shape[:-2].numel(), x.shape[-2], kv.length)
        return (
            check_condition(is_fused, Cause.UNSUPPORTED_SHAPE, "many tokens and few keys")
            or check_condition(fewer_heads is None, Cause.UNSUPPORTED_ARGUMENT, "fewer_heads")
            or check_condition(x.shape[-1] <= block.width, Cause.UNSUPPORTED_SHAPE, "x.shape[-1] <= block.width")
            or check_block(context, block, x)
        )

    def launch(
        self, context: Context, block: layers.Block, x: Tensor, out: Tensor, fewer_heads: Any = None, **options: Any
    ) -> None:
        launch_block(block, x, out, context.dtype, **options)


class SelfBlockKernel(CpuKernel):
    name = "block"
    packs_sequences = True

    def check_support(self, context: Context, block: layers.Block, x: Tensor, out: Tensor) -> FallbackReason | None:
        is_fused = is_fused_self_block(block.width, x.shape[:-2].numel(), x.shape[-2])
        reason = check_condition(is_fused, Cause.UNSUPPORTED_SHAPE, "many short sequences")
        return reason or check_block(context, block, out)

    def launch(self, context: Context, block: layers.Block, x: Tensor, out: Tensor) -> None:
        launch_block(block, x, out, context.dtype)
