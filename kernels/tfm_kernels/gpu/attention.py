"""Attention over the first `n` keys of long sequences: both induced and context-only attention.

One program owns a query tile of one head, and one split of the keys. The queries, scaled by QASSMax, and the softmax
state stay on chip while it iterates over key tiles. Only the last, partial key tile is masked. Consecutive programs
take consecutive query tiles over the same keys, so concurrent programs share them in L2.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tfm_kernels.attention_state import AttentionState
from tfm_kernels.batches import split_batch_dims, split_batch_dims_by_name
from tfm_kernels.fallback import Cause, FallbackReason, check_condition
from tfm_kernels.gpu import config_tables, limits
from tfm_kernels.gpu.combine import allocate_partial_outputs, combine_partial_outputs, store_partial_output
from tfm_kernels.gpu.device.int8 import attend_int8, load_e4m3_values, quantize_queries
from tfm_kernels.gpu.device.layers import qassmax
from tfm_kernels.gpu.device.memory import (
    ABSENT,
    apply_kv_scale,
    get_head_ptr,
    get_tile_ptrs,
    load_channel_terms,
    load_key_count,
    load_tile,
    store_tile,
)
from tfm_kernels.gpu.device.softmax import (
    compute_lse,
    finalize_softmax,
    init_softmax,
    is_softmax_valid,
    mark_invalid_rows,
    update_softmax,
)
from tfm_kernels.gpu.device.split import attend_split
from tfm_kernels.gpu.kv_operands import quantize_kv, split_kv
from tfm_kernels.gpu.launch import (
    INTERPRETED,
    LOG2_E,
    GpuKernel,
    TensorDescriptorArgs,
    get_descriptor_args,
    get_dot_precision,
    get_target,
    launch,
    to_argument,
    to_strided,
)
from tfm_kernels.kernel import INT8_MAX_RELATIVE_ERROR, PYTORCH, PYTORCH_ATTENTION, Config, Context, check_attention
from tfm_kernels.layers import DenseKV, EightBitKV, KVCache, QueryScaling
from tfm_kernels.recorder import allocate_temporary


@triton.jit
def _estimate_row_max(query, k, key_start, kv_length, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr):
    """Return each query's maximum score over `2 * BLOCK_N` keys, evenly spaced in case the table is sorted."""
    channels = tl.arange(0, query.shape[1])
    row_max = tl.full([query.shape[0]], float("-inf"), tl.float32)
    for sample in tl.range(2, num_stages=1):
        tokens = (sample * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64) * (kv_length - 1) // (2 * BLOCK_N - 1)
        key = load_tile(get_tile_ptrs(k, key_start, tokens, channels), None, channels, HEAD_DIM)
        row_max = tl.maximum(row_max, tl.max(tl.dot(query, tl.trans(key.to(query.dtype))), 1))
    return row_max


@triton.jit
def _load_kv_tile(tensor, descriptor, start, origin, offset, channels, HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr):
    """Load an unmasked tile, `offset` tokens after the pointer `start` or the TMA coordinates `origin`."""
    if descriptor is None:
        ptrs = get_tile_ptrs(tensor, start, tl.arange(0, BLOCK_N), channels) + tl.cast(offset, tl.int64) * tensor.token
        return load_tile(ptrs, None, channels, HEAD_DIM)
    else:
        tile = descriptor.load([origin[0], origin[1], origin[2], origin[3] + offset, 0])
        return tl.reshape(tile, [BLOCK_N, channels.shape[0]])


@triton.jit
def _attend(
    query, k, v, key_descriptor, value_descriptor, key_start, value_start, origin, kv_length, scale,
    HEAD_DIM: tl.constexpr, BLOCK_N: tl.constexpr, MODE: tl.constexpr, SUM_BY_DOT: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    IS_E4M3: tl.constexpr = v.data.dtype.element_ty == tl.uint8
    channels = tl.arange(0, query.shape[1])
    state = init_softmax(query.shape[0], query.shape[1], SUM_BY_DOT)
    if MODE == "fixed":
        if kv_length > 0:
            state = _estimate_row_max(query, k, key_start, kv_length, HEAD_DIM, BLOCK_N), state[1], state[2]
    for offset in range(0, kv_length // BLOCK_N * BLOCK_N, BLOCK_N):
        key = _load_kv_tile(k, key_descriptor, key_start, origin, offset, channels, HEAD_DIM, BLOCK_N)
        if IS_E4M3:
            value = load_e4m3_values(v, value_start, offset + tl.arange(0, BLOCK_N), channels)
        else:
            value = _load_kv_tile(v, value_descriptor, value_start, origin, offset, channels, HEAD_DIM, BLOCK_N)
        state = update_softmax(state, query, key, value, None, scale, MODE, PRECISION)
    if kv_length % BLOCK_N != 0:  # before the main loop, this tile would make ptxas serialize the loop's wgmma
        tokens = kv_length // BLOCK_N * BLOCK_N + tl.arange(0, BLOCK_N)
        key = load_tile(get_tile_ptrs(k, key_start, tokens, channels), tokens < kv_length, channels, HEAD_DIM)
        if IS_E4M3:
            value = load_e4m3_values(v, value_start, tokens, channels)
        else:
            value = load_tile(get_tile_ptrs(v, value_start, tokens, channels), tokens < kv_length, channels, HEAD_DIM)
        state = update_softmax(state, query, key, value, (tokens < kv_length)[None, :], scale, MODE, PRECISION)
    return state


@triton.jit
def _load_queries(
    q, scaling, batch, inner_batches, head, queries, row_mask, key_count,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    channels = tl.arange(0, BLOCK_D)
    ptrs = get_tile_ptrs(q, get_head_ptr(q, batch, inner_batches, head), queries, channels)
    query = load_tile(ptrs, row_mask, channels, HEAD_DIM)
    if scaling is not ABSENT:
        query = qassmax(query, scaling, head, key_count, HEAD_DIM, DTYPE, PRECISION).to(DTYPE)
    return query


@triton.jit(do_not_specialize=["inner_batches", "query_count", "key_count", "num_splits", "split_size"])
def attention_kernel(
    q, k, v, key_scale, value_scale, value_mean, key_descriptor, value_descriptor, out, partials, key_counts, scaling,
    scale, inner_batches, query_count, key_count, num_splits, split_size,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, MODE: tl.constexpr, SUM_BY_DOT: tl.constexpr,
    PRECISION: tl.constexpr, USE_ASSEMBLY: tl.constexpr, RECOMPUTE: tl.constexpr,
):  # fmt: skip
    """The `split` and `int8` modes give NaN to a query that they cannot compute. With `RECOMPUTE`, only those run."""
    DTYPE: tl.constexpr = q.data.dtype.element_ty
    query_tiles = tl.cdiv(query_count, BLOCK_M)
    queries = tl.program_id(0) % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    index = tl.program_id(0) // query_tiles
    head, split, batch = index % HEADS, index // HEADS % num_splits, index // HEADS // num_splits
    channels = tl.arange(0, BLOCK_D)
    row_mask = queries < query_count
    if RECOMPUTE:
        ptrs = get_head_ptr(out, batch, inner_batches, head) + queries.to(tl.int64) * out.token
        stored = tl.load(ptrs, row_mask, 0.0).to(tl.float32)
        row_mask = stored != stored
        if tl.max(row_mask.to(tl.int32)[:, None]) == 0:
            return
    key_count = load_key_count(key_counts, batch, inner_batches, key_count)
    query = _load_queries(
        q, scaling, batch, inner_batches, head, queries, row_mask, key_count, HEAD_DIM, BLOCK_D, PRECISION
    )

    first_key = split * split_size
    kv_length = tl.minimum(tl.maximum(key_count - first_key, 0), split_size)
    key_head = head // (HEADS // KEY_HEADS)
    key_start = get_head_ptr(k, batch, inner_batches, key_head) + first_key.to(tl.int64) * k.token
    value_start = get_head_ptr(v, batch, inner_batches, key_head) + first_key.to(tl.int64) * v.token
    if MODE == "split":
        key_scales = get_head_ptr(key_scale, batch, inner_batches, key_head) + first_key // BLOCK_N
        value_scales = get_head_ptr(value_scale, batch, inner_batches, key_head) + first_key // BLOCK_N
        result, lse_terms, is_valid = attend_split(
            query, scale, k, v, key_start, value_start, key_scales, value_scales, kv_length, BLOCK_N
        )
    else:
        query = apply_kv_scale(query, key_scale, batch, inner_batches, key_head, HEAD_DIM)
        if MODE == "int8":
            result, lse_terms, is_valid = attend_int8(
                query, scale, k, v, key_start, value_start, kv_length, BLOCK_N, USE_ASSEMBLY
            )
        else:
            query, origin = query.to(DTYPE), (batch // inner_batches, batch % inner_batches, key_head, first_key)
            state = _attend(
                query, k, v, key_descriptor, value_descriptor, key_start, value_start, origin, kv_length, scale,
                HEAD_DIM, BLOCK_N, MODE, SUM_BY_DOT, PRECISION,
            )  # fmt: skip
            result, lse_terms = finalize_softmax(state), compute_lse(state, scale, DTYPE, MODE)
            if MODE != "exact":
                if not is_softmax_valid(state, row_mask, DTYPE, MODE):
                    exact_state = _attend(
                        query, k, v, None, None, key_start, value_start, origin, kv_length, scale,
                        HEAD_DIM, BLOCK_N // 2, "exact", False, PRECISION,
                    )  # fmt: skip
                    result, lse_terms = finalize_softmax(exact_state), compute_lse(exact_state, scale, DTYPE, "exact")
        result = apply_kv_scale(result, value_scale, batch, inner_batches, key_head, HEAD_DIM)
    if value_mean is not None:
        result += load_channel_terms(value_mean, batch, inner_batches, key_head, channels, HEAD_DIM)
    if MODE == "split" or MODE == "int8":
        result = mark_invalid_rows(result, is_valid)

    if partials is None:
        out_ptrs = get_tile_ptrs(out, get_head_ptr(out, batch, inner_batches, head), queries, channels)
        store_tile(out_ptrs, result, row_mask, channels, HEAD_DIM)
    else:
        store_partial_output(
            partials, split, num_splits, batch * HEADS + head, queries, query_count, result, lse_terms, HEAD_DIM
        )


@triton.jit(do_not_specialize=["inner_batches", "query_count", "key_count"])
def queries_kernel(
    q, k, key_scale, out, row_terms, scaling, scale, inner_batches, query_count, key_count,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, MODE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Run the prologue of `attention_kernel`. A query's row term is its initial `row_max`, or its int8 multiplier."""
    query_tiles = tl.cdiv(query_count, BLOCK_M)
    queries = tl.program_id(0) % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    batch_head = tl.program_id(0) // query_tiles
    batch, head = batch_head // HEADS, batch_head % HEADS
    key_head = head // (HEADS // KEY_HEADS)
    channels = tl.arange(0, HEAD_DIM)
    row_mask = queries < query_count
    query = _load_queries(
        q, scaling, batch, inner_batches, head, queries, row_mask, key_count, HEAD_DIM, HEAD_DIM, PRECISION
    )
    if MODE == "int8":
        query, row_term = quantize_queries(
            apply_kv_scale(query, key_scale, batch, inner_batches, key_head, HEAD_DIM), scale
        )
    elif MODE == "fixed":
        key_start = get_head_ptr(k, batch, inner_batches, key_head)
        row_term = _estimate_row_max(query, k, key_start, key_count, HEAD_DIM, BLOCK_N)
    else:
        row_term = tl.full([BLOCK_M], float("-inf"), tl.float32)
    ptrs = get_tile_ptrs(out, get_head_ptr(out, batch, inner_batches, head), queries, channels)
    store_tile(ptrs, query, row_mask, channels, HEAD_DIM)
    tl.store(row_terms + batch_head.to(tl.int64) * query_count + queries, row_term, row_mask)


def _launch_warp_specialized(
    view: dict[str, Tensor],
    tma_args: list[TensorDescriptorArgs],
    scale: float,
    scaling: QueryScaling | None,
    config: config_tables.KernelConfig,
) -> None:
    from tfm_kernels.gpu.warp_specialized import attend_warp_specialized

    q, is_int8 = view["q"], config.softmax == "int8"
    outer, inner, queries, heads, head_dim = q.shape
    scaled = allocate_temporary(q, q.shape, torch.int8) if is_int8 else view["out"]
    row_terms = allocate_temporary(q, (outer, inner, heads, queries), torch.int32 if is_int8 else torch.float32)
    launch(
        queries_kernel,
        outer * inner * heads * triton.cdiv(queries, config_tables.RECOMPUTE_CONFIG.block_m),
        q.device,
        config_tables.RECOMPUTE_CONFIG.options,
        q=to_strided(q),
        k=to_strided(view["key"]),
        key_scale=to_strided(view.get("key_scale")),
        out=to_strided(scaled),
        row_terms=row_terms,
        scaling=to_argument(scaling),
        scale=scale * LOG2_E,
        inner_batches=inner,
        query_count=queries,
        key_count=view["key"].shape[2],
        HEADS=heads,
        KEY_HEADS=view["key"].shape[3],
        HEAD_DIM=head_dim,
        BLOCK_M=config_tables.RECOMPUTE_CONFIG.block_m,
        BLOCK_N=config_tables.WARP_SPECIALIZED_CONFIG.block_n,
        MODE=config.softmax,
        PRECISION=get_dot_precision(q.dtype),
    )
    attend_warp_specialized(view | {"q": scaled}, tma_args, row_terms, scale, config)


def _get_tma_args(view: dict[str, Tensor], block_n: int) -> list[TensorDescriptorArgs]:
    """Return the key and value descriptor arguments, or [] unless TMA can address both."""
    key, value = get_descriptor_args(view["key"], block_n), get_descriptor_args(view["value"], block_n)
    return [key, value] if key and value else []


def _choose_splits(view: dict[str, Tensor], config: config_tables.KernelConfig) -> tuple[int, int, int]:
    """Return the programs per split, the split count and the keys per split."""
    outer, inner, queries, heads, _ = view["q"].shape
    programs = outer * inner * heads * triton.cdiv(queries, config.block_m)
    multiprocessors = get_target(view["q"].device).multiprocessors
    return programs, *config_tables.choose_key_splits(programs, view["key"].shape[2], config.block_n, multiprocessors)


def _can_warp_specialize(view: dict[str, Tensor]) -> bool:
    """That kernel does not split the keys, so the queries alone must fill the GPU."""
    is_plain = view.keys().isdisjoint(("key_counts", "lse")) and view["out"].stride(-1) == 1
    return is_plain and not INTERPRETED and _choose_splits(view, config_tables.WARP_SPECIALIZED_CONFIG)[1] == 1


def _launch_tiled(
    view: dict[str, Tensor],
    scale: float,
    scaling: QueryScaling | None,
    config: config_tables.KernelConfig,
    recompute: bool = False,
) -> None:
    q = view["q"]
    inner, queries, heads, head_dim = q.shape[1:]
    keys, key_heads = view["key"].shape[2:4]
    programs, num_splits, split_size = _choose_splits(view, config)
    if recompute:
        num_splits, split_size = 1, keys
    if config.softmax == "split":
        view = view | split_kv(view["key"], view["value"], view.get("key_counts"), config.block_n)
    partials = allocate_partial_outputs(view["out"], num_splits) if num_splits > 1 or "lse" in view else None
    use_tma = config.use_tma and view["key"].is_floating_point()
    descriptors = [TensorDescriptor(*args) for args in _get_tma_args(view, config.block_n)] if use_tma else []
    key_descriptor, value_descriptor = descriptors or (None, None)
    launch(
        attention_kernel,
        programs * num_splits,
        q.device,
        config.options,
        q=to_strided(q),
        k=to_strided(view["key"]),
        v=to_strided(view["value"]),
        key_scale=to_strided(view.get("key_scale")),
        value_scale=to_strided(view.get("value_scale")),
        value_mean=to_strided(view.get("value_mean")),
        key_descriptor=key_descriptor,
        value_descriptor=value_descriptor,
        out=None if partials else to_strided(view["out"]),
        partials=partials,
        key_counts=to_strided(view.get("key_counts")),
        scaling=to_argument(scaling),
        scale=scale * LOG2_E,
        inner_batches=inner,
        query_count=queries,
        key_count=keys,
        num_splits=num_splits,
        split_size=split_size,
        HEADS=heads,
        KEY_HEADS=key_heads,
        HEAD_DIM=head_dim,
        BLOCK_D=config_tables.pad_channels(head_dim),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        MODE=config.softmax,
        SUM_BY_DOT=config.sum_by_dot,
        PRECISION=get_dot_precision(q.dtype),
        USE_ASSEMBLY=config.softmax == "int8" and not INTERPRETED and get_target(q.device).architecture >= 90,
        RECOMPUTE=recompute,
    )
    if partials:
        combine_partial_outputs(partials, num_splits, view["out"], view.get("lse"))


def _launch_view(
    view: dict[str, Tensor], scale: float, scaling: QueryScaling | None, config: config_tables.KernelConfig
) -> None:
    operands, q = view, view["q"]
    if config.softmax == "int8" and "value_mean" not in view:
        target = EightBitKV.allocate(lambda *shape, dtype: allocate_temporary(q, shape, dtype), view["key"].shape)
        quantize_kv(view, target._asdict())
        operands = view | target._asdict()
    tma_args = []
    if config.warp_specialized and _can_warp_specialize(view):
        tma_args = _get_tma_args(operands, config_tables.WARP_SPECIALIZED_CONFIG.block_n)
    if tma_args:
        _launch_warp_specialized(operands, tma_args, scale, scaling, config)
    else:
        _launch_tiled(operands, scale, scaling, config)
    if tma_args or config.softmax in ("split", "int8"):
        _launch_tiled(view, scale, scaling, config_tables.get_recompute_config(q.dtype), recompute=True)


def launch_attention(
    q: Tensor,  # [..., queries, heads, head_dim]
    kv: KVCache,
    out: Tensor,  # like q, but not q itself
    scale: float,
    scaling: QueryScaling | None = None,
    key_counts: Tensor | None = None,  # [...]
    lse: Tensor | None = None,  # [..., queries, heads]
    tuned: config_tables.ConfigTable = config_tables.NO_CONFIGS,
    key: config_tables.ConfigKey | None = None,  # the default is that of exact attention
) -> None:
    key = key or get_attention_key(q, kv, with_lse=lse is not None)
    config = config_tables.get_config(key, get_target(q.device).architecture, tuned)
    if key.kernel == "attention" and not isinstance(kv, DenseKV):
        config = config._replace(warp_specialized=False)
    tensors = {"q": q, "out": out, **kv._asdict()}
    if key_counts is not None:
        tensors["key_counts"] = key_counts[..., None, None]
    if lse is not None:
        tensors["lse"] = lse[..., None]
    for view in split_batch_dims_by_name(tensors, q.ndim - 3):
        _launch_view(view, scale, scaling, config)


def get_attention_key(q: Tensor, kv: KVCache, with_lse: bool = False) -> config_tables.ConfigKey:
    key = config_tables.get_attention_key(q.shape[-3], kv.length, q.shape[-1], q.dtype)
    is_dense = isinstance(kv, DenseKV)
    # The split loop takes dense operands and returns no log-sum-exp. Gathering e4m3 values takes many registers.
    needs_small_tile = isinstance(kv, EightBitKV) or (q.dtype == torch.float32 and (with_lse or not is_dense))
    return key._replace(size_class="short") if needs_small_tile and key.size_class == "long" else key


class AttentionKernel(GpuKernel):
    name = "attention"
    splits_keys = True

    def check_support(self, context: Context, q: Tensor, kv: KVCache, **_: Any) -> FallbackReason | None:
        return check_attention(q, kv)

    def get_config_key(self, context: Context, q: Tensor, kv: KVCache, **_: Any) -> config_tables.ConfigKey:
        return get_attention_key(q, kv)

    def get_configs(self, context: Context, q: Tensor, kv: KVCache, **options: Any) -> list[Config]:
        """PyTorch's attention is a candidate only for long sequences of unpadded, aligned heads."""
        key = self.get_config_key(context, q, kv)
        is_long = min(q.shape[-3], kv.length) >= config_tables.LONG_KEYS and q.shape[-1] == key.head_dim
        is_plain = isinstance(kv, DenseKV) and options.get("key_counts") is None
        is_aligned = all(offset % 8 == 0 for x in (q, *kv) for offset in (x.storage_offset(), *x.stride()[:-1]))
        if not (is_long and is_plain and is_aligned):
            return []
        configs = config_tables.get_first_use_candidates(key, get_target(context.device).architecture)
        return [*configs, *(PYTORCH_ATTENTION if q.itemsize == 2 else [PYTORCH])]

    def launch(self, context: Context, q: Tensor, kv: KVCache, scale: float, **options: Any) -> Any:
        out, key = context.empty(*q.shape), self.get_config_key(context, q, kv)
        launch_attention(q, kv, out, scale, **options, tuned=context.tuned_configs, key=key)
        return out


class Int8AttentionKernel(AttentionKernel):
    name = "int8_attention"
    max_relative_error = INT8_MAX_RELATIVE_ERROR

    def check_support(self, context: Context, q: Tensor, kv: KVCache, **_: Any) -> FallbackReason | None:
        return limits.check_int8_kv(context, kv) or check_attention(q, kv)

    def get_config_key(self, context: Context, q: Tensor, kv: KVCache, **_: Any) -> config_tables.ConfigKey:
        return config_tables.get_attention_key(q.shape[-3], kv.length, q.shape[-1], q.dtype)._replace(kernel=self.name)

    def get_configs(self, context: Context, q: Tensor, kv: KVCache, **_: Any) -> list[Config]:
        """PyTorch is no candidate: every row must be quantized alike, whatever its batch."""
        key = self.get_config_key(context, q, kv)
        configs = config_tables.get_first_use_candidates(key, get_target(context.device).architecture)
        return list(configs) if len(configs) > 1 and q.shape[-3] >= config_tables.LONG_KEYS else []


class QuantizeKernel(GpuKernel):
    name = "quantize"
    max_relative_error = INT8_MAX_RELATIVE_ERROR

    def check_support(self, context: Context, kv: DenseKV) -> FallbackReason | None:
        reason = check_condition(kv.key.numel(), Cause.UNSUPPORTED_SHAPE, "at least one table")
        return reason or limits.check_int8_kv(context, kv)

    def launch(self, context: Context, kv: DenseKV) -> EightBitKV:
        result = EightBitKV.allocate(context.empty, kv.key.shape)
        for key, value, *fields in split_batch_dims([*kv, *result], kv.key.ndim - 3):
            quantize_kv({"key": key, "value": value}, EightBitKV(*fields)._asdict())
        return result


class PartialAttentionKernel(AttentionKernel):
    splits_keys = False  # it always writes partial outputs

    def get_configs(self, *_: Any, **__: Any) -> list[Config]:
        return []  # PyTorch's kernels return no log-sum-exp

    def get_config_key(self, context: Context, q: Tensor, kv: KVCache, **_: Any) -> config_tables.ConfigKey:
        return get_attention_key(q, kv, with_lse=True)

    def launch(self, context: Context, q: Tensor, kv: KVCache, scale: float, **options: Any) -> AttentionState:
        result = AttentionState.allocate(context.empty, q.shape)
        launch_attention(q, kv, result.output, scale, **options, lse=result.lse, tuned=context.tuned_configs)
        return result
