"""`tfm.warm_up`."""

import itertools
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

EXACT_BATCH_SIZES = 64  # every size up to this one is run
CALLS_UNTIL_CACHED = 3  # the third call reuses a context, or is captured as a CUDA graph


def _generate_batch_sizes(max_batch_size: int) -> Iterator[int]:
    """Larger sizes are a factor of at most 1.5 apart. Those between them only need planning, which is cheap."""
    yield from range(1, min(max_batch_size, EXACT_BATCH_SIZES + 1))
    larger = (EXACT_BATCH_SIZES * 2**index * halves // 2 for index in itertools.count() for halves in (3, 4))
    yield from itertools.takewhile(lambda size: size < max_batch_size, larger)
    yield max_batch_size


def _take_rows(table: Any, row_count: int) -> Any:
    """Return the first `row_count` rows, repeating the table if it is shorter."""
    if isinstance(table, Tensor):
        return table[..., torch.arange(row_count, device=table.device) % table.shape[-2], :]
    indices = np.arange(row_count) % len(table)
    if isinstance(table, list):
        return [table[index] for index in indices]
    return getattr(table, "iloc", table)[indices]


def warm_up(predictor: Any, X: Any, max_batch_size: int = 64) -> None:
    """Compile, self-test and plan what predictions of up to `max_batch_size` rows need, and cache the context.

    Call it after `fit`, under the backend and the autocast state of the requests, and before other threads start.

    Args:
        predictor: A fitted estimator or sdm model, or a function of a batch of rows, such as
            `functools.partial(model.predict, context)`.
        X: Example rows, as a request has them: an array, a data frame, or a tensor `[..., rows, columns]`.
        max_batch_size: The largest number of rows in a request.
    """
    if isinstance(max_batch_size, bool) or not isinstance(max_batch_size, numbers.Integral) or max_batch_size < 1:
        raise ValueError(f"max_batch_size must be a positive integer, got {max_batch_size!r}")
    shape = tuple(X.shape) if hasattr(X, "shape") else np.shape(X)
    if len(shape) < 2 or 0 in shape:
        raise ValueError(f"X must be a table with at least one row and one column, got shape {shape}")
    methods = ("predict_proba", "predict") if hasattr(predictor, "fit") else ()
    predict = next((getattr(predictor, name) for name in methods if hasattr(predictor, name)), predictor)
    if not callable(predict):
        raise TypeError(f"predictor must be a fitted estimator or a function, got {type(predictor).__name__}")
    with torch.no_grad():
        for size in _generate_batch_sizes(max_batch_size):
            for _ in range(CALLS_UNTIL_CACHED if size == 1 or torch.cuda.is_initialized() else 1):
                predict(_take_rows(X, size))
