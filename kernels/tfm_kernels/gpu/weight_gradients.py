"""Sums a backward step's weight gradients over its tokens.

One program owns a split of the tokens, and either a tile of one matrix or all vectors. Each split has its own copy of
the gradients, so no addition is atomic.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tfm_kernels import layers
from tfm_kernels.gpu.device.memory import ABSENT, get_token_ptrs, load_tile
from tfm_kernels.gpu.launch import launch
from tfm_kernels.gradients import locate_weights

MAX_SPLIT_COUNT = 32  # with a block's five or more tiles, that fills an H100
SPLIT_ALIGNMENT = 256  # tokens; a multiple of every tile's
TILE = tl.constexpr(128)
BLOCK_TOKENS = tl.constexpr(32)

Product = tuple[layers.Linear, Any, Any]  # a layer, the gradients of its outputs, and its inputs


class Matrix(NamedTuple):
    grad: Any  # [..., tokens, outputs]
    x: Any  # [..., tokens, inputs]
    outputs: tl.constexpr
    inputs: tl.constexpr
    offset: tl.constexpr  # in a row of `sums`
    first_tile: tl.constexpr
    end_tile: tl.constexpr


class Vector(NamedTuple):
    partial_offset: tl.constexpr
    offset: tl.constexpr
    size: tl.constexpr


@triton.jit
def _sum_matrix(matrix, tile, sums, start, end, inner_batches, length):
    input_tiles = tl.cdiv(matrix.inputs, TILE)
    outputs, inputs = tile // input_tiles * TILE + tl.arange(0, TILE), tile % input_tiles * TILE + tl.arange(0, TILE)
    accumulator = tl.zeros([TILE, TILE], tl.float32)
    for offset in range(start, end, BLOCK_TOKENS):
        tokens = offset + tl.arange(0, BLOCK_TOKENS)
        grad_ptrs = get_token_ptrs(matrix.grad, tokens, inner_batches, length, outputs)
        grad = load_tile(grad_ptrs, tokens < end, outputs, matrix.outputs)
        x_ptrs = get_token_ptrs(matrix.x, tokens, inner_batches, length, inputs)
        x = load_tile(x_ptrs, tokens < end, inputs, matrix.inputs)
        accumulator = tl.dot(tl.trans(grad), x, accumulator)
    mask = (outputs < matrix.outputs)[:, None] & (inputs < matrix.inputs)[None, :]
    tl.store(sums + matrix.offset + outputs[:, None] * matrix.inputs + inputs[None, :], accumulator, mask)


@triton.jit
def _sum_vector(vector, partials, sums, first_row, end_row, PARTIAL_COUNT: tl.constexpr):
    for first_channel in range(0, vector.size, TILE):
        channels = first_channel + tl.arange(0, TILE)
        accumulator = tl.zeros([BLOCK_TOKENS, TILE], tl.float32)
        for offset in range(first_row, end_row, BLOCK_TOKENS):
            rows = offset + tl.arange(0, BLOCK_TOKENS)
            ptrs = partials + rows.to(tl.int64)[:, None] * PARTIAL_COUNT + vector.partial_offset + channels[None, :]
            accumulator += load_tile(ptrs, rows < end_row, channels, vector.size)
        tl.store(sums + vector.offset + channels, tl.sum(accumulator, 0), channels < vector.size)


@triton.jit(do_not_specialize=["inner_batches", "length", "token_count", "split_tokens"])
def weight_grad_kernel(
    matrices, vectors, partials, sums, inner_batches, length, token_count, split_tokens,
    TILES: tl.constexpr, SUM_COUNT: tl.constexpr, PARTIAL_COUNT: tl.constexpr, PARTIAL_TOKENS: tl.constexpr,
):  # fmt: skip
    split, tile = tl.program_id(0) // (TILES + 1), tl.program_id(0) % (TILES + 1)
    start = split.to(token_count.dtype) * split_tokens
    end = tl.minimum(start + split_tokens, token_count)
    sums += split.to(tl.int64) * SUM_COUNT
    for index in tl.static_range(len(matrices) - 1):
        if (tile >= matrices[index].first_tile) & (tile < matrices[index].end_tile):
            _sum_matrix(matrices[index], tile - matrices[index].first_tile, sums, start, end, inner_batches, length)
    if tile == TILES:
        for index in tl.static_range(len(vectors) - 1):
            first_row, end_row = start // PARTIAL_TOKENS, tl.cdiv(end, PARTIAL_TOKENS)
            _sum_vector(vectors[index], partials, sums, first_row, end_row, PARTIAL_COUNT)


def get_split_tokens(token_count: int) -> int:
    return triton.cdiv(token_count, MAX_SPLIT_COUNT * SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT


def select_vectors(weights: list[Tensor]) -> list[Tensor]:
    """Return the weights whose gradients make up a row of `partials`."""
    return [weight for weight in weights if weight.ndim == 1]


def launch_weight_gradients(
    weights: list[Tensor],
    products: Sequence[Product],
    sums: Tensor,  # [splits, the weights' elements], written
    **arguments: Any,  # the tokens' sizes and the partial sums, as `weight_grad_kernel` names them
) -> None:
    (offsets, sum_count), matrices, tile_count = locate_weights(weights), [], 0
    for layer, grad, x in products:
        outputs, inputs = layer.weight.shape
        first_tile = tile_count
        tile_count += triton.cdiv(outputs, TILE.value) * triton.cdiv(inputs, TILE.value)
        constants = outputs, inputs, offsets[id(layer.weight)], first_tile, tile_count
        matrices.append(Matrix(grad, x, *map(tl.constexpr, constants)))
    partial_offsets, _ = locate_weights(vectors := select_vectors(weights))
    locations = [(partial_offsets[id(vector)], offsets[id(vector)], len(vector)) for vector in vectors]
    launch(
        weight_grad_kernel,
        len(sums) * (tile_count + 1),
        sums.device,
        {"num_warps": 8, "num_stages": 3},
        **arguments,
        matrices=(*matrices, ABSENT),
        vectors=(*(Vector._make(map(tl.constexpr, location)) for location in locations), ABSENT),
        sums=sums,
        split_tokens=get_split_tokens(arguments["token_count"]),
        TILES=tile_count,
        SUM_COUNT=sum_count,
    )
