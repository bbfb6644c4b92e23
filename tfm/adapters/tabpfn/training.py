"""tabpfn's blocks in calls that need gradients."""

from types import ModuleType
from typing import Any

from torch import Tensor

from tfm.adapters.tabpfn import specs
from tfm.adapters.training import create_training_backend, train_block
from tfm.runtime import training
from tfm.runtime.extraction import require
from tfm_kernels.fallback import Cause


def train_cross_block(arch: ModuleType, module: Any, x_BQE: Tensor, context_BVE: Tensor, **_: Any) -> Tensor:
    return train_block(specs.extract_spec(specs.extract_cross_spec, arch, module), x_BQE, context_BVE)


def train_row_block(
    arch: ModuleType, module: Any, x_BRCE: Tensor, rope: Any = None, save_peak_memory_factor: Any = None, **_: Any
) -> Tensor:
    require(save_peak_memory_factor is None, Cause.GRADIENTS)
    return train_readout(arch, module, x_BRCE, x_BRCE, rope)


def train_readout(
    arch: ModuleType, module: Any, query_BRQE: Tensor, context_BRCE: Tensor, rope: Any = None, **_: Any
) -> Tensor:
    return train_block(specs.extract_spec(specs.extract_row_spec, arch, module, rope), query_BRQE, context_BRCE)


def _count_context_rows(x: Tensor, single_eval_pos: int | None, memory_factor: Any, options: dict[str, Any]) -> int:
    """Fall back for tabpfn's KV cache and its in-place memory-saving mode."""
    uses_cache = options.get("return_kv") or options.get("cached_kv") is not None
    require(memory_factor is None and not uses_cache, Cause.GRADIENTS)
    return len(range(x.shape[1])[:single_eval_pos])


def train_icl_block(
    arch: ModuleType,
    module: Any,
    x_BRE: Tensor,
    single_eval_pos: int | None,
    save_peak_memory_factor: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    context_rows = _count_context_rows(x_BRE, single_eval_pos, save_peak_memory_factor, options)
    block = specs.extract_spec(specs.extract_icl_spec, arch, module)
    backend = create_training_backend(block, x_BRE, context_rows)
    return training.run_context_block(backend, block, x_BRE, context_rows, module.icl_attention.num_kv_heads_test), None


def train_two_way_block(
    arch: ModuleType,
    module: Any,
    x_BRCE_container: Tensor | list[Tensor],
    single_eval_pos: int | None,
    save_peak_memory_factor: int | None,
    **options: Any,
) -> Any:
    cells = x_BRCE_container if isinstance(x_BRCE_container, Tensor) else x_BRCE_container[0]
    context_rows = _count_context_rows(cells, single_eval_pos, save_peak_memory_factor, options)
    feature_block, sample_block = specs.extract_spec(specs.extract_two_way_spec, arch, module)
    backend = create_training_backend(sample_block, cells, context_rows)
    if not isinstance(x_BRCE_container, Tensor):
        x_BRCE_container.pop(0)
    columns = training.run_block(backend, feature_block, cells, cells).transpose(1, 2)
    cells = training.run_context_block(backend, sample_block, columns, context_rows, 1).transpose(1, 2).contiguous()
    return (cells, None) if specs.has_cache(arch) else cells
