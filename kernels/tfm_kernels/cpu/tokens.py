"""Loads and stores tokens between tensors and panels.

Token indices run over all sequences of a tensor, so a job may span several. A panel's last vector is padded with copies
of its last token.
"""

from tfm_kernels.cpu.arguments import TensorView, Workspace
from tfm_kernels.cpu.lanes import (
    LANES,
    Panel,
    gather_tile,
    get_address,
    inline,
    read_float,
    read_integer,
    read_scalar,
    routine,
    scatter_tile,
    slice_panel,
    write_float,
    write_integer,
    write_scalar,
)

PREFETCH_TOKENS = 32  # the token stride is too large for the hardware prefetcher


@inline
def get_sequence_address(tensor: TensorView, sequence: int) -> int:
    outer = sequence // tensor.inner_count
    return tensor.address + outer * tensor.outer_stride + (sequence - outer * tensor.inner_count) * tensor.inner_stride


@routine
def _write_addresses(tensor: TensorView, head: int, first_token: int, count: int, addresses: int) -> None:
    """Write the addresses of `LANES` tokens to `addresses`. Lanes from `count` on repeat the last one."""
    length, token_stride, head_offset = tensor.length, tensor.token_stride, head * tensor.head_stride
    sequence = first_token // length
    position = first_token - sequence * length
    address = get_sequence_address(tensor, sequence) + head_offset + position * token_stride
    for lane in range(LANES):
        write_integer(addresses, lane, address)
        if lane + 1 < count:
            position += 1
            address += token_stride
            if position == length:
                sequence += 1
                position = 0
                address = get_sequence_address(tensor, sequence) + head_offset


@inline
def _can_use_tiles(tensor: TensorView, channels: int) -> bool:
    return channels >= LANES and tensor.channel_stride == tensor.element_bytes


@routine
def load_tokens(
    tensor: TensorView, head: int, first_token: int, tokens: int, channels: int, out: Panel, workspace: Workspace
) -> None:
    addresses = get_address(workspace.addresses, 0, 0)
    channel_stride, element_bytes = tensor.channel_stride, tensor.element_bytes
    distance = PREFETCH_TOKENS * tensor.token_stride
    for token in range(0, tokens, LANES):
        _write_addresses(tensor, head, first_token + token, tokens - token, addresses)
        if _can_use_tiles(tensor, channels):
            for start in range(0, channels, LANES):
                channel = min(start, channels - LANES)  # the last tile may overlap the previous one
                gather_tile(
                    addresses, channel * channel_stride, distance, element_bytes, slice_panel(out, channel, token)
                )
            continue
        for channel in range(channels):
            for lane in range(LANES):
                value = read_scalar(read_integer(addresses, lane) + channel * channel_stride, element_bytes)
                write_float(get_address(out, channel, token), lane, value)


@routine
def store_tokens(
    tensor: TensorView, head: int, first_token: int, tokens: int, channels: int, x: Panel, workspace: Workspace
) -> None:
    addresses = get_address(workspace.addresses, 0, 0)
    channel_stride, element_bytes = tensor.channel_stride, tensor.element_bytes
    for token in range(0, tokens, LANES):
        _write_addresses(tensor, head, first_token + token, tokens - token, addresses)
        if _can_use_tiles(tensor, channels):
            for start in range(0, channels, LANES):
                channel = min(start, channels - LANES)
                scatter_tile(addresses, channel * channel_stride, element_bytes, slice_panel(x, channel, token))
            continue
        for channel in range(channels):
            for lane in range(min(LANES, tokens - token)):
                value = read_float(get_address(x, channel, token), lane)
                write_scalar(read_integer(addresses, lane) + channel * channel_stride, element_bytes, value)
