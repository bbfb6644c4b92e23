"""sdm (structured-data-models): whole stages of TabICLv2, and every `sdm.nn.TransformerBlock`."""

import math
import sys
from typing import Any

import torch
from sdm import nn as sdm_nn
from sdm.cache import KVCacheEntry
from sdm.models.tabiclv2 import row_embedding
from sdm.models.tabiclv2.icl import ICLBlock
from torch import Tensor

from tfm.adapters.eight_bit_cache import read_entry
from tfm.adapters.partial_blocks import call_layer, chain_extractors
from tfm.adapters.patch_types import ModulePatch, create_block_backend, create_call_backend, require_valid_labels
from tfm.adapters.sdm import device_cache, networks
from tfm.adapters.sdm.backend import TfmAttentionBackend
from tfm.adapters.sdm.specs import (
    extract_attention_half_spec,
    extract_attention_spec,
    extract_block_spec,
    extract_encoder_spec,
    extract_predictor_spec,
    extract_softmax_scale,
)
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.training import train_block
from tfm.engine import Backend, settings
from tfm.engine.tiling import split_into_tiles
from tfm.runtime import Block, library_calls
from tfm.runtime.extraction import require, require_argument
from tfm_kernels.fallback import Cause
from tfm_kernels.layers import DenseKV, KVCache

_SDPA_CODE = [
    *qualify_names("sdm.nn.attention", "SDPA.forward"),
    *qualify_names("sdm.nn.attention_backend", "TorchAttentionBackend.forward"),
]
_BLOCK_CODE = [
    *_SDPA_CODE,
    *qualify_names("sdm.nn.attention", "TransformerBlock.forward", "Attention.forward"),
    *qualify_names("sdm.nn.glu", "SwiGLU.forward"),
    *qualify_names("sdm.nn.linear", "Linear.forward"),
    *qualify_names("sdm.nn.rms_norm", "RMSNorm.forward"),
    *qualify_names("sdm.nn.rope", "RotaryEmbedding.forward"),
    *qualify_names("sdm.nn.scaling", "QASSMax.forward", "GatedLogScale.forward", "LogScale.forward"),
    *qualify_names("sdm.nn.softplus", "SoftplusScale.forward"),
    *qualify_names("sdm.models.kumo.tabular.block", "_RoPERMSNorm.forward"),
    *qualify_names("sdm.cache", "KVCacheEntry"),
]
_STAGE_CODE = [*_BLOCK_CODE, *qualify_names("sdm.cache", "Cache._record", "Cache.is_replaying", "Cache.is_recording")]
_ENCODER_CODE = [
    *_STAGE_CODE,
    *qualify_names("sdm.models.tabiclv2.row_embedding", "RowEmbedding.forward"),
    *qualify_names("sdm.nn.set_transformer", "InducedTransformerBlock.forward"),
]
_ICL_CODE = [*_STAGE_CODE, *qualify_names("sdm.models.tabiclv2.icl", "ICLBlock._forward")]


def _read_cache_entry(entry: Any, dtype: torch.dtype) -> Any:
    require(isinstance(entry.key, Tensor) and isinstance(entry.value, Tensor), Cause.QUANTIZED_CACHE)
    require_argument(entry.key.dtype == entry.value.dtype == dtype, "the cache has another dtype")
    return read_entry(entry.key, entry.value)


def _require_plain_attention(key_counts: Any, attn_mask: Any, query_pos: Any, key_pos: Any, is_causal: bool) -> None:
    require(attn_mask is None and not is_causal, Cause.MASK)
    require_argument(query_pos is None and key_pos is None, "query_pos or key_pos is set")
    require_argument(key_counts is None or key_counts.dtype == torch.int32, "seqused_key_value is not int32")


def _get_self_attention_spec(block: Block) -> Block:
    """Without a norm for the keys, sdm projects the normed queries."""
    return block._replace(source_norm=block.attention_norms.before) if block.source_norm is None else block


def _train_block(
    module: Any,
    query: Tensor,
    key_value: Any = None,
    seqused_key_value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    query_pos: Tensor | None = None,
    key_pos: Tensor | None = None,
    *,
    is_causal: bool = False,
    return_key_value: bool | str = False,
    batch_size_limit: Any = None,
    out: Tensor | None = None,
) -> Tensor:
    _require_plain_attention(seqused_key_value, attn_mask, query_pos, key_pos, is_causal)
    require(out is None and not return_key_value and not isinstance(key_value, KVCacheEntry), Cause.GRADIENTS)
    if key_value is None:
        return train_block(_get_self_attention_spec(extract_block_spec(module)), query, query, seqused_key_value)
    return train_block(extract_block_spec(module), query, key_value, seqused_key_value)


_extract_largest_part = chain_extractors(extract_block_spec, extract_attention_half_spec, extract_attention_spec)


def _run_block(
    module: Any,
    query: Tensor,
    key_value: Any = None,
    seqused_key_value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    query_pos: Tensor | None = None,
    key_pos: Tensor | None = None,
    *,
    is_causal: bool = False,
    return_key_value: bool | str = False,
    batch_size_limit: Any = None,  # the runtime bounds memory itself
    out: Tensor | None = None,
) -> Any:
    _require_plain_attention(seqused_key_value, attn_mask, query_pos, key_pos, is_causal)
    block, extractor = _extract_largest_part(module)
    source = query if key_value is None else key_value
    key_count = source.key.size(-3) if isinstance(source, KVCacheEntry) else source.shape[-2]
    backend = create_block_backend(block, query, key_count, bool(return_key_value))
    if isinstance(key_value, KVCacheEntry):
        require_argument(not return_key_value, "return_key_value with a cached key_value")
        source = _read_cache_entry(key_value, backend.dtype)
    elif key_value is None:
        block = _get_self_attention_spec(block)
    arguments = backend, block, query, source, seqused_key_value
    if extractor is extract_attention_spec:
        result, kv = _run_with_unknown_norms(module, *arguments, key_value is None, out)
    elif return_key_value:
        result, kv = library_calls.run_cross_block_with_kv(*arguments, out=out)
    elif isinstance(source, Tensor) and seqused_key_value is None and query.numel() > 0:
        result = library_calls.run_block(backend, block, query, source, out)
    else:
        result = library_calls.run_cross_block(*arguments, out=out)
    if extractor is not extract_block_spec and module.mlp is not None:
        sequence_count = (
            sys.maxsize if batch_size_limit is None else backend.get_tile_tokens(block) // max(query.shape[-2], 1)
        )
        result = _add_unknown_mlp(module.mlp, result, sequence_count, out)
    return (result, KVCacheEntry(*kv)) if return_key_value else result


def _run_with_unknown_norms(
    module: Any,
    backend: Backend,
    block: Block,
    query: Tensor,
    source: Tensor | KVCache,
    key_counts: Tensor | None,
    is_self_attention: bool,
    out: Tensor | None,
) -> tuple[Tensor, DenseKV]:
    batch = source.shape[:-2] if isinstance(source, Tensor) else source.key.shape[:-3]
    has_one_batch = batch == query.shape[:-2] and (key_counts is None or key_counts.shape in ((), batch))
    require(has_one_batch and query.numel(), Cause.UNSUPPORTED_SHAPE, "queries and keys with equal batch dimensions")
    require(not backend.needs_graph, Cause.BELOW_THRESHOLD)
    normed = call_layer(module.query_norm, query)
    if is_self_attention and module.key_value_norm in (None, module.query_norm):
        source = normed
    elif isinstance(source, Tensor):
        source = call_layer(module.key_value_norm, source)
    branch, kv = library_calls.run_attention_branch(backend, block, normed, source, key_counts)
    return torch.add(call_layer(module.post_attn_norm, branch), query, out=out), kv


def _add_unknown_mlp(mlp: Any, x: Tensor, sequence_count: int, out: Tensor | None) -> Tensor:
    """Add `mlp(x)`, for `sequence_count` sequences at a time."""
    if x.shape[:-2].numel() <= max(sequence_count, 1):
        return torch.add(x, call_layer(mlp, x), out=out)
    for tile in split_into_tiles(x.shape[:-2], sequence_count):
        x[tile] += call_layer(mlp, x[tile])
    return x


def _run_sdpa(module: Any, query: Tensor, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    extract_softmax_scale(module)
    settings.count_step("runtime")
    proxy = object.__new__(sdm_nn.SDPA)
    vars(proxy).update(vars(module), backend=TfmAttentionBackend())
    return proxy.forward(query, key, value, *args, **kwargs)


def _require_labels(y: Tensor, class_count: int, x: Tensor, batch: tuple[int, ...]) -> None:
    require(y.shape[:-1] == batch, Cause.UNSUPPORTED_SHAPE, "x and y with the same batch dimensions")
    require_argument(y.device == x.device, "x and y are on different devices")
    require_argument(y.is_floating_point() != bool(class_count), "y.dtype does not match the task")
    require_valid_labels(y, class_count)


def _run_row_embedding(
    module: Any,
    x: Tensor,
    y: Tensor,
    *,
    train_mask: Tensor | None = None,
    max_keys: int | None = None,
    num_classes: int | None = None,
    cache: Any = None,
    generator: Any = None,
    offload: str | None = None,  # unused: the runtime materializes all cells only if they fit
) -> Tensor:
    require_argument(x.numel(), "x is empty")
    (*batch, rows, columns), tables = x.shape, math.prod(x.shape[:-2])
    replaying, recording = cache is not None and cache.is_replaying, cache is not None and cache.is_recording
    require_argument(
        train_mask is None and (max_keys is None or y.shape[-1] <= max_keys), "train_mask or max_keys is in effect"
    )
    require_argument(
        (y.shape[-1] == 0) == replaying and y.shape[-1] <= rows, "y and cache are both given or both missing"
    )
    encoder = extract_encoder_spec(module)
    backend = create_call_backend(encoder.values.weight, x, x.numel())
    is_mixed_radix = encoder.classes > 0 and (num_classes or 0) > encoder.classes
    if not replaying:
        _require_labels(y, (num_classes or 0) if is_mixed_radix else encoder.classes, x, tuple(batch))
    labelings = (
        row_embedding._mixed_radix_digits(y, row_embedding._mixed_radix_bases(num_classes, encoder.classes))
        if is_mixed_radix
        else y[None]
    )
    cached_batch = ((len(labelings),) if is_mixed_radix else ()) + (*batch, columns)
    names = [f"row_embedding.col_layer{index}" for index in range(len(encoder.column_layers))]

    def to_column_major(tensor: Tensor) -> Tensor:
        require_argument(tensor.shape[:-3] == cached_batch, "the cache is for another shape")
        return tensor.reshape(len(labelings), tables, columns, *tensor.shape[-3:]).movedim(2, 0)

    summaries = None
    if replaying:
        summaries = [_read_cache_entry(cache[name], backend.dtype).map(to_column_major) for name in names]
    labels = labelings.reshape(len(labelings), tables, y.shape[-1])
    vectors, new_kv = library_calls.run_encoder(
        backend, encoder, x.reshape(tables, rows, columns), labels, summaries, recording
    )
    for name, kv in zip(names, new_kv or () if recording else (), strict=False):
        entry = KVCacheEntry(*(tensor.movedim(0, 2).reshape(*cached_batch, *tensor.shape[-3:]) for tensor in kv))
        cache._record(name, entry, dims={-3: -5, -1: -4})
    return vectors.view(*batch, rows, vectors.shape[-1])


def _run_icl(module: Any, x: Tensor, y: Tensor, *, cache: Any, cache_prefix: str) -> Tensor:
    (*batch, rows, width), tables = x.shape, math.prod(x.shape[:-2])
    replaying, recording = cache is not None and cache.is_replaying, cache is not None and cache.is_recording
    require_argument((y.shape[-1] == 0) == replaying and x.numel(), "y and cache are both given or both missing")
    predictor = extract_predictor_spec(module)
    backend = create_call_backend(predictor.labels.weight, x)
    names = [f"{cache_prefix}.layer{index}" for index in range(len(predictor.blocks))]
    kv, labels = None, None
    if replaying:
        entries = [_read_cache_entry(cache[name], backend.dtype) for name in names]
        require_argument(list(entries[0].key.shape[:-3]) == batch, "the cache is for another shape")
        kv = [entry.map(lambda tensor: tensor.reshape(tables, *tensor.shape[-3:])) for entry in entries]
    else:
        _require_labels(y, predictor.classes, x, tuple(batch))
        labels = y.reshape(tables, -1)
    vectors = x.reshape(tables, rows, width)
    outputs, new_kv = library_calls.run_predictor(backend, predictor, vectors, y.shape[-1], labels, kv, recording)
    for name, layer in zip(names, new_kv, strict=False):
        cache._record(
            name, KVCacheEntry(*(tensor.view(*batch, *tensor.shape[1:]) for tensor in layer)), dims={-3: -4, -2: -3}
        )
    return outputs.view(*batch, *outputs.shape[1:])


PATCHES = [
    *networks.PATCHES,
    device_cache.PATCH,
    ModulePatch(
        row_embedding.RowEmbedding,
        {"forward": _run_row_embedding},
        extract_encoder_spec,
        SourceGuard(__file__, _ENCODER_CODE),
        is_stage=True,
    ),
    ModulePatch(
        ICLBlock, {"_forward": _run_icl}, extract_predictor_spec, SourceGuard(__file__, _ICL_CODE), is_stage=True
    ),
    ModulePatch(
        sdm_nn.TransformerBlock,
        {"forward": _run_block},
        extract_block_spec,
        SourceGuard(__file__, _BLOCK_CODE),
        extract_attention_spec=extract_attention_spec,
        training_handlers={"forward": _train_block},
    ),
    ModulePatch(
        sdm_nn.SDPA,
        {"forward": _run_sdpa},
        extract_softmax_scale,
        SourceGuard(__file__, _SDPA_CODE),
        covered_by=sdm_nn.TransformerBlock,
    ),
]
