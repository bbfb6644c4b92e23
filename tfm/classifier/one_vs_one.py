"""A one-vs-one ensemble that reduces any table to the sizes that the shipped checkpoint was trained on.

Each pair of classes has a binary classifier, which averages over a few small tables: subsamples of the pair's rows,
restricted to its most discriminative columns.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from tfm.models import TabularModel
from tfm.runtime import Context, progress
from tfm.runtime.shapes import Shape

MAX_ROWS, MAX_COLUMNS = 150, 10  # roughly the largest context in training
MAX_TABLES, TABLE_BUDGET = 16, 32  # per pair, and over all pairs (each gets at least one)
MAX_CLASSES = 64  # the number of pairs is quadratic in this
MAX_CACHED_ROWS = 3000  # about 17 kB each; above this, `predict` encodes the contexts on every call


def _compute_log_f(x: np.ndarray, is_second: np.ndarray) -> np.ndarray:  # -> [columns]
    """Return the log of each column's F statistic, up to an additive constant."""
    first, second = x[~is_second], x[is_second]
    within = len(first) * first.var(0) + len(second) * second.var(0)
    return np.log((first.mean(0) - second.mean(0)) ** 2 / (within + 1e-9) + 1e-300)


def _sample_rows(is_second: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return up to `MAX_ROWS` row indices, as balanced as the class sizes allow."""
    first, second = np.flatnonzero(~is_second), np.flatnonzero(is_second)
    second_count = min(len(second), max(MAX_ROWS // 2, MAX_ROWS - len(first)))
    return np.concatenate([rng.permutation(first)[: MAX_ROWS - second_count], rng.permutation(second)[:second_count]])


def _compute_log_odds(is_second: np.ndarray) -> float:
    return float(np.log(is_second.sum() / (~is_second).sum()))


def _count_tables(row_count: int, column_count: int, pair_count: int) -> int:
    """Return the number of subsamples of one pair's rows."""
    fits_one_table = row_count <= MAX_ROWS and column_count <= MAX_COLUMNS
    return 1 if fits_one_table else min(max(TABLE_BUDGET // pair_count, 1), MAX_TABLES)


def plan_calls(shape: Shape, class_count: int) -> list[Shape]:
    """Return the shape of each pair's work on a table whose classes are equally frequent."""
    pair_count, pair_rows = math.comb(class_count, 2), -(-2 * shape.context_rows // class_count)
    tables, rows = _count_tables(pair_rows, shape.columns, max(pair_count, 1)), min(pair_rows, MAX_ROWS)
    return [Shape(tables, rows + shape.query_rows, rows, min(shape.columns, MAX_COLUMNS))] * pair_count


@dataclass
class PairClassifier:
    classes: tuple[int, int]
    direction: np.ndarray | None  # [columns]; a wide table gets this linear score as one more column
    columns: np.ndarray  # [tables, selected]
    cells: Tensor  # [tables, rows, selected]
    labels: Tensor  # [tables, rows]
    prior_shift: float  # the pair's class log odds minus those of a subsample
    context: Context | None = None

    @classmethod
    def fit(
        cls, x: np.ndarray, y: np.ndarray, classes: tuple[int, int], pair_count: int, rng: np.random.Generator
    ) -> "PairClassifier":
        in_pair = np.isin(y, classes)
        x, is_second = x[in_pair], y[in_pair] == classes[1]
        is_wide = x.shape[1] > MAX_COLUMNS
        tables = _count_tables(len(x), x.shape[1], pair_count)
        direction, columns = None, np.tile(np.arange(x.shape[1]), (tables, 1))
        if is_wide:
            direction = LogisticRegression(max_iter=1000).fit(x, is_second).coef_[0]
            # The first table takes the top columns. The others sample in proportion to F (Gumbel top-k).
            scores = _compute_log_f(x, is_second) + rng.gumbel(size=columns.shape) * (np.arange(tables) > 0)[:, None]
            columns = np.c_[np.full(tables, x.shape[1]), np.argsort(-scores, kind="stable")[:, : MAX_COLUMNS - 1]]
        rows = np.stack([_sample_rows(is_second, rng) for _ in range(tables)])
        cells = _append_score(x, direction)[rows[:, :, None], columns[:, None]]
        shift = _compute_log_odds(is_second) - _compute_log_odds(is_second[rows[0]])
        return cls(
            classes, direction, columns, torch.tensor(cells).float(), torch.tensor(is_second[rows]).long(), shift
        )

    def encode_context(self, model: TabularModel) -> Context:
        return model.encode_context(self.cells.to(model.device, model.dtype), self.labels.to(model.device))

    def predict_log_odds(self, model: TabularModel, x: np.ndarray) -> Tensor:  # -> [rows], of the second class
        queries = torch.tensor(_append_score(x, self.direction)[:, self.columns]).transpose(0, 1)
        context = self.context or self.encode_context(model)
        logits = model.predict(context, queries.to(model.device, model.dtype)).double().cpu()
        return (logits[..., 1] - logits[..., 0]).mean(0) + self.prior_shift


def _append_score(x: np.ndarray, direction: np.ndarray | None) -> np.ndarray:
    return x if direction is None else np.c_[x, x @ direction]


def fit_pair_classifiers(model: TabularModel, x: np.ndarray, y: np.ndarray, seed: int) -> list[PairClassifier]:
    rng, pairs = np.random.default_rng(seed), list(itertools.combinations(range(y.max() + 1), 2))
    classifiers = [PairClassifier.fit(x, y, pair, len(pairs), rng) for pair in pairs]
    if sum(classifier.labels.numel() for classifier in classifiers) <= MAX_CACHED_ROWS:
        with progress.track_job(lambda: sum(len(classifier.labels) for classifier in classifiers)):
            for classifier in classifiers:
                classifier.context = classifier.encode_context(model)
    return classifiers


def predict_logits(model: TabularModel, classifiers: list[PairClassifier], x: np.ndarray, classes: int) -> Tensor:
    """Couple the pairs: p(c) = 1 / sum_k odds(k against c), which is exact if the pairwise odds are consistent."""
    log_sum = torch.zeros(len(x), classes, dtype=torch.float64)  # starts at 0: odds(c against c) = 1
    call_count = sum(len(classifier.labels) * (1 if classifier.context else 2) for classifier in classifiers)
    with progress.track_job(lambda: call_count):
        for classifier in classifiers:
            (first, second), log_odds = classifier.classes, classifier.predict_log_odds(model, x)
            log_sum[:, first] = torch.logaddexp(log_sum[:, first], log_odds)
            log_sum[:, second] = torch.logaddexp(log_sum[:, second], -log_odds)
    return -log_sum
