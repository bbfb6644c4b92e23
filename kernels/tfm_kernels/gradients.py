"""The results of the backward steps.

The gradients of a step's weights are one fp32 vector, in the order of `find_tensors` over the step's layers. A tensor
that occurs twice has its whole gradient at one of its positions.
"""

import itertools
from typing import NamedTuple

from torch import Tensor

from tfm_kernels.layers import Block
from tfm_kernels.specs import find_tensors


class PostAttentionGradients(NamedTuple):
    x: Tensor  # [..., tokens, width]
    attention_output: Tensor  # [..., tokens, heads, head_dim]
    weights: Tensor  # empty unless they are needed


class ProjectionGradients(NamedTuple):
    x: Tensor  # [..., tokens, width]
    weights: Tensor


class BlockGradients(NamedTuple):
    source: Tensor  # [..., keys, width], or empty if it was added to the gradient of the queries' tokens
    weights: Tensor


def get_post_attention_weights(block: Block) -> list[Tensor]:
    return find_tensors((block.output, block.attention_norms._replace(before=None), block.mlp, block.mlp_norms))


def get_projection_weights(block: Block, is_key: bool) -> list[Tensor]:
    if is_key:
        return find_tensors((block.source_norm, block.key, block.value, block.rope, block.key_norm))
    return find_tensors((block.attention_norms.before, block.query, block.rope, block.query_norm))


def locate_weights(weights: list[Tensor]) -> tuple[dict[int, int], int]:
    """Return the offset of each weight's gradient, by `id(weight)`, and the vector's length."""
    *offsets, length = itertools.accumulate((weight.numel() for weight in weights), initial=0)
    return dict(zip(map(id, weights), offsets, strict=True)), length
