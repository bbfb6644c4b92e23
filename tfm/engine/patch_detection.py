"""Detects monkey patches of the functions and methods of PyTorch and `tfm.nn` that the kernels reimplement."""

import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn


class Attribute(NamedTuple):
    owner: Any  # a module or a class
    name: str

    def __str__(self) -> str:
        return f"{self.owner.__name__}.{self.name}"

    def is_original(self) -> bool:
        """Check the code's defining module and name, which `functools.wraps` cannot copy, so older patches show too."""
        value = getattr(self.owner, self.name)
        if type(value) is BuiltinFunctionType:
            return value.__name__ == self.name
        if type(value) is not FunctionType:
            return False
        origin = value.__globals__.get("__name__"), value.__code__.co_qualname
        if not isinstance(self.owner, type):
            return origin == (self.owner.__name__, self.name)
        name = "_wrapped_call_impl" if self.name == "__call__" else self.name  # nn.Module aliases the two
        return any(origin == (base.__module__, f"{base.__qualname__}.{name}") for base in self.owner.__mro__)


class PatchDetector:
    """Inspects its attributes again only after one of them has been rebound."""

    def __init__(self, attributes: list[Attribute]) -> None:
        self.owners: list[Any] = []
        self.names: list[str] = []
        self.extend(attributes)

    def extend(self, attributes: list[Attribute]) -> None:
        self.owners += [attribute.owner for attribute in attributes]
        self.names += [attribute.name for attribute in attributes]
        self._inspect()

    def _inspect(self) -> None:
        values = list(map(getattr, self.owners, self.names))
        patched = [attribute for attribute in map(Attribute, self.owners, self.names) if not attribute.is_original()]
        self.state = values, patched  # one assignment, so that other threads see a consistent pair

    def find_patched(self) -> list[Attribute]:
        if not all(map(operator.is_, map(getattr, self.owners, self.names), self.state[0])):
            self._inspect()
        return self.state[1]


_FUNCTION_NAMES = (
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear",
    "multi_head_attention_forward",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "silu",
)
_LAYERS = (
    nn.Dropout,
    nn.Embedding,
    nn.GELU,
    nn.LayerNorm,
    nn.Linear,
    nn.MultiheadAttention,
    nn.ReLU,
    nn.RMSNorm,
    nn.Sequential,
    nn.TransformerEncoderLayer,
)

FUNCTIONS = PatchDetector([Attribute(F, name) for name in _FUNCTION_NAMES])
METHODS = PatchDetector(
    [
        *(Attribute(layer, "forward") for layer in _LAYERS),
        *(Attribute(nn.TransformerEncoderLayer, name) for name in ("_sa_block", "_ff_block")),
        *(Attribute(nn.Module, name) for name in ("__call__", "_call_impl")),
    ]
)


def guard_methods[Class: type](*names: str) -> Callable[[Class], Class]:
    """Return a decorator for one of tfm's own modules, whose methods `names` the runtime reimplements."""

    def decorate(cls: Class) -> Class:
        METHODS.extend([Attribute(cls, name) for name in names])
        return cls

    return decorate
