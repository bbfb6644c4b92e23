"""Attention with 8-bit products: its error bound, its invariants, and the interfaces that it reaches."""

import json

import pytest
import safetensors
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tfm
from tests.formulas import compute_references
from tests.helpers import DEVICE, DTYPES, assert_parity, create_small_tabicl, create_table
from tests.kernels.test_attention import inputs, qassmax_for, with_scores
from tfm.benchmark import libraries
from tfm.engine import Route, create_backend
from tfm.ops import context_attention
from tfm.tolerance import compute_relative_error
from tfm_kernels.gpu import config_tables, launch
from tfm_kernels.kernel import INT8_MAX_RELATIVE_ERROR
from tfm_kernels.layers import DenseKV, EightBitKV

pytestmark = pytest.mark.skipif(launch.get_target(DEVICE).architecture < 89, reason="it needs fp8 tensor cores")
INT8_STEP = "triton.int8_attention"


@pytest.fixture(autouse=True)
def request_int8(monkeypatch):
    monkeypatch.setattr(config_tables, "LONG_KEYS", 100)
    with tfm.backend("triton"), tfm.attention_precision("int8"):
        yield


def create_inputs(queries, keys, *batch, **options):
    return inputs(queries, keys, *batch, head_dim=64, **options)


def attend(*arguments, **keywords):
    with tfm.ops.trace() as steps:
        result = context_attention(*arguments, **keywords)
    assert steps == {INT8_STEP: 1}
    return result


def assert_within_bound(actual, exact):
    assert 1e-3 < compute_relative_error(actual, exact) < INT8_MAX_RELATIVE_ERROR  # less would be the exact kernel


@settings(max_examples=10)
@given(
    queries=st.sampled_from([3, 16, 17, 70]),
    keys=st.sampled_from([100, 128, 129, 255, 1100]),
    key_heads=st.sampled_from([1, 2]),
    dtype=st.sampled_from(DTYPES),
)
def test_error_on_gaussian_inputs_is_within_the_bound(queries, keys, key_heads, dtype):
    torch.manual_seed(0)
    q, k, v = create_inputs(queries, keys, 2, heads=2, key_heads=key_heads, dtype=dtype)
    assert_within_bound(attend(q, k, v), compute_references(q, k, v)[1])


def test_offsets_and_channel_scales_cost_no_accuracy():
    q, k, v = create_inputs(40, 300, dtype=torch.float32)
    scales, qassmax = torch.logspace(-6, 6, 64, device=DEVICE), qassmax_for(q)
    actual = attend(q / scales, (k + 50) * scales, (v + 1000) * scales) / scales - 1000
    assert_within_bound(actual, compute_references(q, k, v)[1])
    assert_within_bound(
        attend(q / 2, k, v, scaling=qassmax.describe()), compute_references(q / 2, k, v, qassmax=qassmax)[1]
    )


def test_a_row_does_not_depend_on_the_other_rows():
    q, k, v = create_inputs(600, 1100, dtype=torch.float32)
    alone = attend(q[:1], k, v)  # this call splits the keys, and the next does not
    q[1], q[2] = torch.nan, q[2] * 1e4
    torch.testing.assert_close(attend(q, k, v)[:1], alone, rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "case", ["large logits", "nan query", "nan key", "infinite key", "nan value", "infinite value"]
)
def test_values_out_of_range_give_the_exact_kernels_result(case, dtype):
    q, k, v = create_inputs(20, 200, dtype=dtype)
    if case == "large logits":
        q *= 500
    else:
        tensor = {"query": q[:, :], "key": k[7], "value": v[7]}[case.split()[1]]
        tensor[..., 3] = torch.nan if "nan" in case else torch.inf
    with tfm.attention_precision("exact"):
        expected = context_attention(q, k, v)
    actual, is_finite = attend(q, k, v), expected.isfinite()
    assert torch.equal(actual.isfinite(), is_finite)
    if is_finite.any():
        assert_parity(*(x[is_finite] for x in (actual, expected, compute_references(q, k, v)[1].nan_to_num())))


@pytest.mark.parametrize("slope", [-0.3, 0.3])
def test_tiles_far_above_or_below_the_first_are_rescaled(slope):
    scores = (torch.arange(1024.0) // 128 * 128 * slope).roll(64 if slope < 0 else 0)
    q, k, v = (torch.nn.functional.pad(x, (0, 48)) for x in with_scores(scores, torch.float32))
    q[..., 1:] = 0  # beside such logits, an int8 query has no levels left for small ones
    assert_within_bound(attend(q, k, v, scale=0.25), compute_references(q, k, v, scale=0.25)[1])


def test_padding_beyond_each_tables_count_is_ignored():
    q, k, v = create_inputs(20, 300, 3)
    counts = torch.tensor([300, 130, 0], device=DEVICE)
    k[1, 130:] = v[1, 130:] = k[2] = v[2] = torch.nan
    actual = attend(q, k, v, counts)
    torch.testing.assert_close(actual[1], attend(q[1], k[1, :130], v[1, :130]), rtol=0, atol=1e-3)
    assert not actual[2].any()


def test_every_cache_format_gives_the_same_attention():
    q, k, v = create_inputs(20, 300, 2, heads=2)
    backend = create_backend(Route("triton", strict=True), DEVICE, q.dtype)
    stored = backend.quantize_kv(DenseKV(k, v))
    assert type(stored) is EightBitKV and torch.equal(backend.attend(q, stored, 0.125), attend(q, k, v))
    assert_within_bound(backend.attend(q, DenseKV(k, v).quantize(), 0.125), compute_references(q, k, v)[1])
    with tfm.attention_precision("exact"):
        actual = create_backend(Route("triton", strict=True), DEVICE, q.dtype).attend(q, stored, 0.125)
    pytorch = compute_references(q, *stored.to_dense(q.dtype))[0]
    assert_parity(actual, pytorch, compute_references(q.double(), *stored.to_dense(torch.float64))[1])


@pytest.mark.parametrize(("keys", "head_dim", "precision"), [(99, 64, "int8"), (200, 32, "int8"), (200, 64, "exact")])
def test_other_calls_stay_exact(keys, head_dim, precision):
    q, k, v = inputs(20, keys, head_dim=head_dim)
    with tfm.attention_precision(precision):
        assert_parity(context_attention(q, k, v), *compute_references(q, k, v))


def test_environment_variable_selects_the_precision(monkeypatch):
    q, k, v = create_inputs(3, 100)
    with tfm.engine.settings.override("attention_precision", None):
        assert_parity(context_attention(q, k, v), *compute_references(q, k, v))
        monkeypatch.setenv("TFM_ATTENTION_PRECISION", "int8")
        attend(q, k, v)
        monkeypatch.setenv("TFM_ATTENTION_PRECISION", "fp8")
        with pytest.raises(ValueError, match=r"TFM_ATTENTION_PRECISION must be one of .* got 'fp8'"):
            context_attention(q, k, v)


def create_model_and_table():
    model = create_small_tabicl(icl_heads=1, column_blocks=1, row_blocks=1).to(DEVICE)
    return model, *(x.to(DEVICE) for x in create_table(rows=125, context_rows=120, columns=1))


def test_context_is_stored_in_8_bits_and_predicts_like_one_call(tmp_path):
    model, x, y = create_model_and_table()
    expected, context = model(x, y), model.encode_context(x[:120], y)
    assert context.tensors["icl.0.k"].itemsize == context.tensors["icl.1.v"].itemsize == 1
    context.save(tmp_path / "context")
    with safetensors.safe_open(tmp_path / "context", "pt") as file:
        assert file.metadata()["version"] == "3"
    context = tfm.Context.load(tmp_path / "context", DEVICE)
    torch.testing.assert_close(model.predict(context, x[120:121]), expected[:1], rtol=0, atol=2e-3)
    with tfm.attention_precision("exact"):
        dense = model.predict(context.to(torch.float32), x[120:])
        assert 1e-5 < compute_relative_error(dense, model(x, y)) < INT8_MAX_RELATIVE_ERROR
        for backend in ("triton", "torch", "auto"):
            with tfm.backend(backend):
                torch.testing.assert_close(model.predict(context, x[120:]), dense, rtol=0, atol=1e-4)


def test_explain_and_verify_report_the_precision(tmp_path):
    model, x, y = create_model_and_table()
    assert "attention is 8-bit from" in str(tfm.explain(model))
    assert "exact (8-bit attention needs head dim 64)" in str(tfm.explain(create_small_tabicl().to(DEVICE)))
    with tfm.backend("torch"):
        assert "exact (8-bit attention needs the Triton kernels)" in str(tfm.explain(model))
    result = tfm.verify(model, x, y)
    assert result.max_difference > 1e-4 and "8-bit attention ran 2 times" in str(result)
    result.save(tmp_path / "result.json")
    assert json.loads((tmp_path / "result.json").read_text())["int8_attention_calls"] == 2


NETWORKS = {
    "tabicl": lambda: libraries.create_tabicl_network(
        embed_dim=16, col_nhead=1, row_nhead=1, icl_nhead=1, col_num_blocks=1, row_num_blocks=1, icl_num_blocks=1
    ),
    "sdm": lambda: libraries.create_sdm_network(
        channels=16, num_embedding_heads=1, num_icl_heads=1, num_embedding_layers=1, num_icl_layers=1
    ),
    "tabpfn-v2_5": lambda: libraries.create_tabpfn_network("v2_5", nlayers=1, emsize=64, nhead=1)[0],
}


@pytest.mark.parametrize("library", NETWORKS)
def test_int8_attention_reaches_each_library(library):
    network = NETWORKS[library]().to(DEVICE)
    x, y = (tensor.to(DEVICE) for tensor in create_table(rows=110, context_rows=100, columns=2))
    expected = libraries.call_network(library, network, x, y)
    with tfm.ops.trace() as steps:
        actual = libraries.call_network(library, tfm.accelerate(network), x, y)
    assert steps[INT8_STEP] and 1e-5 < compute_relative_error(actual, expected) < INT8_MAX_RELATIVE_ERROR
