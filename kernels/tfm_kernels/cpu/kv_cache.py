"""Attention over a KV cache, which is loaded into panels `BLOCK_N` keys at a time."""

from typing import NamedTuple

import torch
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.cpu.arguments import FLOATS, Packer, Rope, Softmax, TensorView, Workspace
from tfm_kernels.cpu.lanes import LANES, Panel, inline, read_integer, read_scalar, routine
from tfm_kernels.cpu.layers import apply_rope
from tfm_kernels.cpu.sizes import BLOCK_N
from tfm_kernels.cpu.softmax import update_softmax
from tfm_kernels.cpu.tokens import get_sequence_address, load_tokens
from tfm_kernels.recorder import make_contiguous


class KVCacheArguments(NamedTuple):
    k: TensorView
    v: TensorView
    key_scale: TensorView  # of an int8 cache
    value_scale: TensorView
    counts: TensorView  # valid keys per sequence; if absent, all are valid
    rope: Rope
    key: Panel
    value: Panel


@inline
def read_key_count(counts: TensorView, sequence: int, length: int) -> int:
    """Clamp the count, because a compiled graph cannot validate it first."""
    if not counts.address:
        return length
    return min(max(read_integer(get_sequence_address(counts, sequence), 0), 0), length)


@inline
def get_key_count(kv: KVCacheArguments, sequence: int) -> int:
    return read_key_count(kv.counts, sequence, kv.k.length)


@routine
def attend_cache(
    kv: KVCacheArguments,
    softmax: Softmax,
    sequence: int,
    key_head: int,
    state: Panel,
    q: Panel,
    queries: int,
    workspace: Workspace,
) -> None:
    keys, length, head_dim = get_key_count(kv, sequence), kv.k.length, softmax.head_dim
    for start in range(0, keys, BLOCK_N):
        count = min(BLOCK_N, keys - start)
        load_tokens(kv.k, key_head, sequence * length + start, count, head_dim, kv.key, workspace)
        load_tokens(kv.v, key_head, sequence * length + start, count, head_dim, kv.value, workspace)
        apply_rope(kv.rope, kv.key, head_dim, start, count, length, workspace)
        update_softmax(softmax, state, q, queries, kv.key, kv.value, count)


@routine
def apply_scale(
    scale: TensorView, sequence: int, key_head: int, x: Panel, head_dim: int, queries: int, out: Panel
) -> Panel:
    """Multiply `x` by an int8 cache's key or value `scale`. Return `out`, or `x` if `scale` is absent."""
    if not scale.address:
        return x
    address = get_sequence_address(scale, sequence) + key_head * scale.head_stride
    for channel in range(head_dim):
        factor = read_scalar(address + channel * scale.channel_stride, scale.element_bytes)
        for token in range(0, queries, LANES):
            out[channel, token] = x[channel, token] * factor
    return out


def expand_counts(key_counts: Tensor | None, batch: torch.Size) -> Tensor | None:  # [*batch, 1, 1] of int64
    return None if key_counts is None else make_contiguous(key_counts, torch.int64).expand(batch)[..., None, None]


def get_kv_tensors(kv: layers.KVCache, key_counts: Tensor | None) -> dict[str, Tensor | None]:
    return {"counts": expand_counts(key_counts, kv.key.shape[:-3]), **kv._asdict()}


def pack_kv(packer: Packer, head_dim: int, rope: layers.Rope | None) -> KVCacheArguments:
    """`packer.views` must hold the tensors of `get_kv_tensors`, and an `out` with the same batch dimensions."""
    batch = packer.views["out"].shape[:2]
    length, key_heads = packer.views["key"].shape[2:4]
    dtypes = (torch.int8,) if "key_scale" in packer.views else FLOATS
    return KVCacheArguments(
        k=packer.pack_tensor("key", *batch, length, key_heads, head_dim, dtypes=dtypes),
        v=packer.pack_tensor("value", *batch, length, key_heads, head_dim, dtypes=dtypes),
        key_scale=packer.pack_tensor("key_scale", *batch, 1, key_heads, head_dim),
        value_scale=packer.pack_tensor("value_scale", *batch, 1, key_heads, head_dim),
        counts=packer.pack_tensor("counts", *batch, 1, 1, dtypes=(torch.int64,)),
        rope=packer.pack_rope(rope, head_dim),
        key=packer.allocate_panel(head_dim, BLOCK_N),
        value=packer.allocate_panel(head_dim, BLOCK_N),
    )
