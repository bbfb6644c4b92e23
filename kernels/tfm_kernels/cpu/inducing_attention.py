"""Inducing attention, with the norm and the key and value projections fused.

One job owns all heads of the inducing points, and one split of one column's cells. Keys and values are materialized for
one panel of cells at a time, in L2.
"""

from typing import NamedTuple

from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.attention_state import AttentionState, combine_states
from tfm_kernels.cpu.arguments import Linear, Norm, Packer, Softmax, TensorView, Workspace
from tfm_kernels.cpu.lanes import Panel, routine, slice_panel
from tfm_kernels.cpu.launch import CpuKernel, Jobs, launch
from tfm_kernels.cpu.layers import normalize
from tfm_kernels.cpu.linear import linear
from tfm_kernels.cpu.projection import Projection, pack_projection, project_heads
from tfm_kernels.cpu.sizes import BLOCK_N, get_split_count
from tfm_kernels.cpu.softmax import STATE_STATS, compute_lse, finalize_softmax, init_softmax, update_softmax
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.kernel import Context, check_block


class InducingArguments(NamedTuple):
    q: TensorView
    cells: TensorView
    out: TensorView  # the splits are concatenated along the point dimension
    lse: TensorView
    split_count: int
    norm: Norm
    projection: Projection
    value_layer: Linear
    softmax: Softmax
    queries: Panel
    states: Panel
    source: Panel
    keys: Panel
    values: Panel
    workspace: Workspace


@routine
def inducing_attention_kernel(arguments: InducingArguments, job: int) -> None:
    softmax, workspace, source = arguments.softmax, arguments.workspace, arguments.source
    points, length = arguments.q.length, arguments.cells.length
    width, head_dim = arguments.value_layer.inputs, softmax.head_dim
    column, split = job // arguments.split_count, job % arguments.split_count
    split_cells = (length + arguments.split_count * BLOCK_N - 1) // (arguments.split_count * BLOCK_N) * BLOCK_N
    end = min(length, (split + 1) * split_cells)

    for head in range(softmax.heads):
        load_tokens(
            arguments.q, head, 0, points, head_dim, slice_panel(arguments.queries, head * head_dim, 0), workspace
        )
        init_softmax(softmax, slice_panel(arguments.states, head * (head_dim + STATE_STATS), 0), points)
    for start in range(split * split_cells, end, BLOCK_N):
        cells = min(BLOCK_N, end - start)
        load_tokens(arguments.cells, 0, column * length + start, cells, width, source, workspace)
        normalize(arguments.norm, source, width, cells, source)
        project_heads(arguments.projection, source, start, cells, length, arguments.keys, workspace)
        linear(arguments.value_layer, source, cells, arguments.values, workspace)
        for head in range(softmax.heads):
            state = slice_panel(arguments.states, head * (head_dim + STATE_STATS), 0)
            channel = head // (softmax.heads // softmax.key_heads) * head_dim
            k, v = slice_panel(arguments.keys, channel, 0), slice_panel(arguments.values, channel, 0)
            update_softmax(softmax, state, slice_panel(arguments.queries, head * head_dim, 0), points, k, v, cells)
    for head in range(softmax.heads):
        state = slice_panel(arguments.states, head * (head_dim + STATE_STATS), 0)
        finalize_softmax(softmax, state, points, state)
        store_tokens(arguments.out, head, job * points, points, head_dim, state, workspace)
        store_tokens(arguments.lse, head, job * points, points, 1, compute_lse(softmax, state, points), workspace)


def launch_inducing_attention(
    block: layers.Block,
    q: Tensor,  # [points, heads, head_dim], after QASSMax
    cells: Tensor,  # [..., cells, width]
    out: Tensor,  # [..., splits, points, heads, head_dim]
    lse: Tensor,  # [..., splits, points, heads]
) -> None:
    split_count, points, heads, head_dim = out.shape[-4:]
    length, width = cells.shape[-2], block.width

    def plan_jobs(packer: Packer) -> Jobs:
        batch = packer.views["cells"].shape[:2]
        tokens = batch.numel() * length
        arguments = InducingArguments(
            q=packer.pack_tensor("q", *batch, points, block.heads, block.head_dim),
            cells=packer.pack_tensor("cells", *batch, length, width),
            out=packer.pack_tensor("out", *batch, split_count * points, block.heads, block.head_dim),
            lse=packer.pack_tensor("lse", *batch, split_count * points, heads, 1),
            split_count=split_count,
            norm=packer.pack_norm(block.source_norm, width),
            projection=pack_projection(packer, block, tokens, is_key=True),
            value_layer=packer.pack_linear(block.value, block.key_width, width, tokens),
            softmax=packer.pack_softmax(heads, block.key_heads, head_dim, block.scale),
            queries=packer.allocate_panel(heads * head_dim, points),
            states=packer.allocate_panel(heads * (head_dim + STATE_STATS), points),
            source=packer.allocate_panel(width, BLOCK_N),
            keys=packer.allocate_panel(block.key_width, BLOCK_N),
            values=packer.allocate_panel(block.key_width, BLOCK_N),
            workspace=packer.allocate_workspace(tokens, BLOCK_N, width),
        )
        flops = 4 * tokens * (width * block.key_width + points * block.query_width)
        return Jobs(inducing_attention_kernel, arguments, batch.numel() * split_count, flops)

    tensors = {
        "q": q.expand(*cells.shape[:-2], *q.shape),
        "cells": cells,
        "out": out.flatten(-4, -3),
        "lse": lse.flatten(-3, -2)[..., None],
    }
    launch(plan_jobs, tensors, cells.ndim - 2, q.dtype)


class InducingAttentionKernel(CpuKernel):
    name = "summary"

    def check_support(self, context: Context, block: layers.Block, q: Tensor, cells: Tensor) -> FallbackReason | None:
        return check_block(context, block, q, cells)

    def launch(self, context: Context, block: layers.Block, q: Tensor, cells: Tensor) -> AttentionState:
        batch = cells.shape[:-2]
        partial_outputs = AttentionState.allocate(
            context.empty, (*batch, get_split_count(batch.numel(), cells.shape[-2]), *q.shape)
        )
        launch_inducing_attention(block, q, cells, partial_outputs.output, partial_outputs.lse)
        return partial_outputs

    def combine(self, result: AttentionState) -> AttentionState:
        """Combine the splits pairwise. Their count is a power of two."""
        while result.lse.shape[-3] > 1:
            halves = zip(result.output.chunk(2, -4), result.lse.chunk(2, -3), strict=True)
            result = combine_states(*(AttentionState(*half) for half in halves))
        return AttentionState(result.output.squeeze(-4), result.lse.squeeze(-3))
