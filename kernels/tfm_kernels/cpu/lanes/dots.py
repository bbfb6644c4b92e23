"""GEMV primitives with channels in the lanes, for too few tokens to fill a panel's lanes.

They read a few matrix rows in place and are memory-bound. Prefetching a little per iteration, in address order, is
fastest: prefetching in bursts, or across rows, loses a quarter of the bandwidth.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core import cgutils

from tfm_kernels.cpu.lanes.language import (
    FLOAT,
    FLOATS,
    INT8,
    INT64,
    Lanes,
    Panel,
    broadcast,
    offset_by,
    primitive,
    to_pointer,
)
from tfm_kernels.cpu.lanes.machine import LANES
from tfm_kernels.cpu.lanes.memory import emit_prefetch, emit_read, for_each_size, index_lanes
from tfm_kernels.cpu.lanes.transposes import emit_horizontal_sums
from tfm_kernels.cpu.lanes.values import emit_fma

CACHE_LINE = 64
GEMV_ROWS = 4
GEMV_TOKENS = LANES // GEMV_ROWS
_PARTIAL_SUMS = 4  # independent accumulators hide the FMA latency


def _clamp_indices(builder: Any, count: Any, length: int) -> list[Any]:
    """Return `range(length)` clamped to `count - 1`, so that no load is out of bounds."""
    last = builder.sub(count, INT64(1))
    return [builder.select(builder.icmp_signed("<", INT64(index), last), INT64(index), last) for index in range(length)]


class _Rows(NamedTuple):
    """The LLVM values that locate a matrix's rows."""

    base: Any
    row_offsets: list[Any]  # in bytes from `base`

    @classmethod
    def create(cls, builder: Any, matrix: Any, row_stride: Any, rows: Any, length: int) -> "_Rows":
        row_offsets = [builder.mul(row, row_stride) for row in _clamp_indices(builder, rows, length)]
        return cls(to_pointer(builder, matrix, INT8), row_offsets)

    def read(self, builder: Any, row: int, channel: Any, size: int) -> Any:
        column = offset_by(builder, self.base, builder.mul(channel, INT64(size)), INT8)
        return emit_read(builder, offset_by(builder, column, self.row_offsets[row], INT8), size, FLOATS)


def _emit_dots(
    builder: Any,
    rows: _Rows,
    element_bytes: Any,
    x: Any,
    vectors: Any,
    depth: Any,
    prefetch_fn: Callable[[Any, int], None],
) -> Any:
    """Return dot products in lane `vector * row_count + row`. Each iteration calls `prefetch_fn(channel, size)`."""
    row_count = len(rows.row_offsets)
    vector_indices = _clamp_indices(builder, vectors, LANES // row_count)
    accumulators = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(LANES)]
    for size in for_each_size(builder, element_bytes):
        with cgutils.for_range_slice(builder, INT64(0), depth, INT64(LANES)) as (channel, _):
            x_vectors = [builder.load(index_lanes(builder, x, index, channel), align=4) for index in vector_indices]
            for row in range(row_count):
                elements = rows.read(builder, row, channel, size)
                for slot, x_vector in zip(accumulators[row::row_count], x_vectors, strict=True):
                    builder.store(emit_fma(builder, elements, x_vector, builder.load(slot)), slot)
            prefetch_fn(channel, size)
    return emit_horizontal_sums(builder, [builder.load(slot) for slot in accumulators])


@primitive
def dot_weights(
    builder: Any,
    matrix: int,  # [rows, depth]
    row_stride: int,
    element_bytes: int,
    rows: int,
    x: Panel,  # [tokens, depth]
    tokens: int,
    depth: int,  # a multiple of LANES
    prefetch: int,  # the address from which to prefetch as many bytes as the call reads
) -> Lanes:
    """Return `GEMV_ROWS` by `GEMV_TOKENS` dot products, in lane `token * GEMV_ROWS + row`."""
    prefetch_base = to_pointer(builder, prefetch, INT8)

    def prefetch_fn(channel: Any, size: int) -> None:
        bytes_read = builder.mul(channel, INT64(size * GEMV_ROWS))
        for offset in range(0, GEMV_ROWS * LANES * size, CACHE_LINE):
            emit_prefetch(builder, offset_by(builder, prefetch_base, builder.add(bytes_read, INT64(offset)), INT8))

    weights = _Rows.create(builder, matrix, row_stride, rows, GEMV_ROWS)
    return _emit_dots(builder, weights, element_bytes, x, tokens, depth, prefetch_fn)


def _make_prefetcher(builder: Any, prefetch: Any, offsets: Any, prefetch_count: Any) -> Callable[..., None]:
    """Return an emitter of code that prefetches the next `prefetch_count` entries of the table `offsets`."""
    prefetch_base, cursor = to_pointer(builder, prefetch, INT8), cgutils.alloca_once_value(builder, offsets)

    def prefetch_fn(*_: Any) -> None:
        table = builder.load(cursor)
        with cgutils.for_range(builder, prefetch_count) as loop:
            offset = builder.load(builder.gep(to_pointer(builder, table, INT64), [loop.index]))
            emit_prefetch(builder, offset_by(builder, prefetch_base, offset, INT8))
        builder.store(builder.add(table, builder.mul(prefetch_count, INT64(8))), cursor)

    return prefetch_fn


@primitive
def dot_keys(
    builder: Any,
    matrix: int,  # [keys, depth]
    key_stride: int,
    element_bytes: int,
    keys: int,
    q: Panel,  # [1, depth]
    depth: int,  # a multiple of LANES
    prefetch: int,
    offsets: int,  # a table of byte offsets from `prefetch`
    prefetch_count: int,  # offsets per vector of `q`
) -> Lanes:
    """Return the dot products of `LANES` keys with one query."""
    rows = _Rows.create(builder, matrix, key_stride, keys, LANES)
    return _emit_dots(
        builder, rows, element_bytes, q, INT64(1), depth, _make_prefetcher(builder, prefetch, offsets, prefetch_count)
    )


@primitive
def accumulate_values(
    builder: Any,
    matrix: int,  # [keys, depth]
    key_stride: int,
    element_bytes: int,
    keys: int,
    probs: Panel,  # [LANES, queries]; zero from `keys` on
    queries: int,
    out: Panel,  # [queries, depth]
    depth: int,  # a multiple of LANES
    prefetch: int,
    offsets: int,  # a table of byte offsets from `prefetch`
    prefetch_count: int,  # offsets per vector of `out`
) -> None:
    """Compute `out += probs.T @ matrix` for `LANES` keys."""
    rows = _Rows.create(builder, matrix, key_stride, keys, LANES)
    prefetch_fn = _make_prefetcher(builder, prefetch, offsets, prefetch_count)
    for size in for_each_size(builder, element_bytes):
        with cgutils.for_range_slice(builder, INT64(0), depth, INT64(LANES)) as (channel, _):
            values = [rows.read(builder, key, channel, size) for key in range(LANES)]
            with cgutils.for_range(builder, queries) as query:
                sums = [FLOATS(None)] * _PARTIAL_SUMS
                for key, value in enumerate(values):
                    source = index_lanes(builder, probs, INT64(key), query.index)
                    prob = broadcast(builder, emit_read(builder, source, 4, FLOAT))
                    sums[key % _PARTIAL_SUMS] = emit_fma(builder, value, prob, sums[key % _PARTIAL_SUMS])
                total = builder.fadd(builder.fadd(sums[0], sums[1]), builder.fadd(sums[2], sums[3]))
                target = index_lanes(builder, out, query.index, channel)
                builder.store(builder.fadd(builder.load(target, align=4), total), target, align=4)
                prefetch_fn()
