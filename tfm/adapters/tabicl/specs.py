"""Extracts specs from tabicl's modules."""

from typing import Any

from tfm.adapters.patch_types import require_unmodified_methods
from tfm.adapters.tabicl.modules import embedding, encoders, interaction, layers, learning, ssmax, tabicl
from tfm.adapters.tabicl.modules import rope as rotary
from tfm.engine import modes
from tfm.runtime import (
    Block,
    Encoder,
    Head,
    InContextNetwork,
    InducedLayer,
    Predictor,
    QueryScaling,
    Rope,
    extraction,
)
from tfm.runtime.extraction import require_layer, require_unmodified
from tfm.runtime.spec_cache import cache_spec


def _extract_rope(module: Any) -> Rope | None:
    if module is None:
        return None
    is_plain = (
        not require_unmodified_methods(module, rotary.RotaryEmbedding).use_xpos and module.interpolate_factor == 1
    )
    require_layer(is_plain and module.default_seq_dim == -2, "the RoPE uses xpos, interpolation or another axis")
    return Rope(module.freqs, "interleaved" if module.interleaved else "split_half")


def _extract_scaling(module: Any) -> QueryScaling | None:
    if module is None:
        return None
    if isinstance(require_unmodified(module, ssmax.SSMax, ssmax.QASSMaxMLP), ssmax.SSMax):
        return QueryScaling(module.scales)
    require_layer(module.elementwise, "the QASSMax is not elementwise")
    return extraction.extract_qassmax(module.base_mlp, module.query_mlp)


@cache_spec
def extract_block_spec(module: Any, rope: Any = None) -> Block:
    attention = require_unmodified(module.attn, layers.MultiheadAttention)
    block = extraction.extract_encoder_layer(module, attention)._replace(
        rope=_extract_rope(rope), scaling=_extract_scaling(attention.ssmax_layer)
    )
    require_layer(
        block.rope is None or 2 * len(block.rope.inv_freq) == block.head_dim, "the RoPE rotates only some channels"
    )
    return block


def _extract_block(module: Any, rope: Any = None) -> Block:
    return extract_block_spec(require_unmodified_methods(module, layers.MultiheadAttentionBlock), rope)


def extract_encoder_spec(model: Any) -> Encoder:
    return _extract_stages(model.col_embedder, model.row_interactor)


@cache_spec
def _extract_stages(columns: Any, rows: Any) -> Encoder:
    require_unmodified_methods(columns, embedding.ColEmbedding)
    require_unmodified_methods(rows, interaction.RowInteraction)
    is_plain = columns.target_aware and not columns.affine and columns.feature_group in (False, True, "same")
    require_layer(
        is_plain and rows.norm_first and columns.reserve_cls_tokens == rows.num_cls, "the embedding is not TabICLv2's"
    )
    induced = [
        require_unmodified_methods(b, layers.InducedSelfAttentionBlock)
        for b in require_unmodified_methods(columns.tf_col, encoders.SetTransformer).blocks
    ]
    require_layer(len(induced) > 0 and len(rows.tf_row.blocks) > 0, "a stage has no blocks")
    return Encoder(
        values=extraction.extract_linear(columns.in_linear, layers.SkippableLinear),
        offsets=tuple(2**i for i in range(columns.feature_group_size)) if columns.feature_group else (0,),
        labels=extraction.extract_linear(columns.y_encoder, layers.OneHotAndLinear),
        classes=columns.max_classes,
        column_layers=tuple(
            InducedLayer(b.ind_vectors, _extract_block(b.multihead_attn1), _extract_block(b.multihead_attn2))
            for b in induced
        ),
        cls_tokens=rows.cls_tokens,
        row_blocks=tuple(_extract_block(block, rows.tf_row.rope) for block in rows.tf_row.blocks),
        row_norm=extraction.extract_norm(rows.out_ln),
        upcasts_rows=modes.norms_upcast(rows.cls_tokens),
    )


@cache_spec
def extract_predictor_spec(icl: Any) -> Predictor:
    require_layer(
        require_unmodified_methods(icl.tf_icl, encoders.Encoder).rope is None and len(icl.tf_icl.blocks),
        "the ICL stage has RoPE or no blocks",
    )
    return Predictor(
        labels=extraction.extract_linear(icl.y_encoder, layers.OneHotAndLinear),
        classes=icl.max_classes,
        blocks=tuple(_extract_block(block) for block in icl.tf_icl.blocks),
        head=Head(
            extraction.extract_norm(icl.ln) if icl.norm_first else None,
            extraction.extract_mlp(*extraction.extract_sequence(icl.decoder, 3)),
        ),
    )


def extract_network_spec(model: Any) -> InContextNetwork:
    predictor = extract_predictor_spec(require_unmodified_methods(model.icl_predictor, learning.ICLearning))
    return InContextNetwork(extract_encoder_spec(require_unmodified_methods(model, tabicl.TabICL)), predictor)
