"""The library adapters: tfm's own subpackages, entry points of the group `tfm.adapters`, and `register_adapter`."""

import functools
import importlib.metadata
import pkgutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfm.adapters import source_guard
from tfm.adapters.library import LibraryAdapter
from tfm.adapters.patch_types import AnyPatch

_adapters: dict[str, LibraryAdapter] = {}  # by package
import_errors: dict[str, str] = {}  # by package


@functools.cache
def _find_adapter_paths() -> dict[str, str]:
    """Return `module:attribute` by package. An adapter is imported only when its library's classes appear."""
    builtin = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.ispkg]
    external = {point.name: point.value for point in importlib.metadata.entry_points(group="tfm.adapters")}
    return {package: f"tfm.adapters.{package}:ADAPTER" for package in builtin} | external


def register_adapter(adapter: LibraryAdapter) -> None:
    """Add the adapter of another library to this process. Call it before `accelerate` or `enable`."""
    if adapter.package in get_packages():
        raise ValueError(f"the package {adapter.package!r} has an adapter already")
    _adapters[adapter.package] = adapter


def get_packages() -> list[str]:
    return list(_find_adapter_paths() | _adapters)


def _record_import_error(package: str, error: Exception) -> None:
    import_errors[package] = f"this release of {package} has an unsupported module layout: {error}"


def get_adapter(package: str) -> LibraryAdapter:
    if package not in _adapters:
        try:
            _adapters[package] = pkgutil.resolve_name(_find_adapter_paths()[package])
        except (ImportError, AttributeError) as error:
            _record_import_error(package, error)
            _adapters[package] = LibraryAdapter(package, package)
    return _adapters[package]


@functools.cache
def get_patches(package: str) -> Sequence[AnyPatch]:
    try:
        return get_adapter(package).load_patches()
    except (ImportError, AttributeError) as error:
        _record_import_error(package, error)
        return ()


def find_adapters(cls: type) -> list[LibraryAdapter]:
    """Return the adapters of the libraries that define `cls` or one of its bases."""
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return [get_adapter(package) for package in get_packages() if package in packages]


def find_entry(cls: type, table_name: str) -> Any:
    """Return the entry of `cls` or its nearest base in an adapter's `networks`, `ensembles` or `builders`, or None."""
    tables = [getattr(adapter, table_name) for adapter in find_adapters(cls)]
    return next((table[base.__name__] for base in cls.__mro__ for table in tables if base.__name__ in table), None)


def get_installed_version(adapter: LibraryAdapter) -> str:
    try:
        return importlib.metadata.version(adapter.distribution)
    except importlib.metadata.PackageNotFoundError:
        return "of unknown version"


def record_fingerprints() -> None:
    """Add the installed releases to those that the source guards accept."""
    for package in get_packages():
        adapter = get_adapter(package)
        paths = {patch.source_guard.path for patch in adapter.load_patches() if patch.source_guard is not None}
        for guard in [guard for guard in source_guard.guards if guard.path in paths]:
            guard.record(get_installed_version(adapter))
