"""Caches a spec while its modules are unchanged.

Extracting a block takes longer than running it on one row. A spec references the weights without copying them, so it
stays valid under in-place edits. Each call detects any other change by comparing a snapshot.
"""

import functools
from collections.abc import Callable
from operator import attrgetter, getitem, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards, dict_version

from tfm.engine import modes, settings
from tfm.runtime.extraction import require, require_no_backward_hooks
from tfm.runtime.networks import Encoder, InContextNetwork, Predictor, TwoWayNetwork
from tfm.runtime.weight_identity import Weights
from tfm_kernels.fallback import Cause
from tfm_kernels.layers import Block, Head
from tfm_kernels.specs import FlatSpec, find_parts, find_tensors, register_spec

_CACHE_ATTRIBUTE = "_tfm_spec_cache"
_get_forward = attrgetter("forward")
_BASE_CLASSES = set(nn.Module.__mro__)


def _register_specs(spec: Any) -> list[FlatSpec]:
    """Register the sub-specs that are step arguments, own CUDA graphs, or are checksummed."""
    blocks = find_parts(spec, Block)
    scalings = [block.scaling for block in blocks if block.scaling is not None]
    weights = [part.tensors for part in find_parts(spec, Weights)]
    stages: list[Any] = [part for cls in (InContextNetwork, TwoWayNetwork) for part in find_parts(spec, cls)]
    stages += [spec] if isinstance(spec, Encoder | Predictor) else []
    return [register_spec(part) for part in (*blocks, *scalings, *find_parts(spec, Head), *weights, *stages)]


class _Snapshot:
    """The attributes, hooks, classes and tensor metadata of `module`, `others` and their submodules.

    Kernels evict Python objects from the CPU cache, so the comparison touches few and loops in C. Nothing here
    references `module`, so reference counting alone frees it.
    """

    def __init__(self, module: nn.Module, others: list[nn.Module]) -> None:
        self.submodules = [*list(module.modules())[1:], *(child for other in others for child in other.modules())]
        modules = [module, *self.submodules]
        self.classes = {type(child) for child in modules}
        # A method that is added to a class may override one that the spec reimplements.
        self.namespaces = [vars(base) for base in {x for cls in self.classes for x in cls.__mro__} - _BASE_CLASSES]
        members = [table for x in modules for table in (x._modules, x._parameters, x._buffers) if table]
        self.sequences = [x._modules for x in modules if isinstance(x, nn.Sequential | nn.ModuleList)]
        self.hooks = [table for x in self.submodules for table in (x._forward_hooks, x._forward_pre_hooks)]
        # Comparing whole dictionaries is fastest, but tests tensors for equality, not identity.
        self.tables: list[Any] = [*map(vars, self.submodules), *members]
        self.versions = list(map(dict_version, self.tables))  # at which `tables` last equaled `copies`
        self.counter = dict_version({})
        self.copies = [table.copy() for table in self.tables]
        self.attributes = {name: value for name, value in vars(module).copy().items() if "hooks" not in name}
        self.attributes.pop(_CACHE_ATTRIBUTE, None)
        tables = zip(self.tables, self.copies, strict=True)
        slots = [(table, name) for table, copy in tables for name in copy if isinstance(copy[name], Tensor)]
        self.owners, self.names = [table for table, _ in slots], [name for _, name in slots]
        root_tensors = [value for value in self.attributes.values() if isinstance(value, Tensor)]
        self.tensors: list[Any] = [*map(getitem, self.owners, self.names), *root_tensors]
        self.structure = self._get_structure(module)

    def _get_structure(self, module: nn.Module) -> tuple[Any, ...]:
        root_sizes = len(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks)
        classes = type(module), list(map(type, self.submodules)), list(map(_get_forward, self.classes))
        orders = list(map(tuple, self.sequences))  # equal dictionaries may differ in order
        hook_counts = any(self.hooks) and list(map(len, self.hooks))
        return root_sizes, classes, list(map(len, self.namespaces)), orders, hook_counts

    def matches_module(self, module: nn.Module) -> bool:
        try:
            same_root = all(map(is_, map(vars(module).__getitem__, self.attributes), self.attributes.values()))
            return same_root and self._has_same_tables() and self._get_structure(module) == self.structure
        except (KeyError, RuntimeError, ValueError):  # a key was removed, or holds an array with no truth value
            return False

    def _has_same_tables(self) -> bool:
        """Compare the contents only after a write, which torch.compile's dictionary versions show.

        One process-wide counter supplies a version for each write and each new dictionary. So if two new dictionaries
        get consecutive versions, nothing was written in between.
        """
        counter = dict_version({})
        if counter != self.counter + 1 and (versions := list(map(dict_version, self.tables))) != self.versions:
            same_tensors = all(map(is_, map(getitem, self.owners, self.names), self.tensors))
            if not (same_tensors and (self.tables == self.copies or self._differs_only_in_caches())):
                return False
            self.versions = versions
        self.counter = counter
        return True

    def _differs_only_in_caches(self) -> bool:
        """A submodule gets a cache of its own when it is first called directly, or by `tfm.explain`."""
        for table, copy in zip(self.tables, self.copies, strict=True):
            copy.pop(_CACHE_ATTRIBUTE, None)
            copy.update({_CACHE_ATTRIBUTE: table[_CACHE_ATTRIBUTE]} if _CACHE_ATTRIBUTE in table else {})
        return self.tables == self.copies

    def is_cacheable(self, spec: Any, derived: list[Tensor]) -> bool:
        """Return whether `spec` holds only these modules' tensors, views of them, and `derived` tensors."""
        if not self.tensors or any(type(x) not in (Tensor, nn.Parameter) or x.is_sparse for x in self.tensors):
            return False
        storages = {x.untyped_storage()._cdata for x in (*self.tensors, *derived)}
        return all(x.untyped_storage()._cdata in storages for x in find_tensors(spec))


class Extraction(NamedTuple):
    """What an extractor registered through the two functions below."""

    actions: list[Callable[[], Any]]
    derived_tensors: list[Tensor]
    is_differentiable: bool = False


def run_in_each_call(action: Callable[[], Any]) -> None:
    """Run `action`, which depends on weight values, now and whenever the cached spec is reused."""
    action()
    if settings.current.extraction is not None:
        settings.current.extraction.actions.append(action)


def is_differentiable() -> bool:
    """Return whether the spec under extraction will record gradients."""
    return settings.current.extraction is not None and settings.current.extraction.is_differentiable


def register_derived_tensor(compute: Callable[[], Tensor]) -> Tensor:
    """Return a tensor derived from weights, which `compute` refreshes on each call."""
    if (extraction := settings.current.extraction) is None or extraction.is_differentiable:
        return compute()
    result = modes.create_writable(compute)
    extraction.actions.append(modes.without_gradients_or_autocast(lambda: result.copy_(compute())))
    extraction.derived_tensors.append(result)
    return result


def _get_precision(weight: Tensor) -> tuple[Any, ...]:
    """Return the autocast state that a spec may depend on."""
    return modes.norms_upcast(weight), modes.get_compute_dtype(weight)


def _get_layouts(tensors: list[Tensor]) -> list[Any]:
    return [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in tensors]


def _create_guards(tensors: list[Tensor]) -> Any:
    """Return torch.compile's native check of the tensors' layouts, which is five times as fast as reading them."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


class _Entry:
    def __init__(self, snapshot: _Snapshot, spec: Any, actions: list[Callable[[], Any]]) -> None:
        self.actions = actions
        self.snapshot = snapshot
        self.spec = spec
        self.layouts = _get_layouts(snapshot.tensors)
        self.addresses = list(map(Tensor.data_ptr, snapshot.tensors))
        self.guards = _create_guards(snapshot.tensors)
        self.precision = _get_precision(snapshot.tensors[0])
        self.flat_specs = _register_specs(spec)

    def is_valid(self, module: nn.Module) -> bool:
        tensors = self.snapshot.tensors
        if not self.snapshot.matches_module(module) or list(map(Tensor.data_ptr, tensors)) != self.addresses:
            return False
        if not self.guards.check(*tensors):  # it also fails under another inference mode or autocast state
            if _get_layouts(tensors) != self.layouts:
                return False
            self.guards = _create_guards(tensors)
        return _get_precision(tensors[0]) == self.precision


class _SpecCache:
    """Stored on the module: hooks can reference the module, so a global table would keep it alive."""

    def __init__(self, module: nn.Module) -> None:
        self.owner_id = id(module)  # a shallow copy of the module has the same attributes
        self.entries: dict[Any, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # pickles and deep copies get an empty placeholder, which needs no tfm to load


def _get_entries(module: nn.Module) -> dict[Any, _Entry]:
    cache = vars(module).get(_CACHE_ATTRIBUTE)
    if type(cache) is not _SpecCache or cache.owner_id != id(module):
        cache = vars(module)[_CACHE_ATTRIBUTE] = _SpecCache(module)
    return cache.entries


def invalidate(module: object) -> None:
    """Drop the cached specs, whose views would keep moved weights' old storage alive until the next call."""
    vars(module).pop(_CACHE_ATTRIBUTE, None)


def _require_stored_weights(modules: list[Any]) -> None:
    """Check before extraction, because computing a weight can have side effects, as in `spectral_norm`."""
    for child in (child for module in modules if isinstance(module, nn.Module) for child in module.modules()):
        has_property = any(isinstance(getattr(type(child), name, None), property) for name in ("weight", "bias"))
        is_computed = has_property or "parametrizations" in child._modules
        require(not is_computed, Cause.COMPUTED_WEIGHT, type(child).__name__)


def _extract_plain_spec(extract: Callable[..., Any], *arguments: Any) -> Any:
    spec = extract(*arguments)
    require(all(map(modes.is_plain, find_tensors(spec))), Cause.TENSOR_TYPE)
    return spec


def extract_uncached(extract: Callable[..., Any], *arguments: Any) -> tuple[Any, Extraction]:
    """Return the spec and its `Extraction`. Nested extractors cache nothing."""
    extraction = Extraction([], [])
    try:
        settings.current.extraction = extraction
        return _extract_plain_spec(extract, *arguments), extraction
    finally:
        settings.current.extraction = None


def call_differentiably[Result](function: Callable[..., Result], module: nn.Module, *arguments: Any) -> Result:
    """Call `function(module, *arguments)` with uncached specs, whose views autograd connects to the parameters."""
    _require_stored_weights([module, *arguments])
    require_no_backward_hooks(module)
    with settings.override("extraction", Extraction([], [], is_differentiable=True)):
        return function(module, *arguments)


def cache_spec[Extractor: Callable[..., Any]](extract: Extractor) -> Extractor:
    """Cache `extract(module, *others)`, whose result must depend only on the state of its module arguments."""

    @functools.wraps(extract)
    def wrapper(module: Any, *others: Any) -> Any:
        if torch.compiler.is_compiling() or is_differentiable():
            return _extract_plain_spec(extract, module, *others)
        if settings.current.extraction is not None or not isinstance(module, nn.Module):
            return extract(module, *others)
        entries, key = _get_entries(module), (extract, *map(id, others))
        entry = entries.get(key)
        if entry is not None and entry.is_valid(module):
            if entry.actions and modes.is_capturing(entry.snapshot.tensors[0].device):
                return extract_uncached(extract, module, *others)[0]  # a graph would outlive the memory of the actions
            for action in entry.actions:
                action()
            return entry.spec
        entries.pop(key, None)
        _require_stored_weights([module, *others])
        spec, (actions, derived_tensors, _) = extract_uncached(extract, module, *others)
        snapshot = _Snapshot(module, [other for other in others if isinstance(other, nn.Module)])
        is_captured = bool(actions) and modes.is_capturing(snapshot.tensors[0].device)
        if not (modes.is_traced() or is_captured) and snapshot.is_cacheable(spec, derived_tensors):
            entries[key] = _Entry(snapshot, spec, actions)
        return spec

    return wrapper  # type: ignore[return-value]
