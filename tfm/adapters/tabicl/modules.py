"""tabicl's modules. Before 2.1 their package had no leading underscore."""

import importlib
import importlib.util
from typing import Any

_PACKAGE = "tabicl._model" if importlib.util.find_spec("tabicl._model") else "tabicl.model"
_SKLEARN_PACKAGE = _PACKAGE.replace("model", "sklearn")


def _import_module(name: str, package: str = _PACKAGE) -> Any:
    return importlib.import_module(f"{package}.{name}")


embedding = _import_module("embedding")
encoders = _import_module("encoders")
inference = _import_module("inference")
inference_config = _import_module("inference_config")
interaction = _import_module("interaction")
kv_cache = _import_module("kv_cache")
layers = _import_module("layers")
learning = _import_module("learning")
rope = _import_module("rope")
ssmax = _import_module("ssmax")
tabicl = _import_module("tabicl")

classifier = _import_module("classifier", _SKLEARN_PACKAGE)
preprocessing = _import_module("preprocessing", _SKLEARN_PACKAGE)
regressor = _import_module("regressor", _SKLEARN_PACKAGE)
