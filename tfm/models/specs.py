"""Extracts specs from `tfm.nn` modules."""

from typing import Any

from torch import nn

import tfm.nn
from tfm.engine import modes
from tfm.runtime import Block, InducedLayer, Mlp, Norm, Norms, Rope, TwoWayLayer, extraction
from tfm.runtime.spec_cache import cache_spec
from tfm_kernels.layers import split_linear


def extract_normed_mlp(module: Any) -> tuple[Norm, Mlp]:
    norm, *layers = extraction.extract_sequence(module, 4)
    return extraction.extract_norm(norm), extraction.extract_mlp(*layers)


@cache_spec
def extract_transformer_block(module: Any) -> Block:
    attention = extraction.require_unmodified(
        extraction.require_unmodified(module, tfm.nn.TransformerBlock).attn, tfm.nn.Attention
    )
    packed, rope, scaling = (
        extraction.extract_linear(attention.qkv_lin),
        attention.query_transform,
        attention.query_scaling,
    )
    extraction.require_layer(rope is attention.key_transform, "query_transform and key_transform differ")
    query, key, value = split_linear(packed, [packed.weight.shape[1]] * 3)
    mlp_norm, mlp = extract_normed_mlp(module.mlp)
    return Block(
        heads=attention.heads,
        query=query,
        key=key,
        value=value,
        output=extraction.extract_linear(attention.out_lin),
        mlp=mlp,
        attention_norms=Norms(before=extraction.extract_norm(module.query_norm)),
        source_norm=extraction.extract_norm(module.key_value_norm),
        mlp_norms=Norms(before=mlp_norm),
        rope=None
        if rope is None
        else Rope(extraction.require_unmodified(rope, tfm.nn.RotaryEmbedding).inv_freq, rope.layout),
        scaling=None if scaling is None else extraction.require_unmodified(scaling, tfm.nn.QASSMax).describe(),
    )


def extract_induced_layer(module: Any) -> InducedLayer:
    points = extraction.require_unmodified(module, tfm.nn.InducedBlock).inducing_points
    return InducedLayer(
        points, extract_transformer_block(module.inducing_block), extract_transformer_block(module.output_block)
    )


def _extract_attention(module: Any, norm: Any) -> Block:
    block = extraction.extract_multihead(extraction.require_unmodified(module, nn.MultiheadAttention))
    extraction.require_unmodified(module.out_proj, nn.Linear)
    norms = Norms(after=extraction.extract_norm(norm))
    return block._replace(attention_norms=norms, upcasts_residual=modes.norms_upcast(block.query.weight))


@cache_spec
def extract_two_way_block(module: Any) -> TwoWayLayer:
    extraction.require_unmodified(module, tfm.nn.TwoWayBlock)
    sample_attention = _extract_attention(module.self_attention_between_datapoints, module.norm2)
    mlp = Mlp(extraction.extract_linear(module.linear1), extraction.extract_linear(module.linear2))
    return TwoWayLayer(
        feature_attention=_extract_attention(module.self_attention_between_features, module.norm1),
        sample_attention=sample_attention._replace(
            mlp=mlp, mlp_norms=Norms(after=extraction.extract_norm(module.norm3))
        ),
    )
