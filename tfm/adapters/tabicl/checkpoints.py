"""Reads each tabicl checkpoint once, and gives every estimator its own copy of the network."""

import contextlib
import copy
import functools
import io
import os
import pickle
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tfm.adapters import routing
from tfm.adapters.source_guard import SourceGuard, qualify_names
from tfm.adapters.tabicl import modules
from tfm.engine import memory, modes
from tfm.engine.lru_cache import LruCache
from tfm.runtime.extraction import get_original_class

MAX_CHECKPOINT_COUNT = 2  # a classifier's and a regressor's, of about 110 MB each
REPOSITORY = "jingang/TabICL"

_LOADERS = [modules.classifier.TabICLClassifier._load_model, modules.regressor.TabICLRegressor._load_model]
_GUARD = SourceGuard(
    __file__,
    qualify_names(modules.classifier, "TabICLClassifier._load_model")
    + qualify_names(modules.regressor, "TabICLRegressor._load_model"),
    feature="Checkpoints are not cached",
    follows_calls=False,
)
_templates = LruCache(MAX_CHECKPOINT_COUNT)
memory.cache_clearers.append(_templates.clear)


class _Template(NamedTuple):
    """A loaded network. Unpickling its modules takes a fifth of the time of a deep copy."""

    modules: bytes
    tensors: list[Tensor]
    config: dict[str, Any]

    @classmethod
    def from_network(cls, network: nn.Module, config: dict[str, Any]) -> "_Template":
        tensors = {id(tensor): tensor for tensor in (*network.parameters(), *network.buffers())}
        indices, buffer = {key: index for index, key in enumerate(tensors)}, io.BytesIO()
        pickler: Any = pickle.Pickler(buffer)
        pickler.persistent_id = lambda value: indices.get(id(value))
        pickler.dump(network)
        return cls(buffer.getvalue(), list(tensors.values()), config)

    def create_network(self) -> nn.Module:
        unpickler: Any = pickle.Unpickler(io.BytesIO(self.modules))
        unpickler.persistent_load = [copy.deepcopy(tensor) for tensor in self.tensors].__getitem__
        return unpickler.load()


class _SkipUniformInit(TorchFunctionMode):
    """Skips the random initialization of linear layers, all of which the checkpoint then overwrites."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (nn.init.kaiming_uniform_, nn.init.uniform_, Tensor.uniform_):
            tensor = args[0] if args else kwargs["tensor"]
            if type(tensor) is nn.Parameter:
                return tensor
        return function(*args, **kwargs)


def _find_checkpoint(estimator: Any) -> tuple[Any, Hashable] | None:
    """Return the path that tabicl would read, and a key that changes with the file. None if there is no file yet."""
    path = Path(estimator.model_path) if isinstance(estimator.model_path, str) else estimator.model_path
    with contextlib.suppress(OSError, TypeError, ValueError):
        if path is None:
            download = modules.classifier.hf_hub_download
            path = Path(download(repo_id=REPOSITORY, filename=estimator.checkpoint_version, local_files_only=True))
        status = os.stat(path)
        return path, (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


def cache_checkpoint(load_model: Callable[[Any], None]) -> Callable[[Any], None]:
    """Decorate an estimator's `_load_model`."""

    @functools.wraps(load_model)
    def method(estimator: Any) -> None:
        loader = get_original_class(estimator)._load_model
        is_known = loader in _LOADERS and routing.can_route() and _GUARD.check_source() is None
        if not is_known or modes.find_interception() or (checkpoint := _find_checkpoint(estimator)) is None:
            return load_model(estimator)
        path, file_key = checkpoint
        network_class = sys.modules[loader.__module__].TabICL
        defaults = torch.get_default_dtype(), torch.get_default_device(), torch.is_inference_mode_enabled()
        entry = _templates.get_entry((file_key, loader, estimator.checkpoint_version, network_class, defaults))
        if not entry:
            with _SkipUniformInit():
                load_model(estimator)
            entry.append(_Template.from_network(estimator.model_, estimator.model_config_))
        template = entry[0]
        estimator.model_path_, estimator.model_ = path, template.create_network()
        estimator.model_config_ = copy.deepcopy(template.config)

    return method
