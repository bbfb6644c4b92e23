"""The backward pass of a whole block with few keys, from its inputs alone.

A job owns whole sequences. For a few at a time, it projects their keys. It then recomputes and backpropagates each
panel of their queries, and last backpropagates the keys. No activation or intermediate gradient leaves the cache.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Packer, TensorView, Workspace, pad_to_lanes
from tfm_kernels.cpu.kv_cache import expand_counts
from tfm_kernels.cpu.lanes import LANES, Panel, get_address, routine, slice_panel
from tfm_kernels.cpu.launch import FLOPS_PER_CALL, Jobs, launch
from tfm_kernels.cpu.layer_gradients import (
    GradientKernel,
    GradientPacker,
    Scratch,
    TrainedLinear,
    TrainedNorm,
    add_panels,
    backpropagate_linear,
    backpropagate_norm,
    clear_tail,
    get_panel_tokens,
    load_gradients,
    start_job,
)
from tfm_kernels.cpu.layers import normalize
from tfm_kernels.cpu.linear import linear
from tfm_kernels.cpu.panel_attention import (
    PanelAttention,
    attend_panel,
    backpropagate_panel,
    clear_sums,
    pack_panel_attention,
    transpose_sums,
)
from tfm_kernels.cpu.post_attention_backward import (
    TrainedPostAttention,
    backpropagate_post_attention,
    pack_trained_post_attention,
)
from tfm_kernels.cpu.projection_backward import (
    TrainedProjection,
    backpropagate_heads,
    pack_trained_projection,
    recompute_rotated,
)
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.gradients import BlockGradients
from tfm_kernels.kernel import Context
from tfm_kernels.specs import find_tensors

MAX_KEY_TOKENS = 256  # of the sequences that share a panel


class Input(NamedTuple):
    """The tokens of the queries, or of the keys, and their layers up to attention."""

    tensor: TensorView
    grad_tensor: TensorView
    norm: TrainedNorm
    projection: TrainedProjection
    tokens: Panel
    normed: Panel  # the same as `tokens` without a norm
    heads: Panel  # the same as `projection.rotated` without QK-norm


class Arguments(NamedTuple):
    x: Input
    source: Input
    out_grad: TensorView
    is_prefix: bool  # `source.grad_tensor` is a part of `x.grad_tensor`, and is added to
    sequence_count: int
    job_count: int
    group_sequences: int
    query_tokens: int  # per panel
    value: TrainedLinear
    attention: PanelAttention
    post_attention: TrainedPostAttention
    heads_grad: Panel
    source_grad: Panel
    scratch: Scratch


@routine
def _project(side: Input, start: int, tokens: int, workspace: Workspace) -> None:
    projection, layer = side.projection, side.projection.linear.layer
    load_tokens(side.tensor, 0, start, tokens, layer.inputs, side.tokens, workspace)
    normalize(side.norm.layer, side.tokens, layer.inputs, tokens, side.normed)
    recompute_rotated(projection, side.normed, start, tokens, side.tensor.length, workspace)
    for channel in range(0, layer.outputs, projection.head_dim):
        rotated, head = slice_panel(projection.rotated, channel, 0), slice_panel(side.heads, channel, 0)
        normalize(projection.head_norm.layer, rotated, projection.head_dim, tokens, head)


@routine
def _backpropagate_queries(arguments: Arguments, start: int, tokens: int, sums: int) -> None:
    x, layer, scratch = arguments.x, arguments.post_attention, arguments.scratch
    width, query_width = layer.attention.last.layer.outputs, layer.attention.last.layer.inputs
    heads, grad, sequence = layer.attention.inputs, layer.branch_grad, start // x.tensor.length
    _project(x, start, tokens, scratch.workspace)
    attend_panel(arguments.attention, sequence, tokens, heads)
    clear_tail(heads, query_width, tokens)

    load_gradients(arguments.out_grad, start, tokens, width, layer.grad, scratch.workspace)
    backpropagate_post_attention(layer, x.tokens, tokens, sums, scratch)
    backpropagate_panel(arguments.attention, sequence, tokens, heads, get_address(scratch.ones, 0, 0))
    clear_tail(heads, query_width, tokens)
    backpropagate_heads(x.projection, heads, start, tokens, x.tensor.length, sums, scratch)
    backpropagate_linear(x.projection.linear, x.normed, heads, tokens, grad, False, sums, scratch)
    backpropagate_norm(x.norm, x.tokens, grad, width, tokens, grad, sums, scratch)
    add_panels(layer.grad, grad, width, tokens, grad)
    store_tokens(x.grad_tensor, 0, start, tokens, width, grad, scratch.workspace)


@routine
def _backpropagate_keys(arguments: Arguments, start: int, tokens: int, sums: int) -> None:
    source, attention, scratch = arguments.source, arguments.attention, arguments.scratch
    heads_grad, grad, width = arguments.heads_grad, arguments.source_grad, arguments.value.layer.inputs
    transpose_sums(attention, attention.key_sums, tokens, heads_grad)
    backpropagate_heads(source.projection, heads_grad, start, tokens, source.tensor.length, sums, scratch)
    backpropagate_linear(source.projection.linear, source.normed, heads_grad, tokens, grad, False, sums, scratch)
    transpose_sums(attention, attention.value_sums, tokens, heads_grad)
    backpropagate_linear(arguments.value, source.normed, heads_grad, tokens, grad, True, sums, scratch)
    backpropagate_norm(source.norm, source.tokens, grad, width, tokens, grad, sums, scratch)
    if arguments.is_prefix:
        load_tokens(source.grad_tensor, 0, start, tokens, width, source.tokens, scratch.workspace)
        add_panels(source.tokens, grad, width, tokens, grad)
    store_tokens(source.grad_tensor, 0, start, tokens, width, grad, scratch.workspace)


@routine
def block_backward_kernel(arguments: Arguments, job: int) -> None:
    attention, workspace, sums = arguments.attention, arguments.scratch.workspace, start_job(arguments.scratch, job)
    query_length, key_length = attention.query_length, attention.key_length
    job_end = (job + 1) * arguments.sequence_count // arguments.job_count
    for first in range(job * arguments.sequence_count // arguments.job_count, job_end, arguments.group_sequences):
        end = min(first + arguments.group_sequences, job_end)
        key_tokens = (end - first) * key_length
        _project(arguments.source, first * key_length, key_tokens, workspace)
        linear(arguments.value.layer, arguments.source.normed, key_tokens, attention.value, workspace)
        clear_sums(attention, key_tokens)
        for start in range(first * query_length, end * query_length, arguments.query_tokens):
            _backpropagate_queries(arguments, start, min(arguments.query_tokens, end * query_length - start), sums)
        _backpropagate_keys(arguments, first * key_length, key_tokens, sums)


def _pack_input(packer: GradientPacker, name: str, is_key: bool) -> Input:
    block, shape = packer.block, packer.packer.views[name].shape
    norm = block.source_norm if is_key else block.attention_norms.before
    projection, tokens = pack_trained_projection(packer, is_key), packer.allocate_panel(block.width)
    return Input(
        tensor=packer.packer.pack_tensor(name, *shape[:3], block.width),
        grad_tensor=packer.packer.pack_tensor(f"{name}_grad", *shape),
        norm=packer.pack_norm(norm, block.width),
        projection=projection,
        tokens=tokens,
        normed=tokens if norm is None else packer.allocate_panel(block.width),
        heads=projection.rotated if projection.head_norm is None else packer.allocate_panel(block.query_width),
    )


def _get_panel_sizes(width: int, query_length: int, key_length: int) -> tuple[int, int]:
    """Return the sequences that share a panel, and its query count. Long sequences are split evenly."""
    target = get_panel_tokens(width)
    if query_length > target:
        return 1, min(query_length, pad_to_lanes(math.ceil(query_length / round(query_length / target))))
    sequences = max(1, min(round(target / query_length), MAX_KEY_TOKENS // key_length))
    return sequences, sequences * query_length


class BlockBackwardKernel(GradientKernel):
    name = "block_backward"
    packs_sequences = True

    def check_support(self, context: Context, block: layers.Block, x: Tensor, **others: Any) -> FallbackReason | None:
        return context.check_block_backward(block, x, others["source"])

    def launch(
        self,
        context: Context,
        block: layers.Block,
        x: Tensor,
        source: Tensor,
        out_grad: Tensor,
        key_counts: Tensor | None,
        is_prefix: bool,
        with_weights: bool,
        out: Tensor,
    ) -> BlockGradients:
        weights, threads = find_tensors(block), torch.get_num_threads()
        sequences, query_length, key_length = x.shape[:-2].numel(), x.shape[-2], source.shape[-2]
        flops = 3 * sequences * (block.count_query_flops(query_length, key_length) + block.count_key_flops(key_length))
        job_count = min(sequences, threads * math.ceil(flops / (threads * FLOPS_PER_CALL)))
        sums = context.empty(job_count, sum(map(Tensor.numel, weights)) * with_weights, dtype=torch.float32)
        source_grad = context.empty(*(0,) if is_prefix else source.shape, dtype=source.dtype)
        group_sequences, query_tokens = _get_panel_sizes(block.width, query_length, key_length)

        def plan_jobs(base: Packer) -> Jobs:
            queries = GradientPacker(base, block, weights, sums, query_tokens)
            keys = GradientPacker(base, block, weights, sums, group_sequences * key_length)
            x_input, source_input = _pack_input(queries, "x", False), _pack_input(keys, "source", True)
            arguments = Arguments(
                x=x_input,
                source=source_input,
                out_grad=base.pack_tensor("out_grad", *base.views["x"].shape),
                is_prefix=is_prefix,
                sequence_count=sequences,
                job_count=job_count,
                group_sequences=group_sequences,
                query_tokens=query_tokens,
                value=keys.pack_linear(block.value, block.key_width, block.width),
                attention=pack_panel_attention(
                    base, block, x_input.heads, source_input.heads, queries.panel_tokens, keys.panel_tokens
                ),
                post_attention=pack_trained_post_attention(queries),
                heads_grad=keys.allocate_panel(block.key_width + LANES),
                source_grad=keys.allocate_panel(block.width),
                scratch=(queries if queries.panel_tokens > keys.panel_tokens else keys).pack_scratch(),
            )
            return Jobs(block_backward_kernel, arguments, job_count, flops)

        tensors = {"x": x, "source": source, "out_grad": out_grad, "counts": expand_counts(key_counts, x.shape[:-2])}
        tensors |= {"x_grad": out, "source_grad": out[..., :key_length, :] if is_prefix else source_grad}
        launch(plan_jobs, tensors, x.ndim - 2, torch.float32)
        return BlockGradients(source_grad, sums)
