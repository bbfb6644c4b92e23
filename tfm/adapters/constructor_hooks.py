"""Patches a library's estimators and blocks on construction, process-wide or in one thread."""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from tfm.adapters import registry
from tfm.adapters.patch_types import EstimatorPatch, ModulePatch
from tfm.engine import settings

is_enabled = False


def patch_new_instances(patched: bool) -> AbstractContextManager[bool]:
    return settings.override("patches_new_instances", patched)


@functools.cache
def install_hooks(package: str, get_patched_class: Callable[[type], type]) -> None:
    """Install a `__new__` on the classes of the imported `package`. It also covers clones and unpickled objects.

    CPython cannot remove a `__new__`, so it is permanent, and does nothing while patching is disabled.
    """

    def create_new(init: Any) -> Any:
        @functools.wraps(init)  # `inspect.signature` of a class reads its `__new__` first
        def new(cls: type, *args: Any, **kwargs: Any) -> Any:
            override = settings.current.patches_new_instances
            should_patch = is_enabled if override is None else override
            return object.__new__(get_patched_class(cls) if should_patch and "_tfm_patched" not in vars(cls) else cls)

        return staticmethod(new)

    classes = [getattr(sys.modules[package], name, None) for name in registry.get_adapter(package).estimator_names]
    classes += [x.cls for x in registry.get_patches(package) if isinstance(x, ModulePatch) and x.covered_by is None]
    classes += [x.cls for x in registry.get_patches(package) if isinstance(x, EstimatorPatch)]
    for cls in classes:
        if cls is not None and cls.__new__ is object.__new__:
            cls.__new__ = create_new(cls.__init__)  # type: ignore[method-assign]
