"""Converts the weights of a launch to its GEMM operands: cast to 16 bits, or split for fp32.

The conversion is repeated before each launch, into temporaries, so no copy is ever stale. One program owns a few rows
of every matrix.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from tfm_kernels.gpu.device.memory import ABSENT, load_tile, store_tile
from tfm_kernels.gpu.device.split import get_split_scale, split_terms
from tfm_kernels.gpu.launch import INTERPRETED, LinearArgument, launch, to_argument
from tfm_kernels.layers import Linear
from tfm_kernels.recorder import allocate_temporary

BLOCK_M = 128 if INTERPRETED else 4  # the interpreter's cost is per program
BLOCK_IN = tl.constexpr(256)


@triton.jit
def convert_rows(source_rows, rows, row_count, channel_stride, target, scales, WIDTH: tl.constexpr):
    """Cast the rows at the pointers `source_rows` into `target`. With `scales`, split them into its two halves."""
    row_mask = rows < row_count
    if scales is not ABSENT:
        magnitude = tl.zeros([rows.shape[0], BLOCK_IN], tl.float32)
        for offset in range(0, WIDTH, BLOCK_IN):
            channels = offset + tl.arange(0, BLOCK_IN)
            tile = load_tile(source_rows + channels[None, :] * channel_stride, row_mask, channels, WIDTH)
            magnitude = tl.maximum(magnitude, tl.abs(tile.to(tl.float32)))
        scale, reciprocal = get_split_scale(tl.max(magnitude, 1))
        tl.store(scales + rows, scale, row_mask)
    for offset in range(0, WIDTH, BLOCK_IN):
        channels = offset + tl.arange(0, BLOCK_IN)
        tile = load_tile(source_rows + channels[None, :] * channel_stride, row_mask, channels, WIDTH).to(tl.float32)
        ptrs = target + rows.to(tl.int64)[:, None] * WIDTH + channels[None, :]
        if scales is ABSENT:
            store_tile(ptrs, tile, row_mask, channels, WIDTH)
        else:
            high, low = split_terms(tile * reciprocal[:, None])
            store_tile(ptrs, high, row_mask, channels, WIDTH)
            store_tile(ptrs + tl.cast(row_count, tl.int64) * WIDTH, low, row_mask, channels, WIDTH)


@triton.jit
def _convert_weight(source, target, rows):
    source_rows = source + rows.to(tl.int64)[:, None] * target.inputs
    convert_rows(source_rows, rows, target.outputs, 1, target.weight, target.scale, target.inputs)


@triton.jit
def weights_kernel(sources, targets, BLOCK_M: tl.constexpr):
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    for index in tl.static_range(len(sources)):
        _convert_weight(sources[index], targets[index], rows)


def _allocate_operand(source: LinearArgument, dtype: torch.dtype) -> LinearArgument:
    weight = source.weight
    if dtype != torch.float32:
        return source._replace(weight=allocate_temporary(weight, weight.shape, dtype))
    terms = allocate_temporary(weight, (2, *weight.shape), torch.float16)
    return source._replace(weight=terms, scale=allocate_temporary(weight, weight.shape[:1], torch.float32))


def convert_weights(layers: Sequence[Linear | None], dtype: torch.dtype) -> list[Any]:
    """Return the kernel arguments of `layers` for GEMMs in `dtype`, in at most one launch."""
    sources = [to_argument(layer) for layer in layers]
    targets = {
        index: _allocate_operand(sources[index], dtype)
        for index, layer in enumerate(layers)
        if layer is not None and (dtype == torch.float32 or layer.weight.dtype != dtype)
    }
    if targets:
        weights = tuple(sources[index].weight for index in targets)
        launch(
            weights_kernel,
            triton.cdiv(max(map(len, weights)), BLOCK_M),
            weights[0].device,
            {},
            sources=weights,
            targets=(*targets.values(), ABSENT),
            BLOCK_M=BLOCK_M,
        )
    return [targets.get(index, source) for index, source in enumerate(sources)]
