"""Numba extensions for the kernels: types and compilation decorators.

Three decorators take a function's types from its annotations:

- a `primitive` emits LLVM instructions at the call site;
- an `inline` function is Python that is inlined into its callers;
- a `routine` is Python that is compiled once, cached on disk, and called by symbol.

Without routines, Numba would optimize a copy of each function in every direct and indirect caller.

An annotation is `int` (also for addresses), `float`, `bool`, `Lanes`, `Panel`, or a named tuple as in `arguments.py`.
"""

import functools
import hashlib
import inspect
import logging
from collections.abc import Callable
from typing import Annotated, Any, get_args

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import lower_builtin, lower_cast, lower_getattr_generic, models, register_model

from tfm_kernels import get_source_version
from tfm_kernels.cpu.lanes.disk_cache import compile_cached
from tfm_kernels.cpu.lanes.machine import FEATURES, LANES

FLOAT, INT8, INT16, INT32, INT64 = ir.FloatType(), ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTEGERS = ir.VectorType(FLOAT, LANES), ir.VectorType(INT32, LANES)
WORD_PAIR = ir.LiteralStructType([INT64, INT64])


class _LanesType(types.Type):
    """A vector of `LANES` fp32 values. Scalar operands are broadcast."""

    def can_convert_from(self, typing_context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.Number) else None


class _PanelType(types.Type):
    """`[channels, tokens]` of 32-bit words: an address and a channel stride in bytes."""


class _StructType(types.Type):
    """A named tuple packed into 8-byte words. Holds their address and that of the thread's scratch."""

    def __init__(self, layout: Any) -> None:
        self.layout = layout
        super().__init__(layout.__name__)

    @property
    def key(self) -> Any:
        return self.layout


lanes_type, panel_type = _LanesType("Lanes"), _PanelType("Panel")
Lanes = Annotated[Any, lanes_type]
Panel = Annotated[Any, panel_type]

register_model(_LanesType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, FLOATS))
register_model(_PanelType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, WORD_PAIR))
register_model(_StructType)(lambda manager, value_type: models.PrimitiveModel(manager, value_type, WORD_PAIR))

_SIMPLE_TYPES = {int: types.int64, float: types.float32, bool: types.boolean, None: types.none}


def _get_numba_type(annotation: Any) -> Any:
    if annotation in _SIMPLE_TYPES:
        return _SIMPLE_TYPES[annotation]
    return _StructType(annotation) if hasattr(annotation, "_fields") else get_args(annotation)[1]


def _get_signature(function: Callable[..., Any]) -> Any:
    annotations = dict(function.__annotations__)
    annotations.pop("builder", None)
    return_type = _get_numba_type(annotations.pop("return"))
    return return_type(*map(_get_numba_type, annotations.values()))


def emit_word_pair(builder: Any, first: Any, second: Any) -> Any:
    return builder.insert_value(builder.insert_value(WORD_PAIR(None), first, 0), second, 1)


def broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(None), scalar, INT32(0))
    return builder.shuffle_vector(vector, vector, INTEGERS(None))


def shuffle(builder: Any, first: Any, second: Any, mask: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(INT32, len(mask))(mask))


def call(builder: Any, name: str, return_type: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def to_pointer(builder: Any, address: Any, pointee: Any) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


def offset_by(builder: Any, base: Any, n_bytes: Any, pointee: Any) -> Any:
    """Return a pointer `n_bytes` after `base`. LLVM optimizes a GEP better than integer addition."""
    address = builder.gep(builder.bitcast(base, INT8.as_pointer()), [n_bytes])
    return builder.bitcast(address, pointee.as_pointer())


@lower_cast(types.Number, _LanesType)
def _cast_to_lanes(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return broadcast(builder, context.cast(builder, value, source, types.float32))


@functools.cache
def _get_word_offsets(layout: Any) -> dict[str, int]:
    """Return each field's offset in words, and the total size under the key ""."""
    offsets, words = {}, 0
    for name, annotation in layout.__annotations__.items():
        offsets[name] = words
        words += count_words(annotation)
    return offsets | {"": words}


def count_words(annotation: Any) -> int:
    if hasattr(annotation, "_fields"):
        return _get_word_offsets(annotation)[""]
    return 2 if annotation == Panel else 1


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct: _StructType, name: str) -> Any:
        return _get_numba_type(struct.layout.__annotations__[name])


@lower_getattr_generic(_StructType)
def _read_field(context: Any, builder: Any, struct: _StructType, value: Any, name: str) -> Any:
    annotation, scratch = struct.layout.__annotations__[name], builder.extract_value(value, 1)
    address = builder.add(builder.extract_value(value, 0), INT64(8 * _get_word_offsets(struct.layout)[name]))
    if hasattr(annotation, "_fields"):
        return emit_word_pair(builder, address, scratch)
    if annotation is float:
        return builder.load(to_pointer(builder, address, FLOAT))
    first = to_pointer(builder, address, INT64)
    word = builder.load(first)
    if annotation == Panel:  # its first word is an offset into the thread's scratch
        return emit_word_pair(builder, builder.add(scratch, word), builder.load(builder.gep(first, [INT64(1)])))
    return builder.icmp_unsigned("!=", word, INT64(0)) if annotation is bool else word


def _declare(prototype: Callable[..., Any], generate: Callable[..., Any]) -> Any:
    """Return a stub that compiled code calls with the parameters of `prototype`, by position or keyword."""
    parameters = [x for x in inspect.signature(prototype).parameters.values() if x.name != "builder"]
    signature = _get_signature(prototype).replace(pysig=inspect.Signature(parameters))

    @functools.wraps(prototype)
    def stub(*arguments: Any) -> None:
        raise TypeError(f"{prototype.__name__} runs only inside a kernel")

    class Typing(AbstractTemplate):
        key = stub

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return signature

    infer_global(stub, types.Function(Typing))
    lower_builtin(stub, *signature.args)(generate)
    return stub


def primitive(emit: Callable[..., Any]) -> Any:
    """Declare an intrinsic. `emit` takes an LLVM builder, then the LLVM value of each argument."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(builder, *arguments)
        return context.get_dummy_value() if result is None else result

    return _declare(emit, generate)


_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "_nrt": False}


def inline(function: Callable[..., Any]) -> Any:
    return numba.njit(function, forceinline=True, no_cfunc_wrapper=True, **_OPTIONS)


# Numba's cache tracks only the file that defines a function, so every routine's symbol includes this hash.
VERSION = hashlib.sha256(f"{get_source_version('cpu')} {FEATURES} {LANES}".encode()).hexdigest()[:12]


@functools.cache
def _log_compilation() -> None:
    message = "tfm is compiling CPU kernels, which takes some seconds. Later processes load them from disk."
    logging.getLogger("tfm.compilation").warning(message)


def routine(function: Callable[..., Any]) -> Any:
    """Compile `function` now. The result's `address` is that of a C function with the same parameters."""
    symbol = function.__qualname__ = f"tfm_{function.__name__}_{VERSION}"
    compiled = compile_cached(
        function, lambda cache: numba.cfunc(_get_signature(function), cache=cache, **_OPTIONS)(function)
    )
    if not compiled.cache_hits:
        _log_compilation()
    binding.add_symbol(symbol, compiled.address)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call(builder, symbol, context.get_value_type(signature.return_type), *arguments)

    stub = _declare(function, generate)
    stub.compiled, stub.address, stub.symbol = compiled, compiled.address, symbol
    return stub
