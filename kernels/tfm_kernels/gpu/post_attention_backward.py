"""The backward pass of `post_attention.py`, in 16 bits.

One program owns a tile of whole tokens. It recomputes their activations, and backpropagates through the MLP `BLOCK_N`
hidden channels at a time. It stores each linear layer's inputs and output gradients for `weight_gradients.py`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.gpu import limits
from tfm_kernels.gpu.backward_launch import BackwardKernel, BackwardLauncher
from tfm_kernels.gpu.device.elementary import activate, compute_slope
from tfm_kernels.gpu.device.gemm import compute_outputs, finalize_chunks, to_operand
from tfm_kernels.gpu.device.gradients import (
    add_chunks,
    add_output_grads,
    backpropagate_norm,
    compute_input_grads,
    create_zeros,
    locate_tile,
    store_chunks,
    store_column_sums,
)
from tfm_kernels.gpu.device.layers import normalize_chunks
from tfm_kernels.gpu.device.memory import ABSENT, load_chunks, store_chunk
from tfm_kernels.gpu.post_attention import accumulate_mlp, accumulate_output
from tfm_kernels.gpu.weights import convert_weights
from tfm_kernels.gradients import PostAttentionGradients, get_post_attention_weights
from tfm_kernels.kernel import Context


class Branch(NamedTuple):
    """A branch's last linear layer, and the norms after it."""

    last: Any
    on_branch: Any
    after: Any
    last_grad: Any  # written: the gradients of the outputs of `last`
    width: tl.constexpr


class Hidden(NamedTuple):
    """An MLP up to its hidden activations. The kernel writes the four tensors."""

    before: Any
    up: Any
    gate: Any
    normed: Any
    activations: Any
    up_grad: Any
    gate_grad: Any
    activation: tl.constexpr


@triton.jit
def _sum_branch(residual, accumulators, branch):
    """Return the inputs of the branch's norms, `on_branch` and `after`."""
    outputs = finalize_chunks(accumulators, branch.last.layer)
    return outputs, add_chunks(residual, normalize_chunks(outputs, branch.on_branch.layer, branch.width))


@triton.jit
def _backpropagate_branch(
    grads, outputs, summed, branch, partials, tokens, inner_batches, length, row_mask, DTYPE: tl.constexpr
):
    """Return the residual's gradients, and those of the last layer's outputs as a GEMM operand."""
    grads = backpropagate_norm(summed, grads, branch.after, partials, branch.width)
    last_grads = backpropagate_norm(outputs, grads, branch.on_branch, partials, branch.width)
    store_chunks(branch.last_grad, last_grads, tokens, inner_batches, length, row_mask, branch.width)
    for index in tl.static_range(len(grads)):
        offset = index * grads[0].shape[1]
        store_column_sums(partials, branch.last.bias_offset, last_grads[index], offset, branch.width)
    return grads, to_operand(last_grads, DTYPE)


@triton.jit
def _backpropagate_mlp(
    grads, residual, mlp, hidden, partials, tokens, inner_batches, length, row_mask,
    DTYPE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Turn the gradients of the block's output into those of `residual`, the attention half's output."""
    SIZE: tl.constexpr = hidden.up.layer.outputs
    normed = normalize_chunks(residual, hidden.before.layer, mlp.width)
    store_chunks(hidden.normed, normed, tokens, inner_batches, length, row_mask, mlp.width)
    operand, accumulators = to_operand(normed, DTYPE), create_zeros(residual)
    if mlp.on_branch.layer is not ABSENT or mlp.after.layer is not ABSENT:
        accumulators = accumulate_mlp(
            accumulators, operand, hidden.up.layer, hidden.gate.layer, mlp.last.layer, hidden.activation, DTYPE, BLOCK_N
        )
    outputs, summed = _sum_branch(residual, accumulators, mlp)
    grads, last_grads = _backpropagate_branch(
        grads, outputs, summed, mlp, partials, tokens, inner_batches, length, row_mask, DTYPE
    )
    normed_grads = create_zeros(residual)
    for offset in range(0, SIZE, BLOCK_N):
        up = compute_outputs(operand, hidden.up.layer, offset, BLOCK_N)
        grad = compute_input_grads(last_grads, mlp.last.layer, offset, BLOCK_N)
        if hidden.gate.layer is ABSENT:
            activations, up_grad = activate(up, hidden.activation, DTYPE), grad * compute_slope(up, hidden.activation)
        else:
            logits = compute_outputs(operand, hidden.gate.layer, offset, BLOCK_N)
            gate, gate_grad = activate(logits, "silu", DTYPE), grad * up * compute_slope(logits, "silu")
            activations, up_grad = up * gate, grad * gate
            normed_grads = add_output_grads(normed_grads, gate_grad, hidden.gate, offset, partials, DTYPE)
            store_chunk(hidden.gate_grad, gate_grad, tokens, inner_batches, length, row_mask, offset, SIZE)
        normed_grads = add_output_grads(normed_grads, up_grad, hidden.up, offset, partials, DTYPE)
        store_chunk(hidden.activations, activations, tokens, inner_batches, length, row_mask, offset, SIZE)
        store_chunk(hidden.up_grad, up_grad, tokens, inner_batches, length, row_mask, offset, SIZE)
    return add_chunks(grads, backpropagate_norm(residual, normed_grads, hidden.before, partials, mlp.width))


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count"])
def post_attention_backward_kernel(
    x, attention_output, out_grad, x_grad, attention_grad, attention, mlp, hidden, partials,
    inner_batches, length, token_count,
    PARTIAL_COUNT: tl.constexpr, DTYPE: tl.constexpr, CHUNK: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = attention.width
    tokens, row_mask = locate_tile(token_count, BLOCK_M)
    if partials is not ABSENT:
        partials += tl.program_id(0).to(tl.int64) * PARTIAL_COUNT
    accumulators = accumulate_output(
        attention_output, attention.last.layer, tokens, inner_batches, length, None, DTYPE, CHUNK, BLOCK_N
    )
    outputs, summed = _sum_branch(
        load_chunks(x, tokens, inner_batches, length, None, WIDTH, CHUNK), accumulators, attention
    )
    grads = load_chunks(out_grad, tokens, inner_batches, length, row_mask, WIDTH, CHUNK)
    if mlp is not ABSENT:
        residual = normalize_chunks(summed, attention.after.layer, WIDTH)
        grads = _backpropagate_mlp(
            grads, residual, mlp, hidden, partials, tokens, inner_batches, length, row_mask, DTYPE, BLOCK_N
        )
    grads, last_grads = _backpropagate_branch(
        grads, outputs, summed, attention, partials, tokens, inner_batches, length, row_mask, DTYPE
    )
    store_chunks(x_grad, grads, tokens, inner_batches, length, row_mask, WIDTH)
    for offset in range(0, attention.last.layer.inputs, BLOCK_N):
        grad = compute_input_grads(last_grads, attention.last.layer, offset, BLOCK_N)
        store_chunk(attention_grad, grad, tokens, inner_batches, length, row_mask, offset, attention.last.layer.inputs)


def _pack_branch(launcher: BackwardLauncher, last: layers.Linear, argument: Any, norms: layers.Norms) -> Branch:
    on_branch, after = launcher.pack_layer(norms.on_branch), launcher.pack_layer(norms.after)
    last_grad = launcher.allocate_operand(len(last.weight))
    return Branch(launcher.pack_layer(last, argument), on_branch, after, last_grad, argument.outputs)


class PostAttentionBackwardKernel(BackwardKernel):
    name = "finish_backward"

    def check_support(self, context: Context, block: layers.Block, x: Tensor, **_: Any) -> FallbackReason | None:
        reason = limits.check_split_block(block, context.dtype, x)
        return reason or self.check_inputs(context, x, get_post_attention_weights(block))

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
        launcher, mlp = BackwardLauncher(context, x, get_post_attention_weights(block) * with_weights), block.mlp
        output, up, down, gate = convert_weights([block.output, *(mlp or (None,) * 3)[:3]], context.dtype)
        attention = _pack_branch(launcher, block.output, output, block.attention_norms)
        heads = launcher.pack_tokens(attention_output.flatten(-2))
        products, mlp_arguments = [(block.output, attention.last_grad, heads)], {"mlp": ABSENT, "hidden": ABSENT}
        if mlp is not None:
            branch = _pack_branch(launcher, mlp.down, down, block.mlp_norms)
            hidden = Hidden(
                before=launcher.pack_layer(block.mlp_norms.before),
                up=launcher.pack_layer(mlp.up, up),
                gate=launcher.pack_layer(mlp.gate, gate),
                normed=launcher.allocate_operand(block.width),
                activations=launcher.allocate_operand(mlp.hidden),
                up_grad=launcher.allocate_operand(mlp.hidden),
                gate_grad=ABSENT if mlp.gate is None else launcher.allocate_operand(mlp.hidden),
                activation=tl.constexpr(mlp.activation),
            )
            products += [(mlp.up, hidden.up_grad, hidden.normed), (mlp.down, branch.last_grad, hidden.activations)]
            products += [] if mlp.gate is None else [(mlp.gate, hidden.gate_grad, hidden.normed)]
            mlp_arguments = {"mlp": branch, "hidden": hidden}
        launcher.launch(
            post_attention_backward_kernel,
            products,
            x=launcher.pack_tokens(x),
            attention_output=heads,
            out_grad=launcher.pack_tokens(out_grad),
            x_grad=launcher.pack_tokens(x_grad),
            attention_grad=launcher.pack_tokens(attention_grad.flatten(-2)),
            attention=attention,
            **mlp_arguments,
        )
        return PostAttentionGradients(x_grad, attention_grad, launcher.sums)
