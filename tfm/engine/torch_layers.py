"""PyTorch implementations of `tfm_kernels.layers`. All are differentiable unless they say otherwise."""

import functools
import math
import random
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tfm_kernels.layers import Activation, Linear, Mlp, Norm, QueryScaling, Rope

CHECKSUM_BLOCK_WORDS = 4096


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype for statistics and angles."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def as_dtype[MaybeTensor: (Tensor, Tensor | None)](tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    """Cast only if needed: a no-op `.to` costs microseconds, and a call on a small table has hundreds."""
    return tensor if tensor is None or tensor.dtype == dtype else tensor.to(dtype)


def linear(x: Tensor, layer: Linear) -> Tensor:
    # On a strided input F.linear becomes a batched matmul, which in bf16 copies the weight for every row.
    return F.linear(x.contiguous(), as_dtype(layer.weight, x.dtype), as_dtype(layer.bias, x.dtype))


def activate(x: Tensor, activation: Activation) -> Tensor:
    return F.relu(x) if activation == "relu" else F.gelu(x, approximate="none" if activation == "gelu" else "tanh")


def mlp(x: Tensor, layer: Mlp) -> Tensor:
    """Apply an MLP without a gate."""
    return linear(activate(linear(x, layer.up), layer.activation), layer.down)


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight, bias = as_dtype(norm.weight, x.dtype), as_dtype(norm.bias, x.dtype)
    if norm.centered:
        return torch.layer_norm(x, x.shape[-1:], weight, bias, norm.eps)
    return F.rms_norm(x, x.shape[-1:], weight, norm.eps)


def rotate(x: Tensor, rope: Rope) -> Tensor:  # [..., sequence, heads, head_dim]
    positions = torch.arange(x.shape[-3], dtype=get_accumulator_dtype(x.dtype), device=x.device)
    angles = positions[:, None, None] * rope.inv_freq.to(positions.dtype)  # [sequence, 1, head_dim / 2]
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    pair_dim = -1 if rope.layout == "interleaved" else -2
    paired = x.unflatten(-1, (-1, 2) if pair_dim == -1 else (2, -1)).flip(pair_dim).flatten(-2)
    # Full-width factors let each multiplication run over whole tokens, not half a head at a time.
    cos_factor, sin_factor = (
        torch.stack(pair, pair_dim).flatten(-2).repeat(1, x.shape[-2], 1) for pair in ((cos, cos), (-sin, sin))
    )
    return (x * cos_factor).addcmul_(paired, sin_factor)


def scale_queries(
    q: Tensor,  # [..., queries, heads, head_dim]
    scaling: QueryScaling,
    key_count: int | Tensor,  # one for all, or [...]
) -> Tensor:
    if isinstance(key_count, Tensor):
        log_count = key_count.to(get_accumulator_dtype(q.dtype)).clamp(min=1).log()[..., None, None]
    elif torch.compiler.is_compiling():  # `key_count` may be symbolic
        log_count = q.new_full((1, 1), key_count, dtype=get_accumulator_dtype(q.dtype)).clamp(min=1).log()
    else:
        log_count = q.new_full((1, 1), math.log(max(key_count, 1)), dtype=get_accumulator_dtype(q.dtype))
    if isinstance(scaling.scale, Tensor):
        scale = (log_count * scaling.scale)[..., None]
    else:
        scale = mlp(log_count, scaling.scale).unflatten(-1, q.shape[-2:])  # [..., 1, heads, head_dim]
    scaled = q * scale.to(q.dtype)
    if scaling.gate is None:
        return scaled
    return torch.addcmul(scaled, scaled, mlp(q, scaling.gate).tanh())


@functools.cache
def get_checksum_keys(device: torch.device) -> Tensor:  # [CHECKSUM_BLOCK_WORDS] of int64
    keys = bytearray(random.Random(0).randbytes(8 * CHECKSUM_BLOCK_WORDS))
    return torch.frombuffer(keys, dtype=torch.int64).to(device)


def compute_checksum(flat: Sequence[Tensor]) -> Tensor:  # [blocks] of int64
    """Return the dot product of each block of 32-bit words with random 64-bit multipliers. Not differentiable.

    An edit that does not depend on the multipliers leaves a sum unchanged with a probability below 2 ** -32.
    """
    words = torch.cat(list(flat)).view(torch.int32).view(-1, CHECKSUM_BLOCK_WORDS)
    return words.long().mul_(get_checksum_keys(words.device)).sum(1)
