"""Transformer blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tfm.engine.patch_detection import guard_methods
from tfm.engine.torch_attention import MAX_GRID
from tfm.nn.attention import Attention, RotaryEmbedding


def mlp(width: int, outputs: int) -> nn.Sequential:
    """Create a LayerNorm and GELU MLP, from `width` channels to `outputs`."""
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, outputs))


def learned_tokens(count: int, width: int) -> nn.Parameter:
    """Create `count` tokens of `width` channels, with a truncated normal init."""
    return nn.Parameter(nn.init.trunc_normal_(torch.empty(count, width), std=0.02))


@guard_methods("forward")
class TransformerBlock(nn.Module):
    """`h = x + attention(norm(x), norm(source))`, then `h + mlp(h)`.

    Args:
        width: Channels per token.
        heads: Number of heads.
        rope: Optional RoPE for queries and keys.
        qassmax: Whether to scale queries with `QASSMax`.
    """

    def __init__(self, width: int, heads: int, rope: RotaryEmbedding | None = None, qassmax: bool = False) -> None:
        super().__init__()
        self.query_norm = nn.LayerNorm(width)
        self.key_value_norm = nn.LayerNorm(width)
        self.attn = Attention(width, heads, rope, qassmax)
        self.mlp = mlp(width, width)

    def forward(
        self,
        x: Tensor,  # [..., queries, width]
        source: Tensor,  # [..., keys, width]
    ) -> Tensor:  # [..., queries, width]
        x = x + self.attn(self.query_norm(x), self.key_value_norm(source))
        return x + self.mlp(x)


@guard_methods("forward")
class InducedBlock(nn.Module):
    """Inducing points attend to a column's context cells; every cell then attends to the result.

    Args:
        width: Channels per token.
        heads: Number of heads.
        points: Number of inducing points.
    """

    def __init__(self, width: int, heads: int, points: int) -> None:
        super().__init__()
        self.inducing_points = learned_tokens(points, width)
        self.inducing_block = TransformerBlock(width, heads, qassmax=True)
        self.output_block = TransformerBlock(width, heads)

    def forward(self, cells: Tensor, context_rows: int) -> Tensor:  # [..., rows, width]
        points = self.inducing_points.to(cells.dtype).expand(*cells.shape[:-2], -1, -1)
        summaries = self.inducing_block(points, cells[..., :context_rows, :])
        return self.output_block(cells, summaries)


@guard_methods("forward")
class TwoWayBlock(nn.Module):
    """Feature attention (within a row), sample attention (within a column) and an MLP, all post-norm residual.

    Args:
        width: Channels per token.
        heads: Number of heads.
        hidden: Hidden channels of the MLP.
    """

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attention_between_features = nn.MultiheadAttention(width, heads, batch_first=True)
        self.self_attention_between_datapoints = nn.MultiheadAttention(width, heads, batch_first=True)
        self.linear1, self.linear2 = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width) for _ in range(3))

    def forward(self, cells: Tensor, context_rows: int) -> Tensor:  # [tables, rows, columns, width]
        rows = cells.flatten(0, 1)
        outputs = [self.self_attention_between_features(x, x, x, need_weights=False)[0] for x in rows.split(MAX_GRID)]
        rows = self.norm1(rows + torch.cat(outputs))
        columns = rows.view_as(cells).transpose(1, 2).flatten(0, 1)
        context = columns[:, :context_rows]
        attention_output = self.self_attention_between_datapoints(columns, context, context, need_weights=False)[0]
        columns = self.norm2(columns + attention_output)
        columns = self.norm3(columns + self.linear2(F.gelu(self.linear1(columns))))
        return columns.unflatten(0, (cells.shape[0], cells.shape[2])).transpose(1, 2)
