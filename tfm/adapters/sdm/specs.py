"""Extracts specs from sdm's modules."""

import functools
from typing import Any

import torch
from sdm import nn as sdm_nn
from sdm.models.kumo.tabular.block import _RoPERMSNorm
from sdm.models.tabiclv2.icl import ICLBlock
from sdm.models.tabiclv2.row_embedding import RowEmbedding
from sdm.nn.attention_backend import AttentionBackend
from sdm.nn.linear import Linear as SdmLinear
from torch import nn

from tfm.adapters.patch_types import require_unmodified_methods
from tfm.engine import modes
from tfm.runtime import (
    Block,
    Encoder,
    Head,
    InContextNetwork,
    InducedLayer,
    Linear,
    Mlp,
    Norm,
    Norms,
    Predictor,
    QueryScaling,
    Rope,
    extraction,
)
from tfm.runtime.extraction import require, require_layer, require_unmodified
from tfm.runtime.spec_cache import cache_spec, is_differentiable, register_derived_tensor, run_in_each_call
from tfm_kernels.fallback import Cause
from tfm_kernels.layers import split_linear

_NORMS = (nn.LayerNorm, nn.RMSNorm)


def _extract_linear(module: Any) -> Linear:
    return extraction.extract_linear(module, SdmLinear)


def _extract_norm(module: Any) -> Norm | None:
    return None if module is None else extraction.extract_norm(module, sdm_nn.RMSNorm)


def _norm_upcasts(module: Any, weight: torch.Tensor) -> bool:
    """Return whether `module` is a norm that outputs fp32 under autocast. sdm's RMSNorm casts its result back."""
    is_torch_norm = isinstance(module, _NORMS) and not isinstance(module, sdm_nn.RMSNorm)
    return is_torch_norm and modes.norms_upcast(weight, isinstance(module, nn.LayerNorm))


def _list_layers(module: Any) -> list[Any]:
    if isinstance(module, nn.Sequential):
        return list(require_unmodified(module, nn.Sequential, _RoPERMSNorm))
    return [] if module is None else [module]


def _pop_if(layers: list[Any], cls: Any, index: int = 0) -> Any:
    return layers.pop(index) if layers and isinstance(layers[index], cls) else None


def _extract_qk_transform(module: Any) -> tuple[Rope | None, Norm | None]:
    layers = _list_layers(module)
    rope, norm, gain = (
        _pop_if(layers, sdm_nn.RotaryEmbedding),
        _pop_if(layers, _NORMS),
        _pop_if(layers, sdm_nn.SoftplusScale),
    )
    require_layer(
        not layers and (gain is None or norm is not None), "a query or key transform is not RoPE, norm and scale"
    )
    norm_spec = _extract_norm(norm)
    if gain is not None and norm_spec is not None:
        # Fold the scale into the preceding norm's weight.
        require_unmodified(gain, sdm_nn.SoftplusScale)
        weight = torch.ones_like(gain.weight) if norm.weight is None else norm.weight
        norm_spec = norm_spec._replace(weight=register_derived_tensor(lambda: gain.forward(weight.float())))
        require_layer(norm_spec.bias is None, "a scaled norm has a bias")
    if rope is None:
        return None, norm_spec
    require_layer(
        require_unmodified(rope, sdm_nn.RotaryEmbedding).rotary_channels == rope.channels,
        "the RoPE rotates only some channels",
    )
    return Rope(rope.inv_freq, rope.layout), norm_spec


def _extract_scaling(module: Any) -> QueryScaling | None:
    if module is None:
        return None
    if isinstance(require_unmodified(module, sdm_nn.QASSMax, sdm_nn.GatedLogScale, sdm_nn.LogScale), sdm_nn.QASSMax):
        return extraction.extract_qassmax(module.scale, module.gate)
    gated = isinstance(module, sdm_nn.GatedLogScale)
    return QueryScaling(
        module.head_scale, extraction.extract_mlp(*extraction.extract_sequence(module.gate, 3)) if gated else None
    )


def _extract_mlp(module: Any) -> tuple[Mlp | None, Norms]:
    if module is None:
        return None, Norms()
    layers = _list_layers(module)
    norms = Norms(before=_extract_norm(_pop_if(layers, _NORMS)), on_branch=_extract_norm(_pop_if(layers, _NORMS, -1)))
    if len(layers) == 1:
        glu = require_unmodified(layers[0], sdm_nn.SwiGLU)
        return Mlp(_extract_linear(glu.up_lin), _extract_linear(glu.down_lin), _extract_linear(glu.gate_lin)), norms
    require_layer(len(layers) == 3, "the MLP is not two linear layers around an activation, or SwiGLU")
    return extraction.extract_block_mlp(layers[0], layers[1], layers[2], _extract_linear), norms


def extract_softmax_scale(module: Any) -> float | None:
    require(not (module.training and module.dropout), Cause.DROPOUT)
    supported = [AttentionBackend._registry[name] for name in ("torch", "tfm")]
    require_layer(type(module.backend) in supported, f"attention uses {type(module.backend).__name__}")
    require(module.backend.kv_cache_format is None, Cause.QUANTIZED_CACHE)
    require_layer(not module.backend.use_query_scale, "the cache holds a query scale")
    require_layer(module.scale is None or module.scale > 0, "the softmax scale is not positive")
    return module.scale


def _require_equal_frequencies(first: Rope, second: Rope) -> None:
    require(not modes.is_capturing(first.inv_freq.device), Cause.CAPTURING, "comparing the two RoPEs")
    require_layer(first.inv_freq.equal(second.inv_freq), "the two RoPEs differ")


@cache_spec
def extract_attention_spec(module: Any) -> Block:
    """Extract a block without its norms and its MLP."""
    attention = require_unmodified_methods(module.attn, sdm_nn.Attention)
    require_layer(attention.gate is None, "attention has an output gate")
    query, key, value = split_linear(
        _extract_linear(attention.qkv_lin), [attention.q_dim, attention.kv_dim, attention.kv_dim]
    )
    rope, query_norm = _extract_qk_transform(attention.query_transform)
    key_rope, key_norm = _extract_qk_transform(attention.key_transform)
    if rope is not None and key_rope is not None and rope.layout == key_rope.layout:
        if rope.inv_freq is not key_rope.inv_freq:
            is_trained = is_differentiable() and modes.needs_gradients(rope.inv_freq, key_rope.inv_freq)
            require_layer(not is_trained, "queries and keys train separate RoPE frequencies")
            run_in_each_call(functools.partial(_require_equal_frequencies, rope, key_rope))
    else:
        require_layer(rope is None and key_rope is None, "the two RoPEs differ")
    return Block(
        heads=attention.num_query_heads,
        query=query,
        key=key,
        value=value,
        output=_extract_linear(attention.out_lin),
        rope=rope,
        query_norm=query_norm,
        key_norm=key_norm,
        scaling=_extract_scaling(attention.query_scaling),
        softmax_scale=extract_softmax_scale(require_unmodified(attention.sdpa, sdm_nn.SDPA)),
    )


@cache_spec
def extract_attention_half_spec(module: Any) -> Block:
    """Extract a block without its MLP."""
    block = extract_attention_spec(module)
    return block._replace(
        attention_norms=Norms(_extract_norm(module.query_norm), on_branch=_extract_norm(module.post_attn_norm)),
        source_norm=_extract_norm(module.key_value_norm),
        upcasts_residual=_norm_upcasts(module.post_attn_norm, block.query.weight),
    )


@cache_spec
def extract_block_spec(module: Any) -> Block:
    block, (mlp, mlp_norms) = extract_attention_half_spec(module), _extract_mlp(module.mlp)
    mlp_upcasts = any(_norm_upcasts(layer, block.query.weight) for layer in _list_layers(module.mlp)[-1:])
    return block._replace(mlp=mlp, mlp_norms=mlp_norms, upcasts_residual=block.upcasts_residual or mlp_upcasts)


def _extract_block(module: Any) -> Block:
    block = extract_block_spec(require_unmodified_methods(module, sdm_nn.TransformerBlock))
    require_layer(block.source_norm is not None, "a block has no norm for its keys")
    return block


def _extract_labels(module: Any) -> Linear:
    return _extract_linear(module.y_lin) if module.y_emb is None else extraction.extract_embedding(module.y_emb)


@cache_spec
def extract_encoder_spec(module: Any) -> Encoder:
    induced = [require_unmodified_methods(layer, sdm_nn.InducedTransformerBlock) for layer in module.col_layers]
    require_layer(len(induced) > 0, "a stage has no blocks")
    return Encoder(
        values=_extract_linear(module.lin),
        offsets=tuple(2**i for i in range(module.lin.in_features)),
        labels=_extract_labels(module),
        classes=module.num_classes,
        column_layers=tuple(
            InducedLayer(x.inducing_points, _extract_block(x.inducing_block), _extract_block(x.output_block))
            for x in induced
        ),
        cls_tokens=module.readout_token,
        row_blocks=tuple(map(_extract_block, module.row_layers)),
        row_norm=_extract_norm(module.norm),
        upcasts_rows=_norm_upcasts(module.norm, module.readout_token),
    )


@cache_spec
def extract_predictor_spec(module: Any) -> Predictor:
    require_layer(len(module.layers) > 0, "a stage has no blocks")
    up, activation, down = extraction.extract_sequence(module.head, 3)
    head = Head(_extract_norm(module.norm), extraction.extract_mlp(up, activation, down, _extract_linear))
    return Predictor(_extract_labels(module), module.num_classes, tuple(map(_extract_block, module.layers)), head)


def extract_network_spec(network: Any) -> InContextNetwork:
    encoder = extract_encoder_spec(require_unmodified_methods(network.row_embedding, RowEmbedding))
    return InContextNetwork(encoder, extract_predictor_spec(require_unmodified_methods(network.icl_block, ICLBlock)))
