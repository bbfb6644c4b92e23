"""The column and row stages, in bounded memory.

A column's summaries (the KV of its inducing points) depend only on that column, and given them rows are independent.
So a table that does not fit takes two passes: column groups for the summaries, then row chunks for the rest.

Cells are stored as `[cls_tokens + columns, labelings, tables, rows, width]`. The column stage takes contiguous slices
and the row stage a permuted view, so no transpose or concatenation lies between them.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from tfm.engine import Backend
from tfm.engine.tiling import count_tokens, get_slice_length, split_into_tiles, split_range
from tfm.runtime import progress
from tfm.runtime.encoder_plan import Plan, get_group_size, list_plans
from tfm.runtime.networks import Encoder, InducedLayer
from tfm.runtime.ranks import Ranks
from tfm.runtime.shapes import Shape
from tfm_kernels.layers import DenseKV, Linear
from tfm_kernels.specs import cast

Summaries = list[DenseKV]  # for each layer [columns, labelings, tables, points, heads, head_dim]


def compute_label_features(y: Tensor, classes: int, dtype: torch.dtype) -> Tensor:  # [...] -> [..., max(classes, 1)]
    """Return one-hot classes, or the regression target. A comparison is safe for invalid labels, unlike indexing."""
    if not classes:
        return y[..., None].to(dtype)
    return (y[..., None] == torch.arange(classes, device=y.device)).to(dtype)


def _allocate_summaries(backend: Backend, encoder: Encoder, shape: Shape) -> Summaries:
    batch = (shape.columns, shape.labelings, shape.tables)
    return [backend.allocate_kv(layer.cell, *batch, len(layer.points)) for layer in encoder.column_layers]


def estimate_summaries_bytes(backend: Backend, encoder: Encoder, shape: Shape) -> int:
    columns = shape.columns * shape.labelings * shape.tables
    return sum(backend.get_kv_bytes(layer.cell, columns * len(layer.points)) for layer in encoder.column_layers)


def _get_summary_dtype(backend: Backend, layer: InducedLayer) -> torch.dtype:
    """The inducing points are a parameter, so under autocast their residual stream is fp32."""
    return backend.get_residual_dtype(layer.summary, layer.points.dtype)


def get_row_dtype(backend: Backend, encoder: Encoder) -> torch.dtype:
    return torch.promote_types(backend.dtype, torch.float32) if encoder.upcasts_rows else backend.dtype


def _fuse_embeddings(encoder: Encoder) -> Linear:
    """Return one linear layer that embeds both a cell's values and its row's label."""
    weights = [encoder.values.weight, encoder.labels.weight]
    if encoder.labels.bias is not None:
        weights.append(encoder.labels.bias[:, None])
    weight = torch.cat(weights, dim=1)
    return Linear(F.pad(weight, (0, encoder.feature_count - weight.shape[1])), encoder.values.bias)


class _Stages:
    """The stages of one call. `x` is `[tables, rows, columns]`, and `y` `[labelings, tables, labeled rows]`."""

    def __init__(self, backend: Backend, encoder: Encoder, plan: Plan, context_rows: int, ranks: Ranks | None) -> None:
        self.backend = backend
        self.encoder = encoder
        self.plan = plan
        self.ranks = ranks
        self.embedding = _fuse_embeddings(encoder)
        inducing_layers = encoder.column_layers if context_rows else ()
        self.queries = [backend.project_scaled_queries(x.summary, x.points, context_rows) for x in inducing_layers]

    def allocate_cells(self, x: Tensor, y: Tensor) -> Tensor:
        tables, rows, columns = x.shape
        cls_tokens, width = self.encoder.cls_tokens.shape
        return self.backend.empty(cls_tokens + columns, len(y), tables, rows, width)

    def gather_features(self, x: Tensor, y: Tensor, columns: slice) -> Tensor:
        """Return the embedding's input, `[columns, labelings, tables, rows, features]`."""
        encoder = self.encoder
        labelings, tables, labeled_rows = y.shape
        index = torch.arange(columns.start, columns.stop, device=x.device)
        features = self.backend.empty(len(index), labelings, tables, x.shape[1], encoder.feature_count).zero_()
        for channel, offset in enumerate(encoder.offsets):
            values = x.index_select(2, (index + offset) % x.shape[2])  # [tables, rows, columns]
            features[..., channel] = values.permute(2, 0, 1)[:, None]
        if labeled_rows:
            labels = F.pad(compute_label_features(y, encoder.classes, features.dtype), (0, 1), value=1.0)
            start = len(encoder.offsets)
            features[..., :labeled_rows, start : start + labels.shape[-1]] = labels
        return features

    def embed(self, features: Tensor, cells: Tensor) -> None:
        weight, bias = cast(self.embedding, cells.dtype)
        out = cells.view(-1, cells.shape[-1])
        if bias is None:
            torch.mm(features.flatten(0, -2), weight.T, out=out)
        else:
            torch.addmm(bias, features.flatten(0, -2), weight.T, out=out)

    def attend_inducing(self, index: int, context_cells: Tensor) -> DenseKV:
        backend, layer = self.backend, self.encoder.column_layers[index]
        partial = backend.attend_inducing(layer.summary, self.queries[index], context_cells)
        attention_output = partial.output if self.ranks is None else self.ranks.combine_states(partial)
        summaries = backend.empty(
            *context_cells.shape[:-2], *layer.points.shape, dtype=_get_summary_dtype(backend, layer)
        )
        backend.post_attention(layer.summary, layer.points.expand_as(summaries), attention_output, summaries)
        return backend.project_keys(layer.cell, summaries)

    def run_column_stage(self, x: Tensor, y: Tensor, cells: Tensor | None, kv_caches: Summaries | None) -> None:
        """Compute the summaries, into `kv_caches` if given. If `cells` is None, skip all other work."""
        backend, layers = self.backend, self.encoder.column_layers
        labelings, tables, context_rows = y.shape
        if cells is None:
            x = x[:, :context_rows]
        group_size = get_group_size(backend, self.encoder, self.plan, labelings * tables, x.shape[1], inducing=True)
        if self.ranks is not None:
            group_size = self.ranks.reduce_min(group_size)
        progress.enter_stage("column stage")
        for columns in split_range(x.shape[2], group_size):
            features = self.gather_features(x, y, columns)
            group = backend.empty(*features.shape[:-1], layers[0].cell.width) if cells is None else cells[columns]
            self.embed(features, group)
            del features
            for index, layer in enumerate(layers):
                kv = self.attend_inducing(index, group[..., :context_rows, :])
                if kv_caches is not None:
                    kv_caches[index].key[columns], kv_caches[index].value[columns] = kv
                if cells is not None or index + 1 < len(layers):
                    backend.cross_block(layer.cell, group, kv, group)
            del group

    def apply_summaries(self, x: Tensor, y: Tensor, cells: Tensor, summaries: Summaries) -> None:
        labelings, tables, _ = y.shape
        group_size = get_group_size(
            self.backend, self.encoder, self.plan, labelings * tables, x.shape[1], inducing=False
        )
        for columns in split_range(x.shape[2], group_size):
            group = cells[columns]
            source = self.gather_features(x, y, columns)
            embedding: Linear | None = self.embedding
            if count_tokens(group) <= self.backend.max_uncast_tokens:
                self.embed(source, group)  # a fused embedding would prevent plan reuse in a small step
                source, embedding = group, None
            for index, layer in enumerate(self.encoder.column_layers):
                kv = summaries[index] if group_size >= x.shape[2] else summaries[index].select(columns)
                self.backend.cross_block(layer.cell, source, kv, group, None if index else embedding)
                source = group

    def run_row_stage(self, cells: Tensor, out: Tensor) -> None:  # out [tables, rows, cls_tokens, width]
        backend, encoder = self.backend, self.encoder
        row_length, labelings = cells.shape[:2]
        cells[: len(encoder.cls_tokens)] = encoder.cls_tokens[:, None, None, None]
        by_row = cells.permute(1, 2, 3, 0, 4)  # [labelings, tables, rows, cls_tokens + columns, width]
        tokens = min(backend.get_step_tokens(block) for block in encoder.row_blocks)
        if labelings > 1:
            tokens = backend.get_tile_tokens(encoder.row_blocks[0])  # the mean over labelings is a temporary
        progress.enter_stage("row stage")
        for tile in split_into_tiles(out.shape[:2], tokens // row_length):
            rows = by_row[(slice(None), *tile)]
            backend.self_blocks(encoder.row_blocks, rows[0] if labelings == 1 else rows.mean(0), out[tile])
            if encoder.row_norm is not None:
                out[tile] = backend.normalize(out[tile], encoder.row_norm, out.dtype)

    def encode_single_pass(self, x: Tensor, y: Tensor, out: Tensor, kv_caches: Summaries | None) -> None:
        cells = self.allocate_cells(x, y)
        self.run_column_stage(x, y, cells[len(self.encoder.cls_tokens) :], kv_caches)
        self.run_row_stage(cells, out)

    def encode_in_chunks(self, x: Tensor, y: Tensor, out: Tensor, summaries: Summaries) -> None:
        for rows in split_range(x.shape[1], self.plan.rows):
            cells = self.allocate_cells(x[:, rows], y)
            self.apply_summaries(x[:, rows], y[..., rows], cells[len(self.encoder.cls_tokens) :], summaries)
            self.run_row_stage(cells, out[:, rows])
            del cells


def encode_rows(
    backend: Backend,
    encoder: Encoder,
    x: Tensor,  # [tables, rows, columns]
    y: Tensor,  # [labelings, tables, context_rows]; the column stage runs for each, and its cells are averaged
    summaries: Summaries | None = None,  # of an encoded context; then `y` is empty
    return_kv: bool = False,
    ranks: Ranks | None = None,
) -> tuple[Tensor, Summaries | None]:  # [tables, rows, cls_tokens * width], and with `return_kv` the summaries
    shape = Shape.from_table(x, context_rows=y.shape[2], labelings=len(y))
    global_shape = shape if ranks is None else shape._replace(context_rows=ranks.context_rows)
    plan = _choose_plan(backend, encoder, global_shape, return_kv)
    stages = _Stages(backend, encoder, plan, global_shape.context_rows, ranks)
    out = backend.empty(shape.tables, shape.rows, *encoder.cls_tokens.shape, dtype=get_row_dtype(backend, encoder))
    kv_caches = _allocate_summaries(backend, encoder, shape) if return_kv else summaries
    if summaries is None and not plan.single_pass:
        cells = shape.tables * shape.labelings * shape.context_rows * shape.columns
        progress.add_expected_flops(
            sum(x.cell.count_query_flops(cells, len(x.points)) for x in encoder.column_layers[:-1])
        )

    for tables in split_range(shape.tables, plan.tables if ranks is None else ranks.reduce_min(plan.tables)):
        table, labels = x[tables], y[:, tables]
        kv = None if kv_caches is None else [layer.select((slice(None), slice(None), tables)) for layer in kv_caches]
        if plan.single_pass:
            stages.encode_single_pass(table, labels, out[tables], kv)
            continue
        if kv is None:
            kv = _allocate_summaries(backend, encoder, shape._replace(tables=len(table)))
        if summaries is None:
            stages.run_column_stage(table, labels, None, kv)
        stages.encode_in_chunks(table, labels, out[tables], kv)
    return out.flatten(-2), kv_caches


def _estimate_group_bytes(
    backend: Backend, encoder: Encoder, plan: Plan, shape: Shape, inducing: bool
) -> tuple[int, int]:
    """Return the bytes of one column group's cells, and of its temporaries."""
    layer, itemsize = encoder.column_layers[0], backend.dtype.itemsize
    points = len(layer.points)
    column_sequences = shape.tables * shape.labelings
    group_size = get_group_size(backend, encoder, plan, column_sequences, shape.rows, inducing)
    sequences = column_sequences * get_slice_length(shape.columns, group_size)
    features = sequences * shape.rows * encoder.feature_count * itemsize
    workspace = max(features, backend.get_cross_block_bytes(layer.cell, sequences, shape.rows, points))
    if inducing:
        # One layer's KV stays allocated while the next layer's summaries are computed.
        kv_bytes = backend.get_kv_bytes(layer.cell, sequences * points)
        summaries = sequences * layer.points.numel() * _get_summary_dtype(backend, layer).itemsize
        summaries += backend.get_inducing_attention_bytes(layer.summary, sequences, points)
        inducing_bytes = summaries + max(kv_bytes, backend.get_post_attention_bytes(layer.summary, sequences, points))
        workspace = kv_bytes + max(workspace, inducing_bytes)
    return sequences * shape.rows * layer.cell.width * itemsize, workspace


def _estimate_plan_bytes(backend: Backend, encoder: Encoder, shape: Shape, return_kv: bool, plan: Plan) -> int:
    itemsize = backend.dtype.itemsize
    cls_tokens, width = encoder.cls_tokens.shape
    row_length = cls_tokens + shape.columns
    group = shape._replace(tables=get_slice_length(shape.tables, plan.tables))
    chunk = group._replace(rows=get_slice_length(shape.rows, plan.rows))

    cells = chunk.labelings * chunk.tables * chunk.rows * row_length * width * itemsize
    _, column_bytes = _estimate_group_bytes(backend, encoder, plan, chunk, inducing=plan.single_pass)
    row_bytes = backend.get_self_block_bytes(encoder.row_blocks[0], chunk.tables * chunk.rows, row_length)
    peak = cells + max(column_bytes, row_bytes)
    two_passes = shape.context_rows > 0 and not plan.single_pass
    if two_passes:
        context = group._replace(rows=shape.context_rows)
        peak = max(peak, sum(_estimate_group_bytes(backend, encoder, plan, context, inducing=True)))
    if return_kv or two_passes:
        peak += estimate_summaries_bytes(backend, encoder, shape if return_kv else group)
    return peak + shape.tables * shape.rows * cls_tokens * width * get_row_dtype(backend, encoder).itemsize


def _choose_plan(backend: Backend, encoder: Encoder, shape: Shape, return_kv: bool) -> Plan:
    """Return the plan with the lowest peak. With few rows summaries outweigh cells, so two passes raise it."""
    plans = list_plans(backend, encoder, shape)
    if len(plans) == 1:
        return plans[0]
    return min(plans, key=functools.partial(_estimate_plan_bytes, backend, encoder, shape, return_kv))


def estimate_encoder_bytes(backend: Backend, encoder: Encoder, shape: Shape, return_kv: bool) -> int:
    """Return the peak memory of `encode_rows`, including its result."""
    return _estimate_plan_bytes(backend, encoder, shape, return_kv, _choose_plan(backend, encoder, shape, return_kv))
