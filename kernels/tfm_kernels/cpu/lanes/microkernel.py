"""The GEMM microkernel: broadcasts the elements of a few matrix rows against a few vectors of tokens."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from tfm_kernels.cpu.lanes.language import (
    FLOAT,
    FLOATS,
    INT8,
    INT64,
    Panel,
    broadcast,
    offset_by,
    primitive,
    to_pointer,
)
from tfm_kernels.cpu.lanes.machine import GEMM_VECTORS, HAS_BF16_DOT, LANES
from tfm_kernels.cpu.lanes.memory import emit_prefetch, index_lanes
from tfm_kernels.cpu.lanes.values import emit_bf16_dot, emit_fma, emit_maximum


class _Operands(NamedTuple):
    """The LLVM values of `multiply_rows`'s arguments."""

    x: Any
    depth: Any
    matrix: Any
    row_stride: Any
    depth_stride: Any
    out: Any
    bias: Any
    beta: Any
    out_max: Any
    prefetch: Any
    prefetch_stride: Any


def _get_tile_heights(vectors: int) -> tuple[int, ...]:
    """Return the register tile heights: the largest that fits, then those for the remainder."""
    return (6, 4, 2, 1) if vectors == GEMM_VECTORS else (8, 4, 2, 1)


def _get_vector_pointer(builder: Any, address: Any, vector: int) -> Any:
    return builder.gep(to_pointer(builder, address, FLOATS), [INT64(vector)])


def _emit_mainloop(builder: Any, operands: _Operands, rows: int, vectors: int, multiply_add: Any) -> list[list[Any]]:
    """Return `[rows][vectors]` accumulators, which LLVM promotes to registers."""
    accumulators = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(vectors)] for _ in range(rows)]
    matrix = to_pointer(builder, operands.matrix, INT8)
    prefetch_base = to_pointer(builder, operands.prefetch, INT8)
    prefetch_bytes = builder.mul(operands.prefetch_stride, INT64(rows))
    with cgutils.for_range(builder, operands.depth) as loop:
        tokens = [index_lanes(builder, operands.x, loop.index, INT64(vector * LANES)) for vector in range(vectors)]
        tokens = [builder.load(source, align=4) for source in tokens]
        column = offset_by(builder, matrix, builder.mul(loop.index, operands.depth_stride), INT8)
        for row in range(rows):
            element = builder.load(
                offset_by(builder, column, builder.mul(operands.row_stride, INT64(row)), FLOAT), align=2
            )
            element = broadcast(builder, element)
            for slot, token in zip(accumulators[row], tokens, strict=True):
                builder.store(multiply_add(builder, token, element, builder.load(slot)), slot)
        # Weights miss L2, in more streams than the hardware prefetcher tracks, so prefetch the next rows.
        emit_prefetch(builder, offset_by(builder, prefetch_base, builder.mul(loop.index, prefetch_bytes), INT8))
    return accumulators


def _emit_epilogue(builder: Any, operands: _Operands, accumulators: list[list[Any]]) -> None:
    entries = [(row, vector, slot) for row, slots in enumerate(accumulators) for vector, slot in enumerate(slots)]

    def get_out_pointer(row: int, vector: int) -> Any:
        return index_lanes(builder, operands.out, INT64(row), INT64(vector * LANES))

    def if_non_null(address: Any) -> Any:
        return builder.if_then(builder.icmp_unsigned("!=", address, INT64(0)))

    with if_non_null(operands.bias):
        for row, _, slot in entries:
            bias = builder.load(builder.gep(to_pointer(builder, operands.bias, FLOAT), [INT64(row)]))
            builder.store(builder.fadd(builder.load(slot), broadcast(builder, bias)), slot)
    with if_non_null(operands.beta):
        for row, vector, slot in entries:
            beta = builder.load(_get_vector_pointer(builder, operands.beta, vector), align=4)
            previous = builder.load(get_out_pointer(row, vector), align=4)
            builder.store(emit_fma(builder, previous, beta, builder.load(slot)), slot)
    for row, vector, slot in entries:
        builder.store(builder.load(slot), get_out_pointer(row, vector), align=4)
    with if_non_null(operands.out_max):
        for vector, slots in enumerate(zip(*accumulators, strict=True)):
            out_max = builder.load(_get_vector_pointer(builder, operands.out_max, vector), align=4)
            for slot in slots:
                out_max = emit_maximum(builder, builder.load(slot), out_max)
            builder.store(out_max, _get_vector_pointer(builder, operands.out_max, vector), align=4)


def _emit_rows(
    builder: Any, operands: _Operands, max_rows: Any, vectors: int, multiply_add: Any, row_count: Any
) -> None:
    """Emit the largest register tile that fits `max_rows`, and store its height in `row_count`."""
    end = builder.append_basic_block()
    for rows in _get_tile_heights(vectors):
        fits = builder.icmp_signed(">=", max_rows, INT64(rows))
        if rows == 6:  # 4 + 4 rows are faster than 6 + 2
            fits = builder.and_(fits, builder.icmp_signed("!=", max_rows, INT64(8)))
        with builder.if_then(fits):
            _emit_epilogue(builder, operands, _emit_mainloop(builder, operands, rows, vectors, multiply_add))
            builder.store(INT64(rows), row_count)
            builder.branch(end)
    builder.branch(end)
    builder.position_at_end(end)


@primitive
def multiply_rows(
    builder: Any,
    x: Panel,  # [depth, tokens]
    vectors: int,  # of tokens, from 1 to GEMM_VECTORS
    depth: int,
    use_bf16: bool,  # each word of `x` and `matrix` is a bf16 pair
    matrix: int,  # [rows, depth], with strides in bytes
    row_stride: int,
    depth_stride: int,
    rows: int,
    out: Panel,  # [rows, tokens]
    bias: int,  # [rows], or 0
    beta: int,  # [tokens], or 0 to overwrite `out`
    out_max: int,  # [tokens], or 0: the running maximum of `out` over rows
    prefetch: int,  # the address to prefetch from
    prefetch_stride: int,  # bytes to prefetch per word of `matrix`
) -> int:
    """Compute `out = out * beta + matrix @ x + bias` for one register tile, and return its row count."""
    operands = _Operands(
        x, depth, matrix, row_stride, depth_stride, out, bias, beta, out_max, prefetch, prefetch_stride
    )
    row_count = cgutils.alloca_once_value(builder, INT64(0))
    instructions = {False: emit_fma, True: emit_bf16_dot} if HAS_BF16_DOT else {False: emit_fma}
    for is_bf16, multiply_add in instructions.items():
        for count in range(1, GEMM_VECTORS + 1):
            is_selected = builder.icmp_unsigned("==", use_bf16, ir.IntType(1)(is_bf16))
            with builder.if_then(builder.and_(is_selected, builder.icmp_signed("==", vectors, INT64(count)))):
                _emit_rows(builder, operands, rows, count, multiply_add, row_count)
    return builder.load(row_count)
