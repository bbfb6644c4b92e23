"""tabicl's preprocessing, batched: parity, fitted objects, fallbacks and memory."""

import functools
import pickle
from unittest import mock

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.preprocessing import PowerTransformer

import tfm
from tests.adapters.test_estimators import assert_same, create_tabicl, load_split
from tests.helpers import DEVICE, assert_parity
from tfm.adapters.tabicl.modules import preprocessing
from tfm.benchmark.measure import measure_peak_memory
from tfm.preprocessing import normalization

COLUMNS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "constant": lambda rng, n: np.full(n, 0.25),
    "binary": lambda rng, n: np.arange(n) % 3 == 0,
    "rare": lambda rng, n: np.arange(n) == 1,
    "cauchy": lambda rng, n: rng.standard_cauchy(n),
    "log-normal": lambda rng, n: np.exp(2 * rng.normal(size=n)),
    "negative": lambda rng, n: -np.exp(rng.normal(size=n)),
    "huge": lambda rng, n: 1e13 * rng.normal(size=n),
    "offset": lambda rng, n: 1e4 + rng.normal(size=n),
    "tiny": lambda rng, n: 1e-7 * rng.normal(size=n),
}


def create_columns(names, row_count, seed=0):
    rng = np.random.default_rng(seed)
    return np.stack([COLUMNS[name](rng, row_count) for name in names], axis=1).astype(np.float64)


def fit_pipeline(x, method="power", is_accelerated=True):
    pipeline = preprocessing.PreprocessingPipeline(method)
    with tfm.ops.trace() as steps:
        (tfm.accelerate(pipeline) if is_accelerated else pipeline).fit(x)
    return pipeline, steps["preprocessing"] == 1


def get_outputs(pipeline, queries):
    """In float32, which is what the network gets."""
    return torch.tensor(np.concatenate([pipeline.X_transformed_, pipeline.transform(queries)])).float()


@settings(max_examples=60)
@given(
    names=st.lists(st.sampled_from(list(COLUMNS)), min_size=1, max_size=4),
    row_count=st.sampled_from([2, 5, 60, 700]),
    dtype=st.sampled_from([np.float32, np.float64]),
    order=st.sampled_from("CF"),
    method=st.sampled_from(["none", "power", "power"]),
)
def test_pipeline_meets_the_tolerance_rule(names, row_count, dtype, order, method):
    x = create_columns(names, row_count).astype(dtype, order=order)
    queries, before = x[::-2].copy(), x.copy()
    accelerated, is_batched = fit_pipeline(x, method)
    original, exact = (fit_pipeline(table, method, is_accelerated=False)[0] for table in (x, x.astype(float)))
    assert is_batched and np.array_equal(x, before) and accelerated.X_transformed_.dtype == dtype
    actual, pytorch = get_outputs(accelerated, queries), get_outputs(original, queries)
    assert_parity(actual, pytorch, get_outputs(exact, queries.astype(float)).double())


def describe_state(value):
    if hasattr(value, "get_params"):
        return type(value), {name: describe_state(item) for name, item in vars(value).items()}
    return (value.shape, value.dtype) if isinstance(value, np.ndarray | np.generic) else value


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", ["none", "power"])
def test_fitted_objects_are_the_librarys_own(method, dtype):
    x = create_columns(["normal", "negative", "binary"], 80).astype(dtype)
    accelerated, _ = fit_pipeline(x, method)
    expected = accelerated.transform(1.5 * x)
    content = pickle.dumps(tfm.restore(accelerated))
    assert b"tfm" not in content
    assert describe_state(pickle.loads(content)) == describe_state(fit_pipeline(x, method, is_accelerated=False)[0])
    np.testing.assert_allclose(pickle.loads(content).transform(1.5 * x), expected, atol=1e-5)


@pytest.mark.parametrize("outlier", [-1e9, 1e9, 1e30])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_query_rows_far_outside_the_context(dtype, outlier):
    x = create_columns(["rare", "normal"], 300).astype(dtype)
    pipeline, queries = fit_pipeline(x)[0], np.array([[outlier, 0.5], [0, outlier]], dtype)
    actual, expected = pipeline.transform(queries), tfm.restore(pipeline).transform(queries)
    exact = torch.tensor(pipeline.transform(queries.astype(float)))
    assert_parity(torch.tensor(actual).float(), torch.tensor(expected).float(), exact)


@pytest.mark.parametrize("cell", [np.nan, np.inf])
def test_bad_cells_and_shapes_raise_the_librarys_errors(cell):
    x = create_columns(["normal", "binary"], 20)
    pipeline, _ = fit_pipeline(x)
    with pytest.raises(ValueError, match="expecting 2 features"):
        pipeline.transform(x[:, :1].copy())
    x[3, 0] = cell
    for call in (pipeline.transform, pipeline.fit):
        with pytest.raises(ValueError, match="Input X contains"):
            call(x)


@pytest.mark.parametrize(
    ("owner", "name"),
    [(PowerTransformer, "_yeo_johnson_optimize"), (scipy.stats, "yeojohnson"), (preprocessing.OutlierRemover, "fit")],
)
def test_monkey_patched_function_runs_and_is_reported(owner, name):
    x, original, calls = create_columns(["negative"], 30), getattr(owner, name), []
    wrapper = functools.wraps(original)(lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    with mock.patch.object(owner, name, wrapper):
        pipeline, is_batched = fit_pipeline(x)
        assert calls and not is_batched and "Preprocessing is not batched" in str(tfm.explain(pipeline))
    assert fit_pipeline(x)[1]


@pytest.mark.parametrize("norm_methods", [None, ["quantile", "power"]])
def test_estimator_with_missing_values_matches_and_leaves_others_alone(norm_methods):
    x, y, queries = (table.astype(float) for table in load_split())
    x[::7, 0] = queries[2, 1] = np.nan
    accelerated, original = (create_tabicl(norm_methods=norm_methods) for _ in range(2))
    with tfm.ops.trace() as steps:
        actual = tfm.accelerate(accelerated).fit(x, y).predict_proba(queries)
        expected = original.fit(x, y).predict_proba(queries)
    assert steps["preprocessing"] == (2 if norm_methods else 4)
    assert_same(actual, expected)


def test_temporaries_stay_within_the_memory_limit():
    x, limit = torch.randn(2000, 300, dtype=torch.float64), 2**20
    with tfm.memory_limit(limit):
        peak = measure_peak_memory(lambda: normalization.fit_normalization(x, DEVICE, True, 4.0), DEVICE)
    assert peak <= limit + x.nbytes * (DEVICE.type == "cpu")


def test_device_gives_the_cpus_result():
    x = torch.from_numpy(create_columns(list(COLUMNS), 500))
    with tfm.memory_limit(100_000):  # two columns at a time
        actual = normalization.fit_normalization(x, DEVICE, True, 4.0)[0]
    torch.testing.assert_close(actual.float(), normalization.fit_normalization(x, x.device, True, 4.0)[0].float())
