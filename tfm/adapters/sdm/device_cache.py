"""Keeps a fitted ensemble's caches on the GPU. sdm holds them in host memory, and uploads them in every `predict`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sdm.models.base.icl import ICLModel

from tfm.adapters import context_cache
from tfm.adapters.patch_types import ScopePatch
from tfm.adapters.source_guard import SourceGuard, qualify_names

_GUARD = SourceGuard(
    __file__,
    qualify_names(ICLModel.__module__, "ICLModel.predict"),
    feature="Caches are uploaded in each call",
    follows_calls=False,
)


def _reuse_uploads(prefetch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(prefetch)
    def method(model: Any, items: Sequence[Any], device: torch.device) -> Any:
        fitted = [] if model._cache is None else list(model._cache.values())
        is_fitted_cache = all(any(item is cache for cache in fitted) for item in items)
        if device.type != "cpu" and is_fitted_cache and context_cache.can_keep() and not _GUARD.check_source():
            items = [context_cache.get_device_copy(model, item, device) for item in items]
        return prefetch(model, items, device)

    return method


PATCH = ScopePatch(("forward",), cls=ICLModel, decorators={"_prefetch": _reuse_uploads})
