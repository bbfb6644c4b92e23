"""Draws a prior's tables reproducibly, and checks them."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from tfm.pretrain.priors import PRIORS, Prior, Tables


def create_seed(*key: int) -> int:
    return int(np.random.SeedSequence(key).generate_state(1)[0])


def _validate_tables(tables: Tables, table_count: int) -> Tables:
    """Return `tables` with one class count for each table."""
    if not (isinstance(tables, Tables) and isinstance(tables.x, Tensor) and isinstance(tables.y, Tensor)):
        raise TypeError(f"the prior must return tfm.pretrain.Tables of tensors, got {type(tables).__name__}")
    x, y, context_rows, classes = tables
    if x.ndim != 3 or len(x) != table_count or y.shape != x.shape[:2]:
        raise ValueError(
            f"the prior must return x [{table_count}, rows, columns] and y [{table_count}, rows], "
            f"got {tuple(x.shape)} and {tuple(y.shape)}"
        )
    if not 0 < context_rows < x.shape[1]:
        raise ValueError(f"the prior's context_rows must be from 1 to {x.shape[1] - 1}, got {context_rows}")
    classes = torch.as_tensor(classes, device=y.device)
    if classes.shape not in ((), (table_count,)) or classes.is_floating_point():
        raise ValueError(f"the prior's classes must be an integer or {table_count} integers, got {classes}")
    classes = classes.expand(table_count)
    if not classes.any():
        return Tables(x, y, int(context_rows), classes)
    is_invalid = (y < 0) | (y >= classes[:, None]) | (y != y.long())
    if is_invalid.any():
        raise ValueError(
            f"the prior's labels must be integers from 0 to classes - 1, got {y[is_invalid][0].item()}; "
            "for regression, return classes=0"
        )
    return Tables(x, y.long(), int(context_rows), classes)


def sample_tables(prior: str | Prior, table_count: int, *key: int) -> Tables:
    """Sample tables, seeded by `key`. Keying by step lets a resumed run see the same data."""
    function = PRIORS[prior] if isinstance(prior, str) else prior
    return _validate_tables(function(table_count, torch.Generator().manual_seed(create_seed(*key))), table_count)


def sample_held_out(prior: str | Prior) -> list[Tables]:
    return [sample_tables(prior, 8, 0, 0, index) for index in range(1, 9)]  # training keys have two elements


def prefetch_tables(prior: str | Prior, table_count: int, seed: int, steps: range) -> Generator[Tables, None, None]:
    """Yield each step's tables, while another thread draws those of the next step."""
    with ThreadPoolExecutor(1, thread_name_prefix="tfm-prior") as pool:
        futures = (pool.submit(sample_tables, prior, table_count, seed, step) for step in steps)
        pending = next(futures, None)
        while pending is not None:
            current, pending = pending, next(futures, None)
            yield current.result()
