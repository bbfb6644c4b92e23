"""Multi-head attention with optional RoPE and QASSMax."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tfm.engine.patch_detection import guard_methods
from tfm.engine.torch_attention import pytorch_attention
from tfm.engine.torch_layers import rotate
from tfm.runtime import extraction
from tfm_kernels import layers


@guard_methods("forward")
class RotaryEmbedding(nn.Module):
    """Rotates channel pair `i` by `position * inv_freq[i]`.

    Args:
        head_dim: Channels per head; must be even.
        layout: Channel pairing: `split_half` or `interleaved`.
        base: The learned frequencies start as `base ** (-2 * i / head_dim)`.
    """

    def __init__(self, head_dim: int, layout: layers.Layout = "split_half", base: float = 100_000.0) -> None:
        super().__init__()
        if head_dim % 2:
            raise ValueError(f"RoPE needs an even head_dim, got {head_dim}")
        self.layout = layout
        self.inv_freq = nn.Parameter(1.0 / base ** (torch.arange(0, head_dim, 2) / head_dim))

    def forward(self, x: Tensor) -> Tensor:  # [..., sequence, heads, head_dim]
        return rotate(x, layers.Rope(self.inv_freq, self.layout))


@guard_methods("forward")
class QASSMax(nn.Module):
    """`query * scale(log n) * (1 + tanh(gate(query)))`, which keeps attention sharp as the key count `n` grows.

    Args:
        head_dim: Channels per head.
        heads: Number of heads, each with its own scales.
        hidden: Hidden channels of both MLPs.
    """

    def __init__(self, head_dim: int, heads: int, hidden: int = 64) -> None:
        super().__init__()
        gate_output = nn.Linear(hidden, head_dim)
        nn.init.zeros_(gate_output.weight)
        nn.init.zeros_(gate_output.bias)
        self.scale = nn.Sequential(nn.Linear(1, hidden), nn.GELU(), nn.Linear(hidden, heads * head_dim))
        self.gate = nn.Sequential(nn.Linear(head_dim, hidden), nn.GELU(), gate_output)

    def forward(self, query: Tensor, key_count: int) -> Tensor:  # [..., sequence, heads, head_dim]
        scale = self.scale(query.new_full((1,), math.log(max(key_count, 1))))
        return query * scale.view(query.shape[-2:]) * (1 + self.gate(query).tanh())

    def describe(self) -> layers.QueryScaling:
        """Return the spec for the `scaling` argument of `tfm.ops`."""
        return extraction.extract_qassmax(self.scale, self.gate)


@guard_methods("forward")
class Attention(nn.Module):
    """Attention from `x` to `source`. The output projection starts at zero.

    Args:
        width: Channels per token.
        heads: Number of heads.
        rope: Optional RoPE for queries and keys.
        qassmax: Whether to scale queries with `QASSMax`.
    """

    def __init__(self, width: int, heads: int, rope: RotaryEmbedding | None = None, qassmax: bool = False) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width {width} is not a multiple of heads {heads}")
        self.heads = heads
        self.qkv_lin = nn.Linear(width, 3 * width)
        self.query_transform = self.key_transform = rope
        self.query_scaling = QASSMax(width // heads, heads) if qassmax else None
        self.out_lin = nn.Linear(width, width)
        nn.init.zeros_(self.out_lin.weight)
        nn.init.zeros_(self.out_lin.bias)

    def forward(
        self,
        x: Tensor,  # [..., queries, width]
        source: Tensor,  # [..., keys, width]
    ) -> Tensor:  # [..., queries, width]
        projections = zip((x, source, source), self.qkv_lin.weight.chunk(3), self.qkv_lin.bias.chunk(3), strict=True)
        query, key, value = (F.linear(*operands).unflatten(-1, (self.heads, -1)) for operands in projections)
        if self.query_transform is not None and self.key_transform is not None:
            query, key = self.query_transform(query), self.key_transform(key)
        if self.query_scaling is not None:
            query = self.query_scaling(query, key.shape[-3])
        return self.out_lin(pytorch_attention(query, key, value, scale=query.shape[-1] ** -0.5).flatten(-2))
