"""The whole-block kernels against sdm's independent blocks."""

import copy
import math
from unittest import mock

import pytest
import sdm.nn
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tfm
from tests.helpers import HALVES, KERNELS, assert_parity, on_kernels, triton_only
from tfm.adapters.sdm.specs import extract_block_spec
from tfm.benchmark.weights import build_seeded
from tfm.engine import torch_layers
from tfm_kernels.layers import Block, Linear, Mlp, Norm, Norms

pytestmark = pytest.mark.usefixtures("kernels")

BLOCK_VARIANTS = {
    "tabicl": dict(),
    "tabicl regressor": dict(shared_norm=True, norm=lambda width: nn.LayerNorm(width, bias=False)),
    "tabpfn v3.5": dict(norm=nn.RMSNorm, bias=False, qk_norm=True, layout="interleaved"),
    "kumo": dict(norm=nn.RMSNorm, heads=4, qk_norm=True, log_scale=True),
}


def create_block(
    step,
    dtype,
    norm=nn.LayerNorm,
    bias=True,
    heads=8,
    shared_norm=False,
    qk_norm=False,
    layout="split_half",
    log_scale=False,
    hidden=256,
    sharpness=2.0,
):
    def build_block():
        head_dim = 128 // heads
        rope = [sdm.nn.RotaryEmbedding(head_dim, layout, theta=100)] if step == "row" else []
        transforms = [nn.Sequential(*rope, *[nn.RMSNorm(head_dim)] * qk_norm) for _ in "qk"]
        scaling = sdm.nn.QASSMax(head_dim, heads) if step == "summary" else None
        if log_scale:
            scaling = sdm.nn.GatedLogScale(head_dim, heads, 64) if step == "row" else sdm.nn.LogScale(heads)
        mlp = nn.Sequential(norm(128), nn.Linear(128, hidden, bias), nn.GELU(), nn.Linear(hidden, 128, bias))
        query_norm = norm(128)
        return sdm.nn.TransformerBlock(
            128, heads, mlp, query_norm=query_norm, key_value_norm=query_norm if shared_norm else norm(128), bias=bias,
            query_transform=transforms[0], key_transform=transforms[1], query_scaling=scaling,
        )  # fmt: skip

    return KERNELS.to_device(build_seeded(build_block, sharpness=sharpness), dtype)


def create_normal(*shape, dtype):
    return KERNELS.to_device(torch.randn(*shape, 128), dtype)


def check_block(module, x, source, kernel="block", **options):
    expected = module(x, source), copy.deepcopy(module).double()(x.double(), source.double())
    with on_kernels(kernel):
        actual = tfm.accelerate(copy.deepcopy(module))(x, source, **options)
    assert_parity(actual, *expected)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("variant", BLOCK_VARIANTS)
def test_every_step_of_every_block_variant(variant, dtype):
    cells = create_normal(2, 40, dtype=dtype)
    check_block(
        create_block("summary", dtype, **BLOCK_VARIANTS[variant]), create_normal(20, dtype=dtype), cells, "summary"
    )
    check_block(create_block("cell", dtype, **BLOCK_VARIANTS[variant]), cells[:1], create_normal(1, 128, dtype=dtype))
    row = create_block("row", dtype, **BLOCK_VARIANTS[variant])
    check_block(row, cells, cells)
    check_block(row, cells[:, :4], cells)


@pytest.mark.parametrize(
    ("queries", "keys"),
    [
        (1, 1),
        (42, 42),
        (43, 43),
        (64, 64),
        (65, 65),
        (128, 128),
        (129, 129),
        (4, 5),
        (4, 31),
        (8, 128),
        (4, 129),
        (70, 100),
    ],
)
def test_row_lengths_at_tile_boundaries(queries, keys):
    rows = create_normal(max(2, 140 // keys), keys, dtype=torch.float16)
    check_block(create_block("row", torch.float16, sharpness=4), rows[:, :queries], rows)


@pytest.mark.parametrize(("points", "cells"), [(128, 1), (127, 127), (128, 128), (129, 129), (16, 1100)])
def test_inducing_attention_at_tile_boundaries(points, cells):
    dtype = torch.float16
    check_block(
        create_block("summary", dtype, sharpness=6),
        create_normal(points, dtype=dtype),
        create_normal(2, cells, dtype=dtype),
        "summary",
    )


@settings(max_examples=8)
@given(
    cells=st.integers(1, 140),
    summaries=st.sampled_from([1, 17, 128, 130]),
    hidden=st.sampled_from([40, 256]),
    dtype=st.sampled_from(HALVES),
)
def test_in_place_cell_step_on_strided_view_with_nan_padding(cells, summaries, hidden, dtype):
    torch.manual_seed(0)
    memory = torch.full((cells + 2, 4, 130), torch.nan, dtype=KERNELS.get_dtype(dtype), device=KERNELS.device)
    view = memory[1:-1, 1:3, 1:-1].transpose(0, 1).copy_(create_normal(2, cells, dtype=dtype))
    check_block(
        create_block("cell", dtype, hidden=hidden), view, create_normal(2, summaries, dtype=dtype), "block", out=view
    )
    assert memory.isnan().sum() == memory.numel() - view.numel()


@triton_only
def test_tiny_probabilities_do_not_underflow_in_float16_inducing_attention():
    cells = torch.zeros(1, 8000, 128, dtype=torch.float16, device=KERNELS.device)
    cells[0, 0, 0], cells[0, 1:, 1] = 1, 1  # the first cell has a key, and only the others have a value
    q, identity = torch.zeros_like(cells[0, :16]).view(16, 8, 16), Linear(torch.eye(128).to(cells))
    q[:, 0, 0] = 4 * 18.0  # each of the others then has probability e ** -18, which underflows fp16
    norms = Norms(Norm(torch.full_like(cells[0, 0], 128**-0.5), None, 1e-12, centered=False))
    spec = Block(8, *[identity] * 4, Mlp(identity, identity), norms, norms.before, norms)
    with on_kernels("summary"):
        actual = tfm.engine.create_backend(tfm.ops.route(q), q.device, q.dtype).attend_inducing(spec, q, cells).output
    expected = torch.full_like(actual[0, :, 0, 1], 7999 * math.exp(-18), dtype=torch.float64)
    # Scaled by 2 ** 7, such a probability is 33 subnormal ULPs of fp16, and rounds by at most half a ULP.
    torch.testing.assert_close(actual[0, :, 0, 1].double(), expected, rtol=1 / 64, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_inducing_attention_lse_includes_key_bias(dtype):
    module, cells, points = (
        create_block("summary", dtype),
        create_normal(2, 150, dtype=dtype),
        create_normal(20, dtype=dtype),
    )
    module.attn.qkv_lin.bias.normal_()
    spec = extract_block_spec(module)

    def compute_lse(name, dtype):
        backend = tfm.engine.create_backend(tfm.ops.Route(name, strict=True), cells.device, dtype)
        q = points.view(20, 8, 16).to(dtype)
        return backend.attend_inducing(spec, q, cells.to(dtype)).lse.to(dtype)

    assert_parity(
        compute_lse(KERNELS.name, cells.dtype), compute_lse("torch", cells.dtype), compute_lse("torch", torch.float64)
    )


@triton_only
def test_wide_row_block_fuses_rope_and_norm():
    def build_block():
        transform = nn.Sequential(sdm.nn.RotaryEmbedding(64, "split_half", theta=100), nn.RMSNorm(64))
        return sdm.nn.TransformerBlock(320, 5, None, query_transform=transform, key_transform=transform)

    module, rows = (
        KERNELS.to_device(build_seeded(build_block), torch.float16),
        KERNELS.to_device(torch.randn(2, 3, 11, 320), torch.float16),
    )
    with mock.patch.object(torch_layers, "rotate", None):
        check_block(module, rows, rows, "norm")


def test_infinite_input_does_not_propagate_to_other_rows():
    module, rows = tfm.accelerate(create_block("row", torch.float16)), create_normal(6, 9, dtype=torch.float16)
    with on_kernels("block"):
        expected = module(rows)
        rows[2, 5, 7] = torch.inf
        actual = module(rows)
    assert actual[2].isnan().all()
    assert torch.equal(actual[[0, 1, 3, 4, 5]], expected[[0, 1, 3, 4, 5]])


@triton_only
@pytest.mark.parametrize("query_count", [4, 9])
def test_float16_value_overflow_does_not_propagate_to_other_rows(query_count):
    module, rows = tfm.accelerate(create_block("row", torch.float16)), create_normal(6, 9, dtype=torch.float16)
    module.attn.qkv_lin.weight[-1] = 0
    module.attn.qkv_lin.weight[-1, 7] = 10_000  # so a value overflows if channel 7 exceeds 6.5 after the norm
    module.key_value_norm.weight[7], module.key_value_norm.bias[7], rows[..., 7] = 1, 0, 0
    with on_kernels("block"):
        expected = module(rows[:, :query_count], rows)
        rows[2, 5, 7] = 100
        actual = module(rows[:, :query_count], rows)
    assert expected.isfinite().all() and actual[2].isnan().all()
    assert torch.equal(actual[[0, 1, 3, 4, 5]], expected[[0, 1, 3, 4, 5]])


def test_offsets_beyond_int32_range():
    torch.use_deterministic_algorithms(False)  # it would touch all this memory
    memory = torch.empty(2**32 + 2**20, dtype=torch.bfloat16, device=KERNELS.device)
    cells = memory.as_strided((2, 3, 128), (128, 2**30, 1), 2**31).copy_(create_normal(2, 3, dtype=torch.bfloat16))
    check_block(create_block("summary", torch.bfloat16), create_normal(4, dtype=torch.bfloat16), cells, "summary")
    check_block(create_block("row", torch.bfloat16), cells, cells, out=cells)
