"""Layers as plain data. A spec references a model's parameters, and never copies their values."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

Layout = Literal["split_half", "interleaved"]
Activation = Literal["gelu", "gelu_tanh", "relu"]

VALUE_BLOCK = 64  # these two are part of the context file format; see `EightBitKV`
VALUE_PADDING = 128


class Linear(NamedTuple):
    """`x @ weight.T + bias`."""

    weight: Tensor  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]


class Norm(NamedTuple):
    """LayerNorm if `centered`, else RMSNorm, over the last dimension."""

    weight: Tensor | None  # [channels]
    bias: Tensor | None  # [channels]
    eps: float
    centered: bool = True


class Mlp(NamedTuple):
    """`down(activation(up(x)))`, or with a `gate` SwiGLU: `down(silu(gate(x)) * up(x))`."""

    up: Linear
    down: Linear
    gate: Linear | None = None
    activation: Activation = "gelu"  # unused with a `gate`

    @property
    def hidden(self) -> int:
        return self.up.weight.shape[0]


class Head(NamedTuple):
    """The output head: an optional norm and a GELU MLP on each row's vector."""

    norm: Norm | None
    mlp: Mlp

    @property
    def outputs(self) -> int:
        return self.mlp.down.weight.shape[0]


class Rope(NamedTuple):
    inv_freq: Tensor  # [head_dim / 2]
    layout: Layout = "split_half"


class QueryScaling(NamedTuple):
    """Multiplies a query that attends to `n` keys by `scale(log n) * (1 + tanh(gate(query)))`.

    `scale` is a network from 1 to `heads * head_dim` channels (QASSMax), or one slope for each head.
    """

    scale: Mlp | Tensor
    gate: Mlp | None = None


class Norms(NamedTuple):
    """The norms of a residual connection: `after(x + on_branch(branch(before(x))))`."""

    before: Norm | None = None
    on_branch: Norm | None = None
    after: Norm | None = None

    @property
    def only_before(self) -> bool:
        return self.before is not None and self.on_branch is None and self.after is None


class Block(NamedTuple):
    """A transformer block. Queries pass through `rope`, `query_norm` and `scaling` in that order."""

    heads: int
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    mlp: Mlp | None = None
    attention_norms: Norms = Norms()
    source_norm: Norm | None = None  # on the input of the key and value projections
    mlp_norms: Norms = Norms()
    rope: Rope | None = None
    query_norm: Norm | None = None  # over each head
    key_norm: Norm | None = None
    scaling: QueryScaling | None = None
    softmax_scale: float | None = None  # None is 1 / sqrt(head_dim)
    upcasts_residual: bool = False  # a norm upcasts the residual to fp32, as under CUDA autocast

    @property
    def width(self) -> int:
        return self.query.weight.shape[1]

    @property
    def query_width(self) -> int:
        return self.query.weight.shape[0]

    @property
    def key_width(self) -> int:
        return self.key.weight.shape[0]

    @property
    def head_dim(self) -> int:
        return self.query_width // self.heads

    @property
    def key_heads(self) -> int:
        return self.key_width // self.head_dim

    @property
    def shares_norm(self) -> bool:
        first, second = self.source_norm, self.attention_norms.before
        if first is None or second is None:
            return first is second
        return first.weight is second.weight and first.bias is second.bias and first[2:] == second[2:]

    @property
    def transforms_heads(self) -> bool:
        return not (self.rope is None and self.query_norm is None and self.key_norm is None)

    @property
    def post_attention_flops(self) -> int:
        """FLOPs per token of the output projection and the MLP."""
        layers = [self.output, *(self.mlp or ())[:3]]
        return 2 * sum(layer.weight.numel() for layer in layers if layer is not None)

    def count_key_flops(self, key_count: int) -> int:
        return key_count * 4 * self.width * self.key_width

    def count_query_flops(self, query_count: int, key_count: int) -> int:
        """Return the block's matmul FLOPs without the key and value projections."""
        return query_count * (2 * self.query_width * (self.width + 2 * key_count) + self.post_attention_flops)

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale


class DenseKV(NamedTuple):
    key: Tensor  # [..., keys, key_heads, head_dim]
    value: Tensor  # same shape

    @property
    def length(self) -> int:
        return self.key.shape[-3]

    def map(self, function: Callable[[Tensor], Tensor]) -> "DenseKV":
        return DenseKV(function(self.key), function(self.value))

    def select(self, index: Any) -> "DenseKV":
        return DenseKV(self.key[index], self.value[index])

    def to_dense(self, dtype: torch.dtype) -> "DenseKV":
        has_dtype = self.key.dtype == self.value.dtype == dtype
        return self if has_dtype else self.map(lambda tensor: tensor.to(dtype))

    def quantize(self) -> "QuantizedKV":
        (key, key_scale), (value, value_scale) = _quantize(self.key), _quantize(self.value)
        return QuantizedKV(key, value, key_scale, value_scale)


class Projections(NamedTuple):
    query: Tensor  # [..., tokens, heads, head_dim]
    key: Tensor  # [..., tokens, key_heads, head_dim]
    value: Tensor  # same shape


class QuantizedKV(NamedTuple):
    """Int8 keys and values. Scales are per channel, so attention can apply them to its queries and outputs."""

    key: Tensor  # [..., keys, key_heads, head_dim] of int8
    value: Tensor  # same shape
    key_scale: Tensor  # [..., 1, key_heads, head_dim]
    value_scale: Tensor  # same shape

    @property
    def length(self) -> int:
        return self.key.shape[-3]

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedKV":
        return QuantizedKV._make(map(function, self))

    def select(self, index: Any) -> "QuantizedKV":
        return self.map(lambda tensor: tensor[index])

    def to_dense(self, dtype: torch.dtype) -> DenseKV:
        return DenseKV(decode_int8(self.key, self.key_scale, dtype), decode_int8(self.value, self.value_scale, dtype))


class EightBitKV(NamedTuple):
    """The operands of 8-bit attention, at head dim 64. Keys are centered, which changes no softmax.

    `value` holds e4m3 codes in the order in which the tensor cores read them. Each block of `VALUE_BLOCK` keys is
    transposed with its channels, and key `8 * j + 2 * t + e` of each 16 is at position `4 * t + 2 * j + e`.
    """

    key: Tensor  # [..., keys, key_heads, 64] of int8
    value: Tensor  # [..., keys padded to VALUE_PADDING, key_heads, 64] of uint8
    key_scale: Tensor  # [..., 1, key_heads, 64]
    value_scale: Tensor  # same shape
    value_mean: Tensor  # same shape

    @classmethod
    def allocate(cls, empty: Callable[..., Tensor], shape: Sequence[int]) -> "EightBitKV":
        *batch, keys, heads, head_dim = shape
        value = empty(*batch, keys + -keys % VALUE_PADDING, heads, head_dim, dtype=torch.uint8)
        terms = (empty(*batch, 1, heads, head_dim, dtype=torch.float32) for _ in range(3))
        return cls(empty(*shape, dtype=torch.int8), value, *terms)

    @property
    def length(self) -> int:
        return self.key.shape[-3]

    def map(self, function: Callable[[Tensor], Tensor]) -> "EightBitKV":
        return EightBitKV._make(map(function, self))

    def select(self, index: Any) -> "EightBitKV":
        return self.map(lambda tensor: tensor[index])

    def to_dense(self, dtype: torch.dtype) -> DenseKV:
        key = decode_int8(self.key, self.key_scale, dtype)
        return DenseKV(key, decode_values(self.value, self.value_scale, self.value_mean, self.length, dtype))


def decode_int8(codes: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.to(torch.promote_types(dtype, torch.float32)).mul_(scale).to(dtype)


def decode_values(codes: Tensor, scale: Tensor, mean: Tensor, key_count: int, dtype: torch.dtype) -> Tensor:
    """Return the values of an `EightBitKV` as `[..., key_count, key_heads, 64]`."""
    blocks = codes.unflatten(-3, (-1, VALUE_BLOCK)).transpose(-3, -1)  # [..., blocks, positions, heads, 64]
    codes = blocks.unflatten(-3, (-1, 4, 2, 2)).transpose(-5, -4).flatten(-7, -3)[..., :key_count, :, :]
    value = codes.contiguous().view(torch.float8_e4m3fn).to(torch.promote_types(dtype, torch.float32))
    return value.mul_(scale).add_(mean).to(dtype)


KVCache = DenseKV | QuantizedKV | EightBitKV


def _quantize(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 values and per-channel scales that map the absolute maximum over the keys to 127."""
    scale = tensor.abs().amax(-3, keepdim=True).float().div_(127).clamp_(min=torch.finfo(torch.float32).tiny)
    return (tensor / scale).round_().to(torch.int8), scale


def select_first_heads[Cache: (DenseKV, KVCache)](kv: Cache, key_heads: int | None) -> Cache:
    return kv.select((..., slice(key_heads), slice(None)))


def split_linear(packed: Linear, sizes: list[int]) -> list[Linear]:
    """Return views of the projections stacked in `packed`, with output sizes `sizes`."""
    biases = [None] * len(sizes) if packed.bias is None else packed.bias.split_with_sizes(sizes)
    return [Linear(*fields) for fields in zip(packed.weight.split_with_sizes(sizes), biases, strict=True)]
