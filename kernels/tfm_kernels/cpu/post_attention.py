"""The part of a block after attention: output projection, MLP, residuals and norms. One job owns a panel of tokens."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Linear, Mlp, Norms, Packer, TensorView, Workspace
from tfm_kernels.cpu.lanes import LANES, Panel, routine
from tfm_kernels.cpu.launch import CpuKernel, Jobs, get_layer_job_tokens, launch
from tfm_kernels.cpu.layers import apply_mlp, normalize
from tfm_kernels.cpu.linear import linear
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.kernel import Context, check_block


class PostAttention(NamedTuple):
    output: Linear
    attention_norms: Norms
    mlp: Mlp
    mlp_norms: Norms
    residual: Panel  # always fp32
    attention_output: Panel  # reused as scratch after the output projection
    branch: Panel


class PostAttentionArguments(NamedTuple):
    x: TensorView
    attention_output: TensorView
    out: TensorView
    token_count: int
    job_tokens: int
    post_attention: PostAttention
    workspace: Workspace


@routine
def _add_branch(norms: Norms, residual: Panel, branch: Panel, width: int, tokens: int) -> None:
    normalize(norms.on_branch, branch, width, tokens, branch)
    for channel in range(width):
        for token in range(0, tokens, LANES):
            residual[channel, token] += branch[channel, token]
    normalize(norms.after, residual, width, tokens, residual)


@routine
def apply_post_attention(post_attention: PostAttention, tokens: int, workspace: Workspace) -> None:
    """Update `post_attention.residual` in place to the block's output."""
    residual, branch, width = post_attention.residual, post_attention.branch, post_attention.output.outputs
    linear(post_attention.output, post_attention.attention_output, tokens, branch, workspace)
    _add_branch(post_attention.attention_norms, residual, branch, width, tokens)
    if post_attention.mlp.up.outputs:
        normed = normalize(post_attention.mlp_norms.before, residual, width, tokens, post_attention.attention_output)
        apply_mlp(post_attention.mlp, normed, tokens, branch, workspace, outputs=width)
        _add_branch(post_attention.mlp_norms, residual, branch, width, tokens)


@routine
def post_attention_kernel(arguments: PostAttentionArguments, job: int) -> None:
    layer, workspace = arguments.post_attention, arguments.workspace
    start = job * arguments.job_tokens
    tokens = min(arguments.job_tokens, arguments.token_count - start)
    load_tokens(arguments.x, 0, start, tokens, layer.output.outputs, layer.residual, workspace)
    load_tokens(arguments.attention_output, 0, start, tokens, layer.output.inputs, layer.attention_output, workspace)
    apply_post_attention(layer, tokens, workspace)
    store_tokens(arguments.out, 0, start, tokens, layer.output.outputs, layer.residual, workspace)


def pack_post_attention(packer: Packer, block: layers.Block, tokens: int, job_tokens: int) -> PostAttention:
    width, max_width = block.width, max(block.width, block.query_width)
    return PostAttention(
        output=packer.pack_linear(block.output, width, block.query_width, tokens),
        attention_norms=packer.pack_norms(block.attention_norms, width),
        mlp=packer.pack_mlp(block.mlp, width, width, tokens),
        mlp_norms=packer.pack_norms(block.mlp_norms, width),
        residual=packer.allocate_panel(width, job_tokens),
        attention_output=packer.allocate_panel(max_width, job_tokens),
        branch=packer.allocate_panel(max_width, job_tokens),
    )


def launch_post_attention(
    block: layers.Block,
    x: Tensor,  # [..., tokens, width]
    attention_output: Tensor,  # [..., tokens, heads * head_dim]
    out: Tensor,  # like x
    dtype: torch.dtype,
) -> None:
    def plan_jobs(packer: Packer) -> Jobs:
        shape = packer.views["out"].shape[:3]
        tokens = shape.numel()
        job_tokens = get_layer_job_tokens(tokens, block.width)
        arguments = PostAttentionArguments(
            x=packer.pack_tensor("x", *shape, block.width),
            attention_output=packer.pack_tensor("attention_output", *shape, block.query_width),
            out=packer.pack_tensor("out", *shape, block.width),
            token_count=tokens,
            job_tokens=job_tokens,
            post_attention=pack_post_attention(packer, block, tokens, job_tokens),
            workspace=packer.allocate_workspace(tokens, job_tokens, max(block.width, block.query_width), block.mlp),
        )
        return Jobs(
            post_attention_kernel, arguments, math.ceil(tokens / job_tokens), tokens * block.post_attention_flops
        )

    launch(plan_jobs, {"x": x, "attention_output": attention_output, "out": out}, x.ndim - 2, dtype)


class PostAttentionKernel(CpuKernel):
    name = "finish"

    def check_support(self, context: Context, block: layers.Block, **tensors: Tensor) -> FallbackReason | None:
        return check_block(context, block, *tensors.values())

    def launch(self, context: Context, block: layers.Block, x: Tensor, attention_output: Tensor, out: Tensor) -> None:
        launch_post_attention(block, x, attention_output.flatten(-2), out, context.dtype)
