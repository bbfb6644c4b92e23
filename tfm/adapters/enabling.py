"""`tfm.enable` and `tfm.disable`."""

import functools
import multiprocessing
import sys
from typing import Any

from tfm.adapters import constructor_hooks, patching, registry


class _EnableOnUnpickle:
    def __reduce__(self) -> tuple[Any, ...]:
        return enable, ()


@functools.cache
def _install_hooks_on_import(package: str) -> None:
    import wrapt

    wrapt.register_post_import_hook(
        lambda module: constructor_hooks.install_hooks(package, patching.get_patched_class), package
    )


def _set_enabled(enabled: bool) -> None:
    changed, constructor_hooks.is_enabled = constructor_hooks.is_enabled != enabled, enabled
    # A child process gets a copy of its parent's `_config`, with any start method.
    process_config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    process_config["tfm"] = _EnableOnUnpickle() if enabled else None
    # joblib reuses its workers, which have the earlier setting. Another thread's job may be running on them, so their
    # pool is only released: it shuts down when its last user drops it.
    loky: Any = sys.modules.get("joblib.externals.loky.reusable_executor")
    if changed and loky is not None:
        with loky._executor_lock:
            loky._executor = None


def enable() -> None:
    """Accelerate every estimator and model of tabicl, tabpfn and sdm created from now on, until `disable`.

    This includes those that other packages create, and later worker processes. The libraries need not be imported yet.

        tfm.enable()
        TabularPredictor(label="y").fit(table)  # AutoGluon's TabPFN and TabICL now run on tfm
    """
    for package in registry.get_packages():
        _install_hooks_on_import(package)
    _set_enabled(True)


def disable() -> None:
    """Stop patching new instances. Existing ones stay accelerated until `restore`."""
    _set_enabled(False)
