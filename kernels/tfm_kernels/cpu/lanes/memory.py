"""Raw memory access. `panel[channel, token]` loads or stores the `Lanes` that start at that index.

Only the launchers check bounds.
"""

import operator
from collections.abc import Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from tfm_kernels.cpu.lanes.language import (
    FLOAT,
    FLOATS,
    INT8,
    INT16,
    INT32,
    INT64,
    Lanes,
    Panel,
    call,
    emit_word_pair,
    lanes_type,
    offset_by,
    panel_type,
    primitive,
    to_pointer,
)

_INDEX = types.UniTuple(types.int64, 2)


def _get_panel_offset(builder: Any, panel: Any, channel: Any, token: Any) -> Any:
    return builder.add(builder.mul(channel, builder.extract_value(panel, 1)), builder.mul(token, INT64(4)))


def index_lanes(builder: Any, panel: Any, channel: Any, token: Any) -> Any:
    base = to_pointer(builder, builder.extract_value(panel, 0), INT8)
    return offset_by(builder, base, _get_panel_offset(builder, panel, channel, token), FLOATS)


def _index_panel(builder: Any, panel: Any, index: Any) -> Any:
    return index_lanes(builder, panel, builder.extract_value(index, 0), builder.extract_value(index, 1))


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    return lambda panel, index: lanes_type(panel_type, _INDEX) if panel == panel_type else None


@lower_builtin(operator.getitem, panel_type, _INDEX)
def _read(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.load(_index_panel(builder, *arguments), align=4)


@type_callable(operator.setitem)
def _type_write(context: Any) -> Any:
    return lambda panel, index, value: types.none(panel_type, _INDEX, lanes_type) if panel == panel_type else None


@lower_builtin(operator.setitem, panel_type, _INDEX, lanes_type)
def _write(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    panel, index, value = arguments
    builder.store(value, _index_panel(builder, panel, index), align=4)
    return context.get_dummy_value()


@primitive
def get_address(builder: Any, panel: Panel, channel: int, token: int) -> int:
    return builder.add(builder.extract_value(panel, 0), _get_panel_offset(builder, panel, channel, token))


@primitive
def slice_panel(builder: Any, panel: Panel, channel: int, token: int) -> Panel:
    """Return the view `panel[channel:, token:]`."""
    address = builder.add(builder.extract_value(panel, 0), _get_panel_offset(builder, panel, channel, token))
    return builder.insert_value(panel, address, 0)


def _get_element_pointer(builder: Any, address: Any, index: Any, value_type: Any) -> Any:
    return builder.gep(to_pointer(builder, address, value_type), [index])


@primitive
def read_float(builder: Any, address: int, index: int) -> float:
    return builder.load(_get_element_pointer(builder, address, index, FLOAT))


@primitive
def write_float(builder: Any, address: int, index: int, value: float) -> None:
    builder.store(value, _get_element_pointer(builder, address, index, FLOAT))


@primitive
def read_integer(builder: Any, address: int, index: int) -> int:
    return builder.load(_get_element_pointer(builder, address, index, INT64), align=1)


@primitive
def read_byte(builder: Any, address: int, index: int) -> int:
    return builder.zext(builder.load(_get_element_pointer(builder, address, index, INT8)), INT64)


@primitive
def write_integer(builder: Any, address: int, index: int, value: int) -> None:
    builder.store(value, _get_element_pointer(builder, address, index, INT64))


def _get_type_like(value: Any, element: Any) -> Any:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def _bf16_to_fp32(builder: Any, halves: Any) -> Any:
    words = _get_type_like(halves, INT32)
    return builder.bitcast(builder.shl(builder.zext(halves, words), words(16)), _get_type_like(halves, FLOAT))


def _fp32_to_bf16(builder: Any, floats: Any) -> Any:
    """Round an fp32 scalar or vector to the nearest bf16, with ties to even. NaN is preserved."""
    words = _get_type_like(floats, INT32)
    bits = builder.bitcast(floats, words)
    is_odd = builder.and_(builder.lshr(bits, words(16)), words(1))
    rounded = builder.lshr(builder.add(bits, builder.add(is_odd, words(0x7FFF))), words(16))
    rounded = builder.select(builder.fcmp_unordered("uno", floats, floats), words(0x7FC0), rounded)
    return builder.trunc(rounded, _get_type_like(floats, INT16))


ELEMENT_BYTES = (4, 2, 1)  # fp32, bf16 and int8


def emit_read(builder: Any, source: Any, element_bytes: int, value_type: Any) -> Any:
    """Load an fp32 scalar or vector of `value_type` from `source`, converting from `element_bytes`."""
    element = {4: FLOAT, 2: INT16, 1: INT8}[element_bytes]
    loaded = builder.load(
        builder.bitcast(source, _get_type_like(value_type(None), element).as_pointer()), align=element_bytes
    )
    if element_bytes == 1:
        return builder.sitofp(loaded, value_type)
    return _bf16_to_fp32(builder, loaded) if element_bytes == 2 else loaded


def for_each_size(builder: Any, element_bytes: Any) -> Iterator[int]:
    """Emit a switch on `element_bytes`. The caller's loop body emits the case for each yielded size."""
    end = builder.append_basic_block()
    switch = builder.switch(element_bytes, builder.append_basic_block())
    for size in ELEMENT_BYTES:
        case = switch.default if size == 4 else builder.append_basic_block()
        if size != 4:
            switch.add_case(INT64(size), case)
        builder.position_at_end(case)
        yield size
        builder.branch(end)
    builder.position_at_end(end)


def emit_reads(builder: Any, addresses: list[Any], element_bytes: Any, value_type: Any) -> list[Any]:
    """Apply `emit_read` to each address, with `element_bytes` known only at run time."""
    slots = [cgutils.alloca_once(builder, value_type) for _ in addresses]
    for size in for_each_size(builder, element_bytes):
        for slot, address in zip(slots, addresses, strict=True):
            builder.store(emit_read(builder, to_pointer(builder, address, INT8), size, value_type), slot)
    return [builder.load(slot) for slot in slots]


def emit_writes(builder: Any, addresses: list[Any], element_bytes: Any, values: list[Any]) -> None:
    with builder.if_else(builder.icmp_signed("==", element_bytes, INT64(4))) as (as_float, as_bf16):
        with as_float:
            for value, address in zip(values, addresses, strict=True):
                builder.store(value, to_pointer(builder, address, value.type), align=4)
        with as_bf16:
            for value, address in zip(values, addresses, strict=True):
                builder.store(
                    _fp32_to_bf16(builder, value), to_pointer(builder, address, _get_type_like(value, INT16)), align=2
                )


@primitive
def read_scalar(builder: Any, address: int, element_bytes: int) -> float:
    return emit_reads(builder, [address], element_bytes, FLOAT)[0]


@primitive
def read_lanes(builder: Any, address: int, element_bytes: int) -> Lanes:
    return emit_reads(builder, [address], element_bytes, FLOATS)[0]


@primitive
def write_scalar(builder: Any, address: int, element_bytes: int, value: float) -> None:
    emit_writes(builder, [address], element_bytes, [value])


@primitive
def make_panel(builder: Any, address: int, channel_stride: int) -> Panel:
    """Return a panel whose channels are the fp32 rows at `address`."""
    return emit_word_pair(builder, address, channel_stride)


@primitive
def allocate_stack(builder: Any, n_bytes: int) -> int:
    """Allocate until the routine returns. For threads that share a job, and so have no scratch of their own."""
    buffer = builder.alloca(INT8, n_bytes)
    buffer.align = 64
    return builder.ptrtoint(buffer, INT64)


def emit_prefetch(builder: Any, target: Any) -> None:
    """A prefetch never faults, so `target` may be out of bounds."""
    read_access, max_locality, data_cache = INT32(0), INT32(3), INT32(1)
    target = builder.bitcast(target, INT8.as_pointer())
    call(builder, "llvm.prefetch.p0", ir.VoidType(), target, read_access, max_locality, data_cache)
