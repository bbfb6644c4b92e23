"""The backward passes of `layers.py`, on panels and in fp32.

A job owns a range of tokens, and sums their weight gradients into its own vector, `sums`. So the result depends on the
thread count, but not on timing. Gradients are zero in the lanes beyond the last token.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import ABSENT, Linear, Norm, Packer, Rope, TensorView, Workspace, pad_to_lanes
from tfm_kernels.cpu.elementary import cos_sin
from tfm_kernels.cpu.gemm import gemm, get_stride, transpose
from tfm_kernels.cpu.lanes import (
    GEMM_TOKENS,
    LANES,
    Lanes,
    Panel,
    allocate_stack,
    fma,
    get_address,
    inline,
    make_panel,
    mask_tail,
    read_float,
    routine,
    slice_panel,
    splat,
    write_float,
)
from tfm_kernels.cpu.launch import CpuKernel
from tfm_kernels.cpu.layers import compute_norm_stats, compute_positions
from tfm_kernels.cpu.sizes import MAX_NARROW_WIDTH, check_gradient_support
from tfm_kernels.cpu.tokens import load_tokens
from tfm_kernels.fallback import FallbackReason
from tfm_kernels.gradients import locate_weights
from tfm_kernels.kernel import KERNEL, PYTORCH, Config, Context, check_block

OUTPUT_BLOCK = 96  # weight rows per GEMM; their tile of the other operand stays in L1
MANY_TOKENS = 2**20  # makes `pack_linear` choose the plain GEMM
NO_OFFSET = -1


class Offsets(NamedTuple):
    """Of a layer's gradients in `sums`, in bytes."""

    weight: int
    bias: int


class TrainedLinear(NamedTuple):
    layer: Linear
    offsets: Offsets


class TrainedNorm(NamedTuple):
    layer: Norm
    offsets: Offsets


class Scratch(NamedTuple):
    sums: int  # [jobs, sum_count], or 0 if the weights' gradients are not needed
    sum_count: int
    job_tokens: int
    panel_tokens: int
    transposed: Panel  # [tokens, inputs]
    ones: Panel
    lane_sums: Panel  # [2 * channels, LANES]
    workspace: Workspace


@routine
def start_job(scratch: Scratch, job: int) -> int:
    """Return the address of the job's zeroed `sums`, or 0 if they are not needed."""
    for lane in range(0, get_stride(scratch.ones) // 4, LANES):
        scratch.ones[0, lane] = splat(1.0)
    if not scratch.sums:
        return 0
    sums = scratch.sums + 4 * job * scratch.sum_count
    for index in range(scratch.sum_count):
        write_float(sums, index, 0.0)
    return sums


@routine
def clear_tail(x: Panel, channels: int, tokens: int) -> None:
    """Zero the lanes beyond the last token."""
    last = (tokens - 1) // LANES * LANES
    for channel in range(channels):
        x[channel, last] = mask_tail(x[channel, last], tokens - last)


@routine
def load_gradients(
    tensor: TensorView, start: int, tokens: int, channels: int, out: Panel, workspace: Workspace
) -> None:
    load_tokens(tensor, 0, start, tokens, channels, out, workspace)
    clear_tail(out, channels, tokens)


@routine
def add_panels(first: Panel, second: Panel, channels: int, tokens: int, out: Panel) -> None:
    for channel in range(channels):
        for token in range(0, tokens, LANES):
            out[channel, token] = first[channel, token] + second[channel, token]


@inline
def _add_lanes(address: int, index: int, x: Lanes, buffer: Panel) -> None:
    buffer[0, 0] = x
    total = read_float(get_address(buffer, 0, 0), 0)
    for lane in range(1, LANES):
        total += read_float(get_address(buffer, 0, 0), lane)
    write_float(address, index, read_float(address, index) + total)


@routine
def _add_weight_gradients(
    trained: TrainedLinear, x: Panel, grad: Panel, tokens: int, sums: int, scratch: Scratch
) -> None:
    """Add `grad @ x.T` and the row sums of `grad` to the layer's gradients."""
    outputs, inputs = trained.layer.outputs, trained.layer.inputs
    transpose(x, inputs, tokens, scratch.transposed)
    weight_grad = make_panel(sums + trained.offsets.weight, 4 * inputs)
    for row in range(0, outputs, OUTPUT_BLOCK):
        gemm(
            matrix=get_address(grad, row, 0),
            x=scratch.transposed,
            out=slice_panel(weight_grad, row, 0),
            rows=min(OUTPUT_BLOCK, outputs - row),
            depth=tokens,
            tokens=inputs,
            row_stride=get_stride(grad),
            beta=get_address(scratch.ones, 0, 0),
        )
    buffer = make_panel(allocate_stack(4 * LANES), 0)
    for channel in range(outputs if trained.layer.bias else 0):
        total = splat(0.0)
        for token in range(0, tokens, LANES):
            total += grad[channel, token]
        _add_lanes(sums + trained.offsets.bias, channel, total, buffer)


@routine
def backpropagate_linear(
    trained: TrainedLinear,
    x: Panel,
    grad: Panel,
    tokens: int,
    out: Panel,
    accumulate: bool,
    sums: int,
    scratch: Scratch,
) -> None:
    """Add to the layer's gradients. Write `weight.T @ grad` to `out`, which may alias the input `x`, or add it."""
    if sums:
        _add_weight_gradients(trained, x, grad, tokens, sums, scratch)
    layer = trained.layer
    for row in range(0, layer.outputs, OUTPUT_BLOCK):
        weight = layer.weight + 4 * row * layer.inputs
        gemm(
            matrix=weight,
            x=slice_panel(grad, row, 0),
            out=out,
            rows=layer.inputs,
            depth=min(OUTPUT_BLOCK, layer.outputs - row),
            tokens=tokens,
            row_stride=4,
            depth_stride=4 * layer.inputs,
            beta=get_address(scratch.ones, 0, 0) if accumulate or row else 0,
        )


@routine
def backpropagate_norm(
    trained: TrainedNorm, x: Panel, grad: Panel, channels: int, tokens: int, out: Panel, sums: int, scratch: Scratch
) -> Panel:
    """Return the gradient of the norm's input `x`: `out`, which may alias `grad`, or `grad` if the norm is absent."""
    norm, lane_sums = trained.layer, scratch.lane_sums
    if not norm.present:
        return grad
    weight = norm.weight
    for channel in range(2 * channels):
        lane_sums[channel, 0] = splat(0.0)
    for token in range(0, tokens, LANES):
        mean, rstd = compute_norm_stats(norm, x, channels, token)
        grad_sum = product_sum = splat(0.0)
        for channel in range(channels):
            value = grad[channel, token]
            product = value * (x[channel, token] - mean) * rstd
            lane_sums[channel, 0] = lane_sums[channel, 0] + product
            lane_sums[channels + channel, 0] = lane_sums[channels + channel, 0] + value
            factor = splat(read_float(weight, channel)) if weight else splat(1.0)
            grad_sum, product_sum = fma(value, factor, grad_sum), fma(product, factor, product_sum)
        offset, slope = grad_sum / channels if norm.centered else splat(0.0), product_sum * rstd / channels
        for channel in range(channels):
            value = grad[channel, token] * read_float(weight, channel) if weight else grad[channel, token]
            out[channel, token] = (value - fma(x[channel, token] - mean, slope, offset)) * rstd
    buffer = make_panel(allocate_stack(4 * LANES), 0)
    for channel in range(channels if sums else 0):
        if weight:
            _add_lanes(sums + trained.offsets.weight, channel, lane_sums[channel, 0], buffer)
        if norm.bias:
            _add_lanes(sums + trained.offsets.bias, channel, lane_sums[channels + channel, 0], buffer)
    return out


@routine
def backpropagate_rope(
    rope: Rope,
    rotated: Panel,  # [heads * head_dim, tokens]
    grad: Panel,  # the same shape; rotated back in place
    heads: int,
    head_dim: int,
    start: int,  # with `length`, as in `apply_rope`
    tokens: int,
    length: int,
    frequency_sums: int,  # or 0
    workspace: Workspace,
) -> None:
    if not rope.inv_freq:
        return
    pair_stride, partner_offset = (2, 1) if rope.interleaved else (1, head_dim // 2)
    buffer = make_panel(allocate_stack(4 * LANES), 0)
    for token in range(0, tokens, LANES):
        positions = compute_positions(start + token, length, workspace)
        for pair in range(head_dim // 2):
            cos, sin = cos_sin(positions * read_float(rope.inv_freq, pair))
            angle_grad = splat(0.0)
            for head in range(heads):
                first = head * head_dim + pair * pair_stride
                second = first + partner_offset
                first_grad, second_grad = grad[first, token], grad[second, token]
                angle_grad += second_grad * rotated[first, token] - first_grad * rotated[second, token]
                grad[first, token] = fma(first_grad, cos, second_grad * sin)
                grad[second, token] = second_grad * cos - first_grad * sin
            if frequency_sums:
                _add_lanes(frequency_sums, pair, angle_grad * positions, buffer)


class GradientPacker:
    """Packs a block's layers with the offsets of their gradients."""

    def __init__(
        self, packer: Packer, block: layers.Block, weights: list[Tensor], sums: Tensor, panel_tokens: int = 0
    ) -> None:
        self.packer, self.block, self.sums = packer, block, sums
        self.offsets, _ = locate_weights(weights)
        self.token_count = packer.views["x"].shape[:3].numel()
        self.panel_tokens = pad_to_lanes(panel_tokens or min(get_panel_tokens(block.width), self.token_count))

    def get_offset(self, weight: Tensor | None) -> int:
        return NO_OFFSET if weight is None else 4 * self.offsets[id(weight)]

    def pack_linear(self, layer: layers.Linear | None, outputs: int, inputs: int) -> TrainedLinear:
        if layer is None:
            return ABSENT
        offsets = Offsets(self.get_offset(layer.weight), self.get_offset(layer.bias))
        return TrainedLinear(self.packer.pack_linear(layer, outputs, inputs, MANY_TOKENS), offsets)

    def pack_norm(self, layer: layers.Norm | None, channels: int) -> TrainedNorm:
        if layer is None:
            return ABSENT
        offsets = Offsets(self.get_offset(layer.weight), self.get_offset(layer.bias))
        return TrainedNorm(self.packer.pack_norm(layer, channels), offsets)

    def allocate_panel(self, channels: int) -> Panel:
        return self.packer.allocate_panel(channels, self.panel_tokens)

    def pack_scratch(self) -> Scratch:
        packer, block, (job_count, sum_count) = self.packer, self.block, self.sums.shape
        max_inputs = max(block.width, block.query_width, block.mlp.hidden if block.mlp else 0)
        return Scratch(
            sums=packer.pack_weight(self.sums, torch.float32) if sum_count else 0,
            sum_count=sum_count,
            job_tokens=pad_to_lanes(math.ceil(self.token_count / job_count)),
            panel_tokens=self.panel_tokens,
            transposed=packer.allocate_panel(self.panel_tokens, max_inputs),
            ones=packer.allocate_panel(1, max(max_inputs, self.panel_tokens)),
            lane_sums=packer.allocate_dense_panel(2 * max_inputs, LANES),
            workspace=packer.allocate_workspace(MANY_TOKENS, self.panel_tokens, max_inputs),
        )


def get_panel_tokens(width: int) -> int:
    """A wide block's weights exceed L2, so its panels are longer, to amortize reading them and their gradients."""
    return GEMM_TOKENS * math.ceil((64 if width <= MAX_NARROW_WIDTH else 192) / GEMM_TOKENS)


class GradientKernel(CpuKernel):
    """A backward step on the tokens `x`. Its result ends with each job's `weights` vector."""

    def check_support(self, context: Context, block: layers.Block, x: Tensor, **_: Any) -> FallbackReason | None:
        return check_block(context, block, x) or check_gradient_support(block, x)

    def get_configs(self, context: Context, **arguments: Any) -> list[Config]:
        """Each job has its own copy of a wide block's gradients, so PyTorch's GEMMs may use the threads better."""
        if arguments["block"].width > MAX_NARROW_WIDTH:
            return [KERNEL, PYTORCH]
        return super().get_configs(context, **arguments)

    def allocate_sums(self, context: Context, block: layers.Block, x: Tensor, weights: list[Tensor]) -> Tensor:
        job_count = min(torch.get_num_threads(), math.ceil(x.shape[:-1].numel() / get_panel_tokens(block.width)))
        return context.empty(job_count, locate_weights(weights)[1], dtype=torch.float32)

    def combine(self, result: Any) -> Any:
        return result._replace(weights=functools.reduce(torch.add, result.weights))
