"""Operations on specs: the nested named tuples of `layers.py`, and tuples of those."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from tfm_kernels.layers import Block, Linear, Norm, Norms, QueryScaling, Rope

ALIGNMENT = 16  # bytes; Triton compiles separately for pointers that are multiples of this
_FULL_PRECISION = (Norm, Norms, Rope, QueryScaling)


def map_spec(function: Callable[[Any], Any], spec: Any, leaf_types: tuple[type, ...] = ()) -> Any:
    """Return `spec` with `function` applied to each leaf: a value of `leaf_types`, or any non-tuple."""
    if not isinstance(spec, tuple) or isinstance(spec, leaf_types):
        return function(spec)
    fields = [map_spec(function, field, leaf_types) for field in spec]
    return tuple(fields) if type(spec) is tuple else type(spec)(*fields)


def find_parts[Part](spec: Any, cls: type[Part], skipped_types: tuple[type, ...] = ()) -> list[Part]:
    """Return the outermost instances of `cls` in `spec`, other than those inside `skipped_types`."""
    leaves: list[Any] = []
    map_spec(lambda leaf: leaves.append(leaf), spec, (cls, *skipped_types))
    return [leaf for leaf in leaves if isinstance(leaf, cls)]


def find_tensors(spec: Any) -> list[Tensor]:
    return find_parts(spec, Tensor)


def find_linear_weights(spec: Any) -> list[Tensor]:
    """Return the matrices that `cast` converts."""
    return [layer.weight for layer in find_parts(spec, Linear, _FULL_PRECISION)]


def cast[Spec](spec: Spec, dtype: torch.dtype) -> Spec:
    """Convert linear layers to `dtype`, as autocast does. Norms, frequencies and scalings keep their precision."""

    def convert(node: Any) -> Any:
        if isinstance(node, Block):  # an unchanged block keeps its identity, and so its registration
            is_unchanged = flatten_spec(node).linear_dtypes == {dtype}
            return node if is_unchanged else map_spec(convert, node, (Linear, *_FULL_PRECISION))
        if isinstance(node, Linear) and node.weight.dtype != dtype:
            return Linear(node.weight.to(dtype), None if node.bias is None else node.bias.to(dtype))
        return node

    return map_spec(convert, spec, (Block, Linear, *_FULL_PRECISION))


_format_layout = functools.lru_cache(1024)(repr)  # a string caches its hash, and a nested tuple does not


class FlatSpec:
    """A spec's tensors in a fixed order, and the metadata that a plan may depend on."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec
        self.is_registered = False
        self.buffers: dict[Hashable, Any] = {}  # reused by backends across calls; never assumed to hold current weights

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return find_tensors(self.spec)

    @functools.cached_property
    def addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self.tensors]

    @functools.cached_property
    def linear_dtypes(self) -> set[torch.dtype]:
        return {weight.dtype for weight in find_linear_weights(self.spec)}

    @functools.cached_property
    def layout(self) -> str:
        """Equal for two specs that differ only in the values and addresses of their tensors."""

        def get_leaf_layout(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            address = leaf.data_ptr()
            placement = leaf.device, address == 0, address % ALIGNMENT, self.addresses.index(address)
            return leaf.shape, leaf.stride(), leaf.dtype, *placement

        return _format_layout(map_spec(get_leaf_layout, self.spec))


# By `id(spec)`. Weak, because a weight can refer back to its model through a hook.
_registered: dict[int, weakref.ref[FlatSpec]] = {}


def register_spec(spec: object) -> FlatSpec:
    """Cache `flatten_spec(spec)` while the result is alive. Drop the result when a tensor's address changes."""
    flat = FlatSpec(spec)
    flat.is_registered = True
    _registered[id(spec)] = weakref.ref(flat, functools.partial(_registered.pop, id(spec)))
    return flat


def flatten_spec(spec: object) -> FlatSpec:
    reference = _registered.get(id(spec))
    return (reference and reference()) or FlatSpec(spec)
