"""Attention within very short sequences, such as the rows of a narrow table, and its backward pass.

One job owns `LANES` sequences, one in each lane, so that no lane is padding. A panel has one row for each position,
head and channel.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.attention_state import AttentionState
from tfm_kernels.cpu.arguments import Packer, TensorView, Workspace
from tfm_kernels.cpu.elementary import LOG2_E, compute_probability
from tfm_kernels.cpu.lanes import (
    LANES,
    Lanes,
    Panel,
    fma,
    get_address,
    inline,
    log,
    maximum,
    read_float,
    routine,
    slice_panel,
    splat,
    write_float,
)
from tfm_kernels.cpu.launch import CpuKernel, Jobs, launch
from tfm_kernels.cpu.softmax import INITIAL_ROW_MAX
from tfm_kernels.cpu.tokens import load_tokens, store_tokens
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.kernel import Context, check_attention
from tfm_kernels.recorder import make_contiguous

MAX_LENGTH = 16


class Operand(NamedTuple):
    tensor: TensorView  # [1, 1, sequences, channels], with a whole sequence in the channels
    channels: int
    panel: Panel


class Arguments(NamedTuple):
    q: Operand
    key: Operand
    value: Operand
    output: Operand
    lse: Operand
    output_grad: Operand  # absent in the forward pass, as are the next three
    q_grad: Operand
    key_grad: Operand
    value_grad: Operand
    heads: int
    key_heads: int
    head_dim: int
    scale: float
    scores: Panel
    workspace: Workspace


@inline
def _dot(first: Panel, second: Panel, head_dim: int) -> Lanes:
    even = odd = splat(0.0)
    for channel in range(head_dim):
        even, odd = odd, fma(first[channel, 0], second[channel, 0], even)
    return even + odd


@inline
def _add_multiple(out: Panel, factor: Lanes, x: Panel, head_dim: int) -> None:
    for channel in range(head_dim):
        out[channel, 0] = fma(factor, x[channel, 0], out[channel, 0])


@routine
def _load(operand: Operand, job: int, workspace: Workspace) -> None:
    count = min(LANES, operand.tensor.length - job * LANES)
    load_tokens(operand.tensor, 0, job * LANES, count, operand.channels, operand.panel, workspace)


@routine
def _store(operand: Operand, job: int, workspace: Workspace) -> None:
    count = min(LANES, operand.tensor.length - job * LANES)
    store_tokens(operand.tensor, 0, job * LANES, count, operand.channels, operand.panel, workspace)


@routine
def _clear(operand: Operand) -> None:
    for channel in range(operand.channels):
        operand.panel[channel, 0] = splat(0.0)


@inline
def _get_key_rows(arguments: Arguments, index: int) -> tuple[int, int]:
    """Return the panel row of the first key of query-and-head `index`, and the rows between its keys."""
    key_head = index % arguments.heads // (arguments.heads // arguments.key_heads)
    return key_head * arguments.head_dim, arguments.key_heads * arguments.head_dim


@routine
def short_attention_kernel(arguments: Arguments, job: int) -> None:
    workspace, head_dim, scores, lse = arguments.workspace, arguments.head_dim, arguments.scores, arguments.lse.panel
    _load(arguments.q, job, workspace)
    _load(arguments.key, job, workspace)
    _load(arguments.value, job, workspace)
    _clear(arguments.output)
    for index in range(arguments.lse.channels):
        first_row, step = _get_key_rows(arguments, index)
        q, key_count = slice_panel(arguments.q.panel, index * head_dim, 0), arguments.key.channels // step
        row_max, row_sum = splat(INITIAL_ROW_MAX), splat(0.0)
        for key in range(key_count):
            scores[key, 0] = _dot(q, slice_panel(arguments.key.panel, first_row + key * step, 0), head_dim)
            row_max = maximum(row_max, scores[key, 0])
        for key in range(key_count):
            scores[key, 0] = compute_probability((scores[key, 0] - row_max) * arguments.scale * LOG2_E)
            row_sum += scores[key, 0]
        output, factor = slice_panel(arguments.output.panel, index * head_dim, 0), 1.0 / row_sum
        for key in range(key_count):
            value = slice_panel(arguments.value.panel, first_row + key * step, 0)
            _add_multiple(output, scores[key, 0] * factor, value, head_dim)
        lse[index, 0] = row_sum
        for lane in range(LANES):
            write_float(get_address(lse, index, 0), lane, log(read_float(get_address(lse, index, 0), lane)))
        lse[index, 0] = fma(row_max, arguments.scale, lse[index, 0])
    _store(arguments.output, job, workspace)
    _store(arguments.lse, job, workspace)


@routine
def short_attention_backward_kernel(arguments: Arguments, job: int) -> None:
    workspace, head_dim, scale = arguments.workspace, arguments.head_dim, splat(arguments.scale)
    _load(arguments.q, job, workspace)
    _load(arguments.key, job, workspace)
    _load(arguments.value, job, workspace)
    _load(arguments.output, job, workspace)
    _load(arguments.lse, job, workspace)
    _load(arguments.output_grad, job, workspace)
    _clear(arguments.q_grad)
    _clear(arguments.key_grad)
    _clear(arguments.value_grad)
    for index in range(arguments.lse.channels):
        q = slice_panel(arguments.q.panel, index * head_dim, 0)
        output_grad = slice_panel(arguments.output_grad.panel, index * head_dim, 0)
        delta = _dot(slice_panel(arguments.output.panel, index * head_dim, 0), output_grad, head_dim)
        first_row, step = _get_key_rows(arguments, index)
        for row in range(first_row, arguments.key.channels, step):
            key, value = slice_panel(arguments.key.panel, row, 0), slice_panel(arguments.value.panel, row, 0)
            logit = fma(_dot(q, key, head_dim), scale, 0.0 - arguments.lse.panel[index, 0])
            probability = compute_probability(logit * LOG2_E)
            score_grad = probability * scale * (_dot(output_grad, value, head_dim) - delta)
            _add_multiple(slice_panel(arguments.q_grad.panel, index * head_dim, 0), score_grad, key, head_dim)
            _add_multiple(slice_panel(arguments.key_grad.panel, row, 0), score_grad, q, head_dim)
            _add_multiple(slice_panel(arguments.value_grad.panel, row, 0), probability, output_grad, head_dim)
    _store(arguments.q_grad, job, workspace)
    _store(arguments.key_grad, job, workspace)
    _store(arguments.value_grad, job, workspace)


def _launch_short(kernel: Any, tensors: dict[str, Tensor], scale: float) -> None:
    """`tensors` are the first operands of `Arguments`."""
    queries, heads, head_dim = tensors["q"].shape[-3:]
    keys, key_heads = tensors["key"].shape[-3:-1]
    sequences = tensors["q"].shape[:-3].numel()
    flat = {name: make_contiguous(tensor).view(sequences, -1) for name, tensor in tensors.items()}

    def plan_jobs(packer: Packer) -> Jobs:
        operands: dict[str, Any] = dict.fromkeys(Arguments._fields[:9])
        for name, tensor in flat.items():
            channels = tensor.shape[1]
            view = packer.pack_tensor(name, 1, 1, sequences, channels)
            operands[name] = Operand(view, channels, packer.allocate_dense_panel(channels, LANES))
        arguments = Arguments(
            **operands,
            heads=heads,
            key_heads=key_heads,
            head_dim=head_dim,
            scale=scale,
            scores=packer.allocate_dense_panel(keys, LANES),
            workspace=packer.allocate_workspace(queries, LANES, 0),
        )
        return Jobs(kernel, arguments, math.ceil(sequences / LANES), 40 * sequences * queries * keys * heads * head_dim)

    launch(plan_jobs, flat, 0, torch.float32)


class ShortAttentionKernel(CpuKernel):
    name = "attention"
    packs_sequences = True

    def check_support(
        self, context: Context, q: Tensor, kv: layers.DenseKV, key_counts: Tensor | None, **_: Any
    ) -> FallbackReason | None:
        is_short = max(q.shape[-3], kv.length) <= MAX_LENGTH and q.shape[:-3].numel() >= LANES and key_counts is None
        return check_condition(is_short, Cause.UNSUPPORTED_SHAPE, "many short sequences") or check_attention(q, kv)

    def launch(self, context: Context, q: Tensor, kv: layers.DenseKV, scale: float, **_: Any) -> Any:
        result = AttentionState.allocate(context.empty, q.shape)
        _launch_short(short_attention_kernel, {"q": q, **kv._asdict(), **result._asdict()}, scale)
        return result


class ShortAttentionBackwardKernel(ShortAttentionKernel):
    name = "attention_backward"

    def launch(self, context: Context, q: Tensor, kv: layers.DenseKV, scale: float, **saved: Any) -> Any:
        result = layers.Projections._make(context.empty(*tensor.shape) for tensor in (q, *kv))
        tensors = {"q": q, **kv._asdict(), "output": saved["attention_output"], "lse": saved["lse"]}
        tensors |= {"output_grad": saved["attention_grad"]}
        tensors |= {"q_grad": result.query, "key_grad": result.key, "value_grad": result.value}
        _launch_short(short_attention_backward_kernel, tensors, scale)
        return result
