"""Pickles of accelerated objects that earlier commits wrote, each named after its commit."""

import pickle

import pytest
import tabicl
import torch

import tfm
from tests.helpers import ROOT


@pytest.mark.parametrize(("commit", "module_count"), [("c17cdbc", 2), ("577539d", 3)])
def test_old_pickles_load_accelerated_and_give_the_same_results(commit, module_count):
    modules, estimator = pickle.loads((ROOT / f"tests/runtime/saved/accelerated-{commit}.pickle").read_bytes())
    x = torch.linspace(-2, 2, 48).view(2, 3, 8).sin()
    assert len(modules) == module_count
    for name, (module, expected) in modules.items():
        with tfm.backend("numba"), tfm.ops.trace() as steps:
            torch.testing.assert_close(module(x), expected)
        assert any(step.startswith("numba.") for step in steps), name
    assert isinstance(estimator, tabicl.TabICLClassifier) and estimator.n_estimators == 3
    assert tfm.explain(estimator).accelerated
