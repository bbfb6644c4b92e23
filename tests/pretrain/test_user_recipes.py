"""The trainer on a user's own model, prior and loss."""

import threading
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import tfm
from tests.helpers import get_torchrun_arguments, run_python
from tests.pretrain.user_code import RECIPE, NeighborModel, sample_planes, sample_sides
from tests.test_commands import run_cli
from tfm.models import Checkpoint
from tfm.pretrain import PRESETS, Recipe, batches, evaluation, train, training

RECIPE_NAME, CLASS_NAME = "tests.pretrain.user_code:RECIPE", "tests.pretrain.user_code:NeighborModel"


def test_user_model_learns_and_serves_as_a_classifier(tmp_path):
    assert train(replace(RECIPE, steps=60), tmp_path / "run").training["history"][-1].accuracy > 0.8
    with pytest.raises(ValueError, match="holds your own NeighborModel; pass that class"):
        Checkpoint.load(tmp_path / "run")
    with pytest.raises(ValueError, match="invalid checkpoint for Linear"):
        Checkpoint.load(tmp_path / "run", torch.nn.Linear)
    model = Checkpoint.load(tmp_path / "run", NeighborModel).model
    (x,), (y,), *_ = batches.sample_tables(sample_sides, 1, 5)
    for ensemble in (False, True):
        assert (
            tfm.NanoClassifier(model, ensemble=ensemble).fit(x[:30].numpy(), y[:30]).score(x[30:].numpy(), y[30:]) > 0.7
        )
    with pytest.raises(ValueError, match="supports at most 2"):
        tfm.NanoClassifier(model).fit(x.numpy(), torch.arange(40) % 3)


@pytest.mark.parametrize("loss", [None, lambda outputs, targets: F.l1_loss(outputs[:, 0], targets)])
def test_regression_lowers_the_held_out_loss(loss, monkeypatch):
    monkeypatch.setattr(training, "REPORT_INTERVAL", 1)
    history = train(replace(RECIPE, prior=sample_planes, config={"outputs": 1}, steps=30, loss=loss)).training[
        "history"
    ]
    assert history[-1].accuracy is None and history[-1].held_out_loss < 0.6 * history[0].held_out_loss


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_resumed_run_with_dropout_gives_the_same_weights(dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "REPORT_INTERVAL", 2)
    recipe, rng_state = replace(RECIPE, config={"dropout": 0.3}, dtype=dtype), torch.get_rng_state()
    expected = train(recipe).model.state_dict()
    with pytest.raises(ZeroDivisionError):
        train(recipe, tmp_path / "run", on_step=lambda step, history: 1 / (step - 3))
    with pytest.raises(ValueError, match=r"prior is 'sample_sides\(\)' in the file, but 'sample_planes\(\)' now"):
        train(replace(recipe, prior=sample_planes), tmp_path / "run", resume=True)
    torch.testing.assert_close(
        train(recipe, tmp_path / "run", resume=True).model.state_dict(), expected, rtol=0, atol=0
    )
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tfm-prior")]
    is_same_as_fp32 = torch.equal(train(replace(recipe, dtype="float32")).model.key.weight, expected["key.weight"])
    assert is_same_as_fp32 == (dtype == "float32")


def change_tables(**changes):
    return lambda *arguments: sample_sides(*arguments)._replace(**changes)


INVALID_FIELDS = {
    "prior must be a function or one of": dict(prior="line"),
    "got an instance of NeighborModel": dict(model=NeighborModel()),
    "config must hold only JSON values": dict(config={"width": torch.nn.GELU}),
    "must return tfm.pretrain.Tables": dict(prior=lambda *arguments: tuple(sample_sides(*arguments))),
    "context_rows must be from 1 to 39, got 40": dict(prior=change_tables(context_rows=40)),
    "for regression, return classes=0": dict(prior=change_tables(classes=1)),
    r"at least 3 outputs\], got \(4, 10, 2\)": dict(prior=change_tables(classes=3)),
    "regression with 2 outputs needs": dict(prior=sample_planes),
    "loss must be a scalar tensor": dict(loss=lambda outputs, targets: outputs),
}


@pytest.mark.parametrize("message", INVALID_FIELDS)
def test_invalid_recipe_names_the_cause(message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(replace(RECIPE, **INVALID_FIELDS[message]))


def test_two_processes_give_the_weights_of_one(tmp_path):
    arguments = ["-m", "tfm", "pretrain", "--recipe", RECIPE_NAME, "--out", tmp_path / "run", "--device=cpu"]
    assert run_python(*get_torchrun_arguments(2), *arguments).stdout.count("4 steps in") == 1
    actual, expected = Checkpoint.load(tmp_path / "run", NeighborModel).model, train(RECIPE).model
    # A distance does not depend on the bias, so its gradient is rounding noise, which Adam amplifies.
    actual.key.bias = expected.key.bias
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=1e-4)


def test_resume_command_needs_only_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "REPORT_INTERVAL", 2)
    recipe, out = replace(PRESETS["lines"].resize(8, 1), steps=4, batch_size=2, seed=3), tmp_path / "run"
    with pytest.raises(ZeroDivisionError):
        train(recipe, out, on_step=lambda step, history: 1 / (step - 3))
    assert (
        "config.width is 8 in the file, but 16 now"
        in run_cli("pretrain", "--resume", "--out", out, "--width=16").output
    )
    assert "4 steps in" in run_cli("pretrain", "--resume", "--out", out, "--device=cpu").output
    torch.testing.assert_close(
        Checkpoint.load(out).model.state_dict(), train(recipe).model.state_dict(), rtol=0, atol=0
    )


def test_recipe_of_the_first_release_has_no_differences():
    saved = Checkpoint.load_training(tfm.classifier.SHIPPED_CHECKPOINT)["recipe"]
    assert "dtype" not in saved and Recipe.from_description(saved).find_differences(saved) == []


def test_evaluate_prints_each_table_and_skips_by_name(tmp_path, monkeypatch):
    out = tmp_path / "run"
    train(RECIPE, out)
    assert "pass it again, as --recipe" in run_cli("pretrain", "--resume", "--out", out).output
    assert "--model-class" in run_cli("evaluate", "--checkpoint", out).output
    x = torch.randn(30, 3).double().numpy()
    tables = [
        ("wide", x, x[:, 0] > 0),
        ("three", x[:, :2], x[:, 0].argsort() % 3),
        ("two", x[:, :2], x[:, 0].argsort() % 2),
    ]
    monkeypatch.setattr(evaluation, "load_real_tables", lambda: tables)
    result = run_cli(
        "evaluate", "--checkpoint", out, "--model-class", CLASS_NAME, "--real", "--plots", tmp_path / "plots"
    )
    assert result.exit_code == 0 and (tmp_path / "plots" / "learning-curve.png").exists()
    assert all(
        text in result.output for text in ("wide: skipped", "three: skipped, because y has 3 classes", "two: tfm")
    )
