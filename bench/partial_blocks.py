"""The record `partial-blocks` of `bench.cpu_records`: an `sdm.nn` model with layers that tfm does not know."""

import copy
import functools
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tfm
from tfm.benchmark.networks import measure_speed_up
from tfm.benchmark.records import Row
from tfm.benchmark.weights import build_seeded

WIDTH, HEADS, LAYER_COUNT = 128, 8, 2
TABLES = ((300, 10), (1000, 20), (3000, 8))  # rows, columns


class HandWrittenSwiglu(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        up, gate = self.up(self.norm(x)).chunk(2, dim=-1)
        return self.down(up * F.silu(gate))


class DynamicTanh(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x.tanh() * self.weight


def create_mlp(width: int, activation: Callable[[], nn.Module] = nn.GELU) -> nn.Module:
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), activation(), nn.Linear(2 * width, width))


class CellEncoder(nn.Module):
    """Each layer attends within a column, through inducing points, and then within a row."""

    def __init__(self, mlp: Callable[[int], nn.Module], norm: Callable[[int], nn.Module]) -> None:
        import sdm.nn

        super().__init__()
        self.points = nn.Parameter(torch.randn(128, WIDTH))
        self.blocks = nn.ModuleList(
            sdm.nn.TransformerBlock(WIDTH, HEADS, mlp(WIDTH), query_norm=norm(WIDTH), key_value_norm=norm(WIDTH))
            for _ in range(3 * LAYER_COUNT)
        )

    def forward(self, cells: Tensor) -> Tensor:  # [rows, columns, width]
        for summary_block, cell_block, row_block in zip(*(self.blocks[i::3] for i in range(3)), strict=True):
            columns = cells.transpose(0, 1)
            summaries = summary_block(self.points.expand(len(columns), -1, -1), columns)
            cells = row_block(cell_block(columns, summaries).transpose(0, 1))
        return cells


VARIANTS: dict[str, tuple[Callable[[int], nn.Module], Callable[[int], nn.Module]]] = {
    "GELU": (create_mlp, nn.LayerNorm),
    "ReLU": (functools.partial(create_mlp, activation=nn.ReLU), nn.LayerNorm),
    "unknown_MLP": (HandWrittenSwiglu, nn.LayerNorm),
    "unknown_norm": (create_mlp, DynamicTanh),
}


def measure_partial_blocks() -> Iterator[Row]:
    for rows, columns in TABLES:
        row: Row = {"table": f"{rows:,} × {columns}"}
        cells = torch.randn(rows, columns, WIDTH)
        for name, layers in VARIANTS.items():
            stock = build_seeded(functools.partial(CellEncoder, *layers))
            without, with_tfm = (functools.partial(x, cells) for x in (stock, tfm.accelerate(copy.deepcopy(stock))))
            with torch.inference_mode():
                row[f"{name}_speed_up"] = measure_speed_up(without, with_tfm, cells.device, repeats=7)["speed_up"]
        yield row
