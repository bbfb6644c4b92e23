"""The part of a block before attention: norm, projection, RoPE and QK-norm. One job owns a panel of tokens."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Linear, Norm, Packer, Rope, TensorView, Workspace
from tfm_kernels.cpu.lanes import Panel, routine, slice_panel
from tfm_kernels.cpu.launch import CpuKernel, Jobs, get_layer_job_tokens, launch
from tfm_kernels.cpu.layers import apply_rope, normalize
from tfm_kernels.cpu.linear import linear
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import Context, check_block


class Projection(NamedTuple):
    """The query or key projection."""

    layer: Linear
    head_dim: int
    rope: Rope
    head_norm: Norm


class ProjectionArguments(NamedTuple):
    x: TensorView
    heads_out: TensorView  # queries or keys
    values_out: TensorView
    token_count: int
    job_tokens: int
    norm: Norm
    projection: Projection
    value: Linear
    source: Panel
    projected: Panel
    workspace: Workspace


@routine
def project_heads(
    projection: Projection, x: Panel, first_token: int, tokens: int, length: int, out: Panel, workspace: Workspace
) -> None:
    """`first_token` and `length` give the positions, as in `apply_rope`."""
    head_dim = projection.head_dim
    heads = projection.layer.outputs // head_dim
    linear(projection.layer, x, tokens, out, workspace)
    apply_rope(projection.rope, out, head_dim, first_token, tokens, length, workspace, heads=heads)
    for head in range(heads):
        head_panel = slice_panel(out, head * head_dim, 0)
        normalize(projection.head_norm, head_panel, head_dim, tokens, head_panel)


@routine
def projection_kernel(arguments: ProjectionArguments, job: int) -> None:
    workspace, layer = arguments.workspace, arguments.projection.layer
    start = job * arguments.job_tokens
    tokens = min(arguments.job_tokens, arguments.token_count - start)
    load_tokens(arguments.x, 0, start, tokens, layer.inputs, arguments.source, workspace)
    normalize(arguments.norm, arguments.source, layer.inputs, tokens, arguments.source)
    project_heads(
        arguments.projection, arguments.source, start, tokens, arguments.x.length, arguments.projected, workspace
    )
    store_tokens(arguments.heads_out, 0, start, tokens, layer.outputs, arguments.projected, workspace)
    if arguments.value.outputs:
        linear(arguments.value, arguments.source, tokens, arguments.projected, workspace)
        store_tokens(arguments.values_out, 0, start, tokens, layer.outputs, arguments.projected, workspace)


def pack_projection(packer: Packer, block: layers.Block, tokens: int, is_key: bool) -> Projection:
    layer, norm = (block.key, block.key_norm) if is_key else (block.query, block.query_norm)
    head_dim = block.head_dim
    return Projection(
        layer=packer.pack_linear(layer, (block.key_heads if is_key else block.heads) * head_dim, block.width, tokens),
        head_dim=head_dim,
        rope=packer.pack_rope(block.rope, head_dim),
        head_norm=packer.pack_norm(norm, head_dim),
    )


def launch_projection(
    block: layers.Block,
    x: Tensor,  # [..., tokens, width]
    heads_out: Tensor,  # [..., tokens, heads * head_dim]: the queries, or with `values_out` the keys
    values_out: Tensor | None,
    dtype: torch.dtype,
) -> None:
    def plan_jobs(packer: Packer) -> Jobs:
        is_key = values_out is not None
        channels = block.key_width if is_key else block.query_width
        shape = packer.views["x"].shape[:3]
        tokens = shape.numel()
        job_tokens = get_layer_job_tokens(tokens, block.width)
        arguments = ProjectionArguments(
            x=packer.pack_tensor("x", *shape, block.width),
            heads_out=packer.pack_tensor("heads", *shape, channels),
            values_out=packer.pack_tensor("values", *shape, channels),
            token_count=tokens,
            job_tokens=job_tokens,
            norm=packer.pack_norm(block.source_norm if is_key else block.attention_norms.before, block.width),
            projection=pack_projection(packer, block, tokens, is_key),
            value=packer.pack_linear(block.value if is_key else None, channels, block.width, tokens),
            source=packer.allocate_panel(block.width, job_tokens),
            projected=packer.allocate_panel(channels, job_tokens),
            workspace=packer.allocate_workspace(tokens, job_tokens, block.width),
        )
        flops = (4 if is_key else 2) * tokens * channels * block.width
        return Jobs(projection_kernel, arguments, math.ceil(tokens / job_tokens), flops)

    tensors = {"x": x, "heads": heads_out, "values": values_out}
    launch(plan_jobs, tensors, x.ndim - 2, dtype)


class QueriesKernel(CpuKernel):
    name = "queries"

    def check_support(self, context: Context, block: layers.Block, x: Tensor) -> FallbackReason | None:
        return check_block(context, block, x)

    def launch(self, context: Context, block: layers.Block, x: Tensor) -> Tensor:
        q = context.empty(*x.shape[:-1], block.heads, block.head_dim)
        launch_projection(block, x, q.flatten(-2), None, context.dtype)
        return q


class KeysKernel(CpuKernel):
    name = "keys"

    def check_support(self, context: Context, block: layers.Block, source: Tensor) -> FallbackReason | None:
        return check_block(context, block, source)

    def launch(self, context: Context, block: layers.Block, source: Tensor) -> layers.DenseKV:
        kv = context.allocate_kv(block, *source.shape[:-1])
        launch_projection(block, source, kv.key.flatten(-2), kv.value.flatten(-2), context.dtype)
        return kv


class LinearKernel(CpuKernel):
    name = "linear"
    is_fused = False

    def check_support(self, context: Context, x: Tensor, layer: layers.Linear) -> FallbackReason | None:
        return check_condition(x.numel(), Cause.UNSUPPORTED_SHAPE, "at least one token")

    def launch(self, context: Context, x: Tensor, layer: layers.Linear) -> Tensor:
        out = context.empty(*x.shape[:-1], len(layer.weight))
        launch_projection(
            layers.Block(1, layer, layer, layer, layer), x, out, None, context.dtype
        )  # as a one-head query projection
        return out
