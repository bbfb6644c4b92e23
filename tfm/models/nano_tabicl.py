"""NanoTabICL: attention within each column, then within each row, then between rows."""

import torch
from torch import Tensor, nn

from tfm import runtime
from tfm.engine.patch_detection import guard_methods
from tfm.models.base import TabularModel
from tfm.models.specs import extract_induced_layer, extract_normed_mlp, extract_transformer_block
from tfm.nn import InducedBlock, RotaryEmbedding, TransformerBlock, learned_tokens, mlp
from tfm.runtime import extraction


def _add_to_context(x: Tensor, embedded: Tensor) -> Tensor:  # [..., rows, width], [..., context_rows, width]
    context_rows = embedded.shape[-2]
    return torch.cat([x[..., :context_rows, :] + embedded.to(x.dtype), x[..., context_rows:, :]], dim=-2)


@guard_methods("forward")
class ColumnTransformer(nn.Module):
    def __init__(self, classes: int, width: int, heads: int, blocks: int, points: int) -> None:
        super().__init__()
        self.class_emb = nn.Embedding(classes, width)
        self.blocks = nn.ModuleList(InducedBlock(width, heads, points) for _ in range(blocks))

    def forward(self, cells: Tensor, y: Tensor) -> Tensor:  # [tables, rows, columns, width]
        columns = _add_to_context(cells.transpose(1, 2), self.class_emb(y)[:, None])
        for block in self.blocks:
            columns = block(columns, y.shape[1])
        return columns.transpose(1, 2)


@guard_methods("forward")
class RowTransformer(nn.Module):
    def __init__(self, width: int, heads: int, blocks: int, cls_tokens: int) -> None:
        super().__init__()
        rope = RotaryEmbedding(width // heads)
        self.cls_tokens = learned_tokens(cls_tokens, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, rope) for _ in range(blocks))

    def forward(self, cells: Tensor) -> Tensor:  # [tables, rows, columns, width] -> [tables, rows, cls_tokens * width]
        tokens = torch.cat([self.cls_tokens.to(cells.dtype).expand(*cells.shape[:2], -1, -1), cells], dim=2)
        *inner, last = self.blocks
        for block in inner:
            tokens = block(tokens, tokens)
        return last(tokens[:, :, : len(self.cls_tokens)], tokens).flatten(2)


@guard_methods("forward")
class ICLTransformer(nn.Module):
    def __init__(self, classes: int, width: int, heads: int, blocks: int) -> None:
        super().__init__()
        self.class_emb = nn.Embedding(classes, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, heads, qassmax=True) for _ in range(blocks))

    def forward(self, rows: Tensor, y: Tensor) -> Tensor:  # [tables, rows, width] -> [tables, query_rows, width]
        rows, context_rows = _add_to_context(rows, self.class_emb(y)), y.shape[1]
        *inner, last = self.blocks
        for block in inner:
            rows = block(rows, rows[:, :context_rows])
        return last(rows[:, context_rows:], rows[:, :context_rows])


@guard_methods("reference")
class NanoTabICL(TabularModel):
    """The defaults are TabICLv2's sizes. Cells are embedded unscaled, so standardize the columns first.

    Args:
        classes: Maximum number of classes.
        width: Channels per cell.
        heads: Heads in the column and row stages.
        inducing_points: Inducing points per column.
        column_blocks: Depth of the column stage.
        row_blocks: Depth of the row stage.
        cls_tokens: CLS tokens per row, concatenated into its vector.
        icl_blocks: Depth of the ICL stage.
        icl_heads: Heads in the ICL stage.
    """

    def __init__(
        self,
        classes: int = 10,
        width: int = 128,
        heads: int = 8,
        inducing_points: int = 128,
        column_blocks: int = 3,
        row_blocks: int = 3,
        cls_tokens: int = 4,
        icl_blocks: int = 12,
        icl_heads: int = 8,
    ) -> None:
        super().__init__(
            classes=classes,
            width=width,
            heads=heads,
            inducing_points=inducing_points,
            column_blocks=column_blocks,
            row_blocks=row_blocks,
            cls_tokens=cls_tokens,
            icl_blocks=icl_blocks,
            icl_heads=icl_heads,
        )
        self.cell_emb = nn.Linear(1, width)
        self.column_transformer = ColumnTransformer(classes, width, heads, column_blocks, inducing_points)
        self.row_transformer = RowTransformer(width, heads, row_blocks, cls_tokens)
        self.icl_transformer = ICLTransformer(classes, cls_tokens * width, icl_heads, icl_blocks)
        self.head = mlp(cls_tokens * width, classes)

    def reference(self, x: Tensor, y: Tensor) -> Tensor:
        cells = self.column_transformer(self.cell_emb(x[..., None]), y)
        return self.head(self.icl_transformer(self.row_transformer(cells), y))

    def describe(self) -> runtime.InContextNetwork:
        columns = extraction.require_unmodified(self.column_transformer, ColumnTransformer)
        rows = extraction.require_unmodified(self.row_transformer, RowTransformer)
        icl = extraction.require_unmodified(self.icl_transformer, ICLTransformer)
        encoder = runtime.Encoder(
            values=extraction.extract_linear(self.cell_emb),
            offsets=(0,),
            labels=extraction.extract_embedding(columns.class_emb),
            classes=self.classes,
            column_layers=tuple(extract_induced_layer(block) for block in columns.blocks),
            cls_tokens=rows.cls_tokens,
            row_blocks=tuple(extract_transformer_block(block) for block in rows.blocks),
        )
        blocks = tuple(extract_transformer_block(block) for block in icl.blocks)
        predictor = runtime.Predictor(
            extraction.extract_embedding(icl.class_emb),
            self.classes,
            blocks,
            runtime.Head(*extract_normed_mlp(self.head)),
        )
        return runtime.InContextNetwork(encoder, predictor)
