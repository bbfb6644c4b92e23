"""The user's context-manager settings, and tfm's other thread-local state."""

import numbers
import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from tfm_kernels.gpu.config_tables import ConfigTable

BACKENDS = ("auto", "reference", "torch", "triton", "numba")
ATTENTION_PRECISIONS = ("exact", "int8")


class _ThreadState(threading.local):
    """Launch state is separate, in `tfm_kernels.recorder`."""

    def __init__(self) -> None:
        self.backend: str | None = None
        self.attention_precision: str | None = None
        self.memory_limit: int | None = None
        self.progress: Any = None  # a `Meter`
        self.config_table: ConfigTable | None = None  # overrides the saved table during autotuning
        self.trace: Counter[str] | None = None
        self.reuses_contexts = True  # false where repeated calls are timed as single ones
        self.handled_calls = 0  # of patched stages and blocks, that ran on tfm
        # Of the call in progress.
        self.estimator: Any = None  # whose preprocessing runs
        self.weight_checksums: dict[Any, Any] | None = None  # of one prediction's networks, by their specs
        self.extraction: Any = None  # an `Extraction`
        self.router: Any = None  # the function mode that routes single calls
        self.outermost_call: Any = None  # of an accelerated module
        self.network_calls: list[Any] | None = None  # collected for an estimate
        self.patches_new_instances: bool | None = None  # overrides `tfm.enable`


current = _ThreadState()


@contextmanager
def override(name: str, value: Any) -> Iterator[Any]:
    previous = getattr(current, name)
    setattr(current, name, value)
    try:
        yield value
    finally:
        setattr(current, name, previous)


def _validate_choice(source: str, name: str, choices: tuple[str, ...]) -> str:
    if name not in choices:
        raise ValueError(f"{source} must be one of {choices}, got {name!r}")
    return name


def backend(name: str) -> AbstractContextManager[str]:
    """Within `with`, choose what runs in this thread. This overrides `TFM_BACKEND`.

    Args:
        name: `auto`, `reference`, `torch`, `triton` or `numba`.
    """
    return override("backend", _validate_choice("backend", name, BACKENDS))


def get_requested_backend() -> str:
    return current.backend or _validate_choice("TFM_BACKEND", os.environ.get("TFM_BACKEND") or "auto", BACKENDS)


def attention_precision(name: str) -> AbstractContextManager[str]:
    """Within `with`, choose the products of long attention in this thread. This overrides `TFM_ATTENTION_PRECISION`.

    Args:
        name: `exact`, the default, or `int8`, which trades accuracy for speed on GPUs with fp8 tensor cores.
    """
    return override("attention_precision", _validate_choice("attention_precision", name, ATTENTION_PRECISIONS))


def get_attention_precision() -> str:
    name = current.attention_precision or os.environ.get("TFM_ATTENTION_PRECISION") or "exact"
    return _validate_choice("TFM_ATTENTION_PRECISION", name, ATTENTION_PRECISIONS)


def memory_limit(n_bytes: int) -> AbstractContextManager[int]:
    """Bound the working memory for cells. Larger tables stream through it, with the same result.

    Args:
        n_bytes: The limit in bytes, for this thread, within `with`.
    """
    if isinstance(n_bytes, bool) or not isinstance(n_bytes, numbers.Real):
        raise TypeError(f"n_bytes must be a number of bytes, got {n_bytes!r}")
    if not 1 <= n_bytes < 2**63:
        raise ValueError(f"n_bytes must be positive and finite, got {n_bytes}")
    return override("memory_limit", int(n_bytes))


def trace() -> AbstractContextManager[Counter[str]]:
    """Count the steps run in this thread, by names such as `triton.attention` and `torch.attention`."""
    return override("trace", Counter())


def count_step(step: str, count: int = 1) -> None:
    if not torch.compiler.is_compiling() and current.trace is not None:
        current.trace[step] += count
