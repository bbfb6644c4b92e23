"""Times models that have no adapter: `python -m bench.own_models DIRECTORY`.

DIRECTORY holds a clone of automl/nanoTabPFN. TabDPT and Mitra come from
`pip install --no-deps --target DIRECTORY tabdpt==1.3.1 autogluon.tabular==1.6.3 einops einx frozendict omegaconf
antlr4-python3-runtime==4.9.3`.
"""

import copy
import functools
import runpy
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor, nn

import tfm
from bench.cpu_records import CPU, METHOD, save_record
from tfm.benchmark.networks import Size, create_random_table, measure_speed_up
from tfm.benchmark.records import Row
from tfm.benchmark.weights import build_seeded

ROWS = (10, 30, 100, 400, 2000)
COLUMNS, WIDTH = 10, 128


def _pad_columns(x: Tensor) -> Tensor:
    return F.pad(x, (0, WIDTH - COLUMNS))


def _call_mitra(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    context, queries = x.tensor_split([y.shape[1]], dim=1)
    no_padding = [torch.zeros(1, size, dtype=torch.bool) for size in (COLUMNS, y.shape[1], queries.shape[1])]
    return model(context, y.long(), queries, *no_padding)


def _create_models(directory: Path) -> Iterator[tuple[str, nn.Module, Callable[[Any, Tensor, Tensor], Tensor]]]:
    nano = runpy.run_path(str(directory / "nanoTabPFN" / "model.py"))["NanoTabPFNModel"]
    yield "nanoTabPFN", build_seeded(lambda: nano(96, 4, 192, 3, 2)), lambda model, x, y: model((x, y), y.shape[1])

    layer = functools.partial(nn.TransformerEncoderLayer, WIDTH, 4, 2 * WIDTH, batch_first=True)
    yield (
        "TransformerEncoder",
        build_seeded(lambda: nn.TransformerEncoder(layer(), 3)),
        lambda model, x, y: model(_pad_columns(x)),
    )

    sys.path.append(str(directory))
    sys.modules.setdefault("faiss", ModuleType("faiss"))  # only its estimators use this
    from tabdpt.model import TabDPTModel

    sizes = (0.0, 16, 16, 64, -10, 10, 8, 512, 512, 4, WIDTH, 128, 65536, 128)  # 4 layers of width 512
    yield (
        "TabDPT",
        build_seeded(lambda: TabDPTModel(*sizes, use_flash=False)),
        lambda model, x, y: model(_pad_columns(x), y, True),
    )

    package = sys.modules.setdefault("mitra", ModuleType("mitra"))  # without the rest of AutoGluon
    package.__path__ = [str(directory / "autogluon" / "tabular" / "models" / "mitra")]
    from mitra._internal.models.tab2d import Tab2D

    yield (
        "Mitra",
        build_seeded(lambda: Tab2D(512, 10, 2, 4, "CLASSIFICATION", False, "", "cpu")),
        _call_mitra,
    )  # 2 layers


@torch.inference_mode()
def _compute_speed_up(stock: nn.Module, accelerated: nn.Module, call: Any, rows: int) -> float:
    x, y = create_random_table(Size.from_rows(rows, COLUMNS), CPU)
    x, y = x[None], y[None].float()
    calls = functools.partial(call, stock, x, y), functools.partial(call, accelerated, x, y)
    return measure_speed_up(*calls, CPU, repeats=15 if rows < 1000 else 5)["speed_up"]


def main(directory: Path) -> None:
    table: list[Row] = [{"rows": rows} for rows in ROWS]
    for name, stock, call in _create_models(directory):
        accelerated = tfm.accelerate(copy.deepcopy(stock))
        for row in table:
            row[f"{name}_speed_up"] = _compute_speed_up(stock, accelerated, call, row["rows"])
    save_record("own-models", f"a forward pass on {COLUMNS} columns in fp32, {METHOD}", table)


if __name__ == "__main__":
    typer.run(main)
