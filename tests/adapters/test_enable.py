"""`tfm.enable`: estimators that other code creates, in this process and in workers."""

import inspect

import numpy as np
import pytest
import tabicl as tabicl_package

import tfm
from tests.adapters.test_estimators import assert_same, create_tabicl, create_tabpfn, load_split, run_on_tfm
from tests.adapters.test_modules import BUILDERS
from tests.adapters.test_nesting import runs_on_tfm
from tests.helpers import create_table, run_python
from tfm.benchmark import libraries


@pytest.fixture
def disable_on_teardown():
    yield
    tfm.disable()


@pytest.mark.parametrize("build", [create_tabicl, create_tabpfn])
def test_only_instances_created_while_enabled_are_accelerated(disable_on_teardown, build):
    x, y, queries = load_split()
    before = build().fit(x, y)
    tfm.enable()
    during = type(before)(**before.get_params()).fit(x, y)
    tfm.disable()
    after = type(before)(**before.get_params()).fit(x, y)
    assert [runs_on_tfm(estimator, queries) for estimator in (before, during, after)] == [False, True, False]
    assert_same(during.predict_proba(queries), after.predict_proba(queries))


def test_enable_preserves_the_estimator_signature(disable_on_teardown):
    tfm.enable()
    assert "n_estimators" in inspect.signature(tabicl_package.TabICLClassifier).parameters


@pytest.mark.parametrize("library", BUILDERS)
def test_enable_patches_networks_without_an_estimator(disable_on_teardown, library):
    tfm.enable()
    network = BUILDERS[library]()
    run_on_tfm(lambda: libraries.call_network(library, network, *create_table()))
    assert tfm.explain(network).accelerated


def test_enable_applies_before_import_and_in_workers():
    script = """
import concurrent.futures, multiprocessing, sys, joblib, tfm
probe = '"_tfm_patched" in vars(type(__import__("tabicl").TabICLClassifier()))'
def probe_workers():
    return joblib.Parallel(2)(joblib.delayed(eval)(probe, {}) for _ in range(2))
results = probe_workers()
tfm.enable()
assert "tabicl" not in sys.modules
results += [eval(probe), *probe_workers()]
with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
    results.append(pool.submit(eval, probe, {}).result())
tfm.disable()
print("".join(str(int(x)) for x in [*results, eval(probe), *probe_workers()]))
"""
    assert run_python("-c", script).stdout.strip() == "00" + "1111" + "000"


def test_library_wrapper_estimator_patches_its_inner_estimators(monkeypatch):
    for module, classification in (
        (tabicl_package._sklearn.classifier, True),
        (tabicl_package._sklearn.regressor, False),
    ):
        path = libraries.create_tabicl_estimator(classification, sizes=dict(icl_num_blocks=1)).model_path
        monkeypatch.setattr(module, "hf_hub_download", lambda *_, path=path, **__: str(path))
    x, _, queries = load_split(columns=2)
    queries[0, 1] = np.nan
    original, accelerated = (
        tabicl_package.TabICLUnsupervised(n_estimators=1, device="cpu", random_state=0) for _ in range(2)
    )
    tfm.accelerate(accelerated)
    np.testing.assert_array_equal(run_on_tfm(lambda: accelerated.fit(x).impute(queries))[1:], queries[1:])
    with tfm.ops.trace() as steps:
        original.fit(x).impute(queries)
        tfm.restore(accelerated).impute(queries)
    assert not steps
