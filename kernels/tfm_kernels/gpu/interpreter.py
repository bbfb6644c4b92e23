"""Patches to Triton's interpreter, applied only under `TRITON_INTERPRET=1`. They use its private names."""

from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle


def _upcast(handle: Any) -> Any:
    """Upcast bf16, which the interpreter stores, and would multiply, as raw 16-bit integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return Handle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _round_to_bfloat16(values: Any) -> Any:
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return Handle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _patch_bfloat16() -> None:
    """Patch dots, casts and constants. The kernels do no other 16-bit arithmetic."""
    dot, cast = Builder.create_dot, Builder.cast_impl

    def cast_rounded(builder: Any, source: Any, dtype: Any) -> Any:
        if dtype.scalar == tl.bfloat16:
            return _round_to_bfloat16(_upcast(source).data)
        return cast(builder, _upcast(source), dtype)

    Builder.create_dot = lambda builder, left, right, *args: dot(builder, _upcast(left), _upcast(right), *args)
    Builder.cast_impl = cast_rounded
    Builder.get_bf16 = lambda builder, value: _round_to_bfloat16([value])


def _patch_loop_bounds() -> None:
    """Triton 3.6 calls `int()` on a one-element array, which NumPy 2.4 rejects."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index(tensor: Any, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_index


def _patch_launches() -> None:
    """Overflow silently, as a GPU does, and patch the language once per launch instead of per device function."""
    run, patch_language = interpreter.GridExecutor.__call__, interpreter._patch_lang
    scopes: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch_language(function)
        return scopes[function.__module__]

    def run_silently(executor: Any, *arguments: Any, **keywords: Any) -> None:
        try:
            with np.errstate(all="ignore"):
                run(executor, *arguments, **keywords)
        finally:
            scopes.clear()

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = run_silently


def _memoize_types() -> None:
    """Every operation builds its result's type and shape from scratch, which takes a quarter of the time."""
    init_type, init_tensor = tl.block_type.__init__, tl.tensor.__init__
    types: dict[Any, dict[str, Any]] = {}
    tensors: dict[str, dict[str, Any]] = {}

    def init_type_once(self: Any, element_ty: Any, shape: Any) -> None:
        key = element_ty.name, *[getattr(size, "value", size) for size in getattr(shape, "values", shape)]
        if key not in types:
            init_type(self, element_ty, shape)
            types[key] = vars(self).copy()
        self.__dict__ = types[key].copy()

    def init_tensor_once(self: Any, handle: Any, type: Any) -> None:
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self).copy()
        self.__dict__ = tensors[type.name] | {"handle": handle}

    tl.block_type.__init__, tl.tensor.__init__ = init_type_once, init_tensor_once
    get_numpy_dtype, numpy_dtypes = interpreter._get_np_dtype, {}  # type: ignore[var-annotated]
    interpreter._get_np_dtype = lambda x: (
        numpy_dtypes.get(x.name) or numpy_dtypes.setdefault(x.name, get_numpy_dtype(x))
    )


def apply_patches() -> None:
    _memoize_types()
    _patch_bfloat16()
    _patch_loop_bounds()
    _patch_launches()
    # The original erf makes one Python call per element.
    Builder.create_erf = lambda builder, x: Handle(torch.tensor(x.data).erf().numpy(), x.dtype.scalar)
