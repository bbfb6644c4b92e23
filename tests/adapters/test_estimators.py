"""Parity of accelerated and original estimators on real tables, through each library's API."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tabicl import TabICLRegressor

import tfm
from tests.helpers import DEVICE, assert_parity, assert_rows_vary, get_device, load_real_table
from tfm.benchmark import libraries
from tfm.tolerance import parity
from tfm_kernels.layers import QuantizedKV

TABICL = dict(col_num_blocks=2, col_num_inds=16, row_num_blocks=2, icl_num_blocks=2)
SMALL_V3 = dict(nlayers=2, dist_embed_num_blocks=1, dist_embed_num_inducing_points=16, feat_agg_num_blocks=2)
TABPFN = {  # the mean of 5,000 untrained buckets would hardly vary between rows
    version: dict(SMALL_V3 if version.startswith("v3") else {}, nlayers=2, num_buckets=100)
    for version in libraries.TABPFN_VERSIONS
}


def create_tabicl(classification=True, sizes=TABICL, **options):
    return libraries.create_tabicl_estimator(
        classification, sizes=sizes, **dict(n_estimators=2, device=DEVICE) | options
    )


def create_tabpfn(version="v3", classification=True, **options):
    defaults = dict(n_estimators=1, device=DEVICE, inference_precision=torch.float32)
    return libraries.create_tabpfn_estimator(version, classification, sizes=TABPFN[version], **defaults | options)


def load_split(classification=True, rows=60, columns=3, name=None, query_rows=15):
    x, y = load_real_table(name or ("wine" if classification else "diabetes"), rows, columns)
    return x[:-query_rows], y[:-query_rows], x[-query_rows:]


INTERPRETER_ROWS = dict(rows=17, query_rows=8)  # its time grows with the rows


def predict_outputs(estimator, x):
    if isinstance(estimator, TabICLRegressor):  # the mean of 999 untrained quantiles would hardly vary between rows
        return estimator.predict(x, output_type="raw_quantiles")
    return estimator.predict_proba(x) if hasattr(estimator, "classes_") else estimator.predict(x)


def run_on_tfm(call, backend="auto"):
    """Return `call()`, and assert that it ran on the runtime."""
    with tfm.backend(backend), tfm.ops.trace() as steps:
        result = call()
    assert steps["runtime"] > 0
    if backend in ("triton", "numba"):
        assert steps[f"{backend}.attention"] + steps["numba.block"] > 0
        assert steps["torch.attention"] == 0
    return result


def assert_same(actual, expected):
    """Assert parity at the tolerance floor: not all estimators run in float64, so PyTorch's error counts as zero."""
    assert_rows_vary(expected)
    actual, expected = (torch.as_tensor(x).float() for x in (actual, expected))
    assert_parity(actual, expected, expected.double())


def check_estimator(build, data, backend):
    x, y, queries = data
    original, accelerated = build(), build()
    tfm.accelerate(libraries.get_patch_target(accelerated))
    assert_same(
        run_on_tfm(lambda: predict_outputs(accelerated.fit(x, y), queries), backend),
        predict_outputs(original.fit(x, y), queries),
    )
    assert list(tfm.explain(libraries.get_patch_target(accelerated)).calls) == ["ran on the runtime"]
    return accelerated, original


@pytest.mark.parametrize("backend", ["torch", "triton", "numba"])
@pytest.mark.parametrize(
    ("classification", "cache"), [(True, False), (True, "kv"), (True, "repr"), (False, False), (False, "kv")]
)
def test_tabicl(classification, cache, backend):
    data = load_split(classification, **INTERPRETER_ROWS if backend == "triton" else {})
    options = dict(device=get_device(backend), n_estimators=1 if backend == "triton" else 2)
    accelerated, original = check_estimator(
        lambda: create_tabicl(classification, kv_cache=cache, **options), data, backend
    )
    if cache:  # caches have the library's format, so each implementation can read the other's
        assert_same(predict_outputs(tfm.restore(accelerated), data[2]), predict_outputs(original, data[2]))
        assert_same(
            run_on_tfm(lambda: predict_outputs(tfm.accelerate(original), data[2])),
            predict_outputs(accelerated, data[2]),
        )


@pytest.mark.parametrize("limit", [200_000, 2**31])
def test_tabicl_with_more_than_ten_classes(limit):
    x, _, queries = load_split(name="digits", rows=120, columns=6)
    with tfm.memory_limit(limit):
        check_estimator(create_tabicl, (x, np.arange(len(x)) % 13, queries), "torch")


def test_tabicl_v1_runs_block_by_block():
    v1_options = dict(
        col_affine=True,
        col_feature_group=False,
        col_target_aware=False,
        col_ssmax=False,
        icl_ssmax="ssmax",
        row_rope_interleaved=True,
    )
    x, y, queries = load_split()
    original = create_tabicl(sizes=TABICL | v1_options).fit(x, y)
    accelerated = tfm.accelerate(copy.deepcopy(original))
    assert_same(run_on_tfm(lambda: accelerated.predict_proba(queries)), original.predict_proba(queries))
    assert "block by block" in str(tfm.explain(accelerated))


@pytest.mark.parametrize("classification", [True, False])
@pytest.mark.parametrize(("name", "options"), [("TabICLv2", {}), ("KumoTabular", {"size": "small"}), ("TabFM", {})])
def test_sdm_models_fitted_and_in_one_call(name, options, classification):
    model, (x, y, queries) = (
        libraries.create_sdm_model(name, classification, **options).to(DEVICE),
        load_split(classification),
    )
    estimator = libraries.SdmEstimator(model, classification, num_estimators=2)

    def run_both_apis():
        generator = torch.Generator(DEVICE).manual_seed(0)
        direct = model(
            estimator.table(x), estimator.labels(y), estimator.table(queries), num_estimators=1, generator=generator
        )
        return direct.numerical.cpu().numpy(), estimator.fit(x, y).predict(queries)

    original_outputs = run_both_apis()
    tfm.accelerate(model)
    assert_same(run_on_tfm(lambda: estimator.predict(queries)), original_outputs[1])  # reads the cache that sdm filled
    for actual, expected in zip(run_on_tfm(run_both_apis), original_outputs, strict=True):
        assert_same(actual, expected)
    assert list(tfm.explain(model).calls) == ["ran on the runtime"]
    assert estimator.predict(queries[:0]).shape == (0, original_outputs[1].shape[1])
    tfm.restore(model)
    assert_same(estimator.predict(queries), original_outputs[1])  # reads the cache that tfm filled


@pytest.mark.parametrize("version", TABPFN)
@pytest.mark.parametrize(
    ("classification", "cached", "backend"),
    [
        (True, False, "torch"),
        (False, True, "torch"),
        (True, True, "triton"),
        (False, False, "triton"),
        (True, False, "numba"),
        (False, True, "numba"),
    ],
)
def test_tabpfn(version, classification, cached, backend):
    options = dict(fit_mode="fit_with_cache", kv_cache_precision="auto") if cached else {}
    data = load_split(classification, **INTERPRETER_ROWS | {"columns": 1} if backend == "triton" else {"rows": 40})
    check_estimator(
        lambda: create_tabpfn(version, classification, device=get_device(backend), **options), data, backend
    )


@pytest.mark.parametrize("version", ["v2_5", "v3"])
def test_tabpfn_in_its_memory_saving_mode(version):
    check_estimator(lambda: create_tabpfn(version, memory_saving_mode=True), load_split(), "torch")


@pytest.mark.parametrize("version", ["v2_6", "v3"])
def test_tabpfn_in_tiles_on_either_side_of_the_last_context_row(version):
    with tfm.memory_limit(2**19):  # query rows see fewer key heads than context rows do
        check_estimator(lambda: create_tabpfn(version), load_split(), "torch")


def test_tabpfn_int8_cache_is_read_without_dequantizing(monkeypatch):
    x, y, queries = load_split()
    original, accelerated = (create_tabpfn(fit_mode="fit_with_cache").fit(x, y) for _ in range(2))
    assert {entry.key.dtype for cache in accelerated.executor_.kv_caches for entry in cache.kv.values()} == {torch.int8}
    monkeypatch.setattr(QuantizedKV, "to_dense", None)
    result = run_on_tfm(
        lambda: tfm.accelerate(accelerated).predict_proba(queries), "triton" if DEVICE.type == "cuda" else "numba"
    )
    assert_same(result, original.predict_proba(queries))


@pytest.mark.parametrize("build", [create_tabicl, create_tabpfn])
def test_patch_survives_refit_and_copies_and_restore_is_bitwise_exact(build):
    x, y, queries = load_split()
    original = build()
    accelerated = copy.copy(original)  # tabpfn's two estimators then share one network
    expected = original.fit(x, y).predict_proba(queries)
    assert not tfm.explain(accelerated).accelerated
    assert tfm.accelerate(accelerated.fit(x, y)) is accelerated
    variants = {
        "itself": lambda: tfm.accelerate(accelerated),
        "refit": lambda: accelerated.fit(x, y),
        "clone": lambda: clone(accelerated).fit(x, y),
        "pickle": lambda: pickle.loads(pickle.dumps(accelerated)),
        "deepcopy": lambda: copy.deepcopy(accelerated),
        "unfitted pickle": lambda: pickle.loads(pickle.dumps(clone(accelerated))).fit(x, y),
    }
    for create_variant in variants.values():
        variant = create_variant()
        assert_same(run_on_tfm(lambda: variant.predict_proba(queries)), expected)  # noqa: B023
        assert tfm.explain(variant).accelerated
    with tfm.ops.trace() as steps:
        assert np.array_equal(original.predict_proba(queries), expected)
        assert_same(tfm.restore(accelerated).predict_proba(queries), expected)  # on the statistics that tfm fitted
        assert np.array_equal(accelerated.fit(x, y).predict_proba(queries), expected)
    assert not steps
    assert type(accelerated) is type(original)
    assert b"tfm.adapters" not in pickle.dumps(accelerated)


@pytest.mark.parametrize("with_weights", [False, True])
def test_tabicl_save_and_load(with_weights, tmp_path):
    x, y, queries = load_split()
    accelerated = tfm.accelerate(create_tabicl(kv_cache=True)).fit(x, y)
    accelerated.save(tmp_path / "saved", save_model_weights=with_weights)
    loaded = type(create_tabicl()).load(tmp_path / "saved", device=DEVICE)
    assert np.array_equal(run_on_tfm(lambda: loaded.predict_proba(queries)), accelerated.predict_proba(queries))


def test_tabpfn_save_and_load(tmp_path):
    from tabpfn import TabPFNClassifier
    from tabpfn.model_loading import save_tabpfn_model

    x, y, queries = load_split()
    save_tabpfn_model(create_tabpfn().fit(x, y), tmp_path / "v3.ckpt")
    options = dict(
        model_path=tmp_path / "v3.ckpt", n_estimators=1, device=str(DEVICE), inference_precision=torch.float32
    )
    original, accelerated = TabPFNClassifier(**options).fit(x, y), tfm.accelerate(TabPFNClassifier(**options)).fit(x, y)
    for _ in range(2):
        accelerated.save_fit_state(tmp_path / "saved.tabpfn_fit")
        accelerated = copy.deepcopy(
            TabPFNClassifier.load_from_fit_state(tmp_path / "saved.tabpfn_fit", device=str(DEVICE))
        )
        assert_same(run_on_tfm(lambda: accelerated.predict_proba(queries)), original.predict_proba(queries))  # noqa: B023
    accelerated.to(str(DEVICE))
    run_on_tfm(lambda: accelerated.fit(x, y).predict_proba(queries))
    with tfm.ops.trace() as steps:
        original.fit(x, y).predict_proba(queries)  # tabpfn's model cache returns the same network
    assert not steps


def test_pipelines_and_cross_validation():
    x, y, _ = load_split()
    pipeline = tfm.accelerate(make_pipeline(StandardScaler(), create_tabicl()))
    scores = run_on_tfm(lambda: cross_val_score(pipeline, x, y, cv=2, scoring="neg_log_loss"))
    assert_same(scores, cross_val_score(tfm.restore(pipeline), x, y, cv=2, scoring="neg_log_loss"))


def test_verify_compares_with_the_original_and_leaves_the_estimator_unpatched():
    x, y, queries = load_split()
    estimator = create_tabicl(kv_cache=True)
    probabilities = torch.tensor(clone(estimator).fit(x, y).predict_proba(queries)).float()
    for report in (tfm.verify(estimator, x, y, queries), tfm.verify(estimator.fit(x, y), queries)):
        assert 0 < report.max_difference <= parity(probabilities, probabilities, probabilities.double()).allowed
        assert report.agreement == 1
        assert min(report.runtime_calls, report.original_peak_bytes, report.accelerated_peak_bytes) > 0
        assert "predictions agree: 100.00%" in str(report)
    assert not tfm.explain(estimator).accelerated
