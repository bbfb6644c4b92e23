"""Models without an adapter: torch.nn's modules, and unknown code."""

import copy
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tfm
from tests.helpers import KERNELS, assert_parity, on_kernels
from tfm.benchmark.weights import build_seeded
from tfm.engine import profitability
from tfm.ops import drop_in


class CustomAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.projection, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x, **options):
        q, k, v = self.projection(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        attention_output = F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)
        # `view` fails unless the output has PyTorch's strides.
        return self.out(attention_output.reshape(x.shape) if options else attention_output.view(x.shape))


class NestedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([CustomAttention()])

    def predict(self, x):
        return self.layers[0](x)


def check_module(original, *inputs, call=lambda module, *inputs: module(*inputs)):
    accelerated = tfm.accelerate(copy.deepcopy(original))
    with tfm.ops.trace() as steps:
        result = call(accelerated, *inputs)
    assert_parity(
        result, call(original, *inputs), call(copy.deepcopy(original).double(), *(x.double() for x in inputs))
    )
    assert result.is_contiguous()
    return accelerated, steps


def test_single_calls_are_routed_only_inside_the_patched_model():
    original, x = build_seeded(NestedModel), torch.randn(14, 600, 64)
    accelerated, steps = check_module(original, x, call=NestedModel.predict)
    assert steps["numba.attention"] == 1
    assert tfm.explain(accelerated).single_calls == {"linear calls ran on tfm": 2, "attention calls ran on tfm": 1}
    assert "accelerated: yes, as single calls" in str(tfm.explain(accelerated))
    with tfm.ops.trace() as steps:
        expected = original.predict(x)
        assert torch.equal(tfm.restore(pickle.loads(pickle.dumps(accelerated))).predict(x), expected)
    assert not steps


@pytest.mark.parametrize(
    ("options", "reason"), [({"is_causal": True}, "attention has a mask"), ({"dropout_p": 0.5}, "dropout is active")]
)
def test_unsupported_attention_call_falls_back_to_pytorch(options, reason):
    def call(module, x):
        torch.manual_seed(0)
        return module(x, **options)

    accelerated, x = tfm.accelerate(build_seeded(CustomAttention)), torch.randn(14, 600, 64)
    torch.testing.assert_close(call(accelerated, x), call(build_seeded(CustomAttention), x))
    assert f"1 attention calls stayed on PyTorch: {reason}" in str(tfm.explain(accelerated))


@torch.enable_grad()
def test_explain_reports_not_accelerated_with_advice():
    accelerated, x = tfm.accelerate(build_seeded(CustomAttention)), torch.randn(14, 600, 64)
    assert tfm.explain(accelerated).accelerated
    with tfm.backend("reference"):
        assert not tfm.explain(accelerated).accelerated
    assert "what you can do: use float32" in str(tfm.explain(copy.deepcopy(accelerated).half()))
    assert not tfm.explain(copy.deepcopy(accelerated).half()).accelerated
    accelerated(x).sum().backward()
    with torch.no_grad():
        accelerated(x[:1, :5])
    assert accelerated.out.weight.grad is not None
    assert not tfm.explain(accelerated).accelerated
    assert all(text in str(tfm.explain(accelerated)) for text in ("too small to gain", "torch.inference_mode()"))


def test_explain_does_not_promise_a_gain_before_the_first_call():
    assert "accelerated: only if it makes large" in str(tfm.explain(tfm.accelerate(CustomAttention())))


def test_explain_measures_the_fused_share_and_each_reason():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True) for _ in range(4)))
    model.eval()[0].train()
    report = tfm.explain(model, torch.randn(50, 50, 32))
    assert report.fused_share == pytest.approx(0.75) and report.unfused_shares == {"dropout is active": 0.25}
    assert "75.0% of this call's FLOPs ran fused" in str(report)
    assert "too small" not in str(report) and "self-test" not in str(report)


def test_explain_says_no_if_almost_nothing_runs_fused():
    model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 8), nn.Linear(8, 8))
    model[2].register_forward_hook(lambda module, inputs, out: out @ torch.ones(8, 10**3) @ torch.ones(10**3, 10**4))
    report = tfm.explain(tfm.accelerate(model), torch.randn(300, 256))
    assert 0 < report.fused_share < 0.01 and not report.accelerated and tfm.explain(model).accelerated


def test_progress_says_that_it_cannot_follow_an_unknown_model():
    model = tfm.accelerate(nn.TransformerEncoderLayer(32, 2, 64).eval())
    with pytest.warns(UserWarning, match="cannot show this call") as caught, tfm.progress(print):
        model(torch.randn(9, 2, 32))
    assert [warning.filename for warning in caught] == [__file__]


def test_exception_in_forward_restores_the_mode_stack():
    with pytest.raises(RuntimeError):
        tfm.accelerate(build_seeded(CustomAttention))(torch.randn(8, 600, 63))
    assert not torch.overrides._get_current_function_mode_stack()


@given(
    norm_first=st.booleans(),
    batch_first=st.booleans(),
    activation=st.sampled_from(["relu", "gelu", nn.ReLU()]),
    bias=st.booleans(),
    shape=st.sampled_from([(5, 9, 32), (11, 32)]),
)
def test_transformer_encoder_layer_runs_as_a_block(kernels, norm_first, batch_first, activation, bias, shape):
    options = dict(activation=activation, norm_first=norm_first, batch_first=batch_first, bias=bias)
    original = build_seeded(lambda: nn.TransformerEncoderLayer(32, 2, 48, **options)).to(KERNELS.device)
    with on_kernels():
        accelerated, steps = check_module(original, torch.randn(shape, device=KERNELS.device))
    assert steps["runtime"] == 1
    assert tfm.explain(accelerated).depth == "blocks"


def test_size_below_threshold_skips_routing_but_a_larger_size_is_routed():
    model = tfm.accelerate(nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)))
    for rows in (40, 40, 2000, 2000):
        model(torch.ones(rows, 256))
    assert tfm.explain(model).single_calls == {
        "linear calls stayed on PyTorch: it is too small to gain": 2,
        "whole calls stayed on PyTorch: it is too small to gain": 1,
        "linear calls ran on tfm": 4,
    }


def test_lazy_linear_and_large_weight_with_one_row():
    model, x = tfm.accelerate(nn.Sequential(nn.LazyLinear(2048))), torch.randn(1, 2048)
    model(x)
    accelerated, steps = check_module(nn.Sequential(nn.Linear(2048, 2048)), x)
    assert steps["numba.linear"] == 1 and tfm.explain(accelerated).accelerated


@pytest.mark.parametrize(("rows", "runs_on_tfm"), [(8, True), (20, False), (40, True)])
def test_linear_of_medium_size_stays_on_pytorch_where_its_gemm_is_as_fast(rows, runs_on_tfm, monkeypatch):
    monkeypatch.setattr(profitability, "MIN_CPU_GEMM_FLOPS", 2**28)
    assert (drop_in.check_linear_support(torch.zeros(rows, 2048), torch.zeros(2048, 2048)) is None) == runs_on_tfm


def test_encoder_layer_with_the_users_attention_runs_its_own_code():
    class Attention(nn.Module):
        batch_first, in_proj_bias = True, None

        def forward(self, query, *_, **__):
            return query.flip(1), None

    layer, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), torch.randn(2, 9, 32)
    layer.self_attn = Attention()
    assert torch.equal(layer.eval()(x), tfm.accelerate(layer)(x))


def test_strided_bf16_linear_runs_on_tfm():
    layer, x = nn.Linear(256, 256), torch.randn(3, 600, 2, 256)[:, :, :1].transpose(0, 1)
    model = tfm.accelerate(nn.Sequential(layer))
    with torch.autocast("cpu"), tfm.ops.trace() as steps:
        actual, expected = model(x), layer(x.contiguous())
    assert steps["runtime"] == 1
    assert_parity(actual, expected, layer.double()(x.double()))


def test_padded_transformer_encoder_keeps_its_fast_path():
    class Padded(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 2, 48, batch_first=True), 2)

        def forward(self, x):
            return self.encoder(x, src_key_padding_mask=(torch.arange(600) >= 500).expand(8, -1))

    original, x = build_seeded(Padded), torch.randn(8, 600, 64)
    assert torch.equal(tfm.accelerate(copy.deepcopy(original))(x), original(x))  # zeros where there is padding


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("averaged", [False, True])
def test_multihead_attention_weights_are_lazy(kernels, batch_first, averaged):
    original = build_seeded(lambda: nn.MultiheadAttention(32, 2, batch_first=batch_first)).to(KERNELS.device)
    accelerated, (x, source) = tfm.accelerate(copy.deepcopy(original)), torch.randn(2, 7, 7, 32, device=KERNELS.device)
    expected = original(x, source, source, average_attn_weights=averaged)
    with on_kernels():
        out, weights = accelerated(x, source, source, average_attn_weights=averaged)
    x.zero_()
    assert weights._value is None
    torch.testing.assert_close((out, weights.clone(), torch.tensor(weights.tolist())), (*expected, expected[1]))


def test_tfm_nn_blocks_run_fused():
    cells = torch.randn(3, 200, 5, 32)
    with tfm.backend("numba"):
        for build, x, kernel in (
            (lambda: tfm.nn.InducedBlock(32, 2, 8), cells.transpose(1, 2).contiguous(), "summary"),
            (lambda: tfm.nn.TwoWayBlock(32, 2, 48), cells, "block"),
        ):
            _, steps = check_module(build_seeded(build), x, call=lambda module, x: module(x, 150).contiguous())
            assert steps[f"numba.{kernel}"] > 0


@given(
    batch=st.lists(st.integers(1, 3), max_size=2),
    heads=st.sampled_from([(), (4, 4), (4, 2)]),
    transposed=st.booleans(),
    scale=st.sampled_from([None, 0.7, torch.tensor(0.3)]),
)
def test_sdpa_matches_pytorch_signature_and_layout(kernels, batch, heads, transposed, scale):
    def create_input(heads, length):
        if not (heads and transposed):
            return torch.randn(*batch, *heads, length, 16, device=KERNELS.device)
        return torch.randn(*batch, length, *heads, 16, device=KERNELS.device).transpose(-3, -2)

    inputs = create_input(heads[:1], 9), create_input(heads[1:], 20), create_input(heads[1:], 20)
    options = dict(scale=scale, enable_gqa=heads == (4, 2))
    with on_kernels():
        actual = tfm.ops.scaled_dot_product_attention(*inputs, **options)
        with pytest.raises(RuntimeError, match="mask"):
            tfm.ops.scaled_dot_product_attention(*inputs, is_causal=True, **options)
    expected = F.scaled_dot_product_attention(*inputs, **options)
    assert_parity(actual, expected, F.scaled_dot_product_attention(*(x.double() for x in inputs), **options))
    assert actual.is_contiguous() == expected.is_contiguous()
    assert torch.equal(tfm.ops.scaled_dot_product_attention(*inputs, **options), expected)  # below the size threshold


def test_verify_reports_the_hardware_and_saves_json(tmp_path):
    report = tfm.verify(build_seeded(CustomAttention), torch.randn(14, 600, 64))
    report.save(tmp_path / "report.json")
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["runtime_calls"] == 3
    assert saved["max_difference"] == report.max_difference > 0
    assert saved["explanation"]["depth"] == "single calls"
    assert f"torch {torch.__version__}" in str(report)
    assert saved["environment"]["hardware"] in str(report)
