"""TabPFN's first architecture. Every layer mixes rows and columns, so all context cells must be resident.

Labels are `[tables, context_rows + 1, channels]`: the context rows' values, then one shared by all query rows.
"""

import torch
from torch import Tensor

from tfm.engine import Backend, torch_layers
from tfm.engine.tiling import get_slice_length, split_into_tiles, split_range
from tfm.runtime.networks import TwoWayNetwork
from tfm.runtime.shapes import Shape, count_fitting_groups
from tfm.runtime.standardization import compute_column_moments, standardize
from tfm.runtime.state import State, pack_layers, unpack_layers
from tfm_kernels.layers import DenseKV


def get_context_length(labels: Tensor) -> int:
    return labels.shape[1] - 1


def _get_cell_dtype(backend: Backend, network: TwoWayNetwork) -> torch.dtype:
    return backend.get_residual_dtype(network.layers[0].feature_attention, backend.dtype)


def _embed_cells(backend: Backend, network: TwoWayNetwork, x: Tensor, moments: Tensor, labels: Tensor) -> Tensor:
    """Return `[tables, rows, 1 + columns, width]`. Feature attention ignores order, so the label can be first."""
    tables, rows, columns = x.shape
    cells = backend.empty(tables, rows, 1 + columns, network.width, dtype=_get_cell_dtype(backend, network))
    label_cells = torch_layers.linear(labels.to(backend.dtype), network.labels)
    cells[:, : get_context_length(labels), 0] = label_cells[:, :-1]
    cells[:, get_context_length(labels) :, 0] = label_cells[:, -1:]
    weight = network.features.weight
    bias = weight.new_zeros(()) if network.features.bias is None else network.features.bias
    for tile in split_into_tiles(
        (tables, rows), backend.get_tile_tokens(network.layers[0].feature_attention) // columns
    ):
        features = standardize(x[tile], moments[tile[0]]).to(backend.dtype)
        torch.addcmul(bias, features[..., None], weight[:, 0], out=cells[tile][:, :, 1:])  # a layer with one input
    return cells


def _run_layers(
    backend: Backend,
    network: TwoWayNetwork,
    x: Tensor,  # [tables, rows, columns]
    moments: Tensor,  # [tables, 2, columns]
    labels: Tensor,
    kv: list[DenseKV] | None = None,  # each [tables, columns + 1 (last layer: 1), keys, heads, head_dim]
    return_kv: bool = False,
) -> tuple[Tensor, list[DenseKV]]:  # [tables, query rows, classes], and with `return_kv` every layer's KV
    cells, first_query = _embed_cells(backend, network, x, moments, labels), get_context_length(labels)
    kv_caches = []
    for index, layer in enumerate(network.layers):
        is_last = index + 1 == len(network.layers)
        outputs = cells[:, :, :1] if is_last else cells  # the decoder reads only the query rows' label cells
        backend.self_block(layer.feature_attention, cells, outputs)
        by_column = outputs.transpose(1, 2)
        layer_kv = (
            backend.project_keys(layer.sample_attention, by_column[:, :, :first_query]) if kv is None else kv[index]
        )
        tokens = by_column[:, :, first_query:] if is_last else by_column
        backend.cross_block(layer.sample_attention, tokens, layer_kv, tokens)
        if return_kv:
            kv_caches.append(layer_kv)
        del layer_kv
    return torch_layers.mlp(cells[:, first_query:, 0].to(backend.dtype), network.decoder), kv_caches


def _get_chunk_size(backend: Backend, network: TwoWayNetwork, shape: Shape) -> int:
    """Return how many rows' cells fit the memory limit, with one layer's KV."""
    return count_fitting_groups(backend, shape.tables * (shape.columns + 1) * network.width)


def forward(backend: Backend, network: TwoWayNetwork, x: Tensor, labels: Tensor) -> Tensor:
    shape = Shape.from_table(x, get_context_length(labels))
    context, queries = x.split([shape.context_rows, shape.query_rows], dim=1)
    if not _should_stream(backend, network, shape):
        return _run_layers(backend, network, x, compute_column_moments(context), labels)[0]
    return predict(backend, network, queries, encode(backend, network, context, labels))


def encode(backend: Backend, network: TwoWayNetwork, x: Tensor, labels: Tensor) -> State:
    moments = compute_column_moments(x)
    _, kv_caches = _run_layers(backend, network, x, moments, labels, return_kv=True)
    return pack_layers("layer", kv_caches) | {
        "moments": moments,
        "query_label": labels[:, -1:].to(moments.dtype, copy=True),
    }


def predict(backend: Backend, network: TwoWayNetwork, x: Tensor, state: State) -> Tensor:
    shape = Shape.from_table(x, context_rows=0)
    kv_caches = unpack_layers(state, "layer", len(network.layers))
    out = backend.empty(shape.tables, shape.rows, network.outputs)
    for rows in split_range(shape.rows, _get_chunk_size(backend, network, shape)):
        out[:, rows] = _run_layers(backend, network, x[:, rows], state["moments"], state["query_label"], kv_caches)[0]
    return out


def _estimate_pass_bytes(backend: Backend, network: TwoWayNetwork, shape: Shape, rows: int, return_kv: bool) -> int:
    """Return the peak memory of `_run_layers` on `rows` rows."""
    feature_attention, sample_attention = network.layers[0]
    row_length = shape.columns + 1
    kv_bytes = backend.get_kv_bytes(sample_attention, shape.tables * row_length * shape.context_rows)
    cached_bytes = kv_bytes * (len(network.layers) - 1) if return_kv else 0
    feature_bytes = backend.get_self_block_bytes(feature_attention, shape.tables * rows, row_length)
    sample_bytes = backend.get_cross_block_bytes(sample_attention, shape.tables * row_length, rows, shape.context_rows)
    # The last layer has few queries and caches only the label column's KV, so the peak may be in the previous layer.
    workspace = max(
        max(cached_bytes - kv_bytes, 0) + feature_bytes,
        cached_bytes + feature_bytes * 5 // 9,
        max(cached_bytes, kv_bytes) + sample_bytes,
    )
    return shape.tables * rows * row_length * network.width * _get_cell_dtype(backend, network).itemsize + workspace


def _estimate_streamed_bytes(backend: Backend, network: TwoWayNetwork, shape: Shape) -> int:
    """Return the peak memory of caching every layer's KV, then running the queries in chunks."""
    rows = max(shape.context_rows, get_slice_length(shape.query_rows, _get_chunk_size(backend, network, shape)))
    return _estimate_pass_bytes(backend, network, shape, rows, return_kv=True)


def _should_stream(backend: Backend, network: TwoWayNetwork, shape: Shape) -> bool:
    """Return whether streaming lowers the peak. The KV of all layers may outweigh the query rows' cells."""
    if shape.rows <= _get_chunk_size(backend, network, shape):
        return False
    return _estimate_streamed_bytes(backend, network, shape) < _estimate_pass_bytes(
        backend, network, shape, shape.rows, return_kv=False
    )


def estimate_peak_bytes(backend: Backend, network: TwoWayNetwork, shape: Shape, return_kv: bool) -> int:
    """Estimate for `encode` if `return_kv`, for `predict` if there are no context rows, else for `forward`."""
    if _should_stream(backend, network, shape):
        return _estimate_streamed_bytes(backend, network, shape)
    return _estimate_pass_bytes(backend, network, shape, shape.rows, return_kv)
