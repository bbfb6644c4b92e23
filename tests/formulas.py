"""Reference attention, implemented from its definition. It shares no code with tfm."""

import math

import torch


def rotate(x, inv_freq, layout):
    angles = torch.arange(x.shape[-3], device=x.device)[:, None, None] * inv_freq.to(
        torch.promote_types(x.dtype, torch.float32)
    )
    cos, sin, half = angles.cos().to(x.dtype), angles.sin().to(x.dtype), x.shape[-1] // 2
    first, second = (
        (slice(half), slice(half, None)) if layout == "split_half" else (slice(0, None, 2), slice(1, None, 2))
    )
    out = torch.empty_like(x)
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return out


def compute_attention(q, k, v, dtype, qassmax=None, rope=None, scale=None):
    """Compute the explicit formula in float64, and PyTorch's attention in any other `dtype`."""
    q, k, v = (x.to(dtype).contiguous() for x in (q, k, v))
    if rope is not None:
        q, k = rotate(q, *rope), rotate(k, *rope)
    if qassmax is not None:
        weights = [weight.to(dtype) for weight in qassmax.parameters()]

        def apply_mlp(x, up, up_bias, down, down_bias):
            linear = torch.nn.functional.linear
            return linear(torch.nn.functional.gelu(linear(x, up, up_bias)), down, down_bias)

        factor = apply_mlp(q.new_tensor([math.log(k.shape[-3])]), *weights[:4]).view(q.shape[-2:])
        q = q * factor * (1 + apply_mlp(q, *weights[4:]).tanh())
    k, v = (x.repeat_interleave(q.shape[-2] // x.shape[-2], dim=-2) for x in (k, v))
    q, scale = q.expand(*k.shape[:-3], *q.shape[-3:]), scale or q.shape[-1] ** -0.5
    if dtype == torch.float64:
        probs = (torch.einsum("...qhd,...khd->...hqk", q, k) * scale).softmax(-1)
        return torch.einsum("...hqk,...khd->...qhd", probs, v)
    flat = (x.reshape(-1, *x.shape[-3:]).transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(*flat, scale=scale).transpose(1, 2).reshape(q.shape)


def compute_references(q, k, v, **options):
    return compute_attention(q, k, v, q.dtype, **options), compute_attention(q, k, v, torch.float64, **options)
