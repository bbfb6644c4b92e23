"""Operations on `Lanes`. LLVM may not reassociate them, and only `maximum` and `minimum` can drop a NaN."""

import operator
from typing import Any

from llvmlite import ir
from numba.extending import lower_builtin, type_callable

from tfm_kernels.cpu.lanes.language import (
    FLOAT,
    FLOATS,
    INT16,
    INT32,
    INTEGERS,
    Lanes,
    broadcast,
    call,
    lanes_type,
    primitive,
    shuffle,
)
from tfm_kernels.cpu.lanes.machine import HAS_AVX512, HAS_BF16_DOT, LANES

_ALL_LANES, _CURRENT_ROUNDING = INT16(-1), INT32(4)  # the last arguments of AVX-512 intrinsics


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BF16_VECTOR = ir.VectorType(_Bfloat(), 2 * LANES)


def _define_operator(operators: tuple[Any, ...], instruction: str) -> None:
    def typer(left: Any, right: Any) -> Any:
        return lanes_type(lanes_type, lanes_type) if lanes_type in (left, right) else None

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments)

    for operation in operators:
        type_callable(operation)(lambda context: typer)
        lower_builtin(operation, lanes_type, lanes_type)(generate)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub, operator.isub), "fsub")
_define_operator((operator.mul, operator.imul), "fmul")
_define_operator((operator.truediv,), "fdiv")


def _emit_elementwise(builder: Any, name: str, *arguments: Any) -> Any:
    return call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, *arguments)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return _emit_elementwise(builder, "fmuladd", left, right, addend)


def emit_maximum(builder: Any, first: Any, second: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", first, second), first, second)


def emit_bf16_dot(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    """Emit `addend + left.low * right.low + left.high * right.high` for lanes of bf16 pairs."""
    operands = builder.bitcast(left, _BF16_VECTOR), builder.bitcast(right, _BF16_VECTOR)
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, addend, *operands)


@primitive
def splat(builder: Any, x: Lanes) -> Lanes:
    return x


@primitive
def fma(builder: Any, left: Lanes, right: Lanes, addend: Lanes) -> Lanes:
    return emit_fma(builder, left, right, addend)


@primitive
def maximum(builder: Any, bound: Lanes, x: Lanes) -> Lanes:
    """Propagate NaN from `x`, but not from `bound`."""
    return emit_maximum(builder, bound, x)


@primitive
def minimum(builder: Any, bound: Lanes, x: Lanes) -> Lanes:
    """Propagate NaN from `x`, but not from `bound`."""
    return builder.select(builder.fcmp_ordered("<", bound, x), bound, x)


@primitive
def select_positive(builder: Any, x: Lanes, if_positive: Lanes, otherwise: Lanes) -> Lanes:
    return builder.select(builder.fcmp_ordered(">", x, FLOATS(None)), if_positive, otherwise)


@primitive
def absolute(builder: Any, x: Lanes) -> Lanes:
    return _emit_elementwise(builder, "fabs", x)


@primitive
def sqrt(builder: Any, x: Lanes) -> Lanes:
    return _emit_elementwise(builder, "sqrt", x)


@primitive
def floor(builder: Any, x: Lanes) -> Lanes:
    return _emit_elementwise(builder, "floor", x)


@primitive
def log(builder: Any, x: float) -> float:
    return call(builder, "llvm.log.f32", FLOAT, x)


@primitive
def fract(builder: Any, x: Lanes) -> Lanes:
    """Return `x - floor(x)`."""
    if HAS_AVX512:
        round_down = INT32(9)
        return call(
            builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, round_down, x, _ALL_LANES, _CURRENT_ROUNDING
        )
    return builder.fsub(x, _emit_elementwise(builder, "floor", x))


@primitive
def scalef(builder: Any, x: Lanes, exponent: Lanes) -> Lanes:
    """Return `x * 2 ** floor(exponent)`, for exponents from -126 to 127."""
    if HAS_AVX512:
        return call(
            builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, x, exponent, x, _ALL_LANES, _CURRENT_ROUNDING
        )
    # Adding 2 ** 23 moves an integer into the low mantissa bits, and 127 is the exponent bias.
    biased = builder.fadd(_emit_elementwise(builder, "floor", exponent), FLOATS([2.0**23 + 127] * LANES))
    power = builder.shl(builder.bitcast(biased, INTEGERS), INTEGERS([23] * LANES))
    return builder.fmul(x, builder.bitcast(power, FLOATS))


@primitive
def mask_tail(builder: Any, x: Lanes, count: int) -> Lanes:
    """Return `x` with the lanes from `count` on set to zero."""
    limit = broadcast(builder, builder.trunc(count, INT32))
    return builder.select(builder.icmp_signed("<", INTEGERS(list(range(LANES))), limit), x, FLOATS(None))


def _convert_to_bf16(builder: Any, first: Any, second: Any, mask: list[int]) -> Any:
    if not HAS_BF16_DOT:
        return first  # unreachable: launchers never set `use_bf16` on this CPU
    halves = call(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _BF16_VECTOR, second, first)
    halves = builder.bitcast(halves, ir.VectorType(INT16, 2 * LANES))
    return builder.bitcast(shuffle(builder, halves, halves, mask), FLOATS)


@primitive
def interleave_bf16(builder: Any, low: Lanes, high: Lanes) -> Lanes:
    """Return the bf16 pair `(low[i], high[i])` in lane `i`."""
    return _convert_to_bf16(builder, low, high, [lane + half for lane in range(LANES) for half in (0, LANES)])


@primitive
def pack_bf16(builder: Any, first: Lanes, second: Lanes) -> Lanes:
    """Concatenate `first` and `second` as bf16, so each lane holds two adjacent values."""
    return _convert_to_bf16(builder, first, second, list(range(2 * LANES)))
