"""Entry points for patched libraries: one block or stage per call, on the library's weights, caches and buffers.

Tokens are `[..., tokens, width]`, and `out` may alias any input.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tfm.engine import Backend, cuda_graphs, modes
from tfm.engine.memory import get_memory_limit, require_memory
from tfm.engine.tiling import count_tokens, split_range
from tfm.engine.torch_backend import FewerKeyHeads
from tfm.runtime.encoder import Summaries, encode_rows, estimate_encoder_bytes
from tfm.runtime.extraction import UnsupportedModuleError
from tfm.runtime.inference import runtime_call
from tfm.runtime.networks import Encoder, Predictor
from tfm.runtime.predictor import add_labels, estimate_predictor_bytes, predict_rows
from tfm.runtime.shapes import Shape, count_fitting_groups
from tfm_kernels.fallback import Cause
from tfm_kernels.layers import Block, DenseKV, KVCache


def is_prefix(view: Tensor, base: Tensor) -> bool:
    """Return whether `view` aliases the leading tokens of `base`."""
    same_layout = view.stride() == base.stride() and view.shape[:-2] == base.shape[:-2]
    return same_layout and view.data_ptr() == base.data_ptr() and view.shape[-2] <= base.shape[-2]


def is_permuted(x: Tensor) -> bool:
    """Return whether `x` is neither contiguous nor broadcast."""
    return not x.is_contiguous() and all(x.stride(dim) or x.shape[dim] == 1 for dim in range(x.ndim))


def _shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


def allocate_result(backend: Backend, block: Block, x: Tensor) -> Tensor:
    return backend.empty(*x.shape, dtype=backend.get_residual_dtype(block, x.dtype))


def allocate_like_input(backend: Backend, block: Block, x: Tensor) -> Tensor:
    """Allocate a result with the strides of PyTorch's `x + branch`, which follow those of `x`."""
    if x.is_contiguous():
        return allocate_result(backend, block, x)
    return torch.empty_like(x, dtype=backend.get_residual_dtype(block, x.dtype))


def _get_output_buffer(backend: Backend, block: Block, x: Tensor, out: Tensor | None) -> Tensor:
    """Return `out` if a step can write to it, else a new buffer. A step overwrites only the token that it read."""
    if out is not None and (out is x or not _shares_memory(out, x) or is_prefix(out, x)):
        return out
    return allocate_result(backend, block, x)


def _copy_to_out(target: Tensor, out: Tensor | None) -> Tensor:
    return target if out is None or out is target else out.copy_(target)


def _wrap_block_call(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """If `backend.needs_graph`, replay the call's graph, or raise `UnsupportedModuleError` while it has none."""
    eager = runtime_call(function)

    @functools.wraps(function)
    def wrapper(backend: Backend, block: Block, x: Tensor, *arguments: Any, out: Tensor | None = None) -> Tensor:
        if not backend.needs_graph:
            return eager(backend, block, x, *arguments, out=out)
        element_count = max(tensor.numel() for tensor in (x, *arguments) if isinstance(tensor, Tensor))
        runner = cuda_graphs.find_runner(backend, block, element_count)
        if runner is None or (result := runner.run_if_captured(eager, backend, block, x, *arguments)) is None:
            raise UnsupportedModuleError(Cause.BELOW_THRESHOLD)
        return modes.without_gradients_or_autocast(_copy_to_out)(result, out)

    return wrapper


@_wrap_block_call
def run_row_block(backend: Backend, block: Block, x: Tensor, queries: int | None = None, *, out: Any = None) -> Tensor:
    """Run self-attention for the first `queries` tokens of each sequence (all if None)."""
    target = _get_output_buffer(backend, block, x if queries is None else x[..., :queries, :], out)
    backend.self_block(backend.prepare(block, count_tokens(x)), x, target)
    return _copy_to_out(target, out)


@_wrap_block_call
def run_inducing_block(backend: Backend, block: Block, points: Tensor, cells: Tensor, *, out: Any = None) -> Tensor:
    """Attend from shared `points` `[points, width]` to each column of `cells`. `block` has no RoPE."""
    x = points.expand(*cells.shape[:-2], -1, -1)
    target = allocate_result(backend, block, x)
    block = backend.prepare(block, count_tokens(x) + count_tokens(cells))
    q = backend.project_scaled_queries(block, points, cells.shape[-2])
    backend.post_attention(block, x, backend.attend_inducing(block, q, cells).output, target)
    return _copy_to_out(target, out)


def _load_kv(backend: Backend, kv: KVCache) -> KVCache:
    return kv.to_dense(backend.dtype) if isinstance(kv, DenseKV) else backend.load_kv(kv)


def _apply_cross_block(
    backend: Backend,
    block: Block,
    x: Tensor,
    source: Tensor | KVCache,  # tokens, or their keys and values; batch dimensions broadcast
    key_counts: Tensor | None = None,  # [...]
    fewer_heads: FewerKeyHeads | None = None,
    *,
    out: Tensor | None = None,
) -> tuple[Tensor, DenseKV]:  # also the source's keys and values
    source_batch = source.shape[:-2] if isinstance(source, Tensor) else source.key.shape[:-3]
    batch = x.shape[:-2]
    if batch != source_batch or key_counts is not None:
        batch = torch.broadcast_shapes(batch, source_batch, () if key_counts is None else key_counts.shape)
        x = x.expand(*batch, -1, -1)
    target = _get_output_buffer(backend, block, x, out)
    if isinstance(source, Tensor):
        block = backend.prepare(block, max(count_tokens(x), count_tokens(source)))
        kv: Any = backend.project_keys(block, source)
    else:
        block, kv = backend.prepare(block, count_tokens(x)), source
    step_kv = _load_kv(backend, kv)
    if batch != source_batch:
        step_kv = step_kv.map(lambda tensor: tensor.expand(*batch, -1, -1, -1))
    counts = None if key_counts is None else key_counts.expand(batch)
    backend.cross_block(block, x, step_kv, target, key_counts=counts, fewer_heads=fewer_heads)
    return _copy_to_out(target, out), kv


run_cross_block_with_kv = runtime_call(_apply_cross_block)


@_wrap_block_call
def run_cross_block(*arguments: Any, out: Tensor | None = None) -> Tensor:
    """Run general cross-attention. `run_row_block` and `run_inducing_block` are faster special cases."""
    return _apply_cross_block(*arguments, out=out)[0]


@runtime_call
def run_attention_branch(
    backend: Backend, block: Block, x: Tensor, source: Tensor | KVCache, key_counts: Tensor | None = None
) -> tuple[Tensor, Any]:  # also the source's keys and values
    """Return the projected attention output, without the residual. `x` and `source` have equal batch dimensions."""
    block = backend.prepare(block, max(count_tokens(x), count_tokens(source) if isinstance(source, Tensor) else 0))
    kv = backend.project_keys(block, source) if isinstance(source, Tensor) else backend.load_kv(source)
    counts = None if key_counts is None else key_counts.expand(x.shape[:-2])
    attention_output = backend.attend(backend.project_queries(block, x), kv, block.scale, block.scaling, counts)
    return backend.linear(attention_output.flatten(-2), block.output), kv


def _find_shared_points(x: Tensor, cells: Tensor) -> Tensor | None:
    """Return the `[points, width]` that `x` broadcasts to every column of `cells`, if it does."""
    batch = x.shape[:-2]
    if batch not in ((), cells.shape[:-2]) or cells.shape[:-2].numel() < 2 or x.numel() == 0:
        return None
    is_broadcast = all(size == 1 or stride == 0 for size, stride in zip(batch, x.stride(), strict=False))
    return x[(0,) * len(batch)] if is_broadcast else None


def run_block(backend: Backend, block: Block, x: Tensor, source: Tensor, out: Tensor | None = None) -> Tensor:
    """Attend from `x` to `source` with the fastest `run_*_block` function that their layouts allow."""
    if (block.rope is not None or x is source) and is_prefix(x, source):
        return run_row_block(backend, block, source, x.shape[-2], out=out)
    if block.rope is None and (points := _find_shared_points(x, source)) is not None:
        return run_inducing_block(backend, block, points, source, out=out)
    return run_cross_block(backend, block, x, source, out=out)


def _move_kv(kv: KVCache, device: torch.device) -> KVCache:
    return kv if kv.key.device == kv.value.device == device else kv.map(lambda tensor: tensor.to(device))


def _convert_kv(backend: Backend, layers: Sequence[KVCache] | None) -> list[Any] | None:
    return [_load_kv(backend, _move_kv(layer, backend.device)) for layer in layers] if layers else None


def split_query_rows(x: Tensor, weight: Tensor, row_elements: int) -> Sequence[Tensor]:  # x [..., query rows, columns]
    """Split `x` into row chunks that fit the memory limit, at `row_elements` elements per row."""
    device, dtype = weight.device, weight.dtype
    backend = Backend(device, dtype, get_memory_limit(device, dtype, x.numel()))
    return x.split(count_fitting_groups(backend, x.shape[:-2].numel() * row_elements), dim=-2)


@runtime_call
def _encode(
    backend: Backend,
    encoder: Encoder,
    x: Tensor,
    y: Tensor,
    summaries: Sequence[DenseKV] | None,
    return_kv: bool = False,
) -> tuple[Tensor, Summaries | None]:
    shape = Shape.from_table(x, context_rows=y.shape[2], labelings=len(y))
    if not shape.is_small:
        require_memory(x.device, estimate_encoder_bytes(backend, encoder, shape, return_kv))
    return encode_rows(backend, backend.prepare(encoder, x.numel()), x, y, _convert_kv(backend, summaries), return_kv)


def _encode_without_kv(*arguments: Any) -> Tensor:
    return _encode(*arguments)[0]


def run_encoder(
    backend: Backend,
    encoder: Encoder,
    x: Tensor,
    y: Tensor,
    summaries: Summaries | None = None,
    return_kv: bool = False,
) -> tuple[Tensor, Summaries | None]:
    """Run `encode_rows` on a library's weights and cache."""
    runner = cuda_graphs.find_runner(backend, encoder, len(y) * x.numel() * encoder.cls_tokens.shape[1])
    if runner is None or return_kv:
        return _encode(backend, encoder, x, y, summaries, return_kv)
    arguments, query_rows = (x, y, tuple(summaries or ())), x.shape[1] - y.shape[2]
    return runner.run(_encode_without_kv, backend, encoder, *arguments, query_rows=query_rows), None


@runtime_call
def _predict(
    backend: Backend,
    predictor: Predictor,
    rows: Tensor,
    context_rows: int,
    y: Tensor | None,
    kv: Sequence[KVCache] | None,
    return_kv: bool = False,
) -> tuple[Tensor, list[DenseKV]]:
    """Run `predict_rows` on groups of tables that fit the memory limit."""
    table_count, row_count, width = rows.shape
    residual_dtype = backend.get_residual_dtype(predictor.blocks[0], rows.dtype)
    group_size = table_count if return_kv else count_fitting_groups(backend, row_count * width)
    shape = Shape(min(group_size, table_count), row_count, context_rows, columns=1)
    if not shape.is_small:
        require_memory(rows.device, estimate_predictor_bytes(backend, predictor, shape, return_kv, residual_dtype))
    predictor = backend.prepare(predictor, count_tokens(rows))
    outputs = []
    kv_caches: list[DenseKV] = []
    for tables in split_range(table_count, group_size):
        residual = rows[tables].to(residual_dtype, memory_format=torch.contiguous_format, copy=True)
        if y is not None:
            add_labels(backend, predictor, residual, y[tables])
        group_kv = _convert_kv(backend, [x.select(tables) for x in kv] if kv and group_size < table_count else kv)
        logits, kv_caches = predict_rows(backend, predictor, residual, context_rows, group_kv, return_kv)
        outputs.append(logits)
        del residual
    return torch.cat(outputs), kv_caches


def _predict_without_kv(*arguments: Any) -> Tensor:
    return _predict(*arguments)[0]


def run_predictor(
    backend: Backend,
    predictor: Predictor,
    rows: Tensor,  # [tables, rows, width]; not modified
    context_rows: int,
    y: Tensor | None,  # [tables, context_rows], or None if the labels are already in `rows`
    kv: Sequence[KVCache] | None = None,
    return_kv: bool = False,
) -> tuple[Tensor, list[DenseKV]]:
    """Run `predict_rows` on a library's weights and cache."""
    runner = cuda_graphs.find_runner(backend, predictor, rows.numel())
    if runner is None or return_kv:
        return _predict(backend, predictor, rows, context_rows, y, kv, return_kv)
    arguments, query_rows = (rows, context_rows, y, tuple(kv or ())), rows.shape[1] - context_rows
    return runner.run(_predict_without_kv, backend, predictor, *arguments, query_rows=query_rows), []
