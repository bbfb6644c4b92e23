"""Seeded random arguments of a step, for self-testing or autotuning one specialization of its kernel.

A call's real values may be NaN, constant, or too few to fill a tile. A sample keeps what selects the kernel's code:
the layers' structure, the dtypes, the alignment, and each length's size class.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tfm_kernels.kernel import Kernel
from tfm_kernels.layers import Block, DenseKV, EightBitKV, KVCache, Linear, Mlp, QuantizedKV, QueryScaling, Rope
from tfm_kernels.specs import flatten_spec, map_spec

MULTI_TILE_TOKENS = 300  # spans more than two tiles of any size, and ends in a partial tile
LONG_KEYS = 2200
TIMED_TOKENS = {"cpu": 2048, "cuda": 24_576}
TIMED_ELEMENTS = 2**24  # of a tokenwise kernel's tokens
INT8_STD = 24  # of int8 keys and values
MAX_SAMPLE_WIDTH = 272  # the CPU kernels' code is the same for every width
_HEAD_ARGUMENTS = ("q", "kv", "attention_output", "heads", "attention_grad", "heads_grad", "value_grad")


def _bucket_length(length: int) -> int:
    """Return the representative of all lengths that select the same kernel as `length`."""
    if length <= 16:
        return 4 if length <= 4 else 16
    return MULTI_TILE_TOKENS


def _bucket_key_count(key_count: int) -> int:
    return key_count if key_count == 128 else LONG_KEYS if key_count >= 2048 else MULTI_TILE_TOKENS


def _get_token_dim(name: str) -> int:
    return -3 if name in _HEAD_ARGUMENTS else -2


def _reset_softmax_scale(arguments: dict[str, Any]) -> dict[str, Any]:
    """Replace the softmax scale with its default. It is a run-time value, so it selects no code."""
    result = dict(arguments)
    if "scale" in result:
        result["scale"] = result["q"].shape[-1] ** -0.5
    if "block" in result and result["block"].softmax_scale is not None:
        result["block"] = result["block"]._replace(softmax_scale=None)
    return result


def describe_specialization(arguments: dict[str, Any], with_alignment: bool) -> tuple[Any, ...]:
    """Return what a kernel's code may depend on. Table sizes enter only by their size class."""
    fields: list[Any] = []
    for name, value in _reset_softmax_scale(arguments).items():
        if name == "key_counts":
            fields.append(value is not None and value.dtype)
        elif name == "fewer_heads":
            fields.append(value is not None)
        elif isinstance(value, Tensor | KVCache):
            for tensor in [value] if isinstance(value, Tensor) else value[:2]:
                dim = _get_token_dim(name)
                length = _bucket_key_count(tensor.shape[dim]) if name == "kv" else _bucket_length(tensor.shape[dim])
                fields += [tensor.dtype, length, tensor.shape[dim + 1 :], tensor.stride(-1) == 1]
                if with_alignment:
                    fields.append(math.gcd(16, tensor.storage_offset(), *tensor.stride()[:-1]))
        else:
            fields.append(flatten_spec(value).layout if isinstance(value, tuple) else value)
    return tuple(fields)


class InputGenerator:
    def __init__(self, device: torch.device, seed: int, for_timing: bool = False) -> None:
        self.device = device
        self.for_timing = for_timing
        self.generator = torch.Generator("cpu").manual_seed(seed)
        self.size_map: dict[int, int] = {}  # original size -> sample size, for a wide block

    def _sample_normal(self, shape: list[int], dtype: torch.dtype, std: float = 1.0, mean: float = 0.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu") * std + mean
        return values.to(self.device, dtype)

    def _map_sizes(self, shape: torch.Size) -> list[int]:
        return [self.size_map.get(size, size) for size in shape]

    def _sample_spec(self, spec: Any, memo: dict[int, Tensor]) -> Any:
        return map_spec(functools.partial(self._sample_layer, memo=memo), spec, (Rope, Linear, QueryScaling))

    def _sample_layer(self, layer: Any, memo: dict[int, Tensor]) -> Any:
        """Return `layer` with random weights. `memo` preserves weight sharing."""
        if isinstance(layer, Rope):
            return layer._replace(inv_freq=self._sample_normal([len(layer.inv_freq)], layer.inv_freq.dtype, 0.02).abs())
        if isinstance(layer, Linear):
            outputs, inputs = self._map_sizes(layer.weight.shape)
            bias = None if layer.bias is None else self._sample_normal([outputs], layer.bias.dtype, 0.3)
            return Linear(self._sample_normal([outputs, inputs], layer.weight.dtype, inputs**-0.5), bias)
        if isinstance(layer, QueryScaling) and isinstance(layer.scale, Tensor):
            slopes = self._sample_normal(self._map_sizes(layer.scale.shape), layer.scale.dtype, 0.05, mean=0.2)
            return QueryScaling(slopes, self._sample_spec(layer.gate, memo))
        if isinstance(layer, QueryScaling) and isinstance(layer.scale, Mlp):
            # Its input is log(key count), about 6. A very peaked softmax would make the comparison unstable.
            scale, gate = self._sample_spec(layer.scale, memo), self._sample_spec(layer.gate, memo)
            return QueryScaling(scale._replace(up=scale.up._replace(weight=scale.up.weight / 4)), gate)
        if isinstance(layer, Tensor):
            return memo.setdefault(
                id(layer), self._sample_normal(self._map_sizes(layer.shape), layer.dtype, 0.3, mean=1.0)
            )
        return layer

    def _shrink_widths(self, block: Block) -> None:
        """Reduce the residual and MLP widths to `MAX_SAMPLE_WIDTH`, unless they equal an attention size."""
        attention_sizes = (block.query_width, block.key_width, block.head_dim, block.heads)
        sizes = (block.width, *([] if block.mlp is None else [block.mlp.hidden]))
        if block.width > MAX_SAMPLE_WIDTH:
            self.size_map = {size: MAX_SAMPLE_WIDTH for size in sizes if size not in attention_sizes}

    def _sample_like(self, original: Tensor, shape: list[int]) -> Tensor:
        """Return a dense random tensor of `shape`, with the dimension order and alignment of `original`."""
        strides, extent = [0] * len(shape), 1
        for dim in sorted(range(original.ndim), key=lambda dim: (original.stride(dim), -dim)):
            is_innermost = extent == 1 and original.stride(dim) == 1
            strides[dim] = 1 if is_innermost else extent + (original.stride(dim) - extent) % 16
            extent = strides[dim] * shape[dim]
        offset = int(original.storage_offset()) % 16
        std = INT8_STD if original.dtype == torch.int8 else 1
        return self._sample_normal([offset + extent], original.dtype, std).as_strided(shape, strides, offset)

    def _sample_eight_bit_kv(self, key: Tensor) -> EightBitKV:
        kv = EightBitKV.allocate(lambda *shape, dtype: key.new_empty(shape, dtype=dtype), key.shape)
        values = self._sample_normal(list(kv.value.shape), torch.float8_e4m3fn, INT8_STD)
        scales = [self._sample_normal(list(x.shape), x.dtype, 0.3, mean=1.0) / INT8_STD for x in kv[2:]]
        return EightBitKV(key, values.view(torch.uint8), *scales)

    def _sample_kv(self, original: KVCache, create_like: Callable[[Tensor], Tensor]) -> KVCache:
        key, value = create_like(original.key), create_like(original.value)
        if isinstance(original, DenseKV):
            return DenseKV(key, value)
        if isinstance(original, EightBitKV):
            return self._sample_eight_bit_kv(key)
        shape = [*key.shape[:-3], 1, *key.shape[-2:]]
        key_scale, value_scale = (self._sample_normal(shape, x.dtype, 0.3, mean=1.0) / INT8_STD for x in original[2:])
        return QuantizedKV(key, value, key_scale, value_scale)

    def create_arguments(self, arguments: dict[str, Any], kernel: Kernel) -> dict[str, Any]:
        arguments = _reset_softmax_scale(arguments)
        if "block" in arguments and kernel.takes_any_width and not self.for_timing:
            self._shrink_widths(arguments["block"])
        tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor) and name != "key_counts"}
        if "kv" in arguments:
            tensors["kv"] = arguments["kv"].key
        lengths = {}
        for name, tensor in tensors.items():
            length = tensor.shape[_get_token_dim(name)]
            if self.for_timing:
                lengths[name] = TIMED_TOKENS[self.device.type] if length > 512 else length
            elif kernel.packs_sequences:
                lengths[name] = length if length <= 128 else MULTI_TILE_TOKENS
            else:
                lengths[name] = _bucket_key_count(length) if name in ("kv", "cells") else _bucket_length(length)
        token_count = TIMED_TOKENS[self.device.type] if self.for_timing else MULTI_TILE_TOKENS
        sequence_count = min(64, math.ceil(token_count / max(lengths.values()))) + (not self.for_timing)
        if self.for_timing and kernel.is_tokenwise:
            name, tokens = next(iter(tensors.items()))
            sequence_count = math.ceil(TIMED_ELEMENTS / (lengths[name] * tokens.shape[-1]))

        def create_like(name: str, tensor: Tensor) -> Tensor:
            dim = _get_token_dim(name)
            batch_dims = tensor.ndim + dim
            batch = [1] * (batch_dims - 1) + [sequence_count] if batch_dims else []
            return self._sample_like(tensor, [*batch, lengths[name], *self._map_sizes(tensor.shape[dim + 1 :])])

        sample: dict[str, Any] = {}
        for name, value in arguments.items():
            if name == "kv":
                sample[name] = self._sample_kv(value, lambda tensor: create_like("kv", tensor))
            elif name in tensors:
                sample[name] = create_like(name, value)
            elif name != "key_counts" or value is None:
                sample[name] = self._sample_spec(value, {})
        if (counts := arguments.get("key_counts")) is not None:
            name = "kv" if "kv" in sample else "source"
            batch = sample["kv"].key.shape[:-3] if name == "kv" else sample[name].shape[:-2]
            sample["key_counts"] = torch.linspace(lengths[name], 1, batch.numel()).view(batch).to(counts)
        return sample
