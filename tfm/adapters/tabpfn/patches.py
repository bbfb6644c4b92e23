"""tabpfn: every block of v2 to v3.5. The runtime tiles each block itself, whatever the memory-saving factor."""

import importlib
import importlib.util
from functools import partial
from types import ModuleType
from typing import Any

from tabpfn.architectures import kv_cache
from tabpfn.architectures.kv_cache import KVCacheEntry
from torch import Tensor

from tfm.adapters.patch_types import ModulePatch, create_block_backend, run_residual_block
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.tabpfn import contexts, estimators, training
from tfm.adapters.tabpfn.cache_entries import read_cache_entry, require_supported_cache
from tfm.adapters.tabpfn.specs import (
    NORM_CLASSES,
    extract_cross_spec,
    extract_icl_spec,
    extract_row_spec,
    extract_spec,
    extract_two_way_spec,
    has_cache,
)
from tfm.engine import Backend
from tfm.engine.torch_backend import FewerKeyHeads
from tfm.runtime import Block, library_calls
from tfm_kernels.layers import select_first_heads

_CACHE_CODE = ("KVCacheEntry", "QuantizedKVCacheEntry", "QuantizedKVCacheEntry.dequantize")


def _import_architectures(*versions: str) -> list[ModuleType]:
    names = [f"tabpfn.architectures.tabpfn_{version}" for version in versions]
    return [importlib.import_module(name) for name in names if importlib.util.find_spec(name)]


def _get_reusable_input(x: Tensor, save_peak_memory_factor: int | None) -> Tensor | None:
    """Return `x` if the block may overwrite it, as in tabpfn's memory-saving mode."""
    return x if save_peak_memory_factor is not None and x.is_contiguous() else None


def _run_cross_block(arch: ModuleType, module: Any, x_BQE: Tensor, context_BVE: Tensor, **_: Any) -> Tensor:
    """Run either block of an induced layer."""
    block = extract_spec(extract_cross_spec, arch, module)
    return run_residual_block(create_block_backend(block, x_BQE, context_BVE.shape[-2]), block, x_BQE, context_BVE)


def _run_row_block(
    arch: ModuleType, module: Any, x_BRCE: Tensor, rope: Any = None, save_peak_memory_factor: Any = None, **_: Any
) -> Tensor:
    block = extract_spec(extract_row_spec, arch, module, rope)
    backend = create_block_backend(block, x_BRCE, x_BRCE.shape[-2])
    return library_calls.run_row_block(backend, block, x_BRCE, out=_get_reusable_input(x_BRCE, save_peak_memory_factor))


def _run_readout(
    arch: ModuleType, module: Any, query_BRQE: Tensor, context_BRCE: Tensor, rope: Any = None, **_: Any
) -> Tensor:
    block = extract_spec(extract_row_spec, arch, module, rope)
    return run_residual_block(
        create_block_backend(block, query_BRQE, context_BRCE.shape[-2]), block, query_BRQE, context_BRCE
    )


def _create_context_backend(block: Block, x: Tensor, context_rows: int | None, entry: Any, return_kv: bool) -> Backend:
    """`x` is `[tables, rows, ..., width]`."""
    key_count = (context_rows or x.shape[1]) if entry is None else entry.key.shape[-3]
    return create_block_backend(block, x, key_count, return_kv)


def _attend_to_context(
    backend: Backend,
    block: Block,
    x: Tensor,
    context_rows: int | None,
    heads: int | None,
    entry: Any,
    return_kv: bool,
    out: Tensor | None,
) -> tuple[Tensor, Any]:
    """Attend to the first `context_rows`, or to the cache `entry`. Query rows and the cache use `heads` key heads."""
    if entry is not None:
        kv = read_cache_entry(entry)
        if x.ndim > 3:
            kv = kv.map(lambda tensor: tensor.view(*x.shape[:-2], *tensor.shape[1:]))
        return library_calls.run_cross_block(backend, block, x, kv, out=out), None
    fewer_heads = None if heads is None or context_rows is None else FewerKeyHeads(context_rows, heads)
    args = backend, block, x, x[..., :context_rows, :], None, fewer_heads
    if not return_kv:
        return library_calls.run_cross_block(*args, out=out), None
    result, kv = library_calls.run_cross_block_with_kv(*args, out=out)
    return result, KVCacheEntry(*(tensor.flatten(0, -4).contiguous() for tensor in select_first_heads(kv, heads)))


def _run_icl_block(
    arch: ModuleType,
    module: Any,
    x_BRE: Tensor,
    single_eval_pos: int | None,
    save_peak_memory_factor: int | None = None,
    *,
    cached_kv: Any = None,
    return_kv: bool = False,
    attention_backend: Any = None,  # before 8.0.2, a choice between kernels for the same attention
) -> tuple[Tensor, Any]:
    entry = None if return_kv else cached_kv
    require_supported_cache(entry)
    heads, out = module.icl_attention.num_kv_heads_test, _get_reusable_input(x_BRE, save_peak_memory_factor)
    block = extract_spec(extract_icl_spec, arch, module)
    backend = _create_context_backend(block, x_BRE, single_eval_pos, entry, return_kv)
    return _attend_to_context(backend, block, x_BRE, single_eval_pos, heads, entry, return_kv, out)


def _run_two_way_block(
    arch: ModuleType,
    module: Any,
    x_BRCE_container: Tensor | list[Tensor],
    single_eval_pos: int | None,
    save_peak_memory_factor: int | None,
    *,
    cached_kv: Any = None,
    return_kv: bool = False,
) -> Any:
    require_supported_cache(cached_kv)
    feature_block, sample_block = extract_spec(extract_two_way_spec, arch, module)
    cells = x_BRCE_container if isinstance(x_BRCE_container, Tensor) else x_BRCE_container[0]
    backend = _create_context_backend(sample_block, cells, single_eval_pos, cached_kv, return_kv)
    may_fall_back = backend.needs_graph  # also after feature attention, so keep the input intact
    out = None if may_fall_back else _get_reusable_input(cells, save_peak_memory_factor)
    cells = library_calls.run_row_block(backend, feature_block, cells, out=out)
    if not (isinstance(x_BRCE_container, Tensor) or may_fall_back):
        x_BRCE_container.pop(0)  # tabpfn passes a list so that the block can free its input
    columns = cells.transpose(1, 2)
    _, entry = _attend_to_context(backend, sample_block, columns, single_eval_pos, 1, cached_kv, return_kv, columns)
    return (cells, entry) if has_cache(arch) else cells


def _create_patch(
    arch: ModuleType, name: str, extract: Any, submethods: tuple[str, ...], **handlers: Any
) -> ModulePatch:
    """Patch the block class `name`. `submethods` are the submodule methods to guard as well.

    `handlers` has a pair for each method: for inference, and for training.
    """
    names = [*(f"{name}.{method}" for method in handlers), *submethods, *(f"{norm}.forward" for norm in NORM_CLASSES)]
    source_guard = SourceGuard(__file__, [*qualify_names(arch, *names), *qualify_names(kv_cache, *_CACHE_CODE)])
    return ModulePatch(
        getattr(arch, name),
        {method: partial(handler, arch) for method, (handler, _) in handlers.items()},
        partial(extract_spec, extract, arch),
        source_guard,
        training_handlers={method: partial(handler, arch) for method, (_, handler) in handlers.items()},
    )


_SCALING = "SoftmaxScalingMLP.forward"
_TWO_WAY_BLOCKS = [
    (
        "TabPFNBlock",
        extract_two_way_spec,
        ("AlongRowAttention.forward", "AlongColumnAttention.forward"),
        {"forward": (_run_two_way_block, training.train_two_way_block)},
    ),
]
_IN_CONTEXT_BLOCKS: list[tuple[str, Any, tuple[str, ...], dict[str, Any]]] = [
    (
        "CrossAttentionBlock",
        extract_cross_spec,
        ("CrossAttention.forward", _SCALING),
        {"forward": (_run_cross_block, training.train_cross_block)},
    ),
    (
        "TransformerBlock",
        extract_row_spec,
        ("Attention.forward", "RotaryEmbedding.rotate_queries_or_keys"),
        {
            "forward": (_run_row_block, training.train_row_block),
            "forward_cross": (_run_readout, training.train_readout),
        },
    ),
    (
        "ICLTransformerBlock",
        extract_icl_spec,
        ("ICLAttention.forward", _SCALING),
        {"forward": (_run_icl_block, training.train_icl_block)},
    ),
]
_BLOCKS: list[Any] = [
    *((arch, block) for arch in _import_architectures("v2", "v2_5", "v2_6") for block in _TWO_WAY_BLOCKS),
    *((arch, block) for arch in _import_architectures("v3", "v3_5") for block in _IN_CONTEXT_BLOCKS),
]

PATCHES = [
    *estimators.PATCHES,
    *(patch for arch in dict(_BLOCKS) for patch in contexts.create_patches(arch)),
    *(
        _create_patch(arch, name, extract, submethods, **handlers)
        for arch, (name, extract, submethods, handlers) in _BLOCKS
        if hasattr(arch, name)
    ),
]
