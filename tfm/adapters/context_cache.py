"""Caches a context's keys and values when a library's network gets the same context rows a second time.

An entry is found by a checksum of the context rows and labels, and is used only while the network's modules and the
checksum of its weights are unchanged. All entries in the process share one budget.
"""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tfm import engine
from tfm.adapters import registry, routing
from tfm.adapters.eight_bit_cache import EightBitTensor
from tfm.adapters.source_guard import get_module_name
from tfm.engine import Backend, memory, modes, routes, settings
from tfm.engine.lru_cache import LruCache
from tfm.runtime import extraction
from tfm.runtime.extraction import UnsupportedModuleError, get_original_class, require
from tfm.runtime.spec_cache import cache_spec
from tfm.runtime.weight_identity import Weights
from tfm_kernels.fallback import Cause
from tfm_kernels.specs import FlatSpec, flatten_spec

MAX_CONTEXT_COUNT = 256  # for one network; each ensemble member has its own
MIN_CACHE_TO_TABLE_RATIO = 16  # in bytes; a table that is too large by this bound is not even hashed
TRACE_NAME = "cached context"


class ContextCall(NamedTuple):
    """One call of a network on context rows and query rows. No query row may affect the context."""

    context: tuple[Tensor, Tensor]  # the rows and their labels
    options: Hashable  # all else that the cache depends on
    estimate_bytes: Callable[[], int | None]  # of the cache, or None if this context cannot be cached
    run: Callable[[], Any]
    run_and_fill: Callable[[], tuple[Any, Any]]  # returns the output and the library's cache
    run_on_cache: Callable[[Any], Any]


@dataclass(eq=False)
class _Entry:
    last_use: int
    cache: Any = None
    byte_count: int = 0
    device: torch.device | None = None
    spec: Any = None  # a weak reference, which dies when a module changes; for a device copy, to its source
    checksum: Any = None


@dataclass
class _NetworkState:
    entries: LruCache = field(default_factory=lambda: LruCache(MAX_CONTEXT_COUNT))
    filled: weakref.WeakSet[_Entry] = field(default_factory=weakref.WeakSet)
    hit_count: int = 0


_states: weakref.WeakKeyDictionary[nn.Module, _NetworkState] = weakref.WeakKeyDictionary()
_clock = itertools.count()
_lock = threading.RLock()


def _get_filled_entries() -> list[_Entry]:
    return [entry for state in list(_states.values()) for entry in state.filled if entry.cache is not None]


def clear() -> bool:
    """Free every cached context, and return whether there was one."""
    with _lock:
        entries = _get_filled_entries()
        for entry in entries:
            entry.cache = None
    return bool(entries)


memory.cache_clearers.append(clear)


def invalidate(network: Any) -> None:
    with _lock:
        _states.pop(network, None)


def get_statistics(networks: list[nn.Module]) -> dict[str, int]:
    with _lock:
        states = [_states[network] for network in networks if isinstance(network, Hashable) and network in _states]
        sizes = [entry.byte_count for state in states for entry in state.filled if entry.cache is not None]
    return {"count": len(sizes), "bytes": sum(sizes), "hits": sum(state.hit_count for state in states)}


@cache_spec
def _extract_weights(network: nn.Module) -> Weights:
    """Refuse a network with a user's hook or code, which must go on seeing the context rows."""
    packages = {"torch", *(adapter.package for adapter in registry.find_adapters(type(network)))}
    for module in network.modules():
        cls = get_original_class(module)
        is_known = {cls.__module__.partition(".")[0], get_module_name(cls.forward).partition(".")[0]} <= packages
        require(is_known, Cause.UNKNOWN_MODULE, cls.__name__, "its library's")
        overridden = [name for name in extraction.find_own_attributes(module) if callable(getattr(cls, name, None))]
        require(
            not [name for name in overridden if not name.startswith("__")], Cause.OVERRIDDEN, cls.__name__, "method"
        )
        require(not (module._forward_hooks or module._forward_pre_hooks), Cause.FORWARD_HOOK, f"a {cls.__name__}")
        require(not module.training, Cause.DROPOUT)
    device = extraction.get_first_weight(network).device
    tensors = [x for x in extraction.find_module_tensors(network) if x.device == device and x.numel()]
    return Weights((), (), tuple(tensors))


def _find_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield from value.fields if isinstance(value, EightBitTensor) else (value,)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_tensors(item)
    elif hasattr(value, "__dict__"):
        yield from _find_tensors(vars(value))


def _count_bytes(cache: Any) -> int:
    storages = [tensor.untyped_storage() for tensor in _find_tensors(cache)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _evict_until_fits(byte_count: int, device: torch.device, used_before: int) -> bool:
    """Evict in LRU order, and return whether `byte_count` then fits.

    Only entries last used before `used_before` are evicted. Else the members of an ensemble that exceeds the budget
    would evict each other in turn, and none would ever hit.
    """
    entries = sorted((x for x in _get_filled_entries() if x.device == device), key=lambda entry: entry.last_use)
    budget = memory.get_memory_limit(device, torch.float32, token_count=2**40)  # as for the largest job
    if byte_count + sum(entry.byte_count for entry in entries if entry.last_use >= used_before) > budget:
        return False
    while byte_count + sum(entry.byte_count for entry in entries) > budget:
        entries.pop(0).cache = None
    return True


def share_weight_checksums(predict: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate an estimator's prediction, so that its ensemble members share one checksum."""

    @functools.wraps(predict)
    def method(estimator: Any, *args: Any, **kwargs: Any) -> Any:
        # A user's subclass may change the weights between two network calls.
        is_library_class = get_original_class(estimator).__module__.partition(".")[0] in registry.get_packages()
        with settings.override("weight_checksums", {} if is_library_class else None):
            return predict(estimator, *args, **kwargs)

    return method


def _get_checksum(backend: Backend, weights: FlatSpec) -> Tensor:
    checksums = {} if settings.current.weight_checksums is None else settings.current.weight_checksums
    if weights not in checksums:
        checksums[weights] = backend.checksum(weights.spec)
    return checksums[weights]


def _run_repeated_call(network: nn.Module, call: ContextCall, backend: Backend, state: Any, entry: _Entry) -> Any:
    previous_use, entry.last_use = entry.last_use, next(_clock)
    try:
        extraction.require_no_global_hooks()
        extraction.require_original_methods(network)
        weights = _extract_weights(network).tensors
    except UnsupportedModuleError:
        entry.cache = None
        return call.run()
    spec = flatten_spec(weights)
    with _lock:
        cache, expected = entry.cache, entry.checksum
        is_same_network = cache is not None and entry.spec() is spec
    if is_same_network and torch.equal(_get_checksum(backend, spec), expected):
        state.hit_count += 1
        settings.count_step(TRACE_NAME)
        return call.run_on_cache(cache)
    entry.cache = cache = None
    byte_count = call.estimate_bytes()
    with _lock:
        fits = byte_count is not None and _evict_until_fits(byte_count, backend.device, previous_use)
    if not fits:
        return call.run()
    checksum = _get_checksum(backend, spec)
    output, cache = call.run_and_fill()
    with _lock:
        if _evict_until_fits(byte_count := _count_bytes(cache), backend.device, previous_use):
            entry.cache, entry.byte_count, entry.device = cache, byte_count, backend.device
            entry.spec, entry.checksum = weakref.ref(spec), checksum
            state.filled.add(entry)
    return output


def can_keep() -> bool:
    """Return whether the settings let this call keep a context for the next."""
    if torch.compiler.is_compiling():
        return False
    return settings.current.reuses_contexts and os.environ.get("TFM_CONTEXT_CACHE") != "0" and routing.can_route()


def is_enabled() -> bool:
    return can_keep() and not (torch.is_grad_enabled() or modes.find_interception())


def _get_entry(network: nn.Module, key: Hashable) -> tuple[_NetworkState, _Entry, bool]:
    """Return the network's state, the entry for `key`, and whether that is new."""
    with _lock:
        state = _states.setdefault(network, _NetworkState())
        entries = state.entries.get_entry(key)
        if is_new := not entries:
            entries.append(_Entry(next(_clock)))
        return state, entries[0], is_new


def _drop_cache(reference: weakref.ref[_Entry], _: object) -> None:
    if (entry := reference()) is not None:
        entry.cache = None


def get_device_copy(model: nn.Module, cache: Any, device: torch.device) -> Any:
    """Return a library's immutable `cache` on `device`, from its second use on and if it fits. Else return `cache`."""
    state, entry, _ = _get_entry(model, (id(cache), device))
    with _lock:
        previous_use, entry.last_use = entry.last_use, next(_clock)
        if entry.spec is None or entry.spec() is not cache:
            entry.spec = weakref.ref(cache, functools.partial(_drop_cache, weakref.ref(entry)))
            return cache
        if entry.cache is not None:
            state.hit_count += 1
            return entry.cache
        byte_count = sum(tensor.nbytes for tensor in _find_tensors(cache) if tensor.device != device)
        if byte_count == 0 or not _evict_until_fits(byte_count, device, previous_use):
            return cache
        with contextlib.suppress(torch.OutOfMemoryError):
            entry.cache = modes.create_writable(functools.partial(cache.to, device))
            entry.byte_count, entry.device = byte_count, device
            state.filled.add(entry)
        return cache if entry.cache is None else entry.cache


def run_with_cache(network: nn.Module, call: ContextCall) -> Any:
    """Run `call`: plainly the first time, filling a cache the second time, and on that cache from then on."""
    weight, (x, y) = extraction.get_first_weight(network), call.context
    device, dtype = weight.device, modes.get_compute_dtype(weight)
    limit = settings.current.memory_limit or memory.DEFAULT_LIMIT
    is_readable = all(type(t) is Tensor and t.device == device and modes.can_read_values(t) for t in call.context)
    if not is_readable or routes.check_device_type(device) or not 0 < x.nbytes * MIN_CACHE_TO_TABLE_RATIO <= limit:
        return call.run()
    backend = engine.create_backend(routes.find_route(device, dtype), device, dtype)
    checksum = backend.checksum(tuple(t.resolve_neg().contiguous() for t in call.context)).cpu().numpy().tobytes()
    precision = dtype, torch.backends.cuda.matmul.fp32_precision, backend.attention_precision
    key = x.shape, x.dtype, y.shape, y.dtype, checksum, call.options, backend.name, precision
    state, entry, is_new = _get_entry(network, key)
    try:
        return call.run() if is_new else _run_repeated_call(network, call, backend, state, entry)
    except torch.OutOfMemoryError:
        if not clear() and is_new:
            raise
    return call.run()  # outside the handler, whose traceback holds the failed call's tensors
