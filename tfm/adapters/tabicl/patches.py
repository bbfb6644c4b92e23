"""tabicl: whole stages of TabICLv2, and any other TabICL block by block."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tfm.adapters import network_calls, routing
from tfm.adapters.patch_types import EstimatorPatch, ModulePatch, create_block_backend, run_residual_block
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.tabicl import checkpoints, modules, preprocessing, stages, training
from tfm.adapters.tabicl.specs import extract_block_spec, extract_encoder_spec, extract_predictor_spec
from tfm.engine import modes
from tfm.runtime import library_calls
from tfm.runtime.extraction import get_first_weight, require
from tfm.runtime.shapes import Shape
from tfm_kernels.fallback import Cause

TabICL = modules.tabicl.TabICL
InferenceConfig = modules.inference_config.InferenceConfig


_BLOCK_CODE = [
    *qualify_names(modules.layers, "MultiheadAttentionBlock.forward", "MultiheadAttention.forward"),
    *qualify_names(modules.rope, "RotaryEmbedding.rotate_queries_or_keys", "RotaryEmbedding.forward"),
    *qualify_names(modules.ssmax, "SSMax.forward", "QASSMaxMLP.forward"),
    *qualify_names(modules.kv_cache, "KVCacheEntry"),
]
_STAGE_CODE = [
    *_BLOCK_CODE,
    *qualify_names(modules.encoders, "Encoder.forward", "Encoder.forward_with_cache"),
    *qualify_names(modules.layers, "OneHotAndLinear.forward"),
    *qualify_names(modules.kv_cache, "KVCache"),
    *qualify_names(modules.inference, "InferenceManager._run_forward"),
]
_ENCODER_CODE = [
    *_STAGE_CODE,
    *qualify_names(modules.tabicl, "TabICL._inference_forward", "TabICL.forward_with_cache"),
    *qualify_names(modules.embedding, "ColEmbedding.forward", "ColEmbedding.forward_with_cache"),
    *qualify_names(modules.interaction, "RowInteraction.forward"),
    *qualify_names(modules.encoders, "SetTransformer.forward", "SetTransformer.forward_with_cache"),
    *qualify_names(modules.layers, "InducedSelfAttentionBlock.forward", "InducedSelfAttentionBlock.forward_with_cache"),
    *qualify_names(modules.layers, "SkippableLinear.forward"),
]
_ICL_METHODS: dict[str, Any] = {
    "_predict_standard": stages.predict_standard,
    "forward_with_cache": stages.predict_with_cache,
    "forward_with_repr_cache": stages.predict_from_vectors,
}
_ICL_CODE = [*_STAGE_CODE, *qualify_names(modules.learning, *(f"ICLearning.{name}" for name in _ICL_METHODS))]


def _run_block(
    module: Any,
    q: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    cached_kv: Any = None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    train_size: int | None = None,
    rope: Any = None,
    need_kv: bool = False,
) -> Any:
    require(key_padding_mask is None and attn_mask is None, Cause.MASK)
    training.require_one_source(k, v, train_size)
    block = extract_block_spec(module, rope)
    if cached_kv is not None:
        kv = stages.read_cache_entry(cached_kv)
        return library_calls.run_cross_block(create_block_backend(block, q, kv.length), block, q, kv)
    source = q[..., :train_size, :] if k is None else k
    backend = create_block_backend(block, q, source.shape[-2], need_kv)
    if need_kv:
        out, kv = library_calls.run_cross_block_with_kv(backend, block, q, source)
        return out, *kv.map(lambda tensor: tensor.transpose(-3, -2))
    return run_residual_block(backend, block, q, source)


def _require_ensemble_cache_memory(estimator: Any) -> None:
    """Check the whole ensemble's KV cache size. tabicl fills it in batches, so no single call sees the total."""
    if estimator.cache_mode_ != "kv" or not routing.can_route():
        return
    generator, network = estimator.ensemble_generator_, estimator.model_
    group_sizes = [len(configs) for configs in generator.ensemble_configs_.values()]
    member_count = sum(group_sizes) + group_sizes[-1]  # it copies each group's cache to concatenate it
    rows, columns = generator.X_.shape
    shape = Shape(member_count, rows, rows, columns)
    if shape.cells >= network_calls.MIN_CHECKED_CELLS:
        weight, use_amp = get_first_weight(network), estimator.inference_config_.ICL_CONFIG.use_amp
        dtype = torch.get_autocast_dtype(weight.device.type) if use_amp else modes.get_compute_dtype(weight)
        network_calls.require_cache_memory(network_calls.NetworkCall(network, shape, True, dtype))


def _check_memory_first(build_kv_cache: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(build_kv_cache)
    def method(estimator: Any) -> None:
        _require_ensemble_cache_memory(estimator)
        build_kv_cache(estimator)

    return method


def _get_network_slots(estimator: Any) -> list[tuple[Any, Any]]:
    return [(vars(estimator), "model_")] if "model_" in vars(estimator) else []


PATCHES = [
    EstimatorPatch(
        "TabICLBaseEstimator",
        rebuild_methods=("_load_model", "__setstate__"),
        get_network_slots=_get_network_slots,
        decorators={
            "_build_kv_cache": _check_memory_first,
            "_load_model": checkpoints.cache_checkpoint,
            **dict.fromkeys(("fit", "predict", "predict_proba"), preprocessing.use_estimator_device),
        },
        constructing_methods=("fit",),
    ),
    EstimatorPatch(
        "PreprocessingPipeline",
        rebuild_methods=(),
        get_network_slots=lambda pipeline: [],
        decorators={"fit": preprocessing.batch_fit, "transform": preprocessing.batch_transform},
        cls=modules.preprocessing.PreprocessingPipeline,
    ),
    # It trains its own network, and predicts through an inner estimator.
    EstimatorPatch("FinetunedTabICLBase", ("fit", "_load_pretrained"), _get_network_slots),
    ModulePatch(
        TabICL,
        {
            "_inference_forward": stages.inference_forward,
            "forward_with_cache": stages.forward_with_cache,
            "_train_forward": None,
        },
        extract_encoder_spec,
        SourceGuard(__file__, _ENCODER_CODE),
        is_stage=True,
        differentiable=False,
        training_handlers={"_train_forward": training.train_network},
    ),
    ModulePatch(
        modules.learning.ICLearning,
        _ICL_METHODS,
        extract_predictor_spec,
        SourceGuard(__file__, _ICL_CODE),
        is_stage=True,
        differentiable=False,
    ),
    ModulePatch(
        modules.layers.MultiheadAttentionBlock,
        {"forward": _run_block},
        extract_block_spec,
        SourceGuard(__file__, _BLOCK_CODE),
        training_handlers={"forward": training.train_attention_block},
    ),
]
