"""Tracks network and ensemble calls, for progress reports and memory estimates.

No result depends on this, so it needs no source guards.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn

from tfm.adapters import lookup, registry, routing
from tfm.adapters.library import Roles
from tfm.adapters.memory_profiles import MemoryProfile, estimate_cache_bytes
from tfm.engine import Backend, modes, settings
from tfm.engine.memory import DEFAULT_LIMIT, require_memory
from tfm.runtime import InducedLayer, progress
from tfm.runtime.extraction import UnsupportedModuleError, get_first_weight, get_original_class
from tfm.runtime.flop_model import FlopModel
from tfm.runtime.shapes import Shape

MIN_CHECKED_CELLS = 2**15  # the cache of a smaller call is too small to matter


class NetworkCall(NamedTuple):
    network: nn.Module
    shape: Shape
    fills_cache: bool
    dtype: torch.dtype


_JOB_METHODS = ("fit", "forward", "predict", "predict_proba", "predict_logits", "predict_raw_logits")
_API_CHANGE_ERRORS = (AttributeError, LookupError, StopIteration, TypeError, ValueError)


def get_memory_profile(network: nn.Module) -> MemoryProfile:
    return registry.find_entry(type(network), "networks").memory_profile


def _extract_spec(module: nn.Module) -> Any:
    patch: Any = lookup.find_patch(get_original_class(module))
    return patch.extract_spec(module)


@torch.no_grad()
def create_flop_model(network: nn.Module) -> FlopModel:
    """Return an empty model for unknown blocks."""
    try:
        if (spec := lookup.extract_whole_network(network)) is not None:
            return FlopModel.from_network(spec)
        roles: Roles = registry.find_entry(type(network), "networks").get_roles(network)
        columns = tuple(InducedLayer(points, *map(_extract_spec, blocks)) for points, *blocks in roles.column_layers)
        rows, icl, two_way = (tuple(map(_extract_spec, blocks)) for blocks in roles[2:])
    except (UnsupportedModuleError, ImportError, *_API_CHANGE_ERRORS):
        return FlopModel()
    return FlopModel(columns, roles.cls_token_count, rows, icl, two_way, trims_last_layer=False)


def record_network_calls() -> AbstractContextManager[list[NetworkCall]]:
    return settings.override("network_calls", [])


def require_cache_memory(call: NetworkCall) -> None:
    """Raise if the KV cache of `call` alone exceeds the free memory."""
    device, profile = get_first_weight(call.network).device, get_memory_profile(call.network)
    backend = Backend(device, call.dtype, DEFAULT_LIMIT)
    require_memory(device, estimate_cache_bytes(backend, profile, create_flop_model(call.network), call.shape))


def _wrap_call(original_method: Callable[..., Any], measure: Callable[..., tuple[Shape, bool]]) -> Callable[..., Any]:
    @functools.wraps(original_method)
    def method(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original_method(network, *args, **kwargs)
        try:
            shape, fills_cache = measure(network, *args, **kwargs)
        except _API_CHANGE_ERRORS:
            return original_method(network, *args, **kwargs)
        is_large_fit = fills_cache and shape.cells >= MIN_CHECKED_CELLS and routing.can_route()
        if not is_large_fit and settings.current.network_calls is None and not progress.is_enabled():
            return original_method(network, *args, **kwargs)
        weight = get_first_weight(network)
        call = NetworkCall(network, shape, fills_cache, modes.get_compute_dtype(weight))
        if is_large_fit and weight.is_cpu:  # Linux would kill the process; on a GPU the library may offload its cache
            require_cache_memory(call)
        if settings.current.network_calls is not None:
            settings.current.network_calls.append(call)
        with progress.track_network_call(create_flop_model(network), shape) if progress.is_enabled() else nullcontext():
            return original_method(network, *args, **kwargs)

    return method


def _wrap_job(original_method: Callable[..., Any], name: str, count_members: Callable[..., int]) -> Callable[..., Any]:
    @functools.wraps(original_method)
    def method(ensemble: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not progress.is_enabled():
            return original_method(ensemble, *args, **kwargs)

        def get_member_count() -> int:
            try:
                return int(count_members(ensemble, name, kwargs))
            except _API_CHANGE_ERRORS:
                return 1

        shape: Any = getattr(args[0], "shape", ()) if args and name.startswith("predict") else ()
        with progress.track_job(get_member_count, query_rows=shape[-2] if len(shape) > 1 else 0):
            return original_method(ensemble, *args, **kwargs)

    return method


def wrap_observed_methods(cls: type, methods: dict[str, Any], get_method: Callable[[str], Any]) -> dict[str, Any]:
    """Return `methods` plus wrappers that track the network calls and ensemble jobs of `cls`."""
    wrapped = dict(methods)
    network, count_members = registry.find_entry(cls, "networks"), registry.find_entry(cls, "ensembles")
    for name, measure in network.methods.items() if network else ():
        if hasattr(cls, name):
            wrapped[name] = _wrap_call(methods.get(name) or get_method(name), measure)
    for name in _JOB_METHODS if count_members else ():
        if hasattr(cls, name):
            wrapped[name] = _wrap_job(methods.get(name) or get_method(name), name, count_members)
    return wrapped
