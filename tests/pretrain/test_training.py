from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.helpers import DEVICE, HALVES, assert_model_parity, load_real_table, on_kernels
from tfm.models import Checkpoint
from tfm.pretrain import PRESETS, PRIORS, batches, train, training


@pytest.mark.parametrize("prior", PRIORS)
def test_priors_are_deterministic_and_learnable(prior):
    from sklearn.ensemble import RandomForestClassifier

    first, same, other = (batches.sample_tables(prior, 24, seed) for seed in (1, 1, 2))
    assert torch.equal(first.x, same.x)
    assert torch.equal(first.y, same.y)
    assert not torch.equal(first.x, other.x)
    assert first.x.isfinite().all()
    assert (first.y < first.classes[:, None]).all()
    forest = RandomForestClassifier(20, random_state=0)
    tables = [
        (x, y, t.context_rows) for t in batches.sample_held_out(prior) for x, y in zip(t.x[:4], t.y, strict=False)
    ]
    real = sum(forest.fit(x[:n], y[:n]).score(x[n:], y[n:]) for x, y, n in tables)
    shuffled = sum(forest.fit(x[:n].flip(0), y[:n]).score(x[n:], y[n:]) for x, y, n in tables)
    assert real > shuffled + 0.1 * len(tables)


def create_tiny_recipe(preset="lines", **overrides):
    return replace(PRESETS[preset].resize(16, 1), batch_size=2, **{"steps": 6} | overrides)


@pytest.mark.parametrize("preset", ["lines", "causal-icl"])
def test_resumed_run_matches_uninterrupted_weights(preset, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "REPORT_INTERVAL", 2)
    path, uninterrupted = tmp_path / "run", train(create_tiny_recipe(preset))

    def interrupt(step, history):
        if step == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(create_tiny_recipe(preset), path, on_step=interrupt)
    with pytest.raises(FileExistsError):
        train(create_tiny_recipe(preset), path)
    with pytest.raises(ValueError, match="seed is 0 in the file, but 5 now"):
        train(create_tiny_recipe(preset, seed=5), path, resume=True)
    steps = []
    train(create_tiny_recipe(preset), path, resume=True, on_step=lambda step, history: steps.append(step))
    finished = Checkpoint.load(path)
    assert steps == [5, 6]
    assert not finished.optimizer
    torch.testing.assert_close(finished.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)


def test_nan_loss_raises_and_saves_no_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match="NaN or infinite at step"):
        train(create_tiny_recipe(learning_rate=1e30), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dtype", HALVES)
def test_trained_weights_keep_parity_and_accuracy_on_the_kernels(dtype):
    # The result of `tfm pretrain --preset causal-icl`, stored in fp16.
    model = Checkpoint.load(Path(__file__).with_name("causal-icl.safetensors")).model.to(DEVICE, torch.float32)
    x, y = (torch.tensor(values, device=DEVICE) for values in load_real_table("breast_cancer", 160, 4))
    for labels in (y, 1 - y):  # a model that ignored its context could not be right both times
        expected_labels = model(x, labels[:60]).argmax(-1)
        assert (expected_labels == labels[60:]).float().mean() > 0.8
    with on_kernels("summary", "block", "attention"):
        actual = model.to(dtype)(x.to(dtype), labels[:60])
    assert_model_parity(model, x.to(dtype), labels[:60], actual)
    assert (actual.argmax(-1) != expected_labels).sum() <= 2
