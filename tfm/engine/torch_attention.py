"""Attention in PyTorch. Tensors are `[..., sequence, heads, head_dim]` with equal batch dimensions."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tfm.engine import modes
from tfm.engine.tiling import split_into_tiles
from tfm.engine.torch_layers import get_accumulator_dtype
from tfm_kernels.attention_state import AttentionState
from tfm_kernels.layers import Projections

MAX_GRID = 65_535  # the limit of the CUDA grid axis that PyTorch's attention uses for the batch
MATH = "math"  # as a preferred kernel: explicit scores, which have second derivatives

# PyTorch's CUDA attention kernels, as (support check, operator). They are called directly because `sdpa_kernel`
# changes settings of the whole process.
CUDA_KERNELS: dict[str, tuple[Any, Any]] = {
    "cudnn": (
        torch.backends.cuda.can_use_cudnn_attention,
        functools.partial(torch.ops.aten._scaled_dot_product_cudnn_attention, attn_bias=None, compute_log_sumexp=False),
    ),
    "flash": (torch.backends.cuda.can_use_flash_attention, torch.ops.aten._scaled_dot_product_flash_attention),
}


def _group_heads(x: Tensor, key_heads: int) -> Tensor:  # [batch, key_heads, sequence * group, head_dim]
    """Fold the query heads of each key head into the sequence, so that GQA runs on every SDPA backend."""
    *batch, length, heads, head_dim = x.shape
    if heads == key_heads:  # the usual case, in the fewest calls
        return (x if len(batch) == 1 else x.reshape(math.prod(batch), length, heads, head_dim)).transpose(1, 2)
    grouped = x.reshape(math.prod(batch), length, key_heads, heads // key_heads, head_dim).transpose(1, 2)
    return grouped.flatten(2, 3)


def _ungroup_heads(x: Tensor, q: Tensor) -> Tensor:  # inverts `_group_heads`, up to a reshape
    group_size = q.shape[-2] // x.shape[1]
    return (x if group_size == 1 else x.unflatten(2, (q.shape[-3], group_size))).transpose(1, 2)


def _prepare_inputs(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    # Other strides would select the math backend, which materializes the scores.
    return [_group_heads(x if x.stride(-1) == 1 else x.contiguous(), k.shape[-2]) for x in (q, k, v)]


def _mask_padding(key: Tensor, value: Tensor, key_counts: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """Return the keys and values with zeros beyond each count, since a masked NaN would propagate, and the mask."""
    if key_counts is None:
        return key, value, None
    mask = (torch.arange(key.shape[2], device=key.device) < key_counts.reshape(-1, 1))[:, None, None, :]
    return key.where(mask.mT, 0), value.where(mask.mT, 0), mask


def _restore_nans(output: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Restore NaNs: over few keys, PyTorch's CPU attention treats all-NaN scores as masked, and returns zeros."""
    if not query.is_cpu or not 0 < key.shape[2] < 64:
        return output
    if modes.can_read_values(output) and output[..., 0].all():
        return output
    first_scores = (query * key[:, :, :1]).sum(-1, keepdim=True)
    return output.masked_fill(first_scores.isnan(), torch.nan)


def _call_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *, scale: float, preferred_kernel: str | None
) -> Tensor:
    if preferred_kernel in CUDA_KERNELS and query.is_cuda and mask is None:
        is_supported, operator = CUDA_KERNELS[preferred_kernel]
        if is_supported(torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, False)):
            return operator(query, key, value, scale=scale)[0]
    if preferred_kernel == MATH or modes.is_forward_ad_enabled():  # fused kernels have no forward-mode derivative
        bias = None if mask is None else torch.where(mask, 0.0, -math.inf).to(query.dtype)
        return torch.ops.aten._scaled_dot_product_attention_math(query, key, value, bias, scale=scale)[0]
    return F.scaled_dot_product_attention(query, key, value, mask, scale=scale)


def pytorch_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, key_counts: Tensor | None = None, preferred_kernel: str | None = None
) -> Tensor:
    """Run PyTorch's attention, on `CUDA_KERNELS[preferred_kernel]` if that supports the inputs. Differentiable."""
    query, key, value = _prepare_inputs(q, k, v)
    key, value, mask = _mask_padding(key, value, key_counts)
    attend = functools.partial(_call_attention, scale=scale, preferred_kernel=preferred_kernel)
    if not q.is_cuda or query.shape[0] <= MAX_GRID:
        output = attend(query, key, value, mask)
    else:
        chunks = zip(*(x.split(MAX_GRID) for x in (query, key, value, mask) if x is not None), strict=True)
        output = torch.cat([attend(*chunk) for chunk in chunks])
    return _ungroup_heads(_restore_nans(output, query, key), q).reshape(q.shape)


def _iterate_scores(query: Tensor, key: Tensor, mask: Tensor | None, scale: float, max_scores: int) -> Iterator[Any]:
    """Yield tiles of queries with their scores, in at least fp32 and the layout of `_group_heads`."""
    query, key = (x.to(get_accumulator_dtype(x.dtype)) for x in (query, key))
    for tile in split_into_tiles(query.shape[:-1], max(1, max_scores // key.shape[2])):
        scores = (query[tile] @ key[tile[:2]].mT).mul_(scale)
        yield tile, scores if mask is None else scores.masked_fill_(~mask[tile[0]], -math.inf)


def compute_partial_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float, max_scores: int, key_counts: Tensor | None = None
) -> AttentionState:
    """Return the output and the log-sum-exp, which PyTorch's public API omits. Not differentiable."""
    query, key, value = _prepare_inputs(q, k, v)
    key, value, mask = _mask_padding(key, value, key_counts)
    if q.is_cpu and mask is None:
        output, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, scale=scale)
        output = _restore_nans(output, query, key)
    else:
        value = value.to(get_accumulator_dtype(value.dtype))
        output, lse = value.new_empty(query.shape), value.new_empty(query.shape[:-1])
        for tile, scores in _iterate_scores(query, key, mask, scale, max_scores):
            row_max = scores.amax(-1, keepdim=True).clamp_(min=torch.finfo(scores.dtype).min)  # finite without keys
            row_sum = scores.sub_(row_max).exp_().sum(-1, keepdim=True)
            output[tile] = (scores @ value[tile[:2]]) / row_sum.clamp(min=1)
            lse[tile] = (row_max + row_sum.log())[..., 0]
    return AttentionState(_ungroup_heads(output, q).reshape(q.shape), _ungroup_heads(lse, q).reshape(q.shape[:-1]))


def compute_attention_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: AttentionState,
    output_grad: Tensor,
    scale: float,
    max_scores: int,
    key_counts: Tensor | None,
) -> Projections:
    """Return the gradients of `q`, `k` and `v`. As in PyTorch's kernels, the matmuls' operands have their dtype."""
    query, key, value = _prepare_inputs(q, k, v)
    key, value, mask = _mask_padding(key, value, key_counts)
    dtype, key_heads = get_accumulator_dtype(q.dtype), k.shape[-2]
    delta = (state.output.to(dtype) * output_grad).sum(-1, keepdim=True)
    grad, lse, delta = (_group_heads(x, key_heads) for x in (output_grad, state.lse[..., None], delta))
    grads = [torch.zeros_like(x, dtype=dtype) for x in (query, key, value)]
    for tile, scores in _iterate_scores(query, key, mask, scale, max_scores):
        probs, heads = scores.sub_(lse[tile].clamp(min=torch.finfo(lse.dtype).min)).exp_(), tile[:2]
        score_grads = (probs * (grad[tile].to(dtype) @ value[heads].to(dtype).mT - delta[tile])).to(q.dtype)
        grads[0][tile] = (score_grads @ key[heads]) * scale
        grads[1][heads] += (score_grads.mT @ query[tile]) * scale
        grads[2][heads] += probs.to(q.dtype).mT @ grad[tile]
    pairs = zip(grads, (q, k, v), strict=True)
    return Projections._make(_ungroup_heads(result, x).reshape(x.shape).to(q.dtype) for result, x in pairs)
