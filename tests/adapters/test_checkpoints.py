"""A tabicl checkpoint is read once, and estimators stay independent."""

import shutil
from unittest import mock

import pytest
import torch
from huggingface_hub import constants
from torch.utils._python_dispatch import TorchDispatchMode

import tfm
from tests.adapters.test_estimators import assert_same, create_tabicl, load_split, predict_outputs


@pytest.fixture
def load(monkeypatch):
    tfm.clear_caches()
    monkeypatch.setattr(torch, "load", mock.Mock(wraps=torch.load))
    return torch.load


def get_weights(estimator):
    return estimator.model_.state_dict()


@pytest.mark.parametrize("classification", [True, False])
def test_second_fit_reads_nothing_and_owns_its_weights(load, classification):
    x, y, queries = load_split(classification)
    first = tfm.accelerate(create_tabicl(classification)).fit(x, y)
    for weight in first.model_.parameters():
        weight.data.zero_()
    first.model_config_.clear()
    second = tfm.accelerate(create_tabicl(classification)).fit(x, y)
    assert load.call_count == 1
    original = create_tabicl(classification).fit(x, y)
    torch.testing.assert_close(get_weights(second), get_weights(original), rtol=0, atol=0)
    assert (second.model_path_, second.model_config_) == (original.model_path_, original.model_config_)
    assert not second.model_.training and all(weight.is_leaf for weight in second.model_.parameters())
    assert_same(predict_outputs(second, queries), predict_outputs(original, queries))
    tfm.clear_caches()
    second.fit(x, y)
    assert load.call_count == 3


def test_overwritten_file_is_read_again_and_changes_no_fitted_estimator(tmp_path):
    x, y, _ = load_split()
    checkpoint, path = torch.load(create_tabicl().model_path), tmp_path / "model.ckpt"

    def save(sign):
        torch.save(checkpoint | {"state_dict": {name: sign * x for name, x in checkpoint["state_dict"].items()}}, path)
        return path.stat().st_size, path.stat().st_ino

    identity = save(1)
    first = tfm.accelerate(create_tabicl().set_params(model_path=path)).fit(x, y)
    assert save(-1) == identity
    second = tfm.accelerate(create_tabicl().set_params(model_path=path)).fit(x, y)
    torch.testing.assert_close(get_weights(first), checkpoint["state_dict"], check_device=False)
    torch.testing.assert_close(get_weights(second), {name: -x for name, x in get_weights(first).items()})


def test_downloaded_checkpoint_follows_the_hub_caches_current_revision(load, tmp_path, monkeypatch):
    x, y, _ = load_split()
    estimator, repository = tfm.accelerate(create_tabicl()), tmp_path / "models--jingang--TabICL"
    source = estimator.model_path
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    (repository / "refs").mkdir(parents=True)
    for count, revision in enumerate(("a" * 40, "b" * 40), start=1):
        (snapshot := repository / "snapshots" / revision).mkdir(parents=True)
        shutil.copy(source, snapshot / estimator.checkpoint_version)
        (repository / "refs" / "main").write_text(revision)
        estimator.set_params(model_path=None).fit(x, y).fit(x, y)
        assert estimator.model_path_.parent == snapshot and load.call_count == count


def test_first_load_draws_no_random_weight_matrix(load):
    class UniformCounter(TorchDispatchMode):
        element_count = 0

        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            self.element_count += arguments[0].numel() if operator is torch.ops.aten.uniform_.default else 0
            return operator(*arguments, **keywords or {})

    original, accelerated = create_tabicl(), tfm.accelerate(create_tabicl())
    with mock.patch.object(tfm.adapters.routing, "can_route", lambda: True):  # it is false under a dispatch mode
        counters = []
        for estimator in (original, accelerated):
            with UniformCounter() as counter:
                estimator._load_model()
            counters.append(counter.element_count)
    assert counters[1] < counters[0] / 100


def test_missing_file_raises_the_librarys_error(tmp_path):
    with pytest.raises(ValueError, match="not found"):
        tfm.accelerate(create_tabicl().set_params(model_path=tmp_path / "missing.ckpt")).fit(*load_split()[:2])
