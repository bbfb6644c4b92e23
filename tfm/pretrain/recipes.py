"""What to train, on which prior, and for how long."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor, nn

from tfm.models import MODELS
from tfm.models.checkpoint import get_model_name
from tfm.pretrain.priors import PRIORS, Prior

DTYPES = ("float32", "bfloat16")
_LATER_FIELDS = {"loss": None, "dtype": "float32"}  # checkpoints of release 0.1.0 lack these


def _describe_function(function: Any) -> str:
    """Return a name that is the same in every process. It omits the module, which may be `__main__`."""
    if not isinstance(function, functools.partial):
        return getattr(function, "__qualname__", type(function).__qualname__) + "()"
    arguments = [*enumerate(function.args), *function.keywords.items()]
    scalars = [f"{name}={value!r}" for name, value in arguments if isinstance(value, int | float | str)]
    return f"{_describe_function(function.func).removesuffix('()')}({', '.join(scalars)})"


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of a training run.

    Args:
        prior: A key of `PRIORS`, or a function `prior(table_count, generator) -> Tables`.
        model: A key of `tfm.models.MODELS`, or a module class. `model(**config)(x, y)` takes the cells
            `[tables, rows, columns]` and the context's labels, and returns `[tables, query_rows, outputs]`.
        config: The model's constructor arguments, which must be JSON values.
        steps: Number of optimizer steps.
        batch_size: Tables per step, over all processes.
        learning_rate: Peak learning rate, after the warm-up.
        seed: Seed for the initial weights, the tables and dropout.
        loss: `loss(outputs, targets)`, on `[queries, outputs]` and `[queries]`. The default is the cross-entropy, and
            for regression the mean squared error of one output.
        dtype: `float32`, or `bfloat16` for autocast. The weights stay in fp32.
    """

    prior: str | Prior
    model: str | type[nn.Module]
    config: dict[str, Any] = field(default_factory=dict)
    steps: int = 1000
    batch_size: int = 32
    learning_rate: float = 3e-3
    seed: int = 0
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    dtype: str = "float32"

    def __post_init__(self) -> None:
        if not (callable(self.prior) or self.prior in list(PRIORS)):
            raise ValueError(f"prior must be a function or one of {list(PRIORS)}, got {self.prior!r}")
        is_module_class = isinstance(self.model, type) and issubclass(self.model, nn.Module)
        if not (is_module_class or self.model in list(MODELS)):
            actual = f"an instance of {type(self.model).__name__}" if callable(self.model) else repr(self.model)
            raise ValueError(f"model must be a subclass of torch.nn.Module or one of {list(MODELS)}, got {actual}")
        if not (self.loss is None or callable(self.loss)):
            raise TypeError(f"loss must be a function or None, got {self.loss!r}")
        if self.dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {DTYPES}, got {self.dtype!r}")
        for name in ("steps", "batch_size"):
            if not (isinstance(value := getattr(self, name), int) and value > 0):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        try:
            json.dumps(self.config)
        except TypeError as error:
            raise TypeError(f"config must hold only JSON values, since the checkpoint stores it: {error}") from None

    def create_model(self) -> nn.Module:
        return (MODELS[self.model] if isinstance(self.model, str) else self.model)(**self.config)

    def describe(self) -> dict[str, Any]:
        """Return the fields as a checkpoint stores them, with the user's functions and class by name."""
        values = {x.name: getattr(self, x.name) for x in fields(self)}
        values["model"] = self.model if isinstance(self.model, str) else get_model_name(self.model)
        return json.loads(json.dumps(values, default=_describe_function))

    def find_differences(self, saved: dict[str, Any]) -> list[str]:
        """Return a message for each field that differs from `saved`, an earlier result of `describe`."""

        def flatten_config(values: dict[str, Any]) -> dict[str, Any]:
            config = {f"config.{name}": value for name, value in values.get("config", {}).items()}
            return {name: value for name, value in values.items() if name != "config"} | config

        old, new = flatten_config(_LATER_FIELDS | saved), flatten_config(self.describe())
        names = [name for name in old | new if old.get(name) != new.get(name)]
        return [f"{name} is {old.get(name)!r} in the file, but {new.get(name)!r} now" for name in names]

    @classmethod
    def from_description(cls, saved: dict[str, Any]) -> "Recipe | None":
        """Invert `describe`, or return None if the recipe has code of the user's."""
        is_builtin = saved.get("prior") in PRIORS and saved.get("model") in MODELS and saved.get("loss") is None
        return cls(**saved) if is_builtin else None

    def resize(self, width: int | None, depth: int | None) -> "Recipe":
        config = dict(self.config)
        if width is not None:
            config["width"] = width
            if "hidden" in config:
                config["hidden"] = 2 * width
        if depth is not None:
            config["layers" if "layers" in config else "icl_blocks"] = depth
        if not isinstance(self.model, str) and (unknown := config.keys() - self.config.keys()):
            raise ValueError(f"cannot resize {self.model.__name__}: its config has no {min(unknown)!r}")
        return replace(self, config=config)


def _create_config(width: int, layers: int, classes: int = 2, label_encoding: str = "signed") -> dict[str, Any]:
    return dict(width=width, heads=4, hidden=2 * width, layers=layers, classes=classes, label_encoding=label_encoding)


_SMALL_TABICL = dict(
    width=128, heads=8, inducing_points=16, column_blocks=1, row_blocks=2, cls_tokens=1, icl_blocks=3, icl_heads=2
)

PRESETS = {
    "lines": Recipe("lines", "NanoTabPFN", _create_config(48, 2), steps=750),
    "wavy": Recipe("wavy", "NanoTabPFN", _create_config(48, 2), steps=900),
    "wavy-large": Recipe("wavy", "NanoTabPFN", _create_config(64, 3), steps=2500, learning_rate=2e-3),
    "causal": Recipe(
        "causal", "NanoTabPFN", _create_config(64, 4, 10, "one_hot"), steps=12000, batch_size=8, learning_rate=1.5e-3
    ),
    "causal-icl": Recipe("causal", "NanoTabICL", _SMALL_TABICL, steps=2000, batch_size=8, learning_rate=1e-3),
}
