"""The adapter of sdm (structured-data-models). Importing it registers sdm's attention backend `tfm`."""

import copy
import itertools
import pkgutil
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from tfm.adapters.library import LibraryAdapter, NetworkAdapter, Roles
from tfm.adapters.memory_profiles import MemoryProfile
from tfm.adapters.sdm.backend import TfmAttentionBackend
from tfm.runtime.extraction import get_first_weight
from tfm.runtime.shapes import Shape

__all__ = ["ADAPTER", "TfmAttentionBackend"]


def _create_roles(network: Any, column_layers: Iterable[Any], row_blocks: Iterable[Any]) -> Roles:
    columns = [(layer.inducing_points, layer.inducing_block, layer.output_block) for layer in column_layers]
    return Roles(columns, network.row_embedding.readout_token.shape[-2], row_blocks, network.icl_block.layers)


def _get_tabicl_roles(network: Any) -> Roles:
    return _create_roles(network, network.row_embedding.col_layers, network.row_embedding.row_layers)


def _get_kumo_roles(network: Any) -> Roles:
    return _create_roles(network, network.row_embedding.col_blocks, network.row_embedding.row_blocks)


def _get_tabfm_roles(network: Any) -> Roles:
    encoder = network.row_embedding
    return _create_roles(network, itertools.chain(*encoder.col_blocks), itertools.chain(*encoder.row_blocks))


def _measure_forward(network: Any, x: Any, y: Any, *_: Any, cache: Any = None, **__: Any) -> tuple[Shape, bool]:
    shape = Shape(x.shape[:-2].numel(), x.shape[-2], y.shape[-1], x.shape[-1])
    if cache is None or not cache.is_replaying:
        return shape, cache is not None
    entry = next(cache[name] for name in cache if str(name).startswith("icl"))
    return shape._replace(cached_rows=entry.key.size(-3)), False


def _count_members(model: Any, method_name: str, kwargs: dict[str, Any]) -> int:
    if method_name != "predict":
        return kwargs.get("num_estimators") or 1
    return sum(len(model._cache[index]["x_schemas"]) for index in range(model._cache["num_batches"]))


def _fit_copy(model: Any, x: np.ndarray, y: np.ndarray) -> tuple[Any, Any]:
    """Fit a shallow copy, which shares the weights."""
    trial, device = copy.copy(model), get_first_weight(model).device
    cells, labels = torch.tensor(x, device=device), torch.tensor(y, device=device)[:, None]
    trial._cache = None
    trial.fit(cells[: len(y)], labels if "classification" in trial.models else labels.float())
    return trial, cells


def _extract_spec(network: Any) -> Any:
    return pkgutil.resolve_name(f"{__name__}.specs:extract_network_spec")(network)


_METHODS = {"forward": _measure_forward}

ADAPTER = LibraryAdapter(
    package="sdm",
    distribution="structured-data-models",
    load_patches=lambda: pkgutil.resolve_name(f"{__name__}.patches:PATCHES"),
    networks={
        "_TabICLv2": NetworkAdapter(_get_tabicl_roles, _METHODS, extract_spec=_extract_spec),
        "_KumoTabular": NetworkAdapter(_get_kumo_roles, _METHODS, MemoryProfile(1, 1, cached_fraction=1 / 8)),
        "_TabFM": NetworkAdapter(_get_tabfm_roles, _METHODS, MemoryProfile(2.5, 1)),
    },
    ensembles={"ICLModel": _count_members},
    fit_copy=_fit_copy,
)
