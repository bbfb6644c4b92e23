"""The adapter of tabpfn."""

import pkgutil
from typing import Any

from tfm.adapters.library import LibraryAdapter, NetworkAdapter, Roles, count_estimator_members
from tfm.adapters.memory_profiles import MemoryProfile
from tfm.runtime.shapes import Shape


def _get_in_context_roles(network: Any) -> Roles:
    layers, rows = network.feature_distribution_embedder.layers, network.column_aggregator
    columns = [(x.inducing_vectors, x.cross_attn_block1, x.cross_attn_block2) for x in layers]
    return Roles(columns, rows.cls_tokens.shape[-2], rows.blocks, network.icl_blocks)


def _measure_forward(network: Any, x: Any, y: Any, *_: Any, **options: Any) -> tuple[Shape, bool]:
    x, y = (value["main"] if isinstance(value, dict) else value for value in (x, y))
    rows, tables, columns = x.shape
    cell_columns = -(-columns // getattr(network, "features_per_group", 1))
    if options.get("kv_cache") is None:
        return Shape(tables, rows, len(y), cell_columns), options.get("return_kv_cache", False)
    query_rows = rows if options.get("x_is_test_only") else rows - len(y)
    return Shape(tables, query_rows, 0, cell_columns, cached_rows=len(y)), False


_METHODS = {"forward": _measure_forward}
_ESTIMATOR_NAMES = ("TabPFNClassifier", "TabPFNRegressor")

ADAPTER = LibraryAdapter(
    package="tabpfn",
    distribution="tabpfn",
    load_patches=lambda: pkgutil.resolve_name(f"{__name__}.patches:PATCHES"),
    networks={
        "TabPFNV3": NetworkAdapter(_get_in_context_roles, _METHODS, MemoryProfile(5.5, cached_fraction=1 / 16)),
        "TabPFNV3p5": NetworkAdapter(_get_in_context_roles, _METHODS, MemoryProfile(10, cached_fraction=1 / 32)),
        "Architecture": NetworkAdapter(lambda network: Roles(two_way_layers=network.blocks), _METHODS),
    },
    ensembles=dict.fromkeys(_ESTIMATOR_NAMES, count_estimator_members),
    estimator_names=_ESTIMATOR_NAMES,
)
