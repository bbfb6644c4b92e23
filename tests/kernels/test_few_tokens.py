"""The kernel paths for few tokens, for fp32 weights under autocast, and for int8 KV caches."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tfm
from tests.formulas import compute_references
from tests.helpers import DTYPES, KERNELS, assert_parity, on_kernels
from tfm import engine
from tfm.benchmark.weights import build_seeded
from tfm.models.specs import extract_transformer_block
from tfm.runtime import library_calls
from tfm_kernels import layers
from tfm_kernels.layers import DenseKV

pytestmark = pytest.mark.usefixtures("kernels")


def create_backend(dtype, name=None):
    return engine.create_backend(engine.Route(name or KERNELS.name, strict=True), KERNELS.device, dtype)


def create_scaled_kv(*shape):
    """Return keys and values with a random magnitude per table, head and channel, to expose a wrong scale."""
    magnitudes = 2 ** torch.empty(2, *shape[:-3], 1, *shape[-2:]).uniform_(-2, 1)
    return DenseKV(*(torch.randn(2, *shape) * magnitudes).to(KERNELS.device))


@settings(max_examples=20)
@given(
    queries=st.sampled_from([1, 2, 8, 19]),
    keys=st.sampled_from([1, 15, 130, 300]),
    heads=st.sampled_from([(2, 2), (4, 2), (8, 1)]),
    head_dim=st.sampled_from([16, 24, 64]),
    head_major=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_attention_reads_int8_kv(queries, keys, heads, head_dim, head_major, dtype):
    dtype = KERNELS.get_dtype(dtype)
    q = KERNELS.to_device(2 * torch.randn(3, queries, heads[0], head_dim), dtype)
    kv = create_scaled_kv(3, keys, heads[1], head_dim).quantize()
    if head_major:
        kv = kv.map(lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2))
    with on_kernels("attention"):
        actual = create_backend(dtype).attend(q, kv, head_dim**-0.5)
    pytorch = compute_references(q, *kv.to_dense(dtype))[0]
    assert_parity(actual, pytorch, compute_references(q.double(), *kv.to_dense(torch.float64))[1])


def test_quantization_error_is_within_half_a_step_and_preserves_zeros():
    kv = create_scaled_kv(2, 50, 3, 8)
    kv.key[:, :, 0] = 0
    quantized = kv.quantize()
    assert (quantized.key[:, :, 1:].abs().amax(1) == 127).all()
    for dequantized, original, scale in zip(quantized.to_dense(torch.float32), kv, quantized[2:], strict=True):
        assert ((dequantized - original).abs() <= 0.5001 * scale).all()


@pytest.mark.parametrize(
    ("width", "heads", "tokens", "int8"),
    [(256, 4, (1, 1), False), (384, 6, (3, 2), True), (256, 4, (2, 19), False), (128, 8, (5, 1), True)],
)
def test_block_reads_fp32_weights_under_autocast(monkeypatch, width, heads, tokens, int8):
    module = build_seeded(lambda: tfm.nn.TransformerBlock(width, heads, qassmax=width > 128)).to(KERNELS.device)
    x = torch.randn(*tokens, width, device=KERNELS.device)
    kv = create_scaled_kv(tokens[0], 150, heads, width // heads)
    kv = kv.quantize() if int8 else kv.to_dense(torch.bfloat16)

    def run_cross_block(name, dtype, module, x):
        return library_calls.run_cross_block(create_backend(dtype, name), extract_transformer_block(module), x, kv)

    pytorch = run_cross_block("torch", torch.bfloat16, module, x)
    exact = run_cross_block("torch", torch.float64, copy.deepcopy(module).double(), x.double())
    monkeypatch.setattr(tfm.engine.torch_backend, "cast", None)
    monkeypatch.setattr(layers.QuantizedKV, "to_dense", None)
    with on_kernels():
        assert_parity(run_cross_block(None, torch.bfloat16, module, x), pytorch, exact)


def test_small_row_block_under_autocast_uses_updated_weights():
    module = build_seeded(lambda: tfm.nn.TransformerBlock(128, 8)).to(KERNELS.device)
    x = torch.randn(2, 9, 128, device=KERNELS.device)

    def run_row_block(module):
        return library_calls.run_row_block(create_backend(torch.bfloat16), extract_transformer_block(module), x)

    with torch.inference_mode():
        before = run_row_block(module)
    for weight in (module.attn.qkv_lin.weight, module.mlp[1].bias):
        weight.data.neg_()
    after = run_row_block(module)
    assert torch.equal(after, run_row_block(copy.deepcopy(module))) and not torch.equal(after, before)
