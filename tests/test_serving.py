"""`tfm.warm_up`, the fallback log, warnings, and sharing between threads."""

import functools
import logging
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from torch import nn

import tfm
from tests.helpers import create_small_tabicl, create_table, load_real_table, run_python
from tfm.benchmark import libraries
from tfm.engine import diagnostics, selector

TABLE = np.arange(6.0).reshape(3, 2)


def create_predictor(name):
    """Return a fitted predictor, its prediction function and some rows."""
    x, y = load_real_table("wine", 60, 4)
    if name == "ours":
        model = create_small_tabicl()
        predict = functools.partial(model.predict, model.encode_context(torch.tensor(x[:30]), torch.tensor(y[:30])))
        return predict, predict, torch.tensor(x[30:])
    if name == "tabicl":
        estimator = libraries.create_tabicl_estimator(sizes={"icl_num_blocks": 1}, n_estimators=2, device="cpu")
    else:
        estimator = libraries.create_tabpfn_estimator("v2_5", sizes={"nlayers": 1}, n_estimators=2, device="cpu")
    return tfm.accelerate(estimator).fit(x[:30], y[:30]), estimator.predict_proba, x[30:]


@pytest.mark.parametrize("name", ["ours", "tabicl"])
def test_no_request_plans_after_warm_up(name, monkeypatch):
    predictor, predict, x = create_predictor(name)
    tfm.warm_up(predictor, x[:2], max_batch_size=20)
    monkeypatch.setattr(selector.KernelSelector, "create_plan", lambda *_: pytest.fail("a request was planned"))
    with tfm.ops.trace() as steps:
        for size in (20, 1, 7, 9):
            predict(x[:size].clone() if name == "ours" else x[:size])
    assert steps["numba.attention"] or steps["numba.block"]


@pytest.mark.parametrize("convert", [np.array, np.ndarray.tolist, pd.DataFrame, pl.DataFrame, torch.tensor])
def test_warm_up_keeps_the_type_of_the_table(convert):
    batches = []
    tfm.warm_up(batches.append, table := convert(TABLE), max_batch_size=200)
    assert {len(batch) for batch in batches} == {*range(1, 65), 96, 128, 192, 200}
    assert {type(batch) for batch in batches} == {type(table)}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((print, TABLE, 0), "max_batch_size"), ((print, TABLE[:0]), "at least one row"), ((3, TABLE), "got int")],
)
def test_warm_up_rejects_bad_arguments(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tfm.warm_up(*arguments)


@pytest.mark.parametrize("name", ["ours", "tabicl", "tabpfn"])
def test_threads_share_a_fitted_predictor(name):
    _, predict, x = create_predictor(name)
    batches = [x[start : start + size] for start in range(6) for size in (1, 17, 5, 9)]
    with ThreadPoolExecutor(4) as pool:  # first, so that the threads also race to fill the caches
        actual = list(pool.map(predict, batches))
    for result, batch in zip(actual, batches, strict=True):
        torch.testing.assert_close(result, predict(batch), rtol=1e-4, atol=1e-5)


def test_each_fallback_is_logged_once_with_the_modules_name(caplog, monkeypatch):
    monkeypatch.setattr(diagnostics, "_logged", {})
    model = tfm.accelerate(nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, batch_first=True), 3).train())
    with caplog.at_level(logging.WARNING, "tfm"), ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(model), torch.randn(8, 2, 9, 32)))
    assert caplog.messages == ["TransformerEncoderLayer layers.* does not run on tfm's kernels: dropout is active"]


def test_warnings_point_at_the_users_line():
    estimator = libraries.create_tabicl_estimator(sizes={"icl_num_blocks": 1})

    class Warns(type(estimator)):
        def predict(self, x):
            warnings.warn("from the library", stacklevel=2)

    with pytest.warns(UserWarning) as caught, torch.enable_grad():
        tfm.accelerate(Warns(**estimator.get_params())).predict(TABLE)
        create_small_tabicl()(*create_table())
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_copied_cache_directory_needs_no_compiling_and_no_self_test(tmp_path):
    script = """if True:
        import torch, tfm
        tfm.warm_up(lambda x: tfm.ops.context_attention(x[:, None], *torch.ones(2, 9, 1, 16)), torch.ones(1, 16), 2)
    """

    def start(directory):
        return run_python("-c", script, NUMBA_CACHE_DIR=str(directory), TFM_TUNING_DIR=str(directory)).stderr

    assert "compiling" in start(tmp_path / "image")
    shutil.copytree(tmp_path / "image", tmp_path / "container")
    (results,) = (tmp_path / "container").glob("*.json")
    inode = results.stat().st_ino
    assert "compiling" not in start(tmp_path / "container") and results.stat().st_ino == inode
