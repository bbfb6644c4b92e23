"""Progress reports, memory estimates and chunked query rows, for each library."""

import copy

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tfm
from tests.adapters.test_estimators import TABPFN, assert_same, create_tabicl
from tfm.adapters.network_calls import create_flop_model, record_network_calls
from tfm.benchmark import libraries
from tfm.benchmark.measure import measure_peak_memory
from tfm.engine import memory, metering, settings
from tfm.runtime import progress, time_model

CPU = torch.device("cpu")


def create_estimator(library, cached=False):
    if library == "tabicl":
        estimator = create_tabicl(kv_cache=cached).set_params(device="cpu")
    elif library.startswith("tabpfn"):
        version, mode = library.removeprefix("tabpfn-"), "fit_with_cache" if cached else "fit_preprocessors"
        estimator = libraries.create_tabpfn_estimator(
            version, sizes=TABPFN[version], n_estimators=2, device="cpu", fit_mode=mode
        )
        estimator.set_params(ignore_pretraining_limits=True)
    else:
        options = {"size": "small"} if library == "kumo" else {}
        estimator = libraries.SdmEstimator(
            libraries.create_sdm_model(libraries.SDM_MODELS[library], **options), num_estimators=2
        )
        del libraries.get_network(library, estimator).icl_block.layers[2:]
    tfm.accelerate(libraries.get_patch_target(estimator))
    return estimator


def create_rows(count, columns=6):
    x = np.random.default_rng(0).normal(size=(count, columns)).astype(np.float32)
    return x, (x[:, 0] > 0).astype(int)


@pytest.mark.parametrize(
    ("library", "cached"),
    [("tabicl", False), ("tabicl", True), ("sdm", True), ("kumo", True), ("tabpfn-v2", False), ("tabpfn-v3", True)],
)
def test_each_job_has_one_progress_bar_across_members(library, cached):
    model, (x, y), fractions = create_estimator(library, cached), create_rows(300), []

    def record_progress(stage, done, total):
        fractions.append(done / total)
        started_members = sum(call.shape.tables for call in calls)  # each job has two members
        assert done / total <= (0.5 if started_members % 2 else 1)

    with record_network_calls() as calls, tfm.progress(record_progress):
        model.fit(x[:200], y[:200]).predict_proba(x[200:])
    jobs = np.split(fractions, np.flatnonzero(np.array(fractions) == 1)[:-1] + 1)
    assert len(jobs) == 1 + cached
    for job in jobs:
        assert job[0] == 0 and job[-1] == 1
        assert np.diff(job).min() > 0 and np.diff(job).max() < 0.3


@pytest.mark.parametrize(("library", "cached"), [("tabicl", True), ("sdm", True), ("tabpfn-v2_5", False)])
def test_memory_estimate_is_within_a_factor_of_1_5_of_the_peak(library, cached):
    model, (x, y) = create_estimator(library, cached), create_rows(1500, 20)
    if isinstance(model, libraries.SdmEstimator):
        model.options.clear()  # sdm takes the number of members in each call, and the estimate is for one
    estimate = tfm.estimate_memory(libraries.get_patch_target(model), 1200, 300, 20)
    assert not hasattr(model, "classes_")
    # Warm up: a kernel's first call runs its self-test, which the estimate excludes.
    create_estimator(library, cached).fit(x[:1200], y[:1200]).predict_proba(x[1200:])
    peak = measure_peak_memory(lambda: model.fit(x[:1200], y[:1200]).predict_proba(x[1200:]), CPU)
    if library == "tabicl":  # its `fit` reloads the weights
        peak -= sum(weight.nbytes for weight in model.model_.parameters())
    assert 2 / 3 < estimate / peak < 3 / 2


def test_estimates_see_through_a_pipeline_and_leave_it_unchanged(monkeypatch):
    monkeypatch.setattr(time_model, "_measure_flop_rate", lambda backend, call: 1e9)
    pipeline = make_pipeline(PCA(3), create_tabicl())
    for estimate in (tfm.estimate_memory, tfm.estimate_time):
        assert estimate(pipeline, 900, 100, 50) == estimate(create_tabicl(), 900, 100, 3)
    assert not tfm.explain(pipeline).accelerated
    with pytest.raises(ValueError, match="fits a copy on 20 rows"):
        tfm.estimate_time(make_pipeline(PCA(30), create_tabicl()), 900, 100, 50)


def test_time_estimate_counts_every_fold_of_a_search(monkeypatch):
    monkeypatch.setattr(time_model, "_measure_flop_rate", lambda backend, call: 1e9)
    search = GridSearchCV(create_tabicl(), {"softmax_temperature": [0.5, 1.0]}, cv=4)
    fold, final = (tfm.estimate_time(create_tabicl(), *rows, 3) for rows in ((750, 250), (1000, 100)))
    assert tfm.estimate_time(search, 1000, 100, 3) == pytest.approx(8 * fold + final)


@pytest.mark.parametrize(("library", "cached"), [("tabicl", False), ("tabicl", True), ("tabpfn-v3", True)])
def test_time_estimate_is_the_jobs_flops_over_the_rate_of_its_samples(library, cached, monkeypatch):
    """The clock is replaced by the FLOP counter of `tfm.progress`, at 1 GFLOP/s."""

    def count_seconds(call, device):
        meter = progress.Meter(lambda *arguments: None)
        with settings.override("progress", meter):
            metering.attach_meter(backend := copy.copy(call.args[0]))
            call.func(backend, *call.args[1:])
        return meter.flops / 1e9, None

    monkeypatch.setattr(time_model, "time_call", count_seconds)
    monkeypatch.setitem(time_model.SAMPLE_FLOPS, "cpu", 10**8)
    monkeypatch.setitem(time_model.MAX_SAMPLE_LENGTH, "cpu", 200)
    estimator, (x, y) = create_estimator(library, cached), create_rows(300)
    with record_network_calls() as calls:
        estimator.fit(x[:200], y[:200]).predict_proba(x[200:])
    flops = sum(create_flop_model(call.network).count_flops(call.shape) for call in calls)
    assert tfm.estimate_time(estimator, 200, 100, 6) == pytest.approx(flops / 1e9, rel=0.1)


def test_memory_estimate_rejects_invalid_arguments():
    with pytest.raises(TypeError, match="got a StandardScaler"):
        tfm.estimate_memory(StandardScaler(), 100, 10, 3)
    with pytest.raises(ValueError, match="columns=0"):
        tfm.estimate_memory(create_estimator("tabicl"), 100, 10, 0)


@pytest.mark.parametrize("library", ["tabicl", "sdm", "kumo"])
def test_many_query_rows_stay_in_bounded_memory(library):
    x, y = create_rows(2400, 2)
    model = create_estimator(library, cached=True).fit(x[:40], y[:40])
    expected = model.predict_proba(x[:600])
    with tfm.memory_limit(2**21):
        assert_same(model.predict_proba(x[:600]), expected)
        small_peak, large_peak = (
            measure_peak_memory(lambda count=count: model.predict_proba(x[:count]), CPU) for count in (600, 2400)
        )
    assert large_peak < 1.3 * small_peak


@pytest.mark.parametrize("library", ["tabicl", "sdm", "kumo", "tabpfn-v2_5"])
def test_fit_whose_cache_cannot_fit_is_refused_before_any_block_runs(library, monkeypatch):
    model, (x, y) = create_estimator(library, cached=True), create_rows(4000, 30)
    if library == "tabicl":  # each batch would fit, but not the whole ensemble
        model.set_params(n_estimators=16, batch_size=1)
    monkeypatch.setattr(memory, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 400 * 2**20 if library == "tabicl" else 2**20)
    with tfm.ops.trace() as steps, pytest.raises(torch.OutOfMemoryError, match=r"needs about [\d,]+ bytes"):
        model.fit(x, y)
    assert steps.keys() <= {"preprocessing"}


def test_cache_of_row_vectors_is_not_refused_for_the_size_of_a_kv_cache(monkeypatch):
    model, (x, y) = (
        create_estimator("tabicl", cached="repr").set_params(n_estimators=16, batch_size=1),
        create_rows(700, 3),
    )
    monkeypatch.setattr(memory, "MAX_UNCHECKED_BYTES", 0)
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 64 * 2**20)
    assert model.fit(x, y).model_kv_cache_
    with pytest.raises(torch.OutOfMemoryError):
        model.set_params(kv_cache="kv").fit(x, y)
