"""An encoded context as named tensors. The names and layouts are part of the file format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tfm_kernels.layers import DenseKV, EightBitKV, KVCache, QuantizedKV

State = dict[str, Tensor]

_SUFFIXES = ("k", "v", "k_scale", "v_scale", "v_mean")  # of the fields of a `KVCache`


def _pack_layer(layer_name: str, layer: KVCache) -> State:
    return {f"{layer_name}.{suffix}": tensor for suffix, tensor in zip(_SUFFIXES, layer, strict=False)}


def _unpack_layer(state: State, name: str) -> KVCache:
    if f"{name}.k_scale" not in state:
        return DenseKV(state[f"{name}.k"], state[f"{name}.v"])
    cls = EightBitKV if f"{name}.v_mean" in state else QuantizedKV
    return cls._make(state[f"{name}.{suffix}"] for suffix in _SUFFIXES[: len(cls._fields)])


def pack_layers(prefix: str, layers: Sequence[KVCache]) -> State:
    return {
        name: x for index, layer in enumerate(layers) for name, x in _pack_layer(f"{prefix}.{index}", layer).items()
    }


def unpack_layers(state: State, prefix: str, count: int) -> list[Any]:
    return [_unpack_layer(state, f"{prefix}.{index}") for index in range(count)]


def get_format_version(state: State) -> int:
    """Return the lowest file version that holds `state`, so that earlier releases open what they can."""
    suffixes = {name.rpartition(".")[2] for name in state}
    return 3 if "v_mean" in suffixes else 2 if "k_scale" in suffixes else 1


def count_context_rows(state: State) -> int:
    return state["icl.0.k" if "icl.0.k" in state else "layer.0.k"].shape[-3]


def convert_state(state: State, dtype: torch.dtype) -> State:
    """Convert the keys and values to `dtype`, which may be int8. Statistics keep their dtype."""
    result = {name: tensor for name, tensor in state.items() if name.rpartition(".")[2] not in _SUFFIXES}
    for name in [name.removesuffix(".k") for name in state if name.endswith(".k")]:
        layer = _unpack_layer(state, name)
        if dtype != torch.int8:
            layer = layer.to_dense(dtype)
        elif isinstance(layer, DenseKV):
            layer = layer.quantize()
        result |= _pack_layer(name, layer)
    return result
