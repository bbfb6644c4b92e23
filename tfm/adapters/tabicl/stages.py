"""Handlers for TabICLv2's stages: the column and row stages together, and the ICL stage."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tfm.adapters import context_cache, eight_bit_cache, network_calls
from tfm.adapters.memory_profiles import MemoryProfile, estimate_cache_bytes
from tfm.adapters.patch_types import create_call_backend, require_valid_labels
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.tabicl import modules
from tfm.adapters.tabicl.specs import extract_encoder_spec, extract_predictor_spec
from tfm.engine import Backend, modes
from tfm.engine.memory import DEFAULT_LIMIT
from tfm.runtime import library_calls
from tfm.runtime.extraction import UnsupportedModuleError, get_first_weight, require, require_argument
from tfm.runtime.shapes import Shape
from tfm_kernels.fallback import Cause
from tfm_kernels.layers import DenseKV

InferenceConfig = modules.inference_config.InferenceConfig
KVCacheEntry = modules.kv_cache.KVCacheEntry

# A cached context replaces a call of the first method with one of the second.
_CONTEXT_GUARD = SourceGuard(
    __file__,
    qualify_names(modules.learning, "ICLearning.forward", "ICLearning.forward_with_cache"),
    feature="Contexts are not cached",
)


def read_cache_entry(entry: Any) -> Any:  # tabicl stores [..., heads, keys, head_dim]
    return eight_bit_cache.read_entry(entry.key, entry.value, has_heads_first=True)


def _get_autocast(manager: Any) -> AbstractContextManager[Any]:
    """Return the autocast context of tabicl's inference manager, without its memory probes, batching and offload."""
    return torch.autocast(manager.exe_device.type) if manager.use_amp else nullcontext()


# The column and row stages, as methods of `TabICL`.


def _encode_labels(columns: Any, y: Tensor, cached: bool) -> Tensor:  # -> [labelings, tables, context_rows]
    if not columns.max_classes:
        require_valid_labels(y, class_count=0)
        return y[None]
    max_label = y.nan_to_num(posinf=0).max().item()
    require_valid_labels(y, class_count=max(int(max_label), 0) + 1)
    if max_label < columns.max_classes:
        return y.long()[None]
    require_argument(columns.mixed_radix_ensemble and not cached, "there are too many classes")
    bases = columns._compute_mixed_radix_bases(int(max_label) + 1)
    return torch.stack([columns._extract_mixed_radix_digit(y, digit, bases) for digit in range(len(bases))])


def _read_summaries(cache: Any, layers: int, reserved: int) -> list[DenseKV]:
    """tabicl stores `[tables, reserved + columns, heads, points, head_dim]`."""
    entries = [read_cache_entry(cache.kv[index]) for index in range(layers)]
    return [entry.map(lambda tensor: tensor[:, reserved:].transpose(0, 1)[:, None]) for entry in entries]


def _write_summaries(cache: Any, summaries: list[DenseKV], reserved: int) -> None:
    """Zero-fill the `reserved` CLS columns: tabicl computes with them, then overwrites the result."""
    for index, layer in enumerate(summaries):
        by_table = layer.map(lambda tensor: tensor[:, 0].permute(1, 0, 3, 2, 4))
        cache.kv[index] = KVCacheEntry(*by_table.map(lambda tensor: F.pad(tensor, (0, 0, 0, 0, 0, 0, reserved, 0))))


def _encode(model: Any, x: Tensor, y: Tensor | None, config: Any, cache: Any = None) -> Tensor:
    """Return the row vectors. Fill `cache` if it is given, or read it if `y` is None."""
    columns, rows = model.col_embedder, model.row_interactor
    manager = columns.inference_mgr
    manager.configure(**config.COL_CONFIG)
    rows.inference_mgr.configure(**config.ROW_CONFIG)
    require_argument(manager.use_amp == rows.inference_mgr.use_amp, "the stages differ in use_amp")
    require_argument(not columns.training and not rows.training, "the model is in training mode")
    require(x.ndim == 3 and x.numel(), Cause.UNSUPPORTED_SHAPE, "X of [tables, rows, columns], not empty")
    has_valid_labels = y is None or (y.numel() and y.shape[:-1] == x.shape[:1] and y.shape[1] <= x.shape[1])
    require(has_valid_labels, Cause.UNSUPPORTED_SHAPE, "y_train of [tables, context_rows], not empty")
    x = x.to(manager.exe_device)
    with _get_autocast(manager):
        encoder = extract_encoder_spec(model)
        backend = create_call_backend(encoder.values.weight, x, x.numel())
    require_no_skip_value(columns, x)

    if y is None:
        summaries = _read_summaries(cache, len(encoder.column_layers), columns.reserve_cls_tokens)
        require_argument(summaries[0].key.shape[:3] == (x.shape[2], 1, len(x)), "the cache is for another shape")
        return library_calls.run_encoder(backend, encoder, x, x.new_empty(1, len(x), 0), summaries)[0]
    labelings = _encode_labels(columns, y.to(x.device), cached=cache is not None)
    vectors, new_kv = library_calls.run_encoder(backend, encoder, x, labelings, return_kv=cache is not None)
    if new_kv is not None:
        _write_summaries(cache, new_kv, columns.reserve_cls_tokens)
    return vectors


def inference_forward(
    model: Any,
    X: Tensor,
    y_train: Tensor,
    feature_shuffles: Any = None,
    embed_with_test: bool = False,
    return_logits: bool = True,
    softmax_temperature: float = 0.9,
    inference_config: Any = None,
) -> Tensor:
    require_argument(not embed_with_test, "embed_with_test is set")
    require_argument(feature_shuffles is None or model.col_embedder.feature_group, "tables share shuffled embeddings")
    config = inference_config or InferenceConfig()
    options = {"return_logits": return_logits, "softmax_temperature": softmax_temperature}
    options["mgr_config"] = config.ICL_CONFIG

    def run() -> Tensor:
        return model.icl_predictor(_encode(model, X, y_train, config), y_train=y_train, **options)

    has_rows = X.ndim == y_train.ndim + 1 == 3 and 0 < y_train.shape[1] < X.shape[1]
    if not (has_rows and context_cache.is_enabled()) or _CONTEXT_GUARD.check_source() is not None:
        return run()
    context, queries = X.tensor_split([y_train.shape[1]], dim=1)

    def run_and_fill() -> tuple[Tensor | None, Any]:
        cache = _create_cache(model, context, y_train)
        return _fill_cache(model, X, y_train, False, config, cache, options | {"num_classes": cache.num_classes}), cache

    stages = config.COL_CONFIG, config.ROW_CONFIG, config.ICL_CONFIG
    call = context_cache.ContextCall(
        context=(context, y_train),
        options=(*((stage.use_amp, stage.device) for stage in stages), torch.get_autocast_dtype(X.device.type)),
        estimate_bytes=functools.partial(_estimate_context_bytes, model, context, y_train, config),
        run=run,
        run_and_fill=run_and_fill,
        run_on_cache=lambda cache: _read_cache(
            model, queries, config, cache, options | {"num_classes": cache.num_classes}
        ),
    )
    return context_cache.run_with_cache(model, call)


def _estimate_context_bytes(model: Any, x: Tensor, y: Tensor, config: Any) -> int | None:
    """Return None if tabicl's cache cannot hold this context: its tables need equal class counts, within the limit."""
    if model.max_classes and (y.max() >= model.max_classes or len({len(labels.unique()) for labels in y}) > 1):
        return None
    flop_model, weight = network_calls.create_flop_model(model), get_first_weight(model)
    dtype = torch.get_autocast_dtype(x.device.type) if config.ICL_CONFIG.use_amp else modes.get_compute_dtype(weight)
    shape = Shape(len(x), x.shape[1], x.shape[1], x.shape[2] + flop_model.cls_tokens)
    byte_count = estimate_cache_bytes(Backend(x.device, dtype, DEFAULT_LIMIT), MemoryProfile(), flop_model, shape)
    return byte_count or None


def _create_cache(model: Any, x: Tensor, y: Tensor) -> Any:
    class_count = len(torch.unique(y[0])) if model.max_classes > 0 else 0
    return modules.kv_cache.TabICLCache(train_shape=x.shape, num_classes=class_count)


def _fill_cache(
    model: Any, x: Tensor, y: Tensor, caches_vectors: bool, config: Any, cache: Any, options: dict[str, Any]
) -> Tensor | None:
    icl, vectors = model.icl_predictor, _encode(model, x, y, config, cache.col_cache)
    if not caches_vectors:
        return icl.forward_with_cache(vectors, icl_cache=cache.icl_cache, y_train=y, **options)
    context_rows = y.shape[1]
    vectors = icl.prepare_repr_cache(vectors, y)
    cache.row_repr = vectors[:, :context_rows]
    return None if x.shape[1] == context_rows else icl.forward_with_repr_cache(vectors, context_rows, **options)


def _read_cache(model: Any, x: Tensor, config: Any, cache: Any, options: dict[str, Any]) -> Tensor:
    icl = model.icl_predictor
    if cache.row_repr is not None:
        vectors = _encode(model, x, None, config, cache.col_cache)
        vectors = torch.cat([cache.row_repr.to(vectors.device), vectors], dim=1)
        return icl.forward_with_repr_cache(vectors, cache.row_repr.shape[1], **options)
    outputs = []
    cls_tokens = model.row_interactor.cls_tokens
    for rows in library_calls.split_query_rows(x, cls_tokens, cls_tokens.numel()):
        vectors = _encode(model, rows, None, config, cache.col_cache)
        outputs.append(icl.forward_with_cache(vectors, cache.icl_cache, use_cache=True, store_cache=False, **options))
        del vectors
    return torch.cat(outputs, dim=1)


def forward_with_cache(
    model: Any,
    X_train: Tensor | None = None,
    y_train: Tensor | None = None,
    X_test: Tensor | None = None,
    return_logits: bool = True,
    softmax_temperature: float = 0.9,
    use_cache: bool = False,
    store_cache: bool = True,
    cache: Any = None,
    cache_mode: str = "kv",
    inference_config: Any = None,
) -> Tensor | None:
    """Invalid arguments fall back, so that tabicl raises its own errors."""
    config = inference_config or InferenceConfig()
    options = {"return_logits": return_logits, "softmax_temperature": softmax_temperature}
    options["mgr_config"] = config.ICL_CONFIG
    require_argument(
        cache_mode in ("kv", "repr") and (cache is not None or use_cache != store_cache),
        "bad cache_mode, or use_cache == store_cache",
    )
    if cache is not None or use_cache:
        model._cache = cache = model._cache if cache is None else cache
        if X_test is None or X_test.ndim != 3 or cache is None or cache.is_empty():
            raise UnsupportedModuleError(Cause.UNSUPPORTED_ARGUMENT, "X_test or the cache is missing")
        require_argument(cache_mode == "kv" or cache.row_repr is not None, "the cache has another cache_mode")
        return _read_cache(model, X_test, config, cache, options | {"num_classes": cache.num_classes})
    if X_train is None or y_train is None:
        raise UnsupportedModuleError(Cause.UNSUPPORTED_ARGUMENT, "X_train or y_train is None")
    model._cache = cache = _create_cache(model, X_train, y_train)
    x = X_train if X_test is None else torch.cat([X_train, X_test], dim=1)
    outputs = _fill_cache(
        model, x, y_train, cache_mode == "repr", config, cache, options | {"num_classes": cache.num_classes}
    )
    return None if X_test is None else outputs


# The ICL stage, as methods of `ICLearning`.


def _predict(
    icl: Any, rows: Tensor, context_rows: int, y: Tensor | None = None, in_cache: Any = None, out_cache: Any = None
) -> Tensor:  # [tables, query rows, outputs]
    """If `y` is None, `rows` already includes the labels, or `in_cache` holds the keys."""
    predictor, manager = extract_predictor_spec(icl), icl.inference_mgr
    require(rows.ndim == 3 and rows.numel(), Cause.UNSUPPORTED_SHAPE, "R of [tables, rows, width], not empty")
    rows = rows.to(manager.exe_device)
    if y is not None:
        y = y.to(rows.device).long() if predictor.classes else y.to(rows.device)
        require_valid_labels(y, predictor.classes)
    kv = None if in_cache is None else [read_cache_entry(in_cache.kv[index]) for index in range(len(predictor.blocks))]
    with _get_autocast(manager):
        backend = create_call_backend(predictor.labels.weight, rows)
    outputs, new_kv = library_calls.run_predictor(
        backend, predictor, rows, context_rows, y, kv, return_kv=out_cache is not None
    )
    for index, layer in enumerate(new_kv):
        stored = eight_bit_cache.is_requested() and eight_bit_cache.quantize_entry(layer, has_heads_first=True)
        out_cache.kv[index] = KVCacheEntry(*stored or layer.map(lambda tensor: tensor.transpose(-3, -2)))
    return outputs


def _postprocess(icl: Any, outputs: Tensor, class_count: int | None, return_logits: bool, temperature: float) -> Tensor:
    if not icl.max_classes:
        return outputs
    logits = outputs[..., :class_count]
    return logits if return_logits else torch.softmax(logits / temperature, dim=-1)


def _configure_manager(icl: Any, config: Any) -> None:
    icl.inference_mgr.configure(**(InferenceConfig().ICL_CONFIG if config is None else config))


def predict_standard(
    icl: Any,
    R: Tensor,
    y_train: Tensor,
    return_logits: bool = False,
    softmax_temperature: float = 0.9,
    auto_batch: bool = True,  # the runtime bounds memory itself
) -> Tensor:
    outputs = _predict(icl, R, y_train.shape[1], y_train)
    class_count = len(torch.unique(y_train[0])) if icl.max_classes else None
    return _postprocess(icl, outputs, class_count, return_logits, softmax_temperature)


def predict_from_vectors(
    icl: Any,
    R: Tensor,
    train_size: int,
    num_classes: int | None = None,
    return_logits: bool = True,
    softmax_temperature: float = 0.9,
    mgr_config: Any = None,
) -> Tensor:
    require_argument(num_classes is not None or not icl.max_classes, "num_classes is None")
    _configure_manager(icl, mgr_config)
    return _postprocess(icl, _predict(icl, R, train_size), num_classes, return_logits, softmax_temperature)


def predict_with_cache(
    icl: Any,
    R: Tensor,
    icl_cache: Any,
    y_train: Tensor | None = None,
    num_classes: int | None = None,
    return_logits: bool = True,
    softmax_temperature: float = 0.9,
    use_cache: bool = False,
    store_cache: bool = True,
    mgr_config: Any = None,
) -> Tensor:
    require_argument(use_cache != store_cache, "use_cache == store_cache")
    _configure_manager(icl, mgr_config)
    if use_cache:
        require_argument(num_classes is not None, "num_classes is None")
        outputs = _predict(icl, R, 0, in_cache=icl_cache)
    elif y_train is None:
        raise UnsupportedModuleError(Cause.UNSUPPORTED_ARGUMENT, "y_train is None")
    else:
        outputs = _predict(icl, R, y_train.shape[1], y_train, out_cache=icl_cache)
        num_classes = len(torch.unique(y_train[0])) if icl.max_classes else None
    return _postprocess(icl, outputs, num_classes, return_logits, softmax_temperature)


def require_no_skip_value(column_stage: Any, x: Tensor) -> None:
    require_argument(not (x == column_stage.in_linear.skip_value).any(), "a cell holds tabicl's skip_value")
