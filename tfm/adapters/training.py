"""Helpers for the handlers of calls that need gradients."""

import torch
from torch import Tensor

from tfm.adapters.patch_types import require_compatible_input
from tfm.engine import Backend, modes, profitability, routes
from tfm.runtime import Block, training
from tfm.runtime.extraction import require, require_no_fallback
from tfm_kernels.fallback import Cause


def create_training_backend(block: Block, x: Tensor, key_count: int) -> Backend:
    """Create the backend for a block whose tokens `x` each attend to `key_count` keys."""
    dtype = require_compatible_input(block.query.weight, x)
    require(x.ndim >= 2 and x.shape[-1] == block.width, Cause.UNSUPPORTED_SHAPE, f"an input of width {block.width}")
    require(x.numel() and key_count > 0, Cause.UNSUPPORTED_SHAPE, "at least one query and one key")
    route = routes.find_training_route(x.device, dtype, block.head_dim)
    require_no_fallback(route.fallback)
    sequence_count = x.shape[:-2].numel()
    is_too_small = profitability.is_attention_gradient_too_small(x.numel(), key_count, sequence_count * block.key_heads)
    token_count = sequence_count * max(x.shape[-2], key_count)
    backend = routes.create_backend(route, x.device, dtype, token_count)
    require(not is_too_small or profitability.should_recompute(backend, block, token_count), Cause.BELOW_THRESHOLD)
    return backend


def train_block(block: Block, x: Tensor, source: Tensor | int, key_counts: Tensor | None = None) -> Tensor:
    """Attend from `x` to `source`, or to that many of its own leading tokens. Batch dimensions broadcast.

    The result has the strides that PyTorch gives it: those of `x` after a residual sum, and contiguous after a norm.
    """
    keys = source if isinstance(source, Tensor) else x[..., :source, :]
    require_compatible_input(block.key.weight, keys)
    is_valid = min(x.ndim, keys.ndim) >= 2 and keys.numel() and keys.shape[-1] == block.key.weight.shape[1]
    require(is_valid, Cause.UNSUPPORTED_SHAPE, f"keys of width {block.key.weight.shape[1]}")
    batch = x.shape[:-2]
    if keys.shape[:-2] != batch or key_counts is not None:
        batch = torch.broadcast_shapes(batch, keys.shape[:-2], () if key_counts is None else key_counts.shape)
        key_counts = None if key_counts is None else key_counts.expand(batch)
    if batch != x.shape[:-2] or batch != keys.shape[:-2]:
        x, source = x.expand(*batch, -1, -1), keys.expand(*batch, -1, -1)
    backend = create_training_backend(block, x, keys.shape[-2])
    out = training.run_block(backend, block, x, source if isinstance(source, Tensor) else keys.shape[-2], key_counts)
    return out if block.attention_norms.after is None else out.contiguous()


def count_unpadded_keys(padding_mask: Tensor | None, source: Tensor) -> Tensor | None:
    """Return each sequence's key count, if `padding_mask` `[..., keys]` is true only after one or more keys."""
    if padding_mask is None:
        return None
    is_boolean = padding_mask.dtype == torch.bool and padding_mask.shape == source.shape[:-1]
    require(is_boolean and padding_mask.device == source.device and modes.can_read_values(padding_mask), Cause.MASK)
    require(not (padding_mask[..., :1].any() or (padding_mask[..., :-1] > padding_mask[..., 1:]).any()), Cause.MASK)
    return source.shape[-2] - padding_mask.sum(-1)
