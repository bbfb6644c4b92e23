"""NanoTabICL against the same model assembled from `sdm.nn`."""

import copy

import pytest
import sdm.nn
import torch
from torch import nn

import tfm
from tests.helpers import DEVICE, DTYPES, assert_parity, assert_rows_vary, load_real_table, on_kernels
from tfm.benchmark.weights import build_seeded


def create_mlp(width, outputs):
    return nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, outputs))


def create_block(width, rope=None, qassmax=False):
    return sdm.nn.TransformerBlock(
        width, 8, create_mlp(width, width), query_norm=nn.LayerNorm(width), key_value_norm=nn.LayerNorm(width),
        query_transform=rope, key_transform=rope, query_scaling=sdm.nn.QASSMax(width // 8, 8) if qassmax else None,
    )  # fmt: skip


def create_container(blocks, **members):
    module = nn.Module()
    for name, member in (members | {"blocks": nn.ModuleList(blocks)}).items():
        setattr(module, name, member)
    return module


class SdmReference(nn.Module):
    def __init__(self):
        super().__init__()
        rope = sdm.nn.RotaryEmbedding(16, "split_half")
        induced = [
            sdm.nn.InducedTransformerBlock(128, 128, create_block(128, qassmax=True), create_block(128))
            for _ in range(3)
        ]
        self.cell_emb, self.head = nn.Linear(1, 128), create_mlp(512, 10)
        self.column_transformer = create_container(induced, class_emb=nn.Embedding(10, 128))
        self.row_transformer = create_container(
            [create_block(128, rope) for _ in range(3)], cls_tokens=nn.Parameter(torch.randn(4, 128))
        )
        self.icl_transformer = create_container(
            [create_block(512, qassmax=True) for _ in range(12)], class_emb=nn.Embedding(10, 512)
        )

    def forward(self, x, y):
        context_rows, cells = len(y), self.cell_emb(x.T[..., None])
        cells[:, :context_rows] += self.column_transformer.class_emb(y)
        for layer in self.column_transformer.blocks:
            cells = layer(cells, cells[:, :context_rows])
        rows = torch.cat([self.row_transformer.cls_tokens.expand(len(x), 4, 128), cells.transpose(0, 1)], dim=1)
        for layer in self.row_transformer.blocks:
            rows = layer(rows)
        rows = rows[:, :4].flatten(1).clone()
        rows[:context_rows] += self.icl_transformer.class_emb(y)
        for layer in self.icl_transformer.blocks:
            rows = layer(rows, rows[:context_rows])
        return self.head(rows[context_rows:])


def test_parameter_count():
    with torch.device("meta"):
        assert sum(weight.numel() for weight in tfm.models.NanoTabICL().parameters()) == 27_565_698


@pytest.mark.parametrize(("dtype", "sharpness"), list(zip(DTYPES, (3, 1, 2), strict=True)))
def test_wine_logits_match_sdm_on_every_backend(dtype, sharpness):
    oracle, model = (
        build_seeded(SdmReference, sharpness=sharpness).to(DEVICE, dtype),
        tfm.models.NanoTabICL().to(DEVICE, dtype),
    )
    model.load_state_dict(oracle.state_dict(), strict=True)
    x, y = (
        torch.tensor(values, device=DEVICE)
        for values in load_real_table("wine", 28, 13 if dtype == torch.float16 else 3)
    )
    x, y = x.to(dtype), y[:19]
    pytorch, exact = oracle(x, y), copy.deepcopy(oracle).double()(x.double(), y)
    assert_rows_vary(exact)
    for backend in ("reference", "torch", "auto"):
        with tfm.backend(backend):
            assert_parity(model(x, y), pytorch, exact)
    if DEVICE.type == "cpu":  # the other blocks would run the same kernels, slowly in the interpreter
        for network in (oracle, model):
            del (
                network.icl_transformer.blocks[2:],
                network.column_transformer.blocks[2:],
                network.row_transformer.blocks[2:],
            )
        pytorch, exact = oracle(x, y), oracle.double()(x.double(), y)
    with on_kernels("norm", *(["rope", "attention"] if dtype == torch.float32 else ["summary", "block", "linear"])):
        assert_parity(model(x, y), pytorch, exact)
