"""A scikit-learn classifier over a checkpoint of a tfm model."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.impute import SimpleImputer
from sklearn.utils import check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor, nn

from tfm.classifier import one_vs_one
from tfm.classifier.columns import FrameEncoder, is_frame
from tfm.classifier.migration import migrate_state
from tfm.classifier.user_model import UserModel
from tfm.models import Checkpoint, TabularModel
from tfm.runtime import compute_column_moments, standardize
from tfm.runtime.shapes import Shape
from tfm.storage import PathLike

SHIPPED_CHECKPOINT = Path(__file__).parent.parent / "pretrain" / "causal.safetensors"

_ARRAY_CHECKS: dict[str, Any] = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


class NanoClassifier(ClassifierMixin, BaseEstimator):
    """An in-context classifier: `fit` stores the training rows as the context, and updates no weights.

    Args:
        checkpoint: A file from `tfm pretrain`, or a model itself, which may be a module of your own.
            The default is the shipped checkpoint.
        device: Device for a checkpoint that is loaded from a file.
        ensemble: Whether to classify one-vs-one on small subsamples, which a checkpoint trained only on small
            tables needs. The default is true for the shipped checkpoint, and false for any other.
        random_state: Seed for the ensemble's subsamples.

    `X` is an array, or a pandas or polars frame that may have missing values, text, booleans, dates and durations.
    """

    def __init__(
        self,
        checkpoint: PathLike | nn.Module | None = None,
        device: str | torch.device = "cpu",
        ensemble: bool | None = None,
        random_state: int | None = 0,
    ) -> None:
        self.checkpoint = checkpoint
        self.device = device
        self.ensemble = ensemble
        self.random_state = random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_state(state))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "context_")

    def _uses_ensemble(self) -> bool:
        return self.checkpoint is None if self.ensemble is None else self.ensemble

    def _load_checkpoint(self) -> nn.Module:
        if isinstance(self.checkpoint, nn.Module):
            return self.checkpoint
        return Checkpoint.load(SHIPPED_CHECKPOINT if self.checkpoint is None else self.checkpoint).model.to(self.device)

    def _plan_tfm_calls(self, shape: Shape) -> tuple[nn.Module, list[Shape]]:
        """Return the network, and its calls in `fit` and `predict`. Until it is fitted, two classes are assumed."""
        class_count = len(self.classes_) if hasattr(self, "classes_") else 2
        return self._load_checkpoint(), one_vs_one.plan_calls(shape, class_count) if self._uses_ensemble() else [shape]

    def _load_model(self, is_ensemble: bool, column_count: int) -> Any:
        model: Any = self._load_checkpoint()
        if isinstance(model, TabularModel):
            class_count = model.classes
        else:
            model = UserModel(model)
            class_count = model.count_classes(
                min(column_count, one_vs_one.MAX_COLUMNS) if is_ensemble else column_count
            )
        max_classes, component = (one_vs_one.MAX_CLASSES, "ensemble") if is_ensemble else (class_count, "checkpoint")
        if len(self.classes_) > max_classes:
            raise ValueError(f"y has {len(self.classes_)} classes, but the {component} supports at most {max_classes}")
        for name, weight in model.named_parameters():
            if not weight.isfinite().all():
                raise ValueError(f"the checkpoint's {name} is not finite; its training probably diverged")
        return model

    def _standardize(self, features: np.ndarray) -> Tensor:  # [rows, columns] of float64
        return standardize(torch.tensor(features / self._magnitudes)[None], self._moments)[0]

    def fit(self, X: Any, y: Any) -> "NanoClassifier":
        """Take the rows of `X`, with their labels `y`, as the context."""
        self.__dict__.pop("context_", None)  # a refit that fails must not predict from a mixture of two tables
        is_ensemble = self._uses_ensemble()
        self.encoder_: Any = None
        if is_frame(X) and 0 not in X.shape:
            y = validate_data(self, y=y)
            validate_data(self, X, skip_check_array=True)
            check_consistent_length(X, y)
            self.encoder_ = FrameEncoder(X, use_one_hot=is_ensemble)
            features = self.encoder_.transform(X)
        else:
            features, y = validate_data(self, X, y, **_ARRAY_CHECKS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        self.model_ = model = self._load_model(is_ensemble, features.shape[1])

        self.imputer_: Any = SimpleImputer(add_indicator=is_ensemble, keep_empty_features=True)
        features = self.imputer_.set_output(transform="default").fit_transform(features)
        self._magnitudes = np.maximum(np.abs(features).max(axis=0), np.finfo(np.float64).tiny)  # squares could overflow
        self._moments = compute_column_moments(torch.tensor(features / self._magnitudes)[None])
        cells = self._standardize(features)
        self.pair_classifiers_ = context = None
        if is_ensemble:
            seed = check_random_state(self.random_state).randint(2**31)
            self.pair_classifiers_ = one_vs_one.fit_pair_classifiers(model, cells.numpy(), labels, seed)
        else:
            context = model.encode_context(cells.to(model.device, model.dtype), torch.tensor(labels).to(model.device))
        self.context_: Any = context
        return self

    def _encode_features(self, X: Any) -> np.ndarray:
        if self.encoder_ is None:
            features = validate_data(self, X, reset=False, **_ARRAY_CHECKS)
        else:
            rows = X if is_frame(X) else pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False))
            validate_data(self, X, reset=False, skip_check_array=True)
            features = check_array(self.encoder_.transform(rows), **_ARRAY_CHECKS)
        return check_array(features) if self.imputer_ is None else self.imputer_.transform(features)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_` for each row of `X`."""
        check_is_fitted(self)
        model, cells, classes = self.model_, self._standardize(self._encode_features(X)), len(self.classes_)
        if self.pair_classifiers_ is None:
            logits = model.predict(self.context_, cells.to(model.device, model.dtype))[:, :classes]
        else:
            logits = one_vs_one.predict_logits(model, self.pair_classifiers_, cells.numpy(), classes)
        if not logits.isfinite().all():
            raise ValueError("the checkpoint produced non-finite logits; its training probably diverged")
        return logits.float().softmax(-1).cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class for each row of `X`."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]
