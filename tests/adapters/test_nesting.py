"""A patch applies to every estimator nested in its target, and to no other."""

import copy
import pickle

import numpy as np
import pytest
import torch
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import VotingClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from tabicl import FinetunedTabICLClassifier

import tfm
from tests.adapters.test_estimators import create_tabicl, create_tabpfn, load_split, run_on_tfm


def runs_on_tfm(estimator, queries):
    with tfm.ops.trace() as steps:
        estimator.predict(queries)
    return steps["runtime"] > 0


def create_finetuned():
    options = dict(n_estimators_finetune=1, n_estimators_validation=1, n_estimators_inference=1)
    return FinetunedTabICLClassifier(model_path=create_tabicl().model_path, epochs=1, device="cpu", **options)


WRAPPERS = {
    "calibrated": lambda: CalibratedClassifierCV(create_tabicl(), cv=2),
    "two targets": lambda: create_tabpfn(classification=False),
    "candidates": lambda: GridSearchCV(Pipeline([("last", DummyClassifier())]), [{"last": [create_tabicl()]}], cv=2),
    "fine-tuned": create_finetuned,
    "voting": lambda: VotingClassifier([("a", create_tabicl()), ("b", create_tabicl())], voting="soft"),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@torch.enable_grad()
def test_members_are_patched_before_and_after_fit_and_restored(wrapper):
    x, y, queries = load_split()
    y = np.c_[y, x[:, 0]] if wrapper == "two targets" else y
    estimator = tfm.accelerate(WRAPPERS[wrapper]().fit(x, y))
    assert runs_on_tfm(estimator, queries)
    assert runs_on_tfm(estimator.fit(x, y), queries)
    assert tfm.explain(estimator).accelerated
    assert not runs_on_tfm(tfm.restore(estimator), queries)
    assert b"tfm.adapters" not in pickle.dumps(estimator)


def test_search_candidates_are_patched_before_fit():
    x, y, _ = load_split()
    search = tfm.accelerate(WRAPPERS["candidates"]().set_params(refit=False))
    run_on_tfm(lambda: search.fit(x, y))


def test_member_names_are_unique():
    x, y, _ = load_split()
    single_count, voting_count = (
        len(tfm.explain(tfm.accelerate(build().fit(x, y))).parts) for build in (create_tabicl, WRAPPERS["voting"])
    )
    assert voting_count == 2 * single_count


@pytest.mark.parametrize("build", [create_tabicl, create_tabpfn])
def test_estimators_that_share_a_network_are_patched_independently(build):
    x, y, queries = load_split()
    first = build().fit(x, y)
    second = copy.copy(first)
    third = copy.copy(tfm.accelerate(first))
    assert [runs_on_tfm(estimator, queries) for estimator in (first, second, third)] == [True, False, True]
    tfm.restore(first)
    assert [runs_on_tfm(estimator, queries) for estimator in (first, second, third)] == [False, False, True]
