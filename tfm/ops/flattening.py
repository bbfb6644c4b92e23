"""Serializes a spec to a tensor list and a JSON string, which a custom op can take as arguments."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tfm_kernels import layers

_TYPES: dict[str, Any] = {"tuple": lambda *fields: fields}


def register(*types: type) -> None:
    _TYPES.update({cls.__name__: cls for cls in types})


register(
    layers.Block, layers.Head, layers.Linear, layers.Mlp, layers.Norm, layers.Norms, layers.QueryScaling, layers.Rope
)


def flatten(spec: Any, tensors: list[Tensor]) -> str:
    """Append the tensors to `tensors`, and return the rest as JSON, in code that torch.compile can trace."""
    if isinstance(spec, Tensor):
        tensors.append(spec)
        return "{}"
    if isinstance(spec, tuple):
        return "[" + ",".join([f'"{type(spec).__name__}"', *[flatten(x, tensors) for x in spec]]) + "]"
    if spec is None or isinstance(spec, bool):
        return {None: "null", True: "true", False: "false"}[spec]
    if isinstance(spec, str):
        return f'"{spec}"'
    if torch.compiler.is_compiling():
        spec = torch.fx.experimental.symbolic_shapes.guard_scalar(spec)  # it may be symbolic
    return f"{spec}"


def _rebuild(node: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(node, list):
        return _TYPES[node[0]](*[_rebuild(field, tensors) for field in node[1:]])
    return next(tensors) if isinstance(node, dict) else node


_parse = functools.lru_cache(json.loads)


def unflatten(structure: str, tensors: list[Tensor]) -> Any:
    return _rebuild(_parse(structure), iter(tensors))
