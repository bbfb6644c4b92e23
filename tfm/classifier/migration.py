"""Migrates the state of estimators that earlier releases pickled. Their predictions do not change."""

from typing import Any

import numpy as np


class NumberedCategories:
    """The ordinal encoding of release 0.1.0. A category unseen in `fit` gets the midpoint of the codes."""

    def __init__(self, categories: dict[int, Any]) -> None:
        self.categories = categories

    def transform(self, X: Any) -> np.ndarray:
        X = X.copy(deep=False)
        for index, categories in self.categories.items():
            column = X.iloc[:, index]
            codes = categories.get_indexer(column.astype(object))
            X.isetitem(index, np.where(column.isna(), np.nan, np.where(codes < 0, (len(categories) - 1) / 2, codes)))
        return X.to_numpy(np.float64)


def migrate_state(state: dict[str, Any]) -> dict[str, Any]:
    if "ensemble" in state:  # later than 0.1.0
        return {"pair_classifiers_" if name == "contests_" else name: value for name, value in state.items()}
    state = state | {"ensemble": None, "random_state": 0}
    state.pop("_columns", None)
    categories = state.pop("categories_", None)
    if "context_" in state:
        state |= {
            "encoder_": NumberedCategories(categories) if categories else None,
            "imputer_": None,
            "pair_classifiers_": None,
        }
    return state
