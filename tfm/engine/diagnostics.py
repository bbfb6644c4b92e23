"""Tells the user of fallbacks: on the `tfm` logger, by a warning, and as labels in a profile."""

import functools
import logging
import os
import re
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from tfm_kernels.fallback import Cause, FallbackReason

LABEL_PREFIX = "tfm fallback: "

# The user has asked for these, or loses nothing by them.
_EXPECTED_CAUSES = (Cause.BACKEND_REQUESTED, Cause.BELOW_THRESHOLD, Cause.PYTORCH_IS_FAST, Cause.GRADIENTS)
_logged: dict[tuple[str, FallbackReason], object] = {}


def mask_layer_indices(qualified_name: str) -> str:
    """Return the name that all layers of a list share, such as `blocks.*.mlp`."""
    return re.sub(r"[.][0-9]+", ".*", qualified_name)


def log_fallback(subject: str, reason: FallbackReason) -> None:
    """Log each pair once in this process."""
    token = object()
    if _logged.setdefault((subject, reason), token) is token:  # atomic, so that only one thread logs it
        level = logging.INFO if reason.cause in _EXPECTED_CAUSES else logging.WARNING
        logging.getLogger("tfm").log(level, "%s does not run on tfm's kernels: %s", subject, reason)


@functools.cache
def _get_directories(*packages: str) -> tuple[str, ...]:
    return tuple(path + os.sep for name in packages for path in getattr(sys.modules.get(name), "__path__", ()))


def warn_at_user_line(message: str, *libraries: str) -> None:
    """Attribute the warning to the innermost caller outside tfm, PyTorch and the packages `libraries`."""
    warnings.warn(message, skip_file_prefixes=_get_directories("tfm", "torch", "sklearn", *libraries))


def label_fallback(reason: FallbackReason | None) -> AbstractContextManager[Any]:
    """While PyTorch's profiler runs, name the reason for the operations within `with`."""
    if reason is None or not torch.autograd._profiler_enabled():
        return nullcontext()
    return torch.profiler.record_function(f"{LABEL_PREFIX}{reason}")
