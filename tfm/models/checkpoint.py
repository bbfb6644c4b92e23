"""Saves and loads models. A file holds a user's class only by name, so loading it runs no code from the file."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from tfm import storage
from tfm.models.base import TabularModel
from tfm.models.nano_tabicl import NanoTabICL
from tfm.models.nano_tabpfn import NanoTabPFN

MODELS: dict[str, type[TabularModel]] = {"NanoTabICL": NanoTabICL, "NanoTabPFN": NanoTabPFN}
USER_PREFIX = "user:"  # so that a user's class cannot be mistaken for one of `MODELS`


def get_model_name(cls: type) -> str:
    return cls.__name__ if cls in MODELS.values() else USER_PREFIX + cls.__qualname__


def _create_meta_model(name: str, config: dict[str, Any], tensor_count: int) -> TabularModel:
    """Build on the meta device, so that an invalid header cannot cost unbounded memory or time."""
    for key, count in config.items():
        if key.endswith(("blocks", "layers")) and count > tensor_count:
            raise ValueError(f"its header has {count} {key}, but there are only {tensor_count} tensors")
    with torch.device("meta"):
        return MODELS[name](**config)


@dataclass
class Checkpoint:
    """A model with its training state.

    Args:
        model: One of `MODELS`, or a module of the user's.
        training: Recipe and history of the run.
        optimizer: Optimizer state of an unfinished run, by parameter index.
        config: Constructor arguments of a user's module. Those of `MODELS` know their own.
    """

    model: Any
    training: dict[str, Any] = field(default_factory=dict)
    optimizer: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    config: dict[str, Any] | None = None

    def save(self, path: storage.PathLike) -> None:
        """Write a safetensors file to `path` atomically."""
        name = get_model_name(self.model.__class__)
        config = self.model.config if name in MODELS else self.config
        if config is None:
            raise TypeError(f"a model other than {list(MODELS)} needs its config, got a {type(self.model).__name__}")
        # Cloned because safetensors rejects shared storage, and the row blocks share their RoPE.
        tensors = {f"model.{key}": value.clone() for key, value in self.model.state_dict().items()}
        for index, state in self.optimizer.items():
            tensors |= {f"optimizer.{index}.{key}": value for key, value in state.items()}
        fields = {"model": name, "config": config, "training": self.training}
        storage.save(path, "checkpoint", tensors, fields)

    @staticmethod
    def load_training(path: storage.PathLike) -> dict[str, Any]:
        """Return the `training` of the checkpoint at `path`, which needs no model class."""
        return storage.load(path, "checkpoint")[1].get("training", {})

    @classmethod
    def load(cls, path: storage.PathLike, model_class: type[nn.Module] | None = None) -> "Checkpoint":
        """Load a checkpoint, with the model on the CPU in eval mode.

        Args:
            path: The file.
            model_class: For a model of the user's, its class. One of `MODELS` needs none.
        """
        tensors, fields = storage.load(path, "checkpoint")
        is_user_model = str(fields.get("model")).startswith(USER_PREFIX)
        if is_user_model and model_class is None:
            raise ValueError(
                f"{path} holds your own {fields['model'].removeprefix(USER_PREFIX)}; pass that class, as in "
                "Checkpoint.load(path, model_class).model or --model-class MODULE:CLASS"
            )
        weights: dict[str, Tensor] = {}
        optimizer: dict[int, dict[str, Tensor]] = {}
        try:
            for name, tensor in tensors.items():
                section, key = name.split(".", 1)
                if section == "model":
                    weights[key] = tensor
                else:
                    index, key = key.split(".", 1)
                    optimizer.setdefault(int(index), {})[key] = tensor
            model: nn.Module
            if is_user_model and model_class is not None:
                with torch.random.fork_rng(devices=[]):  # not on the meta device: some buffers are not saved
                    model = model_class(**fields["config"])
            else:
                model = _create_meta_model(fields["model"], fields["config"], len(weights))
            model.load_state_dict(weights, assign=not is_user_model)  # assigning would untie shared weights
            return cls(model.eval(), fields["training"], optimizer, fields["config"])
        except (KeyError, TypeError, AttributeError, RuntimeError, ValueError) as error:
            suffix = f" for {model_class.__name__}" if is_user_model and model_class else ""
            raise ValueError(f"{path} is an invalid checkpoint{suffix}: {error}") from error
