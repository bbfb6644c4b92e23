"""The warp-specialized loop of long attention on Hopper. It is in Gluon, which Triton's interpreter cannot run.

One producer warp loads keys and values by TMA. Three consumer warpgroups, of 64 queries each, synchronize only on the
pipeline's mbarriers, so one's softmax overlaps another's WGMMA. Triton's own loop keeps all warps in lockstep, and
leaves the tensor cores idle during the softmax.

The queries are already scaled. A query whose softmax is invalid gets NaN, and the caller recomputes it.
"""

from typing import Any, NamedTuple

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tfm_kernels.gpu import config_tables
from tfm_kernels.gpu.device.int8 import E4M3_ONE, NO_EXPONENT, VALUE_BLOCK, compute_codes, pack_codes
from tfm_kernels.gpu.device.memory import get_head_ptr
from tfm_kernels.gpu.device.softmax import finalize_softmax, find_valid_rows, mark_invalid_rows, shift_scores
from tfm_kernels.gpu.launch import LOG2_E, TensorDescriptorArgs, launch, to_strided, to_triton_dtype

CONSUMER_M = gl.constexpr(64)
CONSUMERS = gl.constexpr(3)
SUM_COLUMNS = gl.constexpr(8)  # the narrowest WGMMA, for computing row_sum on the tensor cores
CONSUMER_REGISTERS = gl.constexpr(160)
PRODUCER_REGISTERS = gl.constexpr(24)
EXP2_OPERANDS = gl.constexpr(",".join(["=f"] * 8 + ["f"] * 8))

# Triton renamed these two after 3.6.
_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)
HAS_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))


class Pipeline(NamedTuple):
    """Shared-memory buffers, with one entry per stage."""

    k: Any
    v: Any
    full: Any  # mbarrier that TMA completes
    empty: Any  # mbarrier at which each consumer arrives


class WorkTile(NamedTuple):
    """What a program's consumers share. Its queries belong to one head."""

    q: Any  # pointer to the head's first query
    query_stride: Any
    out: Any  # it may be `q`
    out_stride: Any
    row_terms: Any
    value_scale: Any  # pointers to the head's terms, in 8-bit attention
    value_mean: Any
    first_query: Any
    query_count: Any
    key_count: Any
    scale: Any


@gluon.constexpr_function
def _get_mma_layout(columns, operand_bits):
    """Return one warpgroup's register layout for a 64-row WGMMA result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


@gluon.constexpr_function
def _get_exp2_assembly(polynomial_count):
    """Return PTX for 8 exponentials, of which `polynomial_count` use a cubic that is within 1e-4."""
    polynomial = (
        "max.NaN.f32 x, {x}, -126.0; min.NaN.f32 x, x, 127.0;"
        " add.rn.f32 rounded, x, 12583039.0;"  # 1.5 * 2 ** 23 + 127 leaves the biased exponent in the low bits
        " sub.rn.f32 p, rounded, 12583039.0; sub.rn.f32 x, x, p;"
        " fma.rn.f32 p, x, 0.05517151, 0.24261111; fma.rn.f32 p, p, x, 0.69326103; fma.rn.f32 p, p, x, 0.99992807;"
        " mov.b32 bits, rounded; shl.b32 bits, bits, 23; mov.b32 rounded, bits; mul.rn.f32 {y}, p, rounded;"
    )
    templates = [polynomial] * polynomial_count + ["ex2.approx.ftz.f32 {y}, {x};"] * (8 - polynomial_count)
    body = " ".join(template.format(y=f"${index}", x=f"${index + 8}") for index, template in enumerate(templates))
    return "{ .reg .f32 x, rounded, p; .reg .b32 bits; " + body + " }"


@gluon.jit
def _run_producer(pipeline, k, v, outer, inner, head, key_count):
    STAGES: gl.constexpr = pipeline.k.shape[0]
    BLOCK_N: gl.constexpr = pipeline.k.shape[4]
    for tile in range(gl.cdiv(key_count, BLOCK_N)):
        stage, phase = tile % STAGES, tile // STAGES
        mbarrier.wait(pipeline.empty.index(stage), (phase + 1) & 1)  # returns immediately in phase 0
        barrier, origin = pipeline.full.index(stage), [outer, inner, head, tile * BLOCK_N, 0]
        mbarrier.expect(barrier, k.block_type.nbytes + v.block_type.nbytes)
        _tma_load(k, origin, barrier, pipeline.k.index(stage))  # past the last key, it writes zeros
        _tma_load(v, origin, barrier, pipeline.v.index(stage))


@gluon.jit
def _issue_scores(query, pipeline, tile):
    STAGES: gl.constexpr = pipeline.k.shape[0]
    BLOCK_N: gl.constexpr = pipeline.k.shape[4]
    mbarrier.wait(pipeline.full.index(tile % STAGES), (tile // STAGES) & 1)
    key = pipeline.k.index(tile % STAGES).reshape([BLOCK_N, pipeline.k.shape[5]])
    DTYPE: gl.constexpr = gl.int32 if key.dtype == gl.int8 else gl.float32
    scores = gl.zeros([CONSUMER_M, BLOCK_N], DTYPE, _get_mma_layout(BLOCK_N, key.dtype.primitive_bitwidth))
    return warpgroup_mma(query, key.permute((1, 0)), scores, use_acc=False, is_async=True)


@gluon.jit
def _to_operand(probs, result):
    return gl.convert_layout(probs, gl.DotOperandLayout(0, result.type.layout, 32 // probs.dtype.primitive_bitwidth))


@gluon.jit
def _to_column(row_terms, tile):
    return gl.convert_layout(row_terms, gl.SliceLayout(1, tile.type.layout))[:, None]


@gluon.jit
def _consume_tile(
    state, scores, query, pipeline, ones, tile, attention_mask, scale,
    MODE: gl.constexpr, SUM_BY_DOT: gl.constexpr, PREFETCH: gl.constexpr, POLYNOMIAL_COUNT: gl.constexpr,
):  # fmt: skip
    """`update_softmax` with explicit WGMMAs. Return the new state, and with `PREFETCH` the next tile's scores."""
    BLOCK_N: gl.constexpr = pipeline.k.shape[4]
    row_max, row_sum, accumulator = state
    stage = tile % pipeline.k.shape[0]
    value = pipeline.v.index(stage).reshape([BLOCK_N, pipeline.v.shape[5]])
    if attention_mask is not None:
        scores = gl.where(attention_mask, scores, float("-inf"))
    row_max, exponents, row_scale = shift_scores(row_max, scores, scale, value.dtype, MODE)
    if POLYNOMIAL_COUNT == 0:
        probs = gl.exp2(exponents)
    else:
        ASSEMBLY: gl.constexpr = _get_exp2_assembly(POLYNOMIAL_COUNT)
        probs = gl.inline_asm_elementwise(ASSEMBLY, EXP2_OPERANDS, [exponents], gl.float32, True, 8)
    if MODE != "fixed":
        row_sum *= _to_column(row_scale, row_sum)
        accumulator *= _to_column(row_scale, accumulator)

    rounded = probs.to(value.dtype)
    if SUM_BY_DOT:
        row_sum = warpgroup_mma(_to_operand(rounded, row_sum), ones.permute((1, 0)), row_sum, is_async=True)
    else:  # each thread sums its own columns
        column_sums = gl.sum(gl.reshape(probs, [CONSUMER_M, BLOCK_N // SUM_COLUMNS, SUM_COLUMNS]), 1)
        row_sum += gl.convert_layout(column_sums, row_sum.type.layout)
    accumulator = warpgroup_mma(_to_operand(rounded, accumulator), value, accumulator, is_async=True)
    if PREFETCH:
        pending = _issue_scores(query, pipeline, tile + 1)
        row_sum, accumulator, scores = warpgroup_mma_wait(0, deps=[row_sum, accumulator, pending])
    else:
        row_sum, accumulator = warpgroup_mma_wait(0, deps=[row_sum, accumulator])
    mbarrier.arrive(pipeline.empty.index(stage))
    return (row_max, row_sum, accumulator), scores


@gluon.jit
def _attend_16bit(
    query, row_max, row_sum, accumulator, pipeline, ones, work, last_mask,
    MODE: gl.constexpr, SUM_BY_DOT: gl.constexpr, PREFETCH: gl.constexpr, POLYNOMIAL_COUNT: gl.constexpr,
):  # fmt: skip
    state, last_tile = (row_max, row_sum, accumulator), (work.key_count - 1) // pipeline.k.shape[4]
    if PREFETCH:
        scores = warpgroup_mma_wait(0, deps=[_issue_scores(query, pipeline, gl.to_tensor(0))])
    for tile in range(last_tile):
        if not PREFETCH:
            scores = warpgroup_mma_wait(0, deps=[_issue_scores(query, pipeline, tile)])
        state, scores = _consume_tile(
            state, scores, query, pipeline, ones, tile, None, work.scale, MODE, SUM_BY_DOT, PREFETCH, POLYNOMIAL_COUNT
        )
    if not PREFETCH:
        scores = warpgroup_mma_wait(0, deps=[_issue_scores(query, pipeline, last_tile)])
    state, _ = _consume_tile(
        state, scores, query, pipeline, ones, last_tile, last_mask, work.scale, MODE, SUM_BY_DOT, False, 0
    )
    total = gl.max(state[1], 1) if SUM_BY_DOT else gl.sum(state[1], 1)
    state = state[0], gl.convert_layout(total, gl.SliceLayout(1, accumulator.type.layout)), state[2]
    return finalize_softmax(state), find_valid_rows(state, query.dtype, MODE)


@gluon.jit
def _view_transposed_values(buffer):  # -> [head_dim, keys] of e4m3
    """The swizzle stores that shape as blocks of 64 keys, one after another, as an `EightBitKV` does."""
    SHAPE: gl.constexpr = [buffer.shape[4], buffer.shape[3]]
    if HAS_PUBLIC_REINTERPRET:
        return buffer.reinterpret(gl.float8e4nv, SHAPE, gl.NVMMASharedLayout(VALUE_BLOCK, 8))
    else:
        return buffer._reinterpret(gl.float8e4nv, SHAPE, gl.NVMMASharedLayout(VALUE_BLOCK, 8))


@gluon.jit
def _consume_int8_tile(state, query, multiplier, pipeline, ones, tile, attention_mask):
    """`int8._update_state` with explicit WGMMAs."""
    exponents, row_sum, accumulator = state
    scores = warpgroup_mma_wait(0, deps=[_issue_scores(query, pipeline, tile)])
    exponents, codes, row_scale = compute_codes(exponents, scores, multiplier, attention_mask)
    operand_layout: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 4)
    probs = pack_codes(gl.convert_layout(codes, operand_layout, assert_trivial=True), True)
    stage = tile % pipeline.k.shape[0]
    tile_sum = warpgroup_mma(
        _to_operand(probs, row_sum), ones.permute((1, 0)), gl.zeros_like(row_sum), use_acc=False, is_async=True
    )
    value = _view_transposed_values(pipeline.v.index(stage))
    product = warpgroup_mma(probs, value.permute((1, 0)), gl.zeros_like(accumulator), use_acc=False, is_async=True)
    tile_sum, product = warpgroup_mma_wait(0, deps=[tile_sum, product])
    mbarrier.arrive(pipeline.empty.index(stage))
    row_sum = row_sum * _to_column(row_scale, row_sum) + tile_sum
    return exponents, row_sum, accumulator * _to_column(row_scale, accumulator) + product


@gluon.jit
def _attend_int8(query, multiplier, row_sum, accumulator, pipeline, ones, work, last_mask):
    no_exponent = gl.full_like(multiplier, NO_EXPONENT)
    state, last_tile = ((no_exponent, no_exponent), row_sum, accumulator), (work.key_count - 1) // pipeline.k.shape[4]
    for tile in range(last_tile):
        state = _consume_int8_tile(state, query, multiplier, pipeline, ones, tile, None)
    _, row_sum, accumulator = _consume_int8_tile(state, query, multiplier, pipeline, ones, last_tile, last_mask)
    channels = gl.arange(0, accumulator.shape[1], gl.SliceLayout(0, accumulator.type.layout))
    result = accumulator / _to_column(gl.max(row_sum, 1), accumulator) * gl.load(work.value_scale + channels)[None, :]
    is_in_range = gl.convert_layout(multiplier, gl.SliceLayout(1, accumulator.type.layout)) > 0
    return result + gl.load(work.value_mean + channels)[None, :], is_in_range


@gluon.jit
def _run_consumer(
    pipeline, ones, work, CONSUMER: gl.constexpr,
    MODE: gl.constexpr, SUM_BY_DOT: gl.constexpr, PREFETCH: gl.constexpr, POLYNOMIAL_COUNT: gl.constexpr,
):  # fmt: skip
    BLOCK_N: gl.constexpr = pipeline.k.shape[4]
    HEAD_DIM: gl.constexpr = pipeline.k.shape[5]
    BITS: gl.constexpr = pipeline.k.dtype.primitive_bitwidth
    SCORE_LAYOUT: gl.constexpr = _get_mma_layout(BLOCK_N, BITS)
    OUT_LAYOUT: gl.constexpr = _get_mma_layout(HEAD_DIM, BITS)
    queries = work.first_query + CONSUMER * CONSUMER_M + gl.arange(0, CONSUMER_M, gl.SliceLayout(1, OUT_LAYOUT))
    channels = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, OUT_LAYOUT))[None, :]
    row_mask = queries < work.query_count
    query = gl.load(work.q + queries.to(gl.int64)[:, None] * work.query_stride + channels, row_mask[:, None], 0)
    QUERY_LAYOUT: gl.constexpr = gl.NVMMASharedLayout(HEAD_DIM * BITS // 8, BITS)
    query = gl.allocate_shared_memory(query.dtype, query.shape, QUERY_LAYOUT, query)  # in registers, it would spill
    fence_async_shared()

    row_term = gl.convert_layout(gl.load(work.row_terms + queries, row_mask, 0), gl.SliceLayout(1, SCORE_LAYOUT))
    row_sum = gl.zeros([CONSUMER_M, SUM_COLUMNS], gl.float32, _get_mma_layout(SUM_COLUMNS, BITS))
    accumulator = gl.zeros([CONSUMER_M, HEAD_DIM], gl.float32, OUT_LAYOUT)
    last_mask = (gl.arange(0, BLOCK_N, gl.SliceLayout(0, SCORE_LAYOUT)) <= (work.key_count - 1) % BLOCK_N)[None, :]
    if MODE == "int8":
        result, is_valid = _attend_int8(query, row_term, row_sum, accumulator, pipeline, ones, work, last_mask)
    else:
        result, is_valid = _attend_16bit(
            query, row_term, row_sum, accumulator, pipeline, ones, work, last_mask,
            MODE, SUM_BY_DOT, PREFETCH, POLYNOMIAL_COUNT,
        )  # fmt: skip
    ptrs = work.out + queries.to(gl.int64)[:, None] * work.out_stride + channels
    gl.store(ptrs, mark_invalid_rows(result, is_valid).to(ptrs.dtype.element_ty), row_mask[:, None])


@gluon.jit(do_not_specialize=["inner_batches", "query_count", "key_count"])
def warp_specialized_kernel(
    q, out, k, v, row_terms, value_scale, value_mean, scale, inner_batches, query_count, key_count,
    HEADS: gl.constexpr, KEY_HEADS: gl.constexpr, HEAD_DIM: gl.constexpr,
    BLOCK_M: gl.constexpr, BLOCK_N: gl.constexpr, STAGES: gl.constexpr,
    MODE: gl.constexpr, SUM_BY_DOT: gl.constexpr, PREFETCH: gl.constexpr, POLYNOMIAL_COUNT: gl.constexpr,
):  # fmt: skip
    gl.static_assert(BLOCK_M == CONSUMERS * CONSUMER_M)
    query_tiles = gl.cdiv(query_count, BLOCK_M)
    batch_head = gl.program_id(0) // query_tiles
    batch, head = batch_head // HEADS, batch_head % HEADS
    key_head = head // (HEADS // KEY_HEADS)
    work = WorkTile(
        get_head_ptr(q, batch, inner_batches, head),
        q.token,
        get_head_ptr(out, batch, inner_batches, head),
        out.token,
        row_terms + batch_head.to(gl.int64) * query_count,
        get_head_ptr(value_scale, batch, inner_batches, key_head) if MODE == "int8" else row_terms,
        get_head_ptr(value_mean, batch, inner_batches, key_head) if MODE == "int8" else row_terms,
        gl.program_id(0) % query_tiles * BLOCK_M,
        query_count,
        key_count,
        scale,
    )

    pipeline = Pipeline(
        gl.allocate_shared_memory(k.dtype, [STAGES, 1, 1, 1, BLOCK_N, HEAD_DIM], k.layout),
        gl.allocate_shared_memory(v.dtype, [STAGES, 1, 1, 1, BLOCK_N, HEAD_DIM], v.layout),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(pipeline.full.index(stage), count=1)
        mbarrier.init(pipeline.empty.index(stage), count=CONSUMERS)
    ONES_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    if MODE == "int8":
        ones = gl.full([SUM_COLUMNS, BLOCK_N], E4M3_ONE, gl.uint8, ONES_LAYOUT).to(gl.float8e4nv, bitcast=True)
    else:
        ones = gl.full([SUM_COLUMNS, BLOCK_N], 1.0, k.dtype, ONES_LAYOUT)
    ones = gl.allocate_shared_memory(
        ones.dtype, ones.shape, gl.NVMMASharedLayout(128, k.dtype.primitive_bitwidth), ones
    )
    fence_async_shared()

    gl.warp_specialize(
        [
            (_run_consumer, (pipeline, ones, work, gl.constexpr(0), MODE, SUM_BY_DOT, PREFETCH, POLYNOMIAL_COUNT)),
            (_run_consumer, (pipeline, ones, work, gl.constexpr(1), MODE, SUM_BY_DOT, PREFETCH, POLYNOMIAL_COUNT)),
            (_run_consumer, (pipeline, ones, work, gl.constexpr(2), MODE, SUM_BY_DOT, PREFETCH, POLYNOMIAL_COUNT)),
            (_run_producer, (pipeline, k, v, batch // inner_batches, batch % inner_batches, key_head, key_count)),
        ],
        [4, 4, 1],
        [CONSUMER_REGISTERS, CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


def _create_descriptor(args: TensorDescriptorArgs) -> Any:
    layout = gl.NVMMASharedLayout.get_default_for(args.block_shape, to_triton_dtype(args.base.dtype))
    return TensorDescriptor(*args, layout)


def attend_warp_specialized(
    view: dict[str, Tensor],  # `q` is scaled, and may be `out`: [outer, inner, queries, heads, head_dim]
    tma_args: list[TensorDescriptorArgs],  # of the keys and of the values
    row_terms: Tensor,  # [outer, inner, heads, queries], from `queries_kernel`
    scale: float,
    config: config_tables.KernelConfig,
) -> None:
    outer, inner, queries, heads, head_dim = view["out"].shape
    key_heads, keys = tma_args[0].shape[2:4]
    launch(
        warp_specialized_kernel,
        outer * inner * heads * triton.cdiv(queries, config_tables.WARP_SPECIALIZED_CONFIG.block_m),
        row_terms.device,
        {"num_warps": 4},
        q=to_strided(view["q"]),
        out=to_strided(view["out"]),
        k=_create_descriptor(tma_args[0]),
        v=_create_descriptor(tma_args[1]),
        row_terms=row_terms,
        value_scale=to_strided(view.get("value_scale")),
        value_mean=to_strided(view.get("value_mean")),
        scale=scale * LOG2_E,
        inner_batches=inner,
        query_count=queries,
        key_count=keys,
        HEADS=heads,
        KEY_HEADS=key_heads,
        HEAD_DIM=head_dim,
        BLOCK_M=config_tables.WARP_SPECIALIZED_CONFIG.block_m,
        BLOCK_N=config_tables.WARP_SPECIALIZED_CONFIG.block_n,
        STAGES=config_tables.WARP_SPECIALIZED_CONFIG.num_stages,
        MODE=config.softmax,
        SUM_BY_DOT=config.sum_by_dot,
        PREFETCH=config.prefetches_scores,
        POLYNOMIAL_COUNT=config.polynomial_count,
    )
