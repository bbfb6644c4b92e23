"""Converts between tabpfn's KV cache entries and the kernels' formats."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from tabpfn.architectures import kv_cache
from tabpfn.architectures.kv_cache import KVCacheEntry
from torch import nn

from tfm.adapters import eight_bit_cache
from tfm.runtime.extraction import require
from tfm_kernels.fallback import Cause
from tfm_kernels.layers import KVCache, QuantizedKV


def _is_supported(entry: Any) -> bool:
    is_int8 = type(entry) is getattr(kv_cache, "QuantizedKVCacheEntry", None) and entry.key.dtype == torch.int8
    return is_int8 or type(entry) is KVCacheEntry


def require_supported_cache(entry: Any) -> None:
    require(entry is None or _is_supported(entry), Cause.QUANTIZED_CACHE)


def read_cache_entry(entry: Any) -> KVCache:
    if type(entry) is KVCacheEntry:
        return eight_bit_cache.read_entry(entry.key, entry.value)
    tables, _, key_heads, head_dim = entry.key.shape
    shape = (tables, 1, key_heads, head_dim)  # tabpfn has one scale per table, or one for all
    return QuantizedKV(entry.key, entry.value, entry.key_scale.expand(shape), entry.value_scale.expand(shape))


def quantize_returned_cache(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate a network's `forward`, so that a new cache is stored as 8-bit attention reads it."""

    @functools.wraps(forward)
    def method(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = forward(network, *args, **kwargs)
        is_new = kwargs.get("return_kv_cache") and kwargs.get("kv_cache") is None
        entries = result[1].kv if is_new and eight_bit_cache.is_requested() else {}
        for index, entry in entries.items():
            if _is_supported(entry):
                dense = read_cache_entry(entry).to_dense(getattr(entry, "key_scale", entry.key).dtype)
                stored = eight_bit_cache.quantize_entry(dense)
                entries[index] = entry if stored is None else KVCacheEntry(*stored)
        return result

    return method
