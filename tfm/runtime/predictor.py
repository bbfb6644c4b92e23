"""The ICL stage. Only one layer's KV is allocated at a time, unless `return_kv` is set."""

from typing import Any

import torch
from torch import Tensor

from tfm.engine import Backend, torch_layers
from tfm.engine.tiling import split_into_tiles
from tfm.runtime.encoder import compute_label_features
from tfm.runtime.networks import Predictor
from tfm.runtime.progress import enter_stage
from tfm.runtime.ranks import Ranks
from tfm.runtime.shapes import Shape
from tfm_kernels.layers import Block, DenseKV


def add_labels(backend: Backend, predictor: Predictor, rows: Tensor, y: Tensor) -> None:
    """Add each context row's label embedding, in place. `rows` is `[tables, rows, width]`."""
    for tile in split_into_tiles(y.shape, backend.get_tile_tokens(predictor.blocks[0])):
        rows[tile] += torch_layers.linear(
            compute_label_features(y[tile], predictor.classes, backend.dtype), predictor.labels
        )


def _run_distributed_block(backend: Backend, block: Block, tokens: Tensor, local: DenseKV, ranks: Ranks) -> None:
    q = backend.project_scaled_queries(block, tokens, ranks.context_rows)
    attention_output = backend.attend_shards(q, ranks.iterate_shards(local), block.scale).output
    backend.post_attention(block, tokens, attention_output, tokens)


def predict_rows(
    backend: Backend,
    predictor: Predictor,
    rows: Tensor,  # [tables, rows, width], labels already added; overwritten
    context_rows: int,
    kv: list[Any] | None = None,  # of an encoded context, each [tables, keys, heads, head_dim]
    return_kv: bool = False,
    ranks: Ranks | None = None,
    may_quantize: bool = False,  # the returned KV
) -> tuple[Tensor, list[Any]]:  # [tables, query rows, outputs], and with `return_kv` every layer's KV
    kv_caches = []
    queries = rows[:, context_rows:]
    enter_stage("ICL stage")
    for index, block in enumerate(predictor.blocks):
        layer_kv: Any = (
            backend.project_keys(block, rows[:, :context_rows]) if kv is None else backend.load_kv(kv[index])
        )
        tokens = rows if index + 1 < len(predictor.blocks) else queries  # nothing reads the last context outputs
        if ranks is None:
            backend.cross_block(block, tokens, layer_kv, tokens)
        else:
            _run_distributed_block(backend, block, tokens, layer_kv, ranks)
        if return_kv:
            kv_caches.append(backend.quantize_kv(layer_kv) if may_quantize else layer_kv)
        del layer_kv
    out = backend.empty(*queries.shape[:-1], predictor.head.outputs)
    for tile in split_into_tiles(queries.shape[:-1], backend.get_tile_tokens(predictor.blocks[0])):
        backend.head(predictor.head, queries[tile], out[tile])
    return out, kv_caches


def estimate_predictor_bytes(
    backend: Backend, predictor: Predictor, shape: Shape, return_kv: bool, residual_dtype: torch.dtype
) -> int:
    """Return the peak memory of `predict_rows`, including its input."""
    block = predictor.blocks[0]
    layers = len(predictor.blocks) if return_kv else 1
    row_bytes = shape.tables * shape.rows * block.width * residual_dtype.itemsize
    kv_bytes = layers * backend.get_kv_bytes(block, shape.tables * shape.context_rows)
    return row_bytes + kv_bytes + backend.get_cross_block_bytes(block, shape.tables, shape.rows, shape.context_rows)
