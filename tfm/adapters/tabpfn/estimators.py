"""Confines the patch to one tabpfn estimator, although tabpfn shares networks and rebuilds estimators on load."""

import copy
from typing import Any

from tabpfn import inference

from tfm.adapters import context_cache, patching
from tfm.adapters.patch_types import EstimatorPatch
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.runtime.extraction import get_original_class


class _PatchedClassRef:
    """Unpickles as an estimator's patched class."""

    def __init__(self, cls: type) -> None:
        self.cls = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return patching.get_patched_class, (self.cls,)


def _holds_patched_network(spec: Any) -> bool:
    """For multiple targets, tabpfn creates one regressor each and passes its networks in their `model_path`."""
    return hasattr(spec, "model") and any(
        patching.is_patched(site.instance) for site in patching.find_patch_sites(spec.model)
    )


def _get_network_slots(estimator: Any) -> list[tuple[Any, Any]]:
    """Return each `(container, key)` that holds one of the estimator's networks."""
    executor = getattr(estimator, "executor_", None)
    lists = [getattr(estimator, "models_", []), getattr(executor, "models", None) or []]
    caches = [*(getattr(executor, "model_caches", None) or []), *(getattr(estimator, "_model_caches", None) or [])]
    specs = filter(_holds_patched_network, estimator.model_path) if isinstance(estimator.model_path, list) else ()
    return [
        *((networks, index) for networks in lists for index in range(len(networks))),
        *((cache._models, device) for cache in caches for device in cache._models),
        *((vars(spec), "model") for spec in specs),
    ]


def _on_patch(estimator: Any, patched: bool) -> None:
    vars(estimator).pop("__class__", None)
    if hasattr(estimator, "models_"):
        _unshare_containers(estimator)
    if patched and hasattr(estimator, "models_"):
        # tabpfn's loader builds a plain estimator, then assigns each saved attribute whose name ends in an underscore.
        vars(estimator)["__class__"] = _PatchedClassRef(get_original_class(estimator))


def _copy_model_cache(cache: Any) -> Any:
    clone = copy.copy(cache)
    clone._models = dict(cache._models)
    return clone


def _unshare_containers(estimator: Any) -> None:
    """Copy the network list, which estimators of a checkpoint share, and the executor, which shallow copies share."""
    estimator.models_ = list(estimator.models_)
    if getattr(estimator, "executor_", None) is None:
        return
    executor = estimator.executor_ = copy.copy(estimator.executor_)
    if getattr(executor, "models", None):
        executor.models = list(executor.models)
    if getattr(executor, "model_caches", None):
        executor.model_caches = [_copy_model_cache(cache) for cache in executor.model_caches]


_SOURCE_GUARD = SourceGuard(
    __file__, qualify_names(inference, *(f"_PerDeviceModelCache.{name}" for name in ("__init__", "get", "to")))
)

PATCHES = [
    EstimatorPatch(
        name,
        rebuild_methods=("_initialize_model_variables", "__setstate__", "to"),
        get_network_slots=_get_network_slots,
        on_patch=_on_patch,
        source_guard=_SOURCE_GUARD,
        decorators=dict.fromkeys(("predict", "predict_proba"), context_cache.share_weight_checksums),
    )
    for name in ("TabPFNClassifier", "TabPFNRegressor")
]
