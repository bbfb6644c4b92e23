"""Stores a library's cached keys and values as the operands of 8-bit attention.

The cache keeps the library's classes. Its tensors become wrappers, which the library's own code reads as dense tensors.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tfm import engine
from tfm.engine import modes, routes, settings
from tfm_kernels.layers import DenseKV, EightBitKV, KVCache, decode_int8, decode_values

aten = torch.ops.aten

_FIELD_NAMES = ("codes", "scale", "offset")  # keys have no offset
_COPYING_OPS = {aten._pin_memory, aten._to_copy, aten.alias, aten.clone, aten.detach}


class EightBitTensor(Tensor):
    """Keys or values `[..., keys, heads, 64]`, or with `has_heads_first` `[..., heads, keys, 64]`.

    Moving, slicing and concatenating tables keep the 8 bits. Any other operation, and pickling, gets the dense values.
    """

    key_count: int
    has_heads_first: bool

    @staticmethod
    def __new__(cls: Any, fields: list[Tensor], key_count: int, dtype: torch.dtype, has_heads_first: bool) -> Any:
        *batch, _, heads, head_dim = fields[0].shape
        shape = (*batch, heads, key_count, head_dim) if has_heads_first else (*batch, key_count, heads, head_dim)
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=fields[0].device)
        vars(tensor).update(zip(_FIELD_NAMES, fields, strict=False))
        tensor.key_count, tensor.has_heads_first = key_count, has_heads_first
        return tensor

    @property
    def fields(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.__tensor_flatten__()[0]]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        return [name for name in _FIELD_NAMES if hasattr(self, name)], (self.dtype, self.has_heads_first)

    @staticmethod
    def __tensor_unflatten__(fields: dict[str, Tensor], options: tuple[Any, ...], shape: Any, _: Any) -> Tensor:
        dtype, has_heads_first = options
        return EightBitTensor(list(fields.values()), shape[-2 if has_heads_first else -3], dtype, has_heads_first)

    def to_dense(self, *_: Any, **__: Any) -> Tensor:
        match self.fields:
            case codes, scale, mean:
                dense = decode_values(codes, scale, mean, self.key_count, self.dtype)
            case codes, scale:
                dense = decode_int8(codes, scale, self.dtype)
        return (dense.transpose(-3, -2) if self.has_heads_first else dense).contiguous()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.to_dense().__reduce_ex__(protocol)

    def __deepcopy__(self, _: Any) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"EightBitTensor({self.to_dense()})"

    def _replace_fields(self, fields: Any, dtype: torch.dtype | None = None) -> Tensor:
        return EightBitTensor(list(fields), self.key_count, dtype or self.dtype, self.has_heads_first)

    def _run_on_fields(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Return `op(self, *args, **kwargs)` without decoding, or `NotImplemented`."""
        packet, dtype = op.overloadpacket, kwargs.get("dtype")
        if packet in (aten.to, aten.pin_memory):  # inference mode does not decompose these
            return op.decompose(self, *args, **kwargs)
        if packet in (aten.is_pinned, aten.record_stream):
            results = [op(field, *args, **kwargs) for field in self.fields]
            return results[0]
        is_copy = packet in _COPYING_OPS and (dtype is None or dtype.is_floating_point)
        if is_copy or (packet is aten.slice and self.ndim > 3 and args[:1] in ((), (0,))):
            options = {name: value for name, value in kwargs.items() if name not in ("dtype", "memory_format")}
            return self._replace_fields([op(field, *args, **options) for field in self.fields], dtype)
        return NotImplemented

    def _can_concatenate(self, other: Tensor) -> bool:
        has_layout = isinstance(other, EightBitTensor) and other.__tensor_flatten__() == self.__tensor_flatten__()
        return has_layout and self.ndim > 3 and other.shape[1:] == self.shape[1:]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op is aten.cat.default and args[1:] in ((), (0,)):
            first, *others = tensors = args[0]
            if isinstance(first, cls) and all(map(first._can_concatenate, others)):
                return first._replace_fields(map(torch.cat, zip(*(x.fields for x in tensors), strict=True)))
        is_first = bool(args) and isinstance(args[0], cls)
        # A view must be an inference tensor exactly if its base is.
        with torch._C._InferenceMode(args[0].is_inference()) if is_first and op.is_view else nullcontext():
            if is_first and (result := args[0]._run_on_fields(op, args[1:], kwargs)) is not NotImplemented:
                return result
            if (is_first and op._schema.is_mutable) or isinstance(kwargs.get("out"), cls):
                raise RuntimeError(f"{op} cannot modify a cache that tfm.attention_precision('int8') stored in 8 bits")
            args, kwargs = pytree.tree_map_only(cls, cls.to_dense, (args, kwargs))
            return op(*args, **kwargs)


def read_entry(key: Tensor, value: Tensor, has_heads_first: bool = False) -> KVCache:
    """Return a library's cached `key` and `value` in the layout of the kernels."""
    if isinstance(key, EightBitTensor) and isinstance(value, EightBitTensor):
        (key_codes, key_scale), (value_codes, value_scale, value_mean) = key.fields, value.fields
        return EightBitKV(key_codes, value_codes, key_scale, value_scale, value_mean)
    return DenseKV(key.transpose(-3, -2), value.transpose(-3, -2)) if has_heads_first else DenseKV(key, value)


def is_requested() -> bool:
    return settings.get_attention_precision() == "int8" and not (torch.compiler.is_compiling() or modes.is_traced())


def quantize_entry(kv: DenseKV, has_heads_first: bool = False) -> tuple[Tensor, Tensor] | None:
    """Return the key and value to store in place of `kv`, or None if attention to `kv` is exact."""
    device, dtype = kv.key.device, kv.key.dtype
    route = routes.find_route(device, dtype, gradients=modes.needs_gradients(*kv), inputs=kv)
    stored = modes.without_gradients_or_autocast(engine.create_backend(route, device, dtype).quantize_kv)(kv)
    if not isinstance(stored, EightBitKV):
        return None
    options = kv.length, dtype, has_heads_first
    key = EightBitTensor([stored.key, stored.key_scale], *options)
    return key, EightBitTensor([stored.value, stored.value_scale, stored.value_mean], *options)
