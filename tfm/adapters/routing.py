"""Method wrappers of patched classes. Each tries one depth (stage, block, single calls), then the next."""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tfm.adapters import single_calls
from tfm.adapters.eight_bit_cache import EightBitTensor
from tfm.adapters.patch_types import ModulePatch, require_same_code
from tfm.engine import diagnostics, modes, profitability, routes, settings
from tfm.engine.lru_cache import LruCache
from tfm.engine.plans import FELL_BACK
from tfm.runtime import extraction
from tfm.runtime.extraction import (
    UnsupportedModuleError,
    get_first_weight,
    require,
    require_no_fallback,
    require_no_global_hooks,
)
from tfm.runtime.spec_cache import call_differentiably
from tfm_kernels.fallback import Cause, FallbackReason

MAX_SKIPPED_SIZES = 256
RECHECK_INTERVAL = 16  # calls between retries of a skipped size, since the module's state may change

Outcome = FallbackReason | None  # None for a call that ran on tfm
outcomes: weakref.WeakKeyDictionary[Any, Counter[Outcome]] = weakref.WeakKeyDictionary()
single_outcomes: weakref.WeakKeyDictionary[Any, Counter[tuple[str, Outcome]]] = weakref.WeakKeyDictionary()
names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # within the accelerated object
# For each module, by the size key of a call below every threshold: the calls left to skip, and the reason.
_skip_counts: weakref.WeakKeyDictionary[Any, LruCache] = weakref.WeakKeyDictionary()


class _Fallback(NamedTuple):
    reason: FallbackReason | None


class _OutermostCall:
    """State of the outermost patched module's call, shared with its submodules."""

    def __init__(self, is_skipped: bool) -> None:
        self.is_skipped = is_skipped
        self.found_work = False
        self.skip_reason = FallbackReason(Cause.BELOW_THRESHOLD)


def _update_outermost_call(outcome: Outcome) -> None:
    """A call that is too small, or that needs gradients which no kernel gives, will be so again at the same size."""
    if (call := settings.current.outermost_call) is None:
        return
    if outcome is None or outcome.cause not in (Cause.BELOW_THRESHOLD, Cause.GRADIENTS):
        call.found_work = True
    elif outcome.cause is Cause.GRADIENTS:
        call.skip_reason = outcome


def _get_name(instance: Any) -> str:
    """Return the class and, in a model, the qualified name."""
    name = names.get(instance) if isinstance(instance, Hashable) else None
    return f"{type(instance).__name__} {diagnostics.mask_layer_indices(name)}" if name else type(instance).__name__


def _get_counter(counters: Any, instance: Any) -> Any:
    """An unhashable `instance` gets a temporary counter."""
    if type(instance).__hash__ is None:
        return Counter()
    counts = counters.get(instance)
    return counters.setdefault(instance, Counter()) if counts is None else counts


def _find_input_tensors(values: Iterable[Any], is_cache: bool = False) -> Iterator[Tensor]:
    """Yield the tensors in `values`, including those of KV cache entries but not those of modules."""
    for value in values:
        if isinstance(value, Tensor):
            yield from value.fields if type(value) is EightBitTensor and is_cache else (value,)
        elif value is None or isinstance(value, (int, nn.Module)):
            continue
        elif hasattr(value, "key") and hasattr(value, "value"):  # a cache entry
            yield from _find_input_tensors(value if isinstance(value, tuple) else (value.key, value.value), True)
        elif isinstance(value, (tuple, list)):
            yield from _find_input_tensors(value)


def _needs_gradients(module: nn.Module, values: tuple[Any, ...]) -> bool:
    if not torch.is_grad_enabled():
        return False
    caches = [value for cache in values if isinstance(cache, Mapping) for value in cache.values()]
    modules = [x for x in (module, *values) if isinstance(x, nn.Module)]
    tensors = itertools.chain(_find_input_tensors((values, caches)), *map(extraction.find_module_tensors, modules))
    return any(tensor.requires_grad for tensor in tensors)


def can_route() -> bool:
    """Return False under the reference backend, and under a compiler or tracer, which must see the original code."""
    return not (modes.is_traced() or settings.get_requested_backend() == "reference")


def require_patchable(patch: ModulePatch, module: nn.Module) -> None:
    require_no_fallback((patch.source_guard and patch.source_guard.check_source()) or modes.find_interception())
    require_same_code(module, patch.cls)
    extraction.require_original_methods(module)
    weight = get_first_weight(module)
    if weight is not None and not (weight.is_cpu or weight.is_cuda) and settings.get_requested_backend() == "auto":
        require_no_fallback(routes.check_device_type(weight.device))
    require_no_global_hooks()


def _get_size_key(value: Any) -> Any:
    """Return a hashable key of the tensor shapes and integers in `value`, which determine the cost of a call."""
    if isinstance(value, (tuple, list)):
        return tuple([_get_size_key(item) for item in value[:16]])
    if isinstance(value, Tensor):
        return None if value.is_nested else (value.shape, value.dtype, value.device)
    if isinstance(value, Mapping):
        values = list(value.values())
        return _get_size_key(values[:8] + values[8:][-8:])  # a cache ends with the keys of the context rows
    return value if type(value) is int else None


def _skip_small_sizes(routed_method: Callable[..., Any], original_method: Callable[..., Any]) -> Callable[..., Any]:
    """Bypass `routed_method` for sizes at which all work was below threshold. Routing costs a small model 10%."""

    @functools.wraps(original_method)
    def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original_method(instance, *args, **kwargs)
        outermost = settings.current.outermost_call
        if (outermost is not None and outermost.is_skipped) or not can_route():
            return original_method(instance, *args, **kwargs)
        # An estimator holds its context, so its arguments say nothing about the size of a call.
        is_hashable_module = isinstance(instance, nn.Module) and type(instance).__hash__ is not None
        if outermost is not None or not is_hashable_module or settings.get_requested_backend() != "auto":
            return routed_method(instance, *args, **kwargs)
        state = [x for x in (*vars(instance).values(), *instance._buffers.values()) if isinstance(x, Tensor)]
        cache = _skip_counts.get(instance) or _skip_counts.setdefault(instance, LruCache(MAX_SKIPPED_SIZES))
        active_modes = torch._C._is_any_autocast_enabled(), torch.is_grad_enabled()
        entry = cache.get_entry((active_modes, _get_size_key((args, kwargs, state))))
        call = _OutermostCall(is_skipped=bool(entry) and entry[0] > 0)
        try:
            settings.current.outermost_call = call
            if call.is_skipped:
                entry[0] -= 1
                _get_counter(single_outcomes, instance)["whole", entry[1]] += 1
                with diagnostics.label_fallback(entry[1]):
                    return original_method(instance, *args, **kwargs)
            result = routed_method(instance, *args, **kwargs)
            entry[:] = [0 if call.found_work else RECHECK_INTERVAL - 1, call.skip_reason]
            return result
        finally:
            settings.current.outermost_call = None

    return method


def wrap_with_router(original_method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `original_method` so that its large attention and linear calls run on tfm."""
    return _skip_small_sizes(_route_single_calls(original_method), original_method)


def _route_single_calls(original_method: Callable[..., Any]) -> Callable[..., Any]:
    def method(instance: Any, *args: Any, **kwargs: Any) -> Any:
        if single_calls.is_routing():
            return original_method(instance, *args, **kwargs)
        call = functools.partial(original_method, instance, *args, **kwargs)
        count_call = functools.partial(_count_single_call, instance, _get_counter(single_outcomes, instance))
        weight = get_first_weight(instance) if isinstance(instance, nn.Module) else None
        if isinstance(instance, nn.Module) and profitability.is_module_call_too_small((args, kwargs), weight):
            reason = FallbackReason(Cause.BELOW_THRESHOLD)
        elif weight is not None and modes.needs_gradients(weight):
            reason = FallbackReason(Cause.GRADIENTS)
        else:
            return single_calls.call_routed(count_call, call)
        handled_calls = settings.current.handled_calls
        with diagnostics.label_fallback(reason):
            result = call()
        if settings.current.handled_calls == handled_calls:  # else its blocks ran on tfm
            count_call("whole", reason)
        return result

    return method


def _count_single_call(instance: Any, counts: Counter[tuple[str, Outcome]], op_name: str, outcome: Outcome) -> None:
    counts[op_name, outcome] += 1
    if outcome is not None and counts[op_name, outcome] == 1:
        diagnostics.log_fallback(f"{'a' if op_name == 'whole' else op_name} call of {_get_name(instance)}", outcome)
    _update_outermost_call(outcome)


def _record_fallback(patch: ModulePatch, module: nn.Module, reason: FallbackReason) -> None:
    counts, backend = _get_counter(outcomes, module), settings.get_requested_backend()
    counts[reason] += 1
    if counts[reason] == 1:
        diagnostics.log_fallback(_get_name(module), reason)
    if reason.cause is not Cause.BELOW_THRESHOLD:
        settings.count_step(FELL_BACK)
    _update_outermost_call(reason)
    if backend in routes.KERNEL_BACKENDS and not patch.is_stage:
        raise RuntimeError(f"the {backend} backend cannot run a {type(module).__name__}: {reason}") from None
    if reason.cause is Cause.GRADIENTS and not module.training and counts[reason] == 1:
        message = "tfm records gradients, which is slower. For inference, call the model under torch.inference_mode()"
        diagnostics.warn_at_user_line(message, patch.cls.__module__.partition(".")[0])


def wrap_with_handler(patch: ModulePatch, original_method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """Return a method that calls the handler for `name`, and `original_method` if the call is unsupported."""
    handler = patch.handlers[name]
    fallback = _route_single_calls(original_method)

    def try_handler(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return the result, or a `_Fallback`."""
        values, can_train = (*args, *kwargs.values()), name in patch.training_handlers
        if handler is None and not (can_train and _needs_gradients(module, values)):
            return _Fallback(None)
        try:
            needs_gradients = handler is None or (patch.differentiable and _needs_gradients(module, values))
            require(not needs_gradients or can_train, Cause.GRADIENTS)
            require(all(map(modes.is_plain, _find_input_tensors(values))), Cause.TENSOR_TYPE)
            require_patchable(patch, module)
            if handler is None or needs_gradients:
                result = call_differentiably(functools.partial(patch.training_handlers[name], **kwargs), module, *args)
            else:
                result = handler(module, *args, **kwargs)
        except UnsupportedModuleError as error:
            _record_fallback(patch, module, error.reason)
            return _Fallback(error.reason)
        except torch.OutOfMemoryError:
            # On a GPU the library can offload, and retry in smaller batches. A stage has not modified its inputs.
            if not (patch.is_stage and get_first_weight(module).is_cuda):
                raise
            _record_fallback(patch, module, reason := FallbackReason(Cause.OUT_OF_MEMORY))
            return _Fallback(reason)
        _get_counter(outcomes, module)[None] += 1
        settings.current.handled_calls += 1
        _update_outermost_call(None)
        is_new_tensor = isinstance(result, Tensor) and not any(result is value for value in values)
        return modes.drop_view_base(result) if is_new_tensor else result

    def method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = single_calls.call_unrouted(try_handler, module, args, kwargs)
        if type(result) is not _Fallback:
            return result
        is_too_small = result.reason is not None and result.reason.cause is Cause.BELOW_THRESHOLD
        with diagnostics.label_fallback(result.reason):
            if patch.has_fast_path or is_too_small:  # then its single calls are too small too
                return single_calls.call_unrouted(functools.partial(original_method, module, *args, **kwargs))
            return fallback(module, *args, **kwargs)

    return _skip_small_sizes(method, original_method)
