"""Attention operations on tensors `[..., sequence, heads, head_dim]`, each with a kernel and a PyTorch fallback."""

from tfm.engine import Route
from tfm.engine.settings import trace
from tfm.ops.attention import context_attention, induced_attention, rope_attention, route
from tfm.ops.drop_in import scaled_dot_product_attention
from tfm_kernels.layers import Linear, Mlp, QueryScaling

__all__ = [
    "Linear",
    "Mlp",
    "QueryScaling",
    "Route",
    "context_attention",
    "induced_attention",
    "rope_attention",
    "route",
    "scaled_dot_product_attention",
    "trace",
]
