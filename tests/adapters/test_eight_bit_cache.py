"""The libraries' caches under `attention_precision("int8")`."""

import copy
import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sdm.models.kumo.tabular.model import _KumoTabular

import tfm
from tests.helpers import DEVICE, DTYPES
from tfm.adapters import eight_bit_cache
from tfm.adapters.eight_bit_cache import EightBitTensor
from tfm.benchmark import libraries
from tfm.benchmark.weights import build_seeded
from tfm.engine.kernel_backend import selectors
from tfm.tolerance import compute_relative_error
from tfm_kernels.gpu import attention, config_tables, launch
from tfm_kernels.layers import DenseKV

pytestmark = pytest.mark.skipif(launch.get_target(DEVICE).architecture < 89, reason="it needs fp8 tensor cores")


@pytest.fixture(autouse=True)
def request_int8(monkeypatch):
    monkeypatch.setattr(config_tables, "LONG_KEYS", 70)
    with tfm.backend("triton"), tfm.attention_precision("int8"):
        yield


def create_entry(tables=3, keys=70, dtype=torch.float32, has_heads_first=False):
    torch.manual_seed(0)
    kv = DenseKV(*torch.randn(2, tables, keys, 2, 64, device=DEVICE).to(dtype))
    return kv, eight_bit_cache.quantize_entry(kv, has_heads_first)


@settings(max_examples=4)
@given(keys=st.sampled_from([70, 128, 130]), dtype=st.sampled_from(DTYPES), has_heads_first=st.booleans())
def test_other_operations_read_the_dense_values(keys, dtype, has_heads_first):
    kv, stored = create_entry(1, keys, dtype, has_heads_first)
    centered_key = kv.key - kv.key.mean(-3, keepdim=True)
    for actual, expected in zip(stored, (centered_key, kv.value), strict=True):
        expected = expected.transpose(-3, -2) if has_heads_first else expected
        assert (actual.shape, actual.dtype, (actual + 0).dtype) == (expected.shape, dtype, dtype)
        assert 1e-3 < compute_relative_error(actual + 0, expected) < 0.04
        assert torch.equal(actual[:, 1:], (actual + 0)[:, 1:])


@pytest.mark.parametrize("creates_in_inference_mode", [False, True])
@pytest.mark.parametrize("uses_inference_mode", [False, True])
def test_table_operations_keep_8_bits(creates_in_inference_mode, uses_inference_mode):
    with torch.inference_mode(creates_in_inference_mode):
        _, (_, value) = create_entry()
    operations = [
        lambda x: x[1:],
        lambda x: torch.cat([x[2:], x]),
        lambda x: x.to("cpu", copy=True).to(DEVICE, torch.float64).float(),
        lambda x: x.detach().contiguous().clone(),
        copy.deepcopy,
    ]
    for operation in operations:
        with torch.inference_mode(uses_inference_mode):
            result = operation(value)
        assert type(result) is EightBitTensor and torch.equal(result, operation(value.to_dense()))


def test_compiled_code_reads_the_dense_values():
    _, (key, value) = create_entry(tables=1)
    actual = torch.compile(lambda key, value: key * value, backend="aot_eager", fullgraph=True)(key, value)
    assert torch.equal(actual, key.to_dense() * value.to_dense())


def test_modification_raises():
    _, (key, _) = create_entry(tables=1)
    with pytest.raises(RuntimeError, match="cannot modify a cache"):
        key[:1] = 0
    with pytest.raises(RuntimeError, match="cannot modify a cache"):
        torch.add(key, 1, out=key)


def create_tabicl(**options):
    sizes = dict(embed_dim=16, col_nhead=1, row_nhead=1, icl_nhead=1, col_num_inds=4)
    sizes |= dict(col_num_blocks=1, row_num_blocks=1, icl_num_blocks=1)
    options |= dict(n_estimators=2, norm_methods="none", device=DEVICE, use_amp=False)
    return libraries.create_tabicl_estimator(sizes=sizes, **options)


def create_tabpfn(version, **options):
    sizes = dict(emsize=64, nhead=1)
    if version == "v3":
        sizes = dict(embed_dim=32, icl_num_heads=2, dist_embed_num_heads=1, feat_agg_num_heads=1)
        sizes |= dict(dist_embed_num_blocks=1, feat_agg_num_blocks=1, dist_embed_num_inducing_points=4)
    options |= dict(n_estimators=1, device=DEVICE, inference_precision=torch.float32)
    return libraries.create_tabpfn_estimator(version, sizes=sizes | {"nlayers": 1}, **options)


def create_sdm(name):
    model = libraries.create_sdm_model(name, **{"size": "small"} if name == "KumoTabular" else {})
    sizes = dict(num_embedding_heads=1, num_embedding_layers=1, num_icl_layers=1, num_inducing_points=4)
    if name == "KumoTabular":
        sizes |= dict(cell_channels=32, icl_channels=128, num_icl_heads=2, num_icl_key_value_heads_for_query=1)
        model.models["classification"] = build_seeded(lambda: _KumoTabular(10, 0, **sizes))
    else:
        model.models["classification"] = libraries.create_sdm_network(channels=16, num_icl_heads=1, **sizes)
    return libraries.SdmEstimator(model.to(DEVICE))


ESTIMATORS = {
    "tabicl": create_tabicl,
    "tabicl-kv_cache": lambda: create_tabicl(kv_cache=True, batch_size=1),
    "tabpfn-v2_5": lambda: create_tabpfn("v2_5"),
    "tabpfn-v3-fit_with_cache": lambda: create_tabpfn("v3", fit_mode="fit_with_cache"),
    "sdm": lambda: create_sdm("TabICLv2"),
    "kumo": lambda: create_sdm("KumoTabular"),
}


def fit_and_repeat(name, context, queries):
    """Return an accelerated estimator that has cached its context, and its predictions."""
    estimator = ESTIMATORS[name]()
    tfm.accelerate(libraries.get_patch_target(estimator))
    estimator.fit(context, (context[:, 0] > 0).astype(int)).predict_proba(queries)
    return estimator, estimator.predict_proba(queries)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_cached_prediction_reads_8_bits_in_place(name):
    context, queries = np.split(np.random.default_rng(0).normal(size=(78, 2)).astype(np.float32), [72])
    with mock.patch.object(eight_bit_cache, "quantize_entry", return_value=None):
        _, expected = fit_and_repeat(name, context, queries)
    estimator, _ = fit_and_repeat(name, context, queries)
    selectors["triton", DEVICE].plans.clear()  # a recorded launch bypasses the mock
    with (
        mock.patch.object(attention, "quantize_kv", wraps=attention.quantize_kv) as quantize_kv,
        mock.patch.object(EightBitTensor, "to_dense", side_effect=AssertionError("decoded")),
        tfm.ops.trace() as steps,
    ):
        actual = estimator.predict_proba(queries)
    # v3's decoder, with 6 heads, also attends to the context rows. Its keys are not a cache entry.
    quantized_head_counts = {call.args[0]["key"].shape[-2] for call in quantize_kv.call_args_list}
    assert steps["triton.int8_attention"] and quantized_head_counts == ({6} if "v3" in name else set())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
    assert actual.std(0).min() > 1e-4

    with tfm.backend("torch"):
        widened = estimator.predict_proba(queries)
    assert 0 < np.abs(widened - actual).max() < 0.02
    tfm.restore(libraries.get_patch_target(estimator))
    saved = pickle.dumps(estimator)
    assert b"eight_bit_cache" not in saved
    for restored in (estimator, pickle.loads(saved)):
        np.testing.assert_allclose(restored.predict_proba(queries), widened, rtol=0, atol=1e-5)
