"""A linear layer on panels, with the algorithm that `Packer.pack_linear` chose for the launch."""

from tfm_kernels.cpu.arguments import Linear, Workspace
from tfm_kernels.cpu.gemm import PREFETCH_ROWS, copy_transposed, gemm, pack_channels
from tfm_kernels.cpu.lanes import (
    GEMV_ROWS,
    GEMV_TOKENS,
    LANES,
    Panel,
    allocate_stack,
    dot_weights,
    get_address,
    inline,
    make_panel,
    pack_bf16,
    parallelize,
    read_float,
    read_lanes,
    routine,
    slice_panel,
    splat,
    write_float,
)

ROW_GROUP = 24  # a multiple of the register tile heights 4, 6 and 8
CACHED_WEIGHT_BYTES = 96 * 1024  # of a block of weight rows, which stays in L2 for all tokens
MIN_PREFETCH_BYTES = 4096  # a shorter distance does not hide the memory latency


@routine
def _gemv(
    layer: Linear, weight: int, rows: int, inputs: int, x: Panel, tokens: int, out: Panel, bias: int, accumulate: bool
) -> None:
    """`x` is `[tokens, inputs]` here."""
    size, sums = layer.element_bytes, make_panel(allocate_stack(4 * LANES), 0)
    row_stride = layer.inputs * size
    distance = max(MIN_PREFETCH_BYTES, GEMV_ROWS * row_stride)
    for row in range(0 if accumulate else rows):
        out[row, 0] = splat(read_float(bias, row) if bias else 0.0)
    for row in range(0, rows, GEMV_ROWS):
        address = weight + row * row_stride
        for token in range(0, tokens, GEMV_TOKENS):
            sums[0, 0] = dot_weights(
                matrix=address,
                row_stride=row_stride,
                element_bytes=size,
                rows=rows - row,
                x=slice_panel(x, token, 0),
                tokens=tokens - token,
                depth=inputs,
                prefetch=address + distance,
            )
            for index in range(min(GEMV_TOKENS, tokens - token)):
                for offset in range(min(GEMV_ROWS, rows - row)):
                    target = get_address(out, row + offset, token + index)
                    dot = read_float(get_address(sums, 0, index * GEMV_ROWS), offset)
                    write_float(target, 0, read_float(target, 0) + dot)


@inline
def _round_rows(weight: int, row_stride: int, rows: int, inputs: int, out: Panel) -> None:
    for row in range(rows):
        for channel in range(0, inputs, 2 * LANES):
            source = weight + row * row_stride + 4 * channel
            out[row, channel // 2] = pack_bf16(read_lanes(source, 4), read_lanes(source + 4 * LANES, 4))


@routine
def _multiply_groups(
    first_group: int,
    end_group: int,
    layer: Linear,
    weight: int,  # the address of the weight tile
    outputs: int,
    inputs: int,
    x: Panel,
    tokens: int,
    out: Panel,
    bias: int,
    beta: int,
) -> None:
    row_stride, depth = layer.inputs * layer.element_bytes, inputs // 2 if layer.use_bf16 else inputs
    should_round = layer.use_bf16 and layer.element_bytes == 4
    rounded = allocate_stack(ROW_GROUP * 4 * depth if should_round else 0)
    block_rows = ROW_GROUP if should_round else ROW_GROUP * max(1, CACHED_WEIGHT_BYTES // (ROW_GROUP * 4 * depth))
    row, end = first_group * ROW_GROUP, min(end_group * ROW_GROUP, outputs)
    while row < end:
        rows, block_bias = min(block_rows, end - row), bias + 4 * row if bias else 0
        matrix, block_out = weight + row * row_stride, slice_panel(out, row, 0)
        if layer.use_gemv:
            _gemv(layer, matrix, rows, inputs, x, tokens, block_out, block_bias, accumulate=beta != 0)
        else:
            if should_round:
                _round_rows(matrix, row_stride, rows, inputs, make_panel(rounded, 4 * depth))
            gemm(
                matrix=rounded if should_round else matrix,
                x=x,
                out=block_out,
                rows=rows,
                depth=depth,
                tokens=tokens,
                row_stride=4 * depth if should_round else row_stride,
                use_bf16=layer.use_bf16,
                bias=block_bias,
                beta=beta,
                prefetch=matrix + (rows if should_round else PREFETCH_ROWS) * row_stride,
                prefetch_scale=2 if should_round else 1,
            )
        row += rows


_multiply_groups_parallel = parallelize(_multiply_groups)


@routine
def apply_linear_tile(
    layer: Linear,
    x: Panel,  # [inputs, tokens]
    tokens: int,
    out: Panel,  # [outputs, tokens]
    workspace: Workspace,
    outputs: int,
    inputs: int,
    first_output: int = 0,
    first_input: int = 0,  # if positive, accumulate into `out`
) -> None:
    if layer.use_gemv:
        copy_transposed(x, inputs, tokens, workspace.transposed)
        x = workspace.transposed
    elif layer.use_bf16:
        pack_channels(x, inputs, tokens, workspace.pairs)
        x = workspace.pairs
    beta = 0
    if first_input > 0:
        for token in range(0, tokens, LANES):
            workspace.ones[0, token] = splat(1.0)
        beta = get_address(workspace.ones, 0, 0)
    weight = layer.weight + (first_output * layer.inputs + first_input) * layer.element_bytes
    bias = layer.bias + 4 * first_output if layer.bias and first_input == 0 else 0
    groups = (outputs + ROW_GROUP - 1) // ROW_GROUP
    # Threads split the rows only in a single-job launch. Otherwise this call is nested, and runs serially.
    if layer.element_bytes * inputs * outputs > CACHED_WEIGHT_BYTES:
        _multiply_groups_parallel(0, groups, layer, weight, outputs, inputs, x, tokens, out, bias, beta)
    else:
        _multiply_groups(0, groups, layer, weight, outputs, inputs, x, tokens, out, bias, beta)


@inline
def linear(layer: Linear, x: Panel, tokens: int, out: Panel, workspace: Workspace) -> None:
    for start in range(0, layer.inputs, layer.block_k):
        inputs = min(layer.block_k, layer.inputs - start)
        apply_linear_tile(
            layer, slice_panel(x, start, 0), tokens, out, workspace, layer.outputs, inputs, first_input=start
        )
