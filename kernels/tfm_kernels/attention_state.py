"""Attention over a subset of the keys, and how such results combine."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class AttentionState(NamedTuple):
    output: Tensor  # [..., queries, heads, head_dim]
    lse: Tensor  # [..., queries, heads]: the scores' log-sum-exp, which is -inf over no keys

    @classmethod
    def allocate(cls, empty: Callable[..., Tensor], shape: Sequence[int]) -> "AttentionState":
        return cls(empty(*shape, dtype=torch.float32), empty(*shape[:-1], dtype=torch.float32))


def combine_states(first: AttentionState, second: AttentionState) -> AttentionState:
    """Return the attention over the union of two disjoint key sets."""
    second_weight = torch.sigmoid(second.lse - first.lse)
    second_weight = second_weight.masked_fill_(second.lse == -math.inf, 0.0)[..., None]
    output = torch.lerp(first.output.to(second_weight.dtype), second.output.to(second_weight.dtype), second_weight)
    return AttentionState(output, torch.logaddexp(first.lse, second.lse))
