"""Selects the patch for a class.

A known stage or block gets a `ModulePatch`, and a known estimator an `EstimatorPatch`. Any other module, and any
other estimator of a supported library, gets a `ScopePatch`.
"""

import inspect
import weakref
from types import FunctionType

from torch import nn

from tfm.adapters import pytorch, registry
from tfm.adapters.patch_types import AnyPatch, EstimatorPatch, ScopePatch
from tfm.runtime import InContextNetwork
from tfm.runtime.extraction import UnsupportedModuleError

_NON_COMPUTE_PREFIXES = ("get_params", "set_", "get_metadata", "save", "load")

# Weak, because a parametrized module has a class of its own, which refers to the module.
_patches_by_class: weakref.WeakKeyDictionary[type, AnyPatch | None] = weakref.WeakKeyDictionary()


def extract_whole_network(network: nn.Module) -> InContextNetwork | None:
    """Return the spec of a library's network if the runtime schedules its stages (TabICLv2), else None."""
    adapter = registry.find_entry(type(network), "networks")
    try:
        return adapter and adapter.extract_spec and adapter.extract_spec(network)
    except UnsupportedModuleError:
        return None


def _find_compute_methods(cls: type) -> tuple[str, ...]:
    names = [name for name in dir(cls) if not name.startswith(("_", *_NON_COMPUTE_PREFIXES))]
    return tuple(name for name in names if isinstance(inspect.getattr_static(cls, name), FunctionType))


def find_patch(cls: type) -> AnyPatch | None:
    if cls not in _patches_by_class:
        _patches_by_class[cls] = _select_patch(cls)
    return _patches_by_class[cls]


def _select_patch(cls: type) -> AnyPatch | None:
    adapters = registry.find_adapters(cls)
    patches = [patch for adapter in adapters for patch in registry.get_patches(adapter.package)]
    for patch in [*patches, *pytorch.PATCHES]:
        is_unknown_estimator = isinstance(patch, EstimatorPatch) and not patch.supports_class(cls)
        if patch.matches_class(cls) and not is_unknown_estimator:
            return patch
    if issubclass(cls, nn.Module):
        return ScopePatch(("forward",))
    private_methods = registry.find_entry(cls, "builders")
    if adapters and ((hasattr(cls, "get_params") and hasattr(cls, "fit")) or private_methods is not None):
        return ScopePatch((*_find_compute_methods(cls), *(private_methods or ())), builds_estimators=True)
    return None
