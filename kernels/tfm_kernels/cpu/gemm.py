"""The GEMM that linear layers and both attention matmuls share."""

from tfm_kernels.cpu.lanes import (
    GEMM_TOKENS,
    LANES,
    Panel,
    get_address,
    inline,
    interleave_bf16,
    multiply_rows,
    read_float,
    routine,
    slice_panel,
    transpose_tile,
    write_float,
)

PREFETCH_ROWS = 8  # the maximum height of a register tile


@routine
def gemm(
    matrix: int,  # [rows, depth]
    x: Panel,  # [depth, tokens]
    out: Panel,  # [rows, tokens]
    rows: int,
    depth: int,
    tokens: int,
    row_stride: int,
    depth_stride: int = 4,
    use_bf16: bool = False,
    bias: int = 0,
    beta: int = 0,
    out_max: int = 0,
    prefetch: int = 0,  # the rows to prefetch, if `matrix` is not in L2
    prefetch_scale: int = 1,  # their row stride divided by `row_stride`
) -> None:
    """Compute `out = out * beta + matrix @ x + bias`. See `multiply_rows` for the parameters."""
    prefetch_base, scale = (prefetch, prefetch_scale) if prefetch else (matrix, 0)
    token = 0
    while token < tokens:
        remaining_vectors = (tokens - token + LANES - 1) // LANES
        remaining_tiles = (tokens - token + GEMM_TOKENS - 1) // GEMM_TOKENS
        vectors = (remaining_vectors + remaining_tiles - 1) // remaining_tiles  # five are faster as 3 + 2 than as 4 + 1
        row = 0
        while row < rows:
            row += multiply_rows(
                x=slice_panel(x, 0, token),
                vectors=vectors,
                depth=depth,
                use_bf16=use_bf16,
                matrix=matrix + row * row_stride,
                row_stride=row_stride,
                depth_stride=depth_stride,
                rows=rows - row,
                out=slice_panel(out, row, token),
                bias=bias + 4 * row if bias else 0,
                beta=beta + 4 * token if beta else 0,
                out_max=out_max + 4 * token if out_max else 0,
                prefetch=prefetch_base + scale * row * row_stride,
                prefetch_stride=4 * scale,
            )
        token += vectors * LANES


@inline
def get_stride(x: Panel) -> int:
    return get_address(x, 1, 0) - get_address(x, 0, 0)


@routine
def transpose(x: Panel, rows: int, columns: int, out: Panel) -> None:
    """Transpose whole tiles. Both panels must be allocated up to the next multiples of `LANES`."""
    for row in range(0, rows, LANES):
        for column in range(0, columns, LANES):
            transpose_tile(slice_panel(x, row, column), slice_panel(out, column, row))


@routine
def copy_transposed(x: Panel, rows: int, columns: int, out: Panel) -> None:
    """Transpose element by element, for panels of a few tokens."""
    for column in range(columns):
        for row in range(rows):
            write_float(get_address(out, column, 0), row, read_float(get_address(x, row, 0), column))


@routine
def pack_channels(x: Panel, channels: int, tokens: int, out: Panel) -> None:
    """Round to bf16 and pack two adjacent channels per word, the layout of `gemm(use_bf16=True)`."""
    for pair in range(channels // 2):
        for token in range(0, tokens, LANES):
            out[pair, token] = interleave_bf16(x[2 * pair, token], x[2 * pair + 1, token])
