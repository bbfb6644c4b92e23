"""The backward pass of `post_attention.py`. A job recomputes a panel's activations, and then backpropagates."""

from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import Packer, TensorView
from tfm_kernels.cpu.elementary import gelu_tanh_with_slope, gelu_with_slope, sigmoid
from tfm_kernels.cpu.lanes import LANES, Panel, fma, maximum, routine, select_positive, splat
from tfm_kernels.cpu.launch import Jobs, launch
from tfm_kernels.cpu.layer_gradients import (
    GradientKernel,
    GradientPacker,
    Scratch,
    TrainedLinear,
    TrainedNorm,
    add_panels,
    backpropagate_linear,
    backpropagate_norm,
    load_gradients,
    start_job,
)
from tfm_kernels.cpu.layers import normalize
from tfm_kernels.cpu.linear import linear
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.gradients import PostAttentionGradients, get_post_attention_weights
from tfm_kernels.kernel import Context


class Branch(NamedTuple):
    """A branch's last layer and its residual connection."""

    last: TrainedLinear
    on_branch: TrainedNorm
    after: TrainedNorm
    inputs: Panel  # of `last`, and then their gradients
    outputs: Panel  # of `last`
    summed: Panel  # the input of `after`


class TrainedPostAttention(NamedTuple):
    attention: Branch
    mlp: Branch
    before: TrainedNorm
    up: TrainedLinear
    gate: TrainedLinear
    relu: bool
    gelu_tanh: bool
    residual: Panel
    normed: Panel
    up_slopes: Panel  # of the hidden activations with respect to the outputs of `up`
    gate_slopes: Panel
    grad: Panel
    branch_grad: Panel


class Arguments(NamedTuple):
    x: TensorView
    attention_output: TensorView
    out_grad: TensorView
    x_grad: TensorView
    attention_grad: TensorView
    token_count: int
    post_attention: TrainedPostAttention
    scratch: Scratch


@routine
def _sum_branch(branch: Branch, residual: Panel, tokens: int, scratch: Scratch) -> None:
    width = branch.last.layer.outputs
    linear(branch.last.layer, branch.inputs, tokens, branch.outputs, scratch.workspace)
    outputs = normalize(branch.on_branch.layer, branch.outputs, width, tokens, branch.summed)
    add_panels(residual, outputs, width, tokens, branch.summed)


@routine
def _backpropagate_branch(branch: Branch, grad: Panel, buffer: Panel, tokens: int, sums: int, scratch: Scratch) -> None:
    """Turn `grad` into the residual's gradient, and write that of the last layer's inputs to `branch.inputs`."""
    width = branch.last.layer.outputs
    backpropagate_norm(branch.after, branch.summed, grad, width, tokens, grad, sums, scratch)
    outputs_grad = backpropagate_norm(branch.on_branch, branch.outputs, grad, width, tokens, buffer, sums, scratch)
    backpropagate_linear(branch.last, branch.inputs, outputs_grad, tokens, branch.inputs, False, sums, scratch)


@routine
def _activate_with_slopes(layer: TrainedPostAttention, tokens: int) -> None:
    """Write the hidden activations, and replace the outputs of `up` and `gate` with their slopes."""
    hidden, up, gate = layer.mlp.inputs, layer.up_slopes, layer.gate_slopes
    is_gated, relu, is_tanh = layer.gate.layer.outputs > 0, layer.relu, layer.gelu_tanh
    for channel in range(layer.up.layer.outputs):
        for token in range(0, tokens, LANES):
            x = up[channel, token]
            if is_gated:
                logit = gate[channel, token]
                probability = sigmoid(logit)
                slope = logit * probability
                value, gate[channel, token] = x * slope, x * fma(slope, 1.0 - probability, probability)
            elif relu:
                value, slope = maximum(0.0, x), select_positive(x, splat(1.0), splat(0.0))
            elif is_tanh:
                value, slope = gelu_tanh_with_slope(x)
            else:
                value, slope = gelu_with_slope(x)
            hidden[channel, token], up[channel, token] = value, slope


@routine
def _backpropagate_hidden(
    layer: TrainedPostAttention, is_gate: bool, normed: Panel, tokens: int, sums: int, scratch: Scratch
) -> None:
    trained, slopes = (layer.gate, layer.gate_slopes) if is_gate else (layer.up, layer.up_slopes)
    hidden_grad = layer.mlp.inputs
    for channel in range(trained.layer.outputs):
        for token in range(0, tokens, LANES):
            slopes[channel, token] = slopes[channel, token] * hidden_grad[channel, token]
    backpropagate_linear(trained, normed, slopes, tokens, layer.branch_grad, is_gate, sums, scratch)


@routine
def _backpropagate_mlp(layer: TrainedPostAttention, tokens: int, sums: int, scratch: Scratch) -> None:
    """Turn `layer.grad` from the gradient of the block's output into that of the attention half's."""
    mlp, attention, grad = layer.mlp, layer.attention, layer.grad
    width, is_gated = mlp.last.layer.outputs, layer.gate.layer.outputs > 0
    residual = normalize(attention.after.layer, attention.summed, width, tokens, layer.residual)
    normed = normalize(layer.before.layer, residual, width, tokens, layer.normed)
    linear(layer.up.layer, normed, tokens, layer.up_slopes, scratch.workspace)
    if is_gated:
        linear(layer.gate.layer, normed, tokens, layer.gate_slopes, scratch.workspace)
    _activate_with_slopes(layer, tokens)
    if mlp.on_branch.layer.present or mlp.after.layer.present:
        _sum_branch(mlp, residual, tokens, scratch)

    _backpropagate_branch(mlp, grad, layer.branch_grad, tokens, sums, scratch)
    _backpropagate_hidden(layer, False, normed, tokens, sums, scratch)
    if is_gated:
        _backpropagate_hidden(layer, True, normed, tokens, sums, scratch)
    branch_grad = layer.branch_grad
    backpropagate_norm(layer.before, residual, branch_grad, width, tokens, branch_grad, sums, scratch)
    add_panels(grad, branch_grad, width, tokens, grad)


@routine
def backpropagate_post_attention(
    layer: TrainedPostAttention, x: Panel, tokens: int, sums: int, scratch: Scratch
) -> None:
    """Turn `layer.grad` from the output's gradient into the residual's, and the attention output into its gradient.

    The attention output is in `layer.attention.inputs`. `x` may be `layer.branch_grad`.
    """
    attention, has_mlp = layer.attention, layer.up.layer.outputs > 0
    if has_mlp or attention.on_branch.layer.present or attention.after.layer.present:
        _sum_branch(attention, x, tokens, scratch)
    if has_mlp:
        _backpropagate_mlp(layer, tokens, sums, scratch)
    _backpropagate_branch(attention, layer.grad, layer.branch_grad, tokens, sums, scratch)


@routine
def post_attention_backward_kernel(arguments: Arguments, job: int) -> None:
    scratch, layer, workspace = arguments.scratch, arguments.post_attention, arguments.scratch.workspace
    attention, sums = layer.attention, start_job(scratch, job)
    width, query_width = attention.last.layer.outputs, attention.last.layer.inputs
    end = min((job + 1) * scratch.job_tokens, arguments.token_count)
    for start in range(job * scratch.job_tokens, end, scratch.panel_tokens):
        tokens = min(scratch.panel_tokens, end - start)
        load_tokens(arguments.attention_output, 0, start, tokens, query_width, attention.inputs, workspace)
        load_tokens(arguments.x, 0, start, tokens, width, layer.branch_grad, workspace)
        load_gradients(arguments.out_grad, start, tokens, width, layer.grad, workspace)
        backpropagate_post_attention(layer, layer.branch_grad, tokens, sums, scratch)
        store_tokens(arguments.x_grad, 0, start, tokens, width, layer.grad, workspace)
        store_tokens(arguments.attention_grad, 0, start, tokens, query_width, attention.inputs, workspace)


def _pack_branch(packer: GradientPacker, last: layers.Linear | None, inputs: int, norms: layers.Norms) -> Branch:
    width = packer.block.width
    return Branch(
        last=packer.pack_linear(last, width, inputs),
        on_branch=packer.pack_norm(norms.on_branch, width),
        after=packer.pack_norm(norms.after, width),
        inputs=packer.allocate_panel(inputs),
        outputs=packer.allocate_panel(width),
        summed=packer.allocate_panel(width),
    )


def pack_trained_post_attention(packer: GradientPacker) -> TrainedPostAttention:
    block = packer.block
    width, hidden = block.width, block.mlp.hidden if block.mlp else 0
    up, down, gate, activation = block.mlp or (None,) * 4
    return TrainedPostAttention(
        attention=_pack_branch(packer, block.output, block.query_width, block.attention_norms),
        mlp=_pack_branch(packer, down, hidden, block.mlp_norms),
        before=packer.pack_norm(block.mlp_norms.before, width),
        up=packer.pack_linear(up, hidden, width),
        gate=packer.pack_linear(gate, hidden, width),
        relu=activation == "relu",
        gelu_tanh=activation == "gelu_tanh",
        residual=packer.allocate_panel(width),
        normed=packer.allocate_panel(width),
        up_slopes=packer.allocate_panel(hidden),
        gate_slopes=packer.allocate_panel(hidden if gate else 0),
        grad=packer.allocate_panel(width),
        branch_grad=packer.allocate_panel(width),
    )


class PostAttentionBackwardKernel(GradientKernel):
    name = "finish_backward"

    def launch(
        self,
        context: Context,
        block: layers.Block,
        x: Tensor,
        attention_output: Tensor,
        out_grad: Tensor,
        with_weights: bool,
    ) -> PostAttentionGradients:
        x_grad, attention_grad = context.empty(*x.shape, dtype=x.dtype), context.empty(*attention_output.shape)
        weights = get_post_attention_weights(block)
        sums, width = self.allocate_sums(context, block, x, weights * with_weights), block.width

        def plan_jobs(base: Packer) -> Jobs:
            packer, shape = GradientPacker(base, block, weights, sums), base.views["x"].shape[:3]
            arguments = Arguments(
                x=base.pack_tensor("x", *shape, width),
                attention_output=base.pack_tensor("attention_output", *shape, block.query_width),
                out_grad=base.pack_tensor("out_grad", *shape, width),
                x_grad=base.pack_tensor("x_grad", *shape, width),
                attention_grad=base.pack_tensor("attention_grad", *shape, block.query_width),
                token_count=shape.numel(),
                post_attention=pack_trained_post_attention(packer),
                scratch=packer.pack_scratch(),
            )
            flops = 3 * shape.numel() * block.post_attention_flops
            return Jobs(post_attention_backward_kernel, arguments, len(sums), flops)

        tensors = {"x": x, "attention_output": attention_output.flatten(-2), "out_grad": out_grad}
        tensors |= {"x_grad": x_grad, "attention_grad": attention_grad.flatten(-2)}
        launch(plan_jobs, tensors, x.ndim - 2, torch.float32)
        return PostAttentionGradients(x_grad, attention_grad, sums)
