"""The patch types that adapters declare, and helpers for their handlers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tfm.adapters.source_guard import SourceGuard
from tfm.engine import Backend, modes, profitability, routes
from tfm.models import inputs
from tfm.runtime import Block, library_calls
from tfm.runtime.extraction import (
    UnsupportedModuleError,
    find_own_attributes,
    get_original_class,
    require,
    require_argument,
    require_unmodified,
)
from tfm_kernels.fallback import Cause

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_IGNORED_METHODS = {"peak_bytes_per_example", "extra_repr", "reset_parameters"}  # overrides that change no result


class ModulePatch(NamedTuple):
    """Methods of one library class that run on the runtime.

    A handler takes the method's arguments. To fall back to the original method, it raises `UnsupportedModuleError`
    before any side effect. A method whose handler is None runs its original code, unless a training handler applies.
    """

    cls: type
    handlers: Mapping[str, Callable[..., Any] | None]
    extract_spec: Callable[[Any], Any] | None  # for reports and estimates
    source_guard: SourceGuard | None = None  # the code that the handlers and `extract_spec` reimplement
    is_stage: bool = False  # its blocks have their own patches, so a fallback still runs on tfm
    differentiable: bool = True  # whether the original method can record gradients
    has_fast_path: bool = False  # a native one, which single-call routing would disable
    covered_by: type | None = None  # not patched inside a block of this class
    extract_attention_spec: Callable[[Any], Any] | None = None  # the part that runs fused if `extract_spec` refuses
    training_handlers: Mapping[str, Callable[..., Any]] = {}  # for calls that need gradients

    def matches_class(self, cls: type) -> bool:
        return issubclass(cls, self.cls)


class EstimatorPatch(NamedTuple):
    """A scikit-learn estimator whose internals are known, such as one that builds its networks itself."""

    class_name: str  # its own or a base's; importing the class may need packages that are not installed
    rebuild_methods: tuple[str, ...]  # methods after which the networks may be new
    get_network_slots: Callable[[Any], list[tuple[Any, Any]]]  # each `(container, key)` that holds one of its networks
    on_patch: Callable[[Any, bool], None] = lambda estimator, patched: None  # runs before patch and unpatch
    source_guard: SourceGuard | None = None  # the library code that stores the networks
    decorators: Mapping[str, Decorator] = {}  # by method name
    constructing_methods: tuple[str, ...] = ()  # within these, the library's new estimators are patched
    cls: type | None = None  # for a class that only other estimators construct

    def supports_class(self, cls: type) -> bool:
        return all(hasattr(cls, name) for name in self.rebuild_methods[:1]) and (
            self.source_guard is None or self.source_guard.check_source() is None
        )

    def matches_class(self, cls: type) -> bool:
        return any(base.__name__ == self.class_name for base in cls.__mro__)


class ScopePatch(NamedTuple):
    """Methods that run their original code, with single attention and linear calls routed to tfm."""

    methods: tuple[str, ...]
    builds_estimators: bool = False  # if so, they are patched on construction
    cls: type = object  # the class to match, when an adapter lists this patch
    decorators: Mapping[str, Decorator] = {}  # by method name
    source_guard: SourceGuard | None = None  # the library code that `decorators` rely on

    def matches_class(self, cls: type) -> bool:
        return issubclass(cls, self.cls)


AnyPatch = ModulePatch | EstimatorPatch | ScopePatch


@functools.cache
def _get_method_names(cls: type) -> set[str]:
    """Include inherited methods, except those of `nn.Module`."""
    members = [item for base in cls.__mro__ if base not in nn.Module.__mro__ for item in vars(base).items()]
    return {name for name, member in members if callable(member) and not name.startswith("__")} - _IGNORED_METHODS


def require_same_code(module: Any, cls: type) -> None:
    """Raise if a subclass or an instance attribute overrides a method of `cls`."""
    mro, methods = get_original_class(module).__mro__, _get_method_names(cls)
    for names in (find_own_attributes(module), *map(vars, mro[: mro.index(cls)])):
        if overridden := methods.intersection(names):
            raise UnsupportedModuleError(Cause.OVERRIDDEN, type(module).__name__, min(overridden))


def require_unmodified_methods(module: Any, cls: type) -> Any:
    """Like `require_unmodified`, for a class whose `forward` is split over several methods."""
    require_same_code(require_unmodified(module, cls), cls)
    return module


def require_compatible_input(weight: Tensor, x: Tensor) -> torch.dtype:
    """Return the compute dtype. Invalid inputs fall back, so that the library raises its own errors."""
    dtype = modes.get_compute_dtype(weight)
    require_argument(x.device == weight.device and not x.is_meta, "the input and the weights are on different devices")
    require_argument(
        modes.get_compute_dtype(x) == dtype and x.is_floating_point(), "the input and the weights differ in dtype"
    )
    return dtype


def create_call_backend(weight: Tensor, x: Tensor, token_count: int | None = None) -> Backend:
    dtype = require_compatible_input(weight, x)
    token_count = x.numel() // max(x.shape[-1], 1) if token_count is None else token_count
    device = x.device
    route = routes.enforce_route(routes.find_device_route(device, dtype))  # the router has checked inputs and modes
    return routes.create_backend(route, device, dtype, token_count)


def create_block_backend(block: Block, x: Tensor, key_count: int, returns_keys: bool = False) -> Backend:
    """Like `create_call_backend`, for a block whose tokens `x` each attend to `key_count` keys."""
    backend = create_call_backend(block.query.weight, x)
    backend.needs_graph = profitability.is_block_too_small(backend, block, x, key_count)
    require(not (backend.needs_graph and returns_keys), Cause.BELOW_THRESHOLD)
    return backend


def require_valid_labels(y: Tensor, class_count: int) -> None:
    """Fall back if a label in `y` is invalid. `class_count` is 0 for regression."""
    if not modes.is_capturing(y.device):
        require_argument(not inputs.find_invalid_labels(y, class_count).any(), "a label is invalid")
    elif class_count:  # capture forbids a sync, so assert on the device, as the library's embedding does
        torch._assert_async(~inputs.find_invalid_labels(y, class_count).any(), "a label is invalid")


def run_residual_block(backend: Backend, block: Block, x: Tensor, source: Tensor) -> Tensor:
    """Call `library_calls.run_block`, with the output strides that PyTorch gives the block's last residual sum."""
    keeps_strides = block.attention_norms.after is None and x.shape[:-2] == source.shape[:-2]
    is_permuted = keeps_strides and library_calls.is_permuted(x)
    out = library_calls.allocate_like_input(backend, block, x) if is_permuted else None
    return library_calls.run_block(backend, block, x, source, out)
