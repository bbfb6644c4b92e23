"""Plain PyTorch: `nn.TransformerEncoderLayer`, `nn.MultiheadAttention`, and the blocks of `tfm.nn`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tfm.nn
from tfm.adapters.attention_weights import DifferentiableWeights, LazyWeights
from tfm.adapters.partial_blocks import call_layer, chain_extractors
from tfm.adapters.patch_types import ModulePatch, create_call_backend, run_residual_block
from tfm.adapters.training import count_unpadded_keys, create_training_backend, train_block
from tfm.engine import Backend, Route, modes, profitability
from tfm.engine.routes import KERNEL_BACKENDS
from tfm.engine.tiling import count_tokens
from tfm.models import specs
from tfm.ops import gradients
from tfm.runtime import Block, extraction, library_calls
from tfm.runtime.extraction import require, require_argument
from tfm.runtime.inference import runtime_call
from tfm.runtime.spec_cache import cache_spec
from tfm_kernels.fallback import Cause


def _count_flops(x: Tensor, source: Tensor, batch_first: bool) -> int:
    """Return the FLOPs of the projections and attention from the shapes alone, which keeps small calls cheap."""
    require(min(x.ndim, source.ndim) >= 2, Cause.UNSUPPORTED_SHAPE, "an input with at least 2 dimensions")
    require(x.numel(), Cause.BELOW_THRESHOLD)
    return 4 * x.numel() * (2 * x.shape[-1] + source.shape[-2 if batch_first else 0])


def _require_profitable(x: Tensor, source: Tensor, batch_first: bool = True, has_native_form: bool = False) -> None:
    flops = _count_flops(x, source, batch_first)
    if has_native_form or not x.is_cpu:  # on a CPU, one planned launch beats a module's many calls at any size
        require(not profitability.is_call_too_small(flops, x.device), Cause.BELOW_THRESHOLD)


def _require_same_batch_and_width(x: Tensor, source: Tensor) -> None:
    is_same = x.shape[:-2] == source.shape[:-2] and x.shape[-1] == source.shape[-1]
    require(is_same, Cause.UNSUPPORTED_SHAPE, "queries and keys with the same batch dimensions and width")


def _create_kernel_backend(block: Block, x: Tensor) -> Backend:
    require(x.shape[-1] == block.width, Cause.UNSUPPORTED_SHAPE, f"an input of width {block.width}")
    backend = create_call_backend(block.query.weight, x)
    require(backend.name in KERNEL_BACKENDS, Cause.PYTORCH_IS_FAST, "its own modules, where no kernel can run")
    return backend


def _to_batch_first(x: Tensor, batch_first: bool) -> Tensor:
    """Swap the sequence and batch dimensions unless `batch_first`. This is its own inverse."""
    return x if batch_first or x.ndim == 2 else x.transpose(0, 1)


def _takes_fast_path(attention: Any, x: Tensor) -> bool:
    """Return whether PyTorch would run its native self-attention, whose result has other strides than usual."""
    is_eligible = attention.batch_first and x.ndim == 3 and attention.num_heads % 2 == 0 and not attention.training
    if not is_eligible or attention.in_proj_bias is None or x.dtype != attention.in_proj_bias.dtype:
        return False
    is_intercepted = torch.is_autocast_enabled() or torch.overrides.has_torch_function((x,))
    return torch.backends.mha.get_fastpath_enabled() and not is_intercepted


def _is_native_layer(module: Any, src: Tensor) -> bool:
    """Return whether PyTorch would run the layer natively, and so ignore the code of its submodules."""
    if not isinstance(module.self_attn, nn.MultiheadAttention):
        return False
    is_eligible = module.activation_relu_or_gelu and not module.training and _takes_fast_path(module.self_attn, src)
    return is_eligible and module.norm1.eps == module.norm2.eps


def _ends_with_residual_sum(module: Any, src: Tensor) -> bool:
    """Return whether PyTorch's result would take its strides from `src`. Otherwise it is contiguous."""
    return module.norm_first and not _is_native_layer(module, src)


def _run_encoder_layer(
    module: Any, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
) -> Tensor:
    require(src_mask is None and src_key_padding_mask is None and not is_causal, Cause.MASK)
    batch_first = module.self_attn.batch_first
    _require_profitable(src, src, batch_first, _is_native_layer(module, src))
    require(src.ndim <= 3, Cause.UNSUPPORTED_SHAPE, "src.ndim <= 3")
    block, extractor = _extract_largest_part(module)
    if extractor is not extract_layer_spec and _is_native_layer(module, src):
        extract_layer_spec(module)  # raises with the reason
    backend = _create_kernel_backend(block, src)
    if extractor is _extract_attention_spec:
        x = _add_branch(module, module.norm1, functools.partial(_attend_self, module, backend, block), src)
    else:
        keeps_strides = not src.is_contiguous() and _ends_with_residual_sum(module, src)
        x = (library_calls.allocate_like_input if keeps_strides else library_calls.allocate_result)(backend, block, src)
        library_calls.run_row_block(
            backend, block, _to_batch_first(src, batch_first), out=_to_batch_first(x, batch_first)
        )
    if extractor is extract_layer_spec:
        return x
    return _add_branch(module, module.norm2, functools.partial(call_layer, module._ff_block), x)


def _train_encoder_layer(
    module: Any, src: Tensor, src_mask: Any = None, src_key_padding_mask: Any = None, is_causal: bool = False
) -> Tensor:
    require(src_mask is None and not is_causal, Cause.MASK)
    require(src.ndim in (2, 3), Cause.UNSUPPORTED_SHAPE, "src.ndim of 2 or 3")
    x = _to_batch_first(src, module.self_attn.batch_first)
    out = train_block(extract_layer_spec(module), x, x, count_unpadded_keys(src_key_padding_mask, x))
    out = _to_batch_first(out, module.self_attn.batch_first)
    return out if module.norm_first else out.contiguous()


def _attend_self(module: Any, backend: Backend, block: Block, x: Tensor) -> Tensor:
    tokens = _to_batch_first(x, module.self_attn.batch_first)
    branch, _ = library_calls.run_attention_branch(backend, block, tokens, tokens)
    return module.dropout1(_to_batch_first(branch, module.self_attn.batch_first))


def _add_branch(module: Any, norm: nn.Module, branch: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return x + branch(norm(x)) if module.norm_first else norm(x + branch(x))


def _get_attention(module: Any) -> Any:
    return extraction.require_unmodified(module.self_attn, nn.MultiheadAttention)


@cache_spec
def extract_layer_spec(module: Any) -> Block:
    return extraction.extract_encoder_layer(module, _get_attention(module))


@cache_spec
def _extract_half_spec(module: Any) -> Block:
    return extraction.extract_attention_half(module, _get_attention(module))


@cache_spec
def _extract_attention_spec(module: Any) -> Block:
    return extraction.extract_multihead(_get_attention(module))


_extract_largest_part = chain_extractors(extract_layer_spec, _extract_half_spec, _extract_attention_spec)
extract_mha_spec = cache_spec(extraction.extract_multihead)


@runtime_call
def _compute_mha(
    backend: Backend, block: Block, x: Tensor, source: Tensor, is_batch_major: bool
) -> tuple[Tensor, Tensor, Tensor]:  # (output, queries, keys)
    block = backend.prepare(block, max(count_tokens(x), count_tokens(source)))
    q, kv = backend.project_queries(block, x), backend.project_keys(block, source)
    attention_output = backend.attend_rows(q, kv, block.scale, None).flatten(-2)
    return backend.linear(_to_batch_first(attention_output, is_batch_major), block.output), q, kv.key


def _get_mha_tokens(module: Any, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Return `query` and `key` as `[..., tokens, width]`, if the call is supported."""
    _require_profitable(query, key, module.batch_first, has_native_form=True)
    require_argument(key is value or key.is_set_to(value), "key and value are different tensors")
    x, source = (_to_batch_first(tokens, module.batch_first) for tokens in (query, key))
    _require_same_batch_and_width(x, source)
    require(x.ndim <= 3 and source.numel(), Cause.UNSUPPORTED_SHAPE, "query.ndim <= 3, and at least one key")
    require_argument(x.dtype == source.dtype, "query and key differ in dtype")
    return x, source


def _run_mha(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    require(key_padding_mask is None and attn_mask is None and not is_causal, Cause.MASK)
    x, source = _get_mha_tokens(module, query, key, value)
    require(not profitability.is_gemm_too_small(_count_flops(x, source, True), x), Cause.BELOW_THRESHOLD)
    block = extract_mha_spec(module)
    is_batch_major = query is key is value and _takes_fast_path(module, query)
    out, q, k = _compute_mha(_create_kernel_backend(block, x), block, x, source, is_batch_major)
    out = modes.drop_view_base(_to_batch_first(out, is_batch_major == module.batch_first))
    return out, LazyWeights(q, k, average_attn_weights) if need_weights else None


def _train_mha(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Any = None,
    need_weights: bool = True,
    attn_mask: Any = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    require(attn_mask is None and not is_causal and not (need_weights and key_padding_mask is not None), Cause.MASK)
    x, source = _get_mha_tokens(module, query, key, value)
    block, key_counts = extract_mha_spec(module), count_unpadded_keys(key_padding_mask, source)
    backend = create_training_backend(block, x, source.shape[-2])
    # `key` and `value` have equal data, but each has its own gradient.
    tokens = x, source, _to_batch_first(value, module.batch_first)
    layers = block.query, block.key, block.value
    q, k, v = (F.linear(x, *layer).unflatten(-1, (block.heads, -1)) for x, layer in zip(tokens, layers, strict=True))
    attention_output = gradients.attend(Route(backend.name, strict=backend.strict), q, k, v, block.scale, key_counts)
    out = F.linear(_to_batch_first(attention_output.flatten(-2), False).contiguous(), *block.output)  # sequence-major
    weights = DifferentiableWeights.apply(q, k, average_attn_weights) if need_weights else None
    return _to_batch_first(out, not module.batch_first), weights


def _run_transformer_block(module: Any, x: Tensor, source: Tensor) -> Tensor:
    _require_profitable(x, source)
    _require_same_batch_and_width(x, source)
    block = specs.extract_transformer_block(module)
    return run_residual_block(_create_kernel_backend(block, x), block, x, source)


def _run_two_way_block(module: Any, cells: Tensor, context_rows: int) -> Tensor:
    _require_profitable(cells, cells)
    require(cells.ndim == 4 and context_rows > 0, Cause.UNSUPPORTED_SHAPE, "cells.ndim == 4 and context_rows > 0")
    feature_block, sample_block = specs.extract_two_way_block(module)
    backend = _create_kernel_backend(feature_block, cells)
    # The module's own output is column-major.
    columns = library_calls.allocate_result(backend, feature_block, cells.transpose(1, 2))
    cells = library_calls.run_row_block(backend, feature_block, cells, out=columns.transpose(1, 2))
    library_calls.run_cross_block(backend, sample_block, columns, columns[:, :, :context_rows], out=columns)
    return cells


def _train_transformer_block(module: Any, x: Tensor, source: Tensor) -> Tensor:
    _require_same_batch_and_width(x, source)
    return train_block(specs.extract_transformer_block(module), x, source)


def _train_two_way_block(module: Any, cells: Tensor, context_rows: int) -> Tensor:
    require(cells.ndim == 4 and context_rows > 0, Cause.UNSUPPORTED_SHAPE, "cells.ndim == 4 and context_rows > 0")
    feature_block, sample_block = specs.extract_two_way_block(module)
    columns = train_block(feature_block, cells, cells).transpose(1, 2)
    return train_block(sample_block, columns, context_rows).transpose(1, 2)


PATCHES = [
    # No handler: this patch only pauses single-call routing, which would disable the fast path.
    ModulePatch(nn.TransformerEncoder, {"forward": None}, None, is_stage=True, has_fast_path=True),
    ModulePatch(
        nn.TransformerEncoderLayer,
        {"forward": _run_encoder_layer},
        extract_layer_spec,
        has_fast_path=True,
        extract_attention_spec=_extract_attention_spec,
        training_handlers={"forward": _train_encoder_layer},
    ),
    ModulePatch(
        nn.MultiheadAttention,
        {"forward": _run_mha},
        extract_mha_spec,
        has_fast_path=True,
        covered_by=nn.Module,
        training_handlers={"forward": _train_mha},
    ),
    ModulePatch(
        tfm.nn.TransformerBlock,
        {"forward": _run_transformer_block},
        specs.extract_transformer_block,
        training_handlers={"forward": _train_transformer_block},
    ),
    ModulePatch(
        tfm.nn.TwoWayBlock,
        {"forward": _run_two_way_block},
        specs.extract_two_way_block,
        training_handlers={"forward": _train_two_way_block},
    ),
]
