"""The adapter of tabicl."""

import pkgutil
from typing import Any

from tfm.adapters.library import LibraryAdapter, NetworkAdapter, Roles, count_estimator_members
from tfm.adapters.memory_profiles import MemoryProfile
from tfm.runtime.shapes import Shape


def _get_roles(network: Any) -> Roles:
    rows = network.row_interactor
    columns = [(x.ind_vectors, x.multihead_attn1, x.multihead_attn2) for x in network.col_embedder.tf_col.blocks]
    return Roles(columns, len(rows.cls_tokens), rows.tf_row.blocks, network.icl_predictor.tf_icl.blocks)


def _measure_forward(network: Any, X: Any, y_train: Any, *_: Any, **__: Any) -> tuple[Shape, bool]:
    return Shape.from_table(X, y_train.shape[1]), False


def _measure_cached_forward(
    network: Any, X_train: Any = None, y_train: Any = None, X_test: Any = None, *_: Any, **options: Any
) -> tuple[Shape, bool]:
    query_rows = 0 if X_test is None else X_test.shape[1]
    if X_train is not None:
        tables, context_rows, columns = X_train.shape
        return Shape(tables, context_rows + query_rows, context_rows, columns), options.get("cache_mode", "kv") == "kv"
    cache = options.get("cache") or network._cache
    return Shape.from_table(X_test, context_rows=0)._replace(cached_rows=cache.train_shape[1]), False


_NETWORK = NetworkAdapter(
    _get_roles,
    {"forward": _measure_forward, "forward_with_cache": _measure_cached_forward},
    MemoryProfile(copies_cache=True),
    lambda network: pkgutil.resolve_name(f"{__name__}.specs:extract_network_spec")(network),
)

ADAPTER = LibraryAdapter(
    package="tabicl",
    distribution="tabicl",
    load_patches=lambda: pkgutil.resolve_name(f"{__name__}.patches:PATCHES"),
    networks={"TabICL": _NETWORK},
    ensembles={"TabICLBaseEstimator": count_estimator_members},
    estimator_names=("TabICLClassifier", "TabICLRegressor"),
    builders={"TabICLForecaster": (), "ForecastEngine": ("_inference_routine",)},  # the engine in joblib's workers
)
