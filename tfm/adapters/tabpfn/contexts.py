"""Runs repeated calls of a TabPFN network on the library's own KV cache, at full precision."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from tfm.adapters import context_cache, network_calls
from tfm.adapters.context_cache import ContextCall
from tfm.adapters.memory_profiles import estimate_cache_bytes
from tfm.adapters.patch_types import ScopePatch
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.tabpfn.cache_entries import quantize_returned_cache
from tfm.engine import Backend, modes
from tfm.engine.memory import DEFAULT_LIMIT
from tfm.runtime.shapes import Shape

MAX_CELL_VALUE = 1e15  # beyond it a column's variance can overflow, which makes the scaled column constant
FULL_PRECISION_FACTOR = 4  # the memory profiles describe the default int8 cache
_KNOWN_KEYWORDS = {"only_return_standard_out", "categorical_inds", "performance_options", "task_type"}


def _has_only_variable_columns(context: Tensor) -> bool:  # [context_rows, tables, columns]
    """v2 to v2.6 detect constant columns over all rows, so a query row can change how such a column is embedded."""
    is_finite = context.isfinite()
    minimum, maximum = (
        context.where(is_finite, MAX_CELL_VALUE).amin(0),
        context.where(is_finite, -MAX_CELL_VALUE).amax(0),
    )
    return bool(((minimum < maximum) & (maximum - minimum < MAX_CELL_VALUE)).all())


def _estimate_bytes(network: nn.Module, context: Tensor) -> int | None:
    flop_model, profile = network_calls.create_flop_model(network), network_calls.get_memory_profile(network)
    if not (flop_model.icl_blocks or (flop_model.two_way_layers and _has_only_variable_columns(context))):
        return None
    rows, tables, columns = context.shape
    shape = Shape(tables, rows, rows, -(-columns // getattr(network, "features_per_group", 1)))
    profile = profile._replace(cached_fraction=min(1, FULL_PRECISION_FACTOR * profile.cached_fraction))
    backend = Backend(context.device, modes.get_compute_dtype(context), DEFAULT_LIMIT)
    return estimate_cache_bytes(backend, profile, flop_model, shape)


def _is_plain_prediction(x: Any, y: Any, kwargs: dict[str, Any]) -> bool:
    options = kwargs.get("performance_options")
    if any(getattr(options, name, None) for name in ("enable_torch_compile", "kv_cache_dtype", "kv_cache_on_host")):
        return False
    has_known_keywords = kwargs.keys() <= _KNOWN_KEYWORDS and kwargs.get("only_return_standard_out", True)
    return has_known_keywords and type(x) is type(y) is Tensor and x.ndim == 3 and 1 < len(y) < len(x)


def _reuse_contexts(guard: SourceGuard, forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def method(network: nn.Module, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(forward, network, *args, **kwargs)
        if len(args) != 2 or not context_cache.is_enabled() or not _is_plain_prediction(*args, kwargs):
            return run()
        if guard.check_source() is not None:
            return run()
        (x, y), options = args, kwargs.get("performance_options")
        # The memory-saving factor changes with the query rows, and has no effect on the cache.
        options = options and dataclasses.replace(options, save_peak_memory_factor=None)
        call = ContextCall(
            context=(x[: len(y)], y),
            options=repr((options, kwargs.get("task_type"), kwargs.get("categorical_inds"))),
            estimate_bytes=functools.partial(_estimate_bytes, network, x[: len(y)]),
            run=run,
            run_and_fill=functools.partial(run, return_kv_cache=True),
            run_on_cache=lambda cache: forward(network, x[len(y) :], y, kv_cache=cache, x_is_test_only=True, **kwargs),
        )
        return context_cache.run_with_cache(network, call)

    return method


def create_patches(arch: ModuleType) -> list[ScopePatch]:
    """The guard covers all modules of the architecture, since any of them could mix query rows into the context."""
    classes = [x for x in vars(arch).values() if isinstance(x, type) and x.__module__ == arch.__name__]
    modules = [cls for cls in classes if issubclass(cls, nn.Module) and "forward" in vars(cls)]
    networks = [cls for cls in modules if "x_is_test_only" in inspect.signature(cls.forward).parameters]
    if not networks:
        return []
    names = qualify_names(arch, *(f"{cls.__name__}.forward" for cls in modules))
    guard = SourceGuard(__file__, names, feature="Contexts are not cached")
    decorators = {"forward": lambda forward: _reuse_contexts(guard, quantize_returned_cache(forward))}
    return [ScopePatch(("forward",), cls=cls, decorators=decorators) for cls in networks]
