"""Transposes of `[LANES, LANES]` tiles, between a tensor's rows and a panel."""

from typing import Any

from tfm_kernels.cpu.lanes.language import FLOATS, INT8, INT64, Panel, primitive, shuffle, to_pointer
from tfm_kernels.cpu.lanes.machine import LANES
from tfm_kernels.cpu.lanes.memory import emit_prefetch, emit_reads, emit_writes, index_lanes

_BITS = [2**power for power in range(LANES.bit_length() - 1)]


def _butterfly(builder: Any, first: Any, second: Any, bit: int) -> tuple[Any, Any]:
    """Exchange `bit` of the lane index with the index of the vector (`first` or `second`)."""
    low_mask = [LANES + lane - bit if lane & bit else lane for lane in range(LANES)]
    high_mask = [source + bit for source in low_mask]
    return shuffle(builder, first, second, low_mask), shuffle(builder, first, second, high_mask)


def _transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    vectors = list(vectors)
    for bit in _BITS:
        for index in range(LANES):
            if not index & bit:
                vectors[index], vectors[index + bit] = _butterfly(builder, vectors[index], vectors[index + bit], bit)
    return vectors


def _load_addresses(builder: Any, addresses: Any, offset: Any) -> list[Any]:
    table = to_pointer(builder, addresses, INT64)
    return [builder.add(builder.load(builder.gep(table, [INT64(lane)])), offset) for lane in range(LANES)]


def _get_row_pointers(builder: Any, panel: Any) -> list[Any]:
    return [index_lanes(builder, panel, INT64(channel), INT64(0)) for channel in range(LANES)]


@primitive
def gather_tile(builder: Any, addresses: int, offset: int, distance: int, element_bytes: int, out: Panel) -> None:
    """Load the tile `offset` bytes after each token's address in `addresses`. Prefetch `distance` bytes ahead."""
    sources = _load_addresses(builder, addresses, offset)
    for source in sources:
        emit_prefetch(builder, to_pointer(builder, builder.add(source, distance), INT8))
    channels = _transpose(builder, emit_reads(builder, sources, element_bytes, FLOATS))
    for channel, target in zip(channels, _get_row_pointers(builder, out), strict=True):
        builder.store(channel, target, align=4)


@primitive
def scatter_tile(builder: Any, addresses: int, offset: int, element_bytes: int, x: Panel) -> None:
    """Invert `gather_tile`. Stores go last to first, so of tokens with the same address the first is kept."""
    tokens = _transpose(builder, [builder.load(source, align=4) for source in _get_row_pointers(builder, x)])
    emit_writes(builder, _load_addresses(builder, addresses, offset)[::-1], element_bytes, tokens[::-1])


@primitive
def transpose_tile(builder: Any, x: Panel, out: Panel) -> None:
    rows = _transpose(builder, [builder.load(source, align=4) for source in _get_row_pointers(builder, x)])
    for row, target in zip(rows, _get_row_pointers(builder, out), strict=True):
        builder.store(row, target, align=4)


def emit_horizontal_sums(builder: Any, vectors: list[Any]) -> Any:
    """Return a vector whose lane `i` is the horizontal sum of `vectors[i]`."""
    for bit in _BITS:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [builder.fadd(*_butterfly(builder, first, second, bit)) for first, second in pairs]
    return vectors[0]
