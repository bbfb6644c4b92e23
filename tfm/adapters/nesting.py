"""Finds the estimators nested in a pipeline, search or ensemble."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tfm.adapters.lookup import find_patch
from tfm.runtime.extraction import get_original_class

_LEAF_TYPES = (str, bytes, int, float, type, type(None), np.generic)


def _is_estimator(value: Any) -> bool:
    return hasattr(type(value), "get_params") or find_patch(get_original_class(value)) is not None


def _get_items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return a container's `(key, value)` pairs. scikit-learn's helper objects also hold fitted estimators."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, tuple) and len(value) in (2, 3) and isinstance(value[0], str):
        return [(value[0], value[1])]  # a named step
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, np.ndarray) and value.dtype == object:
        return enumerate(np.asarray(value).flat)
    if type(value).__module__.startswith("sklearn."):
        return getattr(value, "__dict__", {}).items()
    return ()


def find_inner_estimators(estimator: Any) -> Iterator[tuple[str, Any]]:
    """Yield the given, candidate and fitted estimators inside `estimator`, each with a unique name."""
    pending, seen = list(getattr(estimator, "__dict__", {}).items()), set()
    for name, value in pending:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if _is_estimator(value):
            yield name, value
        else:
            pending += [(f"{name}.{key}", item) for key, item in _get_items(value) if not isinstance(item, _LEAF_TYPES)]
