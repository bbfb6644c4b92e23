"""Whole networks with gradients. The last block of each stage computes only the tokens that the result depends on."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tfm.engine import Backend, modes
from tfm.engine.torch_layers import as_dtype, linear, mlp, normalize
from tfm.runtime.encoder import compute_label_features, get_row_dtype
from tfm.runtime.networks import Encoder, InContextNetwork, Network, Predictor, TwoWayNetwork
from tfm.runtime.standardization import compute_column_moments, standardize
from tfm.runtime.training import run_block


def _add_labels(tokens: Tensor, y: Tensor, stage: Encoder | Predictor) -> Tensor:  # [tables, (columns,) rows, width]
    embedded = linear(compute_label_features(y, stage.classes, stage.labels.weight.dtype), stage.labels)
    embedded = F.pad(embedded.to(tokens.dtype), (0, 0, 0, tokens.shape[-2] - y.shape[1]))  # query rows get zeros
    return tokens + (embedded if tokens.ndim == 3 else embedded[:, None])


def _run_in_context(backend: Backend, network: InContextNetwork, x: Tensor, y: Tensor) -> Tensor:
    (encoder, predictor), (tables, rows, columns), context_rows = network, x.shape, y.shape[1]
    values = torch.stack([x.mT.roll(-offset, dims=1) for offset in encoder.offsets], dim=-1)
    cells = _add_labels(linear(as_dtype(values, backend.dtype), encoder.values), y, encoder)
    for layer in encoder.column_layers:
        points = layer.points.to(cells.dtype).expand(tables, columns, -1, -1)
        summaries = run_block(backend, layer.summary, points, cells[:, :, :context_rows])
        cells = run_block(backend, layer.cell, cells, summaries)
    cls_tokens = encoder.cls_tokens.to(cells.dtype).expand(tables, rows, -1, -1)
    tokens = torch.cat([cls_tokens, cells.transpose(1, 2)], dim=2)  # [tables, rows, cls_tokens + columns, width]
    del cells
    for block in encoder.row_blocks[:-1]:
        tokens = run_block(backend, block, tokens, tokens)
    vectors = run_block(backend, encoder.row_blocks[-1], tokens[:, :, : len(encoder.cls_tokens)], tokens)
    vectors = normalize(as_dtype(vectors, get_row_dtype(backend, encoder)), encoder.row_norm)
    vectors = _add_labels(vectors.flatten(2), y, predictor)  # [tables, rows, row_width]
    for block in predictor.blocks[:-1]:
        vectors = run_block(backend, block, vectors, context_rows)
    vectors = run_block(backend, predictor.blocks[-1], vectors[:, context_rows:], vectors[:, :context_rows])
    norm, head = predictor.head
    return mlp(as_dtype(normalize(vectors, norm), backend.dtype), head)


def _run_two_way(backend: Backend, network: TwoWayNetwork, x: Tensor, label_values: Tensor) -> Tensor:
    rows, context_rows = x.shape[1], label_values.shape[1] - 1
    features = standardize(x, compute_column_moments(x[:, :context_rows]))[..., None]
    labels = label_values[:, torch.arange(rows, device=x.device).clamp(max=context_rows), None]
    parts = linear(features.to(backend.dtype), network.features), linear(labels.to(backend.dtype), network.labels)
    cells = torch.cat(parts, dim=2)  # [tables, rows, columns + 1, width]
    del parts
    for layer in network.layers[:-1]:
        cells = run_block(backend, layer.feature_attention, cells, cells)
        cells = run_block(backend, layer.sample_attention, cells.transpose(1, 2), context_rows).transpose(1, 2)
    feature_block, sample_block = network.layers[-1]
    targets = run_block(backend, feature_block, cells[:, :, -1:], cells)[:, :, 0]  # [tables, rows, width]
    targets = run_block(backend, sample_block, targets[:, context_rows:], targets[:, :context_rows])
    return mlp(as_dtype(targets, backend.dtype), network.decoder)


def run_network(
    backend: Backend,
    network: Network,
    x: Tensor,  # [tables, rows, columns], with at least one query row
    labels: Tensor,  # [tables, context_rows]; for a `TwoWayNetwork`, from the model's `encode_labels`
) -> Tensor:  # [tables, query_rows, classes]
    with modes.without_autocast(x.device):
        if isinstance(network, InContextNetwork):
            return _run_in_context(backend, network, x, labels)
        return _run_two_way(backend, network, x, labels)
