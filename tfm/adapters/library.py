"""`LibraryAdapter`: everything specific to one library whose models tfm patches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from tfm.adapters.memory_profiles import MemoryProfile
from tfm.adapters.patch_types import AnyPatch
from tfm.runtime import InContextNetwork
from tfm.runtime.shapes import Shape


class Roles(NamedTuple):
    """A network's blocks by role, for progress and memory estimates. No result depends on it."""

    column_layers: Iterable[tuple[Tensor, nn.Module, nn.Module]] = ()  # inducing points, their block, the cells' block
    cls_token_count: int = 0
    row_blocks: Iterable[nn.Module] = ()
    icl_blocks: Iterable[nn.Module] = ()
    two_way_layers: Iterable[nn.Module] = ()


class NetworkAdapter(NamedTuple):
    """One network class of a library."""

    get_roles: Callable[[Any], Roles]
    # By method: a function of its arguments that returns the call's shape, and whether the call fills a KV cache.
    methods: Mapping[str, Callable[..., tuple[Shape, bool]]]
    memory_profile: MemoryProfile = MemoryProfile()
    extract_spec: Callable[[Any], InContextNetwork] | None = None  # if the runtime schedules its stages


def fit_clone(estimator: Any, x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    from sklearn.base import clone

    return clone(estimator).fit(x[: len(y)], y), x


def count_estimator_members(estimator: Any, method_name: str, kwargs: dict[str, Any]) -> int:
    return getattr(estimator, "n_estimators_", None) or estimator.n_estimators


class LibraryAdapter(NamedTuple):
    """Classes are given by their own name or a base's, so that only `load_patches` imports the library's internals.

    Args:
        package: The top-level package that defines the library's classes.
        distribution: The name under which that package is installed.
        load_patches: Returns the patches of its classes. If it raises `ImportError` or `AttributeError`, only single
            attention and linear calls run on tfm.
        networks: By class name.
        ensembles: By class name, a function of `(instance, method_name, keywords)` that returns the member count.
        estimator_names: The attributes of `package` whose new instances `tfm.enable` patches, beside the blocks.
        builders: Classes that are no scikit-learn estimators but construct some, with the private methods that do.
        fit_copy: Returns a copy of a model fitted on the first `len(y)` rows of `x`, and `x` as `predict` takes it.
    """

    package: str
    distribution: str
    load_patches: Callable[[], Sequence[AnyPatch]] = tuple
    networks: Mapping[str, NetworkAdapter] = {}
    ensembles: Mapping[str, Callable[[Any, str, dict[str, Any]], int]] = {}
    estimator_names: tuple[str, ...] = ()
    builders: Mapping[str, tuple[str, ...]] = {}
    fit_copy: Callable[[Any, np.ndarray, np.ndarray], tuple[Any, Any]] = fit_clone
