"""The SIMD layer: vectors and panels for Numba. No other package emits LLVM IR."""

from tfm_kernels.cpu.lanes.dots import CACHE_LINE, GEMV_ROWS, GEMV_TOKENS, accumulate_values, dot_keys, dot_weights
from tfm_kernels.cpu.lanes.language import Lanes, Panel, inline, routine
from tfm_kernels.cpu.lanes.machine import GEMM_TOKENS, HAS_BF16_DOT, LANES
from tfm_kernels.cpu.lanes.memory import (
    allocate_stack,
    get_address,
    make_panel,
    read_byte,
    read_float,
    read_integer,
    read_lanes,
    read_scalar,
    slice_panel,
    write_float,
    write_integer,
    write_scalar,
)
from tfm_kernels.cpu.lanes.microkernel import multiply_rows
from tfm_kernels.cpu.lanes.threads import fetch_add, parallelize, run_job
from tfm_kernels.cpu.lanes.transposes import gather_tile, scatter_tile, transpose_tile
from tfm_kernels.cpu.lanes.values import (
    absolute,
    floor,
    fma,
    fract,
    interleave_bf16,
    log,
    mask_tail,
    maximum,
    minimum,
    pack_bf16,
    scalef,
    select_positive,
    splat,
    sqrt,
)
