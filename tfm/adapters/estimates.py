"""`tfm.estimate_memory` and `tfm.estimate_time`."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import nn

from tfm import engine
from tfm.adapters import lookup, network_calls, patching, registry
from tfm.adapters.library import fit_clone
from tfm.adapters.memory_profiles import estimate_cache_bytes
from tfm.adapters.network_calls import NetworkCall, get_memory_profile
from tfm.engine import Backend, modes, settings
from tfm.models import TabularModel
from tfm.runtime import inference, time_model
from tfm.runtime.extraction import get_first_weight
from tfm.runtime.flop_model import FlopModel
from tfm.runtime.shapes import Shape, check_sizes

TRIAL_ROWS = 20  # a multiple of the usual counts of folds


def _run_trial(target: Any, columns: int, predicts: bool) -> tuple[list[NetworkCall], list[NetworkCall]]:
    """Run a copy of `target` on a tiny table, and return the network calls of its `fit` and of its `predict`."""
    x = np.random.default_rng(0).normal(size=(TRIAL_ROWS + 1, columns)).astype(np.float32)
    if isinstance(target, nn.Module):
        fit_copy = registry.find_adapters(type(target))[0].fit_copy
    else:
        fit_copy, target = fit_clone, patching.clone_patched(target)
    with (
        network_calls.record_network_calls() as calls,
        torch.random.fork_rng(devices=[]),
        settings.override("progress", None),
        settings.override("reuses_contexts", False),
    ):
        try:
            trial, table = fit_copy(target, x, np.arange(TRIAL_ROWS) % 2)
        except ValueError as error:
            message = f"an estimate fits a copy on {TRIAL_ROWS} rows of numbers, which failed: {error}"
            raise ValueError(message) from error
        fit_call_count = len(calls)
        if predicts:
            trial.predict(table[TRIAL_ROWS:])
    return calls[:fit_call_count], calls[fit_call_count:]


def _plan_calls(target: Any, context_rows: int, query_rows: int, columns: int) -> list[NetworkCall]:
    """Return the network calls of `fit` and `predict`. A trial shows their batches and preprocessed columns."""
    sites = list(patching.find_patch_sites(target))
    has_library = any(registry.find_adapters(type(site.instance)) for site in sites)
    if not (hasattr(target, "fit") and has_library and (patching.is_patched(target) or hasattr(target, "get_params"))):
        raise TypeError(
            "expected an estimator of tabicl or tabpfn or a pipeline around one, an accelerated model of sdm, "
            f"or one of tfm's models; got a {type(target).__name__}"
        )
    fit_calls, predict_calls = _run_trial(target, columns, predicts=query_rows > 0)

    def scale(row_count: int) -> int:
        return round(row_count * context_rows / TRIAL_ROWS)

    def resize(call: NetworkCall, query_count: int) -> NetworkCall:
        new_rows, cached_rows = scale(call.shape.context_rows), scale(call.shape.cached_rows)
        rows = new_rows + (query_count if call.shape.query_rows else 0)
        return call._replace(shape=call.shape._replace(rows=rows, context_rows=new_rows, cached_rows=cached_rows))

    # The query rows of a `fit` are held-out context rows, as in a search.
    return [resize(x, scale(x.shape.query_rows)) for x in fit_calls] + [resize(x, query_rows) for x in predict_calls]


def _plan_own_calls(target: Any, *size: int) -> tuple[TabularModel, list[Shape]] | None:
    """Return the network and the shapes of its calls, if `target` is one of tfm's models or a `NanoClassifier`."""
    check_sizes(*size)
    context_rows, query_rows, columns = size
    shape = Shape(1, context_rows + query_rows, context_rows, columns)
    model, shapes = target._plan_tfm_calls(shape) if hasattr(target, "_plan_tfm_calls") else (target, [shape])
    return (model, shapes) if isinstance(model, TabularModel) else None


def _create_backend(call: NetworkCall) -> Backend:
    device = get_first_weight(call.network).device
    return engine.create_backend(engine.choose_route(device, call.dtype), device, call.dtype, call.shape.cells)


def _require_flop_model(network: nn.Module) -> FlopModel:
    flop_model = network_calls.create_flop_model(network)
    if not (flop_model.two_way_layers or (flop_model.row_blocks and flop_model.icl_blocks)):
        raise ValueError(f"tfm does not recognize the blocks of this {type(network).__name__}; see tfm.explain")
    return flop_model


def _estimate_blockwise_bytes(backend: Backend, network: nn.Module, flop_model: FlopModel, shape: Shape) -> int:
    """Return the peak bytes when the library holds copies of the cells (or a chunk), then of the row vectors."""
    itemsize, rows, profile = backend.dtype.itemsize, shape.tables * shape.rows, get_memory_profile(network)
    if flop_model.two_way_layers:
        block = flop_model.two_way_layers[0].sample_attention
        sequences = shape.tables * (shape.columns + 1)
        cells = sequences * shape.rows * block.width * itemsize
        scratch = backend.get_cross_block_bytes(block, sequences, shape.rows, shape.context_rows + shape.cached_rows)
        return int(profile.cell_copies * cells) + backend.get_kv_bytes(block, sequences * shape.context_rows) + scratch
    row_block, icl = flop_model.row_blocks[0], flop_model.icl_blocks[0]
    chunk = min(rows * shape.columns, getattr(network, "inference_chunk_cells", rows * shape.columns))
    cells = int(profile.cell_copies * chunk) * row_block.width * itemsize
    vectors = profile.vector_copies * rows * icl.width * itemsize
    kv_bytes = backend.get_kv_bytes(icl, shape.tables * shape.context_rows)
    scratch = backend.get_cross_block_bytes(icl, shape.tables, shape.rows, shape.context_rows + shape.cached_rows)
    return vectors + max(cells, kv_bytes + scratch)


def _estimate_call_bytes(call: NetworkCall) -> tuple[int, int]:
    """Return the peak bytes of `call`, and the bytes of the cache that it fills."""
    shape, backend, flop_model = call.shape, _create_backend(call), _require_flop_model(call.network)
    profile = get_memory_profile(call.network)
    cache = estimate_cache_bytes(backend, profile, flop_model, shape) if call.fills_cache else 0
    spec = lookup.extract_whole_network(call.network)
    if spec is None:
        return _estimate_blockwise_bytes(backend, call.network, flop_model, shape), cache
    vectors = shape.tables * shape.rows * spec.row_width * backend.dtype.itemsize  # held between the stages
    call_bytes = inference.estimate_peak_bytes(backend, spec, shape, return_kv=call.fills_cache) + vectors
    concat_bytes = cache if profile.copies_cache else 0
    return max(call_bytes - cache, concat_bytes), cache


def estimate_memory(model_or_estimator: Any, context_rows: int, query_rows: int, columns: int) -> int:
    """Return the peak bytes that fitting and predicting allocate, excluding the table and the weights.

    Args:
        model_or_estimator: an estimator of tabicl or tabpfn, or a pipeline, search or ensemble around those; an
            accelerated model of sdm; or one of our own models, or a `NanoClassifier` with one. It may be fitted.
            Its settings and the current backend and memory limit apply. It is not modified.
        context_rows: number of rows passed to `fit`.
        query_rows: number of rows to predict.
        columns: number of columns before the library's preprocessing.
    """
    if own_calls := _plan_own_calls(model_or_estimator, context_rows, query_rows, columns):
        model, shapes = own_calls
        return max(
            (model.estimate_memory(x.context_rows, x.query_rows, x.columns, x.tables) for x in shapes), default=0
        )
    peak = cached = 0
    for call in _plan_calls(model_or_estimator, context_rows, query_rows, columns):
        call_bytes, cache_bytes = _estimate_call_bytes(call)
        cached += cache_bytes
        peak = max(peak, cached + call_bytes)
    return peak


def _plan_counted_calls(target: Any, *size: int) -> list[tuple[FlopModel, NetworkCall]]:
    if own_calls := _plan_own_calls(target, *size):
        model, shapes = own_calls
        flop_model, dtype = FlopModel.from_network(model.describe()), modes.get_compute_dtype(get_first_weight(model))
        return [(flop_model, NetworkCall(model, shape, False, dtype)) for shape in shapes]
    return [(_require_flop_model(call.network), call) for call in _plan_calls(target, *size)]


def count_flops(target: Any, context_rows: int, query_rows: int, columns: int) -> int:
    """Return the FLOPs of the blocks' matrix products in one `fit` and one `predict`."""
    calls = _plan_counted_calls(target, context_rows, query_rows, columns)
    return sum(flop_model.count_flops(call.shape) for flop_model, call in calls)


def estimate_time(model_or_estimator: Any, context_rows: int, query_rows: int, columns: int) -> float:
    """Return the seconds of one `fit` and one `predict` with tfm on this machine, once its kernels are compiled.

    It divides each block's FLOPs by the rate of a sample, so it takes some seconds. Preprocessing is not counted.

    Args:
        model_or_estimator: as for `estimate_memory`. For one of our own models, it is the time of `forward`.
        context_rows: number of rows passed to `fit`.
        query_rows: number of rows to predict.
        columns: number of columns before the library's preprocessing.
    """
    rates: dict[Hashable, float] = {}
    return sum(
        time_model.estimate_seconds(_create_backend(call), flop_model, call.shape, rates)
        for flop_model, call in _plan_counted_calls(model_or_estimator, context_rows, query_rows, columns)
    )
