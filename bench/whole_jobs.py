"""Whole jobs at default settings: `hosts`, `outside`, `repeated`, `explainers` and `estimates` of `cpu_records`."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any
from unittest import mock

import numpy as np
import torch
from sklearn.inspection import permutation_importance

import tfm
from tfm.adapters.estimates import count_flops
from tfm.benchmark import libraries, networks, rates
from tfm.benchmark.networks import EstimatorPair, Size
from tfm.benchmark.records import Row
from tfm.engine.timing import time_call

CPU = torch.device("cpu")
REPEATED_CONTEXT_ROWS = (200, 500)
UNCACHED_LIBRARIES = [name for name in libraries.LIBRARY_MODELS if name not in libraries.SDM_MODELS]


def measure_libraries() -> Iterator[Row]:
    for library in libraries.LIBRARY_MODELS:
        estimators = networks.create_library_pair(library, CPU, released=False)
        large_repeats = 3 * (library in libraries.SDM_MODELS)  # the others take half a minute, and are timed once
        for size, repeats in ((Size.from_rows(70, 7), 2), (Size.from_rows(1300, 9), large_repeats)):
            pair = EstimatorPair.from_estimators(*estimators, size, CPU)
            row = pair.measure(pair.fit_and_predict, repeats)
            flops = count_flops(libraries.get_patch_target(pair.accelerated), *size)
            yield {"library": library, "table": str(size)} | row | rates.compute_limit(row, flops, CPU, torch.float32)


def _return_zero_logits(network: Any, X: torch.Tensor, y_train: torch.Tensor, **_: Any) -> torch.Tensor:
    return X.new_zeros(len(X), X.shape[1] - y_train.shape[1], 2)


def measure_outside_network() -> Iterator[Row]:
    from tfm.adapters.tabicl.patches import TabICL

    for rows, columns in ((300, 10), (3000, 30), (20_000, 200), (51_000, 90), (100_000, 20)):
        pair = EstimatorPair.create("tabicl", size := Size.from_rows(rows, columns), CPU)
        # A third of the columns are skewed and a third binary. Their exponents take more steps to find.
        for x in (pair.context, pair.queries):
            x[:, 1::3], x[:, 2::3] = np.exp(x[:, 1::3]), x[:, 2::3] > 1
        with mock.patch.object(TabICL, "forward", _return_zero_logits):
            yield {"table": str(size)} | pair.measure(pair.fit_and_predict, repeats=5 if rows < 10_000 else 3)


def _compare_once(pair: EstimatorPair, library: str, steps: list[Callable[[Any], Any]]) -> Row:
    """Time a new `fit` and then `steps`, each on the three forms in turn. The best setting is the library's cache."""
    pair.fit_and_predict(pair.accelerated)  # it compiles and self-tests
    with_cache = libraries.create_estimator(library, CPU, cached=True)
    estimators = {"without": pair.original, "its_cache": with_cache, "tfm": pair.accelerated}
    seconds, results = defaultdict[str, float](float), defaultdict(list)
    for step, name in itertools.product([lambda x: x.fit(pair.context, pair.labels), *steps], estimators):
        step_seconds, result = time_call(functools.partial(step, estimators[name]), CPU)
        seconds[name] += step_seconds
        results[name].append(result)
    row: Row = {f"{name}_seconds": total for name, total in seconds.items()}
    error = max(map(networks.compute_max_difference, results["tfm"][1:], results["without"][1:]))
    return row | {"speed_up": seconds["without"] / seconds["tfm"], "error": error}


def measure_repeated_predictions() -> Iterator[Row]:
    for context_rows, library in itertools.product(REPEATED_CONTEXT_ROWS, UNCACHED_LIBRARIES):
        pair = EstimatorPair.create(library, Size(context_rows, 9 * 20, 10), CPU)
        steps: list[Any] = [methodcaller("predict_proba", batch) for batch in np.split(pair.queries, 20)]
        yield {"library": library, "context_rows": context_rows} | _compare_once(pair, library, steps)


def measure_explainers() -> Iterator[Row]:
    import shap

    pair = EstimatorPair.create("tabicl", Size(500, 100, 6), CPU)

    def compute_importances(estimator: Any) -> np.ndarray:
        labels = pair.queries[:, 0] > 0
        options = {"scoring": "neg_log_loss", "n_repeats": 3, "random_state": 0}
        return permutation_importance(estimator, pair.queries, labels, **options).importances

    def compute_shap_values(estimator: Any) -> np.ndarray:
        explainer = shap.PermutationExplainer(estimator.predict_proba, pair.context[:10], seed=0)
        return explainer(pair.queries[:8], max_evals=13, silent=True).values

    for name, run in (("permutation_importance", compute_importances), ("shap", compute_shap_values)):
        yield {"explainer": name} | _compare_once(pair, "tabicl", [run])


def measure_time_estimates() -> Iterator[Row]:
    for library, rows, columns in (
        ("tabicl", 3000, 20),
        ("sdm", 12_000, 15),
        ("sdm", 2500, 250),
        ("kumo", 3000, 25),
        ("tabpfn-v2_5", 1200, 12),
        ("tabpfn-v3", 2500, 20),
        ("tabpfn-v3_5", 1200, 25),
    ):
        pair = EstimatorPair.create(library, size := Size.from_rows(rows, columns), CPU)
        estimate = tfm.estimate_time(libraries.get_patch_target(pair.accelerated), *size)
        seconds, _ = time_call(functools.partial(pair.fit_and_predict, pair.accelerated), CPU)
        row: Row = {"library": library, "table": str(size), "estimate_seconds": estimate, "measured_seconds": seconds}
        yield row | {"estimate_share": estimate / seconds}
