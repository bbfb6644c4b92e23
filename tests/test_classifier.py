import datetime
import io
import pickle
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.datasets import load_digits, load_wine, make_blobs
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.utils.estimator_checks import parametrize_with_checks

import tfm
from tests.helpers import ROOT, create_small_tabicl, load_real_table
from tfm.classifier import SHIPPED_CHECKPOINT
from tfm.models import Checkpoint
from tfm.pretrain import PRESETS, Recipe
from tfm.runtime import inference, time_model
from tfm.runtime.flop_model import FlopModel


@parametrize_with_checks([tfm.NanoClassifier()])
def test_sklearn_estimator_checks(estimator, check):
    check(estimator)


def test_shipped_checkpoint_size_recipe_and_accuracy():
    assert SHIPPED_CHECKPOINT.stat().st_size < 3_000_000
    assert Recipe(**Checkpoint.load(SHIPPED_CHECKPOINT).training["recipe"]) == PRESETS["causal"]
    assert cross_val_score(tfm.NanoClassifier(), *load_wine(return_X_y=True), cv=3).mean() > 0.9


def test_accuracy_outside_training_range():
    x, y = load_digits(return_X_y=True)
    x_fit, x_test, y_fit, y_test = train_test_split(x, y, random_state=0)
    assert tfm.NanoClassifier().fit(x_fit, y_fit).score(x_test, y_test) > 0.95
    x, y = make_blobs(700, centers=14, n_features=3, cluster_std=0.3, random_state=0)
    assert tfm.NanoClassifier().fit(x[:500], y[:500]).score(x[500:], y[500:]) > 0.98


@pytest.mark.parametrize(("ensemble", "class_count", "columns"), [(False, 2, 4), (True, 2, 4), (True, 5, 13)])
def test_time_estimate_counts_the_networks_calls(ensemble, class_count, columns, monkeypatch):
    monkeypatch.setattr(time_model, "_measure_flop_rate", lambda backend, call: 1.0)
    x, y = make_blobs(230, columns, centers=class_count, shuffle=False, random_state=0)
    classifier = tfm.NanoClassifier(model := create_small_tabicl(), ensemble=ensemble)
    unfitted_estimate = tfm.estimate_time(classifier, 230, 40, columns)
    monkeypatch.setattr(inference, "_prepare_network", spy := mock.Mock(wraps=inference._prepare_network))
    classifier.fit(x, y).predict(x[:40])
    flops = sum(FlopModel.from_network(model.describe()).count_flops(call.args[2]) for call in spy.call_args_list)
    estimate = tfm.estimate_time(classifier, 230, 40, columns)
    assert estimate == pytest.approx(flops, rel=0.1)
    assert (estimate == unfitted_estimate) == (class_count == 2)


def test_balanced_subsamples_preserve_class_prior():
    x = np.random.default_rng(0).normal(size=(3200, 2))
    probabilities = tfm.NanoClassifier().fit(x[:3000], np.arange(3000) % 20 == 0).predict_proba(x[3000:])
    assert 0.03 < probabilities[:, 1].mean() < 0.08


SIGNAL = np.arange(60) % 2
SIGNAL_WITH_NULLS = [None if row % 10 == 9 else int(value) for row, value in enumerate(SIGNAL)]
COLUMNS = {
    "floats": [None if x is None else 1e12 + x for x in SIGNAL_WITH_NULLS],
    "booleans": [None if x is None else bool(x) for x in SIGNAL_WITH_NULLS],
    "text": [None if x is None else ["=red", "rosé"][x] for x in SIGNAL_WITH_NULLS],
    "much text": [f"{['apple', 'orange'][x]} no. {row}" for row, x in enumerate(SIGNAL)],
    "dates": [None if x is None else datetime.date(2020, 1 + x, 1) for x in SIGNAL_WITH_NULLS],
    "times": [
        None if x is None else datetime.datetime(2020, 1, 1, 3 * x, tzinfo=datetime.UTC) for x in SIGNAL_WITH_NULLS
    ],
    "durations": [None if x is None else datetime.timedelta(hours=x) for x in SIGNAL_WITH_NULLS],
}


@pytest.mark.parametrize("library", [pd, pl])
@pytest.mark.parametrize("column_type", COLUMNS)
def test_each_column_type_preserves_signal(library, column_type):
    frame = library.DataFrame(
        {"noise": np.sin(np.arange(60) // 2), "empty": [None] * 60, column_type: COLUMNS[column_type]}
    )
    labels = np.array(["no", "=yes"])[SIGNAL]
    assert tfm.NanoClassifier().fit(frame[:48], labels[:48]).score(frame[48:], labels[48:]) == 1


def test_frame_matches_array_and_is_not_mutated():
    x, y = load_real_table("wine", 80, 3)
    frame = pd.DataFrame(x).assign(flag=pd.array(x[:, 0] > 0, "boolean")).rename(columns=str)
    numbers = np.c_[x, x[:, 0] > 0]
    expected = tfm.NanoClassifier().fit(numbers[:60], y[:60]).predict_proba(numbers[60:])
    classifier = tfm.NanoClassifier().fit(frame[:60], pd.Series(y[:60], dtype="category"))
    np.testing.assert_array_equal(classifier.predict_proba(frame[60:]), expected)
    assert frame["flag"].dtype == "boolean"


@pytest.mark.parametrize("ensemble", [True, False])
def test_unseen_category_is_accepted(ensemble):
    frame = pd.DataFrame({"kind": list("pqr" * 10)})
    classifier = tfm.NanoClassifier(ensemble=ensemble).fit(frame, frame["kind"] == "p")
    assert list(classifier.predict(frame[:3])) == [True, False, False]
    assert np.isfinite(classifier.predict_proba(frame.assign(kind="unseen"))).all()


@pytest.mark.parametrize(
    ("library", "fit_values", "query_values"),
    [
        (pd, None, [[1], [2]]),
        (pl, None, [{"a": 1}, {"a": 2}]),
        (pd, None, [1j, 2j]),
        (pl, None, [1.0, np.inf]),
        (pd, [1.0, 2.0], ["1", "many"]),
        (pd, ["2020-01-01", "2020-02-01"], ["2020-01-01", "soon"]),
    ],
)
def test_invalid_column_error_names_the_column(library, fit_values, query_values):
    frames = [
        library.DataFrame({"fine": [0, 1], "odd one": values}) for values in (fit_values or query_values, query_values)
    ]
    with pytest.raises(ValueError, match="column 'odd one'"):
        tfm.NanoClassifier().fit(frames[0], [0, 1]).predict(frames[1])


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_first_release_pickles_predict_as_before():
    saved = pickle.loads((ROOT / "tests/runtime/saved/NanoClassifier.pickle").read_bytes())
    frame = pd.DataFrame({"size": np.sin(np.arange(9.0, 12)) * 50, "kind": list("qrr")})
    for name, x in (("frame", frame), ("array", frame[["size"]].to_numpy())):
        classifier, expected = saved[name]
        np.testing.assert_allclose(pickle.loads(pickle.dumps(classifier)).predict_proba(x), expected, atol=1e-6)
    assert clone(saved["unfitted"][0]).get_params() == tfm.NanoClassifier().get_params()


def test_extreme_and_constant_columns():
    x, y = load_real_table("wine", 80, 3)
    x = np.c_[x, np.zeros(80)].astype(np.float64)
    shifted = x * [1e200, 1e-200, 1, 1] + [0, 0, 1e9, 0.1]
    plain, extreme = (tfm.NanoClassifier().fit(z[:60], y[:60]).predict_proba(z[60:]) for z in (x, shifted))
    np.testing.assert_allclose(extreme, plain, atol=1e-4)


def test_nan_weight_is_rejected():
    model, (x, y) = create_small_tabicl(), load_real_table("wine", 40)
    model.head[1].weight[0, 0] = np.nan
    with pytest.raises(ValueError, match=r"head\.1\.weight is not finite"):
        tfm.NanoClassifier(model).fit(x, y)


def test_tabicl_checkpoint_and_class_limits(tmp_path):
    Checkpoint(create_small_tabicl(classes=3)).save(tmp_path / "model")
    classifier, (x, y) = tfm.NanoClassifier(tmp_path / "model"), load_real_table("wine", 40)
    assert classifier.fit(x, y).predict_proba(x[:5]).shape == (5, 3)
    with pytest.raises(ValueError, match=r"4 classes, but .* at most 3"):
        classifier.fit(x, np.arange(40) % 4)
    with pytest.raises(ValueError, match="at most 64"):
        tfm.NanoClassifier().fit(np.ones((200, 1)), np.arange(200) % 65)


def read_csv_column(cells, dtype=None):
    text = "code,noise\n" + "".join(f"{cell},{np.sin(row**2)}\n" for row, cell in enumerate(cells))
    frame = pd.read_csv(io.StringIO(text))
    return frame if dtype is None else frame.astype({"code": dtype})


@pytest.mark.parametrize("ensemble", [True, False])
@pytest.mark.parametrize("query_dtype", ["category", None])
@pytest.mark.parametrize("first_cells", [("", "0"), ("0", ""), ("other", ""), ("other", "0")], ids=str)
def test_categories_match_however_pandas_parsed_their_numbers(first_cells, query_dtype, ensemble):
    context, queries = ([first, *5 * SIGNAL[1:]] for first in first_cells)
    classifier = tfm.NanoClassifier(ensemble=ensemble).fit(read_csv_column(context, "category"), SIGNAL)
    assert classifier.score(read_csv_column(queries, query_dtype)[1:], SIGNAL[1:]) == 1


@pytest.mark.parametrize("column_type", COLUMNS)
@pytest.mark.parametrize(("fit_library", "query_library"), [(pd, pl), (pl, pd)])
def test_query_frame_may_come_from_the_other_library(column_type, fit_library, query_library):
    context, queries = (
        library.DataFrame({column_type: COLUMNS[column_type]}) for library in (fit_library, query_library)
    )
    classifier = tfm.NanoClassifier().fit(context, SIGNAL)
    np.testing.assert_allclose(classifier.predict_proba(queries), classifier.predict_proba(context), atol=1e-6)


@pytest.mark.parametrize("column_type", COLUMNS)
def test_column_that_was_empty_in_fit_is_ignored(column_type):
    frame = pd.DataFrame({"signal": SIGNAL + np.sin(np.arange(60)) / 4, "note": [None] * 60})
    classifier = tfm.NanoClassifier().fit(frame, SIGNAL)
    expected = classifier.predict_proba(frame)
    np.testing.assert_array_equal(classifier.predict_proba(frame.assign(note=COLUMNS[column_type])), expected)


@pytest.mark.parametrize("column_type", COLUMNS)
def test_query_column_may_be_all_null(column_type):
    frame = pd.DataFrame({"signal": SIGNAL, column_type: COLUMNS[column_type]})
    classifier = tfm.NanoClassifier().fit(frame, SIGNAL)
    for null in (None, np.nan):
        assert np.isfinite(classifier.predict_proba(frame.assign(**{column_type: null}))).all()


def test_sparse_columns_equal_dense_ones():
    dense = pd.get_dummies(pd.Series(list("pqr" * 20))).assign(size=np.where(SIGNAL, 2.5, np.nan), count=SIGNAL)
    sparse = dense.apply(lambda column: column.astype(pd.SparseDtype(column.dtype)))
    assert all(isinstance(dtype, pd.SparseDtype) for dtype in sparse.dtypes)
    expected, actual = (tfm.NanoClassifier().fit(frame, SIGNAL).predict_proba(frame) for frame in (dense, sparse))
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickled_ensembles_without_canonical_categories_predict_as_before():
    saved = pickle.loads((ROOT / "tests/runtime/saved/NanoClassifier-ensemble.pickle").read_bytes())
    codes, kinds = 5.0 * SIGNAL[:12], list("pqr" * 4)
    frames = {
        "pandas": pd.DataFrame({"code": pd.Categorical([None, *codes[1:]]), "kind": kinds}),
        "polars": pl.DataFrame({"code": codes, "kind": kinds}),
    }
    for name, (classifier, expected) in saved.items():
        np.testing.assert_allclose(classifier.predict_proba(frames[name]), expected, atol=1e-6)
