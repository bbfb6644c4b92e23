"""Extracts specs from tabpfn's blocks. `arch` is the Python module that defines the block's class."""

import functools
import inspect
import sys
from types import ModuleType
from typing import Any

import torch

from tfm.engine import modes
from tfm.runtime import Block, Norm, Norms, Rope, TwoWayLayer, extraction
from tfm.runtime.extraction import require_layer, require_unmodified
from tfm.runtime.spec_cache import cache_spec

NORM_CLASSES = ("_DtypeMatchingRMSNorm", "LowerPrecisionRMSNorm", "LowerPrecisionLayerNorm")


def _extract_norm(arch: ModuleType, module: Any) -> Norm | None:
    classes = [getattr(arch, name) for name in NORM_CLASSES if hasattr(arch, name)]
    return None if module is None else extraction.extract_norm(module, *classes)


@functools.cache
def has_cache(arch: ModuleType) -> bool:
    """Before 8.1, `TabPFNBlock` had no KV cache and returned only its cells."""
    return "return_kv" in inspect.signature(arch.TabPFNBlock.forward).parameters


def extract_spec(extract: Any, arch: ModuleType, module: Any, *args: Any) -> Any:
    """Call one of the extractors below, after the check that their cache cannot make."""
    registry = sys.modules.get("tabpfn.architectures.shared.attention_backends")  # since 8.3
    backends = () if registry is None else registry.registered_attention_backends()
    require_layer(
        all(type(x).__module__.startswith("tabpfn.") for x in backends), "another attention backend is registered"
    )
    return extract(module, arch, *args)


def _extract_attention(arch: ModuleType, module: Any, class_name: str) -> Block:
    scaling = getattr(require_unmodified(module, getattr(arch, class_name)), "softmax_scaling_layer", None)
    if scaling is not None:
        scaling = extraction.extract_qassmax(
            require_unmodified(scaling, arch.SoftmaxScalingMLP).base_mlp, scaling.query_mlp
        )
    return Block(
        heads=module.num_heads,
        query=extraction.extract_linear(module.q_projection),
        key=extraction.extract_linear(module.k_projection),
        value=extraction.extract_linear(module.v_projection),
        output=extraction.extract_linear(module.out_projection),
        query_norm=_extract_norm(arch, getattr(module, "q_norm", None)),
        key_norm=_extract_norm(arch, getattr(module, "k_norm", None)),
        scaling=scaling,
    )


def _add_pre_norm_mlp(arch: ModuleType, attention: Block, mlp: Any, *norms: Any) -> Block:
    query, source, before_mlp = (_extract_norm(arch, norm) for norm in norms)
    mlp_spec = extraction.extract_block_mlp(*extraction.extract_sequence(mlp, 3))
    return attention._replace(
        mlp=mlp_spec, attention_norms=Norms(query), source_norm=source, mlp_norms=Norms(before_mlp)
    )


@cache_spec
def extract_cross_spec(module: Any, arch: ModuleType) -> Block:
    attention = _extract_attention(arch, module.attn, "CrossAttention")
    return _add_pre_norm_mlp(arch, attention, module.mlp, module.layernorm_q, module.layernorm_kv, module.layernorm2)


@cache_spec
def extract_row_spec(module: Any, arch: ModuleType, rope: Any = None) -> Block:
    attention = _extract_attention(arch, module.attention, "Attention")
    if rope is not None:
        require_layer(
            extraction.get_original_class(rope) is arch.RotaryEmbedding and 2 * len(rope.freqs) == attention.head_dim,
            "the RoPE is of another class, or rotates only some channels",
        )
        attention = attention._replace(rope=Rope(rope.freqs, "interleaved" if rope.interleaved else "split_half"))
    return _add_pre_norm_mlp(arch, attention, module.mlp, module.layernorm, module.layernorm, module.layernorm_mlp)


@cache_spec
def extract_icl_spec(module: Any, arch: ModuleType) -> Block:
    attention = _extract_attention(arch, module.icl_attention, "ICLAttention")
    return _add_pre_norm_mlp(arch, attention, module.mlp, module.layernorm, module.layernorm, module.layernorm_mlp)


def _norms_upcast(arch: ModuleType, block: Block, norm: Any) -> bool:
    """Return whether autocast upcasts `norm`. Below width 512, tabpfn's norms stay in 16 bits (v2's only in fp16)."""
    weight = block.query.weight
    keeps_dtype = modes.get_compute_dtype(weight) == torch.float16 or not arch.__name__.endswith("v2")
    return modes.norms_upcast(weight, isinstance(norm, torch.nn.LayerNorm)) and not (keeps_dtype and block.width < 512)


@cache_spec
def extract_two_way_spec(module: Any, arch: ModuleType) -> TwoWayLayer:
    feature_block = _extract_attention(arch, module.per_sample_attention_between_features, "AlongRowAttention")
    sample_block = _extract_attention(arch, module.per_column_attention_between_cells, "AlongColumnAttention")
    upcasts = _norms_upcast(arch, feature_block, module.layernorm_mha1)
    return TwoWayLayer(
        feature_attention=feature_block._replace(
            attention_norms=Norms(after=_extract_norm(arch, module.layernorm_mha1)), upcasts_residual=upcasts
        ),
        sample_attention=sample_block._replace(
            attention_norms=Norms(after=_extract_norm(arch, module.layernorm_mha2)),
            mlp=extraction.extract_block_mlp(*extraction.extract_sequence(module.mlp, 3)),
            mlp_norms=Norms(after=_extract_norm(arch, module.layernorm_mlp)),
            upcasts_residual=upcasts,
        ),
    )
