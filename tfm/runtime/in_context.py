"""TabICL's architecture: the encoder computes one vector per row, and the predictor attends between rows."""

import torch
from torch import Tensor

from tfm.engine import Backend
from tfm.engine.tiling import split_range
from tfm.runtime.encoder import encode_rows, estimate_encoder_bytes, estimate_summaries_bytes, get_row_dtype
from tfm.runtime.networks import InContextNetwork
from tfm.runtime.predictor import add_labels, estimate_predictor_bytes, predict_rows
from tfm.runtime.ranks import Ranks
from tfm.runtime.shapes import Shape, count_fitting_groups
from tfm.runtime.state import State, pack_layers, unpack_layers


def get_context_length(y: Tensor) -> int:  # [tables, context_rows]
    return y.shape[1]


def _run_stages(
    backend: Backend, network: InContextNetwork, x: Tensor, y: Tensor, return_kv: bool, ranks: Ranks | None = None
) -> tuple[Tensor, State]:
    rows, summaries = encode_rows(backend, network.encoder, x, y[None], return_kv=return_kv, ranks=ranks)
    add_labels(backend, network.predictor, rows, y)
    logits, kv_caches = predict_rows(
        backend, network.predictor, rows, get_context_length(y), return_kv=return_kv, ranks=ranks, may_quantize=True
    )
    return logits, pack_layers("column", summaries or []) | pack_layers("icl", kv_caches)


def _get_group_size(backend: Backend, network: InContextNetwork, rows: int) -> int:
    return count_fitting_groups(backend, rows * network.row_width)


def forward(backend: Backend, network: InContextNetwork, x: Tensor, y: Tensor, ranks: Ranks | None = None) -> Tensor:
    group_size = _get_group_size(backend, network, x.shape[1])
    if ranks is not None:
        group_size = ranks.reduce_min(group_size)
    return torch.cat(
        [
            _run_stages(backend, network, x[tables], y[tables], False, ranks)[0]
            for tables in split_range(len(x), group_size)
        ]
    )


def encode(backend: Backend, network: InContextNetwork, x: Tensor, y: Tensor) -> State:
    return _run_stages(backend, network, x, y, return_kv=True)[1]


def _get_chunk_size(backend: Backend, network: InContextNetwork, tables: int) -> int:
    return max(1, count_fitting_groups(backend, network.row_width) // max(tables, 1))


def predict(backend: Backend, network: InContextNetwork, x: Tensor, state: State) -> Tensor:
    tables, query_rows, _ = x.shape
    summaries = unpack_layers(state, "column", len(network.encoder.column_layers))
    kv_caches = unpack_layers(state, "icl", len(network.predictor.blocks))
    no_labels = x.new_empty(1, tables, 0)
    out = backend.empty(tables, query_rows, network.outputs)
    for rows in split_range(query_rows, _get_chunk_size(backend, network, tables)):
        vectors, _ = encode_rows(backend, network.encoder, x[:, rows], no_labels, summaries)
        out[:, rows] = predict_rows(backend, network.predictor, vectors, 0, kv_caches)[0]
        del vectors
    return out


def estimate_peak_bytes(backend: Backend, network: InContextNetwork, shape: Shape, return_kv: bool) -> int:
    """Estimate for `encode` if `return_kv`, for `predict` if there are no context rows, else for `forward`."""
    if shape.context_rows == 0:
        shape = shape._replace(rows=min(shape.rows, _get_chunk_size(backend, network, shape.tables)))
    elif not return_kv:
        shape = shape._replace(tables=min(shape.tables, _get_group_size(backend, network, shape.rows)))
    predictor_bytes = estimate_predictor_bytes(
        backend, network.predictor, shape, return_kv, get_row_dtype(backend, network.encoder)
    )
    if return_kv:
        predictor_bytes += estimate_summaries_bytes(backend, network.encoder, shape)
    return max(estimate_encoder_bytes(backend, network.encoder, shape, return_kv), predictor_bytes)
