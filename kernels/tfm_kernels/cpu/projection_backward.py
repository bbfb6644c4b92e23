"""The backward pass of `projection.py`. A job recomputes a panel's activations, and then backpropagates."""

from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Packer, Rope, TensorView, Workspace
from tfm_kernels.cpu.lanes import Panel, routine, slice_panel
from tfm_kernels.cpu.launch import Jobs, launch
from tfm_kernels.cpu.layer_gradients import (
    GradientKernel,
    GradientPacker,
    Scratch,
    TrainedLinear,
    TrainedNorm,
    backpropagate_linear,
    backpropagate_norm,
    backpropagate_rope,
    load_gradients,
    start_job,
)
from tfm_kernels.cpu.layers import apply_rope, normalize
from tfm_kernels.cpu.linear import linear
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.gradients import ProjectionGradients, get_projection_weights
from tfm_kernels.kernel import Context


class TrainedProjection(NamedTuple):
    linear: TrainedLinear
    head_dim: int
    rope: Rope
    rope_offset: int
    head_norm: TrainedNorm
    rotated: Panel  # the input of `head_norm`


class Arguments(NamedTuple):
    x: TensorView
    heads_grad: TensorView  # of the queries or the keys
    value_grad: TensorView
    x_grad: TensorView
    token_count: int
    norm: TrainedNorm
    projection: TrainedProjection
    value: TrainedLinear
    source: Panel
    normed: Panel
    grad: Panel
    source_grad: Panel
    scratch: Scratch


@routine
def recompute_rotated(
    projection: TrainedProjection, normed: Panel, start: int, tokens: int, length: int, workspace: Workspace
) -> None:
    """`start` and `length` give the positions, as in `apply_rope`."""
    layer, head_dim, rotated = projection.linear.layer, projection.head_dim, projection.rotated
    linear(layer, normed, tokens, rotated, workspace)
    apply_rope(projection.rope, rotated, head_dim, start, tokens, length, workspace, heads=layer.outputs // head_dim)


@routine
def backpropagate_heads(
    projection: TrainedProjection, grad: Panel, start: int, tokens: int, length: int, sums: int, scratch: Scratch
) -> None:
    """Take `grad` back through QK-norm and RoPE, in place."""
    rotated, head_dim, workspace = projection.rotated, projection.head_dim, scratch.workspace
    heads = projection.linear.layer.outputs // head_dim
    for channel in range(0, heads * head_dim, head_dim):
        head, head_grad = slice_panel(rotated, channel, 0), slice_panel(grad, channel, 0)
        backpropagate_norm(projection.head_norm, head, head_grad, head_dim, tokens, head_grad, sums, scratch)
    frequency_sums = sums + projection.rope_offset if sums else 0
    backpropagate_rope(
        projection.rope, rotated, grad, heads, head_dim, start, tokens, length, frequency_sums, workspace
    )


@routine
def projection_backward_kernel(arguments: Arguments, job: int) -> None:
    scratch, workspace, grad = arguments.scratch, arguments.scratch.workspace, arguments.grad
    source, source_grad, projection = arguments.source, arguments.source_grad, arguments.projection
    width, channels, length = projection.linear.layer.inputs, projection.linear.layer.outputs, arguments.x.length
    sums, end = start_job(scratch, job), min((job + 1) * scratch.job_tokens, arguments.token_count)
    for start in range(job * scratch.job_tokens, end, scratch.panel_tokens):
        tokens = min(scratch.panel_tokens, end - start)
        load_tokens(arguments.x, 0, start, tokens, width, source, workspace)
        normed = normalize(arguments.norm.layer, source, width, tokens, arguments.normed)
        load_gradients(arguments.heads_grad, start, tokens, channels, grad, workspace)
        if projection.rope.inv_freq or projection.head_norm.layer.present:
            recompute_rotated(projection, normed, start, tokens, length, workspace)
            backpropagate_heads(projection, grad, start, tokens, length, sums, scratch)
        backpropagate_linear(projection.linear, normed, grad, tokens, source_grad, False, sums, scratch)
        if arguments.value.layer.outputs:
            load_gradients(arguments.value_grad, start, tokens, channels, grad, workspace)
            backpropagate_linear(arguments.value, normed, grad, tokens, source_grad, True, sums, scratch)
        backpropagate_norm(arguments.norm, source, source_grad, width, tokens, source_grad, sums, scratch)
        store_tokens(arguments.x_grad, 0, start, tokens, width, source_grad, workspace)


def pack_trained_projection(packer: GradientPacker, is_key: bool) -> TrainedProjection:
    block = packer.block
    layer, norm = (block.key, block.key_norm) if is_key else (block.query, block.query_norm)
    channels = block.key_width if is_key else block.query_width
    return TrainedProjection(
        linear=packer.pack_linear(layer, channels, block.width),
        head_dim=block.head_dim,
        rope=packer.packer.pack_rope(block.rope, block.head_dim),
        rope_offset=packer.get_offset(block.rope and block.rope.inv_freq),
        head_norm=packer.pack_norm(norm, block.head_dim),
        rotated=packer.allocate_panel(channels),
    )


class ProjectionBackwardKernel(GradientKernel):
    name = "projection_backward"

    def launch(
        self,
        context: Context,
        block: layers.Block,
        x: Tensor,
        heads_grad: Tensor,
        value_grad: Tensor | None,
        with_weights: bool,
    ) -> ProjectionGradients:
        is_key, width = value_grad is not None, block.width
        weights, x_grad = get_projection_weights(block, is_key), context.empty(*x.shape, dtype=x.dtype)
        sums = self.allocate_sums(context, block, x, weights * with_weights)
        channels = block.key_width if is_key else block.query_width

        def plan_jobs(base: Packer) -> Jobs:
            packer, shape = GradientPacker(base, block, weights, sums), base.views["x"].shape[:3]
            arguments = Arguments(
                x=base.pack_tensor("x", *shape, width),
                heads_grad=base.pack_tensor("heads_grad", *shape, channels),
                value_grad=base.pack_tensor("value_grad", *shape, channels),
                x_grad=base.pack_tensor("x_grad", *shape, width),
                token_count=shape.numel(),
                norm=packer.pack_norm(block.source_norm if is_key else block.attention_norms.before, width),
                projection=pack_trained_projection(packer, is_key),
                value=packer.pack_linear(block.value if is_key else None, channels, width),
                source=packer.allocate_panel(width),
                normed=packer.allocate_panel(width),
                grad=packer.allocate_panel(channels),
                source_grad=packer.allocate_panel(width),
                scratch=packer.pack_scratch(),
            )
            flops = (8 if is_key else 4) * shape.numel() * channels * width
            return Jobs(projection_backward_kernel, arguments, len(sums), flops)

        tensors = {"x": x, "heads_grad": heads_grad.flatten(-2), "x_grad": x_grad}
        launch(
            plan_jobs,
            tensors | {"value_grad": value_grad.flatten(-2) if value_grad is not None else None},
            x.ndim - 2,
            torch.float32,
        )
        return ProjectionGradients(x_grad, sums)
