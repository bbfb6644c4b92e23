"""Tests that must pass on every known library release, and on unknown releases."""

import importlib.metadata
import importlib.util
import inspect
import pickle

import numpy as np
import pytest
import sdm
import tabicl as tabicl_package
import torch
from sklearn.base import clone

import tfm
from tests.adapters.test_estimators import (
    TABPFN,
    assert_same,
    check_estimator,
    create_tabicl,
    create_tabpfn,
    load_split,
    predict_outputs,
    run_on_tfm,
)
from tests.adapters.test_training import SMALL_TABICL, check_gradients
from tests.helpers import create_table
from tfm.benchmark import libraries
from tfm.engine.plans import FELL_BACK

VERSIONS = [version for version in TABPFN if importlib.util.find_spec(f"tabpfn.architectures.tabpfn_{version}")]


@pytest.mark.parametrize(("classification", "cache"), [(True, False), (True, "kv"), (False, "repr")])
def test_tabicl_runs_whole_stages(classification, cache):
    x, y, queries = load_split(classification)
    is_parameter = "kv_cache" in inspect.signature(tabicl_package.TabICLClassifier).parameters  # else of `fit`
    options, fit_options = ({"kv_cache": cache}, {}) if is_parameter else ({}, {"kv_cache": cache})
    original, accelerated = (create_tabicl(classification, **options) for _ in range(2))
    original.fit(x, y, **fit_options)
    tfm.accelerate(accelerated).fit(x, y, **fit_options)
    method = "predict_proba" if classification else "predict"
    assert_same(run_on_tfm(lambda: getattr(accelerated, method)(queries)), getattr(original, method)(queries))
    assert tfm.explain(accelerated).depth == "whole stages"
    assert "library: tabicl 2." in str(tfm.explain(accelerated))


def test_tabicl_trains_as_a_whole_network():
    x, y = create_table(2)
    network = libraries.create_tabicl_network(**SMALL_TABICL)
    with torch.enable_grad():
        steps = check_gradients(network, lambda model, x: model(x, y.float()), x, is_fused=False, has_float64=False)
    assert steps["runtime"] and not steps[FELL_BACK]


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("classification", "cached"), [(True, False), (False, False), (True, True)])
def test_tabpfn_runs_blocks(version, classification, cached):
    source = inspect.getsource(importlib.import_module(f"tabpfn.architectures.tabpfn_{version}"))
    if cached and "return_kv" not in source:
        pytest.skip(f"this release has no cache for {version}")
    x, y, queries = load_split(classification, rows=40)
    options = {"fit_mode": "fit_with_cache"} if cached else {}
    original, accelerated = (create_tabpfn(version, classification, **options) for _ in range(2))
    expected = predict_outputs(original.fit(x, y), queries)
    if cached:  # the default cache may be int8, so both read one cache to exclude its rounding error
        run_on_tfm(lambda: tfm.accelerate(accelerated).fit(x, y).predict(queries))
        accelerated = tfm.accelerate(original)
    else:
        tfm.accelerate(accelerated).fit(x, y)
    assert_same(run_on_tfm(lambda: predict_outputs(accelerated, queries)), expected)
    assert tfm.explain(accelerated).depth == "blocks"
    assert "differs" not in str(tfm.explain(accelerated).parts)


def test_sdm_runs_whole_stages():
    accelerated, _ = check_estimator(
        lambda: libraries.SdmEstimator(libraries.create_sdm_model("TabICLv2"), num_estimators=1), load_split(), "auto"
    )
    assert tfm.explain(accelerated.model).depth == "whole stages"
    assert isinstance(accelerated.model, sdm.models.TabICLv2)


@pytest.mark.parametrize("build", [create_tabicl, create_tabpfn])
def test_patch_survives_clone_and_pickle_and_can_be_restored(build):
    x, y, queries = load_split()
    expected = build().fit(x, y).predict_proba(queries)
    accelerated = pickle.loads(pickle.dumps(clone(tfm.accelerate(build())).fit(x, y)))
    assert_same(run_on_tfm(lambda: accelerated.predict_proba(queries)), expected)
    assert_same(tfm.restore(accelerated).predict_proba(queries), expected)
    assert np.array_equal(accelerated.fit(x, y).predict_proba(queries), expected)
    assert b"tfm.adapters" not in pickle.dumps(accelerated)


def test_tabicl_keeps_its_context_and_batches_its_preprocessing():
    x, y, queries = load_split()
    with tfm.ops.trace() as steps:
        estimator = tfm.accelerate(create_tabicl()).fit(x, y)
        actual = [estimator.predict_proba(queries) for _ in range(3)][-1]
    assert steps["cached context"] == 2 and steps["preprocessing"] == 8 and not tfm.explain(estimator).notes
    assert_same(actual, create_tabicl().fit(x, y).predict_proba(queries))


@pytest.mark.parametrize("version", VERSIONS)
def test_tabpfn_keeps_its_context_if_the_release_can(version):
    x, y, queries = load_split(rows=40)
    x[3, 1] = queries[2, 0] = np.nan
    estimator = tfm.accelerate(create_tabpfn(version)).fit(x, y)
    actual = [estimator.predict_proba(rows) for rows in (queries[:3], queries[3:5], queries)][-1]
    # In 8.0, v3's results on its cache differ from its uncached ones, and the other versions have no cache.
    has_cache = not importlib.metadata.version("tabpfn").startswith("8.0.")
    assert tfm.explain(estimator).cached_contexts["hits"] == has_cache
    assert_same(actual, create_tabpfn(version).fit(x, y).predict_proba(queries))
