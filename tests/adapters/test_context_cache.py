"""Repeated predictions reuse their context, and never a stale one."""

import copy
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import tfm
from tests.adapters.test_estimators import (
    TABPFN,
    assert_same,
    create_tabicl,
    create_tabpfn,
    load_split,
    predict_outputs,
)
from tests.adapters.test_modules import BUILDERS
from tests.helpers import DEVICE, create_table
from tfm.adapters import context_cache
from tfm.benchmark import libraries
from tfm.engine import memory
from tfm.runtime import library_calls

NETWORKS = BUILDERS | {"tabpfn-v2_5": lambda: libraries.create_tabpfn_network("v2_5", nlayers=1)[0]}
LIBRARIES = ["tabicl", "tabpfn-v2_5", "tabpfn-v3"]


@pytest.fixture(autouse=True)
def empty_cache():
    context_cache.clear()


def get_statistics(target):
    return tfm.explain(target).cached_contexts


class NetworkPair:
    """A library's network with and without tfm, and a table."""

    def __init__(self, library):
        self.library, self.original = library, NETWORKS[library]().to(DEVICE)
        self.accelerated = tfm.accelerate(copy.deepcopy(self.original))
        self.x, self.y = (tensor.to(DEVICE) for tensor in create_table())

    def predict(self, x=None, y=None):
        """Assert parity on new query rows, and return whether the call hit the cache."""
        x, y = (self.x if x is None else x).clone(), self.y if y is None else y
        x[len(y) :] = torch.randn_like(x[len(y) :])
        with tfm.ops.trace() as steps:
            actual = libraries.call_network(self.library, self.accelerated, x, y)
        torch.testing.assert_close(actual, libraries.call_network(self.library, self.original, x, y))
        return steps["cached context"] == 1

    def fill_cache(self):
        assert [self.predict() for _ in range(3)] == [False, False, True]
        return self


@pytest.mark.parametrize("classification", [True, False])
@pytest.mark.parametrize("library", ["tabicl", *TABPFN])
def test_third_prediction_hits_and_matches_the_library(library, classification):
    x, y, queries = load_split(classification, rows=50)
    x[3, 1] = queries[11, 0] = np.nan
    original, accelerated = (
        create_tabicl(classification) if library == "tabicl" else create_tabpfn(library, classification)
        for _ in range(2)
    )
    original.fit(x, y)
    tfm.accelerate(accelerated).fit(x, y)
    statistics = []
    for rows in (queries[:4], queries[4:10], queries[10:]):
        assert_same(predict_outputs(accelerated, rows), predict_outputs(original, rows))
        statistics.append(get_statistics(accelerated))
    count = statistics[1]["count"]
    assert statistics[0] == {"count": 0, "bytes": 0, "hits": 0} and count > 0 == statistics[1]["hits"]
    assert statistics[2] == statistics[1] | {"hits": count}
    assert f"{count} cached contexts in" in str(tfm.explain(accelerated))


@pytest.mark.parametrize("is_subclass", [False, True])
def test_members_share_one_weight_checksum_for_one_prediction(is_subclass, monkeypatch):
    x, y, queries = load_split()
    original, accelerated = (create_tabpfn("v2_5", n_estimators=2).fit(x, y) for _ in range(2))
    if is_subclass:
        accelerated.__class__ = type("Subclass", (type(accelerated),), {"__module__": __name__})
    tfm.accelerate(accelerated)
    for _ in range(2):
        accelerated.predict_proba(queries)
    checksums, get_checksum = [], context_cache._get_checksum
    monkeypatch.setattr(context_cache, "_get_checksum", lambda *x: checksums.append(get_checksum(*x)) or checksums[-1])
    accelerated.predict_proba(queries)
    assert len(checksums) == 2 and (checksums[0] is checksums[1]) != is_subclass
    for weight in (*original.models_[0].parameters(), *accelerated.models_[0].parameters()):
        weight.data.mul_(1.1)
    assert_same(accelerated.predict_proba(queries), original.predict_proba(queries))


@pytest.mark.parametrize("library", LIBRARIES)
def test_other_rows_labels_or_weights_miss(library):
    pair = NetworkPair(library).fill_cache()
    x, y = pair.x.clone(), pair.y.clone()
    x[7, 1], y[3] = x[7, 1] + 3, (y[3] + 1) % 3
    assert not pair.predict(x=x) and not pair.predict(y=y) and not pair.predict(y=pair.y[:-1])
    assert pair.predict()
    for network in (pair.original, pair.accelerated):
        for weight in network.parameters():
            weight.data.mul_(1.1)
    assert [pair.predict(), pair.predict()] == [False, True]


@pytest.mark.parametrize("library", LIBRARIES)
def test_changed_module_attribute_misses(library):
    pair = NetworkPair(library).fill_cache()
    for module in (*pair.original.modules(), *pair.accelerated.modules()):
        if isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
            module.eps = 0.1
    assert [pair.predict(), pair.predict()] == [False, True]


@pytest.mark.parametrize("library", LIBRARIES)
def test_hook_goes_on_seeing_the_context_rows(library):
    pair, sizes = NetworkPair(library).fill_cache(), []
    name = "icl_predictor" if library == "tabicl" else "blocks.0" if "v2" in library else "icl_blocks.0"
    pair.accelerated.get_submodule(name).register_forward_hook(lambda *arguments: sizes.append(1))
    assert not any(pair.predict() for _ in range(3)) and len(sizes) == 3
    assert get_statistics(pair.accelerated)["bytes"] == 0


def test_column_that_is_constant_in_the_context_is_not_cached_for_tabpfn_v2():
    pair = NetworkPair("tabpfn-v2_5")
    pair.x[:, 1] = 2.0
    for _ in range(2):  # constant in the query rows too, unlike in `predict`
        libraries.call_network(pair.library, pair.accelerated, pair.x.clone(), pair.y)
    assert not pair.predict()


def test_embed_with_test_and_many_classes_are_not_cached():
    pair = NetworkPair("tabicl")
    config = libraries.create_tabicl_config(DEVICE)
    for _ in range(3):
        pair.accelerated(pair.x[None], pair.y[None].float(), embed_with_test=True, inference_config=config)
        assert not pair.predict(y=torch.arange(20, device=DEVICE) % 12)
    assert get_statistics(pair.accelerated)["count"] == 0


def test_budget_is_shared_and_evicts_the_least_recently_used():
    first, second, third = (NetworkPair("tabicl") for _ in range(3))
    with tfm.memory_limit(int(2.5 * get_statistics(first.fill_cache().accelerated)["bytes"])):
        second.fill_cache()
        assert first.predict()
        third.fill_cache()
    assert [get_statistics(pair.accelerated)["count"] for pair in (first, second, third)] == [1, 0, 1]


def test_contexts_used_in_turn_beyond_the_budget_still_hit():
    pairs = [NetworkPair("tabicl") for _ in range(3)]
    byte_count = get_statistics(pairs[0].fill_cache().accelerated)["bytes"]
    with tfm.memory_limit(int(2.5 * byte_count)):
        hits = [[pair.predict() for pair in pairs] for _ in range(4)]
    assert hits[-1] == [True, True, False]


def test_contexts_are_dropped_before_a_job_is_refused(monkeypatch):
    pair = NetworkPair("tabicl").fill_cache()
    monkeypatch.setattr(memory, "get_free_bytes", lambda device: 2**30 - get_statistics(pair.accelerated)["bytes"])
    memory.require_memory(DEVICE, 2**30)
    assert get_statistics(pair.accelerated)["bytes"] == 0


def test_call_whose_cache_does_not_fit_runs_without_one(monkeypatch):
    pair, run_predictor = NetworkPair("tabicl"), library_calls.run_predictor

    def run_unless_kept(*arguments, return_kv):
        if return_kv:
            raise torch.OutOfMemoryError
        return run_predictor(*arguments, return_kv=return_kv)

    monkeypatch.setattr(library_calls, "run_predictor", run_unless_kept)
    assert pair.predict() is False and (DEVICE.type == "cuda" or not any(pair.predict() for _ in range(3)))


@pytest.mark.parametrize("free", ["delete", "restore", "clear_caches", "refit"])
@pytest.mark.parametrize("create", [create_tabicl, create_tabpfn])
def test_contexts_are_freed_and_never_pickled(create, free):
    x, y, queries = load_split()
    estimator = tfm.accelerate(create()).fit(x, y)
    estimator.predict(queries)
    byte_count = len(pickle.dumps(estimator))
    estimator.predict(queries)
    assert len(pickle.dumps(estimator)) < byte_count + 1000 < byte_count + get_statistics(estimator)["bytes"]
    if free == "delete":
        del estimator
    elif free == "refit":
        estimator.fit(x[1:], y[1:])
    else:
        tfm.restore(estimator) if free == "restore" else tfm.clear_caches()
    gc.collect()
    assert not context_cache.clear()


def test_threads_share_a_cached_context():
    x, y, queries = load_split()
    estimator, chunks = tfm.accelerate(create_tabicl()).fit(x, y), [queries[start:] for start in range(8)]
    with ThreadPoolExecutor(4) as threads:
        actual = list(threads.map(estimator.predict_proba, chunks))
    assert get_statistics(estimator)["hits"] > 0
    assert_same(np.concatenate(actual), create_tabicl().fit(x, y).predict_proba(np.concatenate(chunks)))


def test_environment_variable_and_verify_do_not_cache(monkeypatch):
    x, y, queries = load_split()
    estimator = tfm.accelerate(create_tabicl()).fit(x, y)
    tfm.verify(estimator, queries)
    monkeypatch.setenv("TFM_CONTEXT_CACHE", "0")
    for _ in range(3):
        estimator.predict(queries)
    assert get_statistics(estimator)["count"] == 0


def test_sdm_keeps_uploaded_caches_within_the_budget_until_the_next_fit(monkeypatch):
    model = tfm.accelerate(libraries.create_sdm_model("TabICLv2", classification=False))
    del model.models["regression"].icl_block.layers[1:]
    monkeypatch.setattr(type(model).__base__, "_prefetch", lambda model, items, device: items)

    def fit():
        model.fit(torch.randn(20, 2), torch.randn(20, 1), num_estimators=2)

    def prefetch():  # the meta device stands in for a GPU
        caches = model._prefetch(items=[model._cache[0], model._cache[1]], device=torch.device("meta"))
        return [next(x for x in cache._tensors() if x.ndim > 2) for cache in caches]

    def get_devices():
        return [tensor.device.type for tensor in prefetch()]

    fit()
    assert get_devices() == ["cpu", "cpu"] and get_devices() == ["meta", "meta"]
    assert prefetch()[0] is prefetch()[0]
    byte_count = tfm.explain(model).cached_contexts["bytes"]
    fit()
    assert tfm.explain(model).cached_contexts["count"] == 0
    with tfm.memory_limit(byte_count * 3 // 4):
        assert [get_devices() for _ in range(3)] == [["cpu", "cpu"], ["meta", "cpu"], ["meta", "cpu"]]
