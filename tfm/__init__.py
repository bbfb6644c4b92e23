"""A Triton runtime for tabular foundation models.

Attributes are imported lazily, so `import tfm` is fast and needs no optional package.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfm.extras import add_install_hint

__version__ = "0.2.0"

_SUBMODULES = ("distributed", "models", "nn", "ops", "pretrain", "runtime")
_EXPORTS = {
    "Context": "tfm.runtime.context",
    "NanoClassifier": "tfm.classifier",
    "accelerate": "tfm.adapters",
    "attention_precision": "tfm.engine.settings",
    "backend": "tfm.engine.settings",
    "clear_caches": "tfm.engine.caches",
    "disable": "tfm.adapters",
    "enable": "tfm.adapters",
    "estimate_memory": "tfm.adapters",
    "estimate_time": "tfm.adapters",
    "explain": "tfm.verification",
    "memory_limit": "tfm.engine.settings",
    "parity": "tfm.tolerance",
    "progress": "tfm.runtime.progress",
    "restore": "tfm.adapters",
    "verify": "tfm.verification",
    "warm_up": "tfm.serving",
}

if TYPE_CHECKING:
    from tfm import distributed as distributed
    from tfm import models as models
    from tfm import nn as nn
    from tfm import ops as ops
    from tfm import pretrain as pretrain
    from tfm import runtime as runtime
    from tfm.adapters import accelerate as accelerate
    from tfm.adapters import disable as disable
    from tfm.adapters import enable as enable
    from tfm.adapters import estimate_memory as estimate_memory
    from tfm.adapters import estimate_time as estimate_time
    from tfm.adapters import restore as restore
    from tfm.classifier import NanoClassifier as NanoClassifier
    from tfm.engine.caches import clear_caches as clear_caches
    from tfm.engine.settings import attention_precision as attention_precision
    from tfm.engine.settings import backend as backend
    from tfm.engine.settings import memory_limit as memory_limit
    from tfm.runtime.context import Context as Context
    from tfm.runtime.progress import progress as progress
    from tfm.serving import warm_up as warm_up
    from tfm.tolerance import parity as parity
    from tfm.verification import explain as explain
    from tfm.verification import verify as verify


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"tfm.{name}")
    if name in _EXPORTS:
        try:
            globals()[name] = getattr(importlib.import_module(_EXPORTS[name]), name)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(add_install_hint(error), name=error.name) from error
        return globals()[name]
    raise AttributeError(f"module 'tfm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_SUBMODULES, *_EXPORTS, "__version__"])
