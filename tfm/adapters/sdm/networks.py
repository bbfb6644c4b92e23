"""sdm's networks with a KV cache: chunks of query rows, which are then independent, and caches in 8 bits."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sdm.cache import KVCacheEntry
from sdm.models.kumo.tabular.model import _KumoTabular
from sdm.models.tabfm.model import _TabFM
from sdm.models.tabiclv2.model import _TabICLv2
from torch import Tensor

from tfm.adapters import eight_bit_cache, routing
from tfm.adapters.patch_types import ScopePatch
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.runtime import library_calls
from tfm_kernels.layers import DenseKV

MAX_UNCHUNKED_ROWS = 256  # at any memory limit


def _chunk_query_rows(
    source_guard: SourceGuard, holds_cells: bool, forward: Callable[..., Tensor]
) -> Callable[..., Tensor]:
    @functools.wraps(forward)
    def method(network: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        cache = kwargs.get("cache")
        is_cached = cache is not None and cache.is_replaying and not torch.is_grad_enabled()
        if (
            not is_cached
            or x.shape[-2] <= MAX_UNCHUNKED_ROWS
            or not routing.can_route()
            or source_guard.check_source() is not None
        ):
            return forward(network, x, *args, **kwargs)
        cls_tokens = network.row_embedding.readout_token
        row_elements = cls_tokens.numel() + (x.shape[-1] * cls_tokens.shape[-1] if holds_cells else 0)
        chunks = library_calls.split_query_rows(x, cls_tokens, row_elements)
        return torch.cat([forward(network, rows, *args, **kwargs) for rows in chunks], dim=-2)

    return method


def _quantize_recorded_cache(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(forward)
    def method(network: Any, *args: Any, **kwargs: Any) -> Tensor:
        output, cache = forward(network, *args, **kwargs), kwargs.get("cache")
        if cache is None or not cache.is_recording or not eight_bit_cache.is_requested():
            return output
        for name, entry in list(cache.items()):
            is_dense = type(entry) is KVCacheEntry and type(entry.key) is type(entry.value) is Tensor
            if is_dense and (stored := eight_bit_cache.quantize_entry(DenseKV(entry.key, entry.value))):
                cache._record(name, KVCacheEntry(*stored), cache._dims.get(name, {}))
        return output

    return method


def _create_patch(cls: type, holds_cells: bool) -> ScopePatch:
    package = cls.__module__.removesuffix(".model")
    names = [
        *qualify_names(cls.__module__, f"{cls.__name__}.forward"),
        *qualify_names(f"{package}.row_embedding", "RowEmbedding.forward"),
        *qualify_names(f"{package}.icl", "ICLBlock.forward"),
    ]
    source_guard = SourceGuard(__file__, names)

    def decorate(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return _chunk_query_rows(source_guard, holds_cells, _quantize_recorded_cache(forward))

    return ScopePatch(("forward",), cls=cls, decorators={"forward": decorate}, source_guard=source_guard)


PATCHES = [
    _create_patch(_TabICLv2, holds_cells=False),
    _create_patch(_KumoTabular, holds_cells=True),
    _create_patch(_TabFM, holds_cells=True),
]
